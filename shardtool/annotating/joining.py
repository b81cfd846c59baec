"""`--join`: a hash join in which neither side has to fit in memory.

The table's rows and the samples' keys are dealt by the hash of the key. Each range is then matched in memory, and the
matches are dealt by their samples' places. No value leaves Arrow on the way, so none changes.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from numpy.typing import NDArray

from shardtool.annotating import keys
from shardtool.annotating.annotator import Pairs, check_chosen, column_of
from shardtool.annotating.spill import PLACE, Dealt, Piece, Spill, common_schema, even_bounds, size_of
from shardtool.annotating.table import open_table, table_batches
from shardtool.annotating.target import Target, is_reserved
from shardtool.annotating.work import Work
from shardtool.core import arrays
from shardtool.core.doubts import Accepted
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.core.samples import FILE, INDEX, KEY, ROW
from shardtool.engines import Report, Task
from shardtool.formats.base import BATCH_BYTES, DataFile, ReadSettings
from shardtool.formats.tables.schemas import decode_schema, encode_schema
from shardtool.sources.keys import as_in_source
from shardtool.sources.source import Source
from shardtool.sources.stream import Stream
from shardtool.sources.survey import in_batches

_TASK_BYTES, _LEAST_TASKS = 2**28, 16
_KEY_BYTES = 48  # roughly, in the spill
_KEYS_IN_A_BATCH = 2**16
_ORIGIN = "__origin__"  # A join on `__index__` compares the origins too, since a reshard renumbers the samples.
_SPELLED_TWO_WAYS = (
    "{sample}, would share a row with the key {other}, since {table} holds its keys as numbers. Store them as text, "
    "in Parquet or JSONL, or pass --accept repeated if both mean the same."
)
_FROM_ELSEWHERE = (
    "{sample}, is from {own}, but its row in {table} has the origin {other}. So that __index__ counts the samples of "
    "another dataset, or of this one before a reshard. Join with --on __file__,__row__."
)


@dataclass(frozen=True)
class Joiner:
    source: Source
    name: str
    csv_options: dict[str, str]
    on: Pairs
    columns: Pairs
    accept: Accepted

    def identity(self, target: Target) -> Any:
        ours = {column_of(name, target.names) for name, _ in self.on}
        beside = [each.folder for each in target.dataset.annotations if not ours.isdisjoint(each.columns)]
        sides = [(side.hash, side.columns) for file in self.source.files for side in file.annotations]
        table = self.source.identity, self.source.format, self.csv_options, sides
        return "join", table, self.on, self.columns, beside, "repeated" in self.accept

    def rows(self, target: Target, work: Work) -> Dealt:
        names = [name for name, _ in self.on]
        if unknown := {FILE, ROW}.intersection(names).difference(target.names):
            raise BadInput(f"{target.root} is from a release that recorded no {min(unknown)}. Join on another key.")
        check_chosen((column_of(name, target.names) for name in names), target.names, str(target.root))
        origins = target.dataset.origins
        if origins and target.queried.is_packed and (of_documents := set(names).intersection(origins.columns)):
            name = min(of_documents)
            raise BadInput(
                f"{target.root} holds packs, and an annotation has one value for a whole pack, but each of its "
                f'documents has its own {name!r}. To take documents out, list them in SQL: --exclude "{name} IN '
                '(7, 8)". For a long list, see docs/selection.md. To give them values, annotate before --pack, '
                "and --keep the column."
            )
        # Compressed files grow by an unknown factor. A range that turns out too large is dealt again.
        size = 2 * self.source.bytes + _KEY_BYTES * target.index.samples
        bounds = even_bounds(0, keys.PLACES, work.budget.fan_out(size))
        reading = ReadSettings(target.storage, self.source.csv_options | self.csv_options)
        with open_table(self.source, self.name, reading, self.on, self.columns, work) as (stream, on, columns):
            matcher = _Matcher(self.name, on, columns, self.accept, target, work.spill)
            files, deal = self.source.files, functools.partial(matcher.deal_table, stream, bounds)
            tasks = _grouped(files, [file.entry.size for file in files])
            theirs = work.deal("Reading the table", self.source.bytes, deal, tasks, bounds)
        shards = _grouped(range(len(target.entries)), [entry.size for entry in target.entries])
        ours = work.deal("Reading the keys", target.bytes, functools.partial(matcher.deal_keys, bounds), shards, bounds)

        schemas = [(name, decode_schema(schema)) for schema, name in theirs.schemas.items()]
        if not schemas:
            raise BadInput(f"{matcher.table} has no rows. Check the path.")
        numeric = keys.numeric_in([*(each for _, each in schemas), *map(decode_schema, ours.schemas)])
        ranges, size = work.fitting_ranges(theirs.pieces + ours.pieces), size_of(theirs.pieces + ours.pieces)
        bounds = even_bounds(0, target.index.samples, work.budget.fan_out(size))
        match = functools.partial(matcher.match, common_schema(schemas), numeric, bounds)
        matched = work.deal("Joining", size, match, ranges, [ranges, bounds])
        if matched.missing == target.index.samples or (matched.missing and "missing" not in self.accept):
            raise matcher.refusal(matched, work.spill, theirs.pieces[0])
        return replace(matched, offered=theirs.offered)


def _grouped(files: Sequence[Task], sizes: list[int]) -> list[list[Task]]:
    """The files of each task. They do not depend on the workers, so a rerun has the same tasks."""
    return in_batches(files, sizes, min(_TASK_BYTES, sum(sizes) // _LEAST_TASKS))


@dataclass(frozen=True)
class _Matcher:
    table: str
    on: Pairs
    columns: Pairs
    accept: Accepted
    target: Target
    spill: Spill

    @property
    def ours(self) -> list[str]:
        return [name for name, _ in self.on]

    @property
    def theirs(self) -> list[str]:
        return [name for _, name in self.on]

    def deal_table(self, stream: Stream, bounds: list[int], files: list[DataFile], report: Report) -> Dealt:
        wanted, offered = [*self.theirs, *(old for _, old in self.columns)], list[str]()
        batches = (
            self._keyed(each, file) for file in files for each in table_batches(stream, file, wanted, offered, report)
        )
        return replace(self.spill.deal(batches, bounds, files[0].name), offered=offered)

    def deal_keys(self, bounds: list[int], shards: list[int], report: Report) -> Dealt:
        batches = (batch for shard in shards for batch in self._keys_of(shard, report))
        return self.spill.deal(batches, bounds, str(self.target.root), is_streamed=True)

    def _key_columns(self, batch: pa.RecordBatch, names: list[str], file: str) -> pa.RecordBatch:
        values = zip((keys.value_at(batch, name) for name in names), self.on, strict=True)
        return keys.key_columns([as_in_source(each) if KEY in pair else each for each, pair in values], names, file)

    def _keyed(self, batch: pa.RecordBatch, source: DataFile) -> pa.RecordBatch:
        """The table's keys, their place, and the columns that are to be added."""
        names, file = batch.schema.names, source.name
        rows = self._key_columns(batch, self.theirs, file)
        self._refuse_repeat(rows, keys.whole_keys(rows, len(self.on), ()))  # Many copies would overfill a range.
        rows = rows.append_column(PLACE, keys.places_of(rows))
        if INDEX in self.ours and not source.origins:  # A dataset's origins are its own, not those of our samples.
            rows = rows.append_column(_ORIGIN, keys.origins_in(batch, file))
        added = self.columns or [(name, name) for name in names if name not in self.theirs and not is_reserved(name)]
        self.target.check_free([new for new, _ in added])
        for new, old in added:
            if old in names:
                rows = rows.append_column(new, batch[old])
        return rows

    def _keys_of(self, shard: int, report: Report) -> Iterator[pa.RecordBatch]:
        target = self.target
        first, name = target.starts[shard], str(target.entries[shard].url)
        origins = [each for each in (FILE, ROW) if INDEX in self.ours and each in target.names]
        for batch in target.columns(shard, list(dict.fromkeys(self.ours + origins))).to_batches(_KEYS_IN_A_BATCH):
            rows = self._key_columns(batch, self.ours, name)
            rows = rows.append_column(PLACE, keys.places_of(rows))
            rows = rows.append_column(_ORIGIN, keys.origins_in(batch, name)) if INDEX in self.ours else rows
            yield rows.append_column(INDEX, arrays.from_numpy(np.arange(first, first + len(rows))))
            first += len(rows)
        report(target.entries[shard].size)

    def match(
        self, schema: pa.Schema, numeric: set[str], bounds: list[int], pieces: list[Piece], report: Report
    ) -> Dealt:
        """`schema` is that of the table's rows in the spill."""
        table = self.spill.load((each for each in pieces if not each.is_streamed), schema)
        known = keys.whole_keys(table, len(self.on), numeric)
        self._refuse_repeat(table, known)
        added = table.select([name for name in schema.names if not is_reserved(name)])
        sizes, is_used = np.append(arrays.row_sizes(added), 0) + 8, np.zeros(len(table) + 1, np.bool_)
        lost = Dealt()

        def matches() -> Iterator[pa.RecordBatch]:
            spellings = pa.nulls(len(table), known.type)  # of the first sample that each row has matched
            for ours in self.spill.joined(self.spill.read(each for each in pieces if each.is_streamed), self.table):
                whole = keys.whole_keys(ours, len(self.on), numeric)
                found = pc.index_in(whole, value_set=known, skip_nulls=True)
                if numeric and "repeated" not in self.accept:
                    spelled = keys.whole_keys(ours, len(self.on), ())
                    spellings = pc.coalesce(spellings, spelled.take(pc.index_in(known, value_set=whole)))
                    self._refuse_unequal(ours, spelled, spellings.take(found), _SPELLED_TWO_WAYS)
                if _ORIGIN in schema.names:
                    self._refuse_unequal(ours, ours[_ORIGIN], table[_ORIGIN].take(found), _FROM_ELSEWHERE)
                rows = np.where(is_lost := arrays.to_numpy(found.is_null()), len(table), arrays.to_numpy(found))
                if self.ours == [KEY] and "repeated" not in self.accept:
                    self._refuse_shared_key(ours, rows, is_used)
                is_used[rows] = True
                if found.null_count:
                    lost.missing += found.null_count
                    lost.example = self._describe(ours, int(is_lost.argmax()))
                for part in arrays.slices_by_size(sizes[rows], BATCH_BYTES):
                    batch = added.take(found[part]) if added.num_columns else ours[part].select([])
                    yield batch.append_column(PLACE, ours[INDEX][part])

        dealt = self.spill.deal(matches(), bounds, self.table)
        report(size_of(pieces))
        unused = len(table) - int(is_used[:-1].sum())
        return Dealt(dealt.pieces, {encode_schema(added.schema): self.table}, lost.missing, unused, lost.example)

    def _describe(self, ours: pa.RecordBatch, row: int) -> str:
        return f"{self.target.where(ours[INDEX][row].as_py())}, with {keys.shown(ours, row, self.ours)}"

    def _refuse_repeat(self, table: pa.RecordBatch, whole: pa.Array) -> None:
        if (row := keys.first_repeat(whole)) is not None:
            raise BadInput(
                f"{self.table} has a duplicate key: several rows have {keys.shown(table, row, self.theirs)}. Keep one "
                "of them, or tell them apart by more keys, as in --on a,b."
            )

    def _refuse_unequal(self, ours: pa.RecordBatch, own: pa.Array, other: pa.Array, message: str) -> None:
        if len(rows := pc.indices_nonzero(pc.not_equal(own, other))):
            row = rows[0].as_py()
            shown = (repr(each[row].as_py().replace(b"\0", b", ").decode(errors="replace")) for each in (own, other))
            raise BadInput(
                message.format(sample=self._describe(ours, row), table=self.table, own=next(shown), other=next(shown))
            )

    def _refuse_shared_key(self, ours: pa.RecordBatch, rows: Indices, is_used: NDArray[np.bool_]) -> None:
        """Samples may share a speaker or a class. A shared `__key__` usually means tars that each count from 0."""
        is_shared = (np.bincount(rows, minlength=len(is_used)) + is_used > 1)[:-1]
        if is_shared.any():
            sample = self._describe(ours, int((rows == is_shared.argmax()).argmax()))
            raise BadInput(
                f"The dataset has a duplicate key: {sample}, shares it with another sample. Join on something that "
                "tells them apart, or pass --accept repeated to give them the same values."
            )

    def refusal(self, matched: Dealt, spill: Spill, piece: Piece) -> BadInput:
        total, theirs = self.target.index.samples, keys.shown(next(spill.read([piece])), 0, self.theirs)
        fault = (
            f"{self.table} is missing the keys of {matched.missing:,} of the {total:,} samples, such as "
            f"{matched.example}. One of its own rows has {theirs}."
        )
        if matched.missing < total:
            return BadInput(fault, "Add them to the table, or pass --accept missing to give those samples nulls.")
        return BadInput(fault, "Check --on KEY=THEIR_KEY.")
