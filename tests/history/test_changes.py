"""`plan --from` with weights, added data and a history, on real files."""

import json
import pickle
import shutil
from collections import Counter
from pathlib import Path

import pytest

import shardtool
from tests.history.simulation import Simulation, write_index
from tests.support import caches, command_line
from tests.support.data import fetchable_bytes, flat, id_of, make_source, write_table
from tests.support.elastic import Run, saved, train, trained

WEB, CODE, MATH = range(240), range(1000, 1120), range(2000, 2060)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    for name, ids in {"web": WEB, "code": CODE, "math": MATH}.items():
        source = make_source(folder / f"raw-{name}", [len(ids)], "jsonl", first=ids.start)
        shardtool.reshard(source, folder / name, world_size=12, jobs=1)
    return folder


@pytest.fixture
def mix(data, tmp_path):
    return Run.start(tmp_path, [data / "web", data / "code"], [1, 1, 1], weights=[2, 1])


def advance(run, state, steps):
    readers = run.readers(4, state)
    return trained(train(readers, steps)), saved(readers)


def test_new_weights_repeat_nothing_and_move_nothing(mix):
    done, state = advance(mix, None, 6)
    new = mix.replan([1, 1, 1], weights=[1, 1], resume=state)
    more, _ = advance(new, state, 10)
    assert len(set(done + more)) == len(done + more) == 192
    assert sum(each in CODE for each in more) == 60
    assert (new.planned.moved_bytes, [each.fetched_bytes for each in new.staged]) == (0, [0, 0, 0])


def test_a_paused_dataset_is_taken_up_where_it_was_and_the_epoch_keeps_its_length(mix):
    done, state = advance(mix, None, 6)
    paused = mix.replan([1, 1], weights=[1, 0], resume=state)
    rest, state = advance(paused, state, None)
    assert len(done + rest) == 360 and set(rest) <= set(WEB)
    assert len(paused.readers(4)[0]) == 45
    again = paused.replan([1, 1, 1], weights=[0, 1], resume=state)
    later, _ = advance(again, state, 6)
    assert len(later) == 72 and set(later) <= set(CODE) - set(done)


def test_added_data_is_spread_evenly_through_the_rest_of_the_epoch(data, tmp_path):
    old = Run.start(tmp_path, [data / "web"], [1, 1, 1])
    done, state = advance(old, None, 5)
    new = old.replan([1, 1, 1], add=data / "math", resume=state)
    readers = new.readers(4, state)
    rest = train(readers)
    assert sorted(done + trained(rest)) == [*WEB, *MATH]
    assert {sum(id_of(sample) in MATH for sample in batch) for batch in flat(rest)} == {1}
    assert sum(each.fetched_bytes for each in new.staged) == fetchable_bytes(data / "math")
    assert trained(train(readers)) == [*WEB, *MATH]


def test_data_that_is_added_at_an_epochs_end_joins_the_next(data, tmp_path):
    old = Run.start(tmp_path, [data / "web"], [1, 1])
    _, state = advance(old, None, None)
    ids, state = advance(old.replan([1, 1], add=[data / "math"], resume=state), state, None)
    assert (ids, state["epoch"]) == ([*WEB, *MATH], 1)


def test_added_data_of_other_columns_is_read_as_in_any_mix(tmp_path):
    first = write_table(tmp_path / "a/0.parquet", {"id": range(8), "text": ["a"] * 8, "unused": [1] * 8})
    second = write_table(tmp_path / "b/0.arrow", {"id": range(8, 12), "other": [2] * 4})
    old = Run.start(tmp_path, [first.parent], [1], columns="id,text")
    _, state = advance(old, None, 1)
    fresh = Run.start(tmp_path, [first.parent, second.parent], [1], columns="id,text")
    (expected,), (found,) = (
        train(fresh.readers(20, remainder="keep")),
        train(old.replan([1], add=second.parent, resume=state).readers(20, state, remainder="keep")),
    )
    assert len(found[0]) == 8 and all(sample in expected[0] for sample in found[0])
    with pytest.raises(shardtool.Error, match="has none of the columns id, text, which the old manifest reads"):
        old.replan([1], add=write_table(tmp_path / "c/0.arrow", {"other": [2] * 4}).parent)


@pytest.mark.parametrize("options", [{"window": 3}, {"pin": {"part-0*": 0}}], ids=["windows", "pins"])
def test_added_data_gets_the_old_windows_and_pins(tmp_path, options):
    sources = [make_source(tmp_path / str(first), [20, 15, 9], first=first) for first in (0, 100)]
    by_first_row = {"transform": lambda row: {"id": row["id"][0] if "window" in options else row["id"]}}
    old, fresh = Run.start(tmp_path, sources[:1], [1, 1], **options), Run.start(tmp_path, sources, [1, 1], **options)
    readers = old.readers(4, **by_first_row)
    done, state = trained(train(readers, 2)), saved(readers)
    rest = train(old.replan([1, 1], add=sources[1], resume=state).readers(4, state, **by_first_row))
    assert sorted(done + trained(rest)) == trained(train(fresh.readers(4, **by_first_row)))
    assert "window" in options or set(range(100, 120)) <= set(trained(rest[:1]))


def test_frequent_changes_of_nodes_do_not_starve_a_rare_dataset(tmp_path):
    datasets = [write_index(tmp_path, number, [100] * 6) for number in range(2)]
    run, drawn = Simulation(tmp_path, True, *datasets, nodes=2, weights=[19, 1]), Counter()
    for change in range(20):
        drawn += run.by_dataset(
            flat(run.train(1, 5 / (run.planned.remaining_samples or 1200) * len(run.manifest.nodes)).values())
        )
        run.change(nodes=3 - change % 2)
    assert drawn[1] == pytest.approx(drawn.total() / 20, abs=3)


def test_the_manifest_does_not_grow_with_the_samples(tmp_path):
    sizes = []
    for rows in (120, 120_000):
        (folder := tmp_path / str(rows)).mkdir()
        run = Simulation(folder, True, write_index(folder, 0, [rows] * 12), nodes=4)
        for nodes in (3, 5, 2):
            run.train(rows // 20, 0.1)
            run.change(nodes=nodes)
        sizes.append(len(run.path.read_bytes().translate(None, b"0123456789")))
    assert sizes[1] < 1.05 * sizes[0]


def test_a_continued_reader_goes_to_spawned_workers(mix):
    _, state = advance(mix, None, 6)
    reader = mix.replan([1, 1], weights=[1, 1], resume=state).readers(4, state)[0]
    expected = reader.batch(1, 3)
    assert pickle.loads(pickle.dumps(reader)).batch(1, 3) == expected


@pytest.mark.parametrize("change", [None, {}, {"skip_steps": 2}], ids=["no plan", "lost node", "and a skip"])
@pytest.mark.parametrize("batch_size", [4, 7])
def test_batch_and_seek_find_the_steps_that_follow_a_state(data, tmp_path, change, batch_size):
    run = Run.start(tmp_path, [data / "web"], [1, 1, 1])
    train(readers := run.readers(4, remainder="even"), 5)
    state = saved(readers)
    if change is not None:
        run = run.replan([1] * 5, lost=1, resume=state, **change)
    reader = run.readers(batch_size, state, remainder="even")[1]
    first, delivered = reader.batch(0, 5), list(reader)
    assert first == delivered[0]
    assert [reader.batch(0, 5 + number) for number in range(len(delivered))] == delivered
    reader.seek(0, 7)
    assert list(reader) == delivered[2:]


class TestWithACache:
    @pytest.mark.slow
    def test_a_change_fetches_each_unread_shard_once_and_none_that_was_read(self, tmp_path, monkeypatch):
        old = caches.planned(tmp_path, caches.resharded(tmp_path, 96), share=0.45, nodes=3)
        running = caches.readers(old, tmp_path / "old", 4)
        done, state = trained(train(running, 32)), saved(running)
        new = shardtool.plan(previous=old.manifest, output=tmp_path / "new.json", nodes=2, lost=1, resume=state)
        fetches, rest = caches.counting_fetches(monkeypatch, tmp_path / "empty"), []
        for reader in caches.readers(new, tmp_path / "empty", 4, remainder="keep"):
            reader.load_state_dict(state)
            rest += trained([reader])
        assert sorted(done + rest) == list(range(768))
        assert fetches.total() <= 96 // 2 + 3 * old.block_shards[0] + 2 * new.block_shards[0]

    @pytest.mark.slow
    def test_added_data_shares_the_old_cache_and_a_paused_dataset_is_not_fetched(self, tmp_path, monkeypatch):
        first, second, third = (caches.resharded(tmp_path, 32, first=1000 * n) for n in range(3))
        old = shardtool.plan(first, second, weights=[1, 1], output=tmp_path / "old.json", nodes=1, cache="200kB")
        (reader,) = caches.readers(old, tmp_path, 4)
        train([reader], 60)
        state = reader.state_dict()
        del reader
        caches.settle()
        new = shardtool.plan(previous=old.manifest, output=old.manifest, add=third, weights=[0, 1, 1], resume=state)
        fetches = caches.counting_fetches(monkeypatch, tmp_path)
        with caches.Watch(tmp_path / "node-0") as watch:
            (reader,) = caches.readers(new, tmp_path, 4)
            reader.load_state_dict(state)
            assert min(trained([reader])) >= 1000
        assert 0 < watch.peak <= 200_000
        assert not [url for url in fetches if url.startswith(first)]


class TestARestartScript:
    def restart(self, *options):
        return command_line.invoke("plan", "--from", "m.json", "-o", "m.json", "--resume", "state.json", *options)

    @pytest.fixture
    def folder(self, data, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        run = Run.start(tmp_path, [data / "web", data / "code"], [1, 1, 1], weights=[2, 1])
        shardtool.plan(previous=run.manifest, output=tmp_path / "m.json")
        (tmp_path / "state.json").write_text(json.dumps(advance(run, None, 6)[1]))
        return tmp_path

    def test_with_nothing_changed_writes_the_same_manifest(self, folder):
        before = (folder / "m.json").read_bytes()
        assert "old states still load" in self.restart().stdout
        assert (folder / "m.json").read_bytes() == before

    def test_can_be_run_twice_and_shows_the_mix_and_its_history(self, folder, data):
        options = "--nodes", 2, "--lost", 1, "--add", data / "math", "--weights", "0,3,1"
        shown = self.restart(*options).stdout
        once = (folder / "m.json").read_bytes()
        self.restart(*options)
        assert (folder / "m.json").read_bytes() == once
        for text in shown, command_line.invoke("inspect", "m.json").stdout:
            rows = [line.split() for line in text.splitlines()]
            assert ["web", "paused", "240", "0.00", "48", "0.20"] in rows
            assert ["code", "75%", "120", "2.62", "24", "0.20"] in rows
            assert ["math", "25%", "60", "1.75", "0", "0.00"] in rows
            assert (
                "Change 1, in epoch 0, after 72 samples: lost node 1; 3 ranks on 3 nodes to 2 ranks on 2 nodes; "
                "added math; weights 0.667,0.333 to 0,0.75,0.25."
            ) in text

    def test_takes_the_folder_of_a_trainers_checkpoint(self, folder):
        (folder / "checkpoint-6").mkdir()
        (folder / "state.json").rename(folder / "checkpoint-6/shardtool_state.json")
        planned = shardtool.plan(
            previous=folder / "m.json", output=folder / "n.json", nodes=2, resume=folder / "checkpoint-6"
        )
        assert planned.remaining_samples == 360 - 72


class TestRefusals:
    def test_an_outdated_state_names_the_manifest_that_it_belongs_to(self, mix):
        runs, states = [mix], [advance(mix, None, 2)[1]]
        for weights in ([1, 1], [2, 1], [1, 1]):  # The same weights come back, in another place of the passes.
            runs.append(runs[-1].replan([1, 1, 1], weights=weights, resume=states[-1]))
            states.append(advance(runs[-1], states[-1], 2)[1])
        for number, (run, state) in enumerate(zip(runs[:2], states, strict=False), 1):
            cause = f"is from before change {number} of .* belongs to {run.manifest}"
            if number > 1:  # A manifest of so few shards lists only its first and latest changes.
                cause = "If it is from before one of its changes, save it as state.json and run: shardtool plan"
            with pytest.raises(shardtool.Error, match=cause):
                runs[-1].readers(4, state)
            successor = Path(runs[number].manifest)
            for copy in Path(run.manifest), *successor.parent.glob("manifest.*.json"):
                copy.unlink()
            with pytest.raises(shardtool.Error, match=f"belongs to {run.manifest}, an earlier plan .* that is gone"):
                runs[-1].replan([1, 1], resume=state)

    def test_data_that_is_there_already_even_as_a_copy(self, mix, data, tmp_path):
        with pytest.raises(shardtool.Error, match=r"copy/shards/.* is in .* already, as part of .*code.*Leave it out"):
            mix.replan([1, 1, 1], add=shutil.copytree(data / "code", tmp_path / "copy"), weights=[1, 1, 1])

    @pytest.mark.parametrize("weights", [None, [1, 1]])
    def test_an_added_dataset_without_its_weight(self, mix, data, weights):
        with pytest.raises(shardtool.Error, match="each of the 3 datasets, in this order: web, code, math"):
            mix.replan([1, 1, 1], add=data / "math", weights=weights)

    @pytest.mark.parametrize("weights", ["0,0", "1,-1", "1,x"])
    def test_weights_that_leave_nothing_to_read(self, mix, weights):
        with pytest.raises(shardtool.Error, match="or 0 to pause some of the datasets"):
            mix.replan([1, 1, 1], weights=weights)

    def test_new_weights_without_a_state_say_that_all_starts_again(self, mix):
        done = command_line.invoke("plan", "--from", mix.manifest, "-o", mix.root / "new.json", "--weights", "1,1")
        assert "every dataset starts again" in done.stdout
