"""What a reader has delivered, and how long the training loop has waited for it."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardtool.core.errors import Error

WAITING_METRIC = "shardtool/waiting"


class Delivery(NamedTuple):
    """One step's batch, which is None if it is empty. Its counts travel with it, also from a worker process."""

    batch: Any
    samples: int = 0
    padding: int = 0
    skipped: int = 0
    fetched_bytes: int = 0
    repaired: int = 0


def all_skipped(rank: int) -> Error:
    return Error(f"The transform returned None for every sample of rank {rank}. It must return those to keep.")


class Statistics:
    def __init__(self) -> None:
        self.samples = self.padding = self.skipped = self.fetched_bytes = self.repaired = 0
        self.waited_seconds = self.seconds = 0.0
        self._reported = 0.0, 0.0

    def counting(self, deliveries: Iterable[Delivery]) -> Iterator[Any]:
        """Their batches. The clock is read at each one, since a loop may stop without ending this generator."""
        asked = time.perf_counter()
        for batch, samples, padding, skipped, fetched_bytes, repaired in deliveries:
            given = time.perf_counter()
            self.samples += samples
            self.padding += padding
            self.skipped += skipped
            self.fetched_bytes += fetched_bytes
            self.repaired += repaired
            self.waited_seconds += given - asked
            self.seconds += given - asked
            yield batch
            asked = time.perf_counter()
            self.seconds += asked - given

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def recent_waiting(self) -> float:
        """The share of the time that was spent waiting, since this was last asked."""
        (waited, seconds), self._reported = self._reported, (self.waited_seconds, self.seconds)
        return (self.waited_seconds - waited) / (self.seconds - seconds) if self.seconds > seconds else 0.0
