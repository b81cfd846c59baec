"""JSON Lines and JSON arrays. A sample is held as its line, so no value is ever re-encoded."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from shardtool.core import arrays, limits, urls
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices, running_totals
from shardtool.core.samples import parse_json, printable
from shardtool.formats.base import RECEIPT_BYTES, Description, Findings, Seekable, ShardSchema, Write, batched
from shardtool.formats.jsonl.splitting import RecordFinder, parse_record
from shardtool.formats.labels import LABEL_NAMES, add_labels
from shardtool.formats.media import notice_paths
from shardtool.formats.opening import OpenFile

if TYPE_CHECKING:
    import pyarrow as pa

_OFFSET_BYTES = 8
_FEW_ROWS = 8
_WRAPPERS = ("data", "rows", "records", "items", "results", "examples")
_ONE_OBJECT = (
    "It holds one JSON object that looks like a whole table. Write one record a line "
    '(in pandas, orient="records", lines=True), or an array of records.'
)


def batch_of(lines: list[bytes]) -> pa.RecordBatch:
    if (longest := max(map(len, lines), default=0)) > limits.TEXT_RECORD_BYTES:
        raise BadInput(
            f"A sample would be a line of {longest:,} bytes, over JSONL's limit of {limits.TEXT_RECORD_BYTES:,}. "
            "Use --format parquet or arrow."
        )
    return arrays.record_batch({"line": arrays.from_bytes(lines)})


def encode(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def _with_constants(line: bytes, record: dict[str, Any], constants: Mapping[str, Any]) -> bytes:
    """Put back the fields that Spark moved into folder names, leaving the line's own bytes as they are."""
    added = {name: value for name, value in constants.items() if name not in record}
    if not added:
        return line
    line = line.rstrip()[:-1] + (b"," if record else b"") + msgspec.json.encode(added)[1:]
    record |= added
    return line


def records(source: OpenFile, findings: Findings) -> Iterator[tuple[bytes, dict[str, Any], int]]:
    """Each good line, with its value and its number."""
    shapes: Counter[tuple[str, ...]] = Counter()
    constants = source.file.constants
    count, splitter = 0, RecordFinder(source.stream())
    labels: dict[str, list[Any]] = {}
    for lines, numbers in splitter:
        for line, number in zip(lines, numbers, strict=True):
            try:
                record = parse_record(line)
            except ValueError as error:
                findings.bad_sample(source.file, f"line {number}", str(error), count + len(findings.gaps))
                continue
            if constants:
                line = _with_constants(line, record, constants)
            if not count:
                notice_paths(source, record, findings)
                labels = {name: [] for name in LABEL_NAMES if name in record}
            for name in labels:
                labels[name].append(record.get(name))
            shapes[tuple(record)] += 1
            count += 1
            yield line, record, number
        _count_fields(shapes, findings)
        for name, values in labels.items():
            add_labels(findings.labels, name, Counter(each for each in values if not isinstance(each, list | dict)))
            values.clear()
    if count == 1 and not splitter.is_array and not source.file.hash and _holds_a_table(record, source.file.name):
        findings.doubt(source.file, _ONE_OBJECT, "take it as one sample", "one-object")


def _holds_a_table(record: dict[str, Any], name: str) -> bool:
    """Such as `{"data": [...]}`, or what pandas' `to_json` writes by default."""
    collections = [value for value in record.values() if isinstance(value, dict | list) and len(value) > 1]
    lists = [value for value in collections if isinstance(value, list) and isinstance(value[0], dict | list)]
    if any(isinstance(value[0], dict) and not value[0].keys().isdisjoint(("role", "from")) for value in lists):
        return False  # The turns of a chat are one sample.
    if re.search(r"\.(jsonl|ndjson)", urls.name(name)):
        return len(lists) == len(record) == 1
    if collections and len(collections) == len(record):
        return True
    # Beside other fields, a short list is more often a part of one sample, such as the boxes of an image.
    is_long = any(len(value) >= _FEW_ROWS or any(record.get(key) is value for key in _WRAPPERS) for value in lists)
    return is_long and 2 * sum(len(encode({"": value})) for value in lists) > len(encode(record))


def _count_fields(shapes: Counter[tuple[str, ...]], findings: Findings) -> None:
    for names, count in shapes.items():
        for name in names:
            findings.count_field(printable(name), count, 0)
    shapes.clear()


def describe(source: OpenFile, findings: Findings) -> Description:
    rows = size = 0
    for line, _, _ in records(source, findings):
        rows += 1
        size += len(line) + 1 + _OFFSET_BYTES
    return Description(rows, size + RECEIPT_BYTES)


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    return map(batch_of, batched((line for line, _, _ in records(source, findings)), len))


def make_seekable(source: OpenFile, write: Write) -> Seekable:
    columns, constants = source.reading.columns, source.file.constants
    if columns is None and not constants and not source.file.compression:
        splitter = RecordFinder(source.stream())
        lengths = [_lengths(lines) for lines, _ in splitter]
        if splitter.verbatim:
            return _indexed(lengths, rewritten=False)
    lengths = []
    for lines, _ in RecordFinder(source.stream()):
        if constants:
            lines = [_with_constants(line, parse_json(line), constants) for line in lines]
        if columns is not None:
            lines = [encode({k: v for k, v in parse_json(line).items() if k in columns}) for line in lines]
        write(_joined(lines))
        lengths.append(_lengths(lines))
    return _indexed(lengths, rewritten=True)


def _lengths(lines: Sequence[bytes]) -> Indices:
    return np.fromiter(map(len, lines), np.int64, len(lines)) + 1


def _indexed(lengths: list[Indices], *, rewritten: bool) -> Seekable:
    starts = running_totals(np.concatenate(lengths) if lengths else [])
    return Seekable(len(starts) - 1, rewritten, {"starts": starts})


def _joined(lines: list[bytes]) -> bytes:
    return b"\n".join([*lines, b""])


class Writer:
    def __init__(self, write: Write, shard: ShardSchema, findings: Findings) -> None:
        self._write = write
        self._staged_bytes = RECEIPT_BYTES

    def write(self, batch: pa.RecordBatch) -> None:
        text = _joined(batch["line"].to_pylist())
        self._write(text)
        self._staged_bytes += len(text) + _OFFSET_BYTES * len(batch)

    def close(self) -> int:
        return self._staged_bytes
