"""A zip archive is read as the folder that it holds."""

import gzip
import shutil
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from shardtool.core import limits
from shardtool.storage import Storage, zips
from tests.support.data import contents, make_source
from tests.support.trees import doubts, labels, put, tree, verified, zipped

METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


@pytest.mark.parametrize(
    "names",
    [
        ["cat/0.jpg", "cat/1.jpg", "dog/2.jpg"],
        ["0.jpg", "0.txt", "größe.jpg", "größe.txt"],
        ["all/0.jpg", "all/0.json", "all/1.json"],
        ["pets/", "pets/ant/0.jpg", "pets/bee/", "pets/cow/1.jpg", "__MACOSX/pets/._0.jpg", "README.md"],
    ],
)
def test_an_archive_gives_the_samples_of_its_folder(tmp_path, go, names):
    archive = zipped(tmp_path / "packed/images.zip", names)
    shutil.unpack_archive(archive, tmp_path / "unpacked")
    assert verified(go, archive) == verified(go, archive.parent) == go.resharded(tmp_path / "unpacked")


@pytest.mark.parametrize("format", ["tar", "parquet", "arrow", "jsonl"])
def test_an_archive_may_hold_shards(tmp_path, go, format):
    folder = make_source(tmp_path / "raw", [150, 3], format)
    files = contents(folder)
    files[f"part-1.{format}.gz"] = gzip.compress(files.pop(f"part-1.{format}"))
    archive = zipped(tmp_path / "shards.zip", files)
    assert verified(go, archive) == go.resharded(folder)
    with pytest.raises(shardtool.Error, match=r"shards\.zip is a zip archive, not a shard"):
        go.planned(archive)


def test_several_archives_are_one_tree_or_a_class_each(tmp_path, go):
    zipped(tmp_path / "parts/1.zip", ["cat/0.jpg", "dog/1.jpg"])
    zipped(tmp_path / "parts/2.zip", ["dog/2.jpg"])
    assert labels(verified(go, tmp_path / "parts")) == {"cat/0": 0, "dog/1": 1, "dog/2": 1}
    for name in "cat", "dog":
        zipped(tmp_path / f"classes/{name}.zip", ["0.jpg"])
    assert labels(verified(go, tmp_path / "classes")) == {"cat/0": 0, "dog/0": 1}


def test_names_as_windows_and_macos_write_them(tmp_path, go):
    archive = zipped(tmp_path / "a.zip", {"cat\\0.jpg": "0", "XXl/1.jpg": "1"})
    put(archive, archive.read_bytes().replace(b"XXl", "öl".encode()))  # UTF-8, but not marked so
    assert labels(go.resharded(archive)) == {"cat/0": 0, "öl/1": 1}


def test_an_archive_that_shares_its_stem_with_a_file_is_a_field(tmp_path, go):
    archive = zipped(tree(tmp_path, "0.jpg") / "0.zip", ["mesh.obj"])
    assert go.resharded(tmp_path) == [{"__key__": "0", "jpg": b"0.jpg", "zip": archive.read_bytes()}]


@pytest.mark.parametrize("folder", ["", "images"])
def test_an_archive_that_is_unpacked_beside_itself_is_refused(tmp_path, go, folder):
    archive = zipped(tmp_path / "images.zip", ["cat/0.jpg", "dog/1.jpg"])
    shutil.unpack_archive(archive, tmp_path / folder)
    assert "unpacked beside itself" in go.refused(tmp_path)
    assert len(go.resharded(archive)) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-30], "cut short or is not a zip archive"),
        (lambda data: data.replace(b"ab/0.jpg", b"../0.jpg"), "lies outside the archive"),
        (lambda data: data.replace(b"ab/0.jpg", b"ab/1.jpg"), "is there twice"),
        (lambda data: data.replace(b"PK\1\2\x14\3\x14\0\0", b"PK\1\2\x14\3\x14\0\1"), "is encrypted"),
        (lambda data: data.replace(b"PK\1\2\x14\3\x14\0\0\0\0", b"PK\1\2\x14\3\x14\0\0\0\x09"), "method 9"),
    ],
)
def test_an_archive_that_cannot_be_read_is_refused_by_name(tmp_path, go, change, message):
    archive = zipped(tmp_path / "a.zip", ["ab/0.jpg", "ab/1.jpg"], zipfile.ZIP_STORED)
    refusal = go.refusal(put(archive, change(archive.read_bytes())))
    assert "a.zip cannot be read" in refusal and message in refusal


def test_a_damaged_member_is_a_bad_sample(tmp_path, go):
    archive = zipped(tmp_path / "a.zip", {"0.jpg": "first", "1.jpg": "second"}, zipfile.ZIP_STORED)
    put(archive, archive.read_bytes().replace(b"first", b"worst"))
    assert "a.zip/0.jpg cannot be read (it is damaged within its archive" in go.refusal(archive)
    assert go.resharded(archive, skip_bad=True) == [{"__key__": "1", "jpg": b"second"}]


def test_limits(tmp_path, go, monkeypatch):
    archive = zipped(tmp_path / "a.zip", {f"{n}.jpg": bytes(1000) for n in range(2000)})
    monkeypatch.setattr(limits, "unpacked_bytes", lambda size: size)
    assert "it unpacks to over" in go.refusal(archive)
    monkeypatch.setattr(limits, "ZIP_DIRECTORY_BYTES", 70_000)
    assert "its list of files is over the limit" in go.refusal(archive)


@given(st.lists(st.binary(max_size=300), max_size=5), st.sampled_from(METHODS), st.binary(max_size=9), st.data())
def test_any_range_of_any_member_is_read_as_it_was_written(tmp_path_factory, blobs, method, preamble, data):
    written = {f"d/{number}": blob * 50 for number, blob in enumerate(blobs)}
    archive = zipped(tmp_path_factory.mktemp("zip") / "a.zip", written, method)
    storage = Storage()
    members, _ = zips.contents(storage.read, storage.entry(str(put(archive, preamble + archive.read_bytes()))))
    assert {name: storage.read(entry) for name, entry in members.items()} == written
    for name, entry in members.items():
        start, stop = (data.draw(st.integers(0, entry.size + 1)) for _ in range(2))
        assert storage.read(entry, start, stop) == written[name][start:stop]


@pytest.mark.slow
def test_a_remote_archive_is_read_by_several_jobs(tmp_path, go, s3):
    zipped(tmp_path / "raw/images.zip", {f"{n % 2}/{n}.jpg": bytes([n]) * 2**18 for n in range(40)}, zipfile.ZIP_STORED)
    s3.upload(tmp_path / "raw", source := s3.new_bucket())
    assert doubts(source) == []
    assert go.resharded(source, jobs=2) == go.resharded(tmp_path / "raw")
