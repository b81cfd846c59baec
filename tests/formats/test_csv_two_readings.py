"""CSV that could be read in two ways is flagged, and the advice leads to the data that its author meant."""

import csv
import io
import re

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import shardtool
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest
from shardtool.formats.csv import records as csv_records
from tests.support.cluster import read_back
from tests.support.journeys import accept_flags, problems_of
from tests.support.trees import doubted


def saved(folder, text, name="x.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def joined(rows, delimiter="\t", end="\n"):
    return "".join(delimiter.join(map(str, row)) + end for row in rows)


def rows_of(go, source, accept=None, **csv_options):
    table = pq.read_table(go.reshard(source, accept=accept, csv_options=csv_options) / "shards")
    return [tuple(row.values()) for row in table.to_pylist()]


def settled(go, source, message, option):
    """The rows under an option that the message advises."""
    assert option in message
    return rows_of(go, source, **dict([option.split("=")]))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(csv_records, "BATCH_BYTES", 4)


SAID = ['"Wait here', "a plain one", 'and so it ends"', "the last"]
CLIPS = [(n, said, 2) for n, said in enumerate(SAID)]
STRAY = {
    "tabs": (CLIPS, "\t", "\n"),
    "commas": (CLIPS, ",", "\r\n"),
    "first column": ([(said, n, "x") for n, said in enumerate(SAID)], "|", "\r"),
    "last column": ([(n, "x", said) for n, said in enumerate(SAID)], ";", "\n"),
    "ditto marks": ([(1, "ant", "x"), (2, '"', "y"), (3, '"', "z")], "\t", "\n"),
    "closed in another column": ([(0, "a", "b"), (1, '"open', "c"), (2, "d", '5"'), (3, "e", "f")], "\t", "\n"),
}


@pytest.mark.parametrize("case", STRAY)
def test_stray_quotes_that_join_rows_are_refused(tmp_path, go, case):
    rows, delimiter, end = STRAY[case]
    source = saved(tmp_path, joined([("a", "b", "c"), *rows], delimiter, end))
    message = go.refused(source)
    assert re.search(r"x.csv: Quotation marks join lines \d to 4 into one row", message)
    assert message.startswith(go.refusal(source, skip_bad=True))
    assert settled(go, source, message, "quote=none") == rows


def test_stray_quotes_are_found_deep_in_a_large_file(tmp_path, go):
    rows = [(n, "an ordinary sentence of some length", 2) for n in range(60_000)]
    rows[35_000], rows[59_000] = CLIPS[0], CLIPS[2]
    source = saved(tmp_path, joined([("clip", "sentence", "votes"), *rows]))
    message = go.refusal(source)
    assert "lines 35002 to 59002" in message
    assert settled(go, source, message, "quote=none") == rows


@pytest.mark.parametrize("rows", [[(f"clip {chr(97 + n)}", said) for n, said in enumerate(SAID)], [*zip(SAID)]])
def test_stray_quotes_without_numbers_to_confirm_them_are_refused(tmp_path, go, rows):
    source = saved(tmp_path, joined([("a", "b")[: len(rows[0])], *rows]), "x.tsv")
    quoted = rows_of(go, source, "ambiguous")
    message = doubted(go, source, "ambiguous")
    assert settled(go, source, message, "quote=none") == rows
    assert settled(go, source, message, 'quote="') == quoted and len(quoted) == 2


def test_stray_quotes_beside_real_quoting_are_refused(tmp_path, go):
    source = saved(tmp_path, joined([("a", "b", "c"), *CLIPS, (4, '"one, two"', 2)], ","))
    assert len(rows_of(go, source, "ambiguous")) == 3
    assert "Other lines have too many or too few cells with quote=none" in doubted(go, source, "ambiguous")


def test_a_cell_that_really_holds_rows_can_be_kept(tmp_path, go):
    source = saved(tmp_path, 'id,table\n1,"a\n2,b"\n')
    assert settled(go, source, go.refusal(source), 'quote="') == [(1, "a\n2,b")]


@pytest.mark.parametrize(
    "rows",
    [
        [(1, "two\nlines"), (2, "a paragraph\n\nand another")],
        [(1, "12 Main St\nSpringfield,IL"), (2, "plain")],
        [("Ann", "12 Main St\nSpringfield, IL"), ("Bo", "plain")],
        [(1, "a\n2,b"), (2, "two\nlines"), (3, "and\nmore")],
        [("x", "a\nb,c"), ("y", "one,two")],
        [("two\nlines",), ("one, two",)],
        [('two\n"lines"',), ("one",)],
    ],
)
def test_ordinary_cells_of_several_lines_are_not_flagged(tmp_path, go, rows):
    text = io.StringIO()
    csv.writer(text).writerows([("a", "b")[: len(rows[0])], *rows])
    assert rows_of(go, saved(tmp_path, text.getvalue())) == rows


WORDS = ["ant", "bee", "cow", "doe"]


@pytest.mark.parametrize(
    "form",
    [
        "http://example.invalid/{word}",
        "clips/{word}.WAV",
        "{word}@example.invalid",
        "2024-01-0{n} 10:00:00",
        "{n}/1/2024",
        "{n}f2504e0-4f89-11d3-9a0c-0305e82c3301",
        "[{n}, 2]",
    ],
)
def test_a_first_row_in_the_form_of_the_data_is_refused(tmp_path, go, form):
    rows = [(word, form.format(n=n, word=word)) for n, word in enumerate(WORDS)]
    source = saved(tmp_path, joined(rows), "x.tsv")
    assert settled(go, source, go.refusal(source), "header=false") == rows


def test_captions_without_a_header_are_flagged_by_every_command(tmp_path, go):
    rows = [(f"a photo of item {n} .", f"http://example.invalid/{n}.jpg") for n in range(5)]
    source = saved(tmp_path, joined(rows), "pairs.tsv")
    message = go.refused(source)
    assert settled(go, source, message, "header=false") == rows
    assert settled(go, source, message, "header=true") == rows[1:]


@pytest.mark.parametrize(
    "cells",
    [
        ["ham", "spam", "ham", "ham"],
        ["LJ001-0001", "LJ001-0002", "LJ002-0001", "LJ010-0100"],
        ["Go.", "Run!", "Who?", "I see."],
        ["a cat on a mat", "two dogs in the park", "a red car", "some birds on a wire"],
        ["docs/a.txt", "docs/b.txt", "c/d.md", "e/f.py"],
        [1, None, 3, 4],
        [1e-05, 0.5, 2e-07, 1.5],
    ],
    ids=["labels", "ids", "sentences", "captions", "paths", "missing numbers", "exponents"],
)
def test_a_first_row_that_only_resembles_the_data_is_refused(tmp_path, go, cells):
    rows = list(zip(WORDS, cells, strict=True))
    source = saved(tmp_path, joined(rows).replace("None", ""), "x.tsv")
    assert rows_of(go, source, "ambiguous") == rows[1:]
    assert settled(go, source, doubted(go, source, "ambiguous"), "header=false") == rows


def test_a_first_row_of_data_with_equal_cells_is_not_advised_away(tmp_path, go):
    source = saved(tmp_path, "taxi,taxi\ndog,chien\n")
    assert settled(go, source, go.refusal(source), "header=false") == [("taxi", "taxi"), ("dog", "chien")]


@pytest.mark.parametrize(
    ("text", "option", "rows"),
    [
        ("Who,,Where\nname,job,town\nAnn,cook,Oslo\n", "skip_rows=1", [("Ann", "cook", "Oslo")]),
        ("Survey,March\nwho,age\nAnn,31\nBo,45\n", "skip_rows=1", [("Ann", 31), ("Bo", 45)]),
        ("Customers,March\nname,city\nAnn,Oslo\n", "skip_rows=1", [("Ann", "Oslo")]),
        ("# Exported today\n# by me\nname\nAnn\n", "skip_rows=2", [("Ann",)]),
    ],
    ids=["group titles", "above numbers", "above usual names", "comments"],
)
def test_a_title_as_wide_as_the_rows_is_refused(tmp_path, go, text, option, rows):
    source = saved(tmp_path, text)
    (code,) = accept_flags(message := go.refused(source))
    with_title = rows_of(go, source, code)
    assert settled(go, source, message, option) == rows
    assert settled(go, source, message, "skip_rows=0") == with_title


@pytest.mark.parametrize("last", ["Total,,5", ",grand total:,5"])
def test_a_last_row_of_totals_is_refused(tmp_path, go, small_chunks, last):
    saved(tmp_path, "name,town,votes\nCy,Rome,1\n", "without.csv")
    saved(tmp_path, f"name,town,votes\nAnn,Oslo,2\nBo,Oslo,3\n{last}\n")
    assert "totals=skip" in doubted(go, tmp_path, "oddity")
    assert [row["name"] for row in go.both(tmp_path, csv_options={"totals": "skip"})] == ["Cy", "Ann", "Bo"]
    assert len(rows_of(go, tmp_path, totals="keep")) == len(rows_of(go, tmp_path, "oddity")) == 4


def test_parts_without_headers_do_not_become_half_empty_columns(tmp_path, go):
    saved(tmp_path, "ant,fourmi\nbee,abeille\n", "0.csv")
    saved(tmp_path, "cow,vache\ndog,chien\n", "1.csv")
    rows = settled(go, tmp_path, doubted(go, tmp_path, "mixed"), "header=false")
    assert rows == [("ant", "fourmi"), ("bee", "abeille"), ("cow", "vache"), ("dog", "chien")]


@pytest.mark.parametrize("end", ["\n", "\r\r\n"])
def test_blank_lines_that_are_plainly_layout_need_no_flag(tmp_path, go, end):
    text = joined(zip(["v", *range(9)]), end=end) + "\n" * (end == "\n")
    assert rows_of(go, saved(tmp_path, text)) == [*zip(range(9))]


@pytest.mark.parametrize(
    "text",
    [
        "# x\n1.5\n2.5\n",
        "caption,image.url\na cat on a mat,http://example.invalid/a.jpg\n",
        "city,2024-01-01,2024-01-02\nOslo,1,2\nRome,3,4\n",
        "id,How did you hear about us?\n1,From a friend of mine\n2,I saw it on a bus\n",
        ",0,1\n0,5,6\n1,7,8\n",
        "0,1\n5,6\n7,8\n",
        "sentence1,label\nA man sings.,yes\nsentence1,label\nA dog runs.,no\n",
    ],
)
def test_real_headers_are_not_flagged(tmp_path, text):
    assert problems_of(saved(tmp_path, text)) == ""


@pytest.mark.parametrize(
    "values", [[1.5, None, 2.5, None, 3.5], ["b", None, None, "a", "", None, "b"], [True, None, False]]
)
@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_blank_lines_in_one_column_are_nulls(tmp_path, go, small_chunks, values, end):
    written = io.BytesIO()
    pyarrow.csv.write_csv(pa.table({"v": values}), written)
    source = saved(tmp_path, written.getvalue().replace(b"\n", end))
    assert go.both(source) == [{"v": value} for value in values]


@pytest.mark.parametrize(
    ("text", "doubt", "by_default", "with_nulls"),
    [
        ("v\n1\n2\n\n\n", "ends in blank lines (2)", [1, 2], [1, 2, None, None]),
        ("v\n1\n\n2\n\n", "ends in blank lines (1)", [1, None, 2, None], [1, None, 2, None]),
        ("v\n\n1\n\n2\n", "every second line is blank", [1, 2], [None, 1, None, 2]),
        ("v\r\r\n1\r\r\n2\r\r\n", "every second line is blank", [1, 2], [None, 1, None, 2, None]),
    ],
)
def test_blank_lines_that_may_be_layout_are_refused(tmp_path, go, text, doubt, by_default, with_nulls):
    source = saved(tmp_path, text)
    assert rows_of(go, source, "ambiguous") == [*zip(by_default)]
    message = doubted(go, source, "ambiguous")
    assert doubt in message
    assert settled(go, source, message, "blank_lines=null") == [*zip(with_nulls)]
    assert settled(go, source, message, "blank_lines=skip") == [(1,), (2,)]


def test_a_column_that_only_begins_as_if_double_spaced_keeps_its_nulls(tmp_path, go, small_chunks):
    assert rows_of(go, saved(tmp_path, "v\n\n1\n\n2\n\n3\n4\n")) == [*zip([None, 1, None, 2, None, 3, 4])]


def test_one_column_without_a_header_may_begin_with_a_null(tmp_path, go):
    assert rows_of(go, saved(tmp_path, "\n1\n2\n"), header=False) == [(None,), (1,), (2,)]


def test_a_manifest_that_counted_no_blank_lines_keeps_its_samples(tmp_path, go):
    """Release 0.1.0 wrote such manifests, with no option in them."""
    source, path = saved(tmp_path, "v\n1\n\n2\n3\n"), go.fresh() / "manifest.json"
    shardtool.plan(source, output=path, world_size=1, csv_options={"blank_lines": "skip"})
    manifest = codec.decode(path.read_bytes(), Manifest, str(path))
    manifest.datasets[0].csv_options, manifest.datasets[0].shards[0].dialect = {}, None
    path.write_bytes(codec.encode(manifest))
    assert read_back(path, go.fresh()) == [{"v": 1}, {"v": 2}, {"v": 3}]
    assert not shardtool.verify(path).problems


def test_blank_lines_between_wider_rows_are_never_rows(tmp_path):
    found = shardtool.inspect(saved(tmp_path, "a,b\n\n1,2\n\n"), csv_options={"blank_lines": "null"})
    assert (found.samples, found.ignored, found.problems) == (1, {"empty rows": 2}, [])


def test_one_column_whose_cells_all_hold_a_semicolon(tmp_path, go):
    cells = [f"part {n}; rest {n}" for n in range(9)]
    source = saved(tmp_path, joined([cell] for cell in ["text", *cells]))
    assert "or delimiter=tab if the file has one column" in go.refused(source)
    assert go.both(source, csv_options={"delimiter": "tab"}) == [{"text": cell} for cell in cells]
