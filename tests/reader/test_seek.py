"""`seek`, and the step numbers that it shares with `batch`."""

import pytest

import shardtool
from tests.support.cases import sampled
from tests.support.data import make_source
from tests.support.elastic import Run, saved, train, trained

SAMPLES = 61


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seek")
    return Run.start(folder, [make_source(folder / "raw", (20, 11, 30))], [2, 1])


@sampled("remainder", ["even", "pad", "mask", "drop", "keep"], one_in=4)
def test_the_next_iteration_starts_at_any_step_with_the_state_of_the_unbroken_run(run, remainder):
    unbroken, readers = run.readers(4, remainder=remainder), run.readers(4, remainder=remainder)
    epochs = [train(unbroken) for _ in range(3)]
    for epoch in 1, 0:
        for step in range(max(map(len, epochs[epoch]))):
            for reader in readers:
                reader.seek(epoch, step)
            rest = [batches[step:] for batches in epochs[epoch]]
            assert train(run.readers(4, saved(readers), remainder=remainder)) == rest
            assert (readers[0].epoch, train(readers), train(readers)) == (epoch, rest, epochs[epoch + 1])


def test_set_epoch_keeps_the_step_only_in_the_same_epoch(run):
    reader = run.readers(4, remainder="even")[0]
    for epoch, step in (2, 3), (1, 0):
        reader.seek(2, 3)
        reader.set_epoch(epoch)
        assert next(iter(reader)) == reader.batch(epoch, step)


def test_an_iteration_from_before_no_longer_moves_the_reader(run):
    reader = run.readers(4, remainder="even")[0]
    next(batches := iter(reader))
    reader.seek(1, 4)
    next(batches)
    assert next(iter(reader)) == reader.batch(1, 4)


@pytest.mark.parametrize(
    ("epoch", "step", "message"),
    [
        (0, 6, "no step 6: epoch 0 has 6 steps"),
        (0, -1, "step must be at least 0"),
        (-1, 0, "epoch must be at least 0"),
        (0, 1.5, "step must be a whole number"),
    ],
)
def test_a_step_that_does_not_exist_is_refused_and_moves_nothing(run, epoch, step, message):
    reader = run.readers(4, remainder="even")[0]
    reader.seek(1, 2)
    with pytest.raises(shardtool.Error, match=message):
        reader.seek(epoch, step)
    assert next(iter(reader)) == reader.batch(1, 2)


def test_step_numbers_carry_on_through_a_change(run):
    readers = run.readers(4, remainder="even")
    done, state = trained(train(readers, 2)), saved(readers)
    new = run.replan([1, 1], resume=state)
    rest, readers = train(new.readers(4, state, remainder="even")), new.readers(4, remainder="even")
    assert sorted(done + trained(rest)) == list(range(SAMPLES))
    for reader, batches in zip(readers, rest, strict=True):
        for step in range(len(batches)):
            reader.seek(0, 2 + step)
            assert (reader.batch(0, 2 + step), list(reader)) == (batches[step], batches[step:])
    with pytest.raises(shardtool.Error, match=r"from step 2 of epoch 0.*shardtool inspect .* --epoch 0 --step 1"):
        readers[0].seek(0, 1)


@pytest.mark.frameworks
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_loader_seeks_too(run, options):
    pytest.importorskip("torch")
    reader = run.readers(4, remainder="even")[1]
    loader = shardtool.Loader(reader, collate_fn=list, **options)
    for epoch, first in (1, 4), (0, 2):
        loader.seek(epoch, first)
        assert list(loader) == [reader.batch(epoch, step) for step in range(first, 6)]
