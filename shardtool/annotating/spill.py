"""Rows that wait in temporary files, dealt into ranges of their places so that each range fits in memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

import msgspec
import numpy as np
import pyarrow as pa

from shardtool.core import arrays, urls
from shardtool.core.checksums import checksum
from shardtool.core.errors import BadInput
from shardtool.formats.base import batched
from shardtool.formats.tables.casting import conform
from shardtool.formats.tables.schemas import encode_schema, unify
from shardtool.storage import Entry, Storage
from shardtool.storage.backend import Missing

PLACE = "__place__"  # The column that rows are dealt by: a sample's number in its dataset, or the hash of a key.


class Piece(msgspec.Struct, frozen=True):
    """The rows of one range within one file, which is called a run."""

    run: str
    start: int
    size: int
    hash: str
    span: tuple[int, int]  # of its range
    least: int  # the lowest place among its rows
    most: int  # the highest
    is_streamed: bool  # It is read by itself, so it need not fit in memory with the rest of its range.


class Dealt(msgspec.Struct):
    """What a task has spilled."""

    pieces: list[Piece] = []
    schemas: dict[str, str] = {}  # by encoded schema, the name of a file that had it
    missing: int = 0  # samples that got nulls because they have no match, or no media that can be read
    unused: int = 0  # rows of a table that match no sample
    example: str = ""  # of a missing sample
    offered: list[str] = []  # some of the names that --columns could have chosen

    @classmethod
    def total(cls, parts: Sequence["Dealt"]) -> "Dealt":
        return cls(
            [piece for each in parts for piece in each.pieces],
            {schema: name for each in parts for schema, name in each.schemas.items()},
            sum(each.missing for each in parts),
            sum(each.unused for each in parts),
            max((each.example for each in parts), default=""),
            max((each.offered for each in parts), key=len, default=[]),
        )


def ranges_of(pieces: Iterable[Piece]) -> list[list[Piece]]:
    ordered = sorted(pieces, key=lambda piece: piece.span)
    return [list(own) for _, own in itertools.groupby(ordered, lambda piece: piece.span)]


def size_of(pieces: Iterable[Piece]) -> int:
    return sum(piece.size for piece in pieces)


def even_bounds(start: int, stop: int, ranges: int) -> list[int]:
    return sorted({start + (stop - start) * number // ranges for number in range(ranges + 1)})


def common_schema(named: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    def refuse(_: str, message: str) -> NoReturn:
        raise BadInput(f"{message.rpartition('. Rewrite')[0]}. Give the column one type.")

    return unify(named, refuse)


@dataclass(frozen=True)
class Spill:
    """A run is named by its content, so a task that runs twice, or in two commands at once, replaces nothing."""

    storage: Storage
    folder: str
    run_bytes: int

    def deal(
        self, batches: Iterable[pa.RecordBatch], bounds: Sequence[int] | None, name: str, is_streamed: bool = False
    ) -> Dealt:
        """Without `bounds`, each run is a range of its own. `name` says where the rows are from."""
        dealt = Dealt()
        for rows in self.joined(batches, name):
            dealt.schemas[encode_schema(rows.schema)] = name
            dealt.pieces += self._write_run(rows, bounds, is_streamed)
            del rows
        return dealt

    def joined(self, batches: Iterable[pa.RecordBatch], name: str) -> Iterator[pa.RecordBatch]:
        """Batches of about the size of a run."""
        for group in batched(filter(len, batches), lambda batch: batch.nbytes, self.run_bytes):
            schema = common_schema((name, batch.schema) for batch in group)
            group[:] = [pa.concat_batches([conform(batch, schema, name) for batch in group])]
            yield group.pop()

    def _write_run(self, rows: pa.RecordBatch, bounds: Sequence[int] | None, is_streamed: bool) -> list[Piece]:
        order = np.argsort(arrays.to_numpy(rows[PLACE]))
        places = arrays.to_numpy(rows[PLACE])[order]
        bounds = bounds or [int(places[0]), int(places[-1]) + 1]
        cuts = itertools.pairwise(np.searchsorted(places, bounds).tolist())
        contents, facts = [], []
        for span, (first, stop) in zip(itertools.pairwise(bounds), cuts, strict=True):
            if first < stop:
                contents.append(data := arrays.serialized(rows.take(arrays.from_numpy(order[first:stop]))))
                facts.append((len(data), checksum(data), span, int(places[first]), int(places[stop - 1])))
        run = f"{checksum(repr(facts).encode())}.run"
        with self.storage.create(urls.join(self.folder, run)) as write:
            for data in contents:
                write(data)
        starts = itertools.accumulate(map(len, contents), initial=0)
        return [Piece(run, start, *each, is_streamed) for each, start in zip(facts, starts, strict=False)]

    def read(self, pieces: Iterable[Piece]) -> Iterator[pa.RecordBatch]:
        for piece in pieces:
            url, stop = urls.join(self.folder, piece.run), piece.start + piece.size
            try:
                data = self.storage.read(Entry(url, stop), piece.start, stop)
            except (Missing, BadInput):
                data = b""
            if checksum(data) != piece.hash:
                raise lost(url)
            yield pa.ipc.open_stream(data).read_next_batch()

    def load(self, pieces: Iterable[Piece], schema: pa.Schema) -> pa.RecordBatch:
        batches = [conform(batch, schema, "The annotation") for batch in self.read(pieces)]
        return pa.concat_batches(batches) if batches else pa.RecordBatch.from_pylist([], schema)


def lost(url: str) -> BadInput:
    return BadInput(
        f"{url} is not as it was written. Another run of this command may have ended meanwhile. If workers ran on "
        "other machines, the dataset must lie in a store that all of them share. Run the command again."
    )
