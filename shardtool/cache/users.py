"""Who uses a cache, and which shards they will read soon.

Each user has a folder. It holds the lock on one file there, and makes an empty file for each shard that it wants.
"""

import contextlib
import os
import secrets
import shutil
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterable

from shardtool.cache.locks import Leases, LockFile, is_cleaners_work, is_held
from shardtool.core.errors import Error
from shardtool.folder.origins import cache_record
from shardtool.folder.turns import BEAT_SECONDS, keep_beating, latest_beat
from shardtool.storage.local import remove_file

_USERS, _ALIVE = "users", "alive"
_ATTEMPTS_TO_JOIN = 100
_WATCHING_SECONDS = 8 * BEAT_SECONDS


def _homes(cache: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        return [f"{cache}/{_USERS}/{name}" for name in os.listdir(f"{cache}/{_USERS}")]
    return []


def is_in_use(cache: str) -> bool:
    return any(is_held(f"{home}/{_ALIVE}") for home in _homes(cache))


def is_wanted(cache: str, name: str) -> bool:
    return any(os.access(f"{home}/{name}", os.F_OK) and is_held(f"{home}/{_ALIVE}") for home in _homes(cache))


def forget_users(cache: str) -> None:
    shutil.rmtree(f"{cache}/{_USERS}", ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(cache_record(cache))


def traces_of_users(cache: str) -> list[str]:
    """The paths whose times tell when a user last came, left or gave a sign of life."""
    return [f"{cache}/{_USERS}", *(f"{home}/{_ALIVE}" for home in _homes(cache))]


class User:
    """One reader in one process."""

    def __init__(self, cache: str) -> None:
        self.leases = Leases(cache)
        self._cache = cache
        self._home = f"{cache}/{_USERS}/{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"
        self._alive: LockFile | None = None
        self._wanted: set[str] = set()
        self.has_left = threading.Event()
        self.want(())

    def want(self, names: Iterable[str] | None = None) -> None:
        """Want these shards and no others, or the same as before. It also restores what a cleaner has deleted."""
        wanted = self._wanted if names is None else set(names)
        for attempts_left in reversed(range(0 if self.has_left.is_set() else _ATTEMPTS_TO_JOIN)):
            try:
                if self._is_present() or self._join():
                    return self._mark(wanted)
            except OSError as error:
                if not attempts_left or not is_cleaners_work(error):
                    raise
        return None

    def _is_present(self) -> bool:
        return self._alive is not None and self._alive.is_in_place()

    def _join(self) -> bool:
        if self._alive:
            self.leases.release(self._alive)
        self._wanted = set()
        shutil.rmtree(self._home, ignore_errors=True)
        self.leases.make_folder(os.path.dirname(self._home))
        self.leases.make_folder(self._home)
        self._alive = self.leases.try_take(f"{self._home}/{_ALIVE}")
        if self._alive and not is_held(self._alive.path) and self._is_present():
            self.leave()
            raise Error(f"The file system of {self._cache} has no locks, which a cache needs. Use a local disk.")
        return self._alive is not None

    def _mark(self, wanted: set[str]) -> None:
        for name in self._wanted - wanted:
            remove_file(f"{self._home}/{name}")
        for name in wanted - self._wanted:
            os.close(os.open(f"{self._home}/{name}", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666))
        self._wanted = wanted

    def begin(self) -> str | None:
        """Call it before any shard is touched. It gives the host of a user whose locks do not exclude this one's.

        Of two such users that begin at once, at least one sees the other.
        """
        self.want()
        keep_beating(self.leases.paths, self.has_left)
        return self._unseen_host()

    def leave(self) -> None:
        self.has_left.set()
        if self._alive:
            self.leases.release(self._alive)
        shutil.rmtree(self._home, ignore_errors=True)

    def _unseen_host(self) -> str | None:
        """The host of a user who keeps beating, but whose lock cannot be seen from here. Dead users are removed."""
        homes, beats = _homes(self._cache), defaultdict[str, set[object]](set)
        deadline = time.monotonic() + _WATCHING_SECONDS
        while homes := [home for home in homes if home != self._home and not is_held(f"{home}/{_ALIVE}")]:
            for home in list(homes):
                beat, (host, process) = latest_beat(f"{home}/{_ALIVE}"), _owner(home)
                if beat is None or _has_ended(host, process) or time.monotonic() > deadline:
                    shutil.rmtree(home, ignore_errors=True)
                    homes.remove(home)
                    continue
                beats[home].add(beat)
                if len(beats[home]) > 2:  # One change may be that of a user who is just joining.
                    return host
            time.sleep(BEAT_SECONDS / 5 if homes else 0)
        return None


def _owner(home: str) -> tuple[str, str]:
    host, _, process = os.path.basename(home).rpartition("-")[0].rpartition("-")
    return host, process


def _has_ended(host: str, process: str) -> bool:
    """Whether the process ran on this host and is gone. A restarted job then need not wait to see if it beats."""
    if host == socket.gethostname() and process.isdecimal():
        try:
            os.getpgid(int(process))
        except ProcessLookupError:
            return True
    return False
