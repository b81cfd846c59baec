"""The CPU time of an epoch through an empty cache of half the share, for few and for many shards of one size."""

from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.process import program, run, shardtool
from benchmarks.harness.report import Row, seconds

FEW, MANY = 200, 2000
MOST_GROWTH = 12


def cached_epoch(bench: Bench, shards: int) -> Contender:
    folder, part = bench.scratch / str(shards), 0.1 * shards / MANY
    even, manifest = folder / "even", folder / "cached.json"
    source = bench.workload("text", times=part)
    run(shardtool("reshard", source, even, "--world-size", 1, "--shards", shards, "--format", "jsonl"))
    half = sum(path.stat().st_size for path in (even / "shards").iterdir()) // 2
    run(shardtool("plan", even, "-o", manifest, "--nodes", 1, "--cache", half))
    reading = program("epoch_cpu", manifest, folder / "local", bench.samples("text", part))
    return Contender(f"{shards:,} shards", reading, output=folder / "local")


def many_shards(bench: Bench) -> Iterator[Row]:
    few, many = bench.race(cached_epoch(bench, FEW), cached_epoch(bench, MANY))
    job, target = f"cache, text, CPU for {FEW} shards, then for {MANY:,}", f"at most {MOST_GROWTH}x the time"
    if not (few and many):
        yield Row(job, "failed", target=target)
        return
    before, after = few.figure("cpu"), many.figure("cpu")
    shown = f"{seconds(before)}, then {seconds(after)}"
    yield Row(job, shown, ratio=after / before, target=target, met=after <= MOST_GROWTH * before)


JOBS = {"cache-shards": many_shards}
