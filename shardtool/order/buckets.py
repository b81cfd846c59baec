"""Batches by length and by value. They only rearrange a pool: some consecutive positions of a partition.

So passes, mixes, selections and a cache's blocks are those of any other plan. A sample's kind is its value and its
bucket of lengths. Kinds are numbered by value, and then from the longest bucket to the shortest.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardtool.core.runs import (
    Indices,
    by_value,
    find_run,
    find_runs,
    map_by_value,
    numbers_in_runs,
    running_totals,
    widened,
)
from shardtool.documents.holdings import Holdings
from shardtool.documents.parts import Parts
from shardtool.documents.state import LARGEST_BATCH
from shardtool.order.epochs import LaneOrder
from shardtool.order.outlooks import block_ends

GRADES = 2**16
_WHOLE = 2**30  # of a batch. Costs are whole numbers, so that every machine adds them up alike.
_DEVIATIONS, _OUTLIERS = 10, 20


def grades_of(lengths: NDArray[np.float64]) -> Indices:
    """The high half of each length as a float32. It rises with the length, in steps of under a hundredth."""
    grades: Indices = (lengths.astype("<f4").view("<u4") >> 16).astype(np.int64)
    return grades


class Kinds:
    """Tells the kind of any sample. A shard's piece is loaded when it is first needed."""

    def __init__(self, holdings: Holdings, parts: Parts) -> None:
        assert holdings.manifest.buckets
        self._holdings, self._parts = holdings, parts
        last_grades = grades_of(np.array(holdings.manifest.buckets.edges))
        # Each grade's bucket. A table is several times faster than a search for each sample.
        self._count = len(last_grades)
        self._buckets = np.arange(self._count)[::-1].repeat(np.diff(last_grades, prepend=-1))
        self._of_shards: dict[int, NDArray[np.integer]] = {}

    def __call__(self, ids: Indices) -> Indices:
        shards, numbers = find_runs(self._holdings.sample_starts, ids)
        return map_by_value(shards, lambda shard, some: self._of_shard(shard)[numbers[some]].astype(np.int64))

    def lengths(self, ids: Indices) -> NDArray[np.float64]:
        """As their grades tell them, to within a hundredth."""
        shards, numbers = find_runs(self._holdings.sample_starts, ids)
        grades = map_by_value(shards, lambda shard, some: self._stored(shard)[0, numbers[some]].astype(np.int64))
        return (grades << 16).astype("<u4").view("<f4").astype(np.float64)

    def _stored(self, shard: int) -> NDArray[np.uint16]:
        """The grades and the values of its samples, as two rows."""
        dataset, place = find_run(self._holdings.first_shards, shard)
        part = self._holdings.manifest.datasets[dataset].kinds
        assert part
        return np.frombuffer(self._parts.piece(part, place), "<u2").reshape(-1, 2).T

    def _of_shard(self, shard: int) -> NDArray[np.integer]:
        if shard not in self._of_shards:
            grades, values = self._stored(shard)
            kinds = values.astype(np.int64) * self._count + self._buckets.take(grades)
            self._of_shards[shard] = kinds.astype(np.min_scalar_type(kinds.max()))
        return self._of_shards[shard]


def capacities(edges: Sequence[float], batch_size: int, budget: float) -> Indices:
    """How many samples a batch may hold if its longest is in each bucket, from the longest bucket to the shortest."""
    counts = [min(batch_size, int(budget / edge)) if budget and edge else batch_size for edge in reversed(edges)]
    # The division may have rounded up.
    counts = [count - (0 < budget < count * edge) for count, edge in zip(counts, reversed(edges), strict=True)]
    return np.maximum(1, counts)  # The samples that do not fit are never delivered.


def pool_bounds(order: LaneOrder, partition: int, epoch: int, most: int | None = None) -> Indices:
    """Where a partition's pools begin, and then its length. Pools are joined if there are more than `most`."""
    (streams, (first,)), length = order.streams(range(partition, partition + 1), epoch), int(order.lengths[partition])
    edges = np.unique(
        [0, *block_ends(order.holdings, streams, first, length), *order.phase_ends(partition, epoch), length]
    )
    pieces = -(-np.diff(edges) // LARGEST_BATCH)
    bounds = np.append(_cut(edges[:-1], np.diff(edges), pieces), length)
    count = len(bounds) - 1
    return bounds if most is None or count <= most else bounds[np.arange(most + 1) * count // most]


def _cut(starts: Indices, sizes: Indices, pieces: Indices) -> Indices:
    """Where the pieces begin if each run is cut into so many equal ones."""
    numbers = numbers_in_runs(np.zeros_like(pieces), pieces)
    found: Indices = starts.repeat(pieces) + sizes.repeat(pieces) * numbers // pieces.repeat(pieces)
    return found


def spread(amount: int, room: Indices) -> Indices:
    """Shares of `amount` in proportion to `room`, and within it."""
    totals = running_totals(room)
    return np.diff(widened(totals, amount + int(totals[-1])) * amount // max(1, int(totals[-1]))).astype(np.int64)


class Counts(NamedTuple):
    """How many samples of each kind some pools or partitions have, sorted by the first two."""

    owners: Indices
    kinds: Indices
    samples: Indices

    @classmethod
    def of(cls, owner: int, kinds: Indices) -> "Counts":
        counts = np.bincount(kinds)
        found = np.flatnonzero(counts)
        return cls(np.full_like(found, owner), found, counts[found])

    @classmethod
    def joined(cls, several: Sequence["Counts"]) -> "Counts":
        return cls._make(map(np.concatenate, zip(*several, strict=True)))

    def encoded(self) -> bytes:
        return np.stack(self).astype("<i8").tobytes()

    @classmethod
    def decode(cls, piece: bytes) -> "Counts":
        return cls._make(np.frombuffer(piece, "<i8").reshape(3, -1))

    def groups(self, buckets: int) -> Indices:
        """A number for each owner's samples of one value."""
        is_first = (np.diff(self.owners, prepend=-1) != 0) | (np.diff(self.kinds // buckets, prepend=-1) != 0)
        return running_totals(is_first)[1:] - 1

    def filled(self, sizes: Indices) -> tuple[Indices, Indices]:
        """For each kind, how many samples top up a batch of longer ones, and how many batches the others begin."""
        groups, topping, begun = self.groups(len(sizes)), np.zeros_like(self.samples), np.zeros_like(self.samples)
        room = np.zeros_like(groups)  # in each group's latest batch
        for bucket, rows in by_value(self.kinds % len(sizes)):
            topping[rows] = np.minimum(room[groups[rows]], self.samples[rows])
            begun[rows] = -((topping[rows] - self.samples[rows]) // sizes[bucket])
            room[groups[rows]] += begun[rows] * sizes[bucket] - self.samples[rows]
        return topping, begun

    def batches(self, sizes: Indices, owners: int) -> Indices:
        """The fewest that each owner's samples make."""
        return _sums(self.owners, self.filled(sizes)[1], owners)

    def most_batches(self, sizes: Indices, owners: int, pools: int) -> Indices:
        """As many as each owner may need, however its samples fall into so many pools."""
        groups, costs = self.groups(len(sizes)), -(-_WHOLE // sizes)
        samples = _sums(groups, self.samples, len(groups))
        cost = _sums(groups, self.samples * costs[self.kinds % len(sizes)], len(groups))
        most = np.minimum(samples, (cost + pools * _waste(sizes)) // _WHOLE)
        return _sums(self.owners, most[groups] * (np.diff(groups, prepend=-1) != 0), owners)

    def likely_batches(self, sizes: Indices, lengths: Indices, groups: int, together: int | None) -> Indices:
        """As `most_batches`, if other samples may come next time, in up to so many `groups` of one pool and value.

        If they come at random, at most so many `together`, the chance that they need more is under one in a billion.
        """
        costs = -(-_WHOLE // sizes)
        cost = lengths * costs[0]
        if together:
            pairs = list(
                zip(_sums(self.kinds % len(sizes), self.samples, len(sizes)).tolist(), costs.tolist(), strict=True)
            )
            count, total, squares = (sum(samples * each**power for samples, each in pairs) for power in range(3))
            deviation = math.isqrt(together * int(lengths.max()) * (count * squares - total**2) // count**2)
            seen = _sums(self.owners, self.samples * costs[self.kinds % len(sizes)], len(lengths))
            cost = np.minimum(
                cost,
                seen + _DEVIATIONS * deviation + _OUTLIERS * min(together, int(lengths.max())) * (costs[0] - costs[-1]),
            )
        most: Indices = (cost + min(groups, int(lengths.max())) * _waste(sizes)) // _WHOLE
        return most.clip(max=lengths)


def _sums(numbers: Indices, amounts: Indices, count: int) -> Indices:
    sums = np.zeros(count, np.int64)
    np.add.at(sums, numbers, amounts)
    return sums


def _waste(sizes: Indices) -> int:
    """The most room that one value leaves in a pool: in its last batch, and in those that shorter samples top up."""
    return int(_WHOLE - _WHOLE // sizes[-1] + (_WHOLE - _WHOLE * sizes[:-1] // sizes[1:]).sum())


def arranged(kinds: Indices, sizes: Indices, lots: NDArray[np.uint64]) -> tuple[Indices, Indices]:
    """A pool's places step by step, and where each step's begin. `lots` has a random number for each step.

    The step with the lowest lot gets the longest batch. All ranks have the same lots, and so similar lengths.
    """
    counts, places = Counts.of(0, kinds), np.argsort(kinds, kind="stable")
    topping, begun = counts.filled(sizes)
    numbers = numbers_in_runs(np.zeros_like(begun), begun)
    firsts = running_totals(counts.samples)[:-1] + topping
    bounds = np.append(firsts.repeat(begun) + sizes[counts.kinds % len(sizes)].repeat(begun) * numbers, len(kinds))
    # A value's last two batches share what is left.
    is_new = np.diff(kinds[places[bounds[:-1]]] // len(sizes), prepend=-1, append=-1) != 0
    lasts = np.flatnonzero(is_new[1:] & ~is_new[:-1])
    bounds[lasts] = np.minimum(bounds[lasts], (bounds[lasts - 1] + bounds[lasts + 1] + 1) // 2)
    # A rank that needs fewer steps than the others halves some full batches, or failing that cuts them all.
    lengths = np.diff(bounds)
    extra, are_full = len(lots) - len(lengths), lengths == sizes[kinds[places[bounds[:-1]]] % len(sizes)].clip(2)
    cuts = spread(extra, are_full.astype(np.int64) if extra <= are_full.sum() else lengths - 1)
    bounds = np.append(_cut(bounds[:-1], lengths, 1 + cuts), len(kinds))
    batches = np.empty(len(lots), np.int64)
    batches[np.argsort(lots)] = np.argsort(kinds[places[bounds[:-1]]] % len(sizes), kind="stable")
    lengths = np.diff(bounds)[batches]
    return places[numbers_in_runs(bounds[batches], lengths)], running_totals(lengths)
