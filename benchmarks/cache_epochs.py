"""Three epochs from a distant store, through a cache of half the share, as fast as they can be read."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness.bench import Bench, Result
from benchmarks.harness.disk_use import watching_disk
from benchmarks.harness.report import Row, cells, rate_row, size
from benchmarks.harness.streams import WORKERS, Stream, distant_store, with_workers

SHARE_OF_WORKLOAD = {"images": 0.25, "text": 0.25}
MOST_REFETCHED = 0.65


def compare(bench: Bench, stream: Stream, job: str, workers: int) -> Iterator[Row]:
    options = "--epochs", 3, "--workers", workers
    contenders = stream.shardtool(*options), stream.litdata(*options)
    folders = {each.name: each.output for each in contenders if each}
    with watching_disk(folders.values()) as peaks:
        ours, peer = bench.race(*contenders)
    yield rate_row(job, ours, peer, None, faster=1.2)

    def refetched(result: Result) -> float:
        return result.figure("later_epoch_bytes") / stream.stored_bytes[result.name]

    shown = cells(lambda result: f"{refetched(result):.0%} of {size(stream.stored_bytes[result.name])}", ours, peer)
    target, met = f"at most {MOST_REFETCHED:.0%} of the share", ours and refetched(ours) <= MOST_REFETCHED
    yield Row(f"{job}, fetched in a later epoch", *shown, target=target, met=met)

    shown = cells(lambda result: size(peaks[folders[result.name]]), ours, peer)
    target, met = f"at most {size(stream.cache)}", ours and peaks[folders[ours.name]] <= stream.cache
    yield Row(f"{job}, peak disk", *shown, target=target, met=met)


def three_epochs(bench: Bench, workload: str) -> Iterator[Row]:
    with distant_store(bench) as store:
        stream = Stream(bench, store, workload, SHARE_OF_WORKLOAD[workload])
        for workers in WORKERS:
            yield from compare(bench, stream, with_workers(f"cache, {workload}", workers), workers)


JOBS = {f"cache-epochs-{name}": partial(three_epochs, workload=name) for name in SHARE_OF_WORKLOAD}
