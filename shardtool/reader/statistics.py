"""What a reader has delivered, and how long the training loop has waited for it."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardtool.core.errors import Error

WAITING_METRIC = "shardtool/waiting"

Tally = Iterable[tuple[int, int, int]]  # datasets, each with its samples and its tokens


class Delivery(NamedTuple):
    """One step's batch, which is None if it is empty. Its counts travel with it, also from a worker process."""

    batch: Any
    samples: int = 0
    padding: int = 0
    skipped: int = 0
    fetched_bytes: int = 0
    repaired: int = 0
    tally: Tally = ()


def all_skipped(rank: int) -> Error:
    return Error(f"The transform returned None for every sample of rank {rank}. It must return those to keep.")


class Statistics:
    def __init__(self, names: list[str]) -> None:
        """`names` are those of the datasets."""
        self.names, self._samples, self._tokens = names, [0] * len(names), [0] * len(names)
        self.samples = self.padding = self.skipped = self.fetched_bytes = self.repaired = 0
        self.waited_seconds = self.seconds = 0.0
        self._reported = 0.0, 0.0

    def counting(self, deliveries: Iterable[Delivery]) -> Iterator[Any]:
        """Their batches. The clock is read at each one, since a loop may stop without ending this generator."""
        asked = time.perf_counter()
        for batch, samples, padding, skipped, fetched_bytes, repaired, tally in deliveries:
            given = time.perf_counter()
            self.samples += samples
            self.padding += padding
            self.skipped += skipped
            self.fetched_bytes += fetched_bytes
            self.repaired += repaired
            for dataset, count, tokens in tally:
                self._samples[dataset] += count
                self._tokens[dataset] += tokens
            self.waited_seconds += given - asked
            self.seconds += given - asked
            yield batch
            asked = time.perf_counter()
            self.seconds += asked - given

    def to_dict(self) -> dict[str, Any]:
        totals = {name: value for name, value in vars(self).items() if isinstance(value, int | float)}
        return {**totals, "tokens": sum(self._tokens), **self._by_dataset()}

    def _by_dataset(self) -> dict[str, int]:
        rows = zip(self.names, self._samples, self._tokens, strict=True)
        return {
            key: n for name, *row in rows for key, n in zip((f"samples/{name}", f"tokens/{name}"), row, strict=True)
        }

    def metrics(self) -> dict[str, int]:
        """For a framework to log. Counts that say nothing, as of tokens among pictures, are left out."""
        kinds = ("samples", "tokens") if any(self._tokens) else ("samples",) if len(self.names) > 1 else ()
        return {f"shardtool/{key}": count for key, count in self._by_dataset().items() if key.startswith(kinds)}

    def recent_waiting(self) -> float:
        """The share of the time that was spent waiting, since this was last asked."""
        (waited, seconds), self._reported = self._reported, (self.waited_seconds, self.seconds)
        return (self.waited_seconds - waited) / (self.seconds - seconds) if self.seconds > seconds else 0.0
