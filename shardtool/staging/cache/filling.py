"""Filling a cache ahead of time, for `stage`."""

import os
from dataclasses import dataclass

from shardtool.core.progress import Meter, ProgressCallback
from shardtool.documents.manifest import Manifest
from shardtool.engines import in_threads
from shardtool.engines.machine import cores
from shardtool.reader.blockwise import first_shards
from shardtool.staging.cache.prefetch import name_of
from shardtool.staging.cache.source import CachedSource
from shardtool.staging.fetching import NeededShard, Tally

_SHARDS_AT_ONCE = 256


@dataclass
class CacheFill:
    """What `stage` puts into a cache: the shards that the node keeps, and then those of its first steps."""

    source: CachedSource
    shards: dict[int, NeededShard]
    missing: list[NeededShard]
    damaged: dict[str, str]  # what is wrong, by name

    @classmethod
    def survey(cls, source: CachedSource, manifest: Manifest, node: int, thorough: bool) -> "CacheFill":
        first = first_shards(manifest)(node)
        shards = {number: source.wanted(number) for number in [*source.kept, *first]}
        present = [each for each in map(source.wanted, source.share) if os.path.exists(each.files.offsets)]
        faults = in_threads(lambda each: each.fault(thorough), present, cores())
        # A reader may have evicted a shard while it was being examined.
        damaged = {
            name_of(each): fault
            for each, fault in zip(present, faults, strict=True)
            if fault and os.path.exists(each.files.offsets)
        }
        missing = [each for each in shards.values() if name_of(each) in damaged or not each.files.is_whole()]
        return cls(source, shards, missing, damaged)

    @property
    def growth(self) -> list[NeededShard]:
        """The missing shards that need new disk space. The others can replace cached shards that are not needed."""
        own = set(map(name_of, self.shards.values()))
        return self.missing[len(self.source.cached_names() - own) :]

    def fetch(self, connections: int, progress: ProgressCallback | None) -> Tally:
        meter = Meter(progress, "Fetching", sum(each.shard.bytes for each in self.missing))
        self.source.enter()
        prefetcher = self.source.prefetcher(meter, connections)
        try:
            for name in self.damaged:
                self.source.pool.discard(name)
            numbers = list(self.shards)
            for first in range(0, len(numbers), _SHARDS_AT_ONCE):
                with prefetcher.holding([self.shards[each] for each in numbers[first : first + _SHARDS_AT_ONCE]]):
                    pass
        finally:
            prefetcher.close()
        return prefetcher.tally
