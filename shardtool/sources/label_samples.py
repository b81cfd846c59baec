"""The labels of raw files: their counts, and a small sample from which `plan` sees if the data is sorted by them."""

import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64_intdigest

from shardtool.core.hashing import hash_numbers
from shardtool.core.runs import Indices
from shardtool.core.samples import INPUT_IDS, LABELS, parse_json
from shardtool.formats import FORMATS, format_named, jsonl
from shardtool.formats.base import Description, Findings
from shardtool.formats.opening import OpenFile
from shardtool.formats.protocols import Settling
from shardtool.formats.tar.samples import list_samples

if TYPE_CHECKING:
    import pyarrow as pa

LABEL_HASH = np.dtype("<u2")
_LABEL_NAME = re.compile(r"(\w+_)?(labels?|cls|class|category|target)(_(id|idx|index|name))?|y", re.IGNORECASE)
_IN_A_DATASET, _IN_A_SHARD = 2048, 32  # the least labels to take from a dataset, and from an average shard
_POOLED_FROM_MANY, _MANY_SHARDS = 4 * _IN_A_SHARD, 256
# Pearson's chi-squared for each sample. It is 0.2 if one rank has two labels as 72 to 28, and another as 28 to 72.
_BADLY_SKEWED = 0.2
_ENOUGH_OF_A_CLASS = 16
_DEVIATIONS = 5  # beyond what chance gives, so that a small dataset is not refused for its luck


def bytes_for_each_label(shards: int, total_bytes: int) -> float:
    """A shard's sample is in proportion to its size, so that a tiny file counts for little."""
    return total_bytes / max(_IN_A_DATASET, _IN_A_SHARD * shards)


def sampled_rows(rows: int, count: int) -> Indices:
    """A random row from each of `count` equal stretches. A fixed stride could fall in line with alternating labels."""
    edges = np.arange(count + 1) * rows // count
    draws = (hash_numbers(rows, np.arange(count)) >> np.uint64(1)).astype(np.int64)
    places: Indices = edges[:-1] + draws % np.diff(edges)
    return places


def pool_size(shards: int) -> int:
    """How many labels are read of each file, and `thinned` to its sample. A saved index keeps them for later sizes."""
    return _IN_A_DATASET if shards <= _MANY_SHARDS else _POOLED_FROM_MANY


def thinned(labels: bytes, count: float) -> bytes:
    hashes = np.frombuffer(labels, LABEL_HASH)
    return hashes[sampled_rows(len(hashes), min(len(hashes), max(1, round(count))))].tobytes() if labels else b""


def with_labels(
    describe: Callable[[OpenFile, Findings], Description], count: int, source: OpenFile, findings: Findings
) -> Description:
    """Describe a file for `survey`, and take `count` of its labels if that fetches nothing more."""
    description = describe(source, findings)
    schema = _settled(source, description)
    if not description.rows or _is_at_hand(source) or not (schema is None or _label_column(schema)):
        description.labels = sample_labels(source, schema, description.rows, count) if description.rows else b""
    return description


def _is_at_hand(source: OpenFile) -> bool:
    file = source.file
    return file.entry.is_on_disk or source.reading.thorough or not FORMATS[file.format].is_self_counting


def with_label_counts(source: OpenFile, findings: Findings) -> Description:
    """Describe a table, and count its classes if that fetches nothing more. Tars and lines count their own."""
    from shardtool.formats.tables.labels import count_labels, label_columns

    description = format_named(source.file.format).describe(source, findings)
    if _is_at_hand(source) and description.rows and (schema := _settled(source, description)):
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


def sample_labels(source: OpenFile, schema: "pa.Schema | None", rows: int, count: int) -> bytes:
    """The hashes of the labels of some rows, or nothing if its samples have no label."""
    pool = sampled_rows(rows, min(rows, _IN_A_DATASET))
    wanted = pool[sampled_rows(len(pool), min(len(pool), count))]
    return hashed_labels(_records(source, schema, wanted))


def may_hold_label(field: str) -> bool:
    return field == "json" or bool(_LABEL_NAME.fullmatch(field))


def hashed_labels(records: Iterable[Mapping[str, Any]]) -> bytes:
    hashes, name = [], None
    for record in records:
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


def _label_column(schema: "pa.Schema") -> str | None:
    from shardtool.formats.tables.labels import features_of, label_lists

    declared = (name for name, _ in label_lists(features_of(schema)) if name in schema.names)
    return next(declared, None) or _label_among(schema.names)


def _records(source: OpenFile, schema: "pa.Schema | None", wanted: Indices) -> Iterator[dict[str, Any]]:
    """The wanted rows, with at least the fields that may hold a label."""
    if source.file.format == "tar":
        yield from _tar_records(source, wanted)
    elif source.file.format == "jsonl":
        rows, records = set(wanted.tolist()), jsonl.records(source, Findings(tolerant=True))
        yield from (record for row, (_, record, _) in enumerate(records) if row in rows)
    elif schema is not None and (name := _label_column(schema)):
        first = 0
        for batch in _column_batches(source, schema, [name]):
            places = wanted[(first <= wanted) & (wanted < first + len(batch))] - first
            first += len(batch)
            yield from ({"label": batch[name][place].as_py()} for place in places.tolist())


def _tar_records(source: OpenFile, wanted: Indices) -> Iterator[dict[str, Any]]:
    read_at = functools.partial(os.pread, source.seekable().fileno())
    tar = list_samples(read_at, source.size(), lambda place, reason: None)
    useful = {number: name for number, name in enumerate(tar.field_names) if name == "json" or _label_among([name])}
    for row in wanted[wanted < len(tar)].tolist():
        own = slice(*tar.first_member[row : row + 2])
        members = zip(tar.fields[own].tolist(), tar.sizes[own].tolist(), tar.offsets[own].tolist(), strict=True)
        yield {useful[field]: read_at(size, offset) for field, size, offset in members if field in useful}


def is_skewed(groups: Indices, hashes: Indices) -> bool:
    """Whether the groups have very different labels. Both arrays have an item for each sample."""
    if not len(groups):
        return False
    cells, counts = np.unique(groups << 16 | hashes, return_counts=True)
    in_group, with_label = np.bincount(groups), np.bincount(hashes)
    total, labels = len(groups), np.flatnonzero(with_label)
    # For each label, its part of Pearson's chi-squared, less what chance would give.
    observed = np.bincount(cells & 0xFFFF, counts**2 * total / in_group[cells >> 16])[labels] / with_label[labels]
    with_label, other_groups = with_label[labels], np.count_nonzero(in_group) - 1
    excess = observed - with_label - other_groups * (total - with_label) / max(1, total - 1)
    if excess.sum() <= _DEVIATIONS * math.sqrt(2 * other_groups * (len(labels) - 1)):
        return False
    # A rare class counts for little in the sum, although it may be missing from half of the ranks.
    by_class = (excess / with_label)[with_label >= _ENOUGH_OF_A_CLASS]
    return bool(max(excess.sum() / total, by_class.sum() / max(1, len(by_class))) > _BADLY_SKEWED)
