"""The real Reader against one that was written from spec/order.md alone, on random runs over real files."""

import functools
import itertools
import random

import pytest

import shardtool
from tests.spec import independent_reader as spec
from tests.support import caches
from tests.support.cases import sampled
from tests.support.data import id_of, ids_of, make_source, read_shard, write_table

REMAINDERS = "even", "even", "mask", "pad", "drop", "keep"
shard = functools.cache(read_shard)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Datasets of every kind. No two have an id in common."""
    folder, firsts = tmp_path_factory.mktemp("spec"), itertools.count(0, 1000)

    def raw(name, sizes):
        return make_source(folder / name, sizes, first=next(firsts))

    def resharded(name, source, **options):
        return shardtool.reshard(source, folder / name, world_size=1, jobs=1, **options).dataset

    first = next(firsts)
    write_table(
        folder / "users/a.parquet", {"id": range(first, first + 160), "user": [n // 8 + n % 3 for n in range(160)]}
    )
    return {
        "files": raw("files", [61, 3, 0, 30, 19, 32, 57, 8]),
        "tiny": raw("tiny", [3]),
        "many": resharded("many", raw("a", [203]), shards=29),
        "few": resharded("few", raw("b", [97]), shards=3),
        "in order": resharded("in-order", raw("c", [40, 9, 70]), shards=5, shuffle=False),
        "aligned": resharded("aligned", raw("d", [700]), shards=20, align_by="id"),
        "grouped": resharded("grouped", folder / "users", shards=6, group_by="user"),
    }


class Comparison:
    def __init__(self, data, folder, seed, has_sql=False, has_buckets=False):
        self.has_sql, self.has_buckets, self.budget = has_sql, has_buckets, None
        self.data, self.folder, self.random = data, folder, random.Random(seed)
        self.local = data["files"].parent / "local"
        self.shuffle, self.remainder = self.random.random() < 0.75, REMAINDERS[seed % len(REMAINDERS)]
        options = self.random.choice([{}, {}, {}, {"window": 3, "stride": 2}])
        self.choices = ["files", "grouped", "in order", "tiny"] if options else sorted(data)
        if has_sql and seed % 2:  # Their samples cannot have fractions.
            self.choices = [name for name in self.choices if name not in ("aligned", "grouped")]
        self.names = self.random.sample(self.choices, self.random.choice([1, 1, 2, 3]))
        self.may_cache = not options or seed % 2 == 0
        if options and self.may_cache:  # A cache is refused for windows that span shards.
            self.choices.remove("in order")
            self.names = [name for name in self.names if name in self.choices] or ["grouped"]
        self.path = folder / "manifest.json"
        if self.names == ["files"] and self.random.random() < 0.5:
            options = {"pin": {"part-3*": 0}}
        self.is_pinned = "pin" in options
        self.is_weighted = len(self.names) > 1 and self.random.random() < 0.6
        datasets = [data[name] for name in self.names]
        self.plan(*datasets, seed=seed - 9, weights=self.weights(), ranks_per_node=self.topology(), **options)

    def topology(self):
        return [self.random.randint(1, 3) for _ in range(self.random.randint(1, 3))]

    def weights(self, least=1):
        weights = [self.random.randint(least, 5) for _ in self.names]
        return [weights[0] or 1, *weights[1:]] if self.is_weighted else None

    def expressions(self):
        """They keep most of every dataset, so that no plan is refused."""
        number, is_whole = self.random.randint(0, 99), {"aligned", "grouped"} & {*self.choices}
        choices = [
            {"where": f"id % 1000 < 3 or hash(id, {number}) % 4 > 0"},
            {"repeat": f"1 + hash(id, {number}) % 3" if is_whole else f"0.7 + hash(id, {number}) % 20 / 10"},
            {"exclude": f"id % 1000 > 5 and hash(id, {number}) % 9 = 0"},
        ]
        return {name: sql for each in choices if self.random.random() < 0.5 for name, sql in each.items()}

    def buckets(self):
        number = self.random.randint(0, 99)
        length = {"length": f"0.5 + pow(hash(id, {number}) % 100, 2) / 1000"}
        values = {"bucket_by": self.random.choice(["__dataset__", f"hash(id, {number}, 1) % 3", "id % 50 = 0"])}
        return self.random.choice([length, length, values, length | values])

    def sizes(self):
        """Sets a budget or none, and gives a batch size to go with it."""
        has_lengths = "length" in self.order.manifest["sql"]
        self.budget = self.random.choice([None, 40, 63.5, 200]) if has_lengths else None
        return None if self.budget and self.random.random() < 0.6 else self.random.randint(2, 12)

    def plan(self, *datasets, **options):
        options |= self.expressions() if self.has_sql else {}
        options |= self.buckets() if self.has_buckets and (datasets or self.random.random() < 0.3) else {}
        options = {"output": self.path, "accept": ["skewed", "unaligned"], **options}
        has_cache = not datasets and "cache" in self.order.manifest
        if has_cache or (self.may_cache and self.random.random() < 0.25):
            options["cache"] = int(caches.least_cache(*datasets, **options) * self.random.choice([1, 1.5, 2.5]))
        self.ranks = [node.ranks for node in shardtool.plan(*datasets, **options).nodes]
        self.order = spec.Order(self.path, self.shuffle)
        for node in range(0 if "cache" in self.order.manifest else len(self.ranks)):
            shardtool.stage(self.path, to=self.local, node=node)

    def change(self, state):
        unused = sorted(set(self.choices) - set(self.names))
        options = {"ranks_per_node": self.topology(), "lost": self.random.choice([None, 0])}
        if self.random.random() < 0.3:
            options = {}
        if self.random.random() < 0.2 and unused and not self.is_pinned:
            self.names.append(self.random.choice(unused))
            options["add"] = self.data[self.names[-1]]
        skip = self.random.choice([None, None, 2])
        self.plan(previous=self.path, resume=state, weights=self.weights(least=0), skip_steps=skip, **options)

    def readers(self, ranks, batch_size):
        options = {"batch_size": batch_size, "shuffle": self.shuffle, "remainder": self.remainder}
        return [
            shardtool.Reader(
                self.path,
                local=self.folder / f"cache-{node}" if "cache" in self.order.manifest else self.local,
                node=node,
                local_rank=rank,
                ranks_per_node=count,
                accept="unaligned",
                batch_budget=self.budget,
                **options,
            )
            for node, count in enumerate(ranks)
            for rank in range(count)
        ]

    def as_read(self, sample):
        ids = sample["id"] if isinstance(sample["id"], list) else [id_of(sample)]
        return ids, sample.get("__padding__", False)

    def as_specified(self, sample, is_padding):
        ids = [id_of(shard(file)[row]) for file, row in self.order.samples[sample]]
        return ids, is_padding and self.remainder == "mask"

    def agree(self, ranks, batch_size, position, specified):
        """Asserts that they read the same, or that both refuse. Tells whether they read."""

        def read():
            readers = self.readers(ranks, batch_size)
            for reader in readers:
                position(reader)
                reader.set_epoch(reader.epoch)  # A state from an epoch's end would go on to the next.
            return [[list(map(self.as_read, batch)) for batch in reader] for reader in readers]

        try:
            whole = spec.batches(self.order, 0, ranks, batch_size, self.remainder, budget=self.budget)
            expected = specified() if any(whole) else None
        except spec.Refused:
            expected = None
        if self.remainder == "keep" and sum(ranks) * (batch_size or 0) % len(self.order.partitions):
            expected = None
        if expected is None:
            with pytest.raises(
                shardtool.Error,
                match=r"cannot take equal|epoch would be empty|needs a global batch|leave no sample over",
            ):
                read()
            return False
        assert read() == [[[self.as_specified(*each) for each in batch] for batch in own] for own in expected]
        return True

    def agree_on_epoch(self, epoch, ranks, batch_size):
        specified = functools.partial(
            spec.batches, self.order, epoch, ranks, batch_size, self.remainder, budget=self.budget
        )
        return self.agree(ranks, batch_size, lambda reader: reader.set_epoch(epoch), specified)

    def agree_after(self, state, position, batch_size):
        specified = functools.partial(
            spec.batches_from, self.order, position, self.ranks, batch_size, self.remainder, self.budget
        )
        return self.agree(self.ranks, batch_size, lambda reader: reader.load_state_dict(state), specified)

    def agree_through_changes(self, batch_size):
        state = None
        goes_on = self.agree_on_epoch(1, self.ranks, batch_size)
        for _ in range(3 * goes_on):
            reader = self.readers(self.ranks, batch_size)[0]
            reader.load_state_dict(state) if state else reader.set_epoch(1)
            list(itertools.islice(reader, self.random.randint(1, 1 + len(reader) // 3)))
            state = reader.state_dict()
            del reader
            before = self.order.manifest
            self.change(state)
            position = spec.position_in(state) if self.order.manifest == before else self.order.manifest["start"]
            if self.has_buckets and not position.get("consumed") and self.random.random() < 0.5:
                batch_size = self.sizes()
            if not self.agree_after(state, position, batch_size):
                return
        self.agree_on_epoch(self.random.randint(0, 5), self.ranks, batch_size)


@sampled("seed", range(60), one_in=13)
def test_both_readers_agree_on_any_plan_and_number_of_ranks(data, tmp_path, seed):
    run = Comparison(data, tmp_path, seed)
    run.agree_on_epoch(run.random.randint(0, 3), run.ranks, run.random.randint(1, 12))
    if not run.is_pinned and run.remainder != "keep":
        others = [2 * each for each in run.ranks] if len(set(run.ranks)) > 1 else [1 + seed % 4] * len(run.ranks)
        run.agree_on_epoch(1, others, run.random.randint(1, 12))


@sampled("seed", range(132, 220), one_in=57)
def test_both_readers_agree_through_changes_of_every_kind(data, tmp_path, seed):
    run = Comparison(data, tmp_path, seed, has_sql=seed >= 180)
    run.agree_through_changes(run.random.randint(2, 7))


# "drop" is always refused, so it comes once. Seed 335 would exclude all of a partition.
@sampled("seed", [seed for seed in range(300, 372) if seed == 304 or (seed % 6 != 4 and seed != 335)], one_in=99)
def test_both_readers_agree_on_buckets(data, tmp_path, seed):
    run = Comparison(data, tmp_path, seed, has_sql=seed % 5 < 2, has_buckets=True)
    run.agree_through_changes(run.sizes())


@pytest.mark.slow
def test_both_readers_agree_on_a_partition_of_several_long_pools(tmp_path):
    write_table(tmp_path / "raw/a.parquet", {"id": range(66_001)})
    path = shardtool.plan(tmp_path / "raw", output=tmp_path / "run.json", nodes=1, length="1 + id % 97").manifest
    reader = shardtool.Reader(path, local=shardtool.stage(path, to=tmp_path / "local").folder, batch_budget=5000)
    order = spec.Order(path)
    (specified,) = spec.batches(order, 0, [1], None, "even", budget=5000)
    assert order.manifest["buckets"]["epoch"]["pools"] == 2
    assert ids_of(reader) == [[sample for sample, _ in batch] for batch in specified]
