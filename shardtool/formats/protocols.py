"""What the module of a format provides."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from shardtool.formats.base import DataFile, Description, Findings, Seekable, ShardSchema, Write
from shardtool.formats.opening import OpenFile
from shardtool.storage import Entry, Storage

if TYPE_CHECKING:
    import pyarrow as pa


class ShardWriter(Protocol):
    def write(self, batch: pa.RecordBatch) -> None:
        """The output depends only on the samples, not on how they are cut into batches."""

    def close(self) -> int:
        """Finish the file, and return the bytes it will take when staged."""


class Parser(Protocol):
    """Every format has `describe` and `batches`. Its line in the registry says which of the others it has."""

    Writer: Callable[[Write, ShardSchema, Findings], ShardWriter]  # if it is one of SHARD_FORMATS

    def describe(self, source: OpenFile, findings: Findings) -> Description:
        """Count a file's samples and note its fields."""

    def batches(self, source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
        """A file's samples in order, held as the format's kind holds them."""

    def make_seekable(self, source: OpenFile, write: Write) -> Seekable:
        """If it `is_stageable`: find a file's offsets, first copying it through `write` if it cannot serve as it is."""

    def described_by(self, companion: Entry, files: Mapping[str, Entry], storage: Storage) -> list[DataFile] | None:
        """If it has a `companion`: the data files that one describes, or None if it is not of this format.

        `files` holds the source's files by their URLs. Each data file lists the companion among its own. One that is
        absent or damaged has a `fault`.
        """


@runtime_checkable
class Settling(Protocol):
    """A format whose columns get their types only from all of its files together."""

    def settle(self, schemas: Sequence[pa.Schema]) -> list[pa.Schema]: ...
