"""A table's columns of classes, and the names that `datasets` records for them in a schema's metadata."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from shardtool.formats.labels import LABEL_NAMES, LabelCounts, add_labels
from shardtool.formats.records import without_arrays

FEATURES_KEY = b"huggingface"
STALE = b"stale labels"  # field metadata, from the batch that shows it until the shards' schema is settled
_CLASS_TYPES = re.compile(r"u?int\d+|bool|(large_)?string|dictionary<values=(large_)?string.*")


def features_of(schema: pa.Schema) -> dict[str, Any]:
    """The features that `datasets` has recorded in the metadata, if any."""
    try:
        return dict(json.loads(schema.metadata[FEATURES_KEY])["info"]["features"])
    except (TypeError, KeyError, ValueError, RecursionError):
        return {}


def label_lists(feature: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        yield path, feature.get("names")
    elif isinstance(feature, dict | list):
        for name, child in feature.items() if isinstance(feature, dict) else enumerate(feature):
            yield from label_lists(child, f"{path}.{name}" if path else str(name))


def label_columns(schema: pa.Schema) -> list[str]:
    """Those whose classes are counted."""
    names = {*LABEL_NAMES, *dict(label_lists(features_of(schema)))}
    return [field.name for field in schema if field.name in names and _CLASS_TYPES.fullmatch(str(field.type))]


def count_labels(totals: LabelCounts, batch: pa.RecordBatch, columns: Sequence[str]) -> None:
    for name in columns:
        values, counts = (each.to_pylist() for each in batch[name].value_counts().flatten())
        add_labels(totals, name, dict(zip(values, counts, strict=True)))


def marking_changed(batch: pa.RecordBatch, places: list[int], records: Sequence[dict[str, Any]]) -> pa.Schema:
    """The batch's schema, with a mark on each column of labels that an operation changed and may have renumbered.

    `places` gives the row that each record was made of.
    """
    schema = batch.schema
    for name, feature in features_of(schema).items():
        if name in schema.names and any(label_lists(feature)):
            old = batch[name].to_pylist()
            if [old[place] for place in places] != [without_arrays(record.get(name)) for record in records]:
                schema = schema.set(schema.get_field_index(name), schema.field(name).with_metadata({STALE: b""}))
    return schema


def with_marks_of(known: pa.Schema, batch: pa.RecordBatch) -> pa.RecordBatch:
    stale = {field.name for field in known if STALE in (field.metadata or {})}
    fields = [field.with_metadata({STALE: b""}) if field.name in stale else field for field in batch.schema]
    return pa.RecordBatch.from_arrays(batch.columns, schema=pa.schema(fields)) if stale else batch
