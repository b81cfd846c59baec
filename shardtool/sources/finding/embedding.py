"""Joining tables to the media that they name. Rows are cut into bundles, so that workers share even one table."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from shardtool.core import arrays, limits, urls
from shardtool.core.doubts import ACCEPTABLE
from shardtool.core.errors import BadInput
from shardtool.core.samples import ROW
from shardtool.engines import in_threads, open_engine
from shardtool.formats.base import BATCH_BYTES, LEAST_BUNDLED_BYTES, DataFile, Findings, Problem, ReadSettings
from shardtool.formats.embedded import Bundle, Column, embedded_type, paths_in, public
from shardtool.formats.media import media_kind
from shardtool.formats.tables.casting import Categories, conform
from shardtool.sources.finding.search import Search
from shardtool.sources.listing import ListedFile
from shardtool.sources.samples import ORIGINS
from shardtool.sources.source import Source
from shardtool.sources.stream import open_stream
from shardtool.storage import Entry

_FILE_NAME = re.compile(r"(?:(.+)_)?file_name(s?)")  # the columns that `datasets` takes for paths
# Other drivers may run programs, so a table may name files in such a store only if it lies there itself.
_PLAIN_STORES = ("", "s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf", "http", "https")


@dataclasses.dataclass
class _Table:
    file: DataFile
    batches: list[pa.RecordBatch]
    findings: Findings
    beside: list[Mapping[str, pa.StructArray]] = dataclasses.field(default_factory=list)  # for each batch


def with_media(search: Search, tables: Source, media: Sequence[ListedFile]) -> Source | None:
    """The tables joined to their media, or None if they name no files. Each of `media` should be named by a row."""
    read = list(_read(tables, ReadSettings(search.storage, {**tables.csv_options, **search.choices.csv_options})))
    batches = [batch for table in read for batch in table.batches]
    columns = _columns(batches, search.choices.embed, tables.files[0].name) if batches else {}
    if not columns:
        return None
    finder = _Finder(search)
    files = [bundle for table in read for bundle in _bundles(table, columns, finder, batches[0].slice(0, 0))]
    if len(files) > limits.BUNDLES:
        raise BadInput(f"{files[0].name} names more media than one reshard can take. Reshard it in parts.")
    for table in read:
        search.findings.add(Findings(ignored=table.findings.ignored))
    named = {entry.url for file in files for entry in file.companions}
    if unnamed := [file.entry.url for file in media if file.entry.url not in named]:
        search.findings.ignore("files that no row names", len(unnamed))
    if unnamed := list(filter(media_kind, unnamed)):
        message = f"No row of {urls.name(files[0].name)} names it ({len(unnamed):,} in all). Add the rows."
        search.doubt(unnamed[0], message, "leave such files out", "left-out")
    sources = [name if name == column.name else f"{name} as {column.name}" for name, column in columns.items()]
    summary = f"{tables.summary}, with the files of {' and '.join(sources)}"
    return dataclasses.replace(tables, format="embedded", files=files, summary=summary, table_format=tables.format)


def _read(tables: Source, reading: ReadSettings) -> Iterator[_Table]:
    """Read the tables into memory. Bad rows and doubts do not stop this, since the caller may accept them."""
    size, lenient = 0, dataclasses.replace(tables, accept=ACCEPTABLE)
    with (
        open_engine("local", 1) as engine,
        open_stream(lenient, reading, "table", True, engine, None) as (stream, survey),
    ):
        assert survey
        tables.findings.problems = [  # The doubts that were accepted just to get this far count again.
            dataclasses.replace(each, fatal=True, remedy=Problem.remedy) if each.acceptable else each
            for each in survey.findings.problems
            if each.code not in ("paths", "damaged")
        ]
        for file in tables.files:
            table, categories = _Table(file, [], Findings()), Categories()
            for samples in stream.samples(file, 0, table.findings, categories, lambda _: None):
                converted, origins = samples.stored("table"), {ROW: arrays.from_numpy(samples.rows)}
                table.beside.append(samples.beside_with(ORIGINS, origins | samples.side(ORIGINS)).beside)
                table.batches.append(conform(converted, survey.schema, file.name, categories).cast(survey.schema))
                if (
                    size := size + sum(each.nbytes for each in (converted, *samples.beside.values()))
                ) > limits.EMBEDDING_TABLE_BYTES:
                    raise BadInput(
                        f"{file.name}: tables whose media are embedded are held in memory, and these are over the "
                        f"limit of {limits.EMBEDDING_TABLE_BYTES:,} bytes. Reshard them in parts."
                    )
            yield table


def _columns(batches: list[pa.RecordBatch], chosen: Sequence[str], name: str) -> dict[str, Column]:
    schema = batches[0].schema
    for column in chosen:
        if column not in schema.names:
            raise BadInput(f"{name} has no column {column!r} to embed. Choose from: {', '.join(schema.names)}.")
        if embedded_type(kind := schema.field(column).type) is None:
            raise BadInput(f"{name}: the column {column!r} holds {kind}, not paths. Choose another for --embed.")
    columns = {}
    is_metadata = urls.name(name).partition(".")[0] == "metadata"
    for field in schema:
        usual = _FILE_NAME.fullmatch(field.name) if is_metadata and field.name not in chosen else None
        if field.name in chosen or (usual and embedded_type(field.type) is not None):
            paths = (path for batch in batches for path in paths_in(batch[field.name].to_pylist()))
            kind = media_kind(public(next(paths, "")))
            new_name = (usual[1] or (kind or "file") + usual[2]) if usual else field.name
            if usual and new_name in schema.names:
                raise BadInput(
                    f"{name}: the files of {field.name!r} would become the column {new_name!r}, which it has already. "
                    f"Pass --embed {field.name} to keep both."
                )
            columns[field.name] = Column(new_name, kind)
    return columns


class _Finder:
    """Looks files up in the listing where it can, since that costs no request."""

    def __init__(self, search: Search) -> None:
        self._entries = {file.location: file.entry for file in search.listing.files}
        self._tables = {file.entry.url: file for file in search.listing.files if not media_kind(file.entry.url)}
        self._trusted, self._storage = search.choices.embed, search.storage

    def find(self, file: DataFile, batch: pa.RecordBatch, columns: Mapping[str, Column]) -> dict[str, Entry]:
        table = self._tables[file.entry.url]
        folder = urls.parent(table.location)
        locations = {
            path: self._locate(path, folder, table, column)
            for column in columns
            for path in paths_in(batch[column].to_pylist())
            if "\0" not in path
        }
        unlisted = [url for url in dict.fromkeys(locations.values()) if url not in self._entries]
        stat = self._storage.stat
        entries = map(stat, unlisted) if all(map(urls.is_local, unlisted)) else in_threads(stat, unlisted)
        found = dict(zip(unlisted, entries, strict=True))
        return {path: entry for path, url in locations.items() if (entry := self._entries.get(url) or found[url])}

    def _locate(self, path: str, folder: str, table: ListedFile, column: str) -> str:
        is_absolute = os.path.isabs(path) or "://" in path
        url = urls.normalize(path) if is_absolute else urls.join(folder, path)
        if "\\" in path and not is_absolute and url not in self._entries:  # The table was written on Windows.
            url = urls.join(folder, path.replace("\\", "/"))
        if column not in self._trusted and (is_absolute or not urls.contains(table.root, url)):
            raise BadInput(
                f"{table.entry.url}: the path {public(path)!r} in {column!r} is absolute or leads out of "
                f"{table.root}. If you trust the table to name any of your files, pass --embed {column}."
            )
        if urls.scheme(url) not in (*_PLAIN_STORES, urls.scheme(folder)):
            raise BadInput(f"{table.entry.url}: {url!r} is not in a store that a table may name. Copy the file to one.")
        return url


def _bundles(
    table: _Table, columns: Mapping[str, Column], finder: _Finder, empty: pa.RecordBatch
) -> Iterator[DataFile]:
    file, skipped = table.file, tuple(table.findings.skipped)
    if skipped and not skipped[0].place:
        yield dataclasses.replace(file, format="embedded", fault=skipped[0].reason, origins=(), annotations=())
        return
    first_row = 0
    for batch, beside in zip(table.batches or [empty], table.beside or [{}], strict=True):
        entries = finder.find(file, batch, columns)
        cells = zip(*(batch[name].to_pylist() for name in columns), strict=True)
        paths = [[path for path in paths_in(list(row)) if path in entries] for row in cells]
        sizes = arrays.row_sizes(batch) + np.array([sum(entries[path].size for path in row) for row in paths], np.int64)
        for part in list(arrays.slices_by_size(np.maximum(sizes, LEAST_BUNDLED_BYTES), BATCH_BYTES)) or [slice(0, 0)]:
            own = {path: entries[path] for row in paths[part] for path in row}
            # A slice would carry the whole batch to the worker.
            places = arrays.from_numpy(np.arange(part.start, part.stop))
            known = {group: each.take(places) for group, each in beside.items()}
            bundle = Bundle(batch.take(places), first_row + part.start, columns, own, skipped, known)
            entry = Entry(file.entry.url, int(sizes[part].sum()))
            yield DataFile(entry, "embedded", companions=(file.entry, *own.values()), details=bundle)
            skipped = ()
        first_row += len(batch)
        table.batches, table.beside = [], []
