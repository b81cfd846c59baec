"""The sample streams give the right samples or raise, whatever their libraries do with them."""

import itertools
import pickle
from collections import Counter
from functools import partial
from operator import methodcaller

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from tests.adapters.job import BATCH_SIZE, STEPS
from tests.support.cases import examples, sampled
from tests.support.data import flat, id_of

datasets = pytest.importorskip("datasets")
webdataset = pytest.importorskip("webdataset")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::UserWarning")]

from datasets.distributed import split_dataset_by_node  # noqa: E402

from shardtool.adapters.datasets import as_iterable_dataset  # noqa: E402
from shardtool.adapters.webdataset import as_pipeline  # noqa: E402
from shardtool.schedule.ranks import dataloader_worker  # noqa: E402

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
JOINS = [datasets.concatenate_datasets, datasets.interleave_datasets, partial(datasets.concatenate_datasets, axis=1)]
STAGES = {
    "map": lambda dataset: dataset.map(dict),
    "batched map": lambda dataset: dataset.map(dict, batched=True, batch_size=5),
    "filter": lambda dataset: dataset.filter(bool),
    "format": lambda dataset: dataset.with_format("numpy"),
    "shuffle": lambda dataset: dataset.shuffle(seed=1, buffer_size=4),
}
stages = st.lists(st.sampled_from(list(STAGES)), max_size=4)


def ids(samples):
    return [int(id_of(sample)) for sample in samples]


def build(reader, names=()):
    dataset = as_iterable_dataset(reader)
    for name in names:
        dataset = STAGES[name](dataset)
    return dataset


def epoch_ids(job, rank, epoch, first_step=0):
    return flat(job.expected(rank, epoch + 1)[epoch * STEPS + first_step :])


def loaded(stream, **options):
    return StatefulDataLoader(stream, batch_size=BATCH_SIZE - 1, collate_fn=ids, **options)


@given(stages, st.sampled_from(["auto", "examples", "shard"]), st.integers(0, 1))
def test_a_second_split_is_refused_wherever_it_stands(job, names, way, rank):
    dataset = build(job.reader(local_rank=0), names)
    options = {"strategy": way} if way != "auto" and datasets.__version__ >= "5.2" else {}
    with pytest.raises(shardtool.Error, match="already split by rank"):
        dataset.shard(2, rank) if way == "shard" else split_dataset_by_node(dataset, rank, 2, **options)


@given(stages, st.sampled_from(JOINS), st.booleans())
def test_joining_is_refused_with_the_way_out(job, names, join, is_first):
    dataset = build(job.reader(local_rank=0), names)
    other = datasets.Dataset.from_dict({"other": [1]}).to_iterable_dataset()
    with pytest.raises(shardtool.Error, match="mix them with `shardtool plan A B`"):
        join([dataset, other] if is_first else [other, dataset])


@pytest.mark.parametrize(
    "derive",
    [
        methodcaller("add_column", "zero", [0] * STEPS * BATCH_SIZE),
        methodcaller("batch", 5),
        methodcaller("cast_column", "id", datasets.Value("string")),
        methodcaller("decode", False),
        methodcaller("remove_columns", "txt"),
        methodcaller("rename_column", "txt", "text"),
        methodcaller("rename_columns", {"txt": "text"}),
        methodcaller("repeat", 1),
        methodcaller("reshard"),
        methodcaller("select_columns", "id"),
        methodcaller("skip", 5),
        methodcaller("take", 5),
    ],
    ids=lambda derive: repr(derive).split("'")[1],
)
def test_a_method_does_what_it_does_to_any_dataset(job, derive):
    plain = datasets.Dataset.from_list(flat(job.reader(local_rank=0))).to_iterable_dataset()
    assert list(derive(build(job.reader(local_rank=0)).cast(plain.features))) == list(derive(plain))


def test_other_datasets_are_left_alone():
    plain = datasets.Dataset.from_dict({"id": range(4)}).to_iterable_dataset().map(dict)
    assert type(plain) is datasets.IterableDataset
    assert ids(split_dataset_by_node(plain, 1, 2)) == [1, 3]


@given(stages, st.integers(1, STEPS - 1))
def test_a_position_that_the_reader_has_loaded_is_kept(job, names, done):
    reader = job.reader(local_rank=0)
    reader.set_epoch(1)
    list(itertools.islice(reader, done))
    reader.load_state_dict(reader.state_dict())
    found, expected = ids(build(reader, names)), epoch_ids(job, 0, 1, done)
    assert Counter(found) == Counter(expected)
    assert found == expected or "shuffle" in names


@given(stages, st.lists(st.integers(0, 2), min_size=2, max_size=3))
def test_set_epoch_is_followed_in_any_order(job, names, epochs):
    dataset = build(job.reader(local_rank=0), names)
    for epoch in epochs:
        dataset.set_epoch(epoch)
        assert Counter(ids(dataset)) == Counter(epoch_ids(job, 0, epoch))


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_epoch_0_may_follow_others(job, options):
    dataset = as_iterable_dataset(job.reader(local_rank=0))
    loader = loaded(dataset, **options)
    assert flat(loader) == epoch_ids(job, 0, 0)
    for epoch in 0, 2, 0:
        dataset.set_epoch(epoch)
        assert flat(loader) == epoch_ids(job, 0, epoch)


def test_a_derived_dataset_follows_its_reader_and_moves_it(job):
    reader = job.reader(local_rank=0)
    dataset = build(reader, ["map"])
    reader.set_epoch(2)
    assert ids(dataset) == epoch_ids(job, 0, 2)
    assert reader.state_dict()["consumed"] == 2 * STEPS * BATCH_SIZE


def test_a_peek_within_a_pass_changes_neither_the_pass_nor_its_state(job):
    dataset, resumed = build(job.reader(local_rank=0)), build(job.reader(local_rank=0))
    samples = iter(dataset)
    before = ids(itertools.islice(samples, 10))
    assert ids(dataset.take(2)) == before[:2]
    before += ids(itertools.islice(samples, 3))
    resumed.load_state_dict(dataset.state_dict())
    assert before + ids(resumed) == before + ids(samples) == epoch_ids(job, 0, 0)


def test_a_state_of_release_1_still_counts_samples_from_the_readers_position(job):
    dataset = as_iterable_dataset(job.reader(local_rank=0))
    source = {"shard_idx": 0, "shard_example_idx": 6, "type": "_Source"}
    dataset.load_state_dict({"examples_iterable": source, "epoch": 0})
    assert ids(dataset) == epoch_ids(job, 0, 0)[6:]


def test_a_state_of_release_2_between_passes_starts_the_next(job):
    reader = job.reader(local_rank=0)
    list(reader)
    source = {"reader": reader.state_dict(), "shard_idx": 0, "shard_example_idx": 0, "type": "_Source"}
    dataset = as_iterable_dataset(job.reader(local_rank=0))
    dataset.load_state_dict({"examples_iterable": source, "epoch": 0, "readers": [source["reader"]], "is_begun": False})
    assert ids(dataset) == epoch_ids(job, 0, 1)


def run(make, options, sets_epoch, resume=None):
    """Each batch up to the end of epoch 2, and checkpoints as (batches so far, epoch to go on with, state)."""
    stream, set_epoch = make()
    loader, batches, checkpoints = loaded(stream, **options), [], []
    if resume:
        loader.load_state_dict(pickle.loads(resume[2]))
    for epoch in range(resume[1] if resume else 0, 3):
        if sets_epoch:
            set_epoch(epoch)
        for batch in loader:
            batches.append(batch)
            checkpoints.append((len(batches), epoch, pickle.dumps(loader.state_dict())))
        checkpoints.append((len(batches), epoch + 1, pickle.dumps(loader.state_dict())))
    return batches, checkpoints


def dataset_maker(job, names=()):
    def make():
        dataset = build(job.reader(local_rank=0), names)
        return dataset, dataset.set_epoch

    return make


def pipeline_maker(job, stage=lambda pipeline: pipeline.map(dict)):
    def make():
        reader = job.reader(local_rank=0)
        return stage(as_pipeline(reader)), reader.set_epoch

    return make


@examples(60)
@given(stages, st.booleans(), st.data())
def test_a_stateful_dataloader_resumes_exactly_or_names_the_shuffle(job, names, sets_epoch, data):
    make = dataset_maker(job, names)
    batches, checkpoints = run(make, {}, sets_epoch)
    checkpoint = data.draw(st.sampled_from(checkpoints))
    try:
        assert run(make, {}, sets_epoch, checkpoint)[0] == batches[checkpoint[0] :]
    except shardtool.Error as error:
        assert "shuffle" in names and "Leave out `shuffle`" in str(error)


@pytest.mark.parametrize("kind", ["dataset", "pipeline"])
@sampled(
    ("options", "sets_epoch"),
    [(WORKERS[0], False), (WORKERS[0], True), (WORKERS[1], True), (WORKERS[2], False), (WORKERS[2], True)],
    one_in=3,
    ids=str,
)
def test_a_stateful_dataloader_resumes_in_its_second_pass(job, kind, options, sets_epoch):
    make = pipeline_maker(job) if kind == "pipeline" else dataset_maker(job)
    batches, checkpoints = run(make, options, sets_epoch)
    assert Counter(flat(batches)) == Counter(flat(job.expected(epochs=3)))
    second = [each for each in checkpoints if each[1] == 1]
    for checkpoint in second[0], second[3], second[-1]:  # before it, within it, and after its last batch
        assert run(make, options, sets_epoch, checkpoint)[0] == batches[checkpoint[0] :]


@pytest.mark.parametrize("make_maker", [dataset_maker, pipeline_maker])
@sampled("options", WORKERS[1:], one_in=2, ids=str)
def test_a_worker_that_had_ended_in_a_short_batch_stays_ended_and_then_moves_on(solo, make_maker, options):
    make = make_maker(solo)
    batches, checkpoints = run(make, options, sets_epoch=False)
    assert len(batches[-1]) < BATCH_SIZE - 1
    for checkpoint in [each for each in checkpoints if each[1] == 1][-2:]:
        assert run(make, options, False, checkpoint)[0] == batches[checkpoint[0] :]


def test_a_state_brings_its_epoch_and_only_one_worker_sets_it(job, monkeypatch):
    """`datasets` adds to a shared number, so two workers at once would reach a wrong epoch and ignore the state."""

    def set_alone(dataset, epoch):
        assert not getattr(dataloader_worker(), "id", 0)
        set_epoch(dataset, epoch)

    set_epoch = datasets.IterableDataset.set_epoch
    monkeypatch.setattr(datasets.IterableDataset, "set_epoch", set_alone)
    dataset = build(job.reader(local_rank=0))
    dataset.set_epoch(2)
    first, second = (loaded(each, num_workers=2) for each in (dataset, build(job.reader(local_rank=0))))
    before = flat(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert before + flat(second) == epoch_ids(job, 0, 2)


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("kind", ["dataset", "pipeline"])
def test_a_shuffled_stream_resumes_only_between_epochs(job, kind, sets_epoch):
    shuffled = pipeline_maker(job, lambda pipeline: pipeline.shuffle(4))
    make = shuffled if kind == "pipeline" else dataset_maker(job, ["shuffle"])
    _, checkpoints = run(make, {}, sets_epoch)
    between, within = [each for each in checkpoints if each[1] == 2][:2]
    assert sorted(flat(run(make, {}, sets_epoch, between)[0])) == sorted(epoch_ids(job, 0, 2))
    with pytest.raises(shardtool.Error, match="cannot resume within an epoch"):
        run(make, {}, sets_epoch, within)


def test_a_pipeline_refuses_webdatasets_own_splits(job, monkeypatch):
    pipeline = as_pipeline(job.reader(rank=0, world_size=2))
    assert ids(pipeline.compose(webdataset.split_by_node, webdataset.split_by_worker)) == epoch_ids(job, 0, 0)
    with pytest.raises(shardtool.Error, match="Leave out `split_by_worker`"):
        list(loaded(pipeline.compose(webdataset.split_by_worker), num_workers=2))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(shardtool.Error, match="Leave out `split_by_node`"):
        list(pipeline.shuffle(4).compose(webdataset.split_by_node))
