"""The layout of a staged table, in which each row is one record. spec/formats.md specifies it."""

from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardtool.core import arrays


def storage_type(kind: pa.DataType) -> pa.DataType:
    """The type beneath any extension type.

    The layout depends only on this, because a process that has not registered the extension sees nothing else.
    """
    return storage_type(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else kind


def child_types(kind: pa.DataType) -> list[pa.DataType]:
    return [kind.field(number).type for number in range(kind.num_fields)]


def length_type(kind: pa.DataType) -> "np.dtype[Any] | None":
    """How the length of each value is stored, for the types whose values differ in length."""
    if types.is_fixed_size_list(kind) or not (arrays.is_byteslike(kind) or arrays.is_listlike(kind)):
        return None
    return np.dtype("<i8" if str(kind).startswith("large_") else "<i4")


def tree(kind: pa.DataType) -> list[pa.DataType]:
    """A type and all those within it, depth first."""
    kind = storage_type(kind)
    return [kind, *(each for child in child_types(kind) for each in tree(child))]


def is_opaque(kind: pa.DataType) -> bool:
    """Whether a column is left to Arrow: each of its values is stored as an Arrow stream. Unions are the usual case."""

    def is_known(kind: pa.DataType) -> bool:
        fixed = types.is_primitive(kind) or types.is_decimal(kind) or types.is_fixed_size_binary(kind)
        nested = types.is_struct(kind) or arrays.is_listlike(kind)
        return bool(fixed or nested or types.is_null(kind) or arrays.is_byteslike(kind))

    return not all(map(is_known, tree(kind)))


class RecordLayout:
    """A record holds null flags if the row has a null, then the row's numbers side by side, then its other columns."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self.names: list[str] = schema.names
        self.numbers: dict[np.dtype[Any], list[tuple[str, pa.DataType]]] = {}  # columns of one type lie together
        self.others: list[tuple[str, pa.DataType]] = []
        for name, kind in zip(self.names, schema.types, strict=True):
            if arrays.is_number(storage_type(kind)):
                self.numbers.setdefault(arrays.number_type(storage_type(kind)), []).append((name, kind))
            else:
                self.others.append((name, kind))
        self.extended = {field.name for field in schema if isinstance(field.type, pa.BaseExtensionType)}
        self.opaque = {name for name, kind in self.others if is_opaque(kind)}
        nodes = [each for name, kind in self.others for each in tree(self.stored_type(name, kind))]
        self.number_names = [name for columns in self.numbers.values() for name, _ in columns]
        self.number_bytes = sum(dtype.itemsize * len(columns) for dtype, columns in self.numbers.items())
        self.flag_bytes = (len(schema) - len(self.others) + len(nodes) + 7) // 8
        # Records can differ in size even without nulls.
        self.varies = any(length_type(kind) is not None for kind in nodes)

    def stored_type(self, name: str, kind: pa.DataType) -> pa.DataType:
        return pa.large_binary() if name in self.opaque else kind
