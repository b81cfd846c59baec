"""Three processes are the stages of one pipeline, or the peers of fewer data ranks."""

import os
import sys

import torch.distributed as dist

import shardtool
from tests.adapters.job import Job, refusal
from tests.support.data import ids_of


def read(batch_size=4, rank=0, world_size=1):
    return ids_of(shardtool.Loader(job.reader(batch_size, rank=rank, world_size=world_size), collate_fn=list))


if __name__ == "__main__":
    job = Job(sys.argv[1])
    dist.init_process_group("gloo")
    stage, results = dist.get_rank(), {}
    dist.barrier()
    results["uneven peers"] = refusal(lambda: read(rank=stage // 2, world_size=2))
    results["peers that disagree"] = refusal(lambda: read(4 + stage))
    results["together"] = None if stage == 1 else read()
    dist.barrier()

    # The last stage begins only once the first has delivered, as when it waits for that one's output.
    results["in turn"] = read(5) if stage == 0 else None
    dist.barrier()
    results["in turn"] = read(5) if stage == 2 else results["in turn"]
    dist.barrier()

    os.environ["SHARDTOOL_CHECK_SECONDS"] = "1"
    results["half of the data"] = refusal(lambda: read(6, world_size=2)) if stage == 0 else None
    del os.environ["SHARDTOOL_CHECK_SECONDS"]
    dist.barrier()
    results["after a failed check"] = refusal(lambda: read(rank=stage, world_size=3))
    job.report(stage, results)
    dist.barrier()
    dist.destroy_process_group()
