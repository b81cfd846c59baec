"""Runs that have a budget, through random changes."""

from collections import Counter

import numpy as np
import pytest

import shardtool
from tests.history.journey import CACHES, CannotBeEven, Journey
from tests.history.simulation import marked, write_index
from tests.spec import independent_reader as spec


class BudgetJourney(Journey):
    """Its datasets may have fewer samples than it has ranks, and its limits are as tight as `plan` accepts."""

    def __init__(self, folder, seed):
        chance = np.random.default_rng(seed)
        rows = [[int(chance.choice([1, 3, 20, 40]))] * chance.integers(1, 7) for _ in range(chance.integers(1, 4))]
        datasets = [write_index(folder, number, each) for number, each in enumerate(rows)]
        starts = [0, *chance.choice(range(10, 100, 10), chance.integers(3), replace=False)]
        weights = chance.integers(0, 3, (len(starts), len(rows)))
        weights[:, 0] += 1
        weights[-1] += 1
        total = int(chance.integers(100, 400))
        wanted = np.diff([*sorted(starts), 100]) * total / 100 @ (weights.T / weights.sum(axis=1)).T
        options = {
            "samples": total,
            "phase": {f"{start}%": each.tolist() for start, each in zip(sorted(starts), weights, strict=True)},
            "max_passes": {f"data-{n}": np.ceil(wanted[n] / sum(rows[n])) for n in range(1, len(rows)) if seed % 3},
            "cache": [None, *CACHES][seed % 5 % 3],
        }
        super().__init__(folder, seed, *datasets, remainder=["even", "mask"][seed % 2], **options)
        assert abs(np.sum(self.run.manifest.quotas.samples, axis=0) - wanted).max() < 2

    def train(self, part):
        super().train(part)
        self.check_limits()

    def check_limits(self):
        run, times = self.run, Counter(self.read_in(0) + self.skipped[0])
        limits = run.manifest.budget.max_passes
        assert all(count <= (limits[run.dataset_of(sample)] or count) for sample, count in times.items())

    def change_phases(self):
        """The first dataset has no limit, so it can take whatever is added."""
        budget = self.run.manifest.budget
        start = budget.total + self.random.randint(1, 30)
        options = {"samples": start + self.random.randint(1, 50), "phase": f"{start}:data-0=1", "weights": "data-0=1"}
        state = self.run.state
        self.change(**options)
        assert not self.change(state=state, **options)

    def check_specification(self):
        run = self.run.run(self.batch_size)
        step, order = self.run.cursor.step(run), spec.Order(self.run.path, self.run.shuffle)
        ranks = [node.ranks for node in self.run.manifest.nodes]
        for first in step._replace(consumed=step.since), type(step)(step.epoch + 1, 0):
            count = run.steps_left(first)
            own = spec.batches(order, first.epoch, ranks, self.batch_size, run.remainder, first.since, first.carried)
            for place, batches in zip(run.places(), own, strict=True):
                expected = [sample ^ -is_padding for batch in batches for sample, is_padding in batch]
                assert expected == (marked(run.draws(place, first, count)) if count else [])


def seeds(quick, every):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(every)]


@pytest.mark.parametrize("seed", seeds(6, 90))
def test_other_nodes_disturb_neither_the_budget_nor_the_phases_nor_the_limits(tmp_path, seed):
    journey = BudgetJourney(tmp_path, seed)
    run, planned = journey.run, journey.run.manifest
    try:
        for _ in range(3):
            journey.train(journey.random.random() / 2)
            journey.change_nodes()
            assert (run.manifest.budget, run.manifest.quotas.samples) == (planned.budget, planned.quotas.samples)
            run.check_outlooks(journey.batch_size)
        journey.train(1)
    except CannotBeEven:
        return
    read = run.by_dataset(journey.read_in(0))
    assert [read[n] for n in range(len(planned.datasets))] == np.sum(planned.quotas.samples, axis=0).tolist()
    assert read.total() == planned.budget.total


@pytest.mark.parametrize("seed", seeds(4, 60))
def test_a_run_can_be_traced_and_follows_the_specification_through_all_changes(tmp_path, seed):
    journey = BudgetJourney(tmp_path, seed)
    moves = [journey.change_nodes, journey.change_phases, journey.change_phases, journey.skip, journey.roll_back]
    try:
        for _ in range(4):
            journey.train(journey.random.choice([1, journey.random.random(), journey.random.random() / 3]))
            journey.check_specification()
            journey.random.choice(moves)()
        journey.train(1)
    except CannotBeEven:
        return
    journey.check_lookups()
    journey.check_inspect(3)
    journey.check_find(5)


@pytest.mark.parametrize(("ranks", "passes"), [(1, 1), (3, 1), (3, 4), (7, 1), (7, 4)])
def test_a_budget_of_whole_passes_reads_every_sample_equally_often(tmp_path, ranks, passes):
    datasets = [write_index(tmp_path, 0, [50, 51]), write_index(tmp_path, 1, [5])]
    journey = Journey(tmp_path, 0, *datasets, ranks_per_node=[1] * ranks, samples=106 * passes, max_passes=passes)
    journey.train(1)
    assert Counter(journey.read_in(0)) == dict.fromkeys(range(106), passes)
    with pytest.raises(shardtool.Error, match=f"--max-passes allows {passes}"):
        journey.change(samples=106 * passes + 2)
