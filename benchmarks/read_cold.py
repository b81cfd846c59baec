"""Reading samples that are not in the page cache."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.harness.bench import Bench, Result
from benchmarks.harness.readers import litdata_reader, shardtool_reader, staged
from benchmarks.harness.report import Row, cells, rate_row, size

# Over a whole epoch every byte read ahead is used in the end, which would hide the waste.
SHARE_OF_EPOCH = 0.1
FEW_SAMPLES = 2000  # so few that hardly any two share a page
SLACK_BYTES = 24_000


def read_images(bench: Bench) -> Iterator[Row]:
    samples, data = bench.samples("images", SHARE_OF_EPOCH), staged(bench, bench.workload("images"), 16)
    ours, peer = bench.race(
        shardtool_reader("shardtool", ("read_cold", "reader", samples), data, cold=True),
        litdata_reader(bench, "images", ("read_cold", "litdata", samples), cold=True),
    )
    job = "`Reader`, images, cold, a tenth of an epoch"
    shown = cells(lambda result: f"{size(result.figure('read'))} read", ours, peer)
    row = Row(f"{job}, bytes", *shown, target="at most 1.1x the bytes needed")
    if ours:
        ratio = ours.figure("read") / ours.figure("needed")
        row = replace(row, floor=f"needed: {size(ours.figure('needed'))}", ratio=ratio, met=ratio <= 1.1)
    yield row
    yield rate_row(job, ours, peer, None, faster=None)


def bytes_per_sample(bench: Bench, workload: str, format: str) -> Iterator[Row]:
    data = staged(bench, bench.workload(workload), 256, format)
    samples = min(FEW_SAMPLES, bench.samples(workload, SHARE_OF_EPOCH))
    ways = {"`Loader`": "loader", "`batch()`": "batch"}
    results = bench.race(
        *(shardtool_reader(name, ("read_cold", way, samples), data, cold=True) for name, way in ways.items())
    )
    job, target = f"cold, {workload} as {format}, 256 shards", f"its own size plus {size(SLACK_BYTES)}"
    if not all(results):
        yield Row(job, "failed", target=target)
        return

    def shown(result: Result) -> str:
        return f"{result.name}: {result.figure('read') / samples / 1000:.1f} kB a sample"

    own = results[0].figure("needed") / samples
    ratio = max(result.figure("read") for result in results) / samples / (own + SLACK_BYTES)
    yield Row(job, "; ".join(map(shown, results)), "", f"its size: {own / 1000:.1f} kB", ratio, target, ratio <= 1)


CASES = [
    ("images", "tar"),
    ("captions", "tar"),
    ("text", "parquet"),
    ("text", "arrow"),
    ("text", "jsonl"),
    ("wide", "parquet"),
    ("tokens", "parquet"),
]
JOBS = {"cold-images": read_images} | {
    f"cold-{format}-{workload}": partial(bytes_per_sample, workload=workload, format=format)
    for workload, format in CASES
}
