"""Reading from a cache, whose shards come and go. A shard is touched only while the cache holds it in place."""

import functools
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple, cast

import numpy as np

from shardtool.cache.node import NodeCache
from shardtool.core.runs import Indices, distinct, find_runs
from shardtool.core.samples import Batch
from shardtool.documents.shard_files import disk_sizes
from shardtool.documents.staged_shards import LocalShare
from shardtool.order import CachedOrder, Order, ShardOutlook
from shardtool.reader.assembly import Assembler, Chunk, chunk_cuts
from shardtool.reader.layouts.base import DecodedRows, Form
from shardtool.reader.mending import Faults
from shardtool.reader.shelf import FAILURES, Shelf
from shardtool.schedule.draws import DrawnSamples
from shardtool.storage import Storage


class _KnownOutlook(NamedTuple):
    order: Order
    epoch: int
    since: int  # the position that it was worked out for
    outlook: ShardOutlook


class BlockAssembler(Assembler):
    def __init__(self, shelf: Shelf, share: LocalShare, storage: Storage, form: Form, with_numbers: bool) -> None:
        super().__init__(shelf, form, with_numbers)
        self._cache, manifest = NodeCache(share, storage), share.manifest
        self._cache.enter()
        sizes = list(map(disk_sizes, manifest.datasets))
        self._row_bytes = np.concatenate(sizes) // np.maximum(1, np.diff(self._finder.first_rows))
        self._versions: dict[int, object] = {}  # of the shards that are open
        self._expected: set[int] = set()
        self._outlooks: dict[int, _KnownOutlook] = {}  # by partition

    def newly_fetched(self) -> int:
        return self._cache.newly_fetched()

    def newly_repaired(self) -> int:
        return super().newly_repaired() + self._cache.newly_repaired()

    def read_steps(self, draws: DrawnSamples, order: Order, epoch: int) -> Iterator[Batch]:
        """Steps are read no further ahead than to the end of a block, and the cache hears of each new block."""
        while len(draws.ids):
            step = draws.of_steps(0, 1)
            own = {each: step.positions[step.partitions == each] for each in distinct(step.partitions).tolist()}
            before = [self._outlook(order, each, epoch, int(own[each].min())) for each in own]
            if not all(self._expected.issuperset(outlook.now) for outlook in before):
                self._expect(before)
            # These differ from those before if the step straddles two blocks.
            after = [self._outlook(order, each, epoch, int(own[each].max())) for each in own]
            is_within = np.zeros(len(draws.ids) + 1, np.bool_)
            for partition, outlook in zip(own, after, strict=True):
                is_within[:-1] |= (draws.partitions == partition) & (draws.positions < outlook.until)
            count = max(1, int(draws.bounds.searchsorted(is_within.argmin(), side="right")) - 1)
            batches = super().read_steps(draws.of_steps(0, count), order, epoch) if own else iter(())
            # New fetches would slow the read by taking Python's lock, so they start once the first batch is ready.
            first = list(itertools.islice(batches, 1))
            self._expect(after)
            yield from itertools.chain(first, batches)
            draws = draws.of_steps(count, len(draws.bounds))

    def _outlook(self, order: Order, partition: int, epoch: int, position: int) -> ShardOutlook:
        """It is worked out once for each block."""
        known = self._outlooks.get(partition)
        if (
            not known
            or (known.order, known.epoch) != (order, epoch)
            or not known.since <= position < known.outlook.until
        ):
            outlook = cast(CachedOrder, order).outlook(partition, epoch, position)
            known = self._outlooks[partition] = _KnownOutlook(order, epoch, position, outlook)
        return known.outlook

    def _expect(self, outlooks: list[ShardOutlook]) -> None:
        shards = [
            *(shard for each in outlooks for shard in each.now),
            *(shard for each in outlooks for shard in each.next),
        ]
        self._expected = set(shards)
        with self._cache.holding([]):
            for shard in self._versions.keys() - self._expected:
                self._shelf.close(shard)
                del self._versions[shard]
            self._cache.expect(shards)

    def _chunks(self, ids: Indices, batch_bounds: Indices) -> Iterator[tuple[Indices, Chunk]]:
        shards = find_runs(self._finder.segment_first_ids, ids)[0]  # With a cache, each segment is a shard.
        sizes = np.repeat(self._row_bytes[shards], self.rows_per_sample)
        cuts = chunk_cuts(sizes, batch_bounds * self.rows_per_sample, self._form)
        for first, last in itertools.pairwise(cuts):
            samples = slice(batch_bounds[first], batch_bounds[last])
            parts = []
            # A large batch may lie in more shards than the cache holds at once.
            portions = self._cache.portions(list(dict.fromkeys(shards[samples].tolist())))
            while portions:
                portion = portions.pop(0)
                read, held = self._shelf.mending(
                    functools.partial(self._read_portion, ids[samples], shards[samples], portion)
                )
                parts += read
                if not read:  # A cleaner is at work, and has less time to hit a smaller portion.
                    portions += filter(None, (portion[::2], portion[1::2]))
                elif len(held) < len(portion):
                    portions.append([shard for shard in portion if shard not in held])
            yield batch_bounds[first : last + 1], Chunk(parts, (samples.stop - samples.start) * self.rows_per_sample)

    def _read_portion(
        self, ids: Indices, shards: Indices, portion: list[int]
    ) -> tuple[list[tuple[Indices, DecodedRows]], Collection[int]]:
        """The rows of those of its shards that the cache could hold, and which those were."""
        with self._cache.holding(portion) as versions:
            places = np.flatnonzero(np.isin(shards, list(versions)))
            read = self._read_held(ids[places], versions) if versions else []
        rows = (places[:, None] * self.rows_per_sample + np.arange(self.rows_per_sample)).ravel()
        return [(rows[some], part) for some, part in read], versions

    def _read_held(self, ids: Indices, versions: dict[int, object]) -> list[tuple[Indices, DecodedRows]]:
        """Nothing, if one of the shards was deleted meanwhile."""
        for shard, version in versions.items():
            # If it was evicted and fetched again, its maps are void.
            if version is None or self._versions.get(shard) != version:
                self._shelf.close(shard)
                self._versions[shard] = version
        try:
            return self._read_open(ids)
        except Faults:
            if all(each and each == self._cache.version(shard) for shard, each in versions.items()):
                raise
            return []

    def _read_open(self, ids: Indices) -> list[tuple[Indices, DecodedRows]]:
        shards, rows = self._finder.rows(ids, self._shelf.group_lengths)
        try:
            located = self._shelf.locate(shards, rows)
            for places, part in located:
                part.prefetch(slice(0, len(places)))
            return self._decoded(located, 0, len(rows)).parts
        except FAILURES as failure:
            raise self._shelf.blame(shards, rows, self._form, failure) from None
