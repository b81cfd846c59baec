"""The labels of raw files: their counts, and a small sample from which `plan` sees if the data is sorted by them."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64_intdigest

from shardtool.core.hashing import hash_numbers
from shardtool.core.runs import Indices
from shardtool.core.samples import INPUT_IDS, LABELS, parse_json
from shardtool.formats import FORMATS, KINDS, format_named
from shardtool.formats.base import Description, Findings
from shardtool.formats.opening import OpenFile
from shardtool.formats.protocols import Settling

if TYPE_CHECKING:
    import pyarrow as pa

LABEL_HASH = np.dtype("<u2")
_LABEL_NAME = re.compile(r"(\w+_)?(labels?|cls|class|category|target)(_(id|idx|index|name))?|y", re.IGNORECASE)
_IN_A_DATASET, _IN_A_SHARD = 2048, 32  # the least labels to take from a dataset, and from an average shard


def bytes_for_each_label(shards: int, total_bytes: int) -> float:
    """A shard's sample is in proportion to its size, so that a tiny file counts for little."""
    return total_bytes / max(_IN_A_DATASET, _IN_A_SHARD * shards)


def sampled_rows(rows: int, count: int) -> Indices:
    """A random row from each of `count` equal stretches. A fixed stride could fall in line with alternating labels."""
    edges = np.arange(count + 1) * rows // count
    draws = (hash_numbers(rows, np.arange(count)) >> np.uint64(1)).astype(np.int64)
    places: Indices = edges[:-1] + draws % np.diff(edges)
    return places


def with_labels(
    describe: Callable[[OpenFile, Findings], Description], spacing: float, source: OpenFile, findings: Findings
) -> Description:
    """Describe a file for `survey`, and sample its labels while it is at hand."""
    description = describe(source, findings)
    schema = _settled(source, description)
    description.labels = sample_labels(source, schema, description.rows, spacing) if description.rows else b""
    return description


def with_label_counts(source: OpenFile, findings: Findings) -> Description:
    """Describe a table, and count its classes if that fetches nothing more. Tars and lines count their own."""
    from shardtool.formats.tables.labels import count_labels, label_columns

    file = source.file
    description = format_named(file.format).describe(source, findings)
    is_at_hand = file.entry.is_on_disk or source.reading.thorough or not FORMATS[file.format].is_self_counting
    if is_at_hand and description.rows and (schema := _settled(source, description)):
        names = label_columns(schema)
        for batch in _column_batches(source, schema, names) if names else ():
            count_labels(findings.labels, batch, names)
    return description


def _column_batches(source: OpenFile, schema: "pa.Schema", names: list[str]) -> Iterator["pa.RecordBatch"]:
    import pyarrow as pa

    reading = dataclasses.replace(source.reading, schema=pa.schema(map(schema.field, names)), columns=names)
    with OpenFile(source.file, reading, copy=source.packed()) as narrow:
        yield from format_named(source.file.format).batches(narrow, Findings(tolerant=True))


def _settled(source: OpenFile, description: Description) -> "pa.Schema | None":
    """The schema with which a file that has just been described is read alone."""
    schema, parser = description.schema, format_named(source.file.format)
    if schema is not None and isinstance(parser, Settling):
        (schema,) = parser.settle([schema])
    if description.dialect:
        source.reading = dataclasses.replace(source.reading, dialects={source.file.name: description.dialect})
    return schema


def sample_labels(source: OpenFile, schema: "pa.Schema | None", rows: int, spacing: float) -> bytes:
    """The hashes of the labels of some rows, or nothing if its samples have no label."""
    wanted = sampled_rows(rows, min(rows, max(1, round(source.file.entry.size / spacing))))
    hashes, name = [], None
    for record in _records(source, schema, wanted):
        fields = _fields(record)
        if not (name := name or _label_among(fields)):
            return b""
        label = fields.get(name)
        text = label if isinstance(label, bytes) else ascii(label).strip("'").removesuffix(".0").encode()
        hashes.append(xxh3_64_intdigest(text.strip()))
    return np.array(hashes, np.uint64).astype(LABEL_HASH).tobytes()


def _label_among(names: Collection[str]) -> str | None:
    """Prefers a short name such as `label` to `target_id`, and any to `y`. Beside token ids, `labels` holds tokens."""
    fitting = (name for name in names if _LABEL_NAME.fullmatch(name) and not (name == LABELS and INPUT_IDS in names))
    return min(fitting, key=lambda name: (len(name) == 1, len(name)), default=None)


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(record)
    if isinstance(record.get("json"), bytes):
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            fields = parse_json(record["json"]) | fields
    return fields


def _records(source: OpenFile, schema: "pa.Schema | None", wanted: Indices) -> Iterator[dict[str, Any]]:
    from shardtool.core import arrays
    from shardtool.formats.conversion import to_records
    from shardtool.formats.tables.labels import features_of, label_lists

    kind, first = KINDS[source.file.format], 0
    if schema is None:
        batches = format_named(source.file.format).batches(source, Findings(tolerant=True))
    else:
        declared = (name for name, _ in label_lists(features_of(schema)) if name in schema.names)
        if not (name := next(declared, None) or _label_among(schema.names)):
            return
        batches = _column_batches(source, schema, [name])
    for batch in batches:
        places = wanted[(first <= wanted) & (wanted < first + len(batch))] - first
        first += len(batch)
        if schema is None:
            yield from to_records(batch.take(arrays.from_numpy(places)), kind)
        else:
            yield from ({"label": batch[name][place].as_py()} for place in places.tolist())
