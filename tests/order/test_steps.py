"""Once, Elastic and Resumable for partitions of any lengths, on any nodes."""

import itertools

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import shardtool
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.manifest import Manifest, Node
from shardtool.reader.cursor import Cursor
from shardtool.schedule.run import Run, Step
from tests.support.cases import examples
from tests.support.cluster import Cluster
from tests.support.data import flat, make_source

remainders = st.sampled_from(["even", "even", "even", "mask", "drop"])
batch_sizes = st.integers(1, 6)


@st.composite
def lengths(draw, uneven=(1, 1, 4, 12)):
    least, spread = draw(st.integers(1, 24)), draw(st.sampled_from(uneven))
    count = draw(st.sampled_from([1, 2, 4, 6]))
    return draw(st.lists(st.integers(least, least + spread), min_size=count, max_size=count))


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


def layouts(lengths):
    """A number of nodes, and of ranks on each."""
    return st.tuples(st.sampled_from(divisors(len(lengths))), st.integers(1, 3))


def run_of(lengths, layout, batch_size, remainder="even"):
    """None if it is refused."""
    (nodes, ranks), each = layout, len(lengths) // layout[0]
    shard = Shard(path="0.tar", bytes=1, rows=sum(lengths), hash="0" * 32, staged_bytes=1)
    manifest = Manifest(
        order="lanes-1",
        seed=0,
        nodes=[Node(ranks=ranks, partitions=list(range(n * each, (n + 1) * each))) for n in range(nodes)],
        partitions=[[(0, *ends)] for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])],
        datasets=[Dataset(root=".", format="tar", arrangement="shuffled", shards=[shard])],
    )
    run = Run(manifest, "manifest.json", True, nodes * ranks, batch_size, remainder)
    try:
        run.check_fit()
    except shardtool.Error:
        return None
    return run


def steps_from(run, first):
    """For each step, each rank's samples without padding."""
    count = run.steps_left(first)
    by_rank = [run.draws(place, first, count) for place in run.places() if count]
    steps = ([draws.of_steps(number, number + 1) for draws in by_rank] for number in range(count))
    return [[batch.ids[~batch.padding].tolist() for batch in step] for step in steps]


def resumed(run, state):
    cursor = Cursor(run.manifest, "manifest.json", True)
    cursor.load(state.to_dict())
    return cursor.step(run)


@examples(200)
@given(lengths(), batch_sizes, st.data())
def test_an_even_epoch_has_each_sample_once_in_batches_that_are_half_full(lengths, batch_size, data):
    nodes, ranks = layout = data.draw(layouts(lengths))
    run, world = run_of(lengths, layout, batch_size), nodes * ranks
    if run is None:
        count = -(-sum(lengths) // (world * batch_size))
        least = max(1, batch_size // 2) if count > 1 else 1
        # Samples never leave their node, and one more in each partition can decide.
        assert max(lengths) > min(lengths) + 1 or min(lengths) * len(lengths) < world * (count + 1) * least
        return
    steps = steps_from(run, Step(0, 0))
    assert sorted(flat(flat(steps))) == list(range(sum(lengths)))
    shared = -(-len(lengths) // world)  # Each of a rank's partitions may be half a sample short.
    least = max(1, (batch_size - shared + 1) // 2) if len(steps) > 1 else 1
    assert all(least <= len(batch) <= batch_size for batch in flat(steps))
    assert [run.batch_sizes(run.find(0, n)) for n in range(len(steps))] == [list(map(len, step)) for step in steps]


@examples(100)
@given(lengths(), st.integers(1, 3), st.data())
def test_an_even_step_holds_the_same_samples_on_any_nodes(lengths, multiple, data):
    planned = run_of(lengths, (len(lengths), 1), 6 * multiple)
    nodes, ranks = layout = data.draw(layouts(lengths))
    assume(planned and (other := run_of(lengths, layout, planned.step_size // (nodes * ranks))))
    expected = [sorted(flat(step)) for step in steps_from(planned, Step(0, 0))]
    for number in range(len(expected) + 1):
        step = resumed(other, planned.state_at(planned.after(Step(0, 0), number)))
        assert other.number(step) == number
        assert [sorted(flat(each)) for each in steps_from(other, step)] == expected[number:]


@examples(100)
@given(lengths(), batch_sizes, remainders, st.data())
def test_a_state_from_any_step_resumes_the_unbroken_run(lengths, batch_size, remainder, data):
    assume(run := run_of(lengths, data.draw(layouts(lengths)), batch_size, remainder))
    unbroken = steps_from(run, Step(3, 0))
    for number in range(len(unbroken) + 1):
        step = resumed(run, run.state_at(run.after(Step(3, 0), number)))
        assert (run.number(step), steps_from(run, step)) == (number, unbroken[number:])


@examples(200)
@given(lengths(), st.data())
def test_states_that_pass_from_pace_to_pace_are_exact_or_refused(lengths, data):
    state, read, taken = None, [], 0
    for _ in range(4):
        remainder = data.draw(st.sampled_from(["even", "even", "mask"]))
        if not (run := run_of(lengths, data.draw(layouts(lengths)), data.draw(batch_sizes), remainder)):
            continue
        try:
            first = resumed(run, state) if state else Step(0, 0)
            steps = steps_from(run, first)
        except shardtool.Error as error:
            assert "plan --from" in str(error) or 'Pass remainder="mask"' in str(error)
            continue
        assert sorted(read + flat(flat(steps))) == list(range(sum(lengths)))
        assert run.number(first) == taken
        count = data.draw(st.integers(0, len(steps)) | st.integers(max(0, len(steps) - 2), len(steps)))
        state, read, taken = run.state_at(run.after(first, count)), read + flat(flat(steps[:count])), taken + count


@pytest.mark.parametrize("sizes", [[90, 30], [30, 90], [31, 30]])
def test_with_keep_all_ranks_have_the_same_states(tmp_path, sizes):
    source = make_source(tmp_path / "raw", sizes)
    manifest = shardtool.plan(source, output=tmp_path / "m.json", nodes=2, pin={"part-0*": 0, "part-1*": 1}).manifest
    readers = Cluster(manifest, tmp_path).readers(10, remainder="keep")
    running = list(map(iter, readers))
    for _ in range(3):
        assert all(map(next, running)) and readers[0].state_dict() == readers[1].state_dict()
    assert [len(flat(batches)) for batches in running] == [size - 30 for size in sizes]
    assert readers[0].state_dict() == readers[1].state_dict()
    state = readers[sizes.index(30)].state_dict()
    for reader, size in zip(readers, sizes, strict=True):
        reader.load_state_dict(state)
        assert (len(flat(reader)), reader.epoch) == (size, 1)
