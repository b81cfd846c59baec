"""Resharding with a small `--memory`: pieces too large for it, and ten times the samples."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.page_cache import warm
from benchmarks.harness.process import shardtool
from benchmarks.harness.report import MB, Row, memory_row, seconds

MEMORY = 256 * MB
LIMIT = MEMORY + 300 * MB
SAMPLE_BYTES = {"images": 100_000, "captions": 2048, "text": 1000}  # uncompressed, roughly


def reshard(bench: Bench, name: str, source: Path, shards: int | None = None) -> Contender:
    out = bench.scratch / "out"
    layout = ["--world-size", 1, "--shards", shards] if shards else ["--world-size", 8]
    command = shardtool("reshard", source, out, *layout, "--memory", f"{MEMORY // MB}MB")
    return Contender(name, command, output=out, before=lambda: warm(source))


def oversized(
    bench: Bench, workload: str, what: str, layout: str, shards: int | None = None, times: int = 1
) -> Iterator[Row]:
    source = bench.workload(workload, layout=layout, times=times)
    (ours,) = bench.race(reshard(bench, "shardtool", source, shards), runs=0)
    row = memory_row(f"reshard {workload} in {MEMORY // MB} MB, {what}", ours, limit=LIMIT)
    if bench.samples(workload, times) * SAMPLE_BYTES[workload] <= MEMORY:
        row = replace(row, target="none: it fits at this scale", met=None)
    yield row


def tenfold(bench: Bench, workload: str) -> Iterator[Row]:
    # Half a workload is still larger than the memory, and takes long enough that start-up hides little.
    small, large = bench.race(
        reshard(bench, "a tenth", bench.workload(workload, times=0.5)),
        reshard(bench, "shardtool", bench.workload(workload, times=5)),
    )
    job, target = f"reshard {workload} in {MEMORY // MB} MB, ten times the samples", "at most 12x the time"
    if small and large:
        ratio = large.seconds / small.seconds
        measured = f"{seconds(large.seconds)} for {bench.samples(workload, 5):,}, {seconds(small.seconds)} for a tenth"
        yield Row(job, measured, ratio=ratio, target=target, met=ratio <= 12)
    else:
        yield Row(job, "failed", target=target)
    yield memory_row(f"{job}, memory", large, limit=LIMIT)


JOBS = {
    "memory-shard-images": partial(oversized, workload="images", what="one output shard", layout="uneven", shards=1),
    "memory-shard-text": partial(oversized, workload="text", what="one output shard", layout="uneven", shards=1),
    "memory-row-group": partial(oversized, workload="text", what="one row group", layout="single"),
    "memory-source-tar": partial(oversized, workload="images", what="one source", layout="single"),
    "memory-source-gzip": partial(oversized, workload="captions", what="one gzipped source", layout="gzip"),
    "memory-source-long": partial(
        oversized, workload="captions", what="ten times the samples in one source", layout="single", times=10
    ),
    "tenfold-captions": partial(tenfold, workload="captions"),
    "tenfold-text": partial(tenfold, workload="text"),
}
