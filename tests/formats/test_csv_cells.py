"""The parser and the typing of cells, each against a plain Python statement of its rules."""

import csv
import io
import random
import re
import subprocess
import sys
from decimal import Decimal

import pyarrow as pa
import pytest

from fuzz import csv_cells as target
from shardtool.core import limits
from shardtool.formats.csv import records as csv_records
from shardtool.formats.csv import types as csv_types
from tests.support.journeys import problems_of

PIECES = [*'ab é,,\t§""\'\\\n\r\0\x1f\ufeff\xa0\u3000', "\r\n", "  ", "a b", "a long run of plain text, to fill a word"]


def random_file(chance, dialect):
    """Mostly sound rows, so that a file is not always refused on its first line."""
    delimiter, quote = dialect.delimiter, dialect.quote or '"'

    def cell():
        text = "".join(chance.choices(PIECES, k=chance.choice([0, 1, 1, 2, 5])))
        if chance.random() < 0.5:
            return " " * chance.choice([0] * 9 + [1, 3]) + quote + text.replace(quote, 2 * quote) + quote
        return text if chance.random() < 0.1 else re.sub(f"[{delimiter}\r\n]|^{quote}", "", text)

    def row():
        if chance.random() < 0.05:
            return chance.choice(["", "\ufeff"]) + delimiter.join(target.NAMES[: dialect.width])
        return delimiter.join(cell() for _ in range(dialect.width + chance.choice([0] * 9 + [-1, 1])))

    text = "".join(row() + chance.choice(["\n", "\n", "\r\n", "\r", "\n\n"]) for _ in range(chance.randrange(12)))
    return text[: chance.choice([None, -1])].encode()


@pytest.mark.parametrize(("piece_bytes", "files"), [(3, 150), (40, 250), (2**18, 600)])
def test_rows_lines_and_refusals_are_those_of_pythons_csv(monkeypatch, piece_bytes, files, thorough):
    monkeypatch.setattr(csv_records, "BATCH_BYTES", piece_bytes)
    chance = random.Random(piece_bytes)
    for _ in range(0, files, 1 if thorough else 4):
        number = chance.randrange(len(target.DIALECTS))
        target.check(number.to_bytes(2, "little") + random_file(chance, target.DIALECTS[number]))


def test_each_fuzzing_seed_passes_whole_and_cut():
    for seed in target.seeds():
        for stop in (len(seed), *range(0, len(seed), 11)):
            target.check(seed[:stop])


def test_zero_bytes_hide_no_quotation_mark_in_a_long_file():
    rows = [("long enough for the parser's fast path " * 2, f'{"x" * (n % 9)}\0"\0,\n') for n in range(5000)]
    text = "".join(f'{first},"{second.replace(chr(34), 2 * chr(34))}"\n' for first, second in rows)
    assert target.parsed(f"a,b\n{text}".encode(), target.DIALECTS[0]) == (rows, [], 0, 0)


def test_a_row_of_any_white_space_is_empty():
    spaces = [each for each in map(chr, range(0x3100)) if each.isspace()]
    others = ["\u200b", "\u180e", "\ufeff", "\x1b"]
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows([("a", "b"), *((each, each) for each in spaces + others)])
    rows, _, empty, _ = target.parsed(text.getvalue().encode(), target.DIALECTS[0])
    assert (rows, empty) == ([(each, each) for each in others], len(spaces))


def is_float(cell):
    if not re.fullmatch(r"-?(0|[1-9]\d*|(0|[1-9]\d*)?\.\d+)([eE][-+]?\d\d?)?|nan|NaN|-?inf", cell):
        return False
    if len(cell) <= 15 or repr(float(cell)) == cell:
        return True
    return Decimal(f"{float(cell):.{len(Decimal(cell).as_tuple().digits)}g}") == Decimal(cell)


SURVIVES = {
    "int": lambda cell: re.fullmatch(r"0|-?[1-9]\d*", cell) and -(2**63) <= int(cell) < 2**63,
    "float": is_float,
    "comma": lambda cell: "." not in cell and is_float(cell.replace(",", ".")),
    "bool": lambda cell: cell in ("true", "True", "TRUE", "false", "False", "FALSE"),
}


def random_cell(chance):
    number = chance.uniform(-1, 1) * 10 ** chance.randrange(-8, 20)
    return chance.choice(
        [
            "".join(chance.choices("0019--..,e+ ", k=chance.randrange(1, 5))),
            "".join(chance.choices("0019-.", k=chance.randrange(1, 6))),
            str(chance.choice([1, -1]) * (2 ** chance.choice([3, 53, 63, 64]) + chance.randrange(-2, 3))),
            chance.choice([repr(number), f"{number:.17g}", f"{number:.18e}", f"{number:.3f}".replace(".", ",")]),
            repr(number)[:-1] + "7",
            chance.choice(["true", "FALSE", "nan", "-inf", "0", "-0", "0x10", "1\n2", "NA", "", "N", "NB"]),
        ]
    )


def test_a_type_survives_exactly_where_each_cell_does():
    chance = random.Random(1)
    for _ in range(2500):
        cells = [random_cell(chance) for _ in range(chance.choice([1, 1, 2, 3]))]
        sliced = pa.array(["before", *cells, "after"])[1:-1]
        candidates = frozenset(chance.sample(sorted(SURVIVES), chance.choice([1, 2, 4, 4])))
        values = [cell for cell in cells if cell not in ("", "NA")]
        wanted = {name for name in candidates if all(map(SURVIVES[name], values))}
        assert csv_types.surviving(csv_types.values(sliced), candidates) == wanted, cells
        if "int" in wanted:
            numbers = [int(cell) if cell in values else None for cell in cells]
            assert csv_types.convert(sliced, pa.int64(), {}).to_pylist() == numbers


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2," + "é" * 990, ""),
        ("2," + "x" * 1000, "a line is over the limit of 1,000 characters"),
        ("2," + "x" * 9000, "a line is over the limit of 1,000 characters"),
        ('2,"' + "x\n" * 9000, "the quoting of line 3 is broken (its record goes on past the limit of 1,000"),
    ],
    ids=["under", "over", "far over", "never closed"],
)
def test_a_record_is_limited_by_its_characters(tmp_path, monkeypatch, row, cause):
    (tmp_path / "x.csv").write_text(f"id,text\n1,a\n{row}\n3,b\n", encoding="utf-8")
    monkeypatch.setattr(limits, "TEXT_RECORD_BYTES", 1000)
    monkeypatch.setattr(csv_records, "BATCH_BYTES", 500)
    problems = problems_of(tmp_path)
    assert cause in problems if cause else not problems


def test_reading_csv_does_not_pay_for_importing_pandas(tmp_path):
    (tmp_path / "x.csv").write_text("id,score,text\n1,0.30000000000000004,a\n,,\nid,score,text\n2,NA,b\n")
    script = (
        "import sys, shardtool; assert shardtool.inspect(sys.argv[1]).samples == 2; assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
