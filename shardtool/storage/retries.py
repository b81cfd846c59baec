"""How often, and for how long, a request is tried again."""

import logging
import math
import os
import random
import threading
import time
from collections.abc import Callable

from shardtool.core.errors import UsageError
from shardtool.storage.backend import GaveUp, T, Transient

_FIRST_DELAY = 0.1
_LONGEST_DELAY, _LONGEST_ASKED_DELAY = 10.0, 60.0
_USUAL_PATIENCE_SECONDS = 600
_SILENT_SECONDS, _SECONDS_BETWEEN_NOTICES = 2.0, 30.0
_jitter = random.SystemRandom()
_noticed_at: dict[int, float] = {}  # by process, so that its many requests give one notice


def patience_seconds() -> int:
    """How long training waits for a store that has answered it before."""
    configured = os.environ.get("SHARDTOOL_PATIENCE") or str(_USUAL_PATIENCE_SECONDS)
    if not configured.isdecimal():
        raise UsageError(f"SHARDTOOL_PATIENCE is {configured!r}. Set it to a whole number of seconds, such as 600.")
    return int(configured)


def usual_delay(earlier_failures: int) -> float:
    return min(_LONGEST_DELAY, _FIRST_DELAY * 2.0 ** min(earlier_failures, 20)) * _jitter.uniform(0.5, 1)


class Backoff:
    """Waits between the attempts at one request, with jitter because every node stages at the same moment."""

    def __init__(
        self,
        attempts: int | None = None,
        cancelled: threading.Event | None = None,
        patience: Callable[[], int | None] = lambda: None,
    ) -> None:
        """It gives up after `attempts`, or else after the seconds that `patience` gives, or else as the fault says."""
        configured = os.environ.get("SHARDTOOL_ATTEMPTS", "")
        self._attempts = attempts or (int(configured) if configured.isdecimal() else None)
        self._cancelled = cancelled
        self._patience = patience
        self._failing_since = 0.0
        self.failures = 0

    def wait(self, fault: Transient) -> None:
        delay = max(usual_delay(self.failures), min(fault.retry_after, _LONGEST_ASKED_DELAY))
        if not self.failures:
            self._failing_since = time.monotonic()
        self.failures += 1
        if self._attempts or (patience := self._patience()) is None:
            is_over = self.failures >= (self._attempts or fault.attempts)
            outcome = f"Gave up after {self.failures} attempt{'s' * (self.failures > 1)}."
        else:
            waited = time.monotonic() - self._failing_since
            is_over, delay = waited >= patience, min(delay, patience - waited)
            outcome = f"Gave up after {waited:.0f} s; SHARDTOOL_PATIENCE sets that time."
            if not is_over and waited + delay > _SILENT_SECONDS:
                _give_notice(fault, patience - waited)
        if is_over or (self._cancelled or threading.Event()).wait(delay):
            raise GaveUp(f"{fault} {outcome} {fault.advice}") from None

    def retry(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except Transient as fault:
                self.wait(fault)


def retrying(attempt: Callable[[], T]) -> T:
    return Backoff().retry(attempt)


def _give_notice(fault: Transient, seconds_left: float) -> None:
    if (now := time.monotonic()) - _noticed_at.get(os.getpid(), -math.inf) >= _SECONDS_BETWEEN_NOTICES:
        _noticed_at[os.getpid()] = now
        logging.getLogger("shardtool").warning(
            "shardtool is waiting for the store, for up to %d s more. %s", math.ceil(seconds_left), fault
        )
