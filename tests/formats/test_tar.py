import bz2
import gzip
import io
import json
import lzma
import tarfile

import pyarrow as pa
import pytest

import shardtool
from shardtool.formats.tar import samples as tar_samples
from tests.support.data import flat, make_source, read_shards, write_tar
from tests.support.journeys import problems_of
from tests.support.trees import doubted

MEMBERS = [("a.jpg", b"A" * 700), ("a.txt", b"a"), ("b.jpg", b"B" * 700), ("b.txt", b"b")]
SAMPLES = [{"__key__": "a", "jpg": b"A" * 700, "txt": b"a"}, {"__key__": "b", "jpg": b"B" * 700, "txt": b"b"}]
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


@pytest.fixture(autouse=True, params=["whole", "in parts"])
def listed(request, monkeypatch):
    """Every case also as it would fare in a tar of millions."""
    if request.param == "in parts":
        monkeypatch.setattr(tar_samples, "_PART_MEMBERS", 1)


def write_members(path, members, format=tarfile.PAX_FORMAT):
    """Each member is a name, its bytes, and other attributes of its header."""
    with tarfile.open(path, "w", format=format) as archive:
        for name, data, attributes in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            for attribute, value in attributes.items():
                setattr(info, attribute, value)
            archive.addfile(info, io.BytesIO(data))
    return path


def link(name, target, kind=tarfile.LNKTYPE):
    return name, b"", {"type": kind, "linkname": target}


@pytest.mark.parametrize("format", ["tar", "parquet", "arrow", "jsonl"])
def test_a_clean_dataset_has_no_problems(tmp_path, format):
    assert problems_of(make_source(tmp_path, (3, 5, 2), format)) == ""


def test_the_key_ends_at_the_first_dot_of_the_base_name(tmp_path, go):
    names = ["./take 2.0.mp3", "v1.2/a.png", "a.left.png", "a.right.PNG"]
    assert go.both(write_tar(tmp_path / "x.tar", [(name, b"x") for name in names])) == [
        {"__key__": "./take 2", "0.mp3": b"x"},
        {"__key__": "v1.2/a", "png": b"x"},
        {"__key__": "a", "left.png": b"x", "right.png": b"x"},
    ]


def test_dots_that_merge_samples_are_refused(tmp_path, go):
    source = write_tar(tmp_path / "x.tar", [(f"img.{number}.png", b"x") for number in range(20)])
    assert "Nearly every field name is unique" in doubted(go, source, "ambiguous")
    assert len(go.resharded(source, accept="ambiguous")) == len(go.resharded(go.result.dataset)) == 1


def test_files_without_an_extension_are_not_left_out_unasked(tmp_path, go):
    members = [("README", b"x"), (".git/config", b"x"), ("a.jpg", b"a")]
    assert len(go.both(write_tar(tmp_path / "x.tar", members))) == 1
    source = write_tar(tmp_path / "x.tar", [*members, ("scan_1", b"b")])
    assert "without an extension (1 of them)" in doubted(go, source, "left-out")
    assert len(go.both(source, accept="left-out")) == 1


def test_files_that_lie_apart_are_regrouped(tmp_path, go):
    source = write_tar(tmp_path / "x.tar", MEMBERS[::2] + MEMBERS[1::2])
    assert go.both(source) == flat(read_shards(go.result.dataset)) == SAMPLES
    assert "lie apart" in problems_of(source)


@pytest.mark.parametrize("key", ["0", "d/" + "k" * 96, "é" * 80])
def test_equal_keys_in_two_tars_never_merge(tmp_path, go, key):
    for part in range(3):
        write_tar(tmp_path / f"{part}.tar", [(f"{key}.jpg", b"%d" % part)])
    samples = flat(read_shards(go.reshard(tmp_path)))
    assert [sample["jpg"] for sample in samples] == [b"0", b"1", b"2"]
    assert len({sample["__key__"] for sample in samples}) == 3
    assert go.result.renamed_keys == 2
    assert len(go.planned(tmp_path)) == 3
    assert "It has keys that" in problems_of(tmp_path)


@pytest.mark.parametrize("names", [["a.jpg", "a.jpg"], ["a.JPG", "a.jpg"], ["a.jpg", "c.jpg", "a.jpg"]])
def test_a_field_that_is_there_twice_is_refused_or_skipped(tmp_path, go, names):
    source = write_tar(tmp_path / "x.tar", [(name, b"x") for name in [*names, "z.jpg"]])
    assert "x.tar, sample a: a.jpg is there twice" in go.refused(source)
    assert "a" not in [sample["__key__"] for sample in go.resharded(source, skip_bad=True)]
    assert [each.place for each in go.result.skipped] == ["sample a"]


def test_samples_may_have_different_fields(tmp_path, go):
    source = write_tar(tmp_path / "x.tar", MEMBERS[:3])
    assert go.both(source) == [SAMPLES[0], {"__key__": "b", "jpg": b"B" * 700}]
    assert {name: field.samples for name, field in shardtool.inspect(source).fields.items()} == {"jpg": 2, "txt": 1}


@pytest.mark.parametrize("packer", PACKERS)
def test_compression_is_told_by_content(tmp_path, go, packer):
    names = ["w.tar", "x.TGZ", f"y.tar.{packer}", "z"]
    for name in names:
        source = write_tar(tmp_path / name, [(name[0] + member, data) for member, data in MEMBERS])
        source.write_bytes(PACKERS[packer](source.read_bytes()))
    assert go.both(tmp_path) == [each | {"__key__": name[0] + each["__key__"]} for name in names for each in SAMPLES]


@pytest.mark.parametrize("packer", PACKERS)
def test_a_cut_compressed_tar_is_refused(tmp_path, go, packer):
    source = tmp_path / "x.tar"
    source.write_bytes(PACKERS[packer](write_tar(source, MEMBERS).read_bytes())[:-6])
    assert "x.tar cannot be read" in go.refused(source)


@pytest.mark.parametrize(
    ("size", "cause"), [(900, "inside a.jpg"), (1600, "inside the header"), (2560, "lacks the blocks"), (0, "lacks")]
)
def test_a_cut_tar_is_refused_or_skipped_whole(tmp_path, go, size, cause):
    write_tar(tmp_path / "good.tar", [("c.txt", b"c")])
    cut = write_tar(tmp_path / "x.tar", MEMBERS)
    cut.write_bytes(cut.read_bytes()[:size])
    message = go.refused(tmp_path)
    assert "x.tar cannot be read: it is cut short" in message and cause in message
    dataset = go.reshard(tmp_path, skip_bad=True)
    assert read_shards(dataset) == [[{"__key__": "c", "txt": b"c"}]]
    (skipped,) = json.loads((dataset / "index.json").read_text())["resharding"]["skipped"]
    assert skipped["file"] == str(cut) and cause in skipped["reason"]


@pytest.mark.parametrize("pack", [bytes, *PACKERS.values()])
def test_tars_joined_by_cat_give_all_their_samples(tmp_path, go, pack):
    source = tmp_path / "x.tar"
    source.write_bytes(2 * pack(write_tar(source, MEMBERS).read_bytes()))
    assert [sample["txt"] for sample in go.resharded(source)] == [b"a", b"b", b"a", b"b"]
    assert go.planned(source) == 2 * SAMPLES
    assert "several tars joined" in problems_of(source)


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_every_header_format_keeps_its_names_and_times(tmp_path, go, format):
    keys = ["d" * 80 + "/" + "n" * 65, "größe 日本"]
    source = write_members(tmp_path / "x.tar", [(f"{key}.txt", b"x", {"mtime": 1.5}) for key in keys], format)
    assert go.both(source) == [{"__key__": key, "txt": b"x"} for key in keys]
    with tarfile.open(source) as before, tarfile.open(f"{go.result.dataset}/shards/shard-00000.tar") as after:
        assert [member.get_info() for member in after] == [member.get_info() for member in before]


def test_members_that_are_not_samples_are_skipped_and_counted(tmp_path, go):
    names = ["d/a.jpg", "d/._a.jpg", "d/a.txt", ".DS_Store", "__MACOSX/d/a.jpg", "README"]
    members = [("d", b"", {"type": tarfile.DIRTYPE})] + [(name, b"x", {}) for name in names]
    source = write_members(tmp_path / "x.tar", members)
    assert go.both(source) == [{"__key__": "d/a", "jpg": b"x", "txt": b"x"}]
    assert go.result.ignored == shardtool.inspect(source).ignored == {"tar members that are not samples": 5}
    assert "hidden files" in problems_of(source)


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_link_gets_the_bytes_in_whichever_shard_it_lands(tmp_path, go, kind):
    source = write_members(
        tmp_path / "x.tar", [("a.cls", b"7", {}), link("b.cls", "a.cls", kind), link("c.cls", "b.cls", kind)]
    )
    expected = [{"__key__": key, "cls": b"7"} for key in "abc"]
    assert go.both(source) == expected
    assert read_shards(go.reshard(source, shards=3)) == [[sample] for sample in expected]
    assert "webdataset would skip" in problems_of(source)


def test_a_link_to_nothing_is_a_bad_sample(tmp_path, go):
    members = [("a.cls", b"7", {}), ("b.cls", b"8", {}), link("b.jpg", "/elsewhere/b.jpg", tarfile.SYMTYPE)]
    source = write_members(tmp_path / "x.tar", members)
    assert "sample b: b.jpg is a link to a file outside the tar" in go.refused(source)
    assert go.resharded(source, skip_bad=True) == [{"__key__": "a", "cls": b"7"}]


def test_tars_with_one_name_stay_distinct_when_staged(tmp_path, go):
    write_tar(tmp_path / "a/0.tar", MEMBERS[:2])
    write_tar(tmp_path / "b/0.tar", MEMBERS[2:])
    assert go.both(tmp_path) == SAMPLES


def test_an_error_page_named_like_a_tar_is_refused(tmp_path, go):
    (tmp_path / "x.tar").write_text("<html><body>403 Forbidden</body></html>\n")
    assert "x.tar cannot be read: it is not a tar, but text that begins '<html>" in go.refused(tmp_path)
