"""One pass over some samples of a dataset. A turn is a sample's number in the pass."""

import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardtool.core.hashing import derive_key
from shardtool.core.permutation import Permutation
from shardtool.core.runs import Indices, find_runs, map_by_value, running_totals
from shardtool.documents.manifest import Manifest, Numbering
from shardtool.legacy.orders.progress import Shuffle
from shardtool.legacy.orders.spans import Span, divided, spans_by_dataset


class SampleSpans:
    """Spans of ids that lie end to end. A place is a sample's number in that arrangement."""

    def __init__(self, spans: Sequence[Span], first_id: int) -> None:
        starts, stops = np.array(spans).T
        self._span_starts = running_totals(stops - starts)
        self._first_ids = first_id + starts
        self._by_id = np.argsort(starts)
        self.samples = int(self._span_starts[-1])

    def ids(self, places: Indices) -> Indices:
        if len(self._first_ids) == 1:
            return places + int(self._first_ids[0])
        spans, within = find_runs(self._span_starts, places)
        ids: Indices = self._first_ids[spans] + within
        return ids

    def _spans_of(self, ids: Indices) -> Indices:
        """The last span that begins at or before each id, or else any."""
        spans: Indices = self._by_id[self._first_ids[self._by_id].searchsorted(ids, side="right") - 1]
        return spans

    def places(self, ids: Indices) -> Indices:
        spans = self._spans_of(ids) if len(self._first_ids) > 1 else 0
        places: Indices = ids + (self._span_starts[:-1] - self._first_ids)[spans]
        return places

    def hold(self, ids: Indices) -> NDArray[np.bool_]:
        spans = self._spans_of(ids)
        within = ids - self._first_ids[spans]
        held: NDArray[np.bool_] = (within >= 0) & (within < np.diff(self._span_starts)[spans])
        return held


class Pieces(SampleSpans):
    """Spans that are grouped by shard. A piece is one shard's part, and shards are numbered through all datasets."""

    def __init__(self, pieces: dict[int, list[Span]], first_id: int, first_shard: int) -> None:
        super().__init__([span for spans in pieces.values() for span in spans], first_id)
        self.shards = first_shard + np.array(list(pieces))
        self.sizes = np.array([sum(stop - start for start, stop in spans) for spans in pieces.values()])
        self.starts = running_totals(self.sizes)

    def numbers_of(self, ids: Indices) -> Indices:
        return find_runs(self.starts, self.places(ids))[0]

    def around(self, sample_id: int) -> range:
        """The places of the piece that holds a sample."""
        (piece,) = self.numbers_of(np.array([sample_id]))
        return range(self.starts[piece], self.starts[piece + 1])


class Run(Protocol):
    """Samples in the order in which they are read."""

    def ids(self, turns: Indices) -> Indices: ...


class BlockedRun(Run, Protocol):
    """A run that needs only the shards of one block at a time."""

    @property
    def block_starts(self) -> Indices: ...

    def shards(self, block: int, first_turn: int = 0) -> list[int]:
        """The shards of a block that still have samples from `first_turn` on."""


# Once fewer samples than this are left in a block, they are examined to see which shards are still needed.
EXAMINED_TAIL = 4096


class FullPass:
    """A pass that shuffles all its samples together."""

    def __init__(self, places: SampleSpans, key: str) -> None:
        self.samples = places.samples
        self._places = places
        self._shuffle = Permutation(places.samples, derive_key(key)) if key else None

    def ids(self, turns: Indices) -> Indices:
        return self._places.ids(self._shuffle(turns) if self._shuffle else turns)

    def turns(self, ids: Indices) -> Indices:
        places = self._places.places(ids)
        return self._shuffle.positions_of(places) if self._shuffle else places

    def blocks_of(self, ids: Indices) -> Indices:
        return np.zeros_like(ids)


class BlockPass:
    """A pass that permutes the shards, takes a few at a time as a block, and shuffles each block."""

    def __init__(self, pieces: Pieces, block_shards: int, key: str) -> None:
        count = len(pieces.sizes)
        blocks = -(-count // block_shards)
        self.samples = pieces.samples
        self._pieces = pieces
        self._key = key
        self._order = Permutation(count, derive_key(key))(np.arange(count)) if key else np.arange(count)
        self._starts = running_totals(pieces.sizes[self._order])
        self._cuts = np.arange(blocks + 1) * count // blocks
        self.block_starts: Indices = self._starts[self._cuts]

    def _shuffled(self, turns: Indices, *, inverse: bool = False) -> Indices:
        def within_block(block: int, some: Indices) -> Indices:
            start, stop = self.block_starts[block : block + 2].tolist()
            shuffle = Permutation(stop - start, derive_key(self._key, block))
            shuffled: Indices = start + (shuffle.positions_of if inverse else shuffle)(turns[some] - start)
            return shuffled

        return map_by_value(find_runs(self.block_starts, turns)[0], within_block) if self._key else turns

    def ids(self, turns: Indices) -> Indices:
        pieces, within = find_runs(self._starts, self._shuffled(turns))
        return self._pieces.ids(self._pieces.starts[self._order[pieces]] + within)

    def turns(self, ids: Indices) -> Indices:
        pieces, within = find_runs(self._pieces.starts, self._pieces.places(ids))
        return self._shuffled(self._starts[np.argsort(self._order)[pieces]] + within, inverse=True)

    def blocks_of(self, ids: Indices) -> Indices:
        return find_runs(self._cuts, np.argsort(self._order)[self._pieces.numbers_of(ids)])[0]

    def shards(self, block: int, first_turn: int = 0) -> list[int]:
        stop = int(self.block_starts[block + 1])
        pieces = self._order[self._cuts[block] : self._cuts[block + 1]]
        if first_turn > max(self.block_starts[block], stop - EXAMINED_TAIL):
            pieces = pieces[np.isin(pieces, self._pieces.numbers_of(self.ids(np.arange(first_turn, stop))))]
        shards: list[int] = self._pieces.shards[pieces].tolist()
        return shards


class PassFactory:
    """Makes the passes over a manifest's samples."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        numberings = [Numbering(dataset, manifest.window) for dataset in manifest.datasets]
        self.first_ids = running_totals([numbering.samples for numbering in numberings])
        self._edges = [numbering.segment_sample_starts.tolist() for numbering in numberings]
        self._first_shards = running_totals([len(dataset.shards) for dataset in manifest.datasets])

    @functools.cached_property
    def held(self) -> list[dict[int, list[Span]]]:
        """Each partition's spans, by dataset."""
        return list(map(spans_by_dataset, self.manifest.partitions))

    def places(self, dataset: int, spans: list[Span]) -> SampleSpans:
        return SampleSpans(spans, self.first_ids[dataset])

    def pieces(self, dataset: int, spans: list[Span]) -> Pieces:
        by_shard: dict[int, list[Span]] = {}
        for shard, span in divided(spans, self._edges[dataset]):
            by_shard.setdefault(shard, []).append(span)
        return Pieces(by_shard, self.first_ids[dataset], self._first_shards[dataset])

    def block_shards(self, dataset: int, shuffle: bool) -> int:
        """The most shards in a block: 0 without a cache, and 1 without a shuffle, which reads shard after shard."""
        cache = self.manifest.cache
        return (cache.blocks[dataset] if shuffle else 1) if cache else 0

    def ordinary(self, partition: int, dataset: int, number: int, shuffle: bool) -> Shuffle:
        """Describe the pass with this number as the manifest's own order makes it."""
        manifest, held = self.manifest, self.held[partition]
        purpose = "blocks" if manifest.cache else "pass" if manifest.weights else "epoch"
        parts = [manifest.seed, purpose, number, partition, *([dataset] if purpose != "epoch" or len(held) > 1 else [])]
        return Shuffle(
            dataset=dataset,
            number=number,
            spans=held[dataset],
            key="/".join(map(str, parts)) if shuffle else "",
            block_shards=self.block_shards(dataset, shuffle),
        )

    def of(self, shuffle: Shuffle) -> FullPass | BlockPass:
        if shuffle.block_shards:
            return BlockPass(self.pieces(shuffle.dataset, shuffle.spans), shuffle.block_shards, shuffle.key)
        return FullPass(self.places(shuffle.dataset, shuffle.spans), shuffle.key)
