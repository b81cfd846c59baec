"""Locks on single bytes of one empty file. Any number of them take one descriptor, and they die with their holder."""

import errno
import fcntl
import os
import weakref

from shardtool.core.errors import Error
from shardtool.documents.caches import LOCKS_NAME, Lock, request_lock

__all__ = ["Lock", "Locks"]

_opened: "weakref.WeakSet[Locks]" = weakref.WeakSet()


class Locks:
    """Two of these exclude each other even within one process. A fork's copy is closed."""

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
