"""Locks that the kernel drops when their holder dies, and that others take over when it is suspended.

A cleaner may delete a lock's file, and a suspended holder may wake up. So they only save work and room, and no sample
may depend on them.
"""

import contextlib
import errno
import fcntl
import os
import time
import weakref

from shardtool.folder.turns import BEAT_SECONDS, TAKEOVER_SECONDS, report_takeover
from shardtool.storage.local import is_at, remove_file, try_lock

_opened: "weakref.WeakSet[LockFile]" = weakref.WeakSet()


class LockFile:
    """An open file and its `flock`. Two of these exclude each other even within one process."""

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.path = path
        self.descriptor = os.open(path, flags, 0o666)
        self.forget = weakref.finalize(self, os.close, self.descriptor)
        self.forget.atexit = False
        _opened.add(self)

    def try_lock(self, *, shared: bool = False) -> bool:
        return try_lock(self.descriptor, shared=shared)

    def is_in_place(self) -> bool:
        return self.forget.alive and is_at(self.descriptor, self.path)

    def close(self) -> None:
        if self.forget.alive:
            with contextlib.suppress(OSError):
                fcntl.flock(self.descriptor, fcntl.LOCK_UN)  # A child that is just being forked has it open too.
            self.forget()


def _forget_inherited() -> None:
    """A child's copy of a descriptor would keep its parent's lock alive."""
    for each in list(_opened):
        each.forget()


os.register_at_fork(after_in_child=_forget_inherited)


def is_held(path: str) -> bool:
    """Whether someone has an exclusive lock on the file. Asking needs no right to write."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), contextlib.closing(LockFile(path)) as file:
        return not file.try_lock(shared=True)
    return False


def is_cleaners_work(error: BaseException | None) -> bool:
    """Whether a file or folder went while it was in use. `makedirs` may report that as a folder that exists."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOENT, errno.EEXIST, errno.ESTALE)
    return error is not None and is_cleaners_work(error.__cause__)


class Leases:
    """The exclusive locks of one user of a cache. Others take them over unless it keeps touching their `paths`."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._held: set[LockFile] = set()
        self._watched: dict[str, tuple[tuple[int, int], float]] = {}  # by path, its last beat and when that was seen
        self._suspended_at = 0.0  # when the job that was deposed last stopped beating, by the file system's clock

    def make_folder(self, path: str) -> None:
        """It gets the mode of the cache's folder, so that all users of the cache may write in it."""
        os.makedirs(path, exist_ok=True)
        with contextlib.suppress(PermissionError):
            os.chmod(path, os.stat(self.folder).st_mode)

    def try_take(self, path: str) -> LockFile | None:
        file = self._open(path)
        if not file.try_lock() or not file.is_in_place():
            with contextlib.closing(file):
                self._depose_if_suspended(file)
            return None
        self._watched.pop(path, None)
        os.utime(file.descriptor)
        self._held.add(file)
        return file

    def release(self, file: LockFile, *, keep_file: bool = False) -> None:
        self._held.discard(file)
        with contextlib.closing(file):
            if not keep_file and file.is_in_place():
                remove_file(file.path)

    def paths(self) -> list[str]:
        return [file.path for file in self._held.copy()]

    def _open(self, path: str) -> LockFile:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        try:
            file = LockFile(path, flags)
        except (FileNotFoundError, PermissionError):
            # A cleaner has taken the folder, or another user made the file before the folder was opened to this one.
            os.makedirs(self.folder, exist_ok=True)
            if not os.access(path, os.W_OK):
                remove_file(path)
            file = LockFile(path, flags)
        with contextlib.suppress(PermissionError):
            os.fchmod(file.descriptor, os.stat(self.folder).st_mode & 0o666)
        return file

    def _depose_if_suspended(self, file: LockFile) -> None:
        """A file's time is never compared with this machine's, since a file server's clock may differ."""
        status, now = os.fstat(file.descriptor), time.monotonic()
        beat = status.st_ino, status.st_mtime_ns
        latest, since = self._watched.get(file.path, (None, now))
        if beat != latest:
            self._watched[file.path] = beat, now
        elif now - since > TAKEOVER_SECONDS and status.st_mtime > self._suspended_at:
            self._suspended_at = status.st_mtime + 2 * BEAT_SECONDS  # Its other leases are not waited for anew.
            report_takeover(self.folder, TAKEOVER_SECONDS)
        elif status.st_mtime <= self._suspended_at and file.is_in_place():
            remove_file(file.path)
