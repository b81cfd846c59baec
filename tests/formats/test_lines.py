"""Text with a sample on each line."""

import gzip
import json

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

import shardtool
from fuzz import tables
from shardtool.core import limits
from shardtool.core.errors import BadInput
from shardtool.formats.base import DataFile

LINES = st.lists(st.text("aé한😀 \t\f\v\x85\u2028\ufeff\u0a0a", max_size=40), max_size=20)


def texts(data, compression="", part_bytes=16, **options):
    """Read whole and in parts."""
    with tables.written({"a.txt": data}) as entries:
        return tables.read(DataFile(entries["a.txt"], "lines", compression), part_bytes, **options)["text"].to_pylist()


@given(LINES, st.sampled_from(["\n", "\r\n"]), st.booleans(), st.integers(1, 30), st.data())
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "gb18030"])
def test_any_lines_come_back_however_the_file_is_cut(encoding, lines, ending, is_ended, part_bytes, data):
    content = (ending.join(lines) + ending * bool(lines and (is_ended or not lines[-1]))).encode(encoding)
    is_told = json.detect_encoding(content) != encoding or data.draw(st.booleans())
    assert texts(content, part_bytes=part_bytes, **{"encoding": encoding} if is_told else {}) == lines


@given(st.text("a\r\n", max_size=30))
@example("a\r\r\nb\r")
def test_a_lone_carriage_return_is_text(text):
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
    assume(len(lines) > 1)
    assert texts(text.encode(), part_bytes=2) == lines


def test_a_byte_order_mark_within_the_file_is_text_in_any_part():
    assert texts("\ufeffa\n".encode() * 4, part_bytes=5) == ["a", *["\ufeffa"] * 3]


def test_a_named_encoding_wins_over_a_byte_order_mark():
    assert texts(b"\xff\xfea\n", encoding="latin-1") == ["ÿþa"]


def test_a_compressed_file():
    assert texts(gzip.compress("é\r\n\nb".encode("utf-16")), "gzip") == ["é", "", "b"]


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (b"a\n" * 40 + b"caf\xe9\nb\n", "utf-8"),
        (b"a\n" * 40 + b"\xed\xa0\x80\n", "utf-8"),
        (b"a\n" * 40 + b"\xe2\x82", "utf-8"),
        (b"a\n" * 40 + b"\x81\nb\n", "shift_jis"),
        (("a\n" * 40 + "\ud800\nb\n").encode("utf-16", "surrogatepass"), "utf-16"),
        (("a\n" * 40).encode("utf-16") + b"b", "utf-16"),
    ],
    ids=range(6),
)
def test_an_undecodable_line_is_named(content, encoding):
    with pytest.raises(BadInput, match=rf"a.txt, line 41: it is not valid {encoding} .*--csv-option encoding="):
        texts(content, encoding=encoding)


def test_utf_16_without_its_mark_is_refused_with_advice():
    with pytest.raises(BadInput, match="--csv-option encoding="):
        texts("ab\n".encode("utf-16-be"), encoding="utf-16")


@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_a_line_past_the_limit(monkeypatch, ending):
    monkeypatch.setattr(limits, "TEXT_RECORD_BYTES", 100)
    assert len(texts(b"a\n" + b"b" * 100 + ending)) == 2
    with pytest.raises(BadInput, match="line 2 is over the limit of 100 bytes"):
        texts(b"a\n" + b"b" * 101 + ending)
