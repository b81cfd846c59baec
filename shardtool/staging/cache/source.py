"""A node's cache, behind the reader's protocol for where shards come from."""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardtool.core.errors import Error, explaining_os_errors
from shardtool.core.progress import Meter
from shardtool.documents.caches import files_by_shard
from shardtool.documents.manifest import Manifest
from shardtool.documents.staged import StagedFolder
from shardtool.partitioning.residency import FILES_AT_REST, Residencies, resting_bytes
from shardtool.reader.source import StagedSource
from shardtool.staging.cache.locks import Lock, Locks
from shardtool.staging.cache.pool import Pool
from shardtool.staging.cache.prefetch import Prefetcher, name_of
from shardtool.staging.fetching import NeededShard
from shardtool.storage import Storage

_CONNECTIONS = 8


class CachedSource(StagedSource):
    """Shards are numbered through all of the manifest's datasets. Nothing is fetched before the first read."""

    def __init__(
        self,
        manifest: Manifest,
        name: str,
        folder: StagedFolder,
        node: int,
        url: str,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(manifest, name, folder.holding(manifest), node)
        self._url = url
        self._storage = Storage(storage_options)
        self._places = [(d, s) for d, dataset in enumerate(manifest.datasets) for s in range(len(dataset.shards))]
        self._numbers = {place: number for number, place in enumerate(self._places)}
        self._residency = Residencies(manifest).of_node(node)
        self.kept = [self._numbers[place] for place in self._residency.kept]
        self.share = [*self.kept, *(self._numbers[place] for place in self._residency.refetched)]
        self._is_kept = set(self.kept)
        self._wanted: dict[int, NeededShard] = {}
        self._kept_names = [name_of(self.wanted(shard)) for shard in self.kept]
        self._process = 0

    def enter(self) -> None:
        """Once in each process, since a fork has neither its parent's locks nor its threads."""
        if self._process != os.getpid():
            self._in_use = Locks(self._folder.shards)
            self._in_use.share(Lock.IN_USE)
            self._mutex = threading.Lock()
            self._prefetcher: Prefetcher | None = None
            self._reported_bytes = 0
            self._process = os.getpid()

    def prefetcher(self, meter: Meter | None = None, connections: int = _CONNECTIONS) -> Prefetcher:
        if self._prefetcher is None:
            place = self._folder.shards
            self.pool = Pool(place, self._residency.room, self._residency.file_margin, self._kept_names)
            self.pool.trim()
            self._prefetcher = Prefetcher(place, self.pool, self._storage, meter or Meter(None, "", 0), connections)
            weakref.finalize(self, _abandon, self._prefetcher, os.getpid()).atexit = False
            # s3fs closes its connections in a weakref finalizer, which leaves open requests hanging. Exit handlers
            # run in reverse, so this one, being registered after the line above, stops the fetches before that.
            atexit.register(self._prefetcher.at_exit)
        return self._prefetcher

    def wanted(self, number: int) -> NeededShard:
        if number not in self._wanted:
            dataset, shard = self._places[number]
            own = self._manifest.datasets[dataset]
            self._wanted[number] = NeededShard(
                own, own.shards[shard], self._url, self._files(dataset, shard), link=False
            )
        return self._wanted[number]

    def cached_names(self) -> set[str]:
        return set(files_by_shard(self._folder.shards)) if os.path.isdir(self._folder.shards) else set()

    def present(self) -> list[tuple[int, int]]:
        with explaining_os_errors(self._folder.path):
            self.enter()
        return []

    def expect(self, shards: Sequence[int]) -> None:
        self.prefetcher().expect(list(map(self.wanted, shards)))

    def newly_fetched(self) -> int:
        self.enter()
        before, self._reported_bytes = (
            self._reported_bytes,
            self._prefetcher.tally.fetched_bytes if self._prefetcher else 0,
        )
        return self._reported_bytes - before

    def portions(self, shards: list[int]) -> list[list[int]]:
        portions: list[list[int]] = [[]]
        size, margins = 0, FILES_AT_REST * self._residency.file_margin
        for shard in shards:
            wanted = self.wanted(shard)
            own = 0 if shard in self._is_kept else resting_bytes(wanted.dataset, wanted.shard) + margins
            if own and size and size + own > self._residency.working // 2:
                portions.append([])
                size = 0
            portions[-1].append(shard)
            size += own
        return portions

    @contextlib.contextmanager
    def holding(self, shards: Sequence[int]) -> Iterator[list[object]]:
        wanted = list(map(self.wanted, shards))
        with contextlib.ExitStack() as held:
            with explaining_os_errors(self._folder.path):
                self.enter()
                held.enter_context(self._mutex)
                try:
                    held.enter_context(self.prefetcher().holding(wanted))
                except Error as error:
                    raise Error(
                        f"A shard of {self._name} cannot be fetched into {self._folder.path}. {error}"
                    ) from error
            yield [each.files.version() for each in wanted]


def _abandon(prefetcher: Prefetcher, process: int) -> None:
    if process == os.getpid():
        with contextlib.suppress(RuntimeError):  # No thread starts once Python is shutting down.
            prefetcher.abandon()
