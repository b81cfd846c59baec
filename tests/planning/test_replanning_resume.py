"""`plan --from --resume`: finishing an epoch on other partitions."""

import json
import shlex

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import shardtool
from tests.support import command_line
from tests.support.cases import examples
from tests.support.data import flat, id_of, write_table
from tests.support.elastic import SAMPLES, Run, changes, make_datasets, saved, train, trained

EVERY_ID = list(range(SAMPLES))
kinds = st.sampled_from(["raw", "even", "grouped", "aligned", "several"])
batch_sizes = st.integers(1, 9)
stops = st.one_of(st.floats(0, 1), st.floats(0.1, 0.9))  # as a part of the epoch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("resume")


@pytest.fixture(scope="module")
def datasets(folder):
    return make_datasets(folder)


@pytest.fixture(scope="module")
def three(folder, datasets):
    return Run.start(folder, datasets["even"], [1, 1, 1])


def interrupt(readers, stop, epoch=0):
    """What was trained, and the state."""
    for reader in readers:
        reader.set_epoch(epoch)
    return trained(train(readers, round(stop * len(readers[0])))), saved(readers)


def finish(readers):
    for reader in readers:
        reader.set_epoch(reader.epoch)
    return train(readers)


@examples(80)
@given(kinds, changes(), batch_sizes, batch_sizes, stops, st.booleans(), st.integers(0, 3), st.booleans())
@example("even", ([1, 1, 1], [1, 1], [1]), 4, 4, 0, True, 2, False)
@example("even", ([1, 1, 1], [1, 1], [1]), 4, 4, 1, True, 2, False)
@example("raw", ([1, 1], [1, 1, 1, 1], []), 4, 4, 0.9, False, 0, False)
@example("even", ([3, 3], [3, 3], [0]), 5, 2, 0.5, True, 0, True)
def test_each_remaining_sample_comes_once_in_equal_steps(
    folder, datasets, kind, change, old_batch, new_batch, stop, shuffle, epoch, off_plan
):
    before, after, lost = change
    old = Run.start(folder, datasets[kind], before)
    # Launching other ranks than were planned is what makes a global batch that the partitions cannot share.
    launched = [before[0] + 1] * len(before) if off_plan and len(set(before)) == 1 else before
    done, state = interrupt(old.readers(old_batch, ranks=launched, shuffle=shuffle), stop, epoch)

    new = old.replan(after, lost=lost, resume=state)
    readers = new.readers(new_batch, state, shuffle=shuffle)
    assert readers[0].epoch == epoch
    rest = finish(readers)

    assert sorted(done + trained(rest)) == EVERY_ID
    assert len({len(batches) for batches in rest}) == 1
    assert {len(batch) for batch in flat(rest)} <= {new_batch}
    if new.planned.remaining_samples is not None:
        assert new.planned.remaining_samples == SAMPLES - len(done)
        declared = new.planned.remaining_samples + new.planned.remaining_padding
        assert len(rest[0]) == -(-declared // (sum(after) * new_batch))
    fresh = new.readers(new_batch, shuffle=shuffle)
    for reader in fresh:
        reader.set_epoch(epoch + 1)
    assert train(readers) == train(fresh), "the next epoch is an ordinary one"


@given(kinds, changes(), st.integers(2, 9), st.integers(2, 9), stops, st.booleans(), st.booleans())
def test_an_even_run_carries_on_without_padding(
    folder, datasets, kind, change, old_batch, new_batch, stop, shuffle, off_plan
):
    before, after, lost = change
    old, options = Run.start(folder, datasets[kind], before), {"shuffle": shuffle, "remainder": "even"}
    launched = [before[0] + 1] * len(before) if off_plan and len(set(before)) == 1 else before
    done, state = interrupt(old.readers(old_batch, ranks=launched, **options), stop)
    new = old.replan(after, lost=lost, resume=state)
    masked = finish(new.readers(new_batch, state, shuffle=shuffle, remainder="mask")) if kind == "grouped" else None
    try:
        rest = finish(new.readers(new_batch, state, **options))
    except shardtool.Error as refusal:
        assert 'remainder="mask"' in str(refusal)
        if masked:
            assert min(len(trained([own])) for own in masked) < len(masked[0])
        else:
            assert SAMPLES - len(done) < sum(after)
        rest = finish(new.readers(new_batch, state, shuffle=shuffle, remainder="mask"))
    assert sorted(done + trained(rest)) == EVERY_ID
    assert len(set(map(len, rest))) == 1 and all(0 < len(batch) <= new_batch for batch in flat(rest))


@given(kinds, batch_sizes, stops, st.sampled_from([[1, 1], [2, 2], [3, 1], [1] * 4]))
def test_every_remainder_mode_keeps_its_meaning(folder, datasets, kind, batch_size, stop, after):
    old = Run.start(folder, datasets[kind], [1, 1, 1])
    done, state = interrupt(old.readers(batch_size), stop)
    new = old.replan(after, resume=state)
    mask, pad, drop, keep = (finish(new.readers(3, state, remainder=mode)) for mode in ("mask", "pad", "drop", "keep"))

    assert sorted(done + trained(keep)) == EVERY_ID
    for masked, padded, dropped, kept in zip(mask, pad, drop, keep, strict=True):
        assert list(map(id_of, flat(padded))) == list(map(id_of, flat(masked)))
        assert list(map(id_of, flat(kept))) == [id_of(sample) for sample in flat(masked) if not sample["__padding__"]]
        assert dropped == kept[: min(len(flat(each)) for each in keep) // 3]


@pytest.mark.parametrize("remainder", ["even", "pad", "drop", "keep"])
def test_a_state_from_any_remainder_mode_is_carried_over(three, remainder):
    done, state = interrupt(three.readers(4, remainder=remainder), 0.6)
    assert sorted(done + trained(finish(three.replan([1, 1], resume=state).readers(4, state)))) == EVERY_ID


@given(stops, stops, batch_sizes, st.sampled_from([None, [3, 3], [1, 1]]))
def test_the_carried_over_epoch_can_be_interrupted_and_resumed(three, stop, second_stop, batch_size, ranks):
    _, state = interrupt(three.readers(4), stop, epoch=1)
    new = three.replan([2, 2], lost=0, resume=state)
    unbroken = finish(new.readers(batch_size, state, ranks))
    readers, steps = new.readers(batch_size, state, ranks), round(second_stop * len(unbroken[0]))
    train(readers, steps)
    assert finish(new.readers(batch_size, saved(readers), ranks)) == [batches[steps:] for batches in unbroken]


def test_partitions_longer_than_a_scan_block_take_few_more_steps_than_the_formula(tmp_path):
    write_table(tmp_path / "ids.arrow", {"id": np.arange(150_000)}, batch_rows=10_000)
    old = Run.start(tmp_path, [tmp_path / "ids.arrow"], [1, 1, 1])
    readers = old.readers(1000, batch_format="numpy")
    before, state = train(readers, 20), saved(readers)
    rest = finish(old.replan([1, 1], lost=1, resume=state).readers(500, state, batch_format="numpy"))
    ids = np.concatenate([batch["id"][~batch["__padding__"]] for batch in flat(before + rest)])
    assert np.array_equal(np.sort(ids), range(150_000))
    assert len(rest[0]) - (150_000 - 3 * 20 * 1000) // 1000 in (0, 1)


@pytest.mark.parametrize("options", [{"window": 3}, {"pin": {"part-2*": 0}}], ids=["windows", "pins"])
def test_windows_and_pins_are_carried_over(folder, datasets, options):
    def by_first_row(sample):
        return {"id": sample["id"][0] if "window" in options else sample["id"]}

    old = Run.start(folder, datasets["raw"], [1, 1, 1], **options)
    done, state = interrupt(old.readers(4, transform=by_first_row), 0.5)
    rest = finish(old.replan([1, 1], lost=1, resume=state).readers(4, state, transform=by_first_row))
    assert sorted(done + trained(rest)) == trained(train(old.readers(4, transform=by_first_row)))


@pytest.mark.parametrize("remainder", ["mask", "keep"])
def test_a_transform_may_skip_all_that_is_left(three, remainder):
    done, state = interrupt(three.readers(1), 69 / 70)
    new = three.replan([1] * 4, resume=state)
    readers = new.readers(2, state, remainder=remainder, transform=lambda row: row if row["id"] in done else None)
    assert trained(finish(readers)) == []


def test_starting_the_epoch_afresh_reads_all_of_it(three):
    _, state = interrupt(three.readers(4), 0.5)
    assert trained(train(three.replan([1, 1], resume=state).readers(4))) == EVERY_ID


def test_a_weighted_mix_keeps_its_order_where_the_partitions_are_kept(folder, datasets):
    old = Run.start(folder, datasets["several"], [1, 1, 1], weights=[1, 1])
    _, state = interrupt(old.readers(4), 0.5)
    rest = finish(old.replan([2, 1], resume=state).readers(4, state))
    assert trained(rest) == trained(finish(old.readers(4, state)))


class TestASecondChange:
    @pytest.fixture
    def carried(self, three):
        done, state = interrupt(three.readers(4), 0.3)
        return three.replan([1] * 4, resume=state), done, state

    def test_before_any_step_takes_either_state(self, carried):
        run, done, first = carried
        for state in (first, saved(run.readers(4, first))):
            rest = finish(run.replan([1] * 3, lost=1, resume=state).readers(4, state))
            assert sorted(done + trained(rest)) == EVERY_ID

    def test_that_keeps_the_partitions_needs_no_resume(self, carried):
        run, done, state = carried
        readers = run.readers(4, state)
        more = trained(train(readers, 3))
        rest = finish(run.replan([1, 1], lost=[0, 2]).readers(8, saved(readers)))
        assert sorted(done + more + trained(rest)) == EVERY_ID

    def test_that_keeps_the_partitions_forgets_the_epoch_once_it_is_over(self, carried):
        run, done, state = carried
        readers = run.readers(4, state)
        done += trained(train(readers, 3))
        rest = finish(run.replan([2, 2], resume=saved(readers)).readers(4, saved(readers)))
        assert sorted(done + trained(rest)) == EVERY_ID
        _, later = interrupt(readers, 0.5, epoch=1)
        assert run.replan([2, 2], resume=later).planned.remaining_samples is None

    def test_that_recuts_within_the_epoch_repeats_nothing(self, carried):
        run, done, state = carried
        readers = run.readers(4, state)
        done += trained(train(readers, 1))
        rest = finish(run.replan([1] * 3, resume=saved(readers)).readers(4, saved(readers)))
        assert sorted(done + trained(rest)) == EVERY_ID

    def test_after_the_epoch_goes_on_to_the_next(self, carried):
        run, _, state = carried
        readers = run.readers(4, state)
        train(readers)
        readers = run.replan([1] * 3, resume=saved(readers)).readers(4, saved(readers))
        assert trained(train(readers)) == EVERY_ID
        assert readers[0].epoch == 1

    def test_in_a_later_epoch_is_carried_over_too(self, carried):
        run, _, _ = carried
        done, state = interrupt(run.readers(4), 0.5, epoch=1)
        assert sorted(done + trained(finish(run.replan([1] * 3, resume=state).readers(4, state)))) == EVERY_ID


class TestRefusals:
    def test_a_state_that_does_not_fit_names_a_command_that_makes_it_fit(self, datasets, three, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        done, state = interrupt(three.readers(4), 0.5)
        with pytest.raises(shardtool.Error, match=r"other partitions.*Save it as state.json and run: ") as refusal:
            Run.start(tmp_path, datasets["even"], [1, 1]).readers(4, state)

        (tmp_path / "state.json").write_text(json.dumps(state))
        command = str(refusal.value).partition("run: shardtool ")[2].replace("OLD_MANIFEST", three.manifest)
        command_line.invoke(*shlex.split(command))
        rest = []
        for node in range(2):
            shardtool.stage(tmp_path / "new-manifest.json", to=tmp_path / "local", node=node)
            place = {"local": tmp_path / "local", "node": node, "local_rank": 0, "ranks_per_node": 1}
            reader = shardtool.Reader(tmp_path / "new-manifest.json", batch_size=4, remainder="mask", **place)
            reader.load_state_dict(state)
            rest.append(list(reader))
        assert sorted(done + trained(rest)) == EVERY_ID

    def test_a_manifest_takes_only_the_state_that_it_was_made_for(self, three):
        (_, given), (_, other) = interrupt(three.readers(4), 0.5), interrupt(three.readers(4), 0.6)
        new, sibling = three.replan([1, 1], resume=given), three.replan([1, 1], resume=other)
        for state, advice in (
            (other, f"and belongs to {three.manifest}"),
            (saved(sibling.readers(4, other)), r"plan --from .* --resume state\.json"),
        ):
            with pytest.raises(shardtool.Error, match=advice):
                new.readers(4, state)

    def test_a_state_from_another_manifest(self, folder, datasets, three):
        for kind, options, difference in (("raw", {}, "other data"), ("even", {"seed": 1}, "other partitions")):
            _, state = interrupt(Run.start(folder, datasets[kind], [1, 1, 1], **options).readers(4), 0.5)
            with pytest.raises(shardtool.Error, match=f"saved with {difference}.* Name the manifest that the run"):
                three.replan([1, 1], resume=state)

    def test_a_state_whose_position_depends_on_other_nodes(self, three):
        _, state = interrupt(three.replan([2]).readers(4), 0.5)
        with pytest.raises(shardtool.Error, match="saved with other nodes than the manifest given to --from"):
            three.replan([1, 1], resume=state)

    def test_a_damaged_state(self, three):
        _, state = interrupt(three.readers(4), 0.5)
        with pytest.raises(shardtool.Error, match="damaged: its position fits no step"):
            three.replan([1, 1], resume={**state, "consumed": 4})
        with pytest.raises(shardtool.Error, match="damaged: its position fits no step"):
            three.readers(4, {**state, "consumed": 4})
