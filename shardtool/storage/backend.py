"""What each kind of store must provide, and the retry rule they share."""

import os
import random
import threading
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar, runtime_checkable

from shardtool.core.errors import BadInput, Error
from shardtool.core.urls import Entry

T = TypeVar("T")
Bytes = bytes | bytearray | memoryview
Sink = Callable[[Bytes], object]
NameFilter = Callable[[str], object]

PIECE_BYTES = 2**20
_FIRST_DELAY = 0.1
_LONGEST_DELAY, _LONGEST_ASKED_DELAY = 10.0, 60.0
_ATTEMPTS, _ATTEMPTS_TO_CONNECT = 10, 6
_jitter = random.SystemRandom()


class Upload(Protocol):
    """A file that appears whole on `commit`, or not at all."""

    def write(self, data: Bytes) -> None: ...

    def commit(self) -> None: ...

    def abort(self) -> None: ...


@runtime_checkable
class ExclusiveUpload(Protocol):
    def commit_if_absent(self) -> bool:
        """If this returns False, nothing was replaced and `commit` can still be called."""


@runtime_checkable
class Multipart(Protocol):
    """A store that keeps, and bills, the parts of an upload that was never finished."""

    def abort_uploads(self, folder: str, is_own: Callable[[str], object]) -> None: ...


@runtime_checkable
class Mover(Protocol):
    def move(self, entry: Entry, url: str) -> bool:
        """Move a file without its bytes passing through this process. False if the store cannot."""


@runtime_checkable
class LoopReceiver(Protocol):
    """A store whose driver receives everything on one event loop."""

    def receive_on_loop(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        """Like `receive`, but `sink` runs on the loop's thread, which saves handing each piece to another."""


class Backend(Protocol):
    """Methods make one attempt and raise `Transient` if another might succeed."""

    def stat(self, url: str) -> Entry | None: ...

    def walk(self, folder: str) -> list[Entry]: ...

    def children(self, folder: str, wanted: NameFilter, name_start: str = "") -> list[Entry | str]:
        """What lies directly in `folder` and has a wanted name: files as entries, and folders as URLs.

        Every wanted name begins with `name_start`, so a store may list only those.
        """

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink) -> None: ...

    def upload(self, url: str, scratch: str | None, durable: bool) -> Upload: ...

    def remove(self, urls: Sequence[str]) -> None: ...

    def tidy(self, folder: str) -> None:
        """Remove empty folders."""


class Transient(Error):
    """A fault of the network or the server that may pass."""

    retry_after = 0.0  # the seconds that the server has asked for


class Unreachable(Transient):
    """No connection could be made. That is more often a wrong address than a passing fault."""


class GaveUp(Error):
    """A fault that might have passed did not."""


class Denied(Error):
    """The credentials do not allow it. A store may also answer so for a name that does not exist."""


class Missing(Error):
    """No such file."""


def missing(url: str) -> Missing:
    return Missing(f"{url} does not exist. Check the path.")


def changed(url: str) -> BadInput:
    return BadInput(f"{url} changed while it was being read. Wait for its writer to finish, then start again.")


def link_loop(folder: str) -> BadInput:
    return BadInput(f"{folder} is a link to a folder that contains it. Remove the link.")


class Backoff:
    """Waits between attempts, with jitter because every node stages at the same moment."""

    def __init__(self, attempts: int | None = None, cancelled: threading.Event | None = None) -> None:
        configured = os.environ.get("SHARDTOOL_ATTEMPTS", "")
        self._attempts = attempts or (int(configured) if configured.isdecimal() else None)
        self._cancelled = cancelled
        self.failures = 0

    def wait(self, fault: Transient) -> None:
        self.failures += 1
        usual = _ATTEMPTS_TO_CONNECT if isinstance(fault, Unreachable) else _ATTEMPTS
        delay = max(self.delay(), min(fault.retry_after, _LONGEST_ASKED_DELAY))
        if self.failures >= (self._attempts or usual) or (self._cancelled or threading.Event()).wait(delay):
            raise GaveUp(
                f"{fault} Gave up after {self.failures} attempts. Check the server and the network, "
                "then run the command again; finished shards are kept."
            ) from None

    def delay(self) -> float:
        return min(_LONGEST_DELAY, _FIRST_DELAY * 2.0 ** min(self.failures - 1, 20)) * _jitter.uniform(0.5, 1)


def retrying(attempt: Callable[[], T], attempts: int | None = None, cancelled: threading.Event | None = None) -> T:
    backoff = Backoff(attempts, cancelled)
    while True:
        try:
            return attempt()
        except Transient as fault:
            backoff.wait(fault)
