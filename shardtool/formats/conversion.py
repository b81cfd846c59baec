"""Turning one kind of sample into another, without loss or not at all. docs/inputs.md gives the mapping."""

import contextlib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.core.samples import KEY, decode_name, parse_json
from shardtool.formats import Kind, jsonl, tar
from shardtool.formats.records import ATOMS, Misfit, without_arrays
from shardtool.formats.tables.json_values import holds_json, restore
from shardtool.formats.tables.labels import with_marks_of
from shardtool.formats.tables.shapes import Shape, is_text, to_batch
from shardtool.formats.tar.building import fields_of, new_member
from shardtool.formats.tar.samples import split_name

Record = Mapping[str, Any]


def to_records(batch: pa.RecordBatch, kind: Kind) -> list[dict[str, Any]]:
    """Samples as the reader would give them."""
    if kind == "tar":
        pairs = zip(batch["key"].to_pylist(), batch["data"].to_pylist(), strict=True)
        return [{KEY: decode_name(key), **fields_of(data)} for key, data in pairs]
    if kind == "lines":
        return list(map(parse_json, batch["line"].to_pylist()))
    records: list[dict[str, Any]] = batch.to_pylist()
    return records


def convert(
    batch: pa.RecordBatch, source: Kind, target: Kind, schema: pa.Schema | None, name: str, keys: Sequence[str]
) -> pa.RecordBatch:
    """`schema` is that of JSON records. `keys` serve tar samples that have none of their own."""
    if source == "lines" and target == "tar":
        lines = batch["line"].to_pylist()
        return to_tar([{"json": line} for line in lines], name, keys)
    if source == "table":
        check_convertible(batch.schema, target, name)
    records = to_records(batch, source)
    if source == "table" and (fields := list(filter(holds_json, batch.schema))):
        records = [restore(record, fields) for record in records]
    if target == "tar":
        return to_tar(records, name, keys)
    if target == "lines":
        return to_lines([_as_text(record, name) for record in records] if source == "tar" else records, name)
    if source == "tar":
        names = dict.fromkeys(field for record in records for field in record)
        for field in itertools.filterfalse(is_text, names):
            raise BadInput(f"{name}: the field name {field!r} is not UTF-8, as a column's must be. Keep it as a tar.")
        schema = pa.schema([(field, pa.string() if field == KEY else pa.binary()) for field in names])
    return to_batch(records, schema, name)


def check_convertible(schema: pa.Schema, target: Kind, name: str) -> None:
    for field in schema:
        is_bytes = "binary" in str(field.type).partition("<")[0]
        if target != "table" and not _fits_json(field.type) and not (is_bytes and target == "tar"):
            raise BadInput(
                f"{name}: the column {field.name!r} has the type {field.type}, which "
                f"{'a tar' if target == 'tar' else 'JSON'} cannot hold without loss. Use --format parquet or arrow."
            )


def _fits_json(kind: pa.DataType) -> bool:
    if types.is_struct(kind) or (arrays.is_listlike(kind) and not types.is_map(kind)):
        children = {child.name: child.type for child in map(kind.field, range(kind.num_fields))}
        return len(children) == kind.num_fields and all(map(_fits_json, children.values()))
    simple = (
        types.is_null,
        types.is_boolean,
        types.is_integer,
        types.is_floating,
        types.is_string,
        types.is_large_string,
    )
    return isinstance(kind, pa.JsonType) or any(test(kind) for test in simple)


def _as_text(record: Record, name: str) -> Record:
    text = {}
    for field, value in record.items():
        try:
            text[field] = value if field == KEY else value.decode()
        except UnicodeDecodeError:
            raise BadInput(
                f"{name}: the field {field!r} of sample {record[KEY]} is not text, which JSON cannot hold without "
                "loss. Use --format parquet, arrow or tar."
            ) from None
    return text


def _check_json(value: Any, field: str, name: str) -> None:
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        for key, item in value.items():
            _check_json(item, field or key, name)
    elif isinstance(value, list | tuple):
        if not set(map(type, value)) <= {int, str}:
            for item in value:
                _check_json(item, field, name)
    elif not (value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))):
        raise BadInput(
            f"{name}: the field {field!r} holds {value!r:.40}, which JSON cannot hold without loss. "
            "Use --format parquet or arrow."
        )


def to_lines(records: Sequence[Record], name: str) -> pa.RecordBatch:
    for record in records:
        _check_json(record, "", name)
    return jsonl.batch_of(list(map(jsonl.encode, records)))


def _payload(value: Any, field: str, name: str) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    _check_json(value, field, name)
    return json.dumps(value, separators=(",", ":")).encode()


def to_tar(records: Sequence[Record], name: str, spare_keys: Sequence[str]) -> pa.RecordBatch:
    keys, samples, counts = [], [], []
    for record, spare in zip(records, spare_keys, strict=True):
        own = record.get(KEY)
        key = own if isinstance(own, bytes) else str(spare if own is None else own).encode(errors="surrogateescape")
        members = []
        for field, value in record.items():
            if field != KEY and value is not None:
                member = key + b"." + str(field).encode(errors="surrogateescape")
                if b"\0" in member or (split_name(member) or [None])[0] != key or str(field).lower() != field:
                    raise BadInput(
                        f"{name}: the key {decode_name(key)!r} and the field {field!r} would not be read back from a "
                        "tar as they are. Keys take no dot, and fields no capitals or slash. Rename them, or use "
                        "--format parquet."
                    )
                members.append(new_member(member, _payload(value, field, name)))
        if not members:
            raise BadInput(f"{name}: a sample has only nulls, so a tar would lose it. Use --format parquet or arrow.")
        keys.append(key)
        samples.append(b"".join(members))
        counts.append(len(members))
    return tar.batch_of(arrays.from_bytes(keys), arrays.from_bytes(samples), np.array(counts, np.int64))


def from_records(
    records: Sequence[Record], target: Kind, known: pa.Schema | None, name: str, keys: Sequence[str], rows: Indices
) -> pa.RecordBatch:
    """A column keeps the type that it has in `known` for as long as its values are of that type."""
    if target != "table":
        try:
            plain = list(map(without_arrays, records))
            return to_lines(plain, name) if target == "lines" else to_tar(plain, name, keys)
        except BadInput as error:
            raise Misfit(str(error)) from None
    names = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    typed = (field for field in known or () if field.name in names)
    kept = {field.name: _as_type([each.get(field.name) for each in records], field.type) for field in typed}
    columns = {field: array for field, array in kept.items() if array is not None}
    if len(columns) < len(names):
        shape = Shape()
        for record, row in zip(records, rows.tolist(), strict=True):
            shape.add_record({key: value for key, value in record.items() if key not in columns}, f"{name}, row {row}")
        inferred = to_batch(records, shape.schema(), name)
        columns |= dict(zip(inferred.schema.names, inferred.columns, strict=True))
    batch = arrays.record_batch({field: columns[field] for field in names})
    return batch if known is None else with_marks_of(known, batch)


def _as_type(values: list[Any], kind: pa.DataType) -> pa.Array | None:
    """Nulls alone show no type, and the other batches may have another one."""
    storage = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        if any(value is not None for value in values) and _are_of(values, storage):
            array = pa.array([_with_pairs(value) for value in values] if "map<" in str(kind) else values, storage)
            return array if storage is kind else pa.ExtensionArray.from_storage(kind, array)
    return None


def _with_pairs(value: Any) -> Any:
    """pyarrow gives the entries of a map as tuples and wants them so, but `copied` has made lists of them."""
    if isinstance(value, dict):
        return {name: _with_pairs(item) for name, item in value.items()}
    return tuple(map(_with_pairs, value)) if isinstance(value, list) else value


def _are_of(given: list[Any], kind: pa.DataType) -> bool:
    """pyarrow alone would turn 2.0 into 2, text into bytes and 0.1 into the nearest float32 without a word."""
    values = [value for value in given if value is not None]
    found = set(map(type, values))
    if types.is_struct(kind):
        names = {field.name for field in kind}
        are_alike = found <= {dict} and all(value.keys() == names for value in values)
        return are_alike and all(_are_of([value[field.name] for value in values], field.type) for field in kind)
    if arrays.is_listlike(kind):
        items = list(itertools.chain.from_iterable(values)) if found <= {list} else None
        if items is None or not types.is_map(kind):
            return items is not None and _are_of(items, kind.value_type)
        return _are_of([key for key, _ in items], kind.key_type) and _are_of(
            [item for _, item in items], kind.item_type
        )
    if types.is_floating(kind):
        with np.errstate(over="ignore"):
            return found <= {float} and np.array_equal(np.array(values, arrays.number_type(kind)), values, True)
    for is_kind, python_type in (types.is_boolean, bool), (types.is_integer, int):
        if is_kind(kind):
            return found <= {python_type}
    if "string" in str(kind) or "binary" in str(kind):
        return found <= {str if "string" in str(kind) else bytes}
    return found.isdisjoint(ATOMS) and pa.array(values, kind).to_pylist() == values
