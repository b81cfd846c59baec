"""What is known of a file's samples besides their contents: where they first came from, and their annotations."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardtool.core import arrays, urls
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.core.samples import FILE, ROW, printable
from shardtool.documents.index import INDEX_NAME
from shardtool.formats import format_named
from shardtool.formats.base import DataFile, Findings, LooseSample, ReadSettings, SideFile
from shardtool.formats.media import MEDIA
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables import schemas
from shardtool.formats.tables.casting import conform
from shardtool.sources.listing import side_files
from shardtool.sources.meaning import index_in
from shardtool.sources.samples import ANNOTATIONS, ORIGINS, Samples
from shardtool.sources.source import Source
from shardtool.storage import Storage


def path_within(root: str | None, url: str) -> str:
    """A file as origins name it. Sources in several stores have no `root`."""
    return printable((root and urls.relative(url, root)) or str(url))


def with_true_rows(samples: Samples, file: DataFile, gaps: Sequence[int]) -> Samples:
    """`samples.rows` decide the shuffle. They count no sample that was left out, and start anew in each bundle."""
    rows: Indices = samples.rows
    if gaps:
        rows = rows + np.searchsorted(np.array(gaps) - np.arange(len(gaps)), rows, side="right")
    if file.loose:
        paths = [path_within(file.entry.url, _main_file(file.loose[row])) for row in rows.tolist()]
        return samples.beside_with(ORIGINS, {FILE: arrays.from_texts(paths), ROW: arrays.from_numpy(0 * rows)})
    if file.format == "embedded":
        places = arrays.from_numpy(rows)
        return dataclasses.replace(
            samples, beside={name: each.take(places) for name, each in file.details.beside.items()}
        )
    return samples.beside_with(ORIGINS, {ROW: arrays.from_numpy(rows)}) if gaps else samples


def _main_file(sample: LooseSample) -> str:
    return min(sample.files, key=lambda each: each[0].lower() not in MEDIA)[1].url


def with_datasets_within(source: Source, storage: Storage) -> Source:
    """A folder or a pattern may cover whole datasets. Their shards are found as plain files, but lose nothing by it."""
    folders = {urls.parent(file.entry.url) for file in source.listing.files if file.extension == "annotation"}
    known: dict[tuple[str, str], dict[str, Any]] = {}
    for folder in () if source.splits else {urls.parent(urls.parent(each)) for each in folders}:
        if index := index_in(folder, storage):
            dataset, root = index.dataset, index.dataset.named_from(urls.join(folder, INDEX_NAME))
            for number, shard in enumerate(dataset.shards):
                known[urls.join(root, shard.path), dataset.format] = {
                    "hash": shard.hash,
                    "origins": side_files([dataset.origins], root, number),
                    "annotations": side_files(dataset.annotations, root, number),
                }
    if not known:
        return source
    files = [dataclasses.replace(file, **known.get((file.entry.url, file.format), {})) for file in source.files]
    return dataclasses.replace(source, files=files)


def schema_of(side: SideFile) -> pa.Schema:
    return schemas.plain(pa.schema(map(schemas.decode_schema(side.schema).field, side.columns)))


def with_side_files(stream: Iterator[Samples], file: DataFile, reading: ReadSettings) -> Iterator[Samples]:
    """The samples of an indexed shard, with the rows of the files that lie beside it."""
    for side in file.origins:
        stream = _joined(stream, ORIGINS, side, reading)
    for side in file.annotations:
        stream = _joined(stream, ANNOTATIONS, side, reading)
    return stream


def _joined(stream: Iterator[Samples], group: str, side: SideFile, reading: ReadSettings) -> Iterator[Samples]:
    """Batches end wherever one of either file does, since an annotation may be far larger than its sample."""
    misfit = BadInput(f"{side.url} has other rows than its shard. Run the command that wrote it again.")
    batches = filter(len, _batches(side, reading))
    batch = next(batches, None)
    for samples in stream:
        while len(samples):
            if batch is None:
                raise misfit
            count = min(len(samples), len(batch))
            yield samples[:count].beside_with(group, arrays.columns_of(batch[:count]))
            samples, batch = samples[count:], batch[count:] or next(batches, None)
    if batch is not None:
        raise misfit


def _batches(side: SideFile, reading: ReadSettings) -> Iterator[pa.RecordBatch]:
    entry, schema = reading.storage.stat(side.url), schema_of(side)
    if entry is None:
        raise BadInput(f"{side.url} is missing. Restore it, or run the command that wrote it again.")
    own = ReadSettings(reading.storage, columns=side.columns, scratch=reading.scratch)
    with OpenFile(DataFile(entry, "parquet", hash=side.hash), own) as source:
        for batch in format_named("parquet").batches(source, Findings()):
            yield conform(batch, schema, side.url)
