"""A stranger's manifest or tar is only data, even with a checksum that is right."""

import json
import os

import msgspec
import pytest

import shardtool
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest
from tests.support.command_line import run
from tests.support.data import contents, make_source, write_tar


@pytest.fixture
def even(tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw", (12,), "tar"), tmp_path / "even", world_size=2)
    return tmp_path / "even"


def forge(manifest, path, value):
    """Set the field at a dotted path, and seal the manifest again."""
    holder = fields = json.loads(manifest.read_text())
    *parents, last = (int(key) if key.isdecimal() else key for key in path.split("."))
    for key in parents:
        holder = holder[key]
    holder[last] = value
    manifest.write_bytes(codec.encode(msgspec.convert(fields, Manifest)))


SHARD = "datasets.0.shards.0"


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (f"{SHARD}.path", "../../evil.tar", "leads outside the dataset"),
        (f"{SHARD}.path", "shards/../../evil.tar", "leads outside the dataset"),
        (f"{SHARD}.path", "/evil.tar", "leads outside the dataset"),
        (f"{SHARD}.path", "./", "leads outside the dataset"),
        (f"{SHARD}.path", "a\0.tar", "leads outside the dataset"),
        (f"{SHARD}.path", "pipe:touch evil", "pipe:touch evil is missing"),
        (f"{SHARD}.hash", "../../../evil", "is malformed"),
        (f"{SHARD}.hash", "0" * 32 + "\n", "is malformed"),
        (f"{SHARD}.groups_hash", "../../../evil", "groups/shard-00000.json does not exist"),
        (f"{SHARD}.staged_bytes", 2**62, "of free space"),
        (f"{SHARD}.bytes", 2**62, "has changed or been damaged"),
        (f"{SHARD}.rows", 2**40, "do not cover the datasets"),
        ("datasets.0.root", "simplecache::memory://a", "is not a plain path or URL"),
        ("datasets.0.root", "dask://127.0.0.1:9/a", "is not a plain path or URL"),
        ("datasets.0.absolute_root", "FileCache://a", "is not a plain path or URL"),
        ("datasets.0.root", "unheard-of://a", "unheard-of"),
        ("datasets.0.format", "parquet", "schema .* is damaged"),
        ("datasets.0.format", "jsonl", "shard-0000"),
        ("partitions.0", [[0, 0, 12]], "overlap or leave samples out"),
        ("partitions.0", [[7, 0, 6]], "overlap or leave samples out"),
        ("nodes.0.partitions", [0, 0], "do not hold each partition once"),
        ("nodes.0.ranks", 2**40, "in proportion to their ranks"),
        ("weights", [2**40], "weights do not fit"),
    ],
)
def test_a_forged_field_is_refused_and_nothing_is_written_outside(even, tmp_path, monkeypatch, path, value, message):
    monkeypatch.chdir(tmp_path)
    forge(even / "manifest.json", path, value)
    before = contents(tmp_path)
    with pytest.raises(shardtool.Error, match=message):
        shardtool.stage(even, to=tmp_path / "a" / "b" / "local")
    assert {name: data for name, data in contents(tmp_path).items() if not name.startswith("a/b/local/")} == before


def test_a_forged_manifest_cannot_damage_what_another_has_staged(even, tmp_path):
    shardtool.stage(even, to=tmp_path / "local")
    forged = even / "forged.json"
    forged.write_bytes((even / "manifest.json").read_bytes())
    forge(forged, f"{SHARD}.rows", 5)
    forge(forged, "datasets.0.shards.1.rows", 7)
    with pytest.raises(shardtool.Error, match="it has 6 samples"):
        shardtool.stage(forged, to=tmp_path / "local")
    assert shardtool.verify(even / "manifest.json", local=tmp_path / "local").problems == []


def test_member_names_lead_nowhere_and_pickles_stay_bytes(tmp_path):
    pickled = b"cos\nmkdir\n(S'%s'\ntR." % os.fsencode(tmp_path / "evil")
    names = ["../../evil.txt", f"{tmp_path}/evil.txt", "a/../../evil.txt", "b.pkl", "c.pyd", "d.pth"]
    source = write_tar(tmp_path / "a" / "b" / "a.tar", [(name, pickled) for name in names])
    manifest = shardtool.reshard(source, tmp_path / "a" / "b" / "even", world_size=1).manifest
    shardtool.stage(manifest, to=tmp_path / "a" / "b" / "local")
    (batch,) = shardtool.Reader(manifest, local=tmp_path / "a" / "b" / "local", batch_size=6)
    assert [value for sample in batch for name, value in sample.items() if name != "__key__"] == [pickled] * 6
    assert not list(tmp_path.rglob("evil*"))


def test_a_link_planted_in_the_staging_folder_is_not_written_through(even, tmp_path):
    local, victim = tmp_path / "local", tmp_path / "victim"
    shardtool.stage(even, to=local)
    victim.write_text("mine")
    for path in list(local.glob("*/*")):
        path.unlink()
        path.symlink_to(victim)
    assert shardtool.stage(even, to=local).fetched_shards == 2
    assert victim.read_text() == "mine"


def test_markup_and_terminal_escapes_in_a_name_print_as_text(even, tmp_path):
    forge(even / "manifest.json", f"{SHARD}.path", "[/bold][red]\x1b]0;title\x07\x1b[2J.tar")
    for arguments in (["stage", even, "--to", tmp_path / "local"], ["verify", even / "manifest.json"]):
        done = run(*arguments, expect=1, env={"FORCE_COLOR": "1"})
        assert r"[/bold][red]\x1b]0;title\x07\x1b[2J.tar" in done.stderr
        assert "\x1b]" not in done.stdout + done.stderr
