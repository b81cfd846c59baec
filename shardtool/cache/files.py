"""The files and the locks of the caches in a staged folder."""

import enum
import errno
import fcntl
import glob
import os
import re
import struct
import weakref
from collections import defaultdict

from shardtool.core.errors import Error
from shardtool.documents.staged import StagedFolder

LOCKS_NAME = "locks"
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_NAME_DIGITS = 14
# A reservation is an empty file whose name tells its size.
_OWN_NAME = re.compile(r"\.?([0-9a-f]{32}-staged)\.(?:room-(\d+)|(?:tar|jsonl|rows|idx|raw)(\.partial)?)")
_opened: "weakref.WeakSet[Locks]" = weakref.WeakSet()


class Lock(enum.IntEnum):
    # Of the whole folder:
    IN_USE = 0  # shared by every reader
    ROOM = 1  # held while room is counted and made
    TURN = 2  # held by the one reader that may evict what others want
    # Of a shard:
    READING = 3  # shared for the moments in which its files are touched
    WANTED = 4  # shared by those who will read it soon
    FETCHING = 5


def request_lock(descriptor: int, command: int, kind: int, lock: Lock, name: str = "") -> int:
    """A shard's name begins with a hash, which picks its byte of the file."""
    byte = (lock << 4 * _NAME_DIGITS) + int(name[:_NAME_DIGITS] or "0", 16)
    return int(_FLOCK.unpack(fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0)))[0])


def is_in_use(cache: str) -> bool:
    """It takes no lock and needs no right to write."""
    with open(os.path.join(cache, LOCKS_NAME), "rb") as file:
        return request_lock(file.fileno(), fcntl.F_OFD_GETLK, fcntl.F_WRLCK, Lock.IN_USE) != fcntl.F_UNLCK


def caches_in(folder: StagedFolder) -> list[str]:
    return sorted(map(os.path.dirname, glob.glob(f"{glob.escape(folder.caches)}/{'[0-9a-f]' * 32}/{LOCKS_NAME}")))


def files_by_shard(cache: str) -> dict[str, list[re.Match[str]]]:
    found = defaultdict(list)
    for match in filter(None, map(_OWN_NAME.fullmatch, os.listdir(cache))):
        found[match[1]].append(match)
    return found


def cached_files(cache: str) -> list[str]:
    """Offsets files come first, since each says that its shard is whole and so must be removed first."""
    names = [match[0] for files in files_by_shard(cache).values() for match in files]
    return [os.path.join(cache, name) for name in sorted(names, key=lambda name: not name.endswith(".idx"))]


class Locks:
    """Locks on single bytes of one empty file. Any number of them take one descriptor, and they die with their holder.

    Two of these objects exclude each other even within one process.
    """

    def __init__(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self._folder = folder
        self._descriptor = os.open(os.path.join(folder, LOCKS_NAME), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.close.atexit = False
        _opened.add(self)

    def _request(self, command: int, kind: int, lock: Lock, name: str) -> int:
        try:
            return request_lock(self._descriptor, command, kind, lock, name)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL):
                raise
            raise Error(
                f"The file system of {self._folder} has no locks, which a cache needs. Use a folder on a local disk."
            ) from None

    def share(self, lock: Lock, name: str = "") -> None:
        self._request(fcntl.F_OFD_SETLKW, fcntl.F_RDLCK, lock, name)

    def take(self, lock: Lock, name: str = "") -> None:
        self._request(fcntl.F_OFD_SETLKW, fcntl.F_WRLCK, lock, name)

    def try_take(self, lock: Lock, name: str = "") -> bool:
        try:
            self._request(fcntl.F_OFD_SETLK, fcntl.F_WRLCK, lock, name)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(self, lock: Lock, name: str = "") -> None:
        self._request(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, lock, name)

    def is_held(self, lock: Lock, name: str = "") -> bool:
        """By anyone else."""
        return self._request(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, lock, name) != fcntl.F_UNLCK


def _close_inherited() -> None:
    """A child's copy of a descriptor would keep its parent's locks alive."""
    for each in list(_opened):
        each.close()


os.register_at_fork(after_in_child=_close_inherited)
