"""An epoch of batches by length on every rank, and a resume near its end: bucket_batches shardtool|lhotse FOLDER

`bucket_batches prepare FOLDER SAMPLES` writes the durations for both. lhotse gets as many buckets as `plan` chose.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import shardtool

RANKS, BUDGET = 8, 200


def prepare(folder: Path, samples: str) -> None:
    durations = np.random.default_rng(0).lognormal(2, 0.7, int(samples)).clip(1, 30).tolist()
    rows = [{"id": number, "duration": duration} for number, duration in enumerate(durations)]
    cuts = (
        {**row, "id": str(row["id"]), "type": "MonoCut", "start": 0, "channel": 0, "supervisions": []} for row in rows
    )
    (folder / "cuts.jsonl").write_text("".join(f"{json.dumps(cut)}\n" for cut in cuts))
    shardtool.reshard(rows, folder / "clips", world_size=RANKS, jobs=1)
    shardtool.plan(folder / "clips", output=folder / "run.json", world_size=RANKS, length="duration")
    shardtool.stage(folder / "run.json", to=folder / "local")


def measure(of_rank: Callable[[int], Any], pairs: Callable[[Any], Iterable[tuple[object, float]]]) -> None:
    """`pairs` gives the id and the duration of each sample in a batch."""
    ranks = [[list(pairs(batch)) for batch in of_rank(rank)] for rank in range(RANKS)]
    steps, samples = list(map(len, ranks)), [pair for own in ranks for batch in own for pair in batch]
    padded = np.zeros((RANKS, max(steps)))
    for rank, own in enumerate(ranks):
        padded[rank, : len(own)] = [len(batch) * max(duration for _, duration in batch) for batch in own]

    stopped, done = of_rank(0), steps[0] * 9 // 10
    list(itertools.islice(stopped, done))
    state, start = stopped.state_dict(), time.process_time()
    resumed = of_rank(0)
    resumed.load_state_dict(state)
    following = list(pairs(next(iter(resumed))))
    real = sum(duration for _, duration in samples)
    figures = {
        "resume": time.process_time() - start,
        "is_exact": following == ranks[0][done],
        "padding": 1 - real / padded.sum(),
        "fill": real / (BUDGET * padded.size),
        "slowest": padded.max(axis=0).sum() / padded.mean(axis=0).sum(),
        "largest": padded.max(),
        "fewest_steps": min(steps),
        "most_steps": max(steps),
        "read": len(samples),
        "distinct": len(set(samples)),
    }
    print(json.dumps(figures))


def with_shardtool(folder: Path) -> None:
    options = {"local": folder / "local", "batch_budget": BUDGET, "world_size": RANKS}
    measure(
        lambda rank: shardtool.Reader(folder / "run.json", rank=rank, **options),
        lambda batch: ((sample["id"], sample["duration"]) for sample in batch),
    )


def with_lhotse(folder: Path) -> None:
    from lhotse import CutSet
    from lhotse.dataset import DynamicBucketingSampler

    buckets = len(json.loads((folder / "run.json").read_text())["buckets"]["edges"])
    options = {"max_duration": BUDGET, "num_buckets": buckets, "shuffle": True, "world_size": RANKS}
    measure(
        lambda rank: DynamicBucketingSampler(CutSet.from_jsonl_lazy(folder / "cuts.jsonl"), rank=rank, **options),
        # It marks the cuts that it repeats to even out the last step.
        lambda batch: ((cut.id.partition("_dup")[0], cut.duration) for cut in batch),
    )


if __name__ == "__main__":
    job = {"prepare": prepare, "shardtool": with_shardtool, "lhotse": with_lhotse}[sys.argv[1]]
    job(Path(sys.argv[2]), *sys.argv[3:])
