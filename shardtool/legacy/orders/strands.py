"""The unread end of a pass, among some of its samples.

A strand keeps the order in which its pass was begun, however often it is divided. So whether a sample has been read
takes one inverse permutation to tell, after any number of changes.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices, by_value, find_runs, map_by_value, running_totals
from shardtool.legacy.orders.passes import EXAMINED_TAIL, PassFactory, Pieces, SampleSpans
from shardtool.legacy.orders.progress import Shuffle
from shardtool.legacy.orders.spans import Span, without

Filter = Callable[[Indices], NDArray[np.bool_]]

_WINDOW = 2**15  # turns or samples that are worked out at once
_MOST_LISTED = 2**22  # samples of a strand that may be held in memory


def _windows(numbers: range) -> Iterator[Indices]:
    return (np.arange(first, min(numbers.stop, first + _WINDOW)) for first in numbers[::_WINDOW])


class StrandRun:
    """The last `left` samples of `spans` in the order of `shuffle`. A carried shuffle has only the `unread` ones."""

    def __init__(
        self, passes: PassFactory, shuffle: Shuffle, spans: list[Span], left: int, unread: Filter | None
    ) -> None:
        self._passes = passes
        self._shuffle = shuffle
        self._spans = spans
        self._left = left
        self._is_member = unread if shuffle.is_carried else None
        self._pass = passes.of(shuffle)
        self._own = passes.places(shuffle.dataset, spans)
        self._is_whole = self._own.samples == self._pass.samples and not self._is_member
        self._is_sparse = self._own.samples <= self._pass.samples // 2
        self._latest: tuple[int, Indices] | None = None  # The latest window is kept, because it serves many batches.

    def ids(self, turns: Indices) -> Indices:
        return self._pass.ids(self._turns_in_pass(turns))

    def _are_members(self, ids: Indices) -> NDArray[np.bool_]:
        are_held = self._own.hold(ids)
        return are_held & self._is_member(ids) if self._is_member else are_held

    def _turns_in_pass(self, turns: Indices) -> Indices:
        if self._is_whole:
            return turns + self._pass.samples - self._left
        if self._is_sparse and self._own.samples <= _MOST_LISTED:
            return self._listed[turns]
        windows, within = find_runs(self._totals, turns + self._totals[-1] - self._left)
        return map_by_value(windows, lambda window, some: self._turns_in_window(window)[within[some]])

    def _turns_of(self, places: SampleSpans) -> Iterator[Indices]:
        for ids in map(places.ids, _windows(range(places.samples))):
            yield self._pass.turns(ids[self._is_member(ids)] if self._is_member else ids)

    def _check_count(self, count: int) -> None:
        if count < self._left:
            raise BadInput(
                f"The manifest says that {self._left:,} samples are left of {count:,}. "
                "Run `shardtool plan --from` again."
            )

    @functools.cached_property
    def _listed(self) -> Indices:
        """The turns of the unread samples in the pass."""
        turns = np.sort(np.concatenate(list(self._turns_of(self._own))))
        self._check_count(len(turns))
        return turns[len(turns) - self._left :].copy()

    @functools.cached_property
    def _totals(self) -> Indices:
        """Running totals of the strand's samples in each window of the pass.

        If the strand has most of the pass, it is quicker to count the other samples and subtract.
        """
        edges = np.minimum(np.arange(-(-self._pass.samples // _WINDOW) + 1) * _WINDOW, self._pass.samples)
        counts_own = self._is_sparse or self._is_member is not None
        counted = self._spans if counts_own else without(self._shuffle.spans, self._spans)
        counts = np.zeros(len(edges) - 1, np.int64)
        for turns in self._turns_of(self._passes.places(self._shuffle.dataset, counted)):
            counts += np.bincount(turns // _WINDOW, minlength=len(counts))
        totals = running_totals(counts if counts_own else np.diff(edges) - counts)
        self._check_count(int(totals[-1]))
        return totals

    def _turns_in_window(self, window: int) -> Indices:
        latest = self._latest
        if latest is None or latest[0] != window:
            turns = np.arange(window * _WINDOW, min((window + 1) * _WINDOW, self._pass.samples))
            latest = self._latest = window, turns[self._are_members(self._pass.ids(turns))]
        return latest[1]

    # What follows serves a cache. The strand has the blocks of its pass, less the shards that it lacks or has read.

    @functools.cached_property
    def _pieces(self) -> Pieces:
        return self._passes.pieces(self._shuffle.dataset, self._spans)

    @functools.cached_property
    def _blocks(self) -> list[Indices]:
        """The pieces of each block that is not finished."""
        pieces = self._pieces
        numbers = self._pass.blocks_of(pieces.ids(pieces.starts[:-1]))
        blocks = [places for _, places in by_value(numbers)]
        stops = np.cumsum([pieces.sizes[block].sum() for block in blocks])
        return blocks[int(stops.searchsorted(pieces.samples - self._left, side="right")) :]

    @functools.cached_property
    def block_starts(self) -> Indices:
        starts = running_totals([int(self._pieces.sizes[block].sum()) for block in self._blocks])
        return (starts - int(starts[-1] - self._left)).clip(0)

    def shards(self, block: int, first_turn: int = 0) -> list[int]:
        start, stop = self.block_starts[block : block + 2].tolist()
        pieces, turns = self._blocks[block], range(max(start, first_turn), stop)
        if len(turns) < min(EXAMINED_TAIL, self._pieces.sizes[pieces].sum()):
            pieces = pieces[np.isin(pieces, self._pieces.numbers_of(self.ids(np.array(turns))))]
        shards: list[int] = self._pieces.shards[pieces].tolist()
        return shards
