"""The table that `--join` names: any source, read as columns."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import pyarrow as pa

from shardtool.annotating.annotator import Pairs, as_spelled, check_chosen, column_of, names_in
from shardtool.annotating.work import Work
from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.samples import FILE, KEY, ROW
from shardtool.engines import Report
from shardtool.formats import KINDS, Kind
from shardtool.formats.base import DataFile, Findings, ReadSettings
from shardtool.formats.conversion import from_records, to_records
from shardtool.formats.tables.casting import Categories
from shardtool.sources.finding import find
from shardtool.sources.finding.classes import relabelled
from shardtool.sources.finding.skipping import is_clutter
from shardtool.sources.listing import Listing, list_files
from shardtool.sources.samples import ANNOTATIONS, ORIGINS
from shardtool.sources.source import LOOSE, Source, SourceChoices, refuse_fatal, split_patterns
from shardtool.sources.stream import Stream, open_stream
from shardtool.storage import Storage

_HEAD_BYTES = 2**16


def find_table(locations: list[str], storage: Storage, choices: SourceChoices, keys: Sequence[str]) -> Source:
    listing = list_files(locations, storage)
    # A table that names media is joined for its own columns, and folders are not taken for classes.
    choices = dataclasses.replace(choices, accept=choices.accept | {"paths", "classes"})
    if KEY in keys and not (choices.read_as or listing.indexes) and _are_loose(listing, storage):
        choices = dataclasses.replace(choices, read_as=LOOSE)  # As lines or as rows, they would have no keys.
    source = find(locations, storage, listing, choices)
    if source.splits:
        names, patterns = ", ".join(source.splits), split_patterns(source.splits)
        raise BadInput(f"{locations[0]} holds the splits {names}. Join one of them: {patterns}.")
    refuse_fatal(source.problems)
    return relabelled(source, []) if source.format == LOOSE else source


def _are_loose(listing: Listing, storage: Storage) -> bool:
    """Whether files that might each hold many samples can have no keys but their names."""
    files = [file for file in listing.files if not is_clutter(file)]
    doubtful = [file for file in files if file.extension in ("txt", "json", "npy")]
    has_tables = any(file.format_by_name and file.extension not in ("json", "npy") for file in files)
    return bool(doubtful) and not has_tables and KEY.encode() not in storage.read(doubtful[0].entry, 0, _HEAD_BYTES)


@contextlib.contextmanager
def open_table(
    source: Source, name: str, reading: ReadSettings, on: Pairs, chosen: Pairs, work: Work
) -> Iterator[tuple[Stream, Pairs, Pairs]]:
    """Yields the names too, as the table spells them. Of Parquet, only the `chosen` columns are read."""
    # JSON keys that are not chosen need not have one type.
    is_narrowed = bool(chosen) and KINDS[source.format] == "lines"
    kind: Kind = "lines" if is_narrowed else "table"
    with open_stream(source, reading, kind, False, work.engine, work.progress) as (stream, _):
        if (schema := stream.reading.schema) is not None:
            first = source.files[0]
            names = [*schema.names, *(name for side in first.origins + first.annotations for name in side.columns)]
            on, chosen = as_spelled(on, names), as_spelled(chosen, names)
            wanted = [*(column_of(key, names) for _, key in on), *(old for _, old in chosen)]
            check_chosen(wanted, names, name)
            own = [each for each in schema if each.name in (*wanted, FILE, ROW)]
            if chosen and own and source.format == "parquet":
                narrow = dataclasses.replace(stream.reading, schema=pa.schema(own), columns=[each.name for each in own])
                stream = dataclasses.replace(stream, reading=narrow)
        yield stream, on, chosen


def table_batches(
    stream: Stream, file: DataFile, wanted: Sequence[str], offered: list[str], report: Report
) -> Iterator[pa.RecordBatch]:
    """The rows of one file, in plain types. A dataset's shard has its origins and annotations too.

    `offered` is filled with the names in the first rows.
    """
    for samples in stream.samples(file, 0, Findings(), Categories(), report):
        origins = samples.side(ORIGINS) if file.origins else {}
        if stream.target == "table":
            own = samples.stored("table")
            offered[:] = offered or names_in([dict.fromkeys(own.schema.names)])
        else:
            whole = to_records(samples.stored("lines"), "lines")
            present, offered[:] = set().union(*whole), offered or names_in(whole)
            names = [name for key in (*wanted, FILE, ROW) if (name := column_of(key, present)) in present] or wanted[:1]
            records = [{name: each.get(name) for name in names} for each in whole]
            own = from_records(records, "table", None, file.name, [], samples.rows)
        yield arrays.record_batch(arrays.columns_of(own) | origins | samples.side(ANNOTATIONS))
