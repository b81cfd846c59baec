"""Typing CSV columns. A column gets a type only if every cell survives it, and is text otherwise."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

TYPES = {"int": pa.int64(), "float": pa.float64(), "bool": pa.bool_()}
COMMA = "comma"  # floats written with a decimal comma
ALL = frozenset({*TYPES, COMMA})

_NULLS = ("", "NA")
_INTEGER = r"^(0|-?[1-9][0-9]*)$"
_FLOAT = r"^(-?(0|[1-9][0-9]*|(0|[1-9][0-9]*)?\.[0-9]+)([eE][-+]?[0-9]{1,2})?|nan|NaN|-?inf)$"
_BOOLEAN = r"^(true|false|True|False|TRUE|FALSE)$"
_GROUPED = r"^(-?[0-9]+|-?[1-9][0-9]{0,2}[.,][0-9]{3})$"
_DIGITS = r"^[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?$"
_THOUSANDS = r"^-?[1-9][0-9]{0,2}((,[0-9]{3})+(\.[0-9]+)?|([. \x{a0}\x{202f}'][0-9]{3})+,[0-9]+)$"
_ALWAYS_EXACT_DIGITS = 15


def values(cells: pa.Array) -> pa.Array:
    """The cells that would not become null in a typed column."""
    return cells.filter(pc.invert(pc.is_in(cells, pa.array(_NULLS))))


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py() is True


def surviving(cells: pa.Array, candidates: frozenset[str]) -> frozenset[str]:
    """Those of `candidates` under which none of these values changes."""
    tests = {
        "int": lambda: _all_match(cells, _INTEGER) and all(-(2**63) <= int(cell[:21]) < 2**63 for cell in _long(cells)),
        "float": lambda: _are_floats(cells),
        COMMA: lambda: _all_match(cells, r"^[^.]*$") and _are_floats(pc.replace_substring(cells, ",", ".")),
        "bool": lambda: _all_match(cells, _BOOLEAN),
    }
    return frozenset(name for name in candidates if tests[name]())


def could_be_thousands(cells: pa.Array) -> bool:
    return _all_match(cells, _GROUPED)


class NearMiss:
    """Notices numbers that are kept as text because of a row of units or totals, or of thousands separators."""

    def __init__(self) -> None:
        self._numbers = self._others = 0
        self._first = ""

    def add(self, cells: pa.Array, *, are_typed: bool) -> None:
        if are_typed:
            self._numbers += len(cells)
        elif self._others <= self._numbers:  # otherwise it is plainly text
            odd = cells.filter(pc.invert(pc.match_substring_regex(cells, _DIGITS)))
            grouped = pc.match_substring_regex(odd, _THOUSANDS).true_count
            self._numbers += len(cells) - len(odd) + grouped
            self._others += len(odd) - grouped
            self._first = self._first or (odd[0].as_py() if len(odd) else "")

    @property
    def example(self) -> str:
        """A cell that keeps such a column from being numbers, if it is one."""
        return self._first if self._numbers > 2 and self._others <= max(1, self._numbers // 20) else ""


def _long(cells: pa.Array) -> list[str]:
    long: list[str] = cells.filter(pc.greater(pc.binary_length(cells), _ALWAYS_EXACT_DIGITS)).to_pylist()
    return long


def _are_floats(cells: pa.Array) -> bool:
    return _all_match(cells, _FLOAT) and all(map(_is_exact, _long(cells)))


def _is_exact(cell: str) -> bool:
    """Whether the float, printed to as many digits, is the same number."""
    if repr(number := float(cell)) == cell:
        return True
    written = Decimal(cell)
    return Decimal(f"{number:.{len(written.as_tuple().digits)}g}") == written


def convert(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    if kind not in TYPES.values():
        return cells
    cells = pc.if_else(pc.is_in(cells, pa.array(_NULLS)), None, cells)
    return (pc.replace_substring(cells, ",", ".") if kind == TYPES["float"] else cells).cast(kind)
