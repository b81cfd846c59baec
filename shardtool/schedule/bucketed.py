"""The run of a manifest with --length or --bucket-by. Each rank has one partition, and makes its own batches."""

import functools
import itertools
import math
import shlex
from typing import NamedTuple, cast

import numpy as np

from shardtool.core.errors import Error, UsageError
from shardtool.core.hashing import derive_key, hash_numbers
from shardtool.core.runs import Indices, by_value, find_runs, numbers_in_runs, running_totals
from shardtool.documents.buckets import Buckets
from shardtool.order.buckets import Counts, Kinds, arranged, capacities, pool_bounds, spread
from shardtool.order.epochs import LaneOrder
from shardtool.schedule.draws import DrawnSamples
from shardtool.schedule.ranks import Place
from shardtool.schedule.run import Run, Step
from shardtool.schedule.steps import Steps


class BucketSteps(Steps):
    """Only the beginning and the end of an epoch are positions that another pace has too."""

    def __init__(self, count: int, lengths: Indices, step_size: int, since: int) -> None:
        super().__init__([], lengths, step_size, since, drops=False)
        self.count, self.depend_on_nodes = 0 if since else count, False

    def position(self, step: int) -> tuple[int, bool]:
        if step >= self.count:
            return max(self._since + step * self._step_size, len(self._lengths) * int(self._lengths.max())), False
        return step * self._step_size, step > 0


class _Pools(NamedTuple):
    """Where each of a partition's begins, and then where the last one ends."""

    positions: Indices
    steps: Indices


class _Pool(NamedTuple):
    """Its samples in the order of the steps."""

    ids: Indices
    positions: Indices
    bounds: Indices


class BucketRun(Run):
    _latest_pools: tuple[object, _Pools] | None = None  # each with what it was worked out for
    _latest_pool: tuple[object, _Pool] | None = None

    @functools.cached_property
    def _buckets(self) -> Buckets:
        return cast(Buckets, self.manifest.buckets)

    @functools.cached_property
    def _sizes(self) -> Indices:
        if 0 < self.batch_budget < (longest := self._buckets.longest):
            sql = self.manifest.sql
            assert sql
            where = f"({sql.where}) and " * bool(sql.where) + f"({sql.length})::DOUBLE <= {self.batch_budget!r}"
            raise UsageError(
                f"{self._name} has a sample of length {longest:.9g}, which cannot fit "
                f"batch_budget={self.batch_budget:g}. Raise that, or leave such samples out, with --resume STATE "
                f"in mid-run: shardtool plan --from {self._name} -o {self._name} --where {shlex.quote(where)}"
            )
        return capacities(self._buckets.edges, self.batch_size, self.batch_budget)

    @functools.cached_property
    def _kinds(self) -> Kinds:
        assert self._parts
        return Kinds(cast(LaneOrder, self.ordinary).holdings, self._parts)

    def _new_steps(self, step: Step) -> Steps:
        tally, lengths = self._buckets.rest if step.carried else self._buckets.epoch, self.order(step).lengths
        assert tally and self._parts
        counts = Counts.decode(self._parts.piece(tally.part, 0))
        if tally.varies:
            groups = tally.pools * len(self._buckets.values)
            needs = counts.likely_batches(self._sizes, lengths, groups, self._drawn_together())
        elif tally.pools > 1:
            needs = counts.most_batches(self._sizes, len(lengths), tally.pools)
        else:
            needs = counts.batches(self._sizes, len(lengths))
        count = int(needs.max())
        if self.remainder == "even" and count > lengths.min() and not step.since:
            if counts.batches(self._sizes, len(lengths)).max() > lengths.min():
                raise self._not_even(step)
            count = int(lengths.min())
        return BucketSteps(count, lengths, self.step_size, step.since)

    def _drawn_together(self) -> int | None:
        """The most entries that one chance brings into an epoch, or None if chance does not decide which come."""
        manifest = self.manifest
        if not self._shuffle or manifest.is_aligned:
            return None
        if not (manifest.cache or (manifest.rest and manifest.is_weighted)):
            return 1
        # An epoch then draws on a few shards: a block, or what a change has left. Each has all of a sample's repeats.
        if any(each.arrangement != "shuffled" for each in manifest.datasets):
            return None
        return max(math.ceil(each.selection.most) if each.selection else 1 for each in manifest.datasets)

    def _not_even(self, step: Step) -> UsageError:
        epoch = f"the rest of epoch {step.epoch}" if step.carried else "an epoch"
        fewest = self.order(step).lengths.min()
        return UsageError(
            f"In {epoch} of {self._name}, one rank needs more batches than another has samples ({fewest:,}), so the "
            f"ranks cannot take equal steps without repeats. {'Allow larger batches, or pass' if fewest else 'Pass'} "
            'remainder="mask" to mark the repeats, "pad" to train on them, or "keep" to let the steps differ.'
        )

    def check_fit(self) -> None:
        if self.world_size != len(self.manifest.partitions):
            if self.manifest.is_assigned:  # No other plan would help.
                super().check_fit()
            plan = self.manifest.topology
            raise Error(
                f"{self._name} was planned for {plan.flags}, and its buckets tie the steps to those ranks. Launch as "
                f"planned, or run: shardtool plan --from {self._name} -o new-manifest.json --nodes {plan.nodes} "
                f"--ranks-per-node {','.join(str(each * self.world_size // plan.world_size) for each in plan.ranks)}"
            )
        if self.remainder == "drop":
            raise UsageError(f'The buckets of {self._name} leave no sample over. Use remainder="pad" for full batches.')
        self.steps(Step(0, 0))

    @property
    def knows_batch_sizes(self) -> bool:
        return self._fills_batches and super().knows_batch_sizes

    @property
    def _fills_batches(self) -> bool:
        return self.remainder in ("pad", "mask") and not self.batch_budget

    @property
    def usual_batch_size(self) -> int:
        return -(-int(self.ordinary.lengths.max()) // self.steps(Step(0, 0)).count)

    def _partition(self, place: Place) -> int:
        return self.manifest.nodes[place.node].partitions[place.local_rank]

    def steps_left(self, step: Step, place: Place | None = None) -> int:
        if self.remainder != "keep" or place is None:
            return super().steps_left(step)
        samples = int(self.order(step).lengths[self._partition(place)])
        return min(super().steps_left(step), max(0, samples - self._place_of(step)))

    def _pools(self, partition: int, step: Step) -> _Pools:
        """Each gets the steps that it needs, which takes a look at the kinds of the whole epoch, and some more."""
        name = partition, step.epoch, step.carried
        if (known := self._latest_pools) and known[0] == name:
            return known[1]
        order, tally = cast(LaneOrder, self.order(step)), self._buckets.rest if step.carried else self._buckets.epoch
        assert tally
        length = int(order.lengths[partition])
        most, steps = tally.pools, min(length, self.steps(step).count)
        while True:
            bounds = pool_bounds(order, partition, step.epoch, most)
            counts = [
                Counts.of(number, self._kinds(order.ids(partition, step.epoch, np.arange(start, stop))))
                for number, (start, stop) in enumerate(itertools.pairwise(bounds))
            ]
            needs = Counts.joined(counts).batches(self._sizes, len(counts)) if counts else bounds[:0]
            if (extra := steps - int(needs.sum())) >= 0:
                break
            # A short partition has limited the steps. Every rank has checked that the tally fits as one pool.
            if not (most := len(counts) // 2):
                raise self._not_even(step)
        pools = _Pools(bounds, running_totals(needs + spread(extra, np.diff(bounds) - needs)))
        self._latest_pools = name, pools
        return pools

    def _pool(self, partition: int, step: Step, number: int) -> _Pool:
        name = partition, step.epoch, step.carried, number
        if (known := self._latest_pool) and known[0] == name:
            return known[1]
        pools = self._pools(partition, step)
        positions = np.arange(*pools.positions[number : number + 2])
        ids = self.order(step).ids(partition, step.epoch, positions)
        key = derive_key(self.manifest.seed, "steps", step.epoch * self._shuffle)
        lots = hash_numbers(key, np.arange(*pools.steps[number : number + 2]))
        places, bounds = arranged(self._kinds(ids), self._sizes, lots)
        pool = _Pool(ids[places], positions[places], bounds)
        self._latest_pool = name, pool
        return pool

    def _drawn(self, place: Place, first: Step, count: int, stride: int) -> DrawnSamples:
        partition, order = self._partition(place), self.order(first)
        pools, steps = self._pools(partition, first), self._place_of(first) + np.arange(count) * stride
        numbers, within = find_runs(pools.steps, steps)
        parts = []
        for number, some in by_value(numbers):
            if number + 1 < len(pools.steps):
                pool = self._pool(partition, first, number)
                sizes = np.diff(pool.bounds)[within[some]]
                places = numbers_in_runs(pool.bounds[within[some]], sizes)
                parts.append((pool.ids[places], pool.positions[places], sizes))
            else:  # The rank has fewer samples than there are steps, so each further one is a position of padding.
                parts.append((order.ids(partition, first.epoch, steps[some]), steps[some], np.ones_like(some)))
        ids, positions, sizes = map(np.concatenate, zip(*parts, strict=True))
        padding = positions >= order.lengths[partition]
        draws = DrawnSamples(ids, padding, np.full_like(ids, partition), positions, running_totals(sizes))
        return draws.filled(self.batch_size) if self._fills_batches else draws

    def draws(self, place: Place, first: Step, count: int, stride: int = 1) -> DrawnSamples:
        """All the samples of a pool have its first position, so that a cache holds their shards until it ends."""
        draws, bounds = (
            super().draws(place, first, count, stride),
            self._pools(self._partition(place), first).positions,
        )
        return draws._replace(positions=bounds[find_runs(bounds, draws.positions)[0]])

    def batch_sizes(self, step: Step) -> list[int]:
        assert self.knows_batch_sizes
        return [self.batch_size] * self.world_size

    def progress(self, partition: int, step: Step) -> tuple[int, Indices]:
        """How far a partition has come before a step, and the positions before that which it has yet to read."""
        pools = self._pools(partition, step)
        (number,), (within,) = find_runs(pools.steps, np.array([self._place_of(step)]))
        if not within or number + 1 == len(pools.steps):
            return int(pools.positions[number]), pools.positions[:0]
        pool = self._pool(partition, step, number)
        return int(pools.positions[number + 1]), np.sort(pool.positions[pool.bounds[within] :])
