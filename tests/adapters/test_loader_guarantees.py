"""The guarantees about reading, on the path that training takes: through a Loader, with and without workers."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardtool
from tests.support.cluster import Cluster
from tests.support.columns import plain
from tests.support.data import FORMATS, flat, ids_of, make_source, write_table

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

SIZES, PARTITIONS = (101, 37), 4
fewer = settings(max_examples=settings().max_examples // 2)
plans = st.sampled_from([*FORMATS, "mix"])
ways = st.fixed_dictionaries(
    {"batch_format": st.sampled_from(["samples", "numpy"]), "workers": st.sampled_from([0, 0, 2, 3])}
)


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    """Two nodes of two ranks each. Every plan but the weighted one holds the same ids."""
    folder, topology = tmp_path_factory.mktemp("loaders"), {"nodes": 2, "ranks_per_node": 2}
    manifests = {
        each: shardtool.reshard(make_source(folder / each, SIZES, each), folder / f"{each}-even", shards=12, **topology)
        for each in FORMATS
    }
    parts = make_source(folder / "a", SIZES[:1], "parquet"), make_source(folder / "b", SIZES[1:], "jsonl", SIZES[0])
    for name, weights in ("mix", None), ("weighted", [1, 2]):
        manifests[name] = shardtool.plan(*parts, output=folder / f"{name}.json", weights=weights, **topology)
    return {name: Cluster(made.manifest, folder) for name, made in manifests.items()}


def loaders(cluster, batch_size, way, ranks=None, **options):
    readers = cluster.readers(batch_size, ranks, batch_format=way["batch_format"], **options)
    return [shardtool.Loader(reader, num_workers=way["workers"]) for reader in readers]


def ids(batch, real_only=False):
    numbers = list(map(int, batch["id"]))
    return list(itertools.compress(numbers, ~batch["__padding__"])) if real_only else numbers


@fewer
@given(plans, ways, st.integers(1, 20), st.integers(1, 3))
def test_no_hang_once_pinned_and_distinct(clusters, plan, way, batch_size, ranks):
    ranked = loaders(clusters[plan], batch_size, way, [ranks, ranks], remainder="mask")
    epochs = [[list(loader) for loader in ranked] for _ in range(2)]
    assert {len(batches) for batches in flat(epochs)} == {len(ranked[0])}
    assert {len(batch["id"]) for batch in flat(flat(epochs))} == {batch_size}
    nodes = [[flat(ids(batch, True) for batch in flat(epoch[n : n + ranks])) for n in (0, ranks)] for epoch in epochs]
    assert sorted(flat(nodes[0])) == list(range(sum(SIZES)))
    assert all(Counter(one) == Counter(two) and one != two for one, two in zip(*nodes, strict=True))


@fewer
@given(plans, ways, st.integers(2, 20), st.integers(1, 3), st.data())
def test_by_default_each_sample_comes_once_in_equal_steps_also_after_a_seek(
    clusters, plan, way, batch_size, ranks, data
):
    ranked = loaders(clusters[plan], batch_size, way, [ranks, ranks])
    epoch = [list(map(ids, loader)) for loader in ranked]
    assert set(map(len, epoch)) == {len(ranked[0])}
    assert sorted(flat(flat(epoch))) == list(range(sum(SIZES)))
    ranked[0].seek(0, step := data.draw(st.integers(0, len(ranked[0]) - 1)))
    assert list(map(ids, ranked[0])) == epoch[0][step:]


@fewer
@given(plans | st.just("weighted"), ways, ways, st.integers(1, 9), st.sampled_from(["pad", "drop", "keep"]), st.data())
def test_resumable_at_any_worker_count_and_in_either_format(clusters, plan, before, after, batch_size, remainder, data):
    rank = data.draw(st.integers(0, PARTITIONS - 1))
    reader = clusters[plan].readers(batch_size, remainder=remainder)[rank]
    first, second = (loaders(clusters[plan], batch_size, way, remainder=remainder)[rank] for way in (before, after))
    seen = list(itertools.islice(first, data.draw(st.integers(0, len(first)))))
    second.load_state_dict(first.state_dict())
    for epoch in range(second.epoch, 2):
        second.set_epoch(epoch)
        seen += second
    assert list(map(ids, seen)) == ids_of([*reader, *reader])


@fewer
@given(plans | st.just("weighted"), ways, st.integers(1, 3), st.sampled_from([1, 3]))
def test_elastic(clusters, plan, way, factor, ranks):
    def steps(ranks):
        ranked = loaders(clusters[plan], 6 * factor // ranks, way, [ranks, ranks])
        return [Counter(flat(map(ids, batches))) for batches in zip(*map(list, ranked), strict=True)]

    assert steps(ranks) == steps(2)


@fewer
@given(plans, ways, st.integers(1, 6), st.integers(1, 5))
def test_continuous_through_a_change_of_nodes(clusters, tmp_path_factory, plan, way, batch_size, steps):
    old, folder = loaders(clusters[plan], batch_size, way, remainder="mask"), tmp_path_factory.mktemp("replanned")
    seen = [batch for loader in old for batch in itertools.islice(loader, steps)]
    state = old[0].state_dict()
    new = shardtool.plan(previous=clusters[plan].manifest, output=folder / "new.json", nodes=3, resume=state)
    for loader in loaders(Cluster(new.manifest, folder), batch_size, way, remainder="mask"):
        loader.load_state_dict(state)
        seen += loader
    assert sorted(flat(ids(batch, True) for batch in seen)) == list(range(sum(SIZES)))


class TestTensors:
    @pytest.fixture
    def reader_of(self, tmp_path):
        def make(table, **options):
            source = write_table(tmp_path / "raw.parquet", table)
            cluster = Cluster(shardtool.plan(source, output=tmp_path / "plan.json", nodes=1).manifest, tmp_path)
            return cluster.readers(2, batch_format="numpy", shuffle=False, **options)[0]

        return make

    @pytest.mark.parametrize(
        "options", [{}, {"num_workers": 1}, {"num_workers": 1, "multiprocessing_context": "spawn"}], ids=str
    )
    def test_arrays_become_tensors_of_their_type(self, reader_of, options):
        table = {"x": np.float32([1, 2]), "long": [[3] * 20_000] * 2, "ragged": [[1], [2, 3]], "text": ["a", None]}
        (batch,) = shardtool.Loader(reader_of(table, remainder="mask", with_index=True), **options)
        assert plain(batch) == plain(table) | {"__index__": [0, 1], "__padding__": [False, False]}
        kinds = [each.dtype for each in (batch["x"], batch["long"], *batch["ragged"], batch["__padding__"])]
        assert kinds == [torch.float32, torch.int64, torch.int64, torch.int64, torch.bool]

    @pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"collate_fn": dict}], ids=str)
    @pytest.mark.parametrize("age", [[30, None], [[1, None], [2, 3]], [[1], [2, None]]], ids=str)
    def test_nulls_are_refused_by_name(self, reader_of, options, age):
        with pytest.raises(shardtool.Error, match=r"^The column 'age' has nulls.*np\.ma\.filled"):
            list(shardtool.Loader(reader_of({"age": age}), **options))

    def test_nulls_that_the_transform_has_filled_pass(self, reader_of):
        reader = reader_of({"age": [30, None, 1, 2]}, transform=lambda batch: {"age": np.ma.filled(batch["age"], -1)})
        assert [batch["age"].tolist() for batch in shardtool.Loader(reader)] == [[30, -1], [1, 2]]

    def test_a_collator_gets_the_columns(self, reader_of):
        (batch,) = shardtool.Loader(reader_of({"x": [1, 2]}), collate_fn=lambda columns: type(columns["x"]))
        assert batch is np.ndarray

    def test_a_transforms_random_numbers_are_the_same_at_any_worker_count(self, reader_of):
        reader = reader_of({"x": range(8)}, transform=lambda batch: {"x": batch["x"][::-1] + np.random.rand(2)})
        runs = [[reader.set_epoch(0), *shardtool.Loader(reader, num_workers=workers)][1:] for workers in (0, 2)]
        assert plain(runs[0]) == plain(runs[1]) and len({batch["x"][0].item() % 1 for batch in runs[0]}) == 4
