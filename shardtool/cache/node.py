"""A node's cache, as its readers and `stage` use it."""

import atexit
import contextlib
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence

from shardtool.cache.files import files_by_shard
from shardtool.cache.greeting import greet_stores
from shardtool.cache.pool import Pool
from shardtool.cache.prefetch import Prefetcher
from shardtool.cache.users import User
from shardtool.core.errors import Error, explaining_os_errors
from shardtool.core.progress import Meter
from shardtool.documents.staged_shards import LocalShare
from shardtool.folder.fetching import NeededShard, Tally
from shardtool.folder.origins import cache_record, note_origin
from shardtool.partitioning.residency import FILES_AT_REST, Residencies, resting_bytes
from shardtool.storage import Storage

_CONNECTIONS = 8
_MOST_HELD = 256


class NodeCache:
    """Shards are numbered through all of the manifest's datasets, and each comes with its annotations.

    Nothing is fetched before the first read.
    """

    def __init__(self, share: LocalShare, storage: Storage) -> None:
        self._share = share
        self._storage = storage
        datasets = share.manifest.datasets
        self._keys = [(d, s) for d, dataset in enumerate(datasets) for s in range(len(dataset.shards))]
        numbers = {key: number for number, key in enumerate(self._keys)}
        self._residency = Residencies(share.manifest).of_node(share.node)
        self._needed: dict[int, list[NeededShard]] = {}
        self.kept = dict.fromkeys(numbers[key] for key in self._residency.kept)
        self._most_held = min(_MOST_HELD, max(1, os.sysconf("SC_OPEN_MAX") // 8))  # Each file takes a descriptor.
        self._process = 0

    def enter(self) -> None:
        """Once in each process, since a fork has neither its parent's locks nor its threads."""
        if self._process != os.getpid():
            with self._explaining():
                self._user = User(self._share.folder.shards)
            # Unlike a weakref's finalizer, this also runs when a DataLoader's worker ends.
            self._leaving = multiprocessing.util.Finalize(self, self._user.leave, exitpriority=0)
            note_origin(cache_record(self._share.folder.shards), self._share)
            self._has_greeted = False
            self._mutex = threading.Lock()
            self._prefetcher: Prefetcher | None = None
            self._reported_bytes = self._reported_repairs = 0
            self._process = os.getpid()

    def _started(self, meter: Meter | None = None, connections: int = _CONNECTIONS) -> Prefetcher:
        if self._prefetcher is None:
            if host := self._user.begin():
                self._leaving()
                self._process = 0  # Another attempt enters afresh.
                raise Error(
                    f"A job on {host} is using that folder too, but its file system keeps each node's locks to itself, "
                    "so the nodes would evict each other's shards. Give each node a folder of its own."
                )
            kept = [each.name for each in self.needed(self.kept)]
            self._pool = Pool(self._user.leases, self._residency.room, self._residency.file_margin, kept)
            self._pool.trim()
            meter = meter or Meter(None, "", 0)
            self._prefetcher = Prefetcher(self._user, self._pool, self._storage, meter, connections)
            self._leaving.cancel()  # The prefetcher leaves once its fetches have ended.
            weakref.finalize(self, _abandon, self._prefetcher, os.getpid()).atexit = False
            # s3fs closes its connections in a weakref finalizer, which leaves open requests hanging. Exit handlers
            # run in reverse, so this one, being registered after the line above, stops the fetches before that.
            atexit.register(self._prefetcher.at_exit)
        return self._prefetcher

    def needed(self, shards: Iterable[int]) -> list[NeededShard]:
        """The files of these shards and of their annotations."""
        files = []
        for number in shards:
            if number not in self._needed:
                self._needed[number] = NeededShard.of(self._share, *self._keys[number])
            files += self._needed[number]
        return files

    def version(self, shard: int) -> object:
        """A value that changes when the shard's files do, or None if one is missing."""
        versions = [each.files.version() for each in self.needed([shard])]
        return versions if all(versions) else None

    def names(self) -> set[str]:
        """The shards that have any file in the cache."""
        return set(files_by_shard(self._share.folder.shards))

    def expect(self, shards: Sequence[int]) -> None:
        """These will be read next, in about this order. Call it while `holding`."""
        with self._explaining():
            self._started().expect(self.needed(shards))

    def newly_fetched(self) -> int:
        """The bytes that this process has fetched since it last asked."""
        self.enter()
        before = self._reported_bytes
        self._reported_bytes = self._prefetcher.tally.fetched_bytes if self._prefetcher else 0
        return self._reported_bytes - before

    def newly_repaired(self) -> int:
        """The shards that this process has found cut or incomplete since it last asked."""
        self.enter()
        before = self._reported_repairs
        self._reported_repairs = self._prefetcher.repairs if self._prefetcher else 0
        return self._reported_repairs - before

    def portions(self, shards: list[int]) -> list[list[int]]:
        """The shards in groups, each of which can be held at once."""
        portions: list[list[int]] = [[]]
        size, count, margins = 0, 0, FILES_AT_REST * self._residency.file_margin
        for shard in shards:
            files = self.needed([shard])
            own = 0 if shard in self.kept else sum(resting_bytes(each.stored) + margins for each in files)
            if (own and size and size + own > self._residency.working // 2) or count >= self._most_held:
                portions.append([])
                size = count = 0
            portions[-1].append(shard)
            size, count = size + own, count + len(files)
        return portions

    @contextlib.contextmanager
    def holding(self, shards: Sequence[int]) -> Iterator[dict[int, object]]:
        """Waits for the shards, and keeps them from eviction. It gives the `version` of each.

        Under a busy cleaner it may hold only some of them, or none.
        """
        needed, share = self.needed(shards), self._share
        self.enter()
        with self._mutex, contextlib.ExitStack() as held:
            try:
                with self._explaining():
                    names = held.enter_context(self._started().holding(needed))
            except Error as error:
                raise Error(f"A shard of {share.name} cannot be fetched into {share.folder.path}. {error}") from error
            if shards and not self._has_greeted:
                self._has_greeted = True
                greet_stores(share, self._storage, self._user.has_left)
            whole = (shard for shard in shards if all(each.name in names for each in self._needed[shard]))
            yield {shard: self.version(shard) for shard in whole}

    def fill(self, shards: list[NeededShard], damaged: Sequence[str], meter: Meter, connections: int) -> Tally:
        """Discard the shards with the `damaged` names, and fetch those of `shards` that are not there."""
        self.enter()
        with self._explaining(), contextlib.closing(self._started(meter, connections)) as prefetcher:
            for name in damaged:
                self._pool.discard(name)
            for first in range(0, len(shards), self._most_held):
                with prefetcher.holding(shards[first : first + self._most_held]):
                    pass
        return prefetcher.tally

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        folder = self._share.folder.path
        try:
            with explaining_os_errors(folder):
                yield
        except Error as error:
            cause = error.__cause__
            if not isinstance(cause, PermissionError) or not str(cause.filename).startswith(folder):
                raise
            raise Error(
                f"This user may not use {cause.filename}: {cause.strerror}. Another user's cache may be there. Give "
                "each user a folder of their own, as the Reader's local= and as `stage --to`."
            ) from cause


def _abandon(prefetcher: Prefetcher, process: int) -> None:
    if process == os.getpid():
        with contextlib.suppress(RuntimeError):  # No thread starts once Python is shutting down.
            prefetcher.abandon()
