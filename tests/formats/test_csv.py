import csv
import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardtool
from shardtool.core.errors import UsageError
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest
from shardtool.formats.tables.schemas import encode_schema
from tests.support.cluster import read_back
from tests.support.journeys import accept_flags, problems_of
from tests.support.trees import doubted

CLEAN = 'id,name,score\n1,Zoë,1.5\n2,"two\nlines, ""quoted""",22.25\n3,€,\n'
RECORDS = [
    {"id": 1, "name": "Zoë", "score": 1.5},
    {"id": 2, "name": 'two\nlines, "quoted"', "score": 22.25},
    {"id": 3, "name": "€", "score": None},
]


def rewritten(**dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


SAVED = {
    "x.csv": CLEAN,
    "crlf.CSV": rewritten(),
    "cr.csv": rewritten(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons.csv": rewritten(delimiter=";"),
    "decimal-commas.csv": rewritten(delimiter=";").replace(".", ","),
    "tabs.csv": rewritten(delimiter="\t"),
    "bars.txt": rewritten(delimiter="|"),
    "spaced.csv": CLEAN.replace(",", ", ").replace("lines, ", "lines,"),
    "hint.csv": "sep=;\n" + rewritten(delimiter=";"),
    "empty-rows.csv": "\n,,\n" + CLEAN.replace("1.5\n", "1.5\n\n,,\n , , \n") + ",,\n\n",
    "unused-columns.csv": rewritten().replace("\r\n", ",,\n"),
    "two-joined.csv": CLEAN.replace("1.5\n", "1.5\n\ufeffid,name,score\n"),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "unicode-text.tsv": rewritten(delimiter="\t").encode("utf-16"),
    "x.csv.gz": gzip.compress(CLEAN.encode()),
}
AMBIGUOUS = {
    "title": ("Sales 2024\n" + CLEAN, "skip_rows", "1"),
    "padded title": ("Sales 2024,,\n,,\n" + CLEAN, "skip_rows", "2"),
    "encoding": (CLEAN.encode("cp1252"), "encoding", "cp1252"),
    "decimal": (rewritten(delimiter="\t").replace(".", ","), "decimal", ","),
    "backslashes": (CLEAN.replace('""quoted""', '\\"quoted\\"'), "escape", "backslash"),
}


def saved(folder, text, name="x.csv"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def test_a_clean_file_has_no_problems(tmp_path):
    assert problems_of(saved(tmp_path, CLEAN)) == ""


@pytest.mark.parametrize("name", SAVED)
def test_csv_is_read_however_it_was_saved(tmp_path, go, name):
    assert go.both(saved(tmp_path, SAVED[name], name)) == RECORDS


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_the_option_that_a_refusal_names_settles_it(tmp_path, go, case):
    text, option, value = AMBIGUOUS[case]
    assert f"--csv-option {option}={value}" in go.refused(saved(tmp_path, text))
    assert go.both(tmp_path, csv_options={option: value}) == RECORDS


def test_a_first_row_of_data_is_not_taken_for_a_header(tmp_path, go):
    assert "--csv-option header=false" in go.refused(saved(tmp_path, "1,a\n2,b\n3,\n"))
    assert go.both(tmp_path, csv_options={"header": False})[0] == {"column_0": 1, "column_1": "a"}


def test_two_separators_that_both_fit_are_not_guessed_between(tmp_path, go):
    assert "both ',' and ';'" in go.refused(saved(tmp_path, "a,b;c\nx,y;z\n"))
    assert go.both(tmp_path, csv_options={"delimiter": ";"}) == [{"a,b": "x,y", "c": "z"}]


@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
def test_a_mark_that_could_separate_thousands_is_not_guessed_at(tmp_path, go, mark, other):
    assert f"--csv-option decimal={mark}" in go.refused(saved(tmp_path, f"a;b\nx;2{mark}500\n"))
    assert go.both(tmp_path, csv_options={"decimal": mark}) == [{"a": "x", "b": 2.5}]
    assert go.both(tmp_path, csv_options={"decimal": other}) == [{"a": "x", "b": f"2{mark}500"}]


def test_quotation_marks_that_are_only_text_can_be_kept(tmp_path, go):
    source = saved(tmp_path, 'id\ttxt\n1\t"Stop" he said\n2\t"open\n3\tend\n', "x.tsv")
    assert "--csv-option quote=none" in go.refused(source)
    assert [row["txt"] for row in go.both(source, csv_options={"quote": "none"})] == ['"Stop" he said', '"open', "end"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "8"], ["007", "8"]),
        (["null", "NA", "", "x"], ["null", "NA", "", "x"]),
        (["NA", "NA"], ["NA", "NA"]),
        (["1", "null"], ["1", "null"]),
        (["9007199254740993", "", "NA"], [2**53 + 1, None, None]),
        (["9007199254740993", "0.5"], ["9007199254740993", "0.5"]),
        (["123456789012345678901234", "1"], ["123456789012345678901234", "1"]),
        (["0.12345678901234567890123", "1"], ["0.12345678901234567890123", "1"]),
        (["+4912345", "1"], ["+4912345", "1"]),
        (["1", "0.1", "1e-05", "0.30000000000000004"], [1.0, 0.1, 1e-05, 0.30000000000000004]),
        (["1e999", "1"], ["1e999", "1"]),
        (["TRUE", "false", ""], [True, False, None]),
        (["2024-01-02", "01/02/2024"], ["2024-01-02", "01/02/2024"]),
    ],
)
def test_a_column_is_typed_only_if_every_cell_survives(tmp_path, go, cells, values):
    source = saved(tmp_path, "name,v\n" + "".join(f"x,{cell}\n" for cell in cells))
    assert repr([row["v"] for row in go.resharded(source)]) == repr(values)


@pytest.mark.parametrize(
    ("cell", "option", "number"),
    [
        ("n/a", "null=n/a", None),
        ("?", "null=?", None),
        ("1,234.5", "thousands=,", 1234.5),
        ("1,234", "thousands=,", 1234),
        ("1 234 567", "thousands=space", 1234567),
        ("1'234", "thousands=apostrophe", 1234),
    ],
)
def test_numbers_are_not_kept_as_text_unasked(tmp_path, go, cell, option, number):
    source = saved(tmp_path, f'name,v,zip\nx,1,007\nx,2,10\nx,3,11\n"{cell}","{cell}",12\n')
    (code,) = accept_flags(message := go.refused(source))
    assert option in message
    rows = go.both(source, csv_options=dict([option.split("=")]))
    assert [row["v"] for row in rows] == [1, 2, 3, number] and rows[-1]["name"] == cell
    assert [row["v"] for row in go.resharded(source, accept=code)] == ["1", "2", "3", cell]


@pytest.mark.parametrize("cell", ["(2.5)", "2.5-"])
def test_negative_numbers_of_bookkeepers_are_not_kept_as_text_unasked(tmp_path, go, cell):
    assert "minus signs in front" in doubted(go, saved(tmp_path, f"name,v\na,1.5\nb,{cell}\nc,{cell}\n"), "oddity")


def test_a_value_of_its_own_among_numbers_keeps_them_as_text(tmp_path, go):
    source = saved(tmp_path, "name,v\nx,1\nx,2\nx,3\nx,12b\n")
    assert [row["v"] for row in go.both(source)] == ["1", "2", "3", "12b"]
    assert "The column 'v' is mostly numbers, but a cell such as '12b'" in problems_of(source)


@pytest.mark.parametrize("space", ["\xa0", "\u202f"])
def test_spaces_that_do_not_break_separate_thousands(tmp_path, go, space):
    source = saved(tmp_path, f"score;count\n4,5;1{space}200\n1{space}000,25;\u221235\n")
    assert go.both(source) == [{"score": 4.5, "count": 1200}, {"score": 1000.25, "count": -35}]


@pytest.mark.parametrize("parts", [["a,1.1\nb,1.10\n"], ["a,1.1\n", "b,1.10\n"]])
def test_codes_that_would_become_one_number_are_refused(tmp_path, go, parts):
    for number, rows in enumerate(parts):
        saved(tmp_path, "name,code\n" + rows, f"{number}.csv")
    assert "decimal=." in doubted(go, tmp_path, "ambiguous")
    assert [row["code"] for row in go.both(tmp_path, accept="ambiguous")] == ["1.1", "1.10"]
    assert [row["code"] for row in go.both(tmp_path, csv_options={"decimal": "."})] == [1.1, 1.1]


def test_padded_decimals_are_numbers(tmp_path, go):
    rows = go.both(saved(tmp_path, "price,age\n1.10,1\n2.50,1.0\n1.10,0.5\n"))
    assert [tuple(row.values()) for row in rows] == [(1.1, 1), (2.5, 1), (1.1, 0.5)]


def test_a_manifest_keeps_the_types_and_rows_that_it_was_planned_with(tmp_path, go):
    """Earlier releases read this file without a doubt, as floats and text, and stored no option."""
    source, path = saved(tmp_path, "name,code,count\na,1.1,1\xa0200\nTotal,1.10,35\n"), go.fresh() / "manifest.json"
    shardtool.plan(source, output=path, world_size=1, csv_options={"totals": "keep", "decimal": "."})
    manifest = codec.decode(path.read_bytes(), Manifest, str(path))
    manifest.datasets[0].csv_options, manifest.datasets[0].shards[0].dialect = {}, None
    manifest.datasets[0].schema = encode_schema(pa.schema({"name": "string", "code": "float64", "count": "string"}))
    path.write_bytes(codec.encode(manifest))
    rows = [tuple(row.values()) for row in read_back(path, go.fresh())]
    assert rows == [
        ("a", 1.1, "1\xa0200"),
        ("Total", 1.1, "35"),
    ]


def test_a_late_cell_of_text_and_line_breaks_at_block_edges_change_no_value(tmp_path, go):
    rows = [(str(number), "a\n" * 30) for number in range(40_000)] + [("text", "")]
    with open(tmp_path / "x.csv", "w", newline="") as file:
        csv.writer(file).writerows([("v", "lines"), *rows])
    table = pq.read_table(go.reshard(tmp_path) / "shards")
    assert list(zip(*table.to_pydict().values(), strict=True)) == rows


def test_types_are_settled_over_all_files(tmp_path, go):
    saved(tmp_path, "a,b,c\n1,1,\n", "year=2023/0.csv")
    saved(tmp_path, "c;b;a\n7;0,5;007\n", "year=2024/0.csv")
    saved(tmp_path, "a,b,c\n", "year=2025/0.csv")
    saved(tmp_path, "", "year=2026/0.csv")
    saved(tmp_path, "", "_SUCCESS")
    assert go.both(tmp_path) == [
        {"a": "1", "b": 1.0, "c": None, "year": 2023},
        {"a": "007", "b": 0.5, "c": 7, "year": 2024},
    ]


def test_a_ragged_row_is_refused_or_skipped_by_its_line(tmp_path, go):
    source = saved(tmp_path, CLEAN.replace("3,€", "9,short\n3,€"))
    assert "x.csv, line 5: it has 2 cells, not 3" in go.refused(source)
    assert go.resharded(source, skip_bad=True) == RECORDS
    assert [each.place for each in go.result.skipped] == ["line 5"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<!DOCTYPE html>\n<p>Sign in</p>\n", "it is not CSV, but text that begins '<!DOCTYPE"),
        (b"version https://git-lfs.example/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"PK\x03\x04\x14\x00\xff", "Excel workbook"),
        (b"a,a\nx,y\n", "two columns are named 'a'"),
        (b'a,b\n1,"never closed\n2,x\n', "the quoting of line 2 is broken"),
    ],
    ids=["page", "pointer", "workbook", "names", "quote"],
)
def test_what_is_not_a_table_is_refused(tmp_path, go, content, cause):
    assert cause in go.refused(saved(tmp_path, content))


@pytest.mark.parametrize("options", [{"sep": ";"}, {"delimiter": ";;"}, {"encoding": "hex"}, {"skip_rows": -1}])
def test_a_wrong_option_is_a_usage_error(tmp_path, options):
    with pytest.raises(UsageError, match=f"--csv-option {next(iter(options))}"):
        shardtool.inspect(saved(tmp_path, CLEAN), csv_options=options)


def test_one_character_cannot_both_delimit_and_quote(tmp_path):
    with pytest.raises(shardtool.Error, match="delimiter and quote are both"):
        shardtool.inspect(tmp_path, csv_options={"delimiter": "'", "quote": "'"})
