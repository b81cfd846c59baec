"""No hash sees all that a --map function reads, so its earlier results are used only if the user vouches for them."""

import os
import shutil

import pytest

import shardtool
from tests.failures.stops import KILL, Forked, at_every_step, signal_before_publishing
from tests.support.data import contents, flat, make_source, read_shards


def stamp(sample):
    return {"id": sample["id"], "setting": os.environ["SETTING"]}


@pytest.fixture
def reshard(tmp_path, monkeypatch):
    source = make_source(tmp_path / "raw", [8, 8], "jsonl")

    def run(setting, **options):
        monkeypatch.setenv("SETTING", setting)
        return shardtool.reshard(source, tmp_path / "out", world_size=2, jobs=1, map=stamp, **options)

    return run


def settings_in(result):
    datasets = result.splits.values() or [result]
    return [sample["setting"] for each in datasets for sample in flat(read_shards(each.dataset))]


def test_a_finished_run_is_neither_trusted_nor_replaced_unasked(reshard, tmp_path):
    reshard("old")
    before = contents(tmp_path / "out")
    with pytest.raises(shardtool.Error, match="Pass --overwrite to start afresh, or --accept same-map"):
        reshard("new")
    assert reshard("old", accept=["same-map"]).rounds == 0 and contents(tmp_path / "out") == before
    assert settings_in(reshard("new", overwrite=True)) == ["new"] * 16


@pytest.mark.parametrize("options", [{}, {"split": "a=0.5,b=0.5"}], ids=["plain", "split"])
@pytest.mark.slow
def test_after_a_kill_and_an_edit_no_old_result_survives(reshard, tmp_path, options, thorough):
    def start_over():
        shutil.rmtree(tmp_path / "out", ignore_errors=True)

    for step in at_every_step(lambda: reshard("old", **options), KILL, start_over, thorough, stride=2):
        try:
            result = reshard("new", **options)
        except shardtool.Error as refusal:
            assert "--accept same-map" in str(refusal)
            result = reshard("new", overwrite=True, **options)
        assert settings_in(result) == ["new"] * 16, step


def test_a_spill_that_outlives_its_destination_is_not_used(reshard, tmp_path):
    def killed():
        signal_before_publishing("shard-00001.jsonl")
        reshard("old", spill=tmp_path / "spill")

    assert Forked(killed).outcome() == KILL and list((tmp_path / "spill").rglob("*.done"))
    shutil.rmtree(tmp_path / "out")
    assert settings_in(reshard("new", spill=tmp_path / "spill")) == ["new"] * 16
