"""as_iterable_dataset and as_pipeline."""

import gzip
import itertools
import pickle

import pytest

import shardtool
from tests.adapters.job import BATCH_SIZE, STEPS, Job
from tests.support.cluster import Cluster
from tests.support.data import flat, id_of, write_tar

torch = pytest.importorskip("torch")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.frameworks

from shardtool.adapters.datasets import as_iterable_dataset  # noqa: E402
from shardtool.adapters.webdataset import as_pipeline  # noqa: E402


@pytest.fixture(params=[as_iterable_dataset, as_pipeline])
def adapt(request):
    return request.param


def ids(samples):
    return list(map(id_of, samples))


def loaded(samples, **options):
    return torch.utils.data.DataLoader(samples, batch_size=BATCH_SIZE, collate_fn=ids, **options)


def test_each_pass_is_the_readers_next_epoch(job, adapt):
    samples = adapt(job.reader(local_rank=1))
    next(iter(samples))
    assert ids(samples) + ids(samples) == flat(job.expected(1))


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_workers_neither_repeat_nor_lose_samples(job, adapt, options):
    first, reader = job.reader(local_rank=1), job.reader(local_rank=1)
    list(itertools.islice(first, 3))
    reader.load_state_dict(first.state_dict())
    loader, batches = loaded(adapt(reader), **options), []
    for epoch in range(2):
        reader.set_epoch(epoch)
        batches += loader
    assert flat(batches) == flat(job.expected(1)[3:])


@pytest.mark.parametrize("workers", [1, 3])
def test_new_workers_carry_on_with_the_next_epoch_without_set_epoch(job, adapt, workers):
    reader = job.reader(local_rank=1, remainder="pad")  # Whole batches let a pass end without asking for more.
    loader, expected = loaded(adapt(reader), num_workers=workers), job.expected(1, epochs=3, remainder="pad")
    assert [*loader, *itertools.islice(loader, STEPS), *loader] == expected
    with pytest.raises(shardtool.Error, match="workers have read copies of this Reader"):
        reader.state_dict()
    reader.set_epoch(0)
    assert reader.state_dict()["epoch"] == 0 and list(loader) == expected[:STEPS]


@pytest.mark.slow
def test_a_spawned_worker_reads_and_decodes(tmp_path):
    tars = Job.create(tmp_path, world_size=1, format="tar")
    pipeline = as_pipeline(tars.reader(transform=shardtool.decode("rgb8")))
    loader = torch.utils.data.DataLoader(pipeline, BATCH_SIZE, num_workers=1, multiprocessing_context="spawn")
    assert flat(batch["id"].tolist() for _ in range(2) for batch in loader) == flat(tars.expected(epochs=2))


class Trap:
    def __reduce__(self):
        return print, ("the pickle has run",)


@pytest.mark.parametrize("field", ["pkl", "pickle", "pyd", "pth", "pkl.gz"])
def test_a_pipeline_runs_no_pickle_unless_a_handler_does(tmp_path, capsys, field):
    data = pickle.dumps(Trap())
    members = [(f"a.{field}", gzip.compress(data) if field.endswith("gz") else data), ("a.cls", b"3")]
    made = shardtool.reshard(write_tar(tmp_path / "a.tar", members), tmp_path / "even", world_size=1)
    (reader,) = Cluster(made.manifest, tmp_path).readers(1)
    pipeline = as_pipeline(reader).map(dict)
    assert list(pipeline.decode("pil").to_tuple(field, "cls")) == [(data, 3)] and not capsys.readouterr().out
    list(pipeline.decode(lambda name, data: pickle.loads(data) if data[:1] == b"\x80" else None))
    assert "the pickle has run" in capsys.readouterr().out


def test_a_reader_of_columns_gives_the_same_samples(job, adapt):
    assert list(adapt(job.reader(local_rank=1, batch_format="numpy"))) == flat(job.reader(local_rank=1))


def test_only_a_reader_is_taken(adapt):
    with pytest.raises(shardtool.Error, match=r"takes a shardtool\.Reader, not a str"):
        adapt("manifest.json")


def test_a_pipeline_takes_webdatasets_stages(tmp_path):
    tars = Job.create(tmp_path, format="tar")
    pipeline = as_pipeline(tars.reader(local_rank=0))
    batches, expected = pipeline.decode().to_tuple("id", "txt").batched(BATCH_SIZE), flat(tars.expected(epochs=1))
    starts = range(0, len(expected), BATCH_SIZE)
    assert [numbers.tolist() for numbers, _ in batches] == [expected[start : start + BATCH_SIZE] for start in starts]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_set_epoch_on_a_derived_dataset_reaches_the_reader(job, options):
    dataset = as_iterable_dataset(job.reader(local_rank=0))
    dataset = dataset.map(lambda sample: {"id": -sample["id"]}).with_format("torch")
    loader = loaded(dataset, **options)
    for epoch in 0, 3, 1:
        dataset.set_epoch(epoch)
        assert [-number for number in flat(loader)] == flat(job.expected(epochs=epoch + 1)[-STEPS:])


def test_a_shuffled_dataset_holds_the_same_samples(job):
    dataset = as_iterable_dataset(job.reader(local_rank=0))
    assert sorted(ids(dataset.shuffle(seed=7, buffer_size=5))) == sorted(flat(job.expected(epochs=1)))


def test_a_dataset_resumes_from_its_own_state(job):
    first, second = (as_iterable_dataset(job.reader(local_rank=0)) for _ in range(2))
    before = ids(itertools.islice(first, 6))
    second.load_state_dict(first.state_dict())
    assert before + ids(second) == flat(job.expected(epochs=1))


def test_features_are_applied(job):
    features = datasets.Features({"id": datasets.Value("string"), "txt": datasets.Value("string")})
    dataset = as_iterable_dataset(job.reader(local_rank=0)).cast(features)
    assert next(iter(dataset))["id"] == str(job.expected()[0][0])


def test_splitting_a_dataset_again_is_refused(job):
    from datasets.distributed import split_dataset_by_node

    dataset = as_iterable_dataset(job.reader(local_rank=0))
    with pytest.raises(shardtool.Error, match="already split by rank"):
        dataset.shard(2, 0)
    with pytest.raises(shardtool.Error, match="already split by rank"):
        list(split_dataset_by_node(dataset.map(dict), rank=0, world_size=2))
    assert ids(dataset) == flat(job.expected(epochs=1))
