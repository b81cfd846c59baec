"""Reading images that are not in the page cache."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.bench import Bench
from benchmarks.harness.readers import litdata_reader, shardtool_reader
from benchmarks.harness.report import Row, cells, rate_row, size

# Over a whole epoch every byte read ahead is used in the end, which would hide the waste.
SHARE_OF_EPOCH = 0.1


def read_cold(bench: Bench) -> Iterator[Row]:
    samples = bench.samples("images", SHARE_OF_EPOCH)
    ours, peer = bench.race(
        shardtool_reader(bench, bench.workload("images"), "read_cold", samples, cold=True),
        litdata_reader(bench, "images", "read_cold", samples, cold=True),
    )
    job = "read images, cold cache, a tenth of an epoch"
    shown = cells(lambda result: f"{size(result.figure('read'))} read", ours, peer)
    row = Row(f"{job}, bytes", *shown, target="at most 1.1x the bytes needed")
    if ours:
        ratio = ours.figure("read") / ours.figure("needed")
        row = replace(row, floor=f"needed: {size(ours.figure('needed'))}", ratio=ratio, met=ratio <= 1.1)
    yield row
    yield rate_row(job, ours, peer, None, faster=None)


JOBS = {"read-cold": read_cold}
