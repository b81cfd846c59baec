"""The even merge, by which a block's lanes take turns, and the datasets of a mix without weights."""

import numpy as np

from shardtool.core.runs import Indices, running_totals, widened


class Merge:
    """Merges the lists from `low` up to `high` so that each is spread evenly. Only their sizes matter.

    The first half of the lists takes turns with the second, and so on within each half. Each halving can put a list
    less than one item off its share. Every argument is an array, so one call serves any number of merges.
    """

    def __init__(self, sizes: Indices) -> None:
        self.starts = running_totals(sizes)

    def _halvings(self, low: Indices, high: Indices) -> tuple[range, int]:
        """As many halvings as the most lists need, and the most items that any of the merges has."""
        levels = (int((high - low).max(initial=1)) - 1).bit_length()
        return range(levels), int(self.starts[high.max()] - self.starts[low.min()]) if levels else 0

    def _halve(self, low: Indices, high: Indices, items: int) -> tuple[Indices, Indices, Indices]:
        """Where the second half begins, the items of the first, and all. A single list is its own first half."""
        middle, start = (low + high + 1) >> 1, self.starts.take(low)
        total = np.maximum(1, self.starts.take(high) - start)
        return middle, widened(self.starts.take(middle) - start, items), widened(total, items)

    def items(self, low: Indices, high: Indices, positions: Indices) -> tuple[Indices, Indices]:
        """The list at each position, and how many items it has given before."""
        levels, items = self._halvings(low, high)
        for _ in levels:
            middle, first, total = self._halve(low, high, items)
            scaled = positions * first + (total >> 1)
            before = scaled // total  # how many earlier positions the first half has
            in_second = scaled + first < (before + 1) * total
            # Products are several times quicker than np.where, whose choices here cannot be predicted.
            positions = (before + in_second * (positions - 2 * before)).astype(np.int64, copy=False)
            low, high = low + in_second * (middle - low), middle + in_second * (high - middle)
        return low, positions

    def counts(self, low: Indices, high: Indices, lists: Indices, positions: Indices) -> Indices:
        """How many items each of these lists has given before a position."""
        levels, items = self._halvings(low, high)
        for _ in levels:
            middle, first, total = self._halve(low, high, items)
            before, in_first = ((positions * first + (total >> 1)) // total).astype(np.int64), lists < middle
            positions = np.where(in_first, before, positions - before)
            low, high = np.where(in_first, low, middle), np.where(in_first, middle, high)
        return positions

    def positions(
        self, low: Indices, high: Indices, lists: Indices, turns: Indices, each: Indices | int = 1
    ) -> Indices:
        """The positions at which these lists give their items number `turns`, of which they have `each` in a row."""
        (levels, items), path = self._halvings(low, high), []
        for _ in levels:
            middle, first, total = self._halve(low, high, items)
            in_first = lists < middle
            offset = np.where(in_first, total - (total >> 1) - 1, total >> 1)
            path.append((total, offset, np.where(in_first, first, total - first)))
            low, high = np.where(in_first, low, middle), np.where(in_first, middle, high)
        for total, offset, own in reversed(path):
            turns = (turns * total.repeat(each) + offset.repeat(each)) // own.repeat(each)
        return turns.astype(np.int64, copy=False)
