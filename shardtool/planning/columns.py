"""Narrowing datasets to some of their columns."""

import itertools
from collections.abc import Sequence

import msgspec

from shardtool.core import urls
from shardtool.core.errors import BadInput
from shardtool.core.permutation import shuffled
from shardtool.core.samples import KEY
from shardtool.documents.dataset import Annotation, Dataset
from shardtool.formats import format_named, tar
from shardtool.formats.base import DataFile, Findings, ReadSettings
from shardtool.formats.opening import OpenFile
from shardtool.planning.datasets import LocatedDataset
from shardtool.planning.footprint import Fields, Footprint, MeasuredRows, add_file, overhead, sample_lines
from shardtool.sources.sniffing import sniff

_SAMPLED_SHARDS = 3
_NAMES_SHOWN = 50


def keep_columns(located: Sequence[LocatedDataset], columns: list[str]) -> None:
    """Each dataset keeps those of `columns` that it has."""
    known = [_narrow(each, set(columns)) for each in located]
    choices = dict.fromkeys(itertools.chain(*known))
    if missing := [name for name in columns if name not in choices]:
        hint = " Only some samples were looked at; --counts none scans all." if any(map(_has_unread, located)) else ""
        raise BadInput(
            f"There is no column {missing[0]!r} in {' or '.join(str(each.root) for each in located)}. "
            f"Choose from: {', '.join(itertools.islice(choices, _NAMES_SHOWN))}.{hint}"
        )
    for each, names in zip(located, known, strict=True):
        if set(columns).isdisjoint(names):
            raise BadInput(
                f"{each.root} has none of the columns {', '.join(columns)}. "
                f"Add one of its own: {', '.join(names[:_NAMES_SHOWN])}."
            )


def keep_same_columns(located: LocatedDataset, columns: list[str]) -> None:
    """A dataset that joins a plan keeps those of the plan's `columns` that it has."""
    names = _narrow(located, set(columns))
    if columns and set(columns).isdisjoint(names):
        raise BadInput(
            f"{located.root} has none of the columns {', '.join(columns)}, which the old manifest reads. Give its "
            f"columns those names, or plan afresh with one of its own: {', '.join(names[:_NAMES_SHOWN])}."
        )


def _narrow(located: LocatedDataset, wanted: set[str]) -> list[str]:
    """Leave the dataset only the wanted columns. Returns the names of all that it had."""
    assert located.given_index
    dataset, shards, fields = located.dataset, located.dataset.shards, located.given_index.fields
    added = [name for each in dataset.annotations for name in each.columns]
    kept = [_narrowed(located, each, wanted) for each in dataset.annotations if not wanted.isdisjoint(each.columns)]
    if added and fields and wanted.issuperset(fields):  # Nodes that hold the whole shards need not fetch them again.
        located.dataset = msgspec.structs.replace(dataset, annotations=kept)
        return [*_implicit_fields(dataset), *fields, *added]
    wanted = wanted.difference(added)
    if not located.is_surveyed:
        # An index lacks the sizes of JSON fields, and even the names if `reshard` converted or filtered the samples.
        has_sizes = dataset.schema or any(field.bytes for field in fields.values())
        measured = _as_indexed(dataset, fields) if has_sizes else _sampled(located, set() if fields else wanted)
        footprint, fields = Footprint(measured, wanted), fields or measured.fields
        shards = [msgspec.structs.replace(s, staged_bytes=footprint.of(s.rows, s.staged_bytes)) for s in shards]
    # With annotations and no columns, the shards are not read at all. So a tar's key is listed if only it is wanted.
    columns = wanted.intersection(fields) or wanted.intersection(_implicit_fields(dataset) if kept else ())
    if _has_unread(located):  # It may have fields that were not seen.
        columns = wanted.difference(_implicit_fields(dataset))
    located.dataset = msgspec.structs.replace(dataset, columns=sorted(columns), shards=shards, annotations=kept)
    return [*_implicit_fields(dataset), *fields, *added]


def _has_unread(located: LocatedDataset) -> bool:
    return any(shard.version for shard in located.dataset.shards)


def _narrowed(located: LocatedDataset, annotation: Annotation, wanted: set[str]) -> Annotation:
    """Its columns are taken to have the same proportions in every file as in the largest."""
    columns = [name for name in annotation.columns if name in wanted]
    if columns == annotation.columns:
        return annotation
    storage, number = located.storage, annotation.sizes.index(max(annotation.sizes))
    entry = storage.entry(urls.join(annotation.located(located.root), annotation.file_name(number)))
    measured, found = MeasuredRows("parquet"), Findings()
    with OpenFile(DataFile(entry, "parquet"), ReadSettings(storage, thorough=True)) as source:
        description = format_named("parquet").describe(source, found)
        measured.schema = description.schema
        add_file(source, description, found.fields, measured)
    rows = [shard.rows for shard in located.dataset.shards]
    sizes = list(map(Footprint(measured, columns).of, rows, annotation.staged_sizes))
    return msgspec.structs.replace(annotation, columns=columns, staged_sizes=sizes)


def _implicit_fields(dataset: Dataset) -> list[str]:
    """Every sample of a tar has a key, though no file holds it."""
    return [KEY] if dataset.format == "tar" else []


def _as_indexed(dataset: Dataset, fields: Fields) -> MeasuredRows:
    schema = None
    if dataset.schema:
        from shardtool.formats.tables.schemas import decode_schema

        schema = decode_schema(dataset.schema)
    staged = sum(shard.staged_bytes for shard in dataset.shards) - len(dataset.shards) * overhead(schema, fields)
    packed = sum(shard.bytes for shard in dataset.shards)
    return MeasuredRows(dataset.format, schema, dict(fields), dataset.rows, staged, packed)


def _sampled(located: LocatedDataset, sought: set[str]) -> MeasuredRows:
    """Measure a few shards, and then as many more as it takes to find the `sought` fields."""
    storage, dataset = located.storage, located.dataset
    measured = MeasuredRows(dataset.format)
    for count, number in enumerate(shuffled(len(dataset.shards), "columns")):
        unseen = sought.difference(measured.fields, _implicit_fields(dataset))
        if count >= _SAMPLED_SHARDS and not unseen:
            break
        shard = dataset.shards[number]
        entry = storage.entry(urls.join(located.root, shard.path))
        file = DataFile(entry, dataset.format, sniff(storage, entry).compression, shard.constants or {})
        with OpenFile(file, ReadSettings(storage)) as source:
            if dataset.format == "tar":
                found = Findings()
                add_file(source, tar.describe(source, found), found.fields, measured)
            else:
                sample_lines(source, measured, unseen)
    return measured
