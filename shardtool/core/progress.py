"""Progress reports, which the library hands to a callback and never prints."""

import threading
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """How far a phase has got, in bytes."""

    phase: str
    done: int
    total: int | None
    notice: str = ""  # what the user should know before a costly phase. Only its first report has one.


ProgressCallback = Callable[[Progress], None]


class Meter:
    """Counts the work of one phase, from any thread."""

    def __init__(self, callback: ProgressCallback | None, phase: str, total: int | None) -> None:
        self._callback = callback
        self._phase = phase
        self._total = total
        self._done = 0
        self._lock = threading.Lock()
        self.advance(0)

    def advance(self, amount: int) -> None:
        if self._callback is None:
            return
        with self._lock:
            self._done += amount
            # Work that is retried is reported twice, so the count could otherwise pass the total.
            done = self._done if self._total is None else min(self._done, self._total)
            self._callback(Progress(self._phase, done, self._total))

    def finish(self) -> None:
        self._total = self._done if self._total is None else self._total
        self.advance(max(0, self._total - self._done))
