"""Lanes, and the blocks in which they are read.

A lane is some consecutive samples of one shard in one pass. Its shuffle depends on neither the partition nor the
cache, so what is left of it is a range of turns, which any rank can finish.
"""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shardtool.core.errors import BadInput
from shardtool.core.hashing import Words, derive_key, hash_numbers, mix
from shardtool.core.runs import Indices, find_runs, numbers_in_runs, running_totals
from shardtool.documents.history import LaneTable
from shardtool.order.merge import Merge

_ROUNDS = 4
_WORTH_A_LANE = 32  # samples


def keys_of(seed: int, purpose: str, passes: Indices, ids: Indices) -> Words:
    return hash_numbers(hash_numbers(derive_key(seed, purpose), passes), ids)


class Lanes:
    """Tells the sample that any of some lanes gives at any turn. Without a seed they are not shuffled."""

    def __init__(
        self,
        table: LaneTable,
        bitmap: Callable[[int], bytes],
        seed: int | None,
        samples: Callable[[Indices, Indices], Indices] | None = None,
    ) -> None:
        """With a selection, `samples` tells the sample of each entry in its pass."""
        self.table = table
        self._bitmap, self._samples = bitmap, samples
        self._seed = seed
        self._is_selective = table.size < table.stop - table.start

    def ids(self, lanes: Indices, turns: Indices) -> Indices:
        places = turns if self._seed is None else self._shuffled(lanes, turns)
        if self._is_selective.any():
            places = places.copy()
            some = np.flatnonzero(self._is_selective[lanes])
            places[some] = self._set_bits(lanes[some], places[some])
        ids: Indices = self.table.start.take(lanes) + places
        return self._samples(ids, self.table.number.take(lanes)) if self._samples else ids

    @functools.cached_property
    def _grids(self) -> tuple[Words, Words, Words]:
        """For each lane, a grid that is barely larger than it: its rows, its columns, and the keys of the rounds."""
        assert self._seed is not None
        table = self.table
        columns = np.ceil(np.sqrt(table.size)).astype(np.int64)
        keys = hash_numbers(keys_of(self._seed, "samples", table.number, table.start), np.arange(_ROUNDS)[:, None])
        return (-(-table.size // columns)).view(np.uint64), columns.view(np.uint64), keys

    def _shuffled(self, lanes: Indices, turns: Indices) -> Indices:
        """A Feistel network shuffles the grid. Repeating it for a place outside the lane keeps it a bijection."""
        rows, columns, keys = self._grids
        sides = rows.take(lanes), columns.take(lanes)
        places = list(np.divmod(turns.astype(np.uint64), sides[1]))
        for number in range(_ROUNDS):
            side, other = sides[number % 2], places[1 - number % 2]
            shift = (mix(other ^ keys[number].take(lanes)) >> np.uint64(32)) * side >> np.uint64(32)
            moved = places[number % 2] + shift
            places[number % 2] = np.minimum(moved, moved - side)  # Below zero it wraps round, so this is `mod side`.
        result: Indices = (places[0] * sides[1] + places[1]).view(np.int64)
        if len(outside := np.flatnonzero(result >= self.table.size.take(lanes))):
            result[outside] = self._shuffled(lanes[outside], result[outside])
        return result

    @functools.cached_property
    def _selections(self) -> tuple[NDArray[np.uint8], Indices, Indices]:
        """The lanes' bitmaps end to end, the byte at which each begins, and the set bits before every byte."""
        table = self.table
        bitmaps = [self._bitmap(n) if has else b"" for n, has in zip(table.bitmap, self._is_selective, strict=True)]
        data, firsts = np.frombuffer(b"".join(bitmaps), np.uint8), running_totals(list(map(len, bitmaps)))
        in_byte = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).sum(axis=1, dtype=np.uint8)
        before = running_totals(in_byte[data])
        if (np.diff(before[firsts]) != self._is_selective * table.size).any():
            raise BadInput("The manifest's lanes do not fit their bitmaps. Run `shardtool plan --from` again.")
        return data, firsts, before

    def _set_bits(self, lanes: Indices, numbers: Indices) -> Indices:
        """Where in its lane's bitmap the set bit with each number lies."""
        data, firsts, before = self._selections
        places, within = find_runs(before, before[firsts[lanes]] + numbers)
        bits = (np.unpackbits(data[places][:, None], axis=1).cumsum(axis=1) <= within[:, None]).sum(axis=1)
        found: Indices = (places - firsts[lanes]) * 8 + bits
        return found


class Blocks:
    """Lanes in the order of reading. Each stage is cut into blocks of at most `most` lanes, which take turns.

    A position counts the samples through all the blocks.
    """

    def __init__(self, lanes: Lanes, stages: Indices, most: Indices) -> None:
        """The lanes of a stage are neighbours, and have the same number in `stages`."""
        firsts = stages.searchsorted(stages)
        counts = stages.searchsorted(stages, side="right") - firsts
        blocks = firsts + (np.arange(len(stages)) - firsts) * -(-counts // most) // counts
        self.lanes = lanes
        self.cuts = np.append(np.flatnonzero(np.diff(blocks, prepend=-1)), len(stages))  # each block's first lane
        self.merge = Merge(lanes.table.last - lanes.table.first)
        self.starts = self.merge.starts[self.cuts]  # each block's first position

    def ids(self, positions: Indices) -> Indices:
        blocks, within = find_runs(self.starts, positions)
        lanes, turns = self.merge.items(self.cuts.take(blocks), self.cuts[1:].take(blocks), within)
        return self.lanes.ids(lanes, self.lanes.table.first.take(lanes) + turns)

    def ids_between(self, start: int, stop: int) -> Indices:
        """As `ids`, for consecutive positions. Going lane by lane, it is twice as quick if there are many."""
        first, last = find_runs(self.starts, np.array([start, stop - 1]))[0]
        lanes = np.arange(self.cuts[first], self.cuts[last + 1])
        if len(lanes) * _WORTH_A_LANE > stop - start:
            return self.ids(np.arange(start, stop))
        before, after = self.cursors(lanes, np.array([[start], [stop]]))
        blocks, counts = find_runs(self.cuts, lanes)[0], after - before
        given = numbers_in_runs(before - self.lanes.table.first[lanes], counts)
        within = self.merge.positions(self.cuts[blocks], self.cuts[blocks + 1], lanes, given, counts)
        ids = np.empty(stop - start, np.int64)
        turns = given + self.lanes.table.first[lanes].repeat(counts)
        ids[within + (self.starts[blocks] - start).repeat(counts)] = self.lanes.ids(lanes.repeat(counts), turns)
        return ids

    def cursors(self, lanes: Indices, positions: Indices) -> Indices:
        """The next turn of each of these lanes, at a position."""
        blocks = find_runs(self.cuts, lanes)[0]
        within = positions.clip(self.starts[blocks], self.starts[blocks + 1]) - self.starts[blocks]
        given = self.merge.counts(self.cuts[blocks], self.cuts[blocks + 1], lanes, within)
        cursors: Indices = self.lanes.table.first[lanes] + given
        return cursors
