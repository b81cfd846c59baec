"""Finding one schema that holds every file's values without loss."""

import base64
import json
import re
from collections.abc import Callable, Iterable

import pyarrow as pa
from pyarrow import types

from shardtool.core.arrays import is_listlike
from shardtool.core.errors import BadInput
from shardtool.formats.tables.labels import FEATURES_KEY, STALE, features_of, label_lists
from shardtool.formats.tables.pandas_metadata import with_shared_index

_FAMILIES: tuple[Callable[[pa.DataType], bool], ...] = (
    lambda kind: types.is_integer(kind) or types.is_floating(kind),
    lambda kind: types.is_integer(kind) or types.is_decimal(kind),
    lambda kind: types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind),
    lambda kind: types.is_string(kind) or types.is_large_string(kind),
    types.is_timestamp,
    types.is_duration,
    types.is_time,
    types.is_date,
)


class Conflict(Exception):
    """No type holds both."""

    def __init__(self, column: str, first: object, second: object) -> None:
        self.column, self.first, self.second = shown_path(column), first, second


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def decode_schema(text: str) -> pa.Schema:
    try:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
    except (ValueError, OSError, pa.ArrowException):
        raise BadInput("The schema in the manifest or index is damaged. Write that file again.") from None


def child_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def shown_path(path: str) -> str:
    """Origins and annotations travel in struct columns of ours, whose names mean nothing to a user."""
    return re.sub(r"^__shardtool_[a-z]+__\.", "", path)


def is_list_view(kind: pa.DataType) -> bool:
    return bool(types.is_list_view(kind) or types.is_large_list_view(kind))


def with_items(kind: pa.DataType, item: pa.Field) -> pa.DataType:
    """A list or map like `kind` that holds `item`s."""
    if types.is_map(kind):
        return pa.map_(item.type.field(0), item.type.field(1), kind.keys_sorted)
    if types.is_fixed_size_list(kind):
        return pa.list_(item, kind.list_size)
    if is_list_view(kind):
        return pa.list_view(item) if types.is_list_view(kind) else pa.large_list_view(item)
    return pa.large_list(item) if types.is_large_list(kind) else pa.list_(item)


def map_types(schema: pa.Schema, change: Callable[[str, pa.DataType], pa.DataType]) -> pa.Schema:
    """Apply `change` to every path and type, within a list, map or struct before the whole."""

    def visit(path: str, field: pa.Field) -> pa.Field:
        kind = field.type
        if types.is_struct(kind):
            kind = pa.struct([visit(child_path(path, child.name), child) for child in kind])
        elif is_listlike(kind) or is_list_view(kind):
            kind = with_items(kind, visit(path, kind.field(0)))
        kind = change(path, kind)
        return field if kind == field.type else field.with_type(kind)

    return pa.schema([visit(field.name, field) for field in schema], schema.metadata)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    def throughout(inner: pa.DataType) -> pa.DataType:
        return plain(pa.schema([("", inner)])).field(0).type

    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return throughout(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        storage = throughout(kind.storage_type)
        return kind if storage == kind.storage_type else storage
    if is_list_view(kind):
        return pa.large_list(kind.value_field)
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)


def plain(schema: pa.Schema) -> pa.Schema:
    """Without dictionaries, runs or views, so that each row stands alone and every kernel applies."""
    return map_types(schema, lambda _, kind: _plain_type(kind))


def columns_at_risk(own: pa.Schema, common: pa.Schema) -> list[str]:
    """The columns whose common type may not hold every value: large integers as floats, or far dates in nanoseconds."""

    def bounded(field: pa.Field) -> set[tuple[str, pa.DataType]]:
        found = set()

        def note(path: str, kind: pa.DataType) -> pa.DataType:
            if (types.is_integer(kind) and kind.bit_width == 64) or types.is_temporal(kind):
                found.add((path, kind))
            return kind

        map_types(plain(pa.schema([field])), note)
        return found

    return [field.name for field in own if not bounded(field) <= bounded(common.field(field.name))]


def widen(path: str, first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    if types.is_dictionary(first) and types.is_dictionary(second):
        indices, values = (
            widen(path, first.index_type, second.index_type),
            widen(path, first.value_type, second.value_type),
        )
        return pa.dictionary(indices, values, first.ordered and second.ordered)
    if (_plain_type(first), _plain_type(second)) != (first, second):
        return widen(path, _plain_type(first), _plain_type(second))
    if types.is_struct(first) and types.is_struct(second):
        return pa.struct(_widen_fields(path, list(first), list(second)))
    if is_listlike(first) and is_listlike(second) and types.is_map(first) == types.is_map(second):
        item = _widen_field(path, first.field(0), second.field(0))
        if types.is_map(first) or getattr(first, "list_size", -1) == getattr(second, "list_size", -2):
            return with_items(first, item)
        return pa.large_list(item) if types.is_large_list(first) or types.is_large_list(second) else pa.list_(item)
    if {first, second} == {pa.int64(), pa.uint64()}:
        return pa.uint64()  # usually hashes, signed where they happened to be small
    if any(member(first) and member(second) for member in _FAMILIES):
        try:
            both = [pa.schema([("", first)]), pa.schema([("", second)])]
            return pa.unify_schemas(both, promote_options="permissive").field(0).type
        except pa.ArrowException:
            pass
    raise Conflict(path, first, second)


def _widen_field(path: str, first: pa.Field, second: pa.Field) -> pa.Field:
    metadata = {**(second.metadata or {}), **(first.metadata or {})}
    return pa.field(
        first.name, widen(path, first.type, second.type), first.nullable or second.nullable, metadata or None
    )


def _widen_fields(path: str, first: list[pa.Field], second: list[pa.Field]) -> list[pa.Field]:
    others = {field.name: field for field in second}
    merged = [
        _widen_field(child_path(path, field.name), field, others.pop(field.name))
        if field.name in others
        else field.with_nullable(True)
        for field in first
    ]
    return merged + [field.with_nullable(True) for field in others.values()]


def merge(first: pa.Schema, second: pa.Schema) -> pa.Schema:
    """Raises Conflict. Columns keep the order in which they first appear."""
    if first.equals(second, check_metadata=True):
        return first
    metadata = {**(second.metadata or {}), **(first.metadata or {})}
    features, other_features = features_of(first), features_of(second)
    if features and other_features and features != other_features:
        labels = dict(label_lists(features))
        for column, names in label_lists(other_features):
            if labels.get(column, names) != names:
                raise Conflict(column, f"the labels {labels[column]!s:.80}", f"the labels {names!s:.80}")
        typed = {name: feature for name, feature in features.items() if '"null"' not in json.dumps(feature)}
        document = json.loads(metadata[FEATURES_KEY])
        document["info"]["features"] = {**features, **other_features, **typed}
        metadata[FEATURES_KEY] = json.dumps(document).encode()
    merged = pa.schema(_widen_fields("", list(first), list(second)), metadata or None)
    return with_shared_index(merged, first, second)


def with_known_types(found: pa.Schema, known: pa.Schema | None) -> pa.Schema:
    """Settle the types of samples that --map made from a table. A column of only nulls takes its old type."""
    types_by_name = {field.name: field.type for field in plain(known)} if known else {}

    def named_alike(_: str, kind: pa.DataType) -> pa.DataType:
        is_list = is_listlike(kind) and not types.is_map(kind)
        return with_items(kind, pa.field("item", kind.value_type)) if is_list else kind

    def settled(field: pa.Field) -> pa.Field:
        old = types_by_name.get(field.name)
        if old is not None and (types.is_null(field.type) or field.type == old):
            return field.with_type(old)
        # A list's items are named by whichever batch came first, unless that is undone.
        return map_types(pa.schema([field]), named_alike).field(0)

    return pa.schema(map(settled, found))


def with_known_metadata(found: pa.Schema, known: pa.Schema) -> pa.Schema:
    """`datasets` keeps the features of the columns that still fit them. Other metadata needs all of them to."""
    stale = {field.name for field in found if STALE in (field.metadata or {})}
    found = pa.schema([field.remove_metadata() if field.name in stale else field for field in found])
    kept = {field.name for field in known if field.name in found.names and found.field(field.name).type == field.type}
    kept -= stale
    if len(kept) == len(known):
        return found.with_metadata(known.metadata or {})
    features = {name: feature for name, feature in features_of(known).items() if name in kept}
    return found.with_metadata({FEATURES_KEY: json.dumps({"info": {"features": features}})}) if features else found


def unify(schemas: Iterable[tuple[str, pa.Schema]], conflict: Callable[[str, str], None]) -> pa.Schema:
    """Merge the schemas of named files. `conflict` is told the name and message of each that does not fit."""
    merged: list[tuple[str, pa.Schema]] = []
    result = None
    for name, schema in schemas:
        try:
            widened = schema if result is None else merge(result, schema)
        except Conflict as error:
            other = next((other for other, earlier in merged if not _compatible(earlier, schema)), merged[0][0])
            conflict(
                name,
                f"The column {error.column!r} has {error.first} in {other} but {error.second} in {name}. "
                "Rewrite one of them to match, or keep them as separate datasets.",
            )
            continue
        if widened is not result:
            merged.append((name, schema))
        result = widened
    return result


def _compatible(first: pa.Schema, second: pa.Schema) -> bool:
    try:
        merge(first, second)
    except Conflict:
        return False
    return True
