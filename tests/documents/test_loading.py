"""Damaged, foreign and newer documents are refused by name."""

import json
import shutil
from pathlib import Path

import pytest

import shardtool
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest
from shardtool.schedule.states import parse_state
from tests.support.data import make_source


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    shardtool.reshard(make_source(folder / "raw", (12,), "tar"), folder / "even", world_size=1, shards=2)
    return folder / "even"


@pytest.fixture
def even(made, tmp_path):
    return shutil.copytree(made, tmp_path / "even")


def users_of(path):
    """Every way in which the document gets loaded."""
    out = path.parents[1] / "out"
    if path.name == "index.json":
        yield lambda: shardtool.reshard(path.parent, out, world_size=1)
        yield lambda: shardtool.plan(path.parent, output=out, nodes=1)
        yield lambda: shardtool.inspect(path.parent)
        yield lambda: shardtool.verify(path.parent)
    else:
        yield lambda: shardtool.stage(path, to=out)
        yield lambda: shardtool.Reader(path, local=out, batch_size=1)
        yield lambda: shardtool.plan(previous=path, output=out, nodes=1)
        yield lambda: shardtool.inspect(path)
        yield lambda: shardtool.verify(path)


def with_fields(**fields):
    return lambda text: json.dumps({**json.loads(text), **fields}).encode()


DAMAGE = {
    "empty": (lambda text: b"", "is damaged"),
    "cut": (lambda text: text[: len(text) // 2], "is damaged"),
    "binary": (lambda text: b"\x80\x04\x95" + text, "is damaged"),
    "a list": (lambda text: b"[]", "is damaged"),
    "deep": (lambda text: text.rstrip()[:-1] + b',"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "is damaged"),
    "edited": (lambda text: text.replace(b"shard-00001", b"shard-00000"), "do not match its checksum"),
    "newer": (with_fields(version=9, datasets="new", dataset="new"), "version 9, from a newer shardtool.*Upgrade"),
    "no version": (with_fields(version=0), "has no format version"),
    "another program's": (lambda text: b'{"shards": []}', "some other JSON file"),
}


@pytest.mark.parametrize("name", ["index.json", "manifest.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_every_command_refuses_a_damaged_document(even, name, damage):
    change, message = DAMAGE[damage]
    (even / name).write_bytes(change((even / name).read_bytes()))
    for use in users_of(even / name):
        with pytest.raises(shardtool.Error, match=f"{name}.*{message}"):
            use()
    assert not (even.parent / "out").exists()


def as_a_newer_release_writes(path, change):
    fields = json.loads(path.read_text())
    envelope = {name: fields.pop(name) for name in ("shardtool", "version", "checksum")}
    change(fields)
    path.write_text(json.dumps({**envelope, "checksum": codec.fingerprint(fields), **fields}))


@pytest.mark.parametrize(
    ("name", "change", "part"),
    [
        ("manifest.json", lambda fields: fields.update(order="spiral-9"), "the value 'spiral-9' .*order`"),
        ("manifest.json", lambda fields: fields.update(novelty=1), "an unknown field"),
        ("manifest.json", lambda fields: fields["datasets"][0]["shards"][1].update(novelty=[]), "an unknown field"),
        ("index.json", lambda fields: fields["dataset"].update(format="lance"), "the value 'lance' .*format`"),
        ("index.json", lambda fields: fields["fields"]["txt"].update(novelty=1), "an unknown field"),
    ],
)
def test_a_field_or_choice_from_a_newer_release_is_not_called_damage(even, name, change, part):
    as_a_newer_release_writes(even / name, change)
    for use in users_of(even / name):
        with pytest.raises(shardtool.Error, match=f"{name} has {part}, from a newer shardtool. Upgrade"):
            use()


def test_a_new_version_of_one_kind_leaves_the_others_as_they_are(made, tmp_path, monkeypatch):
    shardtool.stage(made, to=tmp_path / "local")
    state = shardtool.Reader(made, local=tmp_path / "local", batch_size=4).state_dict()
    monkeypatch.setattr(Manifest, "VERSION", 7)
    again = shardtool.reshard(made, tmp_path / "again", world_size=1, jobs=1)
    assert [json.loads(Path(path).read_text())["version"] for path in (again.manifest, again.index)] == [7, 3]
    reader = shardtool.Reader(made, local=tmp_path / "local", batch_size=4)
    reader.load_state_dict(state)
    assert (len(list(reader)), reader.state_dict()["version"]) == (3, 3)


def test_no_flipped_bit_gives_another_manifest(made):
    text = (made / "manifest.json").read_bytes()
    original, refused = codec.decode(text, Manifest, "m"), 0
    for at in range(len(text)):
        try:
            assert codec.decode(text[:at] + bytes([text[at] ^ 1]) + text[at + 1 :], Manifest, "m") == original
        except shardtool.Error:
            refused += 1
    assert refused > len(text) * 0.9


def test_a_document_survives_a_tool_that_reformats_it(even, tmp_path):
    shardtool.plan(even, output=even / "cached.json", nodes=1, cache="1MB")
    for name in ("index.json", "manifest.json", "cached.json"):
        fields = json.loads((even / name).read_text())
        (even / f"sorted-{name}").write_text(json.dumps(fields, sort_keys=True, indent=4).replace("\n", "\r\n"))
        assert shardtool.verify(even / f"sorted-{name}").samples == 12


def test_an_index_is_not_taken_for_a_manifest(even, tmp_path):
    with pytest.raises(shardtool.Error, match="is a shardtool index, not a shardtool manifest"):
        shardtool.stage(even / "index.json", to=tmp_path / "local")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "from a newer shardtool"),
        ({"version": 3, "pace": "4/8/abc"}, "is damaged"),
        ({"version": 3, "pace": "step=1 batch_size=4 global_batch_size=4 remainder=wrap"}, "is damaged"),
        ({"version": 3, "pace": {"batch_size": 4}}, "is damaged"),
        ({"epoch": -1}, "is damaged"),
        ({"pace": {"batch_size": 4}}, "is damaged"),
        ({"version": 2, "pace": "4/8"}, "is damaged"),
        ({"version": None}, "no format version"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(change, message):
    state = {"version": 1, "data": "a", "plan": "b", "shuffle": True, "epoch": 0, "consumed": 4}
    assert parse_state(state).consumed == 4
    with pytest.raises(shardtool.Error, match=message):
        parse_state({**state, **change})
