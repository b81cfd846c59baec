"""A model of what `reshard` costs when source, spill and DST are all S3.

python -m benchmarks.programs.cost_model            the model at 1 TB, 100 TB and 1 PB
python -m benchmarks.programs.cost_model --measure  the model beside small runs against `minio`
"""

import os
import random
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import shardtool
from shardtool.core.arguments import format_size
from shardtool.engines.budget import Budget
from tests.support.data import write_tar
from tests.support.proxy import Proxy, Request
from tests.support.s3 import S3Server, minio_server

MB, GB, TB = 10**6, 10**9, 10**12
RANGE_BYTES = 32 * 2**20  # of a download
PART_BYTES = 8 * 2**20  # of an upload
FIXED_REQUESTS = 30  # listings, the job's record, the manifest and the index
PIECE_RECORD_BYTES = 260  # in the driver; tests/resharding/test_budget.py measures it
FILE_RECORD_BYTES = 1500  # in the driver, for each source and each shard


@dataclass(frozen=True)
class Cost:
    rounds: int
    moved_bytes: int
    requests: int
    spill_bytes: int = 0
    pieces: int = 0  # held by the driver at the worst moment
    driver_bytes: int = 0


def predict(size: int, sources: int, shards: int, memory: int, jobs: int) -> Cost:
    """For `size` bytes of uncompressed tar, with `memory` for each of the `jobs`."""
    budget = Budget.of(memory, 1, jobs, remote_spill=True, data_bytes=size)
    requests = FIXED_REQUESTS + sources * (1 + ceil(size / sources / RANGE_BYTES))  # one to tell the format
    runs, buckets, pieces = max(jobs, ceil(size / budget.run_bytes)), 1, []
    while not pieces or size / buckets > budget.run_bytes:
        fan_out = budget.fan_out(size // buckets)
        if pieces:
            runs = buckets * ceil(size / buckets / budget.run_bytes)
        tasks = runs if pieces else max(jobs, runs // 8)
        pieces.append(runs * fan_out)
        requests += runs * _uploads(size / runs) + tasks + pieces[-1]  # a receipt for each task, a read for each piece
        buckets *= fan_out
    # Neighbouring tasks of the last phase both read the bucket that they share.
    shared = (min(shards, max(jobs, buckets // 8)) - 1) / buckets
    requests += round(shared * pieces[-1]) + shards * (_uploads(size / shards) + 2)  # a receipt and an ownership check
    requests += 2 * shards  # the file of origins, and its own check
    held = max(pieces[0] + sum(pieces[max(1, last - 1) : last + 1]) for last in range(len(pieces)))
    return Cost(
        rounds=len(pieces),
        moved_bytes=round(size * (2 + 2 * len(pieces) + shared)),
        requests=requests,
        spill_bytes=size * min(2, len(pieces)),
        pieces=held,
        driver_bytes=held * PIECE_RECORD_BYTES + (sources + shards) * FILE_RECORD_BYTES,
    )


def _uploads(size: float) -> int:
    return 1 if size <= PART_BYTES else 2 + ceil(size / PART_BYTES)


def observed(rounds: int, requests: Sequence[Request]) -> Cost:
    return Cost(rounds, sum(each.request_bytes + each.response_bytes for each in requests), len(requests))


def _table(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def large_jobs() -> str:
    rows = [["data", "files in, out", "workers", "`--memory`", "rounds", "moved", "requests", "spill", "driver"]]
    for size, file_size, jobs in ((TB, 250 * MB, 64), (100 * TB, GB, 1024), (1000 * TB, 2 * GB, 4096)):
        for memory in (GB, 4 * GB):
            cost = predict(size, size // file_size, size // file_size, memory, jobs)
            rows.append(
                [
                    *(format_size(size), f"{size // file_size:,}", f"{jobs:,}", format_size(memory), str(cost.rounds)),
                    *(format_size(cost.moved_bytes), f"{cost.requests / 1e6:,.1f} million"),
                    *map(format_size, (cost.spill_bytes, cost.driver_bytes)),
                ]
            )
    return _table(rows)


def write_sources(folder: Path, count: int, samples: int, sample_bytes: int) -> int:
    """Returns their size."""
    noise = random.Random(0).randbytes(sample_bytes)
    for part in range(count):
        write_tar(folder / f"{part:04d}.tar", [(f"{part}-{n}.bin", noise) for n in range(samples)])
    return sum(path.stat().st_size for path in folder.iterdir())


def small_runs() -> str:
    rows = [["data", "files in, out", "`--memory`", "rounds", "moved", "model", "requests", "model"]]
    for files, samples, sample_bytes, memory in (
        (1000, 4, 19_000, 1000 * MB),
        (1000, 4, 19_000, 30 * MB),
        (20, 500, 100_000, 1000 * MB),
        (20, 500, 100_000, 210 * MB),
    ):
        with (
            tempfile.TemporaryDirectory() as scratch,
            minio_server(Path(scratch, "minio")) as server,
            Proxy(server.endpoint) as proxy,
        ):
            os.environ.update(S3Server(proxy.endpoint).environment)
            bucket, size = server.new_bucket(), write_sources(Path(scratch, "raw"), files, samples, sample_bytes)
            server.upload(Path(scratch, "raw"), f"{bucket}/raw")
            made = shardtool.reshard(f"{bucket}/raw", f"{bucket}/even", nodes=4, shards=files, memory=memory, jobs=1)
            real, model = observed(made.rounds, proxy.requests), predict(size, files, files, memory, 1)
        rows.append(
            [
                *(format_size(size), f"{files:,}", format_size(memory), f"{real.rounds} (model {model.rounds})"),
                *(format_size(real.moved_bytes), format_size(model.moved_bytes)),
                *(f"{real.requests:,}", f"{model.requests:,}"),
            ]
        )
    return _table(rows)


if __name__ == "__main__":
    print(small_runs() if "--measure" in sys.argv else large_jobs())
