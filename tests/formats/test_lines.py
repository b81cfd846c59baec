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
from shardtool.formats.ranges import PART_BYTES
from tests.support.trees import put, verified, zipped

LINES = st.lists(st.text("aé한😀 \t\f\v\x85\u2028\ufeff\u0a0a", max_size=40), max_size=20)


def texts(data, compression="", part_bytes=16, **options):
    """Read whole and in parts."""
    with tables.written({"a.txt": data}) as entries:
        return tables.read(DataFile(entries["a.txt"], "lines", compression), part_bytes, **options)["text"].to_pylist()


def verified_as(go, source, format, **options):
    """The samples that a reader gets from shards of this format, having checked them with `verify`."""
    samples = go.resharded(source, format=format, **options)
    assert shardtool.inspect(source, **options).samples == len(samples)
    assert shardtool.verify(go.result.dataset, against=source).problems == []
    return samples


def shards_of(go, source, **options):
    """The bytes of a shuffled dataset. The jobs decide how a large file is divided, and `skip_bad` reads it whole."""
    shards = [path.read_bytes() for path in sorted(go.reshard(source, shuffle=True, **options).rglob("*.parquet"))]
    assert shards
    return shards


@given(LINES, st.sampled_from(["\n", "\r\n"]), st.booleans(), st.integers(1, 30), st.data())
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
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


def test_prose_in_every_format(go, tmp_path):
    lines = ["It rained, so we stayed", "She left, he followed", "Well, that is all"]
    path = put(tmp_path / "prose" / "corpus.txt", "\n".join(lines) + "\n")
    for source, format in ((path, "parquet"), (path.parent, "arrow"), (path, "jsonl")):
        assert verified_as(go, source, format, read_as="lines") == [{"text": line} for line in lines]
    assert [each["text"].decode() for each in verified_as(go, path, "tar", read_as="lines")] == lines


def test_compressed_and_zipped_files_get_the_columns_of_their_folders(go, tmp_path):
    put(tmp_path / "lang=de" / "0.txt.gz", gzip.compress("ä\n\n".encode("cp1252")))
    zipped(tmp_path / "lang=fr" / "1.zip", {"1.txt": "é".encode("cp1252")})
    samples = verified(go, tmp_path, read_as="lines", csv_options={"encoding": "cp1252"})
    assert samples == [{"text": "ä", "lang": "de"}, {"text": "", "lang": "de"}, {"text": "é", "lang": "fr"}]


def test_bad_lines_are_refused_or_skipped(go, tmp_path):
    path = put(tmp_path / "a.txt", b"one\ncaf\xe9\nthree\n\xff")
    assert "a.txt, line 2" in go.refusal(path, read_as="lines")
    assert go.resharded(path, read_as="lines", skip_bad=True) == [{"text": "one"}, {"text": "three"}]
    assert [each.place for each in go.result.skipped] == ["line 2", "line 4"]


def test_carriage_returns_that_may_end_lines_and_zero_bytes_are_refused(go, tmp_path):
    assert len(go.resharded(put(tmp_path / "a.txt", b"one\ntwo\rmore\r\nthree\n"), read_as="lines")) == 3
    for text, cause, code in (
        (b"a\nb\0\n", "Line 2 holds a zero", "oddity"),
        (b"a\rb\rc\rd\ne", "3 carriage", "ambiguous"),
    ):
        assert cause in go.refusal(put(tmp_path / "a.txt", text), read_as="lines")
        assert len(go.resharded(tmp_path / "a.txt", read_as="lines", accept=code)) == 2


def test_a_remote_file_is_read_in_parts(go, tmp_path, s3, proxy):
    lines = [f"{number} {'é' * (number % 999)}" for number in range(2200)]
    path, url = put(tmp_path / "a.txt", "\r\n".join(lines)), s3.new_bucket() + "/a.txt"
    s3.upload(path, url)
    assert [each["text"] for each in verified(go, url, read_as="lines")] == lines
    assert any(str(each.range).startswith(f"bytes={PART_BYTES}-") for each in proxy.requests)  # the second part
    assert shards_of(go, path, read_as="lines") == shards_of(go, path, read_as="lines", skip_bad=True)
