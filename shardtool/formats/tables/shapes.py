"""Finding the Arrow type of Python values.

pyarrow's own inference turns True into 1.0 and text into bytes without a word, and cannot say which row was at fault.
"""

import contextlib
import datetime
import decimal
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardtool.core.errors import BadInput
from shardtool.formats.tables.schemas import Conflict, child_path, widen

_SIMPLE = {str: pa.string(), bytes: pa.binary(), bytearray: pa.binary(), bool: pa.bool_(), float: pa.float64()}
_INFERRED = (
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    uuid.UUID,
    np.generic,
    str,
    bytes,
    float,
)
_EXACT_IN_FLOAT = 2**53
MOST_LEVELS = 48  # Arrow and Parquet cannot read back much deeper columns.


class _Mismatch(Exception):
    """The message continues "the field 'x' ..."."""

    def __init__(self, path: str, message: str) -> None:
        super().__init__(f"the field {path!r} {message}")


class _Unknown(_Mismatch):
    """The message has its own advice."""


def is_text(name: object) -> bool:
    """Whether Arrow can take it as a name."""
    return isinstance(name, str) and name.encode(errors="replace").decode() == name


class Shape:
    """The type of every value seen at one place in the records."""

    def __init__(self, path: str = "", depth: int = 0) -> None:
        if depth > MOST_LEVELS:
            cause = f"is nested deeper than a table's limit of {MOST_LEVELS} levels"
            raise _Unknown(path[:40], f"{cause}. Flatten it, or keep the data as JSONL")
        self._path, self._depth = path, depth
        self._leaf = pa.null()
        self._simple: type | None = None
        self._least = self._most = 0
        self._items: Shape | None = None
        self._fields: dict[str, Shape] | None = None

    def add_record(self, record: Mapping[str, Any], place: str) -> int:
        """Returns roughly its size. `place` names it in a refusal."""
        try:
            return self._add(record)
        except _Mismatch as misfit:
            advice = "" if isinstance(misfit, _Unknown) else " Give each field one type, or keep the data as JSONL."
            raise BadInput(f"{place}: {misfit}.{advice}") from None

    def _add(self, value: Any) -> int:
        kind = type(value)
        if kind is self._simple:
            return len(value) if kind in (str, bytes, bytearray) else 8
        if value is None:
            return 0
        if kind in _SIMPLE:
            self._add_leaf(_SIMPLE[kind])
            self._simple = kind
            return self._add(value)
        if isinstance(value, int):
            self._add_integers(value, value)
        elif isinstance(value, Mapping):
            return self._add_fields(value)
        elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            return self._add_items(value)
        else:
            self._add_leaf(self._type_of(value))
        return 8

    def _type_of(self, value: Any) -> pa.DataType:
        if isinstance(value, datetime.time) and value.tzinfo:
            raise _Unknown(self._path, "holds a time of day with a zone, which Arrow would drop. Turn it into text")
        if isinstance(value, _INFERRED):
            with contextlib.suppress(pa.ArrowException):
                return pa.scalar(value).type
        raise _Unknown(
            self._path,
            f"holds a {type(value).__name__}. Turn it into bytes, a list or a NumPy array, or for a `datasets` "
            "stream give `features=` to its `map`",
        )

    def _clash(self, now: object) -> _Mismatch:
        before = "objects" if self._fields is not None else "lists" if self._items else self._leaf
        return _Mismatch(self._path, f"holds {now} here but {before} earlier")

    def _add_leaf(self, kind: pa.DataType) -> None:
        if self._items or self._fields is not None:
            raise self._clash(kind)
        try:
            self._leaf = widen(self._path, self._leaf, kind)
        except Conflict:
            raise self._clash(kind) from None
        if pa.types.is_floating(self._leaf) and max(self._most, -self._least) > _EXACT_IN_FLOAT:
            raise _Mismatch(self._path, "mixes fractions with integers too large for a float")

    def _add_integers(self, least: int, most: int) -> None:
        if self._least <= least and most <= self._most and self._least < self._most:
            return
        self._least, self._most = min(least, self._least), max(most, self._most)
        if self._least < -(2**63) or self._most >= (2**63 if self._least < 0 else 2**64):
            raise _Mismatch(self._path, "holds integers that do not fit in 64 bits")
        self._add_leaf(pa.int64())

    def _add_fields(self, record: Mapping[str, Any]) -> int:
        if self._fields is None:
            if self._items or self._leaf != pa.null():
                raise self._clash("an object")
            self._fields = {}
        size = 0
        for name, value in record.items():
            if name not in self._fields:
                if not is_text(name):
                    raise _Mismatch(self._path, f"has the key {name!r}, which is not UTF-8 text")
                self._fields[name] = Shape(child_path(self._path, name), self._depth + 1)
            size += self._fields[name]._add(value)
        return size

    def _add_items(self, values: Any) -> int:
        if self._items is None:
            if self._fields is not None or self._leaf != pa.null():
                raise self._clash("a list")
            self._items = Shape(self._path, self._depth + 1)
        if isinstance(values, np.ndarray):
            if values.ndim == 1 and values.dtype.kind in "biuf":
                self._items._add_leaf(pa.from_numpy_dtype(values.dtype))
                return values.nbytes
        elif len(values) > 8 and set(map(type, values)) == {int}:  # token ids
            self._items._add_integers(min(values), max(values))
            return 8 * len(values)
        return sum(map(self._items._add, values))

    def _type(self) -> pa.DataType:
        if self._fields is not None:
            return pa.struct({name: shape._type() for name, shape in self._fields.items()})
        if self._items:
            return pa.list_(self._items._type())
        return pa.uint64() if self._most >= 2**63 else self._leaf

    def schema(self) -> pa.Schema:
        return pa.schema(list(self._type()) if self._fields else [])


def to_batch(records: Sequence[Mapping[str, Any]], schema: pa.Schema, name: str) -> pa.RecordBatch:
    if not schema.names:
        raise BadInput(f"{name}: the samples have no fields, so a table would lose them. Keep the data as JSONL.")
    columns = []
    for field in schema:
        values = [record.get(field.name) for record in records]
        try:
            columns.append(pa.array(values, field.type))
        except (pa.ArrowException, OverflowError, UnicodeError, TypeError, ValueError) as error:
            raise BadInput(
                f"{name}: the field {field.name!r} cannot become {field.type} without loss ({error}). "
                "Give each field one type, or keep the data as JSONL."
            ) from None
    return pa.RecordBatch.from_arrays(columns, schema=schema)
