"""Cutting and joining what is left of one dataset's lanes."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from shardtool.core.runs import Indices, find_runs, numbers_in_runs
from shardtool.order.lanes import Lanes
from shardtool.order.standing import Remnant, selected, tabled


def samples_in(remnant: Remnant) -> int:
    return remnant.last - remnant.first


def total(remnants: Iterable[Remnant]) -> int:
    return sum(each.last - each.first for each in remnants)


@dataclass(frozen=True)
class Cutter:
    seed: int | None  # None without a shuffle
    lane_edges: Indices
    group_starts: Indices | None  # as ids, if groups must stay whole

    def cells(self, remnants: list[Remnant]) -> list[int]:
        """A cell is the stretch between two lane edges."""
        cells: list[int] = find_runs(self.lane_edges, np.array([each.start for each in remnants], np.int64))[0].tolist()
        return cells

    def split(self, remnant: Remnant, size: int) -> tuple[Remnant | None, Remnant | None]:
        """The first `size` samples and the others. A grouped lane is cut by rows, at the nearest end of a group."""
        if self.group_starts is None:
            # The end is read last. So it is usually untouched at the next change, and can be joined to its start again.
            middle, stage = remnant.first + size, remnant.stage | (self.seed is not None)
            return remnant._replace(last=middle), remnant._replace(first=middle, stage=stage)
        ids = entries_of([remnant], self.seed)
        ends = np.append(np.flatnonzero(np.diff(find_runs(self.group_starts, ids)[0], prepend=-1)), len(ids))
        middle = int(ends[abs(ends - size).argmin()])
        if middle in (0, len(ids)):
            return (remnant, None) if middle else (None, remnant)
        return _of_ids(remnant, ids[:middle]), _of_ids(remnant, ids[middle:])

    def joined(self, remnants: list[Remnant]) -> list[Remnant]:
        """Undo the cuts that nothing has been read across, and all cuts between groups."""
        joined: list[Remnant] = []
        for each in sorted(remnants, key=lambda each: (_lane(each), each.first)):
            if joined and joined[-1].last == each.first and _lane(joined[-1]) == _lane(each):
                joined[-1] = joined[-1]._replace(last=each.last)
            else:
                joined.append(each)
        if self.group_starts is None:
            return joined
        cell_of = dict(zip(joined, self.cells(joined), strict=True))
        parts = (list(own) for _, own in itertools.groupby(joined, lambda each: (each.number, cell_of[each])))
        return [own[0] if len(own) == 1 else _of_ids(own[0], entries_of(own, self.seed)) for own in parts]


def entries_of(remnants: list[Remnant], seed: int | None) -> Indices:
    """Their ids in rising order."""
    table, bitmaps = tabled(remnants)
    counts = table.last - table.first
    lanes, turns = np.repeat(np.arange(len(counts)), counts), numbers_in_runs(table.first, counts)
    return np.sort(Lanes(table, bitmaps.__getitem__, seed).ids(lanes, turns)) if remnants else turns


def _lane(remnant: Remnant) -> tuple[int, int, int, bytes]:
    """Equal for the parts of one lane."""
    return remnant.number, remnant.start, remnant.stop, remnant.bitmap


def _of_ids(like: Remnant, ids: Indices) -> Remnant:
    return selected(like.partition, like.number, ids)._replace(stage=like.stage)
