"""Past each stated limit the refusal names the limit and takes little memory."""

import gzip
import os
import struct
import tarfile
import tracemalloc
from pathlib import Path

import pytest

import shardtool
from shardtool.core import limits
from tests.support.data import make_source


def sparse(path, head, size, tail=b""):
    with open(path, "wb") as file:
        file.write(head)
        file.truncate(size - len(tail))
        file.seek(0, os.SEEK_END)
        file.write(tail)
    return path


def member(folder, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo("a.bin")
    info.size, info.type = size, kind
    return sparse(folder / "a.tar", info.tobuf(tarfile.GNU_FORMAT), size + 10240)


def text(folder, name, data):
    (folder / name).write_bytes(data)
    return folder / name


DEEP = b'{"a":' * 100_000 + b"1" + b"}" * 100_000
SOURCES = {
    "sample": (lambda f: member(f, limits.SAMPLE_BYTES + 1), "limit of 2,000,000,000"),
    "PAX header": (lambda f: member(f, 2**30, tarfile.XHDTYPE), "limit of 1,048,576"),
    "long name": (lambda f: member(f, 2**30, tarfile.GNUTYPE_LONGNAME), "limit of 1,048,576"),
    "nested line": (lambda f: text(f, "a.jsonl", b'{"a":1}\n' + DEEP), "limit of 200 levels"),
    "nested array": (lambda f: text(f, "a.json", b"[" + DEEP + b"]"), "limit of 200 levels"),
    "line": (lambda f: sparse(f / "a.jsonl", b'{"a":1}\n{"a":"' + b"a" * 2**20, 2**32), "limit of 134,217,728"),
    "footer": (lambda f: sparse(f / "a.parquet", b"PAR1", 2**31, struct.pack("<I", 2**30) + b"PAR1"), "footer"),
    "braces": (lambda f: f"{f}/{{0..999999999999}}.tar", "limit of 1,000,000"),
    "many braces": (lambda f: f"{f}/" + "{a,b}" * 40, "limit of 1,000,000"),
}


def peak_while_refusing(command, message):
    tracemalloc.start()
    try:
        with pytest.raises(shardtool.Error, match=message):
            command()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_past_a_limit(tmp_path, name):
    make, message = SOURCES[name]
    source, reshard = make(tmp_path), shardtool.reshard
    peak = peak_while_refusing(lambda: reshard(source, tmp_path / "out", world_size=1, jobs=1), message)
    assert peak < (200e6 if name == "line" else 40e6)
    assert not (tmp_path / "out").exists()


def test_a_file_that_unpacks_without_end(tmp_path, monkeypatch):
    assert (limits.unpacked_bytes(1), limits.unpacked_bytes(10**7)) == (2**30, 10**10)
    monkeypatch.setattr(limits, "unpacked_bytes", lambda packed: 2**26)  # the real limit takes seconds to reach
    blank_lines = gzip.compress(b" " * (2**20 - 1) + b"\n") * 4000
    source, reshard = text(tmp_path, "a.jsonl.gz", gzip.compress(b'{"a":1}\n') + blank_lines), shardtool.reshard
    message = "unpacks to over 67,108,864 bytes"
    assert peak_while_refusing(lambda: reshard(source, tmp_path / "out", world_size=1, jobs=1), message) < 60e6


@pytest.mark.parametrize("options", [{"world_size": 1, "shards": 10**9}, {"nodes": 10**9}], ids=str)
def test_too_many_shards_or_ranks(tmp_path, options):
    source, reshard = make_source(tmp_path / "raw", (3,), "tar"), shardtool.reshard
    assert peak_while_refusing(lambda: reshard(source, tmp_path / "out", **options), "limit of 1,000,000") < 1e6


@pytest.mark.parametrize(
    ("head", "size", "message"),
    [(b'{"shardtool":"manifest"', 2**31, "limit of 1,073,741,824"), (b"PAR1", 2**29, "is not a shardtool manifest")],
)
def test_a_huge_file_is_not_read_as_a_manifest(tmp_path, head, size, message):
    path, stage = sparse(tmp_path / "manifest.json", head, size), shardtool.stage
    assert peak_while_refusing(lambda: stage(path, to=tmp_path / "local"), message) < 1e6


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "failures.md").read_text()
    rows = {row.split("`")[1]: row for row in page.splitlines() if row.startswith("| `")}
    for name, value in vars(limits).items():
        if name.isupper():
            assert f"| {value:,}" in rows[name]
