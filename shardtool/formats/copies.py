"""Local copies of remote files, kept from the survey that downloads them until their samples are read."""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from shardtool.core.checksums import checksum
from shardtool.storage import Entry
from shardtool.storage.local import opened_folder, try_lock

_PREFIX = "shardtool-copies-"


@dataclass(frozen=True)
class Copies:
    """A file that is not kept, for lack of room or because another machine fetched it, is simply fetched again."""

    folder: str
    reserve: int  # bytes of the disk that copies leave free
    keeping: bool = True  # otherwise this is the last reading, which removes each copy as it opens it

    def _path(self, entry: Entry, state: str = "whole") -> str:
        return os.path.join(self.folder, f"{checksum(os.fsencode(entry.url))}.{state}.copy")

    def opened(self, entry: Entry) -> IO[bytes] | None:
        try:
            file = open(self._path(entry), "rb", buffering=0)  # noqa: SIM115
        except OSError:
            return None
        if not self.keeping:
            with contextlib.suppress(OSError):
                os.remove(file.name)
        return file

    def created(self, entry: Entry) -> IO[bytes] | None:
        """A file to download into, if there is room to keep it."""
        with contextlib.suppress(OSError):
            if self.keeping and shutil.disk_usage(self.folder).free - entry.size >= self.reserve:
                return open(self._path(entry, "part"), "w+b", buffering=0)
        return None

    def keep(self, entry: Entry) -> None:
        """Say that the download is complete."""
        with contextlib.suppress(FileNotFoundError):
            os.rename(self._path(entry, "part"), self._path(entry))


@contextlib.contextmanager
def keeping_copies(parent: str | None) -> Iterator[Copies]:
    """The folder is locked while it is in use, so the next command can remove one that a killed command left."""
    parent = parent or tempfile.gettempdir()
    for other in glob.glob(os.path.join(glob.escape(parent), _PREFIX + "*")):
        with contextlib.suppress(OSError), opened_folder(other) as descriptor:
            if try_lock(descriptor):
                shutil.rmtree(other)
    with contextlib.ExitStack() as held:
        folder = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):  # another command took it for a leftover
            try_lock(held.enter_context(opened_folder(folder)))
        yield Copies(folder, shutil.disk_usage(parent).free // 2)
