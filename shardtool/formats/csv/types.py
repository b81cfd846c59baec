"""Typing CSV columns. A column gets a type only if every cell survives it, and is text otherwise."""

import re
from collections.abc import Mapping
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardtool.core import arrays

TYPES = {"int": pa.int64(), "float": pa.float64(), "bool": pa.bool_()}
COMMA = "comma"  # floats written with a decimal comma
ALL = frozenset({*TYPES, COMMA})

_FLOAT = r"-?(0|[1-9][0-9]*|(0|[1-9][0-9]*)?\.[0-9]+)([eE][-+]?[0-9]{1,2})?|nan|NaN|-?inf"
_BOOLEAN = r"true|false|True|False|TRUE|FALSE"
_GROUPED = r"-?[0-9]+|-?[1-9][0-9]{0,2}[.,][0-9]{3}"
_DIGITS = r"^[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?$"
_NO_BREAK_SPACES = "\xa0\u202f"  # Between digits, these can only separate thousands.
_MISSING = re.compile(r"(?i)#?n/?a|null|none|nil|missing|\\N|[-?.]|--|#[A-Z/0]+[!?]")
_BOOKKEEPING = r"^(\([0-9][0-9.,]*\)|[0-9][0-9.,]*-)$"  # negative numbers
_FEW_SPELLINGS = 4096
_LONGEST_CODE = 8
_ALWAYS_EXACT_DIGITS = 15
_ALWAYS_EXACT_INTEGER = 2**53
_LINE_BREAK = arrays.from_bytes([b"\n"]).cast(pa.string())[0]


def _lengths(cells: pa.Array) -> NDArray[np.int32]:
    return arrays.to_numpy(pc.binary_length(cells))


def _have_values(cells: pa.Array) -> NDArray[np.bool_]:
    """False for the cells that become null in a typed column: blank lines, empty cells and `NA`."""
    offsets = arrays.value_offsets(cells)
    lengths = np.diff(offsets)
    have_values: NDArray[np.bool_] = lengths > 0
    if len(pairs := np.flatnonzero(lengths == 2)):
        text, starts = np.frombuffer(cells.buffers()[2], np.uint8), offsets[pairs]
        have_values[pairs] = (text[starts] != ord("N")) | (text[starts + 1] != ord("A"))
    return have_values


def with_nulls(array: pa.Array, have_values: NDArray[np.bool_]) -> pa.Array:
    """The array with nulls where it has no values. It is built from buffers, since a scalar would import pandas."""
    validity = arrays.from_numpy(np.append(np.zeros(array.offset, np.bool_), have_values)).buffers()[1]
    return pa.Array.from_buffers(array.type, len(array), [validity, *array.buffers()[1:]], offset=array.offset)


def _grouped(marks: str) -> str:
    return rf"^-?[1-9][0-9]{{0,2}}([{marks}][0-9]{{3}})+([.,][0-9]+)?$"


def respelled(cells: pa.Array, options: Mapping[str, str]) -> pa.Array:
    """The cells as a typed column takes them: with nulls empty, thousands not separated, and plain minus signs."""
    if null := options.get("null"):
        cells = _replaced(cells, rf"^\Q{null}\E$", ".")
    marks = options.get("thousands", "")
    if np.frombuffer(arrays.value_bytes(cells), np.uint8).max(initial=0) > 127:  # Plain ASCII has neither of these.
        cells, marks = pc.replace_substring(cells, "\u2212", "-"), marks + _NO_BREAK_SPACES
    return _replaced(cells, _grouped(marks), f"[{marks}]") if marks else cells


def _replaced(cells: pa.Array, wanted: str, removed: str) -> pa.Array:
    """Removes the matches of one pattern from the cells that match another."""
    return pc.if_else(pc.match_substring_regex(cells, wanted), pc.replace_substring_regex(cells, removed, ""), cells)


def values(cells: pa.Array) -> pa.Array:
    """The cells that would not become null in a typed column."""
    return _where(cells, _have_values(cells))


def _where(cells: pa.Array, wanted: NDArray[np.bool_]) -> pa.Array:
    return cells if wanted.all() else cells.filter(arrays.from_numpy(wanted))


def _all_match(cells: pa.Array, pattern: str) -> bool:
    """Matching all the cells as the lines of one text is several times as fast as matching each."""
    if not len(cells):
        return True
    if not re.fullmatch(pattern, cells[0].as_py()) or b"\n" in bytes(arrays.value_bytes(cells)):
        return False
    as_one_list = pa.ListArray.from_arrays(arrays.from_numpy(np.array([0, len(cells)], np.int32)), cells)
    lines = pc.binary_join(as_one_list, _LINE_BREAK)
    return bool(pc.match_substring_regex(lines, rf"^({pattern})(\n({pattern}))*$").true_count)


def surviving(cells: pa.Array, candidates: frozenset[str]) -> frozenset[str]:
    """Those of `candidates` under which none of these values changes."""
    if not len(cells) or not candidates:
        return candidates
    if "bool" in candidates and _all_match(cells, _BOOLEAN):
        return frozenset({"bool"})
    if "int" in candidates and _are_integers(cells):
        return candidates & _types_of_integers(cells, candidates)
    text = bytes(arrays.value_bytes(cells))
    has_point, has_comma = b"." in text, b"," in text
    allowed = candidates & {"float", COMMA}
    if has_comma:
        allowed -= {"float"}
    if has_point:
        allowed -= {COMMA}
    if allowed and _are_floats(pc.replace_substring(cells, ",", ".") if has_comma else cells):
        return allowed
    return frozenset()


def _are_integers(cells: pa.Array) -> bool:
    """Whether all cells are integers without leading zeros. This is much quicker than matching a pattern."""
    text, offsets = np.frombuffer(arrays.value_bytes(cells), np.uint8), arrays.value_offsets(cells)
    starts, lengths = offsets[:-1] - offsets[0], np.diff(offsets)
    are_negative = text[starts] == ord("-")
    if np.count_nonzero((text < ord("0")) | (text > ord("9"))) != np.count_nonzero(are_negative):
        return False
    if (are_negative & (lengths == 1)).any():
        return False
    return not ((text[starts + are_negative] == ord("0")) & (lengths > 1)).any()


def _types_of_integers(cells: pa.Array, candidates: frozenset[str]) -> set[str]:
    allowed = {"int", "float", COMMA}
    if not len(long := _long(cells)):
        return allowed
    try:
        numbers = arrays.to_numpy(long.cast(pa.int64()))
        long = _where(long, (numbers > _ALWAYS_EXACT_INTEGER) | (numbers < -_ALWAYS_EXACT_INTEGER))
    except pa.ArrowInvalid:
        allowed.remove("int")
    return allowed if candidates != {"int"} and _are_floats(long) else allowed & {"int"}


def could_be_thousands(cells: pa.Array) -> bool:
    return _all_match(cells, _GROUPED)


class NearMiss:
    """Notices numbers that are kept as text because of a few other cells, or of thousands separators."""

    def __init__(self) -> None:
        self._numbers = self._others = 0
        self._first = ""
        self._is_on_top = False

    def add(self, cells: pa.Array, *, are_typed: bool) -> None:
        if are_typed:
            self._numbers += len(cells)
        elif self._others <= self._numbers:  # otherwise it is plainly text
            odd = cells.filter(pc.invert(pc.match_substring_regex(cells, _DIGITS)))
            if len(odd) and not self._first:
                self._first = odd[0].as_py()
                self._is_on_top = not self._numbers and len(odd) == 1 and odd[0] == cells[0]
            grouped = pc.match_substring_regex(odd, _grouped(",. '" + _NO_BREAK_SPACES) + "|" + _BOOKKEEPING).true_count
            self._numbers += len(cells) - len(odd) + grouped
            self._others += len(odd) - grouped

    @property
    def example(self) -> str:
        """A cell that keeps such a column from being numbers, if it is one."""
        is_rare = self._numbers > 2 and self._others <= max(1, self._numbers // 20)
        return self._first if is_rare or not self._others or (self._is_on_top and self._numbers > 1) else ""

    def other_reading(self, options: Mapping[str, str]) -> str:
        """How to get numbers, if the example looks like anything but a value of its own."""
        if _MISSING.fullmatch(self._first):
            return f"Pass --csv-option 'null={self._first}' if that is how it spells every missing number."
        if re.fullmatch(_BOOKKEEPING, self._first):
            return "If that is a negative number, export the file with minus signs in front."
        if grouped := re.fullmatch(_grouped(",. '"), self._first):
            mark = {" ": "space", "'": "apostrophe"}.get(grouped[1][0], grouped[1][0])
            return "" if "thousands" in options else f"Pass --csv-option thousands={mark} if that separates thousands."
        if self._is_on_top and self._others == 1 and "skip_rows" not in options:
            if options.get("header") == "false":
                return "Leave out --csv-option header=false if that row is the header."
            return (
                "Pass --csv-option skip_rows=1 if its row is the header, or skip_rows=0 if it is data. If that row "
                "gives units, delete it."
            )
        return ""


class Spellings:
    """Collects the short decimals of a column, for as long as they are few enough to be codes such as 1.10."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self._are_measures = False

    def add(self, cells: pa.Array) -> None:
        if self._are_measures or not len(cells):
            return
        distinct = pc.unique(cells) if _lengths(cells).max() <= _LONGEST_CODE else None
        if distinct is None or len(distinct) > _FEW_SPELLINGS or len(self.seen) > _FEW_SPELLINGS:
            self.seen, self._are_measures = set(), True
        else:
            self.seen.update(distinct.to_pylist())


def equal_as_floats(spellings: set[str]) -> list[str]:
    """Two cells such as 1.1 and 1.10, if there are any."""
    padded = (cell for cell in sorted(spellings) if re.fullmatch(r"\d+\.\d*[1-9]0+", cell))
    return next(([cell.rstrip("0"), cell] for cell in padded if cell.rstrip("0") in spellings), [])


def _long(cells: pa.Array) -> pa.Array:
    return _where(cells, _lengths(cells) > _ALWAYS_EXACT_DIGITS)


def _are_floats(cells: pa.Array) -> bool:
    if not _all_match(cells, _FLOAT):
        return False
    if not len(long := _long(cells)):
        return True
    # Most programs write the fewest digits that name a float, as pyarrow does. Only the other cells need Python.
    others = long.filter(pc.not_equal(long.cast(pa.float64()).cast(pa.string()), long))
    return all(map(_is_exact, others.to_pylist()))


def _is_exact(cell: str) -> bool:
    """Whether the float, printed to as many digits, is the same number."""
    if repr(number := float(cell)) == cell:
        return True
    written = Decimal(cell)
    return Decimal(f"{number:.{len(written.as_tuple().digits)}g}") == written


def convert(cells: pa.Array, kind: pa.DataType, options: Mapping[str, str]) -> pa.Array:
    if kind not in TYPES.values():
        return cells
    cells = respelled(cells, options)
    if not (have_values := _have_values(cells)).all():
        cells = with_nulls(cells, have_values)
    if kind == TYPES["float"] and b"," in bytes(arrays.value_bytes(cells)):
        cells = pc.replace_substring(cells, ",", ".")
    return cells.cast(kind)
