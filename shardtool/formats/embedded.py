"""Rows of a table, with the files that they name in place of the paths."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardtool.core import arrays, limits, urls
from shardtool.core.errors import Unreadable
from shardtool.documents.index import Skipped
from shardtool.engines import in_threads
from shardtool.formats.base import Description, Findings
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables.labels import FEATURES_KEY, features_of
from shardtool.formats.tables.schemas import with_items
from shardtool.storage import Entry
from shardtool.storage.backend import Missing

_FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})  # as `datasets` stores media


@dataclass(frozen=True)
class Column:
    name: str  # once it holds the files
    kind: str | None  # of media


@dataclass(frozen=True)
class Bundle:
    """Some rows of one table: the `details` of a data file."""

    rows: pa.RecordBatch
    first_row: int
    columns: Mapping[str, Column]  # by their names in the table
    files: Mapping[str, Entry]  # by the paths that the rows give. A missing file has no entry.
    skipped: tuple[Skipped, ...]  # what was wrong with the table itself
    beside: Mapping[str, pa.StructArray]  # the origins and annotations of the rows


def paths_in(value: Any) -> list[str]:
    """Of one cell: a path, a list of paths, or a `datasets` value that has only its path."""
    if isinstance(value, list):
        return [path for item in value for path in paths_in(item)]
    if isinstance(value, dict):
        return paths_in(value["path"]) if value["bytes"] is None else []
    return [value] if value else []


def _filled(value: Any, contents: Mapping[str, bytes | str]) -> Any:
    if isinstance(value, list):
        return [_filled(item, contents) for item in value]
    if paths := paths_in(value):
        return {"bytes": contents[paths[0]], "path": public(paths[0])}
    return value | {"path": public(value["path"])} if value and value["path"] else value or None


def public(path: str) -> str:
    """Without the login or signature of a URL, which must reach neither a shard nor an index."""
    return str(urls.location(path))


def embedded_type(kind: pa.DataType) -> pa.DataType | None:
    """None if that type cannot hold paths."""
    if pa.types.is_dictionary(kind):
        return embedded_type(kind.value_type)
    if arrays.is_listlike(kind) and not pa.types.is_map(kind):
        item = embedded_type(kind.value_type)
        return None if item is None else with_items(kind, pa.field("item", item))
    is_stored_file = pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}
    return _FILE if is_stored_file or pa.types.is_null(kind) or "string" in str(kind).partition("<")[0] else None


def _schema(bundle: Bundle) -> pa.Schema:
    schema = bundle.rows.schema
    features = features_of(schema)
    for name, column in bundle.columns.items():
        kind: Any = embedded_type(schema.field(name).type)
        schema = schema.set(schema.get_field_index(name), pa.field(column.name, kind))
        features.pop(name, None)
        if column.kind in ("image", "audio", "video", "pdf"):
            feature: Any = {"_type": column.kind.capitalize()}
            while arrays.is_listlike(kind):
                feature, kind = [feature], kind.value_type
            features[column.name] = feature
    described = {FEATURES_KEY: json.dumps({"info": {"features": features}})} if features else {}
    return schema.with_metadata({**(schema.metadata or {}), **described})


def _paths_by_row(bundle: Bundle) -> list[list[str]]:
    return [
        paths_in(list(cells)) for cells in zip(*(bundle.rows[name].to_pylist() for name in bundle.columns), strict=True)
    ]


def _fault(bundle: Bundle, path: str) -> str | None:
    entry = bundle.files.get(path)
    if entry is None:
        return f"the file {public(path)!r} is missing (paths are relative to the table)"
    if entry.is_on_disk and not os.access(entry.url, os.R_OK):
        return f"the file {path!r} cannot be read (permission is denied, or it is a broken link)"
    return None


def _good_rows(source: OpenFile, faults: Mapping[str, Any], findings: Findings) -> list[int]:
    """`faults` holds a text for each path that cannot be read."""
    bundle: Bundle = source.file.details
    for skipped in bundle.skipped:
        findings.bad_sample(source.file, skipped.place, skipped.reason)
    good = []
    for row, paths in enumerate(_paths_by_row(bundle)):
        fault = next((faults[path] for path in paths if isinstance(faults[path], str)), None)
        if not fault and sum(bundle.files[path].size for path in paths) > limits.SAMPLE_BYTES:
            fault = f"its files are over the limit of {limits.SAMPLE_BYTES:,} bytes"
        if fault:
            findings.bad_sample(source.file, f"row {bundle.first_row + row + 1}", fault, row)
        else:
            good.append(row)
    return good


def _distinct_paths(bundle: Bundle) -> list[str]:
    return list(dict.fromkeys(path for paths in _paths_by_row(bundle) for path in paths))


def describe(source: OpenFile, findings: Findings) -> Description:
    bundle: Bundle = source.file.details
    rows = _good_rows(source, {path: _fault(bundle, path) for path in _distinct_paths(bundle)}, findings)
    return Description(len(rows), source.file.entry.size, _schema(bundle))


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    bundle: Bundle = source.file.details

    def read(path: str) -> bytes | str:
        """The file's bytes, or what is wrong with it."""
        if fault := _fault(bundle, path):
            return fault
        if bundle.files[path].size > limits.SAMPLE_BYTES:
            return b""  # Its row is refused for its size.
        try:
            return source.reading.storage.read(bundle.files[path])
        except (Missing, PermissionError, Unreadable) as error:
            return f"the file {public(path)!r} cannot be read ({getattr(error, 'cause', 'it is gone')})"

    paths = _distinct_paths(bundle)
    is_local = all(urls.is_local(entry.url) for entry in bundle.files.values())
    contents = dict(zip(paths, map(read, paths) if is_local else in_threads(read, paths), strict=True))
    good = _good_rows(source, contents, findings)
    rows = bundle.rows if len(good) == len(bundle.rows) else bundle.rows.take(pa.array(good, pa.int64()))
    schema = _schema(bundle)
    columns = [
        pa.array(_filled(cells.to_pylist(), contents), field.type) if name in bundle.columns else cells
        for name, cells, field in zip(rows.schema.names, rows.columns, schema, strict=True)
    ]
    yield pa.RecordBatch.from_arrays(columns, schema=schema)
