"""Reading from a cache, whose shards come and go. A shard is touched only while the source holds it in place."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from shardtool.core.runs import Indices, distinct, find_runs, running_totals
from shardtool.documents.manifest import Manifest, Numbering
from shardtool.reader.layouts.base import DecodedRows, Form
from shardtool.reader.orders import Order, order_of, rest_of_epoch
from shardtool.reader.orders.timeline import ShardOutlook
from shardtool.reader.shelf import FAILURES
from shardtool.reader.source import CachingSource
from shardtool.reader.steps import DrawnSamples
from shardtool.reader.store import Batch, Chunk, Store, chunk_cuts


class Foreseeable(Protocol):
    def outlook(self, partition: int, epoch: int, position: int) -> ShardOutlook: ...


class _KnownOutlook(NamedTuple):
    order: Order
    epoch: int
    since: int  # the position that it was worked out for
    outlook: ShardOutlook


def first_shards(manifest: Manifest) -> Callable[[int], list[int]]:
    """What a node needs for its first step, which is in epoch 0 or at the place of the latest change."""
    progress = manifest.progress
    if progress and any(progress.remaining):
        order, epoch = rest_of_epoch(manifest), progress.epoch
    else:
        order, epoch = order_of(manifest, progress.shuffle if progress else True), progress.epoch + 1 if progress else 0

    def of_node(node: int) -> list[int]:
        outlooks = (cast(Foreseeable, order).outlook(each, epoch, 0) for each in manifest.nodes[node].partitions)
        return list(dict.fromkeys(shard for outlook in outlooks for shard in outlook.now))

    return of_node


class BlockStore(Store):
    def __init__(self, manifest: Manifest, source: CachingSource, form: Form, with_index: bool) -> None:
        super().__init__(manifest, source, form, with_index)
        self._source = source
        samples = np.concatenate(
            [np.diff(Numbering(each, manifest.window).segment_sample_starts) for each in manifest.datasets]
        )
        self._first_ids = running_totals(samples)  # of each shard
        shards = [shard for dataset in manifest.datasets for shard in dataset.shards]
        self._row_bytes = np.array([shard.staged_bytes // max(1, shard.rows) for shard in shards])
        self._versions: dict[int, object] = {}  # of the shards that are open
        self._expected: set[int] = set()
        self._outlooks: dict[int, _KnownOutlook] = {}  # by partition

    def newly_fetched(self) -> int:
        return self._source.newly_fetched()

    def read_steps(self, draws: DrawnSamples, wanted: NDArray[np.bool_], order: Order, epoch: int) -> Iterator[Batch]:
        """Steps are read no further ahead than to the end of a block, and the source hears of each new block."""
        step, counts = 0, wanted.sum(axis=1)
        while step < len(counts):
            partitions, positions = draws.partitions[step:], draws.positions[step:]
            own = {each: positions[0][partitions[0] == each] for each in distinct(partitions[0]).tolist()}
            before = [self._outlook(order, each, epoch, int(own[each].min())) for each in own]
            if not all(self._expected.issuperset(outlook.now) for outlook in before):
                self._expect(before)
            # These differ from those before if the step straddles two blocks.
            after = [self._outlook(order, each, epoch, int(own[each].max())) for each in own]
            is_within = np.zeros(partitions.shape, np.bool_)
            for partition, outlook in zip(own, after, strict=True):
                is_within |= (partitions == partition) & (positions < outlook.until)
            steps = slice(step, step + max(1, int(np.append(is_within.all(axis=1), False).argmin())))
            sizes = counts[steps][counts[steps] > 0]
            batches = self.read(draws.ids[steps][wanted[steps]], sizes) if len(sizes) else iter(())
            # New fetches would slow the read by taking Python's lock, so they start once the first batch is ready.
            first = list(itertools.islice(batches, 1))
            self._expect(after)
            yield from itertools.chain(first, batches)
            step = steps.stop

    def _outlook(self, order: Order, partition: int, epoch: int, position: int) -> ShardOutlook:
        """It is worked out once for each block."""
        known = self._outlooks.get(partition)
        if (
            not known
            or (known.order, known.epoch) != (order, epoch)
            or not known.since <= position < known.outlook.until
        ):
            outlook = cast(Foreseeable, order).outlook(partition, epoch, position)
            known = self._outlooks[partition] = _KnownOutlook(order, epoch, position, outlook)
        return known.outlook

    def _expect(self, outlooks: list[ShardOutlook]) -> None:
        shards = [
            *(shard for each in outlooks for shard in each.now),
            *(shard for each in outlooks for shard in each.next),
        ]
        self._expected = set(shards)
        with self._source.holding([]):
            for shard in self._versions.keys() - self._expected:
                self._shelf.close(shard)
                del self._versions[shard]
            self._source.expect(shards)

    def _chunks(self, ids: Indices, batch_bounds: Indices) -> Iterator[tuple[Indices, Chunk]]:
        shards = find_runs(self._first_ids, ids)[0]
        sizes = np.repeat(self._row_bytes[shards], self.rows_per_sample)
        cuts = chunk_cuts(sizes, batch_bounds * self.rows_per_sample, self._form)
        for first, last in itertools.pairwise(cuts):
            samples = slice(batch_bounds[first], batch_bounds[last])
            parts = []
            # A large batch may lie in more shards than the cache holds at once.
            for portion in self._source.portions(list(dict.fromkeys(shards[samples].tolist()))):
                places = np.flatnonzero(np.isin(shards[samples], portion))
                rows = (places[:, None] * self.rows_per_sample + np.arange(self.rows_per_sample)).ravel()
                parts += [(rows[some], part) for some, part in self._read_held(ids[samples][places], portion)]
            yield batch_bounds[first : last + 1], Chunk(parts, (samples.stop - samples.start) * self.rows_per_sample)

    def _read_held(self, ids: Indices, portion: list[int]) -> list[tuple[Indices, DecodedRows]]:
        with self._source.holding(portion) as versions:
            for shard, version in zip(portion, versions, strict=True):
                if self._versions.get(shard) != version:  # It was evicted and fetched again, so its maps are void.
                    self._shelf.close(shard)
                    self._versions[shard] = version
            shards, rows = self._finder.rows(ids, self._shelf.group_lengths)
            try:
                located = self._shelf.locate(shards, rows)
                for places, part in located:
                    part.prefetch(slice(0, len(places)))
                return self._decoded(located, 0, len(rows)).parts
            except FAILURES as failure:
                raise self._shelf.blame(shards, rows, self._form, failure) from None
