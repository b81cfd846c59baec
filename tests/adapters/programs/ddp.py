"""Two processes train, and then meet each of the checks of the ranks."""

import os
import sys

import torch
import torch.distributed as dist

import shardtool
from tests.adapters.job import Job, refusal
from tests.adapters.programs.plain_loop import unbroken_and_resumed


def first_batch(reader, **options):
    return refusal(lambda: next(iter(shardtool.Loader(reader, **options))))


def noisy(sample):
    return {"id": sample["id"], "noise": torch.rand(1).item()}


def checks(job, rank):
    results = {
        "manifest": first_batch((Job(job.folder / "other") if rank else job).reader()),
        "batch size": first_batch(job.reader(batch_size=4 + rank)),
        "remainder": first_batch(job.reader(remainder=["pad", "drop"][rank])),
        "same place": first_batch(job.reader(local_rank=0)),
        "unstaged": first_batch(shardtool.Reader(job.manifest, local=job.folder / ["local", "no"][rank], batch_size=4)),
        "opted out": first_batch(job.reader(batch_size=4 + rank), check_ranks=False),
    }
    resumed = job.reader()
    if rank:
        next(iter(resumed))
        resumed.load_state_dict(resumed.state_dict())
    results["position"] = first_batch(resumed)

    sought = shardtool.Loader(job.reader())
    next(iter(sought))
    sought.seek(1, 2)
    results["sought"] = [batch["id"].tolist() for batch in sought]
    sought.seek(1, rank)
    results["sought apart"] = refusal(lambda: next(iter(sought)))

    torch.manual_seed(rank)
    peers = shardtool.Loader(job.reader(local_rank=0, ranks_per_node=1, transform=noisy), num_workers=rank)
    results["peers"] = [{name: values.tolist() for name, values in batch.items()} for batch in peers]

    groups = [dist.new_group([each]) for each in range(2)]
    whole = {"local_rank": 0, "ranks_per_node": 1}
    results["own group"] = first_batch(job.reader(batch_size=4 + 2 * rank, **whole), process_group=groups[rank])
    results["partial group"] = first_batch(job.reader(), process_group=groups[rank])
    results["foreign group"] = first_batch(job.reader(), process_group=groups[1 - rank])

    os.environ["SHARDTOOL_CHECK_SECONDS"] = "1"
    if rank == 0:
        results["alone"] = first_batch(job.reader())
    dist.barrier()
    return results


if __name__ == "__main__":
    job = Job(sys.argv[1])
    dist.init_process_group("gloo")
    job.report(dist.get_rank(), unbroken_and_resumed(job, num_workers=2) | checks(job, dist.get_rank()))
    dist.destroy_process_group()
