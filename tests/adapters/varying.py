"""Plans whose batches vary in size, from step to step and from rank to rank."""

import shardtool
from tests.adapters.job import Job
from tests.support.data import write_table

SAMPLES = 65  # Two ranks have 33 and 32.
EXCLUDED = 2, 3, 5, 8, 13, 21, 22, 34, 35, 36, 55, 60
CASES = {
    "budget": {"manifest": "lengths.json", "batch_budget": 60},
    "sized": {"manifest": "lengths.json", "batch_size": 4},
    "excluded": {"manifest": "excluded.json", "batch_size": 4},
    "masked budget": {"manifest": "both.json", "batch_budget": 60, "remainder": "mask"},
}
# One step of plain descent, over two batches from each rank.
DESCENT = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.1, "max_steps": 1, "gradient_accumulation_steps": 2}


def length_of(number):
    return 3 + number**2 % 23 * (number % 3 == 0) + number % 2


def tokens_of(sample):
    return {"input_ids": list(range(3 + sample["id"], 3 + sample["id"] + length_of(sample["id"])))}


def planned(folder, world_size):
    job, ids = Job(folder), range(SAMPLES)
    write_table(job.folder / "raw/a.parquet", {"id": ids, "length": list(map(length_of, ids))})
    shardtool.reshard(job.folder / "raw", job.folder / "even", world_size=world_size, jobs=1)
    for name, length in ("lengths.json", "length"), ("alike.json", "1"):
        shardtool.plan(job.folder / "even", output=job.folder / name, world_size=world_size, length=length)
    for name, previous in ("excluded.json", job.manifest), ("both.json", job.folder / "lengths.json"):
        shardtool.plan(previous=previous, output=job.folder / name, exclude=f"id in {EXCLUDED}")
    shardtool.stage([job.folder / f"{name}.json" for name in ("lengths", "alike", "excluded", "both")], to=job.local)
    return job


def reader_of(job, case, **options):
    options = CASES[case] | options
    return shardtool.Reader(job.folder / options.pop("manifest"), local=job.local, **options)


def changed_reader(job, **options):
    """Of the run that `test_varying.changed` takes from one rank to two."""
    return shardtool.Reader(job.folder / "changed.json", local=job.local, batch_budget=40, **options)


def kept_in(case):
    return [each for each in range(SAMPLES) if CASES[case]["manifest"] == "lengths.json" or each not in EXCLUDED]


def batches_of(job, case, epochs=2):
    """For each rank, the ids of each batch of an unbroken run. Marked padding stays only where it is alone."""

    def ids(batch):
        return [each["id"] for each in batch if not each.get("__padding__")] or [batch[0]["id"]]

    ranks = reader_of(job, case).manifest.topology.world_size
    readers = [reader_of(job, case, rank=rank, world_size=ranks) for rank in range(ranks)]
    return [[ids(batch) for _ in range(epochs) for batch in reader] for reader in readers]
