"""Continuous, under random changes of every kind between random stretches of training."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import shardtool
from shardtool.documents.holdings import Holdings
from shardtool.order import NEVER
from shardtool.schedule.orders import order_of, rest_of_epoch
from tests.history.simulation import SHARD_BYTES, Simulation, write_index
from tests.support.cases import examples

shard_rows = st.lists(st.integers(6, 20), min_size=3, max_size=14)
topologies = st.lists(st.integers(1, 2), min_size=1, max_size=4)
caches = st.sampled_from([45, 120, 400]).map(lambda shards: shards * SHARD_BYTES)
parts = st.one_of(st.floats(0.05, 0.6), st.sampled_from([0, 1]))
MOST_DATASETS = 4


class ChangingRun(RuleBasedStateMachine):
    @initialize(
        rows=st.lists(shard_rows, min_size=1, max_size=3),
        ranks=topologies,
        shuffle=st.booleans(),
        is_weighted=st.booleans(),
        cache=st.none() | caches,
        seed=st.integers(0, 99),
        remainder=st.sampled_from(["even", "mask"]),
    )
    def start(self, rows, ranks, shuffle, is_weighted, cache, seed, remainder):
        self.temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self.temporary.name)
        datasets = [write_index(self.folder, number, each) for number, each in enumerate(rows)]
        weights = [3, 1, 2][: len(rows)] if is_weighted else None
        options = {"ranks_per_node": ranks, "weights": weights, "cache": cache, "seed": seed}
        self.run = Simulation(self.folder, shuffle, *datasets, remainder=remainder, **options)
        self.times = Counter()  # how often each sample has been read
        self.in_epoch = Counter()
        self.since_change, self.streams = {}, {}
        self.drifted = set()  # the datasets whose partitions were ever more than one pass apart at a change

    def teardown(self):
        if hasattr(self, "temporary"):
            self.temporary.cleanup()

    @rule(batch_size=st.integers(1, 5), part=parts)
    def train(self, batch_size, part):
        run, epoch = self.run, self.run.cursor.epoch
        if run.cursor.state.is_bound(len(run.manifest.partitions)):
            batch_size = run.cursor.state.pace.batch_size
        try:
            drawn = run.train(batch_size, part)
        except shardtool.Error as error:
            assert 'Pass remainder="mask"' in str(error)
            return
        if run.cursor.epoch != epoch:
            self.in_epoch.clear()
        for partition, samples in drawn.items():
            self.check_weights(partition, samples)
            self.check_passes(partition, samples)
            self.in_epoch.update(samples)
            self.times.update(samples)
        if part == 1:
            self.check_epoch()

    def check_passes(self, partition, samples):
        """After what the latest change left it, a partition takes each of its samples before any comes again."""
        run = self.run
        left, firsts = Holdings(run.manifest).remnants.of(range(partition, partition + 1)), run.starts
        for dataset in run.by_dataset(samples):
            stream = self.streams.setdefault((partition, dataset), [])
            stream += [sample for sample in samples if run.dataset_of(sample) == dataset]
            are_its = (firsts[dataset] <= left.start) & (left.start < firsts[dataset + 1])
            held = run.held(partition, dataset)
            for first in range((left.last - left.first)[are_its].sum(), len(stream), len(held)):
                one_pass = stream[first : first + len(held)]
                assert len(set(held).intersection(one_pass)) == len(one_pass)

    def check_weights(self, partition, samples):
        counts = self.since_change.setdefault(partition, Counter())
        counts += self.run.by_dataset(samples)
        for dataset, weight in enumerate(weights := self.run.manifest.weights or ()):
            assert abs(counts[dataset] - counts.total() * weight / sum(weights)) < (2 if weight else 1e-9)

    def check_epoch(self):
        assert self.in_epoch.total() == self.run.starts[-1]
        if not self.run.manifest.weights:
            assert set(self.in_epoch.values()) == {1}

    def change(self, **options):
        run = self.run
        for dataset in range(len(run.manifest.datasets)):
            times = [self.times[sample] for sample in range(*run.starts[dataset : dataset + 2])]
            if max(times) - min(times) > 2:
                self.drifted.add(dataset)
        lineage = run.manifest.lineage
        run.change(**options)
        if run.manifest.lineage != lineage:
            self.since_change, self.streams = {}, {}
            for dataset, levels in enumerate(run.levels(self.times)):
                assert len(levels) == 1 or dataset in self.drifted
        read = run.by_dataset(self.times.elements())
        assert [each.read for each in run.planned.datasets] == [read[n] for n in range(len(run.planned.datasets))]

    @rule(ranks=topologies, data=st.data())
    def change_nodes(self, ranks, data):
        lost = data.draw(st.lists(st.integers(0, len(self.run.manifest.nodes) - 1), unique=True, max_size=2))
        self.change(ranks_per_node=ranks, lost=lost)

    def weights(self, data, count):
        return data.draw(st.lists(st.integers(0, 4), min_size=count, max_size=count).filter(any))

    @rule(data=st.data())
    def change_weights(self, data):
        self.change(weights=self.weights(data, len(self.run.manifest.datasets)))
        assert self.run.planned.moved_bytes == 0

    @precondition(lambda self: len(self.run.manifest.datasets) < MOST_DATASETS)
    @rule(rows=shard_rows, ranks=st.none() | topologies, data=st.data())
    def add(self, rows, ranks, data):
        count = len(self.run.manifest.datasets)
        weights = self.weights(data, count + 1) if self.run.manifest.weights else None
        self.change(add=write_index(self.folder, count, rows), weights=weights, ranks_per_node=ranks)
        if ranks is None:
            assert self.run.planned.moved_bytes == len(rows) * SHARD_BYTES + self.shared_bytes(count)

    def shared_bytes(self, dataset):
        """Of the shards that lie on more than one node."""
        run = self.run
        on_nodes = [
            {shard for partition in node.partitions for shard in run.shards_of(run.held(partition, dataset))}
            for node in run.manifest.nodes
        ]
        return SHARD_BYTES * (sum(map(len, on_nodes)) - len(set().union(*on_nodes)))

    @rule(cache=caches)
    def change_cache(self, cache):
        self.change(cache=cache)

    @rule()
    def change_nothing(self):
        before, is_bound = self.run.path.read_bytes(), self.run.cursor.state.is_bound(len(self.run.manifest.partitions))
        self.change()
        assert is_bound or self.run.path.read_bytes() == before

    @precondition(lambda self: self.run.manifest.cache)
    @invariant()
    def the_cache_foresees_what_is_read_and_holds_it(self):
        run, state = self.run, self.run.cursor.state
        order = rest_of_epoch(run.manifest) if state.carryover else order_of(run.manifest, run.shuffle)
        position, size = state.consumed // len(order.lengths), int(order.lengths[0])
        for _ in range(4):
            now, following, until = order.outlook(0, state.epoch, position)
            positions = np.arange(position, min(until, max(position, size) + 3))
            needed = run.shards_of(order.ids(0, state.epoch, positions))
            assert needed and set(needed) <= {*now, *following}
            assert set(needed[: max(0, size - position)]) <= set(now)
            assert len(now) <= sum(run.manifest.cache.blocks) >= len(following)
            if until == NEVER:
                break
            assert run.shards_of(order.ids(0, state.epoch, np.array([until])))[0] in {*now, *following}
            position = until


def test_no_sample_is_skipped_or_repeated():
    run_state_machine_as_test(ChangingRun, settings=settings(examples(20), stateful_step_count=20))
