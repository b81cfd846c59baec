"""No copy of the data lets in anyone whom its source, or the file that it replaces, keeps out."""

import os
import stat

import pytest

import shardtool
from tests.failures.stops import KILL, Forked, signal_before_publishing
from tests.support.data import FORMATS, files_in, make_source
from tests.support.trees import tree, zipped


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    """Of the files that hold data. A cache's `locks` holds only the count of its bytes, which all its users share."""
    files = (path for path in files_in(folder) if path.name != "locks" and "users" not in path.parts)
    return {stat.S_IMODE(path.stat().st_mode) for path in files if path.stat().st_size}


def restrict(folder, mode=0o600):
    for path in files_in(folder):
        path.chmod(mode)
    return folder


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("mode", "granted"), [(0o600, 0o600), (0o440, 0o640), (0o777, 0o644)])
def test_the_whole_way_from_source_to_disk(tmp_path, format, mode, granted):
    source = restrict(make_source(tmp_path / "raw", [9], format), mode)
    jobs = 2 if (format, mode) == ("parquet", 0o440) else 1  # Workers get the mode in one way for every format.
    made = shardtool.reshard(source, tmp_path / "even", nodes=1, jobs=jobs)
    shardtool.stage(made.manifest, to=tmp_path / "staged")
    cached = shardtool.plan(made.dataset, output=tmp_path / "cached.json", nodes=1, cache="1MB")
    list(shardtool.Reader(cached.manifest, local=tmp_path / "cached", batch_size=3))
    shardtool.inspect(made.dataset, html=tmp_path / "page/index.html")
    folders = ["even", "staged/shards", "cached/cache", "page"]
    assert {name: modes(tmp_path / name) for name in folders} == {name: {granted} for name in folders}


def test_loose_files_archives_and_embedded_media(tmp_path):
    tree(tmp_path / "loose", "cat/0.jpg", "dog/1.jpg").joinpath("dog/1.jpg").chmod(0o600)
    zipped(tmp_path / "all.zip", ["cat/0.jpg", "dog/1.jpg"]).chmod(0o600)
    (tmp_path / "table.jsonl").write_text('{"picture": "loose/dog/1.jpg"}\n')
    for source, options in ("loose", {}), ("all.zip", {}), ("table.jsonl", {"embed": "picture"}):
        shardtool.reshard(tmp_path / source, tmp_path / f"of-{source}", nodes=1, **options)
        assert modes(tmp_path / f"of-{source}") == {0o600}, source


def test_the_spill(tmp_path):
    def killed():
        signal_before_publishing("shard-00000.parquet")
        shardtool.reshard(source, tmp_path / "even", nodes=1, jobs=1, spill=tmp_path / "spill")

    source = restrict(make_source(tmp_path / "raw", [9]))
    assert Forked(killed).outcome() == KILL
    assert modes(tmp_path / "spill") == modes(tmp_path / "even") == {0o600}


@pytest.mark.parametrize("split", [None, "a=0.5,b=0.5"])
def test_what_is_replaced(tmp_path, split):
    source, out = make_source(tmp_path / "raw", [20]), tmp_path / "out"
    made = shardtool.reshard(source, out / "even", nodes=1, split=split)
    shardtool.plan(previous=made.manifest, output=out / "run.json")
    shardtool.stage(made.manifest, to=out / "staged")
    assert modes(out) == {0o644}
    restrict(out / "staged")
    next(out.glob("staged/shards/*.rows")).write_bytes(b"cut")
    assert shardtool.stage(made.manifest, to=out / "staged").fetched_shards == 1
    restrict(out / "even")
    (out / "run.json").chmod(0o600)
    shardtool.plan(previous=out / "run.json", output=out / "run.json", nodes=2)
    shardtool.reshard(source, out / "even", nodes=2, split=split, overwrite=True)
    assert modes(out) == {0o600}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_another_group_gains_nothing(tmp_path):
    source = restrict(make_source(tmp_path / "raw", [9]), 0o640)
    os.chown(source / "part-0.parquet", -1, 4321)
    shardtool.reshard(source, tmp_path / "even", nodes=1)
    assert modes(tmp_path / "even") == {0o600}
    (shared := tmp_path / "shared").mkdir()
    os.chown(shared, -1, 4321)
    shared.chmod(0o2775)
    shardtool.reshard(source, shared / "even", nodes=1)
    assert modes(shared) == {0o640}
