"""The sample streams give the right samples or raise, whatever their libraries do with them."""

import itertools
import pickle
from collections import Counter
from functools import partial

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

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
JOINS = {
    "alone": lambda parts: parts[0],
    "concatenate": datasets.concatenate_datasets,
    "interleave": partial(datasets.interleave_datasets, stopping_strategy="all_exhausted_without_replacement"),
}
STAGES = {
    "map": lambda dataset: dataset.map(dict),
    "batched map": lambda dataset: dataset.map(dict, batched=True, batch_size=5),
    "filter": lambda dataset: dataset.filter(bool),
    "format": lambda dataset: dataset.with_format("numpy"),
    "shuffle": lambda dataset: dataset.shuffle(seed=1, buffer_size=4),
}
joins, stages = st.sampled_from(list(JOINS)), st.lists(st.sampled_from(list(STAGES)), max_size=2)


def ids(samples):
    return [int(id_of(sample)) for sample in samples]


def build(readers, join, before=(), after=()):
    parts = list(map(as_iterable_dataset, readers))
    for stage in before:
        parts = list(map(STAGES[stage], parts))
    dataset = JOINS[join](parts)
    for stage in after:
        dataset = STAGES[stage](dataset)
    return dataset


def readers_for(job, join):
    """The two ranks' readers stand for two datasets."""
    return [job.reader(local_rank=rank) for rank in range(1 if join == "alone" else 2)]


def epoch_ids(job, rank, epoch, first_step=0):
    return flat(job.expected(rank, epoch + 1)[epoch * STEPS + first_step :])


def loaded(stream, **options):
    return StatefulDataLoader(stream, batch_size=BATCH_SIZE - 1, collate_fn=ids, **options)


@given(joins, stages, stages, stages, st.sampled_from(["auto", "examples", "shard"]), st.integers(0, 1))
def test_a_second_split_is_refused_wherever_it_stands(job, join, before, after, last, way, rank):
    with pytest.raises(shardtool.Error, match="already split by rank"):
        dataset = build(readers_for(job, join), join, before, after)
        if way == "shard":
            dataset = dataset.shard(2, rank)
        else:
            options = {"strategy": way} if way != "auto" and datasets.__version__ >= "5.2" else {}
            dataset = split_dataset_by_node(dataset, rank, 2, **options)
        for stage in last:
            dataset = STAGES[stage](dataset)
        list(dataset)


def test_other_datasets_are_left_alone():
    plain = datasets.Dataset.from_dict({"id": range(4)}).to_iterable_dataset().map(dict)
    assert type(plain) is datasets.IterableDataset
    assert ids(split_dataset_by_node(plain, 1, 2)) == [1, 3]


@given(joins, stages, stages, st.integers(1, STEPS - 1))
def test_a_position_that_the_readers_have_loaded_survives_the_peek_at_the_features(job, join, before, after, done):
    readers = readers_for(job, join)
    for reader in readers:
        reader.set_epoch(1)
        list(itertools.islice(reader, done))
        reader.load_state_dict(reader.state_dict())
    expected = [epoch_ids(job, rank, 1, done) for rank in range(len(readers))]
    found = ids(build(readers, join, before, after))
    assert Counter(found) == Counter(flat(expected))
    if "shuffle" not in before + after:
        assert found == flat(zip(*expected, strict=True) if join == "interleave" else expected)


@given(joins, stages, stages, st.lists(st.integers(0, 2), min_size=2, max_size=3))
def test_set_epoch_is_followed_in_any_order(job, join, before, after, epochs):
    readers = readers_for(job, join)
    dataset = build(readers, join, before, after)
    for epoch in epochs:
        dataset.set_epoch(epoch)
        assert Counter(ids(dataset)) == Counter(flat(epoch_ids(job, rank, epoch) for rank in range(len(readers))))


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_epoch_0_may_follow_others(job, options):
    dataset = as_iterable_dataset(job.reader(local_rank=0))
    loader = loaded(dataset, **options)
    assert flat(loader) == epoch_ids(job, 0, 0)
    for epoch in 0, 2, 0:
        dataset.set_epoch(epoch)
        assert flat(loader) == epoch_ids(job, 0, epoch)


def test_a_concatenation_follows_its_readers_and_moves_them(job):
    readers = readers_for(job, "concatenate")
    dataset = build(readers, "concatenate")
    for reader in readers:
        reader.set_epoch(2)
    assert ids(dataset) == epoch_ids(job, 0, 2) + epoch_ids(job, 1, 2)
    assert [reader.state_dict()["consumed"] for reader in readers] == [2 * STEPS * BATCH_SIZE] * 2


def test_parts_of_one_dataset_are_of_the_same_epoch(job):
    dataset, expected = as_iterable_dataset(job.reader(local_rank=0)), epoch_ids(job, 0, 0)
    assert ids(datasets.concatenate_datasets([dataset.skip(5), dataset.take(5)])) == expected[5:] + expected[:5]


def test_a_state_of_release_1_still_counts_samples_from_the_readers_position(job):
    dataset = as_iterable_dataset(job.reader(local_rank=0))
    source = {"shard_idx": 0, "shard_example_idx": 6, "type": "_Source"}
    dataset.load_state_dict({"examples_iterable": source, "epoch": 0})
    assert ids(dataset) == epoch_ids(job, 0, 0)[6:]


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


def dataset_maker(job, join, before=(), after=()):
    def make():
        dataset = build(readers_for(job, join), join, before, after)
        return dataset, dataset.set_epoch

    return make


def pipeline_maker(job, stage=lambda pipeline: pipeline.map(dict)):
    def make():
        reader = job.reader(local_rank=0)
        return stage(as_pipeline(reader)), reader.set_epoch

    return make


@examples(60)
@given(joins, stages, stages, st.booleans(), st.data())
def test_a_stateful_dataloader_resumes_exactly_or_names_the_shuffle(job, join, before, after, sets_epoch, data):
    make = dataset_maker(job, join, before, after)
    batches, checkpoints = run(make, {}, sets_epoch)
    checkpoint = data.draw(st.sampled_from(checkpoints))
    try:
        assert run(make, {}, sets_epoch, checkpoint)[0] == batches[checkpoint[0] :]
    except shardtool.Error as error:
        assert "shuffle" in before + after and "Leave out `shuffle`" in str(error)


@pytest.mark.parametrize("kind", ["dataset", "concatenation", "pipeline"])
@sampled(
    ("options", "sets_epoch"),
    [(WORKERS[0], False), (WORKERS[0], True), (WORKERS[1], True), (WORKERS[2], False), (WORKERS[2], True)],
    one_in=3,
    ids=str,
)
def test_a_stateful_dataloader_resumes_in_its_second_pass(job, kind, options, sets_epoch):
    join = "concatenate" if kind == "concatenation" else "alone"
    make = pipeline_maker(job) if kind == "pipeline" else dataset_maker(job, join)
    batches, checkpoints = run(make, options, sets_epoch)
    ranks = range(len(readers_for(job, join)))
    assert Counter(flat(batches)) == Counter(flat(flat(job.expected(rank, 3)) for rank in ranks))
    second = [each for each in checkpoints if each[1] == 1]
    for checkpoint in second[0], second[3], second[-1]:  # before it, within it, and after its last batch
        assert run(make, options, sets_epoch, checkpoint)[0] == batches[checkpoint[0] :]


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("kind", ["dataset", "pipeline"])
def test_a_shuffled_stream_resumes_only_between_epochs(job, kind, sets_epoch):
    shuffled = pipeline_maker(job, lambda pipeline: pipeline.shuffle(4))
    make = shuffled if kind == "pipeline" else dataset_maker(job, "alone", ["shuffle"])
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
