"""The part of its time that training spends in the loader after the first block, when the store is the faster."""

from collections.abc import Iterator

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Row, cells
from benchmarks.harness.streams import WORKERS, Stream, distant_store, with_workers

STEP_SECONDS = 0.05
MOST_WAITING = 0.02


def waiting(bench: Bench) -> Iterator[Row]:
    with distant_store(bench) as store:
        stream = Stream(bench, store, "images", 0.25)
        for workers in WORKERS:
            options = "--epochs", 2, "--step-seconds", STEP_SECONDS, "--workers", workers
            ours, *others = bench.race(stream.shardtool(*options), stream.litdata(*options), stream.staged(*options))
            yield Row(
                with_workers(f"cache, images, waiting with steps of {STEP_SECONDS * 1000:g} ms", workers),
                *cells(lambda result: f"{result.figure('waiting'):.1%}", ours, *others),
                target=f"under {MOST_WAITING:.0%}",
                met=ours and ours.figure("waiting") < MOST_WAITING,
            )


JOBS = {"cache-waiting": waiting}
