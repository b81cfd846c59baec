"""`reshard` on local disk, stopped at every write, sync, rename and removal in turn."""

import shutil

import pytest

import shardtool
from tests.failures.stops import CTRL_C, FULL_DISK, KILL, at_every_step, stamps, tree
from tests.support.cases import sampled
from tests.support.data import contents, make_source, write_table


def assert_whole_or_plainly_unfinished(folder, *datasets):
    found = contents(folder) if folder.exists() else {}
    visible = {path: data for path, data in found.items() if not path.startswith(".spill/")}
    if "index.json" in visible:
        assert visible in datasets
    elif "manifest.json" in visible:
        assert any(visible == {k: v for k, v in each.items() if k != "index.json"} for each in datasets)
    else:
        assert any(visible.items() <= each.items() for each in datasets)


@pytest.mark.parametrize(("way", "format"), [(KILL, "tar"), (CTRL_C, "arrow"), (FULL_DISK, "parquet")])
def test_a_rerun_gives_the_bytes_of_an_unbroken_run_and_keeps_finished_shards(tmp_path, way, format, thorough):
    source, out = make_source(tmp_path / "raw", (20, 9), format), tmp_path / "out"
    before = tree(source)

    def reshard(to=out, **options):
        return shardtool.reshard(source, to, world_size=2, jobs=1, **options)

    reshard(tmp_path / "whole")
    for step in at_every_step(reshard, way, lambda: shutil.rmtree(out, ignore_errors=True), thorough):
        assert_whole_or_plainly_unfinished(out, contents(tmp_path / "whole"))
        finished = stamps(out / "shards")
        result = reshard(memory=["1GB", "200kB"][step % 2])
        assert tree(out) == tree(tmp_path / "whole"), step
        assert finished.items() <= stamps(out / "shards").items(), step
        assert result.reused_shards == len(finished)
    assert tree(source) == before


def test_groups_and_a_spill_elsewhere_survive_a_kill_too(tmp_path, thorough):
    source = write_table(tmp_path / "raw" / "a.parquet", {"id": range(40), "user": [n // 5 for n in range(40)]})
    out, spill = tmp_path / "out", tmp_path / "scratch"
    spill.mkdir()
    (spill / "mine.run").write_text("not shardtool's")

    def reshard(to=out):
        return shardtool.reshard(source, to, world_size=2, jobs=1, group_by="user", spill=spill)

    reshard(tmp_path / "whole")
    for step in at_every_step(reshard, KILL, lambda: shutil.rmtree(out, ignore_errors=True), thorough):
        reshard()
        assert tree(out) == tree(tmp_path / "whole"), step
        assert list(tree(spill)) == ["mine.run"], step


def test_a_killed_overwrite_never_mixes_two_datasets(tmp_path, thorough):
    source, out = make_source(tmp_path / "raw", (24,), "tar"), tmp_path / "out"  # all shards have one size

    def reshard(to=out, seed=1):
        return shardtool.reshard(source, to, world_size=2, jobs=1, seed=seed, overwrite=True)

    def restore():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out)

    reshard(tmp_path / "old", seed=0)
    reshard(tmp_path / "new")
    for step in at_every_step(reshard, KILL, restore, thorough):
        assert_whole_or_plainly_unfinished(out, contents(tmp_path / "old"), contents(tmp_path / "new"))
        name, seed = [("new", 1), ("old", 0)][step % 2]  # the user may also go back
        reshard(seed=seed)
        assert tree(out) == tree(tmp_path / name), step


def test_a_killed_overwrite_of_the_same_job_still_replaces_a_damaged_shard(tmp_path, thorough):
    source, out = make_source(tmp_path / "raw", (24,), "tar"), tmp_path / "out"
    shard = out / "shards" / "shard-00001.tar"

    def reshard():
        return shardtool.reshard(source, out, world_size=2, jobs=1, overwrite=True)

    reshard()
    whole = tree(out)
    for step in at_every_step(reshard, KILL, lambda: shard.write_bytes(bytes(shard.stat().st_size)), thorough):
        reshard()
        assert tree(out) == whole, step


@sampled("way", [KILL, CTRL_C, FULL_DISK], one_in=3)
def test_a_stopped_overwrite_leaves_the_old_dataset_or_every_shard_of_the_new(tmp_path, way, thorough):
    source = write_table(tmp_path / "raw" / "a.parquet", {"id": range(40), "user": [n // 5 for n in range(40)]})
    out = tmp_path / "out"

    def reshard(to=out, seed=1):
        return shardtool.reshard(source, to, world_size=2, jobs=1, group_by="user", seed=seed, overwrite=True)

    def restore():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out)

    reshard(tmp_path / "old", seed=0)
    reshard(tmp_path / "new")
    for step in at_every_step(reshard, way, restore, thorough):
        is_whole = any(contents(tmp_path / name).items() <= contents(out).items() for name in ("old", "new"))
        reused = reshard().reused_shards
        assert is_whole or reused == 2, step
        assert tree(out) == tree(tmp_path / "new"), step


def test_annotations_that_come_along_survive_a_killed_overwrite(tmp_path, thorough):
    source, out = tmp_path / "first", tmp_path / "out"
    shardtool.reshard(make_source(tmp_path / "raw", (9,), "jsonl"), source, world_size=1)
    shardtool.annotate(source, map=lambda sample: {"score": sample["id"]})

    def reshard(to=out, seed=1):
        return shardtool.reshard(source, to, world_size=1, jobs=1, seed=seed, overwrite=True)

    def restore():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out)

    reshard(tmp_path / "old", seed=0)
    shardtool.annotate(tmp_path / "old", map=lambda sample: {"later": 1})
    reshard(tmp_path / "new")
    for step in at_every_step(reshard, KILL, restore, thorough):
        is_whole = any(contents(tmp_path / name).items() <= contents(out).items() for name in ("old", "new"))
        assert reshard().reused_shards == 1 or is_whole, step
        assert tree(out) == tree(tmp_path / "new"), step


def test_a_killed_repair_harms_nothing_that_was_there(tmp_path, thorough):
    source, out = make_source(tmp_path / "raw", (24,), "tar"), tmp_path / "out"
    lost = out / "shards" / "shard-00001.tar"

    def reshard():
        return shardtool.reshard(source, out, world_size=3, jobs=1)

    reshard()
    whole = tree(out)
    others = {name: stamp for name, stamp in stamps(out, "**/*.*").items() if name != lost.name}
    for step in at_every_step(reshard, KILL, lost.unlink, thorough):
        assert others.items() <= stamps(out, "**/*.*").items(), step
        reshard()
        assert tree(out) == whole, step
