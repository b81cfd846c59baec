"""The part of its time that training spends in the loader after the first block, when the store is the faster."""

from collections.abc import Iterator

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Row, cells
from benchmarks.harness.streams import Stream, distant_store

STEP_SECONDS = 0.2  # Training then takes 16 MB a second, about a quarter of what the store gives.
MOST_WAITING = 0.02


def waiting(bench: Bench) -> Iterator[Row]:
    with distant_store(bench) as store:
        stream = Stream(bench, store, "images", 0.125)
        options = "--epochs", 2, "--step-seconds", STEP_SECONDS, "--workers", 0
        ours, *others = bench.race(stream.shardtool(*options), stream.litdata(*options), stream.staged(*options))
    yield Row(
        f"cache, images, waiting with steps of {STEP_SECONDS * 1000:g} ms",
        *cells(lambda result: f"{result.figure('waiting'):.1%}", ours, *others),
        target=f"under {MOST_WAITING:.0%}",
        met=ours and ours.figure("waiting") < MOST_WAITING,
    )


JOBS = {"cache-waiting": waiting}
