"""Blank lines in a CSV file of one column, where that is how pyarrow, DuckDB and spreadsheets write a null."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.formats.base import DataFile, Findings
from shardtool.formats.csv.records import Flags, Records
from shardtool.formats.csv.types import with_nulls

_NULLS_AT_ONCE = 2**14
_SURELY_LAYOUT = 8
_ADVICE = "Pass --csv-option blank_lines=null if each is a row without a value, or blank_lines=skip if not."


def is_double_spaced(chunks: Iterable[Records]) -> bool:
    """Whether every second line is blank, from the header on. In most files, the first chunk says no."""
    position = filled = 0
    for records in chunks:
        places = position + np.flatnonzero(~records.are_blank())
        if (places & 1).any():
            return False
        position, filled = position + len(records), filled + len(places)
    return filled > 1


class BlankLines:
    """Puts a null where each blank line was, unless the user or the file's layout says that they are not rows."""

    def __init__(self, file: DataFile, findings: Findings, choice: str | None, *, double_spaced: bool) -> None:
        self._file = file
        self._findings = findings
        self._choice = choice
        self._double_spaced = double_spaced
        self._held = 0  # Blank lines wait here until a later value shows that they do not end the file.
        self._has_nulls = False

    def restore(self, cells: pa.Array, are_blank: Flags) -> Iterator[pa.Array]:
        """`are_blank` has one false entry for each of `cells`."""
        if self._choice == "skip" or self._double_spaced or not len(cells):
            self._held += len(are_blank) - len(cells)
            yield cells
            return
        stop = np.flatnonzero(~are_blank)[-1] + 1
        self._has_nulls |= bool(self._held or stop > len(cells))
        yield from self._held_nulls()
        self._held = int(len(are_blank) - stop)
        if stop > len(cells):
            have_values = ~are_blank[:stop]
            cells = cells.take(with_nulls(arrays.from_numpy(np.cumsum(have_values) - have_values), have_values))
        yield cells

    def finish(self) -> Iterator[pa.Array]:
        if not self._held:
            return
        are_rows = self._choice == "null" or self._has_nulls
        if self._choice is None:
            doubt = "every second line is blank" if self._double_spaced else f"ends in blank lines ({self._held:,})"
            message = f"It has one column, and {doubt}. {_ADVICE}"
            # Editors leave one blank line at the end, and missing values do not alternate with others for long.
            if not are_rows and (self._held >= _SURELY_LAYOUT if self._double_spaced else self._held == 1):
                self._findings.note(self._file, message, "reshard skips the blank lines.", "ambiguous")
            else:
                self._findings.doubt(self._file, message, "read them as nulls" if are_rows else "skip them")
        if are_rows:
            yield from self._held_nulls()
        else:
            self._findings.ignore("empty rows", self._held)

    def _held_nulls(self) -> Iterator[pa.Array]:
        for done in range(0, self._held, _NULLS_AT_ONCE):
            yield pa.nulls(min(_NULLS_AT_ONCE, self._held - done), pa.string())
