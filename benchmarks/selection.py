"""Choosing among 50 million samples by an annotation, and reading what was chosen beside reading everything."""

import json
from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.process import program, run, shardtool
from benchmarks.harness.readers import shardtool_reader, staged
from benchmarks.harness.report import MB, Row, memory_row, rate_row, seconds
from benchmarks.scale import limit_row, whole_process

SHARDS, ROWS = 400, 125_000
TOPOLOGY = ("--nodes", 8, "--ranks-per-node", 8)
STEPS = 20_000  # before the change, which is about 40% of the epoch
WHERE = ("--where", "score > 0.5")
SELECTIONS = {
    "a half": ("--where", "{} < 0.5"),
    "a hundredth": ("--where", "{} < 0.01"),
    "fractions": ("--repeat", "{}"),
}


def plan(bench: Bench) -> Iterator[Row]:
    folder, rows = bench.scratch, round(ROWS * bench.scale)
    whole, tenth, first, state, out = (folder / name for name in ("whole", "tenth", "first.json", "state.json", "out"))
    run(program("hollow_dataset", whole, SHARDS, rows, "annotated"))
    run(program("hollow_dataset", tenth, SHARDS // 10, rows, "annotated"))
    run(shardtool("plan", whole, "-o", first, *TOPOLOGY, *WHERE))
    run(program("resume_later", first, state, round(STEPS * bench.scale)))

    def planning(name: str, *arguments: object) -> Contender:
        return Contender(name, shardtool("plan", *arguments, "-o", out / "manifest.json"), output=out)

    small, *results = bench.race(
        planning("a tenth", tenth, *TOPOLOGY, *WHERE),
        planning("`plan --where`", whole, *TOPOLOGY, *WHERE),
        planning("`plan --balance-by`, 1,000 classes", whole, *TOPOLOGY, "--balance-by", "label"),
        planning("`plan --resume`, another threshold", "--from", first, "--resume", state, "--where", "score > 0.4"),
    )
    where, *others = results
    job = f"`plan --where`, {SHARDS * rows:,} samples"
    yield limit_row(job, whole_process(where), 10)
    yield memory_row(f"{job}, memory", where, limit=1000 * MB)
    if where and small:
        times, ratio = f"{seconds(where.seconds)}, {seconds(small.seconds)} for a tenth", where.seconds / small.seconds
        yield Row(f"{job}, growth", times, ratio=ratio, target="at most 12x the time", met=ratio <= 12)
    for each in filter(None, others):
        yield Row(each.name, seconds(each.seconds))
        yield memory_row(f"{each.name}, memory", each, limit=1000 * MB)


def read(bench: Bench, workload: str, shards: int, column: str, *options: str) -> Iterator[Row]:
    """The column is uniform from 0 to 1. The floor has a selection's share of the costs of starting an epoch."""
    source, samples = bench.workload(workload), bench.samples(workload)
    shards = min(shards, samples // 10)
    whole, local = staged(bench, source, shards)
    readings = [("everything", samples, whole)]
    for name, (flag, sql) in SELECTIONS.items():
        manifest = whole.with_name(f"{name}.json")
        run(shardtool("plan", whole.parent, "-o", manifest, "--world-size", 1, flag, sql.format(column)))
        run(shardtool("stage", manifest, "--to", local))
        entries = sum(json.loads(manifest.read_text())["datasets"][0]["selection"]["entries"])
        readings += [(name, entries, manifest), ("as many of everything", entries, whole)]
    peer, *results = bench.race(
        *(shardtool_reader(name, ("read_samples", n), (path, local), *options) for name, n, path in readings)
    )
    for name, ours, floor in zip(SELECTIONS, results[::2], results[1::2], strict=True):
        yield rate_row(f"`Reader`, {workload}, {shards:,} shards, {name}", ours, peer, floor, faster=0.8)


JOBS = {
    "selection-plan": plan,
    "selection-read-text": lambda bench: read(bench, "text", 16, "score"),
    "selection-many-shards": lambda bench: read(bench, "text", 4000, "score"),
    "selection-read-wide": lambda bench: read(bench, "wide", 16, "c0", "numpy"),
}
