"""The class names that `datasets` records in a schema's metadata."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

FEATURES_KEY = b"huggingface"
STALE = b"stale labels"  # field metadata, from the batch that shows it until the shards' schema is settled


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


def marking_stale(batch: pa.RecordBatch, records: Sequence[dict[str, Any]], known: pa.Schema) -> pa.RecordBatch:
    """Marks each column in which a step has written numbers that its class names do not cover."""
    schema = batch.schema
    for name, feature in features_of(known).items():
        if any(label_lists(feature)) and not all(_are_named(record.get(name), feature) for record in records):
            schema = schema.set(schema.get_field_index(name), schema.field(name).with_metadata({STALE: b""}))
    return pa.RecordBatch.from_arrays(batch.columns, schema=schema) if batch.num_columns else batch


def _are_named(value: Any, feature: Any) -> bool:
    if isinstance(feature, list):
        return all(_are_named(value, each) for each in feature)
    if not isinstance(feature, dict):
        return True
    if "_type" in feature and "feature" in feature:
        return _are_named(value, feature["feature"])
    if isinstance(value, list | np.ndarray):
        return all(_are_named(item, feature) for item in value)
    if isinstance(value, dict):
        return all(_are_named(item, feature.get(name)) for name, item in value.items())
    is_label = feature.get("_type") == "ClassLabel" and isinstance(value, int | np.integer)
    return not is_label or -1 <= value < len(feature.get("names") or ())  # -1 stands for no label.
