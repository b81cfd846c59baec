"""The user's encoding is obeyed, and a byte order mark that contradicts it is reported."""

import codecs

import pytest

from tests.support.journeys import problems_of

NAMES = "name,n\nZoë,1\n"


def saved(folder, content):
    (folder / "x.csv").write_bytes(content)
    return folder / "x.csv"


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (NAMES.encode("utf-8-sig"), "utf-8"),
        (NAMES.encode("utf-8-sig"), "UTF8"),
        (NAMES.encode(), "utf-8-sig"),
        (codecs.BOM_UTF16_LE + NAMES.encode("utf-16-le"), "utf-16-le"),
        (codecs.BOM_UTF16_BE + NAMES.encode("utf-16-be"), "utf-16"),
        (NAMES.encode("utf-16-be"), "utf-16"),
        (NAMES.encode("utf-32"), None),
    ],
)
def test_a_byte_order_mark_is_never_part_of_a_name(tmp_path, go, content, encoding):
    options = {"encoding": encoding} if encoding else {}
    assert go.resharded(saved(tmp_path, content), csv_options=options) == [{"name": "Zoë", "n": 1}]
    assert not go.result.warnings


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (NAMES.encode("utf-8-sig"), "cp1252"),
        (NAMES.encode("utf-16"), "utf-8"),
        (codecs.BOM_UTF16_LE + NAMES.encode("utf-16-le"), "utf-16-be"),
    ],
)
def test_an_encoding_that_contradicts_a_true_mark_is_refused(tmp_path, go, content, encoding):
    message = go.refused(saved(tmp_path, content), csv_options={"encoding": encoding})
    assert "x.csv begins with the byte order mark of UTF-" in message and "Leave the option out" in message
    assert go.resharded(tmp_path) == [{"name": "Zoë", "n": 1}]


def test_the_users_encoding_wins_over_a_false_mark(tmp_path, go):
    source = saved(tmp_path, codecs.BOM_UTF8 + NAMES.encode("cp1252"))
    assert "--csv-option encoding=cp1252" in go.refusal(source)
    assert go.resharded(source, csv_options={"encoding": "cp1252"}) == [{"name": "Zoë", "n": 1}]
    assert "it is not valid UTF-8" in problems_of(source, csv_options={"encoding": "cp1252"})


@pytest.mark.parametrize("bad", [b"\xeb", b"\xed\xa0\x80", b"\xfe"])
def test_a_bad_byte_is_found_deep_in_a_file(tmp_path, go, bad):
    source = saved(tmp_path, b"name,n\n" + (b"x" * 1000 + b",1\n") * 1100 + b"Zo" + bad + b",1\n")
    assert "x.csv is not valid utf-8, near b'xxx" in go.refusal(source)
