"""JSON's values in a table: taking them out as they were written, and putting them back.

A table holds such a value as text of the type Json, or as a struct. A struct gives each object the keys of all others
as nulls, and makes 1.0 of 1 if another row has 1.5. That is undone where a chat template would write it out.
"""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardtool.core import arrays

_FREE_IN_FORM = ("tools", "tool_calls", "tool_responses", "chat_template_kwargs")


def holds_json(field: pa.Field) -> bool:
    kind = field.type
    children = map(kind.field, range(kind.num_fields))
    return field.name in _FREE_IN_FORM or isinstance(kind, pa.JsonType) or any(map(holds_json, children))


def restore(record: dict[str, Any], fields: Iterable[pa.Field]) -> dict[str, Any]:
    """`fields` are those of its table that hold JSON."""
    return record | {field.name: from_table(record[field.name], field) for field in fields if field.name in record}


def from_table(value: Any, field: pa.Field, is_free: bool = False) -> Any:
    kind, is_free = field.type, is_free or field.name in _FREE_IN_FORM
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    if types.is_struct(kind):
        kept = (child for child in kind if value[child.name] is not None or not is_free)
        found = {child.name: from_table(value[child.name], child, is_free) for child in kept}
        # `datasets` stores a text that happens to be JSON, such as the answer 42, without its quotes.
        if "role" in found and isinstance(value.get("content"), str) and not _is_content(found["content"]):
            found["content"] = value["content"]
        return found
    if types.is_map(kind):
        pairs = [(key, from_table(item, kind.item_field, is_free)) for key, item in value]
        return dict(pairs) if is_free else pairs
    if arrays.is_listlike(kind):
        items = value.tolist() if isinstance(value, np.ndarray) else value
        return [from_table(item, kind.value_field, is_free) for item in items]
    return int(value) if is_free and isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def to_table(value: Any, field: pa.Field, is_free: bool = False) -> Any:
    """As far as the value still has the field's form, since an operation may have changed it."""
    kind, is_free = field.type, is_free or field.name in _FREE_IN_FORM
    if isinstance(kind, pa.JsonType) and value is not None:
        with contextlib.suppress(TypeError):
            return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    elif types.is_struct(kind) and isinstance(value, dict):
        known = (child for child in kind if child.name in value or is_free)
        return value | {child.name: to_table(value.get(child.name), child, is_free) for child in known}
    elif types.is_map(kind) and isinstance(value, dict | list):
        with contextlib.suppress(TypeError, ValueError):
            pairs = value.items() if isinstance(value, dict) else value
            return [[key, to_table(item, kind.item_field, is_free)] for key, item in pairs]
    elif arrays.is_listlike(kind) and isinstance(value, list):
        return [to_table(item, kind.field(0), is_free) for item in value]
    return float(value) if is_free and types.is_floating(kind) and type(value) is int else value


def _is_content(value: Any) -> bool:
    parts = value if isinstance(value, list) and value else [None]
    return isinstance(value, str) or all(isinstance(part, dict) and "type" in part for part in parts)
