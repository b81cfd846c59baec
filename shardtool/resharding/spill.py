"""Samples that wait between phases: files of pieces, each piece an Arrow stream of one range of hashes."""

import itertools
import mmap
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from shardtool.core import arrays, urls
from shardtool.core.errors import BadInput, Error
from shardtool.core.giants import GIANT_BYTES, released_map
from shardtool.core.runs import Indices
from shardtool.engines import in_threads
from shardtool.formats.tables import schemas
from shardtool.resharding.ordering import HASH
from shardtool.resharding.runs import Run
from shardtool.storage import Entry, Storage
from shardtool.storage.backend import Missing

T = TypeVar("T")

RECEIPT_VERSION = (
    2  # In the names of tasks, so that a killed run of an earlier release leaves no samples without origins.
)
_GIANT_READ = 16 * 2**20


class Piece(msgspec.Struct, array_like=True, frozen=True, gc=False):
    file: str
    offset: int
    length: int
    checksum: int
    rows: int
    part: int  # which of its file's ranges
    least_hash: int
    most_hash: int


Bucket = list[Piece]  # all the pieces of one range


class SpillLost(Error):
    """Spill is not synced to disk, so a power cut can damage it. It is then made again."""


def size_of(pieces: Iterable[Piece]) -> int:
    return sum(piece.length for piece in pieces)


def rows_of(pieces: Iterable[Piece]) -> int:
    return sum(piece.rows for piece in pieces)


def merged(first: pa.Schema | None, second: pa.Schema, name: str) -> pa.Schema:
    """A schema that holds the samples of both. `name` says where they came from."""
    try:
        return second if first is None else schemas.merge(first, second)
    except schemas.Conflict as error:
        fault = f"{name}: {error.column!r} has {error.first} and then {error.second}."
        raise BadInput(fault, "Give it one type.") from None


def by_hash(run: Run, parts: int, least: int = 0, most: int = 2**64 - 1) -> list[Indices]:
    """The rows in each of `parts` equal ranges of hashes."""
    if parts == 1:
        return [np.arange(len(run))]
    width = np.uint64((most - least) // parts + 1)
    numbers = ((arrays.to_numpy(run.tags[HASH]) - np.uint64(least)) // width).astype(np.uint16)
    return np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers, minlength=parts))[:-1])


def into_buckets(pieces: Iterable[Piece]) -> list[Bucket]:
    ordered = sorted(pieces, key=lambda piece: piece.part)
    return [list(bucket) for _, bucket in itertools.groupby(ordered, lambda piece: piece.part)]


@dataclass(frozen=True)
class Spill:
    storage: Storage
    folder: str

    @property
    def is_remote(self) -> bool:
        return not urls.is_local(self.folder)

    def write(self, name: str, run: Run, parts: Sequence[Indices] = ()) -> list[Piece]:
        """Write one file, with a piece for the rows of each of `parts`, or else with one piece."""
        file, offset, pieces = f"{name}.run", 0, []
        with self.storage.create(urls.join(self.folder, file), durable=False) as write:
            for number, rows in enumerate(parts or [np.arange(len(run))]):
                if len(rows):
                    part = run.whole() if len(rows) == len(run) else run.take(rows)
                    data, hashes = arrays.serialized(part), arrays.to_numpy(part[HASH])
                    write(data)
                    span = int(hashes.min()), int(hashes.max())
                    pieces.append(Piece(file, offset, len(data), xxh3_64_intdigest(data), len(rows), number, *span))
                    offset += len(data)
        return pieces

    def read(self, pieces: Sequence[Piece], schema: pa.Schema) -> Run:
        is_parallel = len(pieces) > 1 and self.is_remote
        batches = in_threads(self.read_piece, pieces, 8) if is_parallel else list(map(self.read_piece, pieces))
        return Run(batches, schema)

    def read_piece(self, piece: Piece) -> pa.RecordBatch:
        url = urls.join(self.folder, urls.name("/" + piece.file))
        try:
            data = self._fetched(Entry(url, piece.offset + piece.length), piece)
        except (Missing, BadInput, FileNotFoundError):
            data = b""
        if xxh3_64_intdigest(data) != piece.checksum:
            raise SpillLost(f"{url} is missing or damaged. Check that every worker sees the same --spill.")
        return pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch()

    def _fetched(self, entry: Entry, piece: Piece) -> bytes | pa.Buffer | mmap.mmap:
        """A giant sample is mapped from a file, since a shard's writer makes three copies of it in memory."""
        if piece.length < GIANT_BYTES * piece.rows:
            if self.is_remote:
                return self.storage.read(entry, piece.offset)
            # Arrow reuses its memory. That of `bytes` goes back to the system after each run, and is slow to get again.
            with pa.OSFile(entry.url) as file:
                file.seek(piece.offset)
                return file.read_buffer(piece.length)
        with tempfile.TemporaryFile(dir=self.folder if urls.is_local(self.folder) else None) as copy:
            for start in range(piece.offset, entry.size, _GIANT_READ):
                copy.write(self.storage.read(entry, start, min(start + _GIANT_READ, entry.size)))
            copy.flush()
            return released_map(copy.fileno(), piece.length)

    def remove(self, files: Iterable[str]) -> None:
        self.storage.remove([urls.join(self.folder, urls.name("/" + file)) for file in files])

    def finished(self) -> frozenset[str]:
        """The names of the tasks that have left a receipt."""
        names = (urls.name(entry.url) for entry in self.storage.walk(self.folder))
        return frozenset(name.removesuffix(".done") for name in names if name.endswith(".done"))

    def recall(self, name: str, kind: type[T]) -> T | None:
        """What a task has left in its receipt, if that is whole."""
        try:
            entry = self.storage.entry(urls.join(self.folder, f"{name}.done"))
            return msgspec.msgpack.decode(self.storage.read(entry), type=kind)
        except (msgspec.DecodeError, Missing):
            return None

    def record(self, name: str, result: object) -> None:
        self.storage.write(urls.join(self.folder, f"{name}.done"), msgspec.msgpack.encode(result), durable=False)
