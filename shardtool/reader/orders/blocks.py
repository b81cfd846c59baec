"""The order "blocks-1": each pass permutes a partition's shards, and shuffles a few of them at a time."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardtool.core.permutation import Permutation, derive_key
from shardtool.core.runs import Indices, distinct, find_runs, map_by_value, running_totals
from shardtool.documents.manifest import Manifest, Shares, dataset_starts, length
from shardtool.reader.orders.mixing import Interleaving, Mixer

NEVER = 2**62
_EXAMINED_TAIL = 4096  # With so few samples of a block left, some of its shards may have none of them.
_MOST_OFF_SHARE = 32  # No mix puts a dataset further from its exact share of the draws.


class Outlook(NamedTuple):
    """The shards that a partition needs at some position, numbered through all datasets."""

    now: list[int]
    next: list[int]
    until: int  # the position from which that changes


class _Pieces:
    """A partition's samples of one dataset, shard by shard. A place is a sample's number in that arrangement."""

    def __init__(self, pieces: dict[int, list[tuple[int, int]]], first_id: int, first_shard: int) -> None:
        ranges = np.array([each for ranges in pieces.values() for each in ranges])
        self.shards = first_shard + np.array(list(pieces))
        self.sizes = np.array([sum(stop - start for start, stop in ranges) for ranges in pieces.values()])
        self.starts = running_totals(self.sizes)
        self.samples = int(self.starts[-1])
        self._range_starts = running_totals(ranges[:, 1] - ranges[:, 0])
        self._first_ids = first_id + ranges[:, 0]
        self._by_id = np.argsort(self._first_ids)

    def ids(self, places: Indices) -> Indices:
        ranges, within = find_runs(self._range_starts, places)
        ids: Indices = self._first_ids[ranges] + within
        return ids

    def places(self, ids: Indices) -> Indices:
        ranges, within = find_runs(self._first_ids[self._by_id], ids)
        places: Indices = self._range_starts[self._by_id[ranges]] + within
        return places

    def around(self, sample_id: int) -> range:
        """The places of the piece that holds a sample."""
        (piece,), _ = find_runs(self.starts, self.places(np.array([sample_id])))
        return range(self.starts[piece], self.starts[piece + 1])


class _Pass:
    """One shuffle of those pieces. A turn is a sample's number in it."""

    def __init__(self, pieces: _Pieces, block_shards: int, key_parts: tuple[int | str, ...] | None) -> None:
        count = len(pieces.sizes)
        blocks = -(-count // block_shards)
        self._pieces = pieces
        self._key_parts = key_parts
        self._order = np.arange(count)
        if key_parts:
            self._order = Permutation(count, derive_key(*key_parts))(self._order)
        self._starts = running_totals(pieces.sizes[self._order])
        self._cuts = np.arange(blocks + 1) * count // blocks
        self.block_starts = self._starts[self._cuts]

    def _shuffled(self, turns: Indices, *, inverse: bool = False) -> Indices:
        def within_block(block: int, some: Indices) -> Indices:
            start, stop = self.block_starts[block : block + 2].tolist()
            shuffle = Permutation(stop - start, derive_key(*(self._key_parts or ()), block))
            shuffled: Indices = start + (shuffle.positions_of if inverse else shuffle)(turns[some] - start)
            return shuffled

        return map_by_value(find_runs(self.block_starts, turns)[0], within_block) if self._key_parts else turns

    def places(self, turns: Indices) -> Indices:
        pieces, within = find_runs(self._starts, self._shuffled(turns))
        places: Indices = self._pieces.starts[self._order[pieces]] + within
        return places

    def turns(self, places: Indices) -> Indices:
        pieces, within = find_runs(self._pieces.starts, places)
        return self._shuffled(self._starts[np.argsort(self._order)[pieces]] + within, inverse=True)

    def shards(self, block: int, first_turn: int = 0) -> list[int]:
        """Those of a block that have samples from that turn on."""
        stop = int(self.block_starts[block + 1])
        pieces = self._order[self._cuts[block] : self._cuts[block + 1]]
        if first_turn > max(self.block_starts[block], stop - _EXAMINED_TAIL):
            pieces = distinct(find_runs(self._pieces.starts, self.places(np.arange(first_turn, stop)))[0])
        shards: list[int] = self._pieces.shards[pieces].tolist()
        return shards


class _Turns:
    """Which dataset each moment of a partition draws from. Moments and draws are counted through all epochs."""

    def __init__(self, sizes: list[int], weights: list[int] | None) -> None:
        self._mixer = Mixer(weights) if weights else None
        self._interleaving = Interleaving(sizes, None)
        self._starts = running_totals(sizes)
        self._shares = weights or sizes

    def __call__(self, moments: Indices) -> tuple[Indices, Indices]:
        """The dataset, by its place among the partition's, and how many samples it has given before."""
        if self._mixer:
            return self._mixer(moments)
        epochs, positions = np.divmod(moments, self._starts[-1])
        datasets, within = find_runs(self._starts, self._interleaving(positions))
        return datasets, epochs * np.diff(self._starts)[datasets] + within

    def moments(self, dataset: int, draws: Indices) -> Indices:
        if self._mixer:
            return self._mixer.positions_of(dataset, draws)
        epochs, within = np.divmod(draws, self._shares[dataset])
        moments: Indices = epochs * self._starts[-1] + self._interleaving.positions_of(self._starts[dataset] + within)
        return moments

    def draws_before(self, dataset: int, moment: int) -> int:
        least = max(0, moment * self._shares[dataset] // sum(self._shares) - _MOST_OFF_SHARE)
        return least + int(self.moments(dataset, least + np.arange(2 * _MOST_OFF_SHARE)).searchsorted(moment))


class _Partition:
    def __init__(self, manifest: Manifest, shares: Shares, first_ids: Indices, number: int, shuffle: bool) -> None:
        assert manifest.cache
        first_shards = running_totals([len(dataset.shards) for dataset in manifest.datasets])
        pieces = shares.pieces(number)
        self.datasets = list(pieces)
        self.pieces = [_Pieces(pieces[each], first_ids[each], first_shards[each]) for each in self.datasets]
        self.turns = _Turns([each.samples for each in self.pieces], manifest.weights)
        self._first_ids = first_ids[self.datasets]
        self._block_shards = [manifest.cache.blocks[each] for each in self.datasets]
        self._seed, self._number, self._shuffle = manifest.seed, number, shuffle
        self._passes: dict[tuple[int, int], _Pass] = {}

    def pass_of(self, dataset: int, number: int) -> _Pass:
        if (known := self._passes.get((dataset, number))) is None:
            if len(self._passes) > 4 * len(self.datasets):
                self._passes = {}
            key_parts = self._seed, "blocks", number, self._number, self.datasets[dataset]
            # Unshuffled shards are needed one by one.
            size, key = (self._block_shards[dataset], key_parts) if self._shuffle else (1, None)
            known = self._passes[dataset, number] = _Pass(self.pieces[dataset], size, key)
        return known

    def dataset_of(self, ids: Indices) -> Indices:
        return find_runs(self._first_ids, ids)[0]

    def ids(self, moments: Indices) -> Indices:
        datasets, draws = self.turns(moments)
        return map_by_value(datasets, lambda dataset, some: self._drawn(dataset, draws[some]))

    def _drawn(self, dataset: int, draws: Indices) -> Indices:
        pieces = self.pieces[dataset]
        passes, turns = np.divmod(draws, pieces.samples)
        return pieces.ids(map_by_value(passes, lambda number, some: self.pass_of(dataset, number).places(turns[some])))

    def outlook(self, dataset: int, moment: int) -> Outlook:
        """Of one dataset, and until a moment."""
        pieces = self.pieces[dataset]
        number, turn = divmod(self.turns.draws_before(dataset, moment), pieces.samples)
        current = self.pass_of(dataset, number)
        block = int(current.block_starts.searchsorted(turn, side="right")) - 1
        last_draw = number * pieces.samples + current.block_starts[block + 1 : block + 2] - 1
        blocks = 1 if self._shuffle else self._block_shards[dataset]
        following = [
            shard for each in itertools.islice(self._blocks_from(dataset, number, block + 1), blocks) for shard in each
        ]
        until = NEVER if len(current.block_starts) == 2 else int(self.turns.moments(dataset, last_draw)[0]) + 1
        return Outlook(current.shards(block, turn), following, until)

    def _blocks_from(self, dataset: int, number: int, first: int) -> Iterator[list[int]]:
        for each in map(functools.partial(self.pass_of, dataset), itertools.count(number)):
            yield from map(each.shards, range(first, len(each.block_starts) - 1))
            first = 0


class BlockOrder:
    def __init__(self, manifest: Manifest, shuffle: bool) -> None:
        self.lengths = np.array([length(partition) for partition in manifest.partitions])
        self._manifest = manifest
        self._shuffle = shuffle
        self._shares = Shares(manifest)
        self._first_ids = dataset_starts(manifest)
        self._partitions: dict[int, _Partition] = {}

    def _partition(self, number: int) -> _Partition:
        if number not in self._partitions:
            self._partitions[number] = _Partition(self._manifest, self._shares, self._first_ids, number, self._shuffle)
        return self._partitions[number]

    def ids(self, partition: int, epoch: int, positions: Indices) -> Indices:
        size = int(self.lengths[partition])
        ids = self._partition(partition).ids(epoch * size + np.minimum(positions, size - 1))
        return self.padded(partition, epoch, ids, positions - size)

    def padded(self, partition: int, epoch: int, ids: Indices, excess: Indices) -> Indices:
        """Where `excess` is not negative, `ids` holds the epoch's last sample. Its shard is at hand, so it pads."""
        if (is_padding := excess >= 0).any():
            pieces, places = self._piece_of(partition, int(ids[is_padding][0]))
            numbers = excess[is_padding] % len(places)
            if self._shuffle:
                numbers = Permutation(len(places), derive_key(self._manifest.seed, "padding", epoch, partition))(
                    numbers
                )
            ids[is_padding] = pieces.ids(places.start + numbers)
        return ids

    def _piece_of(self, partition: int, sample_id: int) -> tuple[_Pieces, range]:
        own = self._partition(partition)
        pieces = own.pieces[own.dataset_of(np.array([sample_id]))[0]]
        return pieces, pieces.around(sample_id)

    def positions_of(self, partition: int, epoch: int, ids: Indices) -> Indices:
        own = self._partition(partition)

        def of_dataset(dataset: int, some: Indices) -> Indices:
            return own.turns.moments(dataset, own.pass_of(dataset, epoch).turns(own.pieces[dataset].places(ids[some])))

        return map_by_value(own.dataset_of(ids), of_dataset)

    def spares(self, partition: int, epoch: int, key: int, batch: Indices, at_once: int) -> Iterator[Indices]:
        """From the shards of the batch itself, since no others may be at hand."""
        for pieces, places in dict.fromkeys(self._piece_of(partition, each) for each in batch.tolist()):
            for first in range(0, len(places), at_once):
                numbers = key % len(places) + np.arange(first, min(len(places), first + at_once))
                yield pieces.ids(places.start + numbers % len(places))

    def outlook(self, partition: int, epoch: int, position: int) -> Outlook:
        own, size = self._partition(partition), int(self.lengths[partition])
        each = [own.outlook(dataset, epoch * size + min(position, size - 1)) for dataset in range(len(own.datasets))]
        until = min(one.until for one in each) - epoch * size
        now, following = [shard for one in each for shard in one.now], [shard for one in each for shard in one.next]
        return Outlook(now, following, until if until < size else NEVER)

    def ids_in(self, partition: int, shard: int) -> Indices:
        """The partition's samples in one of its shards."""
        pieces = next(each for each in self._partition(partition).pieces if shard in each.shards)
        (piece,) = np.flatnonzero(pieces.shards == shard)
        return pieces.ids(np.arange(pieces.starts[piece], pieces.starts[piece + 1]))
