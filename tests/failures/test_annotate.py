"""`annotate` when it is stopped, or runs beside another."""

import functools
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardtool
from shardtool.annotating import publishing
from tests.annotating.support import by_id, dataset, index_of, work_left
from tests.failures.stops import CTRL_C, FULL_DISK, KILL, Forked, at_every_step, signal_before_publishing, stamps
from tests.support.cases import sampled
from tests.support.data import contents, make_source, write_table


def double(sample):
    return {"x": 2 * sample["id"]}


@sampled(("way", "how"), [(KILL, "join"), (KILL, "map"), (CTRL_C, "map"), (FULL_DISK, "join")], one_in=4)
def test_a_rerun_gives_the_bytes_of_an_unbroken_run(tmp_path, way, how, thorough):
    fresh, ds = dataset(tmp_path, shards=2), tmp_path / "copy"
    table = write_table(tmp_path / "t.parquet", {"id": range(40), "x": range(40)})
    options = {"join": table, "on": "id"} if how == "join" else {"map": double, "accept": "same-map"}

    def prepare():
        shutil.rmtree(ds, ignore_errors=True)
        shutil.copytree(fresh, ds)

    prepare()
    shardtool.annotate(ds, **options)
    whole = contents(ds)
    for step in at_every_step(lambda: shardtool.annotate(ds, **options), way, prepare, thorough):
        assert (ds / "index.json").read_bytes() in (whole["index.json"], (fresh / "index.json").read_bytes())
        shardtool.annotate(ds, **options)
        assert contents(ds) == whole, step


def killed_before(name, function):
    assert Forked(lambda: (signal_before_publishing(name, signal.SIGKILL), function())).outcome() == KILL


def test_finished_shards_are_kept_only_on_the_users_word(tmp_path):
    ds, calls = dataset(tmp_path), tmp_path / "calls"

    def counted(sample):
        with open(calls, "a") as file:
            file.write(".")
        return double(sample)

    killed_before("00002.annotation", lambda: shardtool.annotate(ds, map=counted))
    finished = stamps(ds / "annotations", "*[0-9a-f]/0*.annotation")
    with pytest.raises(shardtool.Error, match="--overwrite to start afresh, or --accept same-map"):
        shardtool.annotate(ds, map=counted)
    shardtool.annotate(ds, map=counted, accept="same-map")
    assert len(calls.read_text()) == 40 and by_id(ds, "x") == {n: 2 * n for n in range(40)}
    assert len(finished) == 2 and finished.items() <= stamps(ds / "annotations", "*[0-9a-f]/0*.annotation").items()


def test_another_table_or_function_starts_afresh(tmp_path):
    ds, table = dataset(tmp_path), tmp_path / "t.parquet"
    write_table(table, {"id": range(40), "x": [1] * 40})
    killed_before("00002.annotation", lambda: shardtool.annotate(ds, join=table, on="id"))
    write_table(table, {"id": range(40), "x": [2] * 40})
    shardtool.annotate(ds, join=table, on="id")
    killed_before("00002.annotation", lambda: shardtool.annotate(ds, map=lambda _: {"y": 1}))
    shardtool.annotate(ds, map=lambda _: {"y": 2}, accept="same-map")
    assert {*by_id(ds, "x").values(), *by_id(ds, "y").values()} == {2}


def test_a_killed_command_does_not_hold_up_others_for_ever(tmp_path, monkeypatch):
    ds = dataset(tmp_path)
    killed_before("index.json", lambda: shardtool.annotate(ds, map=double))
    monkeypatch.setattr(publishing, "_DEAD_AFTER_SECONDS", 0)
    shardtool.annotate(ds, map=lambda _: {"y": 1})
    shardtool.annotate(ds, map=double, accept="same-map")
    assert [each.columns for each in index_of(ds)[0].annotations] == [["y"], ["x"]] and not work_left(ds)


@pytest.mark.slow
def test_commands_at_once_lose_no_column(tmp_path):
    ds = dataset(tmp_path)
    runs = [Forked(functools.partial(shardtool.annotate, ds, map=lambda _, n=n: {f"c{n}": n})) for n in range(6)]
    assert [list(run.outcome().columns) for run in runs] == [[f"c{n}"] for n in range(6)]
    assert sorted(name for each in index_of(ds)[0].annotations for name in each.columns) == [f"c{n}" for n in range(6)]
    assert not work_left(ds)


@pytest.mark.slow
def test_on_s3_too(tmp_path, s3):
    url = s3.new_bucket()
    write_table(tmp_path / "t.parquet", {"id": range(40), "a": range(40), "b": range(40)})
    dataset(tmp_path, shards=2)
    s3.upload(tmp_path, url)

    def join(column):
        return shardtool.annotate(f"{url}/ds", join=f"{url}/t.parquet", on="id", columns=column)

    with ThreadPoolExecutor() as threads:
        list(threads.map(join, "ab"))
    assert [each.spread.most for each in shardtool.inspect(f"{url}/ds").annotations.values()] == [39, 39]
    assert not shardtool.verify(f"{url}/ds").problems and not s3.contents(f"{url}/ds/annotations/.work")


def test_a_local_index_of_remote_files_has_local_annotations(tmp_path, s3):
    url, index = s3.new_bucket(), tmp_path / "meta/index.json"
    s3.upload(make_source(tmp_path / "raw", (3, 4)), url)
    shardtool.inspect(url, save_index=index)
    shardtool.annotate(index, map=double)
    shardtool.plan(index, output=tmp_path / "m.json", world_size=1)
    shardtool.stage(tmp_path / "m.json", to=tmp_path / "nvme")
    (batch,) = shardtool.Reader(tmp_path / "m.json", local=tmp_path / "nvme", batch_size=7)
    assert {each["id"]: each["x"] for each in batch} == {n: 2 * n for n in range(7)}
