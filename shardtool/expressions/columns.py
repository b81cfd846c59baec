"""Finding named columns in a dataset or beside it, and reading them shard by shard."""

import functools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from shardtool.core import arrays, urls
from shardtool.core.errors import explaining_os_errors
from shardtool.core.runs import running_totals
from shardtool.core.samples import ATTENTION_MASK, DATASET, FILE, INPUT_IDS, ROW, SEQ_LENGTHS, TOKENS, Sample
from shardtool.documents.dataset import Annotation, Dataset
from shardtool.engines import Engine, Report
from shardtool.expressions import fields
from shardtool.expressions.files import changed, open_shard, read_beside
from shardtool.expressions.syntax import Path, written
from shardtool.formats import format_named, parquet, unread
from shardtool.formats.base import Findings, ReadSettings
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables.casting import conform
from shardtool.formats.tables.schemas import decode_schema, plain
from shardtool.storage import Storage

Typed = tuple[Path, pa.DataType]

_MOST_KEPT = 2**26  # bytes of one shard's values that a survey keeps, so that they need not be read again
_NAMES_SHOWN = 60
_TOKEN_SOURCES = SEQ_LENGTHS, ATTENTION_MASK, INPUT_IDS  # The sums of the first two leave the filler out.


@dataclass(frozen=True)
class Queried:
    dataset: Dataset  # with the annotations that should be seen
    root: str
    number: int  # its `__dataset__`
    name: str
    unopened: frozenset[int] = frozenset()  # The values within these shards do not matter, and count as null.

    @property
    def opened(self) -> dict[int, int]:
        """The sizes of the other shards, by their numbers."""
        return {number: shard.bytes for number, shard in enumerate(self.dataset.shards) if number not in self.unopened}

    @functools.cached_property
    def is_packed(self) -> bool:
        """Whether its samples are packs whose documents are known."""
        origins = self.dataset.origins
        return origins is not None and arrays.is_listlike(decode_schema(origins.schema).field(ROW).type)


def read_columns(storage: Storage, queried: Queried, shard: int, names: Sequence[str]) -> pa.Table:
    """One shard's columns, fields or annotations, where "json.width" is a key within a field.

    The origins of a pack are lists. The types of a tar's or JSONL's values are those that this shard shows. A name that
    it lacks is all null.
    """
    known = Columns(queried, (), storage)
    keys = [tuple(name.split(".")) for name in names if not known.find((name,))]
    columns, samples = Columns(queried, [*((name,) for name in names), *keys], storage), None
    if columns.needs_survey:
        samples = list(columns.samples(shard, set()))
        columns.learn(fields.common_type(map(fields.type_of, samples)))
    table = pa.Table.from_batches(list(columns.batches(shard, samples)))
    found = (columns.find((name,)) or columns.find(tuple(name.split("."))) for name in names)
    return pa.table([value_at(table, each[0]) if each else pa.nulls(len(table)) for each in found], list(names))


def value_at(columns: Any, path: Path) -> Any:
    """A column of a table or a batch, or a field within one."""
    values = columns[path[0]]
    for key in path[1:]:
        values = values.flatten()[values.type.get_field_index(key)]
    return values


def nested(leaves: Collection[tuple[Path, Any]], join: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
    """The columns that have just these paths. `join` makes a struct of types or of arrays."""
    found = {}
    for name in dict.fromkeys(path[0] for path, _ in leaves):
        own = [(path[1:], leaf) for path, leaf in leaves if path[0] == name]
        whole = [leaf for path, leaf in own if not path]
        found[name] = whole[0] if whole else join(nested(own, join))
    return found


def list_sums(lists: pa.Array) -> pa.Array:
    offsets, items = arrays.list_items(lists)
    items = items.cast(pa.int64(), safe=False)  # A mask may be of booleans or of floats.
    numbers = arrays.to_numpy(items.fill_null(0) if items.null_count else items)
    return arrays.from_numpy(np.diff(running_totals(numbers)[offsets]))


class Columns:
    """Finds some paths in one dataset, and reads their values. Tars and JSONL need a `survey` to tell the types."""

    def __init__(self, queried: Queried, paths: Collection[Path], storage: Storage) -> None:
        self.queried, self._paths, self._storage = queried, paths, storage
        dataset = self._dataset = queried.dataset
        self._stored = decode_schema(dataset.schema) if dataset.format not in ("tar", "jsonl") else None
        self._types = {field.name: field.type for field in plain(self._stored or pa.schema([]))}
        self._token_source = next((name for name in _TOKEN_SOURCES if self._holds_lists(name)), None)
        self._made = {DATASET: pa.int64()}
        if dataset.arrangement == "source":
            self._made |= {FILE: pa.string(), ROW: pa.int64()}
        self._types |= self._made | ({TOKENS: pa.int64()} if self._token_source else {})
        self._homes: dict[str, Annotation] = {}
        self.of_documents: set[str] = set()  # These hold a list for each pack, and their type is that of its items.
        for annotation in filter(None, [dataset.origins, *dataset.annotations]):
            schema, are_lists = plain(decode_schema(annotation.schema)), annotation is dataset.origins
            for name in annotation.columns:
                self._homes[name], self._types[name] = annotation, schema.field(name).type
                if are_lists and queried.is_packed:
                    self._types[name] = self._types[name].value_type
                    self.of_documents.add(name)
        known = *self._types, FILE, ROW
        self.sought = [path for path in paths if self._stored is None and self._joined(path)[0] not in known]
        self._seen: set[Path] = set()
        self._kept: dict[int, tuple[int, int]] = {}  # by shard, the length and place of its values in `_spool`

    def _holds_lists(self, name: str) -> bool:
        return name in self._types and arrays.is_listlike(self._types[name])

    @property
    def needs_survey(self) -> bool:
        return bool(self.sought)

    def _joined(self, path: Path) -> Path:
        """A column may have dots in its name, as after `--keep json.url`, and SQL need not quote it."""
        length = next((n for n in range(len(path), 1, -1) if ".".join(path[:n]) in self._types), 1)
        return ".".join(path[:length]), *path[length:]

    def find(self, path: Path) -> Typed | None:
        """The path as the data spells it, up to the first value that is no struct, and that value's type."""
        children = self._types
        found: Path = ()
        for name in self._joined(path):
            # SQL ignores case, but only a table can tell that it has no name that fits better.
            alike = [each for each in children if each.lower() == name.lower() and self._stored is not None]
            if name not in children and len(alike) != 1:
                return None
            found += (name if name in children else alike[0],)
            kind = children[found[-1]]
            if not (pa.types.is_struct(kind) or pa.types.is_null(kind)):
                break
            children = {child.name: child.type for child in map(kind.field, range(kind.num_fields))}
        return found, kind

    def choices(self, path: Path) -> list[str]:
        """The names that could stand where this path goes wrong."""
        known = self._seen | {(name,) for name in self._types}
        for length in range(1, len(path)):
            if (typed := self.find(path[:length])) and pa.types.is_struct(typed[1]):
                known |= {(*path[:length], child.name) for child in typed[1]}
        fitting = [each for each in known if each[:-1] == path[: len(each) - 1]]
        depth = max(map(len, fitting))
        return sorted(written(each) for each in fitting if len(each) == depth)[:_NAMES_SHOWN]

    @functools.cached_property
    def _leaves(self) -> list[Typed]:
        return list(filter(None, map(self.find, self._paths)))

    @functools.cached_property
    def _own(self) -> pa.Schema:
        """What must be read from the shards themselves."""
        leaves = [each for each in self._leaves if each[0][0] not in (*self._homes, *self._made)]
        if self._token_source:
            source = (self._token_source,), self._types[self._token_source]
            leaves = [source if path == (TOKENS,) else (path, kind) for path, kind in leaves]
        return pa.schema(nested(leaves, pa.struct))

    @functools.cached_property
    def _beside(self) -> list[tuple[Annotation, pa.Schema]]:
        names = dict.fromkeys(path[0] for path, _ in self._leaves)
        found = []
        for annotation in filter(None, [self._dataset.origins, *self._dataset.annotations]):
            if own := [name for name in names if self._homes.get(name) is annotation]:
                found.append((annotation, plain(pa.schema(map(decode_schema(annotation.schema).field, own)))))
        return found

    @property
    def scanned(self) -> list[Path]:
        """The names that cost a reading of whole shards."""
        return self.sought or [(name,) for name in self._own.names if self._dataset.format != "parquet"]

    def cost(self, shard: int) -> int:
        """The bytes of the files that are opened for a shard."""
        is_opened = self._own.names and shard not in self._kept and shard not in self.queried.unopened
        own = self._dataset.shards[shard].bytes if is_opened else 0
        return own + sum(annotation.sizes[shard] for annotation, _ in self._beside)

    def survey(self, engine: Engine, report: Report) -> None:
        """Read every shard to find the types. The values are kept in a temporary file, unless they are large."""
        shards, kinds = list(self.queried.opened), []
        survey_shard = functools.partial(_survey_shard, self.sought, self._storage)
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        for first in range(0, len(shards), 4 * engine.jobs):
            wave = shards[first : first + 4 * engine.jobs]
            results = engine.map(survey_shard, list(map(self._bare, wave)), report)
            for shard, (kind, seen, values) in zip(wave, results, strict=True):
                kinds.append(kind)
                self._seen |= seen if len(self._seen) < 100 * _NAMES_SHOWN else set()
                if values:
                    self._kept[shard] = len(values), self._spool.tell()
                    with explaining_os_errors(f"{tempfile.gettempdir()} (set TMPDIR to move it)"):
                        self._spool.write(values)
                        self._spool.flush()
        self.learn(fields.common_type(kinds))

    def learn(self, kind: pa.DataType) -> None:
        """Add the fields of `kind`, the struct type that a survey has found for the samples."""
        self._types |= {child.name: child.type for child in map(kind.field, range(kind.num_fields))}

    def samples(self, shard: int, seen: set[Path]) -> Iterator[list[Sample]]:
        """The sought values of a tar or JSONL."""
        if shard in self._kept:
            for batch in pickle.loads(os.pread(self._spool.fileno(), *self._kept[shard])):
                yield pickle.loads(batch)
            return
        with self._open_shard(shard, ()) as source:
            yield from fields.read_fields(source, fields.wanted_of(self.sought), seen)

    def batches(self, shard: int, samples: Iterable[list[Sample]] | None = None) -> Iterator[pa.RecordBatch]:
        entry, named = self._dataset.shards[shard], {path[0] for path, _ in self._leaves}
        beside = [self._read_beside(annotation, schema, shard) for annotation, schema in self._beside]
        first, misfit = 0, changed(urls.join(self.queried.root, entry.path), "its number of samples")
        if entry.version:
            misfit = unread.miscounted(urls.join(self.queried.root, entry.path), entry, None)
        for count, found in self._own_batches(shard, samples) if self._own.names else [(entry.rows, {})]:
            if first + count > entry.rows:
                raise misfit
            if TOKENS in named and TOKENS not in self._homes and self._token_source:
                lists = found[self._token_source]
                is_summed = self._token_source != INPUT_IDS
                found[TOKENS] = list_sums(lists) if is_summed else lists.value_lengths().cast(pa.int64())
            for name in named.intersection(self._made):
                found[name] = self._make(name, entry.path, first, count)
            for batch in beside:
                found |= zip(batch.schema.names, batch.slice(first, count).columns, strict=True)
            yield arrays.record_batch(found or {"": pa.nulls(count)})
            first += count
        if first != entry.rows:
            raise misfit

    def _make(self, name: str, path: str, first: int, count: int) -> pa.Array:
        if name == FILE:
            return pa.repeat(arrays.from_texts([path])[0], count)
        numbers = np.arange(first, first + count) if name == ROW else np.full(count, self.queried.number)
        return arrays.from_numpy(numbers)

    def _own_batches(self, shard: int, samples: Iterable[list[Sample]] | None) -> Iterator[tuple[int, dict[str, Any]]]:
        schema = self._own
        if shard in self.queried.unopened:
            rows = self._dataset.shards[shard].rows
            yield rows, {field.name: pa.nulls(rows, field.type) for field in schema}
            return
        if self._stored is None:
            for own in samples or self.samples(shard, set()):
                values = {field: [each.get(field.name) for each in own] for field in schema}
                yield len(own), {field.name: fields.to_array(each, field.type) for field, each in values.items()}
            return
        paths = [path for path, _ in self._leaves] + [(self._token_source or "",)]
        paths = [path for path in paths if path[0] in schema.names]
        with self._open_shard(shard, paths) as source:
            is_parquet, parser = source.file.format == "parquet", format_named(source.file.format)
            for batch in parquet.column_batches(source, paths) if is_parquet else parser.batches(source, Findings()):
                columns = conform(batch, schema, source.file.name).columns
                yield len(batch), dict(zip(schema.names, columns, strict=True))

    def _read_beside(self, annotation: Annotation, schema: pa.Schema, shard: int) -> pa.RecordBatch:
        batch = read_beside(self._storage, self.queried.root, annotation, shard, schema)
        if len(batch) != self._dataset.shards[shard].rows:
            raise changed(f"{annotation.folder}/{annotation.file_name(shard)}", "its number of rows")
        has_gaps = self.of_documents.issuperset(schema.names) and any(each.null_count for each in batch.columns)
        return self._with_gaps_filled(batch, shard) if has_gaps else batch

    def _with_gaps_filled(self, origins: pa.RecordBatch, shard: int) -> pa.RecordBatch:
        """A pack whose documents are unknown counts as one document, of which only the tokens are known."""
        columns = {name: origins[name].to_pylist() for name in origins.schema.names}
        if TOKENS in columns:
            counts = read_columns(self._storage, self._bare(shard), 0, [TOKENS])[TOKENS].to_pylist()
            columns[TOKENS] = [own or [count] for own, count in zip(columns[TOKENS], counts, strict=True)]
        sizes = [max(len(own or [None]) for own in pack) for pack in zip(*columns.values(), strict=True)]
        filled = [[own or [None] * n for own, n in zip(each, sizes, strict=True)] for each in columns.values()]
        return pa.record_batch(filled, schema=origins.schema)

    def _open_shard(self, number: int, paths: Collection[Path]) -> AbstractContextManager[OpenFile]:
        reading = ReadSettings(self._storage, self._dataset.csv_options, self._stored)
        return open_shard(reading, self.queried.root, self._dataset, self._dataset.shards[number], paths)

    def _bare(self, shard: int) -> Queried:
        """A dataset of that one shard, with nothing beside it."""
        dataset = replace(self._dataset, shards=[self._dataset.shards[shard]], origins=None, annotations=[])
        return Queried(dataset, self.queried.root, self.queried.number, self.queried.name)


def _survey_shard(
    paths: Collection[Path], storage: Storage, alone: Queried, report: Report
) -> tuple[pa.DataType, set[Path], bytes]:
    """The type of a shard's samples, the names in them, and their values if those are worth keeping."""
    size = alone.dataset.shards[0].bytes
    seen: set[Path] = set()
    kinds, kept, room = [], [], min(_MOST_KEPT, 2**20 + size // 2)
    for samples in Columns(alone, paths, storage).samples(0, seen):
        kinds.append(fields.type_of(samples))
        if room >= 0:
            kept.append(pickle.dumps(samples))
            room -= len(kept[-1])
    report(size)
    return fields.common_type(kinds), seen, pickle.dumps(kept) if room >= 0 else b""
