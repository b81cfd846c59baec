"""A file's dialect is decided once and stored. Older indexes store none, and keep the samples of their release."""

import codecs

import pytest

import shardtool
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest
from shardtool.formats.csv import guessing
from tests.support.cluster import read_back

ROWS = [{"id": 1, "name": "Zoë"}, {"id": 2, "name": 'a "b"'}]
PLAIN = 'id,name\n1,Zoë\n2,"a ""b"""\n'
# Each file with its options and the samples that release 4fa9da6 gave.
FILES = {
    "semicolons": (PLAIN.replace(",", ";").encode(), {}, ROWS),
    "hint": (("sep=|\r\n\r\n" + PLAIN.replace(",", "|")).encode("utf-8-sig"), {}, ROWS),
    "spaced": (PLAIN.replace(",", ", ").encode("utf-16"), {}, ROWS),
    "title": (f"Names\n,\n{PLAIN}".encode("utf-16-be"), {"skip_rows": "1"}, ROWS),
    "false mark": (codecs.BOM_UTF8 + PLAIN.encode("cp1252"), {"encoding": "cp1252"}, ROWS),
    "backslashes": (PLAIN.replace('""b""', '\\"b\\"').encode(), {"escape": "backslash"}, ROWS),
    "no quotes": ('id\tname\n1\tZoë\n2\ta "b"\n'.encode(), {"quote": "none"}, ROWS),
    "nulls": (b"\n1\n\n2\n", {"header": "false"}, [{"column_0": value} for value in (None, 1, None, 2)]),
    "last line blank": (b"v\n1\n2\n\n", {}, [{"v": 1}, {"v": 2}]),
}


def planned(folder, content, options):
    (folder / "x.csv").write_bytes(content)
    shardtool.plan(folder / "x.csv", output=folder / "plan.json", world_size=1, csv_options=options)
    return folder / "plan.json"


def edit(path, change):
    manifest = codec.decode(path.read_bytes(), Manifest, str(path))
    change(manifest.datasets[0])
    path.write_bytes(codec.encode(manifest))


def forget_dialect(dataset):
    dataset.shards[0].dialect = None


@pytest.mark.parametrize("case", FILES)
def test_nothing_is_guessed_again_with_or_without_a_stored_dialect(tmp_path, monkeypatch, case):
    content, options, rows = FILES[case]
    path = planned(tmp_path, content, options)
    monkeypatch.delattr(guessing, "_from_head")
    assert read_back(path, tmp_path / "stored") == rows
    assert not shardtool.verify(path).problems
    edit(path, forget_dialect)
    assert read_back(path, tmp_path / "old") == rows


def test_a_mark_outweighs_the_encoding_in_a_manifest_of_the_first_release(tmp_path):
    path = planned(tmp_path, PLAIN.encode("utf-8-sig"), {})
    edit(path, forget_dialect)
    edit(path, lambda dataset: dataset.csv_options.update(encoding="cp1252"))
    assert read_back(path, tmp_path / "old") == ROWS


def test_an_index_gives_its_dialect_unless_new_options_overrule_it(tmp_path, monkeypatch):
    (tmp_path / "x.csv").write_text("a;b\nx;y\nTotal;1\n")
    shardtool.inspect(tmp_path / "x.csv", save_index=tmp_path / "x.json", csv_options={"totals": "skip"})
    assert (
        shardtool.reshard(tmp_path / "x.json", tmp_path / "all", world_size=1, csv_options={"totals": "keep"}).samples
        == 2
    )
    monkeypatch.delattr(guessing, "_from_head")
    assert shardtool.reshard(tmp_path / "x.json", tmp_path / "out", world_size=1).samples == 1


def test_reshard_decides_a_dialect_once(tmp_path, monkeypatch):
    (tmp_path / "x.csv").write_text(PLAIN, encoding="utf-8")
    calls, real = [], guessing._from_head
    monkeypatch.setattr(guessing, "_from_head", lambda *arguments: calls.append(1) or real(*arguments))
    assert shardtool.reshard(tmp_path / "x.csv", tmp_path / "out", world_size=1).samples == 2
    assert len(calls) == 1


@pytest.mark.parametrize(("field", "value"), [("encoding", "hex"), ("delimiter", ";;"), ("quote", "x")])
def test_a_malformed_dialect_is_refused(tmp_path, field, value):
    path = planned(tmp_path, PLAIN.encode(), {})
    edit(path, lambda dataset: setattr(dataset.shards[0].dialect, field, value))
    with pytest.raises(shardtool.Error, match=field):
        shardtool.stage(path, to=tmp_path / "staged", node=0)
