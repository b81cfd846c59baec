"""Making room in a cache folder. No byte is written there before room has been set aside for it."""

import contextlib
import enum
import os
import re
import threading
from collections.abc import Iterator, Sequence

from shardtool.cache.files import Lock, Locks, files_by_shard


class Urgency(enum.IntEnum):
    """What may be evicted. Each level includes those before it, and none a shard that is being read or fetched."""

    SPARE = 0  # shards that nobody wants, and that are not kept
    KEPT = 1
    WANTED = 2


class Pool:
    def __init__(self, folder: str, room: int, file_margin: int, kept: Sequence[str]) -> None:
        """Shards are known by the names of their files. `kept` has the most valuable first."""
        self._folder = folder
        self.room = room
        self.file_margin = file_margin
        self._worth = {name: -number for number, name in enumerate(kept)}
        self._locks = Locks(folder)
        self._mutex = threading.Lock()
        self._sizes: dict[str, int] = {}  # of finished files, whose names stand for their content
        self._reservations: dict[str, str] = {}  # the paths of those that this process holds

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        with self._mutex:
            self._locks.take(Lock.ROOM)
            try:
                yield
            finally:
                self._locks.release(Lock.ROOM)

    def reserve(self, name: str, size: int, urgency: Urgency) -> bool:
        """Set aside `size` bytes in all for a shard whose FETCHING lock the caller holds.

        Returns False, and evicts nothing, if not enough can be evicted.
        """
        with self._counting():
            shards = files_by_shard(self._folder)
            own = shards.pop(name, [])
            size = max(size, self._size_of(own))
            sizes = {other: self._size_of(files) for other, files in shards.items()}
            if not self._evict(shards, sizes, sum(sizes.values()) + size - self.room, urgency):
                return False
            reservation = self._reservations[name] = self._path(f"{name}.room-{size}")
            open(reservation, "ab").close()
            for path in {self._path(match[0]) for match in own if match[2]} - {reservation}:
                os.unlink(path)
            return True

    def settle(self, name: str) -> None:
        """Ends a reservation. From now on the shard counts for what its files take."""
        with self._counting(), contextlib.suppress(FileNotFoundError):
            os.unlink(self._reservations.pop(name))

    def trim(self) -> None:
        """Evicts what an earlier manifest with a larger cache has left."""
        with self._counting():
            shards = files_by_shard(self._folder)
            sizes = {name: self._size_of(files) for name, files in shards.items()}
            self._evict(shards, sizes, sum(sizes.values()) - self.room, Urgency.KEPT)

    def discard(self, name: str) -> None:
        """Removes a damaged shard, once those who are reading it have done so."""
        with self._counting():
            self._locks.take(Lock.READING, name)
            try:
                self._remove(files_by_shard(self._folder).get(name, []))
            finally:
                self._locks.release(Lock.READING, name)

    def _path(self, file: str) -> str:
        return os.path.join(self._folder, file)

    def _size_of(self, files: list[re.Match[str]]) -> int:
        if reservations := [int(match[2]) for match in files if match[2]]:
            return max(reservations)
        total = 0
        for match in files:
            if match[3] or match[0] not in self._sizes:
                self._sizes[match[0]] = self._status(match[0]).st_size + self.file_margin
            total += self._sizes[match[0]]
        return total

    def _status(self, file: str) -> os.stat_result:
        try:
            return os.lstat(self._path(file))
        except FileNotFoundError:
            return os.stat_result((0,) * 10)

    def _evict(
        self, shards: dict[str, list[re.Match[str]]], sizes: dict[str, int], excess: int, urgency: Urgency
    ) -> bool:
        victims: list[str] = []
        try:
            for name in self._candidates(shards, urgency) if excess > 0 else ():
                if not self._locks.is_held(Lock.FETCHING, name) and self._locks.try_take(Lock.READING, name):
                    victims.append(name)
                    if (excess := excess - sizes[name]) <= 0:
                        break
            for name in victims if excess <= 0 else ():
                self._remove(shards[name])
        finally:
            for name in victims:
                self._locks.release(Lock.READING, name)
        return excess <= 0

    def _candidates(self, shards: dict[str, list[re.Match[str]]], urgency: Urgency) -> Iterator[str]:
        """Shards in the order of eviction. The longest unused go first, since a slow worker may need a recent one."""
        passing = [name for name in shards if name not in self._worth]
        passing.sort(key=lambda name: self._status(f"{name}.idx").st_mtime_ns or 0)
        kept = sorted(filter(self._worth.__contains__, shards), key=self._worth.__getitem__) if urgency else []
        yield from (name for name in [*passing, *kept] if not self._locks.is_held(Lock.WANTED, name))
        if urgency == Urgency.WANTED:
            yield from (name for name in [*passing, *kept] if self._locks.is_held(Lock.WANTED, name))

    def _remove(self, files: list[re.Match[str]]) -> None:
        """The offsets file goes first, since it says that the shard is whole. A reservation goes last."""
        for match in sorted(files, key=lambda match: (bool(match[2]), not match[0].endswith(".idx"))):
            self._sizes.pop(match[0], None)
            path = self._path(match[0])
            with contextlib.suppress(FileNotFoundError):
                # An idle reader may still have the file mapped, which would keep its bytes on the disk.
                if os.lstat(path).st_nlink == 1 and not os.path.islink(path):
                    os.truncate(path, 0)
                os.unlink(path)
