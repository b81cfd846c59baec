"""What a schema's pandas metadata says about the frame's index."""

import json
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

UNNAMED = "__index_level_0__"  # the column in which pandas itself stores an index that has no name

_KEY = b"pandas"
# Marks a column that a file may hold as a range in its metadata. A manifest whose schema lacks the mark was planned
# without those values, and its files are read without them.
_FROM_RANGE = b"shardtool.range_index"
_INT64 = range(-(2**63), 2**63)


@dataclass(frozen=True)
class RangeIndex:
    """An index that is stored only as its bounds."""

    name: str | None
    ids: range

    @property
    def is_default(self) -> bool:
        return self.name is None and (self.ids.start, self.ids.step) == (0, 1)

    def fits(self, rows: int) -> bool:
        """Tools that filter or cut a table keep its metadata, which then describes other rows."""
        return len(self.ids[: rows + 1]) == rows


def _document(schema: pa.Schema) -> dict[str, Any] | None:
    """None if there is no such metadata, or if it is malformed."""
    try:
        document = dict(json.loads(schema.metadata[_KEY]))
    except (TypeError, KeyError, ValueError, RecursionError):
        return None
    has_lists = all(isinstance(document.get(key), list) for key in ("index_columns", "columns"))
    return document if has_lists and all(isinstance(each, dict) for each in document["columns"]) else None


def range_index(schema: pa.Schema) -> RangeIndex | None:
    match _document(schema):
        case {"index_columns": [{"kind": "range", "start": int(start), "stop": int(stop), "step": int(step)} as level]}:
            if step and all(number in _INT64 for number in (start, stop, step)):
                name = level.get("name")
                text = None if name is None else str(name).encode(errors="replace").decode()
                return RangeIndex(text, range(start, stop, step))
    return None


def is_from_range(schema: pa.Schema, column: str) -> bool:
    return column in schema.names and _FROM_RANGE in (schema.field(column).metadata or {})


def _marked(field: pa.Field) -> pa.Field:
    return field.with_metadata({**(field.metadata or {}), _FROM_RANGE: b"1"})


def _with_index(schema: pa.Schema, levels: list[dict[str, Any]]) -> pa.Schema:
    """`levels` describe the columns that pandas is to take for the index."""
    document, names = _document(schema), [level["field_name"] for level in levels]
    assert document
    others = [each for each in document["columns"] if each.get("field_name") not in names]
    document |= {"index_columns": names, "columns": others + levels}
    return schema.with_metadata({**schema.metadata, _KEY: json.dumps(document).encode()})


def with_index_column(schema: pa.Schema, index: RangeIndex, column: str) -> pa.Schema:
    """The schema that pandas would have written with `index=True`."""
    level = {"name": index.name, "field_name": column, "pandas_type": "int64", "numpy_type": "int64", "metadata": None}
    return _with_index(schema.append(_marked(pa.field(column, pa.int64()))), [level])


def without_index(schema: pa.Schema) -> pa.Schema:
    return _with_index(schema, [])


def with_shared_index(merged: pa.Schema, first: pa.Schema, second: pa.Schema) -> pa.Schema:
    """Where only one of two files has a column of ids, that column is the index of both.

    This is how a frame looks once it is cut into files, since its first part has the default index.
    """
    for lacking, having in (first, second), (second, first):
        document, level = _document(lacking), _id_level(having)
        if document and level and not any(isinstance(each, str) for each in document["index_columns"]):
            place = merged.get_field_index(level["field_name"])
            return _with_index(merged.set(place, _marked(merged.field(place))), [level])
    return merged


def _id_level(schema: pa.Schema) -> dict[str, Any] | None:
    """The description of an index column that another file's range could continue."""
    match _document(schema):
        case {"index_columns": [str(column)], "columns": columns} if column in schema.names:
            if is_from_range(schema, column) or (column == UNNAMED and pa.types.is_integer(schema.field(column).type)):
                return next((each for each in columns if each.get("field_name") == column), None)
    return None
