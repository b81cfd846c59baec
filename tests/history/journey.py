"""A random run through changes, skips and rollbacks, which keeps account of every sample that it is given."""

import copy
import random
from collections import Counter, defaultdict
from pathlib import Path

import shardtool
from shardtool.documents.manifest import Numbering
from tests.expressions.queries import annotate_index
from tests.history.simulation import SHARD_BYTES, Simulation, marked, write_index
from tests.support.data import flat

CACHES = 150 * SHARD_BYTES, 500 * SHARD_BYTES


class CannotBeEven(Exception):
    """The Reader has rightly refused, which ends the run."""


def _real(step):
    return [sample for sample in flat(step) if sample >= 0]


def _position(state):
    """States at one position are the same to a manifest, so each of them would bring a skip with it."""
    return {**state, "pace": None}


class Journey:
    """Without `datasets` it makes some up, and may add more, further shards, weights and a cache."""

    def __init__(self, folder, seed, *datasets, remainder="even", is_weighted=False, **options):
        self.folder, self.random, self.is_made_up = folder, random.Random(seed), not datasets
        datasets = datasets or [self.dataset(number) for number in range(self.random.randint(1, 3))]
        if self.is_made_up:
            weights = [self.random.randint(1, 4) for _ in datasets] if is_weighted else None
            options = {"weights": weights, "cache": self.random.choice([None, None, *CACHES]), **options}
        options = {"ranks_per_node": self.topology(), "seed": seed, **options}
        self.run = Simulation(folder, self.random.random() < 0.8, *datasets, remainder=remainder, **options)
        self.batch_size = self.random.randint(2, 6)
        self.skipped = defaultdict(list)  # by epoch
        self.checkpoints = []

    def dataset(self, number):
        shards = self.random.randint(1, 12)
        samples = self.random.randint(shards, shards * self.random.choice([2, 20, 40]))
        rows = [samples * (shard + 1) // shards - samples * shard // shards for shard in range(shards)]
        return write_index(self.folder, number, rows, self.random.choice(["shuffled", "source", "source", "aligned"]))

    def topology(self):
        return [self.random.randint(1, 2) for _ in range(self.random.randint(1, 4))]

    def other_nodes(self):
        lost = self.random.sample(range(len(self.run.manifest.nodes)), self.random.randint(0, 1))
        if self.run.manifest.is_assigned:
            return {"ranks_per_node": self.random.choice([[1] * 4, [2, 2], [4], [3, 1]]), "lost": lost}
        return {"ranks_per_node": self.topology(), "lost": lost}

    def read_in(self, epoch):
        return flat(_real(step) for (each, _), step in self.run.log.items() if each == epoch)

    def train(self, part):
        run, known = self.run, set(self.run.log)
        try:
            run.run(self.batch_size).check_fit()
            run.train(self.batch_size, part)
        except shardtool.Error as error:
            self.check_refusal(error)
            raise CannotBeEven from None
        for epoch, number in sorted(set(run.log) - known):
            assert number == 0 or (epoch, number - 1) in run.log
        self.check_once(is_whole=run.cursor.finished and len(run.log) > len(known))
        if run.log:
            self.checkpoints.append((run.state, dict(run.log), copy.deepcopy(self.skipped), self.batch_size))

    def check_once(self, is_whole):
        epoch, total = self.run.cursor.epoch, sum(self.run.manifest.lengths)
        samples = self.read_in(epoch) + self.skipped[epoch]
        assert not is_whole or len(samples) == total
        assert self.run.manifest.is_weighted or len(set(samples)) == len(samples)

    def check_refusal(self, error):
        """No number of steps may be able to share the samples out."""
        assert "cannot take equal steps" in str(error), error
        run, ranks, most = self.run, self.run.manifest.topology.world_size, self.batch_size
        left, least = sum(run.manifest.lengths), max(1, most // 2)
        if str(error).startswith("The rest"):
            left, least = left - len(self.read_in(run.cursor.epoch) + self.skipped[run.cursor.epoch]), 1
        steps = -(-left // (ranks * most))
        assert not self.is_made_up or left < ranks * steps * (least if steps > 1 else 1), error

    def change(self, **options):
        """Tells whether the plan changed."""
        before = self.run.path.read_bytes()
        self.run.change(**options)
        return self.run.path.read_bytes() != before

    def change_nodes(self):
        is_changed = self.change(**self.other_nodes())
        if is_changed and self.random.random() < 0.3:
            self.batch_size = self.random.randint(2, 6)

    def change_mix(self):
        count, options = len(self.run.manifest.datasets), {"cache": self.random.choice([None, *CACHES])}
        if self.random.random() < 0.5:
            count, options["add"] = count + 1, self.dataset(count)
        if self.run.manifest.weights:
            options["weights"] = [self.random.randint(number == 0, 4) for number in range(count)]
        self.change(**options)

    def grow(self):
        """Perhaps along with other nodes. The accounts then take the ids of the new plan."""
        run, datasets = self.run, self.run.manifest.datasets
        growing = [number for number, each in enumerate(datasets) if each.arrangement == "source"]
        if not growing:
            return
        for number in self.random.sample(growing, self.random.randint(1, len(growing))):
            rows = [self.random.randint(1, 30) for _ in range(self.random.randint(1, 4))]
            write_index(self.folder, number, [shard.rows for shard in datasets[number].shards] + rows, "source")
        before, state, nodes = run.starts, run.state, self.random.choice([{}, {}, self.other_nodes()])
        assert self.change(refresh=True, **nodes)
        assert not self.change(state=state, refresh=True, **nodes)

        def moved(samples):
            datasets = before.searchsorted([max(each, ~each) for each in samples], side="right") - 1
            distances = (run.starts - before)[datasets].tolist()
            return [each + (far if each >= 0 else -far) for each, far in zip(samples, distances, strict=True)]

        for log, skipped in (run.log, self.skipped), *(each[1:3] for each in self.checkpoints):
            log.update({name: list(map(moved, step)) for name, step in log.items()})
            skipped.update({epoch: moved(samples) for epoch, samples in skipped.items()})

    def skip(self):
        """Perhaps as a second thought, after the same state was given for another change or for fewer steps."""
        self.train(self.random.random() / 2)
        run, count = self.run, self.random.choice([1, 2, 5, 40])
        if not run.state["pace"] or "steps_since=0" in run.state["pace"]:
            return
        unbroken = copy.copy(run)
        unbroken.cursor, unbroken.log = run.cursor.copy(), {}
        while len(unbroken.log) < count:
            if run.manifest.budget and not (paced := run.run(self.batch_size)).steps_left(unbroken.cursor.step(paced)):
                break  # Skipping stops at the end of such a run.
            unbroken.train(self.batch_size, steps=count - len(unbroken.log))
        for (epoch, _), step in unbroken.log.items():
            self.skipped[epoch] += _real(step)
        state, nodes = run.state, self.random.choice([{}, self.other_nodes()])
        self.checkpoints = [each for each in self.checkpoints if _position(each[0]) != _position(state)]
        if self.random.random() < 0.5:
            run.change(state=state, skip_steps=self.random.choice([None, 1, 3]), **nodes)
            nodes = nodes if self.random.random() < 0.5 else {}
        run.change(state=state, skip_steps=count, **nodes)
        assert not self.change(state=state, skip_steps=count, **nodes)

    def roll_back(self):
        if self.checkpoints:
            del self.checkpoints[self.random.randint(1, len(self.checkpoints)) :]
            state, log, skipped, self.batch_size = self.checkpoints[-1]
            self.run.log, self.skipped = dict(log), copy.deepcopy(skipped)
            self.change(state=state, **self.random.choice([{}, self.other_nodes()]))

    def travel(self, changes, check=lambda: None):
        """It ends with the end of an epoch, unless the Reader refuses."""
        moves = [self.change_nodes] * 4 + [self.skip, self.roll_back, self.change]
        moves += [self.change_mix, self.grow, self.grow] * self.is_made_up
        try:
            for _ in range(changes):
                self.train(self.random.choice([0, 1, self.random.random(), self.random.random() / 3]))
                check()
                self.random.choice(moves)()
            self.train(1)
        except CannotBeEven:
            return
        check()

    def check_lookups(self):
        """What `batch` and `seek` find is what the run delivered, unless they refer to `inspect`."""
        run, cursor = self.run.run(self.batch_size), self.run.cursor.copy()
        for name, delivered in self.run.log.items():
            try:
                step = run.find(*name)
            except shardtool.Error as error:
                assert "belongs to an earlier plan" in str(error) and name not in self.run.steps_of_plan
                continue
            cursor.load(run.state_at(step).to_dict())
            sought = cursor.start(run)
            assert run.number(sought) == name[1]
            for each in step, sought:
                found = [marked(run.draws(place, each, 1)) for place in run.places()]
                if name in self.run.steps_of_plan:
                    assert found == delivered
                else:  # Other nodes have shared the same partitions.
                    assert Counter(flat(found)) == Counter(flat(delivered))

    def check_inspect(self, most):
        run, firsts = self.run, {}
        if not run.manifest.start and not (run.shuffle and run.remainder == "even"):
            return  # Only a change records those settings.
        for number, dataset in enumerate(run.manifest.datasets):
            starts = run.starts[number] + Numbering(dataset, None).shard_starts()
            firsts |= {(number, shard.path): first for shard, first in zip(dataset.shards, starts, strict=False)}
        for epoch, step in self.random.sample(sorted(run.log), min(most, len(run.log))):
            listed = shardtool.inspect(run.path, epoch=epoch, step=step, batch_size=self.batch_size).step_samples
            found = [(each.rank, (firsts[each.dataset, each.shard] + each.row) ^ -each.padding) for each in listed]
            assert found == [(rank, sample) for rank, batch in enumerate(run.log[epoch, step]) for sample in batch]

    def check_find(self, most):
        """Each dataset gets an annotation with its samples' ids, which none of the run's plans has seen."""
        run = self.run
        if not run.manifest.start and not (run.shuffle and run.remainder == "even"):
            return  # Only a change records those settings.
        firsts, total = {}, 0
        for number, dataset in enumerate(run.manifest.datasets):
            ids = []
            for shard in dataset.shards:
                firsts[number, shard.path] = total
                ids.append({"sample": range(total, total := total + shard.rows)})
            annotate_index(Path(dataset.named_from(str(run.path))), ids)
        chosen = set(self.random.sample(range(total), min(most, total)))
        for epoch in {epoch for epoch, _ in run.log}:
            steps = {number: step for (each, number), step in run.log.items() if each == epoch}
            sql = f"sample IN ({', '.join(map(str, chosen))})"
            result = shardtool.inspect(run.path, epoch=epoch, batch_size=self.batch_size, find=sql)
            found = [(n.step, n.rank, (firsts[n.dataset, n.shard] + n.row) ^ -n.padding) for n in result.found]
            read = [(n, rank, each) for n, step in steps.items() for rank, batch in enumerate(step) for each in batch]
            read = [(n, rank, each) for n, rank, each in read if max(each, ~each) in chosen]
            if epoch == run.cursor.epoch and not run.cursor.finished:
                found = [each for each in found if each[0] in steps]
            else:
                assert result.unread == len(chosen - {max(each, ~each) for _, _, each in read})
            assert sorted(found) == sorted(read) and result.matches == len(chosen)

    def owners(self):
        """For each epoch, the ranks that have read each sample since the latest change."""
        found = defaultdict(dict)
        for epoch, number in self.run.steps_of_plan:
            for rank, batch in enumerate(self.run.log[epoch, number]):
                found[epoch].update(dict.fromkeys(_real([batch]), rank))
        return found
