"""The hand-written header scan, against `tarfile` and webdataset."""

import io
import itertools
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fuzz.tar_scan import with_right_sums
from shardtool.core.samples import decode_name
from shardtool.formats.base import Damaged
from shardtool.formats.tar import headers as tar_headers
from shardtool.formats.tar import samples as tar_samples
from shardtool.formats.tar.building import fields_of, with_key
from shardtool.formats.tar.headers import FILE, members
from shardtool.formats.tar.samples import list_in_parts, list_samples
from tests.support.cases import examples
from tests.support.data import write_tar

words = st.text("abZ09 -é日", min_size=1, max_size=8) | st.text("xyé", min_size=40, max_size=70)
keys = st.builds(str.__add__, st.sampled_from(["", "./", "v1.2/", "d" * 120 + "/"]), words)
payloads = st.binary(max_size=20) | st.sampled_from([bytes(512), bytes(1024), b"x" * 511, b"\xff" * 5000])
fields = st.dictionaries(st.sampled_from(["jpg", "left.PNG", "txt.gz", "é"]), payloads, min_size=1)


@st.composite
def archives(draw):
    buffer = io.BytesIO()
    format = draw(st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
    common = draw(st.sampled_from([{}, {"comment": "a commit"}]))
    with tarfile.open(fileobj=buffer, mode="w", format=format, pax_headers=common) as archive:
        for key, sample in draw(st.dictionaries(keys, fields, max_size=6)).items():
            for field, data in sample.items():
                info = tarfile.TarInfo(f"{key}.{field}")
                info.mtime, info.uname = draw(st.sampled_from([(0, ""), (1.5, "ÿ" * 15), (2**34, "root")]))
                info.type = draw(st.sampled_from([tarfile.REGTYPE] * 4 + [tarfile.AREGTYPE, tarfile.DIRTYPE]))
                info.size = len(data) * info.isreg()
                try:
                    archive.addfile(info, io.BytesIO(data))
                except ValueError:  # more than ustar can hold
                    assert format == tarfile.USTAR_FORMAT
        end = archive.offset
    return buffer.getvalue(), end


def reader(data):
    return lambda count, offset: data[offset : offset + count]


def listing_of(data):
    return list_samples(reader(data), len(data), lambda *fault: pytest.fail(str(fault)))


@examples(100)
@given(archives())
def test_the_scan_finds_what_tarfile_finds(made):
    data, end = made
    found = [(decode_name(m[1]), m[4], m[5]) for m in members(reader(data), len(data)) if m[0] == FILE]
    try:
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            assert found == [(m.name, m.offset_data, m.size) for m in archive if m.isreg()]
    except tarfile.ReadError:  # it cannot read back a global header that no member follows
        assert found == [] and end == 1024


def scanned(data, fast_after):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tar_headers, "_PLAIN_STREAK", fast_after)
        try:
            return list(members(reader(data), len(data)))
        except Damaged as error:
            return str(error)


@examples(100)
@given(archives(), st.integers(1, 3))
def test_the_fast_path_agrees_with_the_careful_one(made, joined):
    data = made[0] * joined
    assert scanned(data, fast_after=1) == scanned(data, fast_after=len(data))


@pytest.mark.parametrize("mend", [bytes, with_right_sums])
def test_the_fast_path_agrees_whichever_byte_of_a_header_changes(tmp_path, mend):
    inner = write_tar(tmp_path / "inner.tar", [("x.y", b"z")]).read_bytes()[:1024]  # a payload that looks like a header
    whole = write_tar(tmp_path / "a.tar", [(f"{n}.tar", inner[: n * 100]) for n in range(14)]).read_bytes()
    header = scanned(whole, fast_after=1)[9][3]
    for place, byte in itertools.product([0, 2, 99, *range(124, 157), 345], b"\0 0178x\x80"):
        data = mend(whole[: header + place] + bytes([byte]) + whole[header + place + 1 :])
        assert scanned(data, fast_after=1) == scanned(data, fast_after=len(data))


ODD_NAMES = ["a", "a.", ".a.x", "d.e/a", "d/.x", "__a__/b.x", "a__b.x", "__MACOSX/a.x", "d/a.b.X", "./a.x", "a\n.x"]


@given(st.lists(st.sampled_from([*ODD_NAMES, *[f"{key}.{field}" for key in "abc" for field in "xyZ"] * 3]), min_size=1))
def test_members_that_are_grouped_in_bulk_give_the_samples_of_one_at_a_time(names):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for size, name in enumerate(names):
            info = tarfile.TarInfo(name)
            info.size = size
            archive.addfile(info, io.BytesIO(bytes(size)))
    data = buffer.getvalue() * 2

    def listed(fast_after):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tar_headers, "_PLAIN_STREAK", fast_after)
            faults = []
            listing = list_samples(reader(data), len(data), lambda *fault: faults.append(fault))
        return faults, {
            name: each.tolist() if hasattr(each, "tolist") else each for name, each in vars(listing).items()
        }

    assert listed(fast_after=1) == listed(fast_after=len(data))


@given(archives(), st.integers(1, 6))
def test_a_long_tar_is_listed_in_parts_of_whole_samples(made, part_members):
    def members_of(listing):
        rows = zip(listing.owners(), listing.fields, listing.offsets, listing.sizes, strict=True)
        return [(listing.key(owner), listing.field_names[field], start, size) for owner, field, start, size in rows]

    data, _ = made
    whole = listing_of(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tar_samples, "_PART_MEMBERS", part_members)
        parts = list(list_in_parts(reader(data), len(data), lambda *fault: pytest.fail(str(fault))))
    assert [member for part in parts for member in members_of(part)] == members_of(whole)
    assert (sum(map(len, parts)), sum(part.ignored for part in parts)) == (len(whole), whole.ignored)
    assert all(part.first_member[-2] < part_members for part in parts if len(part))


@pytest.mark.frameworks
@examples(100)
@given(archives())
def test_samples_are_those_of_webdataset(made):
    from webdataset.tariterators import group_by_keys, tar_file_expander

    data, _ = made
    listing = listing_of(data)
    found = [{"__key__": decode_name(listing.key(sample)), "__url__": ""} for sample in range(len(listing))]
    for owner, field, start, size in zip(listing.owners(), listing.fields, listing.offsets, listing.sizes, strict=True):
        found[owner][listing.field_names[field]] = data[start : start + size]
    if found:
        assert found == list(group_by_keys(tar_file_expander([{"url": "", "stream": io.BytesIO(data)}])))


@given(archives(), st.data())
def test_a_tar_cut_anywhere_before_its_end_is_broken(made, more):
    data, end = made
    for size in {*range(0, end + 1, 512), more.draw(st.integers(0, end))}:
        with pytest.raises(Damaged):
            listing_of(data[:size])


@given(archives(), st.data())
def test_a_changed_byte_in_a_header_is_noticed(made, more):
    data, _ = made
    for member in members(reader(data), len(data)):
        at = member[4] - 512 + more.draw(st.integers(0, 147) | st.integers(156, 511))
        with pytest.raises(Damaged):
            listing_of(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


@examples(50)
@given(archives(), keys)
def test_a_renamed_sample_keeps_its_fields(made, new_key):
    data, _ = made
    listing = listing_of(data)
    for number, (start, length, whole) in enumerate(zip(*listing.byte_ranges(), strict=True) if len(listing) else ()):
        if whole:
            sample = data[start : start + length]
            renamed = with_key(sample, listing.key(number), new_key.encode())
            assert fields_of(renamed) == fields_of(sample)
            with tarfile.open(fileobj=io.BytesIO(renamed + bytes(1024))) as archive:
                assert all(name.startswith(new_key + ".") for name in archive.getnames())
