"""Batches by length beside lhotse's, and what buckets cost for each million samples."""

from collections.abc import Callable, Iterator

from benchmarks.harness.bench import Bench, Contender, Result
from benchmarks.harness.process import program, run
from benchmarks.harness.report import Row, cells, seconds
from benchmarks.programs import bucket_batches, bucket_costs

DURATIONS = 40_000
SHARDS, ROWS = 32, 125_000


def batches(bench: Bench) -> Iterator[Row]:
    folder, samples = bench.scratch, round(DURATIONS * bench.scale)
    run(program("bucket_batches", "prepare", folder, samples))
    own, other = (Contender(name, program("bucket_batches", name, folder)) for name in ("shardtool", "lhotse"))
    ours, peer = bench.race(own, bench.peer(other))

    def row(job: str, show: Callable[[Result], str], target: str = "", is_met: Callable[[Result], bool] = bool) -> Row:
        met = is_met(ours) if ours and target else None
        return Row(f"buckets, {job}", *cells(show, ours, peer, None), target=target, met=met)

    def limited(job: str, name: str, form: str, bound: str, limit: float) -> Row:
        within = limit.__ge__ if bound == "at most" else limit.__le__
        target = f"{bound} {form.format(limit)}"
        return row(job, lambda each: form.format(each.figure(name)), target, lambda each: within(each.figure(name)))

    yield limited("filler within batches", "padding", "{:.1%}", "at most", 0.08)
    yield limited("real length over the budget", "fill", "{:.1%}", "at least", 0.75)
    yield limited("slowest rank over the mean", "slowest", "{:.3f}", "at most", 1.15)
    yield limited("largest batch with its filler", "largest", "{:.1f}", "at most", float(bucket_batches.BUDGET))
    yield row(
        "steps on each rank",
        lambda each: " to ".join(dict.fromkeys(f"{each.figure(name):,.0f}" for name in ("fewest_steps", "most_steps"))),
        "equal",
        lambda each: each.figure("fewest_steps") == each.figure("most_steps"),
    )
    yield row(
        "samples in an epoch",
        lambda each: f"{each.figure('read'):,.0f}, of which {each.figure('distinct'):,.0f} differ",
        "each once",
        lambda each: each.figure("read") == each.figure("distinct") == samples,
    )
    yield row(
        "resuming at 90% of an epoch",
        lambda each: f"{seconds(each.figure('resume'))} of CPU, {'exact' if each.figure('is_exact') else 'inexact'}",
    )


def costs(bench: Bench) -> Iterator[Row]:
    dataset, out, rows = bench.scratch / "hollow", bench.scratch / "out", round(ROWS * bench.scale)
    run(program("hollow_dataset", dataset, SHARDS, rows, "annotated"))
    (result,) = bench.race(Contender("shardtool", program("bucket_costs", dataset, out), output=out))
    for job, name, samples in (
        ("`plan --length`", "plan", SHARDS * rows),
        ("`plan --from --resume` with buckets", "change", SHARDS * rows),
        ("a Reader's first batch with buckets, on one rank", "first_batch", SHARDS * rows // bucket_costs.RANKS),
    ):
        each_million = f"{seconds(result.figure(name) * 1e6 / samples)} of CPU a million" if result else "failed"
        yield Row(f"{job}, {samples:,} samples", each_million)


JOBS = {"buckets-batches": batches, "buckets-costs": costs}
