"""What `reshard` may and may not do to the folder that it is given."""

import os
import signal
from pathlib import Path

import pytest

import shardtool
from shardtool.documents import codec
from shardtool.formats.tables import writing
from shardtool.resharding import destination
from shardtool.resharding.destination import Job
from tests.failures.stops import KILL, Forked, signal_before_publishing, stamps, tree
from tests.support.data import make_source, write_table


@pytest.fixture
def source(tmp_path):
    return make_source(tmp_path / "raw", (20, 9, 11), "tar")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def reshard(*locations, **options):
    return shardtool.reshard(*locations, **{"world_size": 4, "jobs": 1, **options})


def until_third_shard(source, out, then=signal.SIGKILL, **options):
    def stopped():
        signal_before_publishing("/shards/shard-00002", then)
        return reshard(source, out, **options)

    return Forked(stopped)


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("other", [{"seed": 1}, {"world_size": 2}, {"shards": 8}, {"format": "parquet"}, {}], ids=str)
def test_other_options_or_inputs_are_refused_unless_overwriting(source, out, tmp_path, finished, other):
    reshard(source, out) if finished else until_third_shard(source, out).outcome()
    if not other:
        make_source(source, (20,), "tar", first=100)  # the same name and size
    before = tree(out)
    with pytest.raises(shardtool.Error, match=r"from other inputs or options.*--overwrite"):
        reshard(source, out, **other)
    assert tree(out) == before
    reshard(source, out, overwrite=True, **other)
    reshard(source, tmp_path / "fresh", **other)
    assert tree(out) == tree(tmp_path / "fresh")


@pytest.mark.parametrize("name", ["notes.txt", "shards/shard-00000.tar", "index.json", "manifest.json", "a/b.tar"])
def test_a_folder_that_holds_something_else_is_refused(source, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    before = tree(out)
    for overwrite in [False] if name in ("notes.txt", "a/b.tar") else [False, True]:
        with pytest.raises(shardtool.Error, match=f"already holds {name}, which reshard did not write"):
            reshard(source, out, overwrite=overwrite)
    assert tree(out) == before


def test_a_file_is_no_destination(source, out):
    out.write_text("mine")
    with pytest.raises(shardtool.Error, match="is a file, but DST must be a folder"):
        reshard(source, out, overwrite=True)
    assert out.read_text() == "mine"


def test_overwrite_removes_only_what_shardtool_wrote(source, out):
    reshard(source, out, shards=8)
    mine = ["notes.txt", "shards/README", ".spill/keep.run", "val/index.json", "val/shards/shard-00007.tar"]
    for name in mine:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("mine")
    reshard(source, out, overwrite=True)
    assert [(out / name).read_text() for name in mine] == ["mine"] * 5
    assert len(list(out.glob("shards/*.tar"))) == 4


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_bytes(b"")], ids=["missing", "emptied"])
def test_a_dataset_that_lost_its_index_can_be_overwritten(source, out, damage):
    reshard(source, out)
    whole = tree(out)
    damage(out / "index.json")
    with pytest.raises(shardtool.Error, match=r"index.json is missing, damaged.*--overwrite"):
        reshard(source, out)
    reshard(source, out, overwrite=True)
    assert tree(out) == whole


@pytest.mark.parametrize(
    "lost", ["shards/shard-00002.parquet", "shards/shard-00000.parquet", "groups/shard-00003.json", "manifest.json"]
)
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_rerun_writes_only_what_is_missing(tmp_path, out, lost, jobs):
    source = write_table(tmp_path / "raw" / "a.parquet", {"id": range(40), "user": [n // 5 for n in range(40)]})
    reshard(source, out, group_by="user")
    whole, before = tree(out), stamps(out, "**/*.*")
    (out / lost).unlink()
    assert reshard(source, out, group_by="user", jobs=jobs).reused_shards == 4 - ("shard" in lost)
    assert tree(out) == whole
    rewritten = {name for name, stamp in stamps(out, "**/*.*").items() if stamp != before[name]}
    assert {name.partition(".")[0] for name in rewritten} == {Path(lost).stem}


def test_a_python_source_repairs_its_dataset_too(out):
    samples = [{"id": n} for n in range(10)]
    reshard(samples, out)
    whole = tree(out)
    os.truncate(out / "shards" / "shard-00001.parquet", 7)
    assert reshard(samples, out).reused_shards == 3
    assert tree(out) == whole


def test_a_repair_that_gives_other_bytes_lists_them(tmp_path, out, monkeypatch):
    """Another release of a library may encode the same samples differently."""
    source = make_source(tmp_path / "raw", (40,), "parquet")
    reshard(source, out)
    (out / "shards" / "shard-00001.parquet").unlink()
    index = (out / "index.json").read_bytes()
    monkeypatch.setattr(writing, "ROW_GROUP_BYTES", 50)
    assert reshard(source, out).reused_shards == 3
    assert (out / "index.json").read_bytes() != index
    assert shardtool.verify(out, against=source).problems == []


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"overwrite": True, "seed": 1, "shards": 8}], ids=str)
def test_a_source_that_changes_while_shards_are_written_costs_no_dataset(source, out, options):
    def change(progress):
        if progress.phase == "Writing":
            os.utime(source / "part-0.tar")

    reshard(source, out)
    if not options:
        (out / "shards" / "shard-00002.tar").unlink()
    before = tree(out)
    with pytest.raises(shardtool.Error, match=r"part-0.tar changed while it was being read"):
        reshard(source, out, progress=change, **options)
    assert tree(out) == before


def test_a_python_source_that_is_interrupted_while_its_shards_move_in_is_kept(out):
    samples = [{"id": n} for n in range(10)]
    reshard(samples, out, seed=1)
    assert isinstance(until_third_shard(samples, out, signal.SIGINT, overwrite=True).outcome(), KeyboardInterrupt)
    assert reshard(samples, out, overwrite=True).reused_shards == 4
    assert shardtool.verify(out).problems == []


@pytest.mark.parametrize("bad", [{"cut": True}, {"rank_by": "id", "world_size": 41}, {"align_by": "absent"}], ids=str)
def test_bad_input_leaves_nothing_and_harms_no_dataset(source, out, tmp_path, bad):
    reshard(source, out)
    whole, options = tree(out), {name: value for name, value in bad.items() if name != "cut"}
    if "cut" in bad:
        os.truncate(source / "part-2.tar", 5000)
    for target in (out, tmp_path / "new"):
        with pytest.raises(shardtool.Error, match=r"cut short|leaves rank 40 empty|absent"):
            reshard(source, target, overwrite=True, **options)
    assert tree(out) == whole
    assert not (tmp_path / "new").exists()


def test_a_source_that_changes_after_its_scan_is_caught(source, out):
    def change(progress):
        if progress.phase == "Writing" and not progress.done:
            make_source(source, (20,), "tar", first=100)

    with pytest.raises(shardtool.Error, match=r"part-0.tar changed while it was being read"):
        reshard(source, out, progress=change)
    assert not out.exists()


def linked(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


OVERLAPS = {
    "same": lambda even, tmp: (even, even),
    "inside": lambda even, tmp: (even, even / "more"),
    "around": lambda even, tmp: (even, tmp),
    "its shards": lambda even, tmp: (even / "shards", even),
    "a glob": lambda even, tmp: (f"{even}/shards/*.tar", even),
    "its index": lambda even, tmp: (even / "index.json", even),
    "dots": lambda even, tmp: (even, f"{tmp}/raw/../even/"),
    "a file URL": lambda even, tmp: (f"file://{even}", even),
    "a linked DST": lambda even, tmp: (even, linked(tmp / "link", even)),
    "a linked source": lambda even, tmp: (linked(tmp / "links" / "a.tar", even / "shards/shard-00000.tar"), even),
    "a link that lies in DST": lambda even, tmp: (
        linked(even / "shards/shard-00009.tar", tmp / "raw/part-0.tar"),
        even,
    ),
    "linked shards": lambda even, tmp: (even, linked(tmp / "copy" / "shards", even / "shards").parent),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_a_destination_that_overlaps_a_source_is_refused_even_with_overwrite(source, tmp_path, name):
    reshard(source, tmp_path / "even")
    locations = OVERLAPS[name](tmp_path / "even", tmp_path)
    before = tree(tmp_path)
    with pytest.raises(shardtool.Error, match="overlaps the source"):
        reshard(*locations, overwrite=True)
    assert tree(tmp_path) == before


def test_a_name_that_merely_begins_alike_is_no_overlap_but_spill_in_the_source_is(source, tmp_path):
    assert reshard(source, tmp_path / "ra").samples == reshard(source, tmp_path / "raw-even").samples == 40
    with pytest.raises(shardtool.Error, match=r"--spill .* overlaps the source"):
        reshard(source, tmp_path / "out", spill=source / "tmp")


def test_a_second_reshard_is_refused_while_the_first_lives(source, out, tmp_path, monkeypatch):
    monkeypatch.setattr(destination, "_LOCK_SECONDS", 0.1)
    first = until_third_shard(source, out, then=signal.SIGSTOP)
    os.waitpid(first.process.pid, os.WUNTRACED)
    try:
        with pytest.raises(shardtool.Error, match="Another reshard is writing"):
            reshard(source, out, seed=1, overwrite=True)
    finally:
        os.kill(first.process.pid, signal.SIGCONT)
    assert first.outcome().samples == 40
    reshard(source, tmp_path / "whole")
    assert tree(out) == tree(tmp_path / "whole")


def test_a_rerun_with_another_spill_folder_removes_the_first(source, out, tmp_path):
    assert until_third_shard(source, out, spill=tmp_path / "first").outcome() == KILL
    assert tree(tmp_path / "first")
    assert reshard(source, out).reused_shards == 2
    assert not tree(tmp_path / "first")


def test_a_planted_job_record_cannot_aim_at_another_jobs_spill(source, out, tmp_path):
    until_third_shard(source, tmp_path / "other", spill=tmp_path / "scratch").outcome()
    (theirs,), before = (tmp_path / "scratch").iterdir(), tree(tmp_path / "scratch")
    (out / ".spill").mkdir(parents=True)
    (out / ".spill" / "job.json").write_bytes(codec.encode(Job(job="0" * 32, owner="", spill=str(theirs))))
    reshard(source, out, overwrite=True)
    assert tree(tmp_path / "scratch") == before


def test_an_unfinished_dataset_is_not_taken_for_data(source, out, tmp_path):
    until_third_shard(source, out).outcome()
    for command in (shardtool.inspect, shardtool.verify, lambda path: reshard(path, tmp_path / "next")):
        for path in (out, out / "shards"):
            with pytest.raises(shardtool.Error, match="holds an unfinished reshard"):
                command(path)


def test_a_python_source_that_raises_leaves_nothing_and_starts_over(out):
    def samples(breaks):
        yield from ({"id": n} for n in range(10))
        if breaks:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        reshard(samples(True), out)
    assert not out.exists()
    assert reshard(samples(False), out).reused_shards == 0
    assert reshard(samples(False), out).reused_shards == 4
    with pytest.raises(shardtool.Error, match="other inputs or options"):
        reshard([{"id": -n} for n in range(10)], out)
    assert shardtool.verify(out).samples == 10
