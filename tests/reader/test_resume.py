import itertools
import json
from pathlib import Path

import pytest

import shardtool
from tests.adapters.job import Job
from tests.spec.freeze import as_text, readers
from tests.support.data import id_of, ids_of, make_source
from tests.support.elastic import Run, saved, train, trained

STEPS = 4


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job.create(tmp_path_factory.mktemp("job"), samples=29)


def run(reader, state=None):
    """The ids of each step up to the end of epoch 2, and the state after each."""
    if state:
        reader.load_state_dict(json.loads(state))
    batches, states = [], []
    for epoch in range(reader.epoch, 3):
        reader.set_epoch(epoch)
        for batch in reader:
            batches.append(list(map(id_of, batch)))
            states.append(json.dumps(reader.state_dict()))
    return batches, states


@pytest.mark.parametrize("remainder", ["even", "pad", "mask", "drop", "keep"])
@pytest.mark.parametrize("shape", [{"local_rank": 1}, {"local_rank": 0, "ranks_per_node": 2, "batch_size": 7}], ids=str)
def test_resuming_twice_from_any_steps_gives_the_unbroken_run(job, remainder, shape):
    options = {"remainder": remainder, **shape}
    batches, states = run(job.reader(**options))
    assert batches == job.expected(shape["local_rank"], 3, remainder=remainder, batch_size=shape.get("batch_size", 4))
    for first, state in enumerate(states, 1):
        rest, later_states = run(job.reader(**options), state)
        assert (rest, later_states) == (batches[first:], states[first:])
        for second, later in enumerate(later_states[:STEPS], first + 1):
            assert run(job.reader(**options), later)[0] == batches[second:]


@pytest.mark.parametrize("done", range(2 * STEPS + 1))
def test_a_loop_without_set_epoch_resumes_too(job, done):
    def endless(reader):
        return itertools.chain.from_iterable(itertools.repeat(reader))

    first, second = job.reader(local_rank=0), job.reader(local_rank=0)
    before = list(itertools.islice(endless(first), done))
    second.load_state_dict(first.state_dict())
    assert second.state_dict() == first.state_dict()
    assert ids_of(before + list(itertools.islice(endless(second), 3 * STEPS - done))) == job.expected(epochs=3)


@pytest.mark.parametrize("sizes", [(10, 100), (100, 10), (8, 9)], ids=str)
def test_with_keep_the_state_of_rank_0_serves_ranks_that_take_other_numbers_of_steps(tmp_path, sizes):
    run = Run.start(tmp_path, [make_source(tmp_path / "raw", sizes)], [1, 1], pin={"part-0*": 0, "part-1*": 1})
    unbroken = run.readers(4, remainder="keep")
    first = train(unbroken)
    ended, second = saved(unbroken), train(unbroken)
    assert train(run.readers(4, ended, remainder="keep")) == second
    for steps in range(1, min(map(len, first)) + 1):
        readers = run.readers(4, remainder="keep")
        train(readers, steps)
        resumed = run.readers(4, saved(readers), remainder="keep")
        assert (train(resumed), train(resumed)) == ([batches[steps:] for batches in first], second)


def test_nothing_before_the_position_is_read(job):
    read = []
    reader = job.reader(local_rank=0, transform=lambda sample: read.append(id_of(sample)) or sample)
    reader.load_state_dict(json.loads(run(job.reader(local_rank=0))[1][-2]))
    list(reader)
    assert read == job.expected(epochs=3)[-1]


def test_an_abandoned_iteration_advances_nothing(job):
    reader = job.reader(local_rank=0)
    next(iter(reader))
    assert ids_of(reader) == job.expected(epochs=1)


def test_only_the_first_iteration_starts_at_the_loaded_position(job):
    reader = job.reader(local_rank=0)
    reader.load_state_dict(json.loads(run(job.reader(local_rank=0))[1][1]))
    assert next(iter(reader)) == reader.batch(0, 2)
    assert next(iter(reader)) == reader.batch(0, 0)


def test_an_epoch_is_finished_once_its_last_batch_is_yielded(job):
    reader = job.reader(local_rank=0)
    list(itertools.islice(reader, STEPS))
    assert next(iter(reader)) == reader.batch(1, 0)


def test_another_epoch_discards_the_loaded_position(job):
    reader = job.reader(local_rank=0)
    reader.load_state_dict(json.loads(run(job.reader(local_rank=0))[1][1]))
    reader.set_epoch(1)
    assert ids_of(reader) == job.expected()[STEPS:]


def test_a_peek_inside_the_loop_does_not_stop_the_count(job):
    reader, states = job.reader(local_rank=0), []
    for step, _ in enumerate(reader):
        states.append(json.dumps(reader.state_dict()))
        if step == 1:
            next(iter(reader))
    assert states == run(job.reader(local_rank=0))[1][:STEPS]


def test_a_batch_that_failed_is_not_counted(job):
    bad = job.expected()[2][0]
    reader = job.reader(local_rank=0, transform=lambda sample: 1 / (id_of(sample) - bad))
    with pytest.raises(ZeroDivisionError):
        list(reader)
    assert run(job.reader(local_rank=0), json.dumps(reader.state_dict()))[0] == job.expected(epochs=3)[2:]


def test_a_state_loads_before_the_rank_is_known(job, monkeypatch):
    reader = job.reader()
    reader.load_state_dict(json.loads(run(job.reader(local_rank=0))[1][0]))
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert ids_of(reader) == job.expected(1)[1:STEPS]


def test_a_state_from_other_data_is_refused(job, tmp_path):
    state = Job.create(tmp_path, samples=30).reader().state_dict()
    with pytest.raises(shardtool.Error, match="saved with other data"):
        job.reader().load_state_dict(state)


@pytest.mark.parametrize("state", [None, {}, "state.json", {"version": 1, "epoch": -1}])
def test_what_is_no_state_is_refused(job, state):
    with pytest.raises(shardtool.Error, match=r"Pass what state_dict\(\) returned"):
        job.reader().load_state_dict(state)


def uneven(job, batch_size=3, **options):
    """One rank on two partitions, from which a batch of 3 cannot draw equally."""
    return job.reader(batch_size, rank=0, world_size=1, **options)


def state_after(reader, steps):
    list(itertools.islice(reader, steps))
    return reader.state_dict()


def as_in_release_1(state):
    """That release padded, and wrote a pace only where the partitions could not share the global batch."""
    fields = dict(each.split("=") for each in state["pace"].split())
    assert fields["layout"] and fields["remainder"] in ("pad", "mask")
    pace = {name: int(fields[name]) for name in ("batch_size", "global_batch_size")} | {"layout": fields["layout"]}
    return {**state, "version": 1, "pace": pace}


SPELLINGS = [("even", dict), ("mask", dict), ("mask", as_in_release_1)]


@pytest.mark.parametrize(("remainder", "spelled"), SPELLINGS)
@pytest.mark.parametrize("batch_size", [1, 3, 4, 5])
def test_a_state_at_a_multiple_of_the_partitions_loads_under_any_batch_size(job, batch_size, remainder, spelled):
    first, second = uneven(job, remainder=remainder), uneven(job, batch_size, remainder=remainder)
    before = list(itertools.islice(first, 2))
    second.load_state_dict(spelled(first.state_dict()))
    assert trained([before, second]) == list(range(29))


@pytest.mark.parametrize(("remainder", "spelled"), SPELLINGS)
def test_a_state_between_such_multiples_loads_only_under_its_batch_size(job, remainder, spelled):
    state, same = spelled(state_after(uneven(job, remainder=remainder), 1)), uneven(job, remainder=remainder)
    same.load_state_dict(state)
    assert next(iter(same)) == same.batch(0, 1)
    with pytest.raises(shardtool.Error, match="saved with batch size 3"):
        uneven(job, 4, remainder=remainder).load_state_dict(state)


@pytest.mark.frameworks
@pytest.mark.filterwarnings("ignore:torch.distributed is")
class TestDistributedCheckpoint:
    @pytest.fixture
    def dcp(self):
        return pytest.importorskip("torch.distributed.checkpoint")

    @pytest.mark.parametrize(("batch_size", "steps"), [(3, 0), (3, 1), (3, 2), (4, 1)])
    def test_a_fresh_loader_takes_any_state(self, job, dcp, tmp_path, batch_size, steps):
        first, fresh = (shardtool.Loader(uneven(job, batch_size), collate_fn=list) for _ in range(2))
        state_after(first, steps)
        dcp.save({"data": first}, checkpoint_id=tmp_path)
        dcp.load({"data": fresh}, checkpoint_id=tmp_path)
        assert next(iter(fresh)) == fresh.reader.batch(0, steps)

    def test_a_checkpoint_of_release_1_loads(self, job, dcp, tmp_path):
        frozen = Path(__file__).parents[1] / "spec" / "format-1"
        resume = json.loads((frozen / "expected.json").read_text())["resumes"][0]
        dcp.save({"data": resume["state"]}, checkpoint_id=tmp_path)
        reader = readers(frozen / resume["manifest"], frozen / "staged")[0]
        dcp.load({"data": reader}, checkpoint_id=tmp_path)
        assert as_text(reader) == resume["batches"][0]

    def test_one_with_a_nested_pace_loads_as_the_manual_says(self, job, dcp, tmp_path):
        dcp.save({"data": as_in_release_1(state_after(uneven(job, remainder="pad"), 1))}, checkpoint_id=tmp_path)
        reader = uneven(job, remainder="pad")
        state = reader.state_dict() | {"pace": dict.fromkeys(["batch_size", "global_batch_size", "layout"])}
        dcp.load({"data": state}, checkpoint_id=tmp_path)
        reader.load_state_dict(state)
        assert next(iter(reader)) == reader.batch(0, 1)


@pytest.mark.parametrize("name", ["batch_size", "shuffle", "remainder", "transform", "manifest", "with_index", "rank"])
def test_settings_are_read_only(job, name):
    reader = job.reader(local_rank=0)
    first = next(iter(reader))
    with pytest.raises(AttributeError, match=f"{name} cannot be changed.*Make a new Reader") as refusal:
        setattr(reader, name, 2)
    assert isinstance(refusal.value, shardtool.Error) and next(iter(reader)) == first
