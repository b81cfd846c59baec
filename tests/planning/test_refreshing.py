"""--refresh, on real files."""

import json
import os
import shutil
from collections import Counter

import pyarrow as pa
import pytest
from msgspec.structs import replace

import shardtool
from shardtool.documents import codec
from shardtool.documents.staged import StagedFolder
from shardtool.storage import Storage
from tests.history.simulation import SHARD_BYTES, Simulation, as_released, manifest_at, write_index
from tests.support import caches
from tests.support.command_line import invoke
from tests.support.data import flat, make_source, text_of, write_table
from tests.support.elastic import Run, saved, train, trained
from tests.support.web import web_server

OLD = (30, 7, 25, 18)  # 80 samples


def appear(folder, name, ids, format="parquet"):
    """One more file like those of `make_source`."""
    made = make_source(folder.parent / "upload", [len(ids)], format, ids[0]) / f"part-0.{format}"
    (path := folder / f"{name}.{format}").parent.mkdir(exist_ok=True)
    return made.rename(path)


def refresh(path, *datasets, **options):
    return shardtool.plan(*datasets, previous=path, output=path, refresh=True, **options)


def planned(tmp_path, *datasets, **options):
    return shardtool.plan(*datasets, output=tmp_path / "plan.json", **{"nodes": 1, **options}).manifest


def paths(manifest, dataset=0):
    return [shard.path for shard in manifest_at(manifest).datasets[dataset].shards]


def unreadable(monkeypatch, files):
    """Fails the test if one of these is opened."""
    names, opening = set(map(str, files)), os.open

    def guarded(function):
        def call(*arguments, **options):
            places = (getattr(each, "url", each) for each in arguments[:2])
            assert not [each for each in places if isinstance(each, str) and each in names]
            return function(*arguments, **options)

        return call

    monkeypatch.setattr(os, "open", guarded(opening))
    monkeypatch.setattr("builtins.open", guarded(open))
    monkeypatch.setattr(Storage, "read", guarded(Storage.read))


@pytest.mark.parametrize("format", ["parquet", "tar", "jsonl"])
def test_a_run_takes_in_new_files_without_reading_or_moving_the_old(tmp_path, monkeypatch, format):
    data = make_source(tmp_path / "data", OLD, format)
    run, old = Run.start(tmp_path, [data], [2, 2]), sorted(data.iterdir())
    first = train(readers := run.readers(3), 3)
    appear(data, "a-sorts-first", range(80, 101), format), appear(data, "part-4", range(101, 120), format)
    with monkeypatch.context() as patch:
        unreadable(patch, old)
        shardtool.plan(previous=run.manifest, output=tmp_path / "unused.json", refresh=True, resume=saved(readers))
    grown = run.replan([2, 2], refresh=True, resume=saved(readers))
    assert [(each.shards, each.samples) for each in grown.planned.refreshed] == [(2, 40)]
    assert paths(grown.manifest)[4:] == [f"a-sorts-first.{format}", f"part-4.{format}"]
    assert grown.planned.history[-1].changes == ["took in 2 shards"]
    new_bytes = sum(path.stat().st_size for path in set(data.iterdir()) - set(old))
    assert grown.planned.moved_bytes <= 2 * new_bytes
    readers = grown.readers(3, saved(readers))
    assert trained(first + train(readers)) == list(range(120))
    assert trained(train(readers)) == list(range(120))


def test_without_a_state_the_run_starts_again_and_a_day_without_files_changes_nothing(tmp_path):
    data = make_source(tmp_path / "data", OLD)
    path = planned(tmp_path, data)
    before = (tmp_path / "plan.json").read_bytes()
    assert "data has no new files." in invoke("plan", "--from", path, "-o", path, "--refresh").stdout
    (data / "README.md").write_text("About the data")
    write_table(data / "empty.parquet", {"id": pa.array([], pa.int64())})
    assert refresh(path).keeps_order and (tmp_path / "plan.json").read_bytes() == before
    appear(data, "part-4", range(80, 90))
    screen = invoke("plan", "--from", path, "-o", path, "--refresh").stdout
    assert "data has 1 new shard, with 10 samples." in screen and "every dataset starts again" in screen
    assert manifest_at(path).lengths == [90]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("released", [False, True])
def test_the_later_datasets_of_a_mix_go_on_and_earlier_steps_can_be_traced(tmp_path, shuffle, released):
    first, second = make_source(tmp_path / "a", OLD), make_source(tmp_path / "b", OLD, first=100)
    run = Run.start(tmp_path, [first, second], [1, 1])
    if released:
        as_released(run.manifest)
        run = Run(run.root, run.planned, run.folders)
    before = train(readers := run.readers(4, shuffle=shuffle), 9)
    appear(first, "part-4", range(80, 100))
    run = run.replan([1, 1, 1], refresh=True, resume=saved(readers))
    assert trained(before + train(run.readers(4, saved(readers), shuffle=shuffle))) == list(range(180))
    for step in range(9):
        sample = next(each["id"] for rank in before[::-1] for each in rank[step][::-1])
        (found,) = shardtool.inspect(run.manifest, epoch=0, batch_size=4, find=f"id = {sample}").found
        assert (found.step, found.rank) == (step, 1)


@pytest.mark.parametrize("mix", [{"weights": [1, 1]}, {"weights": [1, 1], "samples": 200}])
def test_in_a_weighted_mix_new_files_join_the_pass_that_is_under_way(tmp_path, mix):
    datasets = make_source(tmp_path / "a", OLD), make_source(tmp_path / "b", [50, 50], first=100)
    run = Run.start(tmp_path, datasets, [2], **mix)
    before = train(readers := run.readers(5), 6)
    appear(datasets[0], "part-4", range(80, 100))
    run = run.replan([2], refresh=True, resume=saved(readers))
    assert trained(before + train(run.readers(5, saved(readers)))) == list(range(200))


@pytest.mark.parametrize(
    ("options", "times", "reads_old"),
    [
        ({"where": "id % 3 > 0"}, lambda n: n % 3 > 0, False),
        ({"where": "id < 50"}, lambda n: n < 50, False),
        ({"where": "id < 95", "exclude": "id % 10 = 3"}, lambda n: n < 95 and n % 10 != 3, False),
        ({"exclude": "id = 85"}, lambda n: n != 85, False),
        ({"repeat": "id % 3"}, lambda n: n % 3, False),
        ({"length": "id + 1", "bucket_by": "id // 45"}, lambda n: 1, False),
        ({"balance_by": "id % 2", "exclude": "id = 7"}, lambda n: n != 7, True),
    ],
)
def test_the_plans_expressions_apply_to_the_new_files(tmp_path, monkeypatch, options, times, reads_old):
    data = make_source(tmp_path / "data", OLD)
    run, old = Run.start(tmp_path, [data], [2], **options), list(data.iterdir())
    before = train(readers := run.readers(4), 3)
    state = saved(readers)
    for day in range(2):
        appear(data, f"part-{4 + day}", range(80 + 10 * day, 90 + 10 * day))
        with monkeypatch.context() as patch:
            unreadable(patch, [] if reads_old else old)
            refresh(run.manifest, resume=state)
    run = Run(run.root, run.planned, run.folders)
    after = train(run.readers(4, state))
    assert Counter(trained(before + after)) == +Counter({n: int(times(n)) for n in range(100)})
    if buckets := manifest_at(run.manifest).buckets:
        assert buckets.longest == 100 and sum(buckets.samples) == 100
        assert buckets.values == [("0", 45), ("1", 45), ("2", 10)]
        assert all(len({sample["id"] // 45 for sample in batch}) == 1 for batch in flat(after))


@pytest.mark.parametrize("weights", [None, [1, 1]])
def test_selections_change_before_and_with_a_refresh_and_the_run_goes_back(tmp_path, weights):
    first, second = make_source(tmp_path / "a", OLD), make_source(tmp_path / "b", OLD, first=100)
    run = Run.start(tmp_path, [first, second], [2], weights=weights)
    batches = train(readers := run.readers(2), 6)
    for day, where in enumerate(["id % 4 > 0", None, "id % 5 > 0", ""]):
        appear(first, f"part-{4 + day}", range(80 + 5 * day, 85 + 5 * day))
        appear(second, f"part-{4 + day}", range(180 + 5 * day, 185 + 5 * day))
        state = saved(readers)
        if day == 3:  # These steps are lost, and the state belongs to an earlier plan.
            run = run.replan([2], refresh=True, resume=state)
            train(readers := run.readers(2, state), 3)
            run = run.replan([1, 1], resume=saved(readers))
        run = run.replan([2], refresh=True, resume=state, where=where)
        batches += (latest := train(readers := run.readers(2, state), 4))
        sample = latest[1][0][0]["id"]
        (found,) = shardtool.inspect(run.manifest, epoch=0, batch_size=2, find=f"id = {sample}").found[:1]
        assert (found.step, found.rank) == (6 + 4 * day, 1)
    readers = run.readers(2, saved(readers))
    read = trained(batches + train(readers) + (train(readers, 10) if weights else []))
    assert set(read) == set(range(200)) and (weights or len(read) == 200)
    assert len(set(trained(batches))) == len(trained(batches))
    sample = batches[0][2][0]["id"] if batches[0][2][0]["id"] >= 100 else batches[0][2][1]["id"]
    assert shardtool.inspect(run.manifest, epoch=0, batch_size=2, find=f"id = {sample}").found[0].step == 2


def test_a_cache_fetches_only_the_new_files(tmp_path, monkeypatch):
    data = make_source(tmp_path / "data", OLD, "jsonl")
    plan = shardtool.plan(data, output=tmp_path / "plan.json", world_size=2, cache="1MB")
    before = train(readers := caches.readers(plan, tmp_path, 4), 3)
    state = saved(readers)
    del readers
    caches.settle()
    appear(data, "part-4", range(80, 90), "jsonl")
    fetches = caches.counting_fetches(monkeypatch, tmp_path / "node-0")
    for reader in (readers := caches.readers(refresh(plan.manifest, resume=state), tmp_path, 4)):
        reader.load_state_dict(state)
    assert trained(before + train(readers)) == list(range(90)) and fetches.total() == 1


def test_an_expression_may_name_a_column_that_only_another_dataset_has(tmp_path):
    data = make_source(tmp_path / "data", OLD)
    write_table(tmp_path / "scored" / "a.parquet", {"id": [200, 201], "score": [0, 1]})
    path = planned(tmp_path, data, tmp_path / "scored", where="coalesce(score, id % 2) > 0")
    appear(data, "part-4", range(80, 90))
    assert refresh(path).samples == 46


def test_a_budget_of_tokens_counts_the_new_files(tmp_path):
    def tokens(name, ids, length):
        write_table(tmp_path / name, {"id": ids, "input_ids": [[1] * (length + n % 2) for n in ids]})

    tokens("a/0.parquet", range(200), 4), tokens("b/0.parquet", range(1000, 1400), 9)
    run = Run.start(tmp_path, [tmp_path / "a", tmp_path / "b"], [1], tokens=4000, weights=[1, 1])
    before = train(readers := run.readers(10), 8)
    tokens("a/1.parquet", range(200, 400), 20)
    after = train(run.replan([1], refresh=True, resume=saved(readers)).readers(10, saved(readers)))
    samples = [each for each in flat(flat(before + after)) if not each["__padding__"]]
    assert len({each["id"] for each in samples}) == len(samples)
    for is_first in True, False:
        taken = sum(len(each["input_ids"]) for each in samples if (each["id"] < 1000) == is_first)
        assert taken == pytest.approx(2000, abs=40)


def test_pins_windows_and_columns_hold_for_the_new_files(tmp_path):
    data = make_source(tmp_path / "data", OLD)
    run = Run.start(tmp_path, [data], [2], pin={"*-[04].*": 1}, columns=["id"])
    windows = planned(tmp_path, data, window=3)
    appear(data, "part-4", range(80, 90))
    write_table(data / "part-5.parquet", {"id": [90, 91], "txt": ["a", "b"], "unused": [1.5, 2]})
    batches = train(run.replan([2], refresh=True).readers(4))
    assert trained(batches) == list(range(92)) and {*range(30), *range(80, 90)} <= set(trained(batches[1:]))
    assert not any("txt" in sample for sample in flat(flat(batches)))
    (data / "part-5.parquet").unlink()
    appear(data, "part-5", range(90, 92))
    grown = refresh(windows)
    assert (grown.samples, grown.short_groups) == (90 - 2 * 5, 1)


def test_thirty_refreshes_keep_the_cache_and_its_smallest_size(tmp_path):
    rows = [10] * 25
    options = {"nodes": 2, "ranks_per_node": 2}
    least = caches.least_cache(dataset := write_index(tmp_path, 0, rows, "source"), output=tmp_path / "a", **options)
    run = Simulation(tmp_path, True, dataset, cache=least + SHARD_BYTES // 5, remainder="even", **options)
    cache = StagedFolder(tmp_path).holding(run.manifest).shards  # The fifth is for the longer manifest.
    for day in range(30):
        run.train(2, steps=2)
        write_index(tmp_path, 0, rows := rows + [7 + day % 5] * (1 + day % 3), "source")
        run.change(refresh=True)
        assert StagedFolder(tmp_path).holding(run.manifest).shards == cache
    run.check_outlooks(2)
    run.train(2, 1)
    assert sorted(flat(flat(run.log.values()))) == list(range(sum(rows)))


class TestWhereItLooks:
    def test_a_pattern_is_remembered_even_if_plan_and_data_move(self, tmp_path):
        data = make_source(tmp_path / "first" / "data", OLD)
        planned(tmp_path / "first", f"{data}/part-*.parquet")
        appear(data, "part-4", range(80, 90)), appear(data, "other", range(90, 95))
        (tmp_path / "first").rename(tmp_path / "second")
        assert refresh(tmp_path / "second" / "plan.json").samples == 90

    @pytest.mark.s3
    def test_a_bucket(self, tmp_path, s3):
        data, url = make_source(tmp_path / "data", OLD, "tar"), f"{s3.new_bucket()}/raw"
        for file in data.iterdir():
            s3.upload(file, f"{url}/")
        path = planned(tmp_path, f"{url}/part-?.tar")
        s3.upload(appear(data, "part-4", range(80, 90), "tar"), f"{url}/")
        s3.upload(appear(data, "other", range(90, 95), "tar"), f"{url}/")
        assert refresh(path).samples == 90

    def test_the_web(self, tmp_path):
        data = make_source(tmp_path / "site" / "my data", OLD, "tar")
        with web_server(tmp_path / "site") as server:
            url = server.url("ranges")
            path = planned(tmp_path, f"{url}/my%20data/part-{{0..3}}.tar")
            appear(data, "part-4", range(80, 90), "tar"), appear(data, "part-5", range(90, 95), "tar")
            assert refresh(path).samples == 80
            assert refresh(path, f"{url}/my%20data/part-{{0..4}}.tar").samples == 90
            assert refresh(path, f"{url}/my%20data/*.tar").samples == 95
            server.bodies.clear()
            assert refresh(path).samples == 95 and sum(server.bodies) < 10_000

    def test_files_that_were_named_one_by_one_need_a_pattern_once(self, tmp_path):
        data = make_source(tmp_path / "data", OLD)
        path = planned(tmp_path, *sorted(data.iterdir()))
        appear(data, "part-4", range(80, 90))
        with pytest.raises(shardtool.Error, match="Name their folder, quoted pattern or saved index after --refresh"):
            refresh(path)
        with pytest.raises(shardtool.Error, match=r"part-1\.parquet is in the dataset, but not in"):
            refresh(path, f"{data}/part-[04].parquet")
        with pytest.raises(shardtool.Error, match="does not stand for one of the datasets"):
            refresh(path, data / "part-4.parquet")
        assert invoke("plan", "--from", path, "-o", path, "--refresh", f"{data}/part-{{0..4}}.parquet").exit_code == 0
        assert refresh(path).samples == 90

    def test_a_file_that_another_dataset_has_is_not_new(self, tmp_path):
        data = make_source(tmp_path / "data", OLD)
        path = planned(tmp_path, data)
        appear(data, "extra/a", range(80, 90))
        shardtool.plan(previous=path, output=path, add=data / "extra")
        appear(data, "extra/b", range(90, 95))
        assert [each.shards for each in refresh(path).refreshed] == [0, 1]

    def test_resharded_data_cannot_grow(self, tmp_path):
        even = write_index(tmp_path, 0, [5, 5])
        with pytest.raises(shardtool.Error, match="no files can appear in it"):
            refresh(planned(tmp_path, even))
        path = planned(tmp_path, even, data := make_source(tmp_path / "data", OLD), overwrite=True)
        appear(data, "part-4", range(80, 90))
        assert refresh(path).samples == 100

    def test_a_saved_index_is_followed_and_no_file_is_read(self, tmp_path, monkeypatch):
        data, index = make_source(tmp_path / "data", OLD), tmp_path / "index.json"
        shardtool.inspect(data, save_index=index)
        path = planned(tmp_path, index)
        appear(data, "a", range(80, 90))
        assert "save it again first" in invoke("plan", "--from", path, "-o", path, "--refresh").stdout
        shardtool.inspect(data, save_index=index)
        unreadable(monkeypatch, data.iterdir())
        assert refresh(path).samples == 90 and paths(path)[-1] == "a.parquet"

    def test_annotations_must_cover_the_new_files(self, tmp_path):
        data, index = make_source(tmp_path / "data", OLD), tmp_path / "index.json"
        shardtool.inspect(data, save_index=index)

        def annotate():
            shardtool.annotate(index, map=lambda sample: {"odd": sample["id"] % 2}, jobs=1)

        annotate()
        run = Run.start(tmp_path, [index], [1], where="odd = 1")
        before = train(readers := run.readers(4), 3)
        appear(data, "part-4", range(80, 90))
        shardtool.inspect(data, save_index=(index := tmp_path / "newer.json"))
        with pytest.raises(shardtool.Error, match=r"the annotation 'odd' of .*, which the new files lack"):
            refresh(run.manifest, index)
        annotate()
        refresh(run.manifest, index, resume=saved(readers))
        after = train(Run(run.root, run.planned, run.folders).readers(4, saved(readers)))
        assert trained(before + after) == list(range(1, 90, 2)) and all(each["odd"] for each in flat(flat(after)))

    def test_published_counts_save_reading_the_new_tars(self, tmp_path):
        data = make_source(tmp_path / "data", OLD, "tar")
        sizes = {f"part-{n}.tar": rows for n, rows in enumerate(OLD)}
        (data / "sizes.json").write_text(json.dumps(sizes))
        run = Run.start(tmp_path, [data], [2])
        appear(data, "part-4", range(80, 90), "tar"), appear(data, "part-5", range(90, 95), "tar")
        (data / "sizes.json").write_text(json.dumps({**sizes, "part-4.tar": 10}))
        run = run.replan([2], refresh=True)
        assert [bool(each.version) for each in manifest_at(run.manifest).datasets[0].shards] == [True] * 5 + [False]
        assert trained(train(run.readers(4))) == list(range(95))
        os.utime(data / "part-1.tar", (0, 0))
        with pytest.raises(shardtool.Error, match=r"part-1\.tar has changed since it was planned: its version"):
            refresh(run.manifest)


class TestRefusals:
    @pytest.fixture
    def data(self, tmp_path):
        return make_source(tmp_path / "data", OLD)

    @pytest.mark.parametrize(
        ("harm", "message"),
        [
            (lambda data: (data / "part-3.parquet").unlink(), r"part-3\.parquet has vanished"),
            (lambda data: appear(data, "part-1", range(200, 260)), r"part-1\.parquet has changed"),
            (lambda data: shutil.copy(data / "part-1.parquet", data / "new.parquet"), r"new\.parquet: It is a copy"),
            (lambda data: appear(data, "part-5", range(80, 90)), r"part-4\.parquet: This file seems to be missing"),
            (lambda data: appear(data, "new", range(80, 90), "jsonl"), "mixed formats"),
            (lambda data: (data / "new.parquet").write_bytes(b"PAR1 and no more"), r"new\.parquet"),
        ],
    )
    def test_files(self, tmp_path, data, harm, message):
        path = planned(tmp_path, data)
        harm(data)
        with pytest.raises(shardtool.Error, match=message):
            refresh(path)
        assert len(paths(path)) == 4

    @pytest.mark.parametrize(
        ("columns", "message"),
        [
            ({"id": ["x"], "txt": ["a"]}, "has string in the column 'id', but the dataset has int64"),
            ({"id": [1.5], "txt": ["a"]}, "has double in the column 'id', but the dataset has int64"),
            ({"id": [90], "txt": ["a"], "more": [1]}, "has a column 'more', which the dataset lacks"),
            ({"id": [90]}, "It lacks the column 'txt'. Pass --accept mixed"),
        ],
    )
    def test_schemas(self, tmp_path, data, columns, message):
        path = planned(tmp_path, data)
        write_table(data / "new.parquet", columns)
        with pytest.raises(shardtool.Error, match=rf"new\.parquet:? {message}"):
            refresh(path)

    def test_what_the_schema_can_hold_is_taken_in(self, tmp_path, data):
        run = Run.start(tmp_path, [data], [1])
        write_table(data / "a.parquet", {"txt": pa.array(["a"]).dictionary_encode(), "id": pa.array([80], pa.int8())})
        write_table(data / "b.parquet", {"id": [81]})
        samples = flat(flat(train(run.replan([1], refresh=True, accept="mixed").readers(50))))
        assert {each["id"]: each["txt"] for each in samples} == {n: text_of(n) for n in range(80)} | {80: "a", 81: None}

    def test_classes(self, tmp_path):
        def write(name, names):
            features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": names}}}}
            table = pa.table({"label": [0, 1], "name": [name] * 2}, metadata={"huggingface": json.dumps(features)})
            write_table(tmp_path / "data" / f"{name}.parquet", table)

        write("a", ["cat", "dog"])
        path = planned(tmp_path, tmp_path / "data")
        write("b", ["cat", "dog"])
        assert refresh(path).samples == 4
        write("c", ["dog", "cat"])
        with pytest.raises(shardtool.Error, match=r"c\.parquet has the labels \['dog', 'cat'\] in the column 'label'"):
            refresh(path)

    def test_records_of_another_kind(self, tmp_path):
        path = planned(tmp_path, data := make_source(tmp_path / "data", OLD, "jsonl"))
        write_table(data / "new.jsonl", {"user": ["a"], "age": [3]})
        with pytest.raises(shardtool.Error, match=r"new\.jsonl.*age, user|age, user.*new\.jsonl|new\.jsonl have age"):
            refresh(path)

    def test_csv_cells_take_the_datasets_types_and_options(self, tmp_path):
        (data := tmp_path / "data").mkdir()
        (data / "a.csv").write_text("id;code;size\n0;x;1,5\n1;y;2,5\n")
        run = Run.start(tmp_path, [data], [1], csv_options={"decimal": ","})
        (data / "b.csv").write_text("id;code;size\n2;7;3\n3;8;4,5\n")
        run = run.replan([1], refresh=True)
        rows = sorted((each["id"], each["code"], each["size"]) for each in flat(flat(train(run.readers(4)))))
        assert rows == [(0, "x", 1.5), (1, "y", 2.5), (2, "7", 3.0), (3, "8", 4.5)]
        (data / "c.csv").write_text("id;code;size\n4,5;7;3\n5;8;4\n")
        with pytest.raises(shardtool.Error, match=r"c\.csv has cells that are no int64 in the column 'id'"):
            refresh(run.manifest)

    def test_new_files_that_are_sorted_by_their_labels(self, tmp_path):
        write_table(tmp_path / "data" / "a.parquet", {"label": [n % 2 for n in range(400)]})
        path = planned(tmp_path, tmp_path / "data", nodes=2)
        write_table(tmp_path / "data" / "b.parquet", {"label": [2] * 1000 + [3] * 1000})
        with pytest.raises(shardtool.Error, match="--accept skewed"):
            refresh(path)

    def test_a_pattern_in_a_strangers_manifest_chooses_no_driver(self, tmp_path, data):
        manifest = manifest_at(path := planned(tmp_path, data))
        datasets = [replace(manifest.datasets[0], pattern="simplecache::file:///nothing")]
        (tmp_path / "plan.json").write_bytes(codec.encode(replace(manifest, datasets=datasets)))
        with pytest.raises(shardtool.Error, match="not a plain path or URL"):
            refresh(path)
