"""Making room in a cache folder. No byte is written there before room has been set aside for it.

The file `locks` holds a running total of the bytes that are taken. It grows before files do and shrinks after them, so
neither a kill nor a cleaner makes it too small. The folder is listed again only when room seems to run out.
"""

import contextlib
import enum
import itertools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from shardtool.cache.files import LOCKS_NAME, CachedShard, files_by_shard
from shardtool.cache.locks import Leases, is_cleaners_work, is_held
from shardtool.cache.users import is_wanted
from shardtool.storage.local import remove_file

_TOTAL_DIGITS = 16
_POLL_SECONDS = 0.002
# The pause between listings, as a multiple of the time that one took. So they stay cheap however large the folder is.
_URGENT_PAUSE, _USUAL_PAUSE = 10, 100


class Urgency(enum.IntEnum):
    """What may be evicted. Each level includes those before it, and none a shard that is being fetched."""

    SPARE = 0  # shards that nobody wants, and that are not kept
    KEPT = 1
    WANTED = 2
    READ = 3  # Reading takes moments, so whoever holds these for long is suspended.


class Pool:
    def __init__(self, leases: Leases, room: int, file_margin: int, kept: Sequence[str]) -> None:
        """Shards are known by the names of their files. `kept` has the most valuable first."""
        self._leases, self._folder = leases, leases.folder
        self.room = room - _TOTAL_DIGITS
        self.file_margin = file_margin
        self._worth = {name: -number for number, name in enumerate(kept)}
        self._mutex = threading.Lock()
        self._total, self._total_file = 0, -1  # They are valid only within `_counting`.
        # The shards that this process knows to be there, in the order of eviction.
        self._passing: dict[str, None] = {}
        self._kept: dict[str, None] = {}
        self._listed_at = self._listing_seconds = 0.0
        self._reservations: dict[str, int] = {}  # those that this process holds

    def reserve(self, name: str, size: int, urgency: Urgency, spared: Collection[str] = ()) -> bool:
        """Set aside `size` bytes in all for a shard whose lease the caller holds.

        Returns False, and evicts nothing, if not enough can be evicted.
        """
        shard = self.shard(name)
        with self._counting():
            size, earlier = max(size, self._size_of(shard.paths)), self._reservations.get(name)

            def growth() -> int:
                if reserved := [each for each in (earlier, size) if each and os.path.exists(shard.reservation(each))]:
                    return size - max(reserved)
                return size - self._size_of(shard.paths)

            if not self._evict(self._total + growth() - self.room, Urgency.SPARE, spared):
                pause = _URGENT_PAUSE if urgency else _USUAL_PAUSE
                if time.monotonic() >= self._listed_at + pause * self._listing_seconds:
                    self._recount()
                if not self._evict(self._total + growth() - self.room, urgency, spared):
                    return False
            self._add(growth())
            open(shard.reservation(size), "ab").close()
            self._reservations[name] = size
            if earlier and earlier != size:
                remove_file(shard.reservation(earlier))
            return True

    def settle(self, name: str, *, has_lease: bool) -> None:
        """Ends a reservation. From now on the shard counts for what its files take."""
        shard, reserved = self.shard(name), self._reservations.pop(name)
        with self._counting():
            if has_lease and os.path.exists(shard.reservation(reserved)):
                remove_file(shard.reservation(reserved))
                self._add(self._size_of(shard.paths) - reserved)
            else:
                self._recount()

    def offer(self, names: Iterable[str]) -> None:
        """This process is done with these shards. They go last, since a slower worker may still need them."""
        with self._mutex:
            for name in names:
                if name not in self._worth:
                    self._passing.pop(name, None)
                    self._passing[name] = None

    def trim(self) -> None:
        """Evicts what an earlier manifest with a larger cache has left."""
        try:
            with self._counting(afresh=True):
                self._evict(self._total - self.room, Urgency.KEPT)
        except OSError as error:
            if not is_cleaners_work(error):  # In that case the next reservation does it.
                raise

    def discard(self, name: str, unless: Callable[[], bool] = lambda: False) -> None:
        """Removes a damaged shard. No eviction is under way while `unless` is asked."""
        with self._counting():
            if not unless():
                self.shard(name).remove(even_if_read=True)

    def shard(self, name: str) -> CachedShard:
        return CachedShard(self._folder, name)

    @contextlib.contextmanager
    def _counting(self, *, afresh: bool = False) -> Iterator[None]:
        with self._mutex:
            while not (lease := self._leases.try_take(f"{self._folder}/{LOCKS_NAME}")):
                time.sleep(_POLL_SECONDS)
            try:
                self._total_file, total = lease.descriptor, os.pread(lease.descriptor, _TOTAL_DIGITS, 0)
                if total.isdigit() and not afresh:
                    self._total = int(total)
                else:
                    self._recount()
                yield
            finally:
                if not lease.is_in_place():  # Others have gone on with a new total, which lacks these changes.
                    remove_file(lease.path)
                self._leases.release(lease, keep_file=True)

    def _add(self, count: int) -> None:
        self._total += count
        os.pwrite(self._total_file, b"%0*d" % (_TOTAL_DIGITS, self._total), 0)

    def _recount(self) -> None:
        began, total, used_at = time.thread_time(), 0, {}
        for name, files in files_by_shard(self._folder).items():
            paths = [f"{self._folder}/{match[0]}" for match in files]
            reserved = [int(match[2]) for match in files if match[2]]
            if (reserved or self.shard(name).lease in paths) and not self._end_abandoned_fetch(name, reserved):
                total += max(reserved, default=0) or self._size_of(paths)
                continue
            statuses = _statuses(paths)
            total += self._bytes_of(statuses)
            used_at[name] = max((each.st_mtime_ns for each in statuses), default=0)
        # The longest unused go first, since a slow worker may need a recent one.
        self._passing = dict.fromkeys(sorted(used_at.keys() - self._worth.keys(), key=used_at.__getitem__))
        self._kept = dict.fromkeys(sorted(used_at.keys() & self._worth.keys(), key=self._worth.__getitem__))
        self._add(total - self._total)
        self._listed_at, self._listing_seconds = time.monotonic(), time.thread_time() - began

    def _end_abandoned_fetch(self, name: str, reserved: list[int]) -> bool:
        """Clean up after a fetch whose job is dead or suspended. Returns False if the job is still at work."""
        shard = self.shard(name)
        if lease := self._leases.try_take(shard.lease):
            try:
                shard.disown_unfinished()
                for size in reserved:
                    remove_file(shard.reservation(size))
            finally:
                self._leases.release(lease)
        return lease is not None

    def _size_of(self, paths: list[str]) -> int:
        return self._bytes_of(_statuses(paths))

    def _bytes_of(self, statuses: list[os.stat_result]) -> int:
        return sum(each.st_size + self.file_margin for each in statuses if each.st_size)

    def _evict(self, excess: int, urgency: Urgency, spared: Collection[str] = ()) -> bool:
        if excess <= 0:
            return True
        victims, goal = [], self._total - excess
        for name in self._candidates(urgency):
            shard = self.shard(name)
            if (
                name not in spared
                and not is_held(shard.lease)
                and (urgency == Urgency.READ or not shard.is_being_read())
            ):
                victims.append((name, size := self._size_of(shard.paths)))
                if (excess := excess - size) <= 0:
                    break
        for name, size in victims:
            if not size or (excess <= 0 and self._remove(self.shard(name), even_if_read=urgency == Urgency.READ)):
                (self._kept if name in self._worth else self._passing).pop(name)
        return self._total <= goal

    def _candidates(self, urgency: Urgency) -> Iterator[str]:
        wanted = []
        for name in itertools.chain(self._passing, self._kept if urgency else ()):
            if is_wanted(self._folder, name):
                wanted.append(name)
            else:
                yield name
        yield from wanted if urgency >= Urgency.WANTED else ()

    def _remove(self, shard: CachedShard, *, even_if_read: bool) -> bool:
        size = self._size_of(shard.paths)
        if is_removed := shard.remove(even_if_read=even_if_read):
            self._add(-size)
        return is_removed


def _statuses(paths: list[str]) -> list[os.stat_result]:
    statuses = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            statuses.append(os.lstat(path))
    return statuses
