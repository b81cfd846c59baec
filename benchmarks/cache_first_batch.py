"""The time to the first batch on an empty disk, for two shares with the same shards and the same cache."""

from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Result
from benchmarks.harness.report import Row, seconds
from benchmarks.harness.streams import SHARDS, WORKERS, Stream, distant_store, with_workers

GROWTH = 4
NOISE = 1.1


def shown(small: Result, large: Result) -> str:
    return f"{seconds(small.figure('first_batch'))}, then {seconds(large.figure('first_batch'))}"


def first_batch(bench: Bench) -> Iterator[Row]:
    with distant_store(bench) as store:
        small = Stream(bench, store, "text", 1 / GROWTH)
        large = Stream(bench, store, "text", 1, GROWTH * SHARDS, small.cache)
        for workers in WORKERS:
            option = "--workers", workers
            results = bench.race(
                small.shardtool(*option),
                large.shardtool(*option),
                small.litdata(*option),
                large.litdata(*option),
                runs=5 * bench.runs,  # Single runs of about a second differ by more than the target allows.
            )
            ours, peer = results[:2], results[2:]
            job = with_workers(f"cache, text, first batch of {SHARDS} shards, then of {GROWTH * SHARDS}", workers)
            target = f"at most {NOISE:g}x the time"
            if not all(ours):
                yield Row(job, "failed", target=target)
                continue
            ratio = ours[1].figure("first_batch") / ours[0].figure("first_batch")
            yield Row(
                job, shown(*ours), f"litdata: {shown(*peer)}" if all(peer) else "", "", ratio, target, ratio <= NOISE
            )


JOBS = {"cache-first-batch": first_batch}
