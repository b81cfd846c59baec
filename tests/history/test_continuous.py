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

from shardtool.order import NEVER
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
    )
    def start(self, rows, ranks, shuffle, is_weighted, cache, seed):
        self.temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self.temporary.name)
        datasets = [write_index(self.folder, number, each) for number, each in enumerate(rows)]
        weights = [3, 1, 2][: len(rows)] if is_weighted else None
        options = {"ranks_per_node": ranks, "weights": weights, "cache": cache, "seed": seed}
        self.run = Simulation(self.folder, shuffle, *datasets, **options)
        self.times = Counter()  # how often each sample has been read
        self.in_epoch = Counter()
        self.since_change = {}
        self.drifted = set()  # the datasets whose partitions were ever more than one pass apart at a change

    def teardown(self):
        if hasattr(self, "temporary"):
            self.temporary.cleanup()

    @rule(batch_size=st.integers(1, 5), part=parts)
    def train(self, batch_size, part):
        run, epoch = self.run, self.run.cursor.step.epoch
        if run.cursor.state.binding_pace(len(run.manifest.partitions)):
            batch_size = run.cursor.state.pace.batch_size
        drawn = run.train(batch_size, part)
        if run.cursor.step.epoch != epoch:
            self.in_epoch.clear()
        for partition, samples in drawn.items():
            self.check_passes(partition, samples)
            self.check_weights(partition, samples)
            self.in_epoch.update(samples)
        if part == 1:
            self.check_epoch()

    def check_passes(self, partition, samples):
        """A partition always takes one of its samples that have been read least."""
        held = {dataset: self.run.held(partition, dataset) for dataset in self.run.by_dataset(samples)}
        for sample in samples:
            dataset = self.run.dataset_of(sample)
            least = min(map(self.times.__getitem__, held[dataset]))
            assert sample in held[dataset]
            assert self.times[sample] == least or (dataset in self.drifted and least > 0)
            self.times[sample] += 1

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
        run.change(**options)
        self.since_change = {}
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
        before, has_pace = self.run.path.read_bytes(), self.run.cursor.state.pace
        self.change()
        assert has_pace or self.run.path.read_bytes() == before

    @precondition(lambda self: self.run.manifest.cache)
    @invariant()
    def the_cache_foresees_what_is_read_and_holds_it(self):
        run, step = self.run, self.run.cursor.step
        order, most = run.schedules(1, step.carried)[0].order, sum(run.manifest.cache.blocks)
        position, size = step.consumed // len(order.lengths), int(order.lengths[0])
        for _ in range(4):
            now, following, until = order.outlook(0, step.epoch, position)
            needed = run.shards_of(order.ids(0, step.epoch, np.arange(position, min(until, max(position, size) + 3))))
            assert needed and set(needed) <= {*now, *(following if run.manifest.weights else ())}
            assert len(now) <= most >= len(following)
            if until == NEVER:
                break
            assert run.shards_of(order.ids(0, step.epoch, np.array([until])))[0] in {*now, *following}
            position = until


def test_no_sample_is_skipped_or_repeated():
    run_state_machine_as_test(ChangingRun, settings=settings(examples(20), stateful_step_count=20))
