"""The keys of a join, which match whatever types the two sides hold them in."""

import contextlib
import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.samples import FILE, ROW, parse_json
from shardtool.sources import keys
from shardtool.sources.content import hash_bytes

PLACES = 2**62  # The hashes of keys lie below this.
_WHOLE_NUMBER = r"^\s*\+?(-?)0*([0-9]+?)(\.0*)?\s*$"
_NUMERIC = {b"numeric": b""}


def column_name(number: int) -> str:
    return f"__key{number}__"


def value_at(batch: pa.RecordBatch, name: str) -> pa.Array:
    """A column, or a field such as `json.id` within a struct or within JSON text. It is null if there is none."""
    if name in batch.schema.names:
        return batch[name]
    outer, _, last = name.rpartition(".")
    holder = value_at(batch, outer) if outer else pa.nulls(len(batch))
    if types.is_struct(holder.type) and (place := holder.type.get_field_index(last)) >= 0:
        return holder.flatten()[place]
    if not arrays.is_byteslike(holder.type):
        return pa.nulls(len(batch))
    return pa.array([_field_of(text, last) for text in holder.to_pylist()], pa.large_string())


def _field_of(text: str | bytes | None, name: str) -> str | None:
    with contextlib.suppress(ValueError, TypeError, KeyError):
        value = parse_json(text.encode() if isinstance(text, str) else text or b"")[name]
        return value if isinstance(value, str | None) else json.dumps(value)
    return None


def key_columns(values: Sequence[pa.Array], names: Sequence[str], file: str) -> pa.RecordBatch:
    """The keys as text. The field of each says whether it held numbers."""
    fields, texts = [], []
    for number, (array, name) in enumerate(zip(values, names, strict=True)):
        is_numeric = arrays.is_number(array.type) or types.is_decimal(array.type)
        fields.append(pa.field(column_name(number), pa.large_binary(), metadata=_NUMERIC if is_numeric else None))
        texts.append(_of_floats(array, name, file) if types.is_floating(array.type) else _as_text(array, name, file))
    return pa.RecordBatch.from_arrays(texts, schema=pa.schema(fields))


def _as_text(array: pa.Array, name: str, file: str) -> pa.Array:
    if types.is_integer(array.type):
        array = array.cast(pa.large_string())
    if arrays.is_byteslike(array.type):
        return array.cast(pa.large_binary())
    return pa.array(keys.as_text(array, name, file), pa.large_binary(), mask=arrays.to_numpy(array.is_null()))


def _of_floats(array: pa.Array, name: str, file: str) -> pa.Array:
    """pandas makes floats of the ids in a column that has a gap, and NaN of the gap."""
    numbers = array.to_numpy(zero_copy_only=False)
    if (abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)).any():
        raise BadInput(f"{file}: {name!r} holds floats so large that they have lost digits. Store the keys as text.")
    if np.array_equal(numbers, np.round(numbers), equal_nan=True):
        return _as_text(pa.array(np.nan_to_num(numbers).astype(np.int64), mask=np.isnan(numbers)), name, file)
    texts = (None if value != value else np.format_float_positional(value + 0, trim="-") for value in numbers)
    return pa.array(texts, pa.large_string()).cast(pa.large_binary())


def numeric_in(schemas: Collection[pa.Schema]) -> set[str]:
    """The keys that either side holds as numbers. Text then counts as the number that it spells, so 007 is 7."""
    return {field.name for schema in schemas for field in schema if field.metadata == _NUMERIC}


def whole_keys(batch: pa.RecordBatch, count: int, numeric: Collection[str]) -> pa.Array:
    """One value for each row, which is null if a part of it is."""
    parts = [_plainly(batch[name]) if name in numeric else batch[name] for name in map(column_name, range(count))]
    return pc.binary_join_element_wise(*parts, arrays.from_bytes([b"\0"]).cast(pa.large_binary())[0])


def origins_in(batch: pa.RecordBatch, file: str) -> pa.Array:
    """Each row's `__file__` and `__row__` as one value. It is null without them, and for a pack."""
    values = [value_at(batch, name) for name in (FILE, ROW)]
    if any(types.is_nested(each.type) or types.is_null(each.type) for each in values):
        return pa.nulls(len(batch), pa.large_binary())
    return whole_keys(key_columns(values, (FILE, ROW), file), 2, ())


def _plainly(texts: pa.Array) -> pa.Array:
    """The texts with each whole number in its shortest spelling. Most need no change, and finding that out is quick."""
    is_needed = pc.match_substring_regex(texts, r"^(\s|\+|-?0[0-9])|(\s|\.0*)$").true_count
    return pc.replace_substring_regex(texts, _WHOLE_NUMBER, r"\1\2") if is_needed else texts


def places_of(batch: pa.RecordBatch) -> pa.Array:
    """A hash of each key. It takes 007 for 7, since the other side of the join may yet turn out to hold numbers."""
    whole = whole_keys(batch, batch.num_columns, batch.schema.names)
    # Nulls match nothing, so they are spread out. Together they might not fit in memory.
    hashes = hash_bytes(b"%d" % row if key is None else key for row, key in enumerate(whole.to_pylist()))
    return arrays.from_numpy((hashes % np.uint64(PLACES)).astype(np.int64))


def first_repeat(whole: pa.Array) -> int | None:
    if pc.count_distinct(whole).as_py() == len(whole) - whole.null_count:
        return None
    firsts = pc.index_in(whole, value_set=whole, skip_nulls=True)
    return int(pc.indices_nonzero(pc.not_equal(firsts, arrays.from_numpy(np.arange(len(whole)))))[0].as_py())


def shown(batch: pa.RecordBatch, row: int, names: Sequence[str]) -> str:
    values: list[Any] = [batch[column_name(number)][row].as_py() for number in range(len(names))]
    texts = ("null" if value is None else f"{value.decode(errors='replace')!r:.100}" for value in values)
    return ", ".join(f"{name} = {text}" for name, text in zip(names, texts, strict=True))
