"""`plan --from --resume --skip-steps`: getting past some steps of a run."""

import itertools
import json

import pytest

import shardtool
from tests.support.cases import sampled
from tests.support.command_line import invoke
from tests.support.data import contents, flat, ids_of, make_source
from tests.support.elastic import Run, saved, train, trained

STEPS = 9


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skipping")
    return Run.start(folder, [make_source(folder / "raw", (40, 30, 33))], [2, 1])


def state_after(run, steps, remainder="even"):
    readers = run.readers(4, remainder=remainder)
    train(readers, steps)
    return saved(readers)


def endless(readers):
    return [itertools.chain.from_iterable(itertools.repeat(reader)) for reader in readers]


@sampled("remainder", ["even", "mask"], one_in=2)
@pytest.mark.parametrize("skip", [0, 1, STEPS - 4, STEPS - 3, STEPS, 2 * STEPS + 1])
def test_the_run_goes_on_as_if_it_had_taken_those_steps(run, remainder, skip):
    unbroken, state = train(endless(run.readers(4, remainder=remainder)), 5 * STEPS), state_after(run, 3, remainder)
    new = run.replan([2, 1], resume=state, skip_steps=skip)
    assert (new.planned.skipped_steps, new.planned.moved_bytes) == (skip, 0)
    rest = train(endless(new.readers(4, state, remainder=remainder)), 2 * STEPS)
    assert rest == [batches[3 + skip :][: 2 * STEPS] for batches in unbroken]


def test_skipped_steps_get_no_numbers_and_later_states_resume(run):
    state = state_after(run, 3)
    new = run.replan([2, 1], resume=state, skip_steps=2)
    readers = new.readers(4, state, remainder="even")
    unbroken = train(run.readers(4, remainder="even"))
    assert [reader.batch(0, 3) for reader in readers] == [batches[5] for batches in unbroken]
    train(readers, 1)
    assert train(new.readers(4, saved(readers), remainder="even")) == [batches[6:] for batches in unbroken]


def test_with_other_nodes_only_the_samples_of_those_steps_are_left_out(run):
    state, unbroken = state_after(run, 3), train(run.readers(4, remainder="even"))
    rest = train(run.replan([1, 1], resume=state, skip_steps=2).readers(5, state, remainder="even"))
    assert trained(rest) == trained([batches[5:] for batches in unbroken])


def test_the_flag_counts_from_the_state_however_often_it_is_given(tmp_path):
    manifest = shardtool.plan(make_source(tmp_path / "raw", [40]), output=tmp_path / "run.json", nodes=1).manifest

    def batches(state, steps=None):
        shardtool.stage(manifest, to=tmp_path / "local")
        reader = shardtool.Reader(manifest, local=tmp_path / "local", batch_size=4)
        reader.load_state_dict(state or reader.state_dict())
        return ids_of(flat(train([reader], steps))), reader.state_dict()

    unbroken, state = batches(None)[0], batches(None, 2)[1]
    (tmp_path / "state.json").write_text(json.dumps(state))
    command = "plan", "--from", manifest, "-o", manifest, "--resume", tmp_path / "state.json"
    assert "leaves out 3 steps" in invoke(*command, "--skip-steps", 3).stdout
    before = contents(tmp_path)
    invoke(*command, "--skip-steps", 3)
    invoke(*command)
    assert contents(tmp_path) == before and batches(state)[0] == unbroken[5:]
    invoke(*command, "--skip-steps", 2)
    assert batches(state)[0] == unbroken[4:]
    invoke(*command, "--skip-steps", 5)
    assert batches(state)[0] == unbroken[7:]


def test_what_cannot_be_counted_is_refused(run):
    with pytest.raises(shardtool.Error, match="--skip-steps must be at least 0"):
        run.replan([2, 1], resume=state_after(run, 3), skip_steps=-1)
    with pytest.raises(shardtool.Error, match="does not record its batch size, which --skip-steps needs"):
        run.replan([2, 1], resume=saved(run.readers(4)), skip_steps=1)


def test_going_back_to_a_checkpoint_keeps_its_skip(run):
    state, unbroken = state_after(run, 3), train(run.readers(4, remainder="even"))
    skipping = run.replan([2, 1], resume=state, skip_steps=2)
    readers = skipping.readers(4, state, remainder="even")
    train(readers, 1)
    back = skipping.replan([2], resume=saved(readers)).replan([2], resume=state)
    rest = flat(ids_of(flat(train(back.readers(4, state, remainder="even")))))
    assert sorted(rest) == sorted(flat(ids_of(flat(batches[5:] for batches in unbroken))))
