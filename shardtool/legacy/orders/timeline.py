"""A partition's samples through all epochs.

A moment numbers the partition's samples across epochs. A draw numbers those that it takes from one dataset.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from shardtool.core.runs import Indices, find_runs, map_by_value, running_totals
from shardtool.legacy.orders.mixing import Interleaving
from shardtool.legacy.orders.passes import BlockedRun, PassFactory, Run
from shardtool.legacy.orders.spans import size_of
from shardtool.order import NEVER, ShardOutlook
from shardtool.order.weights import Mixer

_RUNS_KEPT = 4


class DatasetTurns:
    """Tells which dataset each moment draws from.

    Datasets are numbered among those that the partition holds. Without weights, `sizes` are their samples in one epoch.
    """

    def __init__(self, sizes: list[int], weights: list[int] | None, first_turn: int = 0) -> None:
        self._mixer = Mixer(weights) if weights else None
        self._interleaving = Interleaving(sizes, None)
        self._starts = running_totals(sizes)
        self._shares = weights or sizes
        self._first_turn = first_turn
        self._skipped = self._mixer.counts(first_turn) if self._mixer else np.zeros(len(sizes), np.int64)

    def __call__(self, moments: Indices) -> tuple[Indices, Indices]:
        """The dataset at each moment, and how many samples it has given before."""
        if self._mixer:
            datasets, draws = self._mixer(moments + self._first_turn)
            return datasets, draws - self._skipped[datasets]
        epochs, positions = np.divmod(moments, self._starts[-1])
        datasets, within = find_runs(self._starts, self._interleaving(positions))
        return datasets, epochs * np.diff(self._starts)[datasets] + within

    def draws_before(self, moment: int) -> list[int]:
        """How many samples each dataset has given before a moment."""
        if self._mixer:
            return [int(count) for count in self._mixer.counts(moment + self._first_turn) - self._skipped]
        epochs, position = divmod(moment, max(1, int(self._starts[-1])))
        within = self._interleaving.counts(position)
        return [epochs * size + count for size, count in zip(self._shares, within, strict=True)]

    def is_paused(self, dataset: int) -> bool:
        return bool(self._mixer) and not self._shares[dataset]

    def moment_of(self, dataset: int, draw: int) -> int:
        if not self._shares[dataset]:
            return NEVER
        if self._mixer:
            turn = self._mixer.positions_of(dataset, np.array([draw]) + self._skipped[dataset])
            return int(turn[0]) - self._first_turn
        epochs, within = divmod(draw, self._shares[dataset])
        position = self._interleaving.positions_of(np.array([self._starts[dataset] + within]))
        return epochs * int(self._starts[-1]) + int(position[0])


class LeadingRuns(NamedTuple):
    """The runs that come before a stream's whole passes."""

    sizes: Sequence[int] = ()
    runs: Sequence[Callable[[], Run]] = ()
    next_pass: int = 0


class DatasetStream:
    """A partition's draws from one dataset. Its runs are numbered through the head and then the passes."""

    def __init__(self, passes: PassFactory, partition: int, dataset: int, shuffle: bool, head: LeadingRuns) -> None:
        self._passes = passes
        self._ordinary = functools.partial(passes.ordinary, partition, dataset, shuffle=shuffle)
        self._head = head
        self._head_starts = running_totals(list(head.sizes))
        self._samples = size_of(passes.held[partition][dataset])
        self._blocks_ahead = 1 if shuffle else passes.block_shards(dataset, shuffle=True)
        self._runs: dict[int, Run] = {}

    def _run(self, number: int) -> Run:
        if (run := self._runs.get(number)) is None:
            head = self._head
            whole = number - len(head.runs)
            run = head.runs[number]() if whole < 0 else self._passes.of(self._ordinary(head.next_pass + whole))
            self._runs = dict([*self._runs.items(), (number, run)][-_RUNS_KEPT:])
        return run

    def _locate(self, draws: Indices) -> tuple[Indices, Indices]:
        """The run of each draw, and its turn in that."""
        runs, turns = find_runs(self._head_starts, draws)
        passes = np.where(runs == len(self._head.runs), turns // self._samples, 0)
        return runs + passes, turns - passes * self._samples

    def ids(self, draws: Indices) -> Indices:
        runs, turns = self._locate(draws)
        return map_by_value(runs, lambda number, some: self._run(number).ids(turns[some]))

    def outlook(self, draw: int) -> ShardOutlook:
        """The shards that a draw needs. `until` is the last draw of its block, or NEVER if they will never change."""
        number, turn = (int(each[0]) for each in self._locate(np.array([draw])))
        run = cast(BlockedRun, self._run(number))
        block = int(run.block_starts.searchsorted(turn, side="right")) - 1
        following = itertools.islice(self._blocks_from(number, block + 1), self._blocks_ahead)
        is_final = number >= len(self._head.runs) and len(run.block_starts) == 2
        last_draw = NEVER if is_final else draw - turn + int(run.block_starts[block + 1]) - 1
        return ShardOutlook(run.shards(block, turn), [shard for each in following for shard in each], last_draw)

    def _blocks_from(self, number: int, first: int) -> Iterator[list[int]]:
        for each in map(self._run, itertools.count(number)):
            run = cast(BlockedRun, each)
            yield from map(run.shards, range(first, len(run.block_starts) - 1))
            first = 0


class Timeline(NamedTuple):
    turns: DatasetTurns
    streams: list[DatasetStream]

    def ids(self, moments: Indices) -> Indices:
        datasets, draws = self.turns(moments)
        return map_by_value(datasets, lambda dataset, some: self.streams[dataset].ids(draws[some]))

    def outlook(self, moment: int) -> ShardOutlook:
        """The shards that all datasets need at a moment. The manifest must have a cache."""
        now, following, until = [], [], NEVER
        for dataset, draw in enumerate(self.turns.draws_before(moment)):
            if not self.turns.is_paused(dataset):
                own = self.streams[dataset].outlook(draw)
                now += own.now
                following += own.next
                if own.until != NEVER:
                    until = min(until, self.turns.moment_of(dataset, own.until) + 1)
        return ShardOutlook(now, following, until)
