"""Megatron's .bin and .idx."""

import gzip
import itertools
import json
import lzma
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from fuzz import tables
from fuzz.megatron_index import index_of
from shardtool.core import limits
from shardtool.core.errors import BadInput
from shardtool.formats import megatron
from shardtool.storage import Entry
from tests.formats.test_lines import shards_of, verified_as
from tests.support.journeys import problems_of
from tests.support.trees import patterns_in, put, verified, zipped

# IndexedDatasetBuilder of megatron-core 0.16.1 wrote these.
WRITTEN = Path(__file__).parent / "written" / "megatron"
TOKENS = np.arange(12, dtype="<u2").tobytes()
INDEX = index_of([3, 4, 5], [0, 1, 2, 3])
DOCUMENTS = [[0, 1, 2], [3, 4, 5, 6], [7, 8, 9, 10, 11]]


def table(index, tokens=TOKENS, part_bytes=16):
    """Read whole and in parts."""
    with tables.written({"a.idx": index, "a.bin": tokens}) as entries:
        (file,) = tables.described("megatron", "a.idx", entries)
        return tables.read(file, part_bytes)


@given(st.lists(st.lists(st.integers(0, 20), max_size=4), min_size=1, max_size=25), st.booleans(), st.integers(1, 60))
def test_any_documents_come_back_however_the_file_is_cut(documents, has_modes, part_bytes):
    lengths = list(itertools.chain(*documents))
    marks = [0, *itertools.accumulate(map(len, documents))]
    modes = [number % 3 for number in range(len(lengths))] * has_modes
    found = table(index_of(lengths, marks, 4, 4, modes), np.arange(sum(lengths), dtype="<i4").tobytes(), part_bytes)
    tokens = itertools.count()
    assert found["input_ids"].to_pylist() == [list(itertools.islice(tokens, sum(each))) for each in documents]
    if modes:
        assert found["sequence_lengths"].to_pylist() == documents
        assert found["sequence_modes"].to_pylist() == [modes[a:b] for a, b in itertools.pairwise(marks)]


def test_what_megatron_wrote():
    text, multimodal = (
        table((WRITTEN / f"{name}.idx").read_bytes(), (WRITTEN / f"{name}.bin").read_bytes())
        for name in ("text", "multimodal")
    )
    assert text == pa.table({"input_ids": pa.array([[1, 2, 3, 4, 65000], [], [6]], pa.list_(pa.uint16()))})
    assert multimodal.to_pylist() == [
        {"input_ids": [1, 2, 100000], "sequence_lengths": [2, 1], "sequence_modes": [0, 1]},
        {"input_ids": [4], "sequence_lengths": [1], "sequence_modes": [1]},
    ]


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        *enumerate(["u1", "i1", "i2", "i4", "i8", "f8", "f4", "u2", "u4", "u8"], 1),
        *[(6, "f4"), (7, "f8")],  # fairseq and GPT-NeoX
        *[(6, "u2"), (7, "u4"), (8, "u8")],  # DeepSpeed
    ],
)
@pytest.mark.parametrize("marks", [[0, 1, 2, 3], None], ids=["megatron", "fairseq"])
def test_each_type_code(code, dtype, marks):
    tokens = np.arange(12, dtype=dtype)
    column = table(index_of([3, 4, 5], marks, code, tokens.itemsize), tokens.tobytes())["input_ids"]
    assert (column.type.value_type, column.to_pylist()) == (pa.from_numpy_dtype(tokens.dtype), DOCUMENTS)


@pytest.mark.parametrize(("marks", "lengths"), [([], [3, 4, 5]), ([0], [3, 4, 5]), ([0, 1], [3, 9])])
def test_sequences_outside_any_document_are_kept(marks, lengths):
    assert list(map(len, table(index_of([3, 4, 5], marks))["input_ids"].to_pylist())) == lengths


def changed(at, number):
    return INDEX[:at] + struct.pack("<q", number) + INDEX[at + 8 :]


REFUSED = {
    "24 bytes of its 22, so it is cut short": (INDEX, TOKENS[:-2]),
    "24 bytes of its 48, so some tokens would be lost": (INDEX, TOKENS * 2),
    "24 bytes of its 54": (INDEX, TOKENS + bytes(30)),  # the last sequence would fit as uint64
    "cut short or damaged": (b"", TOKENS),
    "its header implies 102": (INDEX[:-8], TOKENS),
    "its header implies": (changed(18, 2**62), TOKENS),
    "has version 2": (changed(9, 2), TOKENS),
    "type code 11": (index_of([12], [0, 1], 11), TOKENS),
    "overlap or leave gaps": (changed(54, 8), TOKENS),
    "do not follow each other": (index_of([3, 4, 5], [0, 2, 1, 3]), TOKENS),
    "documents do not follow": (index_of([3, 4, 5], [1, 3]), TOKENS),
    "its documents do not": (index_of([3, 4, 5], [0, 4]), TOKENS),
    "--dataset-impl mmap": (b"TNTIDX\0\0" + bytes(60), TOKENS),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_both_files_and_the_cause(message):
    with pytest.raises(BadInput, match=f"a.bin cannot be read: its index a.idx .*{message}"):
        table(*REFUSED[message])


@pytest.mark.parametrize(("name", "limit"), [("SAMPLE_BYTES", 23), ("MEGATRON_SEQUENCES", 2)])
def test_a_document_past_a_limit(monkeypatch, name, limit):
    monkeypatch.setattr(limits, name, limit)
    with pytest.raises(BadInput, match=f"limit of {limit}"):
        table(index_of([3, 4, 5], [0, 3]))


def test_compressed_files_and_their_twins_are_read_once():
    packed = {"a.idx.xz": lzma.compress(INDEX), "a.bin.gz": gzip.compress(TOKENS)}
    for contents in (packed, packed | {"a.idx": INDEX, "a.bin": TOKENS}):
        with tables.written(contents) as entries:
            (file,) = tables.described("megatron", "a.idx.xz", entries)
            assert sorted(file.entries) == sorted(entries.values())
            assert tables.read(file)["input_ids"].to_pylist() == DOCUMENTS


def test_another_kind_of_index_is_not_taken():
    with tables.written({"a.idx": b"v1.2 100\n", "a.bin": TOKENS}) as entries:
        assert tables.described("megatron", "a.idx", entries) is None


@pytest.mark.parametrize("names", [["a.idx", "a.tar", "b.bin"], ["a.tar.idx", "a.tar"], ["indexes/a.idx", "a.tar"]])
def test_the_index_of_a_remote_tar_costs_no_request(names):
    entries = [Entry(f"s3://bucket/{name}", 102) for name in names]
    assert megatron.described_by(entries[0], {entry.url: entry for entry in entries}, storage=None) is None


def pair(folder, name="text_document", index=INDEX, tokens=TOKENS):
    put(folder / f"{name}.bin", tokens)
    return put(folder / f"{name}.idx", index)


def documents(samples):
    return [json.loads(ids) if isinstance(ids := each["input_ids"], bytes) else list(ids) for each in samples]


def test_a_folder_in_every_format(go, tmp_path):
    pair(tmp_path)
    for format in ("parquet", "arrow", "jsonl", "tar"):
        assert documents(verified_as(go, tmp_path, format)) == DOCUMENTS


def test_the_index_alone_names_the_pair(go, tmp_path):
    assert documents(verified(go, pair(tmp_path))) == DOCUMENTS


def test_a_zip_under_a_hive_folder(go, tmp_path):
    zipped(tmp_path / "lang=de" / "a.zip", {"a.idx": INDEX, "a.bin": TOKENS})
    samples = verified(go, tmp_path)
    assert documents(samples) == DOCUMENTS and {each["lang"] for each in samples} == {"de"}


def test_missing_tokens_are_refused_or_skipped(go, tmp_path):
    pair(tmp_path, "a")
    put(tmp_path / "b.idx", INDEX)
    assert "b.bin, are missing" in go.refusal(tmp_path)
    assert documents(go.resharded(tmp_path, skip_bad=True)) == DOCUMENTS


def test_doubts_are_pointed_out(tmp_path):
    pair(tmp_path, "a", index_of([3, 4, 5], [0]))
    pair(tmp_path, "b", index_of([3, 4, 5], [0, 1]))
    pair(tmp_path, "c", index_of([12], [0, 1], 7, 4), np.arange(12, dtype="<u4").tobytes())
    warnings = problems_of(tmp_path)
    assert all(each in warnings for each in ("marks no documents", "last 2 sequences", "it is uint32"))
    assert [each.fatal for each in shardtool.inspect(tmp_path).problems if each.code == "ambiguous"] == [True, True]


def test_the_sides_of_a_parallel_corpus_are_not_mixed(go, tmp_path):
    for language in ("de", "en"):
        pair(tmp_path, f"train.de-en.{language}", index_of([3, 4, 5], None))
    assert documents(go.resharded(patterns_in(go.refusal(tmp_path))[0])) == DOCUMENTS


@pytest.mark.slow
def test_workers_share_a_remote_file(go, tmp_path, s3):
    lengths = [number % 350 for number in range(2000)]
    tokens, url = np.arange(sum(lengths), dtype="<i4"), s3.new_bucket()
    pair(tmp_path, "a", index_of(lengths, range(0, 2001, 2), 4, 4), tokens.tobytes())
    s3.upload(tmp_path, url)
    found = documents(verified(go, url))
    assert len(found) == 1000 and np.array_equal(np.concatenate(found), tokens)
    assert shards_of(go, tmp_path, jobs=2) == shards_of(go, tmp_path, skip_bad=True)
