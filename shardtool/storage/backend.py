"""What each kind of storage must provide, and the faults that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from shardtool.core.errors import BadInput, Error
from shardtool.core.urls import Entry

T = TypeVar("T")
Bytes = bytes | bytearray | memoryview
Sink = Callable[[Bytes], object]
Write = Callable[[Bytes], None]
Fence = Callable[[], None]  # raises if the right to publish has been lost
NameFilter = Callable[[str], object]

PIECE_BYTES = 2**20


class Backend(ABC):
    """Methods make one attempt and raise `Transient` if another might succeed."""

    @abstractmethod
    def stat(self, url: str) -> Entry | None: ...

    @abstractmethod
    def walk(self, folder: str) -> list[Entry]: ...

    @abstractmethod
    def children(self, folder: str, wanted: NameFilter, name_start: str = "") -> list[Entry | str]:
        """What lies directly in `folder` and has a wanted name: files as entries, and folders as URLs.

        Every wanted name begins with `name_start`, so a store may list only those.
        """

    @abstractmethod
    def receive(self, entry: Entry, start: int, stop: int, sink: Sink, any_thread: bool = False) -> None: ...

    @abstractmethod
    def remove(self, urls: Sequence[str]) -> None: ...

    def move(self, entry: Entry, url: str) -> bool:
        """Move a file without its bytes passing through this process. False if that cannot be done."""
        return False

    def abort_uploads(self, folder: str, is_own: NameFilter) -> None:  # noqa: B027
        """Only S3 keeps, and bills, the parts of an upload that was never finished."""


class Transient(Error):
    """A fault of the network or the server that may pass."""

    attempts = 10
    retry_after = 0.0  # the seconds that the server has asked for
    advice = "Check the server and the network, then run the command again; finished shards are kept."


class Unreachable(Transient):
    """No connection could be made. That is more often a wrong address than a passing fault."""

    attempts = 6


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
