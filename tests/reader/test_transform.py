import json

import numpy as np
import pytest

import shardtool
from tests.adapters.job import SAMPLES, STEPS, Job
from tests.support.cluster import real
from tests.support.data import flat, id_of, ids_of, read_shard, write_table


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job.create(tmp_path_factory.mktemp("job"))


def keeping(ids):
    return lambda sample: sample if id_of(sample) in ids else None


@pytest.fixture(params=["a third", "a whole batch", "all but one of each rank"])
def kept(request, job):
    if request.param == "a third":
        return {number for number in range(SAMPLES) if number % 3}
    if request.param == "a whole batch":
        return set(range(SAMPLES)) - set(job.expected()[1])
    return {job.expected(rank)[2][1] for rank in range(2)}


def test_skipped_samples_are_replaced_by_padding(job, kept):
    epochs = [list(job.reader(local_rank=rank, remainder="mask", transform=keeping(kept))) for rank in range(2)]
    assert [list(map(len, batches)) for batches in epochs] == [[4] * STEPS] * 2
    assert set(flat(ids_of(flat(epochs)))) == kept
    assert sorted(map(id_of, real(flat(epochs)))) == sorted(kept)


def test_by_default_a_batch_is_shorter_and_only_an_empty_one_gets_a_stand_in(job, kept):
    for rank in range(2):
        reader, whole = job.reader(local_rank=rank, transform=keeping(kept)), job.expected(rank, epochs=1)
        shortened, own = [[n for n in batch if n in kept] for batch in whole], kept.intersection(flat(whole))
        for batch, expected in zip(ids_of(reader), shortened, strict=True):
            assert batch == expected if expected else (len(batch) == 1 and batch[0] in own)
        stand_ins = shortened.count([])
        counts = [reader.stats()[name] for name in ("samples", "padding", "skipped")]
        assert counts == [len(own) + stand_ins, stand_ins, len(flat(whole)) - len(own)]


@pytest.mark.parametrize("remainder", ["even", "pad"])
def test_replacements_repeat_after_a_resume_and_in_batch(job, kept, remainder):
    options = {"local_rank": 0, "transform": keeping(kept), "remainder": remainder}
    reader = job.reader(**options)
    steps = [(batch, reader.state_dict()) for batch in reader]
    batches = [batch for batch, _ in steps]
    assert batches == [reader.batch(0, step) for step in range(STEPS)]
    for done, (_, state) in enumerate(steps[:-1], 1):
        resumed = job.reader(**options)
        resumed.load_state_dict(state)
        assert list(resumed) == batches[done:]


def test_keep_leaves_skipped_samples_out(job, kept):
    batches = flat(job.reader(local_rank=rank, remainder="keep", transform=keeping(kept)) for rank in range(2))
    assert all(batches)
    assert sorted(flat(ids_of(batches))) == sorted(kept)


@pytest.mark.parametrize("remainder", ["even", "pad", "mask", "drop", "keep"])
def test_skipping_everything_is_an_error(job, remainder):
    with pytest.raises(shardtool.Error, match="returned None for every sample of rank 1"):
        list(job.reader(local_rank=1, remainder=remainder, transform=lambda sample: None))


@pytest.mark.parametrize("value", [0, "", [], False])
def test_only_none_skips(job, value):
    assert job.reader(local_rank=0, transform=lambda sample: value).batch(0, 0) == [value] * 4


@pytest.mark.parametrize(
    ("fail", "kind"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: {}["jpg"], KeyError),
        (lambda: b"\xff".decode(), UnicodeDecodeError),
        (lambda: json.loads("{"), json.JSONDecodeError),
        (lambda: np.load("absent.npy"), FileNotFoundError),
        (lambda: next(iter([])), RuntimeError),
    ],
)
def test_an_exception_gains_the_shard_the_row_and_the_rank(job, fail, kind):
    bad = job.expected(1)[3][2]
    ((shard, row),) = (
        (path.name, row)
        for path in (job.folder / "even" / "shards").iterdir()
        for row, sample in enumerate(read_shard(path))
        if id_of(sample) == bad
    )
    reader = job.reader(local_rank=1, transform=lambda sample: fail() if id_of(sample) == bad else sample)
    with pytest.raises(kind, match=rf"in transform, on row {row} of \S*{shard}, rank 1"):
        list(reader)


def test_mask_needs_a_dict(job):
    with pytest.raises(shardtool.Error, match="must return a dict, not a tuple"):
        job.reader(local_rank=0, remainder="mask", transform=lambda sample: (1, 2)).batch(0, 0)


def test_a_transform_must_be_callable(job):
    with pytest.raises(
        shardtool.Error, match="transform must be a function of one sample, or a list of those, not 'pil'"
    ):
        job.reader(transform="pil")
    with pytest.raises(shardtool.Error, match="a function of one batch, or a list of those, not None"):
        job.reader(transform=[dict, None], batch_format="numpy")


@pytest.mark.parametrize("kind", [list, tuple])
def test_transforms_are_applied_in_turn_until_one_skips(job, kind):
    ids = job.expected(1)[0]
    steps = kind([id_of, lambda number: None if number == ids[0] else number, lambda number: number + 0.5])
    assert job.reader(local_rank=1, transform=steps).batch(0, 0) == [number + 0.5 for number in ids[1:]]
    assert job.reader(local_rank=1, transform=kind()).batch(0, 0) == job.reader(local_rank=1).batch(0, 0)


@pytest.mark.parametrize("format", ["parquet", "arrow", "jsonl"])
def test_token_ids_can_arrive_as_arrays(tmp_path, format):
    tokens = [list(range(number, 2 * number + 1)) for number in range(9)]
    source = write_table(tmp_path / f"raw.{format}", {"id": range(9), "tokens": tokens, "words": [["a"]] * 9})
    shardtool.reshard(source, tmp_path / "even", world_size=1, jobs=1)
    job = Job(tmp_path)
    shardtool.stage(job.manifest, to=job.local)
    for sample in job.reader(9, lists="numpy").batch(0, 0):
        assert sample["tokens"].dtype == np.int64
        assert (sample["tokens"].tolist(), sample["words"]) == (tokens[sample["id"]], ["a"])
