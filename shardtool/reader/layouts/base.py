"""What the reader asks of a layout. Every method takes the rows of any number of shards at once."""

import enum
from typing import NamedTuple, Protocol

import numpy as np

from shardtool.core.runs import Indices
from shardtool.core.samples import Columns, Sample
from shardtool.documents.checks import CHECK
from shardtool.documents.staged_shards import OpenShard
from shardtool.reader.files import Files, Ranges

NOTES = 6  # numbers that a layout may keep for each shard


class Form(enum.Enum):
    PYTHON = "samples of Python's own types"
    LISTS = "samples whose numeric lists are arrays"
    NUMPY = "columns"


class Unrepresentable(Exception):
    """A stored value that Python's types cannot hold."""


class Checks:
    """The stored checks of some rows or blocks. `starts` says where each one's shard has them, and is 0 for none."""

    def __init__(self, files: Files, shards: Indices, starts: Indices, numbers: Indices) -> None:
        self._values = np.full(len(shards), -1)
        known = slice(None) if starts.all() else np.flatnonzero(starts)
        places = Ranges(2 * shards + 1, starts + CHECK.itemsize * numbers, np.full_like(starts, CHECK.itemsize))
        self._values[known] = np.frombuffer(files.fetch(places.part(known)), CHECK)

    def confirm(self, found: Indices, part: slice = slice(None)) -> None:
        if ((found != self._values[part]) & (self._values[part] >= 0)).any():
            raise ValueError("a sample differs from its checksum")


class Rows(NamedTuple):
    """Each array has an entry for each row. The data of shard n is file 2n, and its offsets are file 2n + 1."""

    shards: Indices
    numbers: Indices  # within the shard
    notes: Indices  # what `Layout.note` gave for the shard
    checks_starts: Indices

    def checks(self, files: Files) -> Checks:
        return Checks(files, self.shards, self.checks_starts, self.numbers)

    def in_data(self, starts: Indices, sizes: Indices) -> Ranges:
        return Ranges(2 * self.shards, starts, sizes)

    def in_offsets(self, starts: Indices, sizes: Indices) -> Ranges:
        return Ranges(2 * self.shards + 1, starts, sizes)

    def offset_entries(self, files: Files, starts: Indices, count: int) -> Indices:
        """For each row, `count` numbers from its offsets file."""
        data = files.fetch(self.in_offsets(starts, np.full_like(starts, 8 * count)))
        return np.frombuffer(data, "<i8").reshape(-1, count)


class DecodedRows(Protocol):
    """Rows in memory."""

    def samples(self) -> list[Sample]: ...

    def columns(self, start: int, stop: int) -> Columns: ...


class LocatedRows(Protocol):
    """Rows whose places in the files are known."""

    sizes: Indices  # roughly the bytes of each row

    def prefetch(self, part: slice) -> None: ...

    def read(self, part: slice, form: Form) -> DecodedRows:
        """It compares the checks once the bytes are copied, so that no damage can come in between."""


class Layout(Protocol):
    """Finds rows in staged files. One object serves all shards that are decoded alike, in any dataset."""

    def note(self, number: int, shard: OpenShard) -> tuple[int, ...]:
        """Return up to NOTES numbers that `locate` needs for this shard. It is called before any row is located."""

    def locate(self, files: Files, rows: Rows) -> LocatedRows: ...
