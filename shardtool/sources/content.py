"""Hashes of what samples hold. Equal values have one hash, in Arrow or in Python, and whatever their types' widths."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types
from xxhash import xxh3_64_intdigest

from shardtool.core import arrays
from shardtool.core.hashing import Words, hash_numbers, mix
from shardtool.core.runs import Indices, running_totals

_EXACT_IN_A_FLOAT = 2**53
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def hash_bytes(values: Iterable[bytes]) -> Words:
    return np.fromiter(map(xxh3_64_intdigest, values), np.uint64)


def hash_rows(batch: pa.RecordBatch) -> Words:
    return _of_array(batch.to_struct_array())


def hash_objects(values: Sequence[Any]) -> Words:
    """One hash for each value, and 0 for None."""
    places_by_type = defaultdict(list)
    for place, value in enumerate(values):
        if value is not None:
            places_by_type[type(value)].append(place)
    hashes = np.zeros(len(values), np.uint64)
    for kind, places in places_by_type.items():
        hashes[places] = _of_one_type(kind, [values[place] for place in places])
    return hashes


def _of_one_type(kind: type, values: list[Any]) -> Words:
    if issubclass(kind, str):
        return _finished(_of_texts(values))
    if issubclass(kind, bytes | bytearray):
        return _finished(hash_bytes(values))
    if hasattr(kind, "tolist"):  # NumPy's values, and tensors
        return hash_objects([each.tolist() for each in values])
    if issubclass(kind, Mapping):
        names = _of_texts(map(str, itertools.chain.from_iterable(values)))
        fields = _named(names, hash_objects([item for each in values for item in each.values()]))
        return _finished(_sums(fields, running_totals(list(map(len, values)))))
    if issubclass(kind, list | tuple):
        items = hash_objects(list(itertools.chain.from_iterable(values)))
        return _finished(_of_lists(items, running_totals(list(map(len, values)))))
    try:
        return _of_array(pa.array(values))
    except (pa.ArrowException, OverflowError):
        if len(values) > 1:  # One value that Arrow has no type for must not change the hashes of the others.
            return np.concatenate([_of_one_type(kind, [each]) for each in values])
        return _finished(_of_texts(map(repr, values)))


def _of_array(array: pa.Array) -> Words:
    kind = array.type
    if array.null_count == len(array):
        return np.zeros(len(array), np.uint64)
    if isinstance(kind, pa.BaseExtensionType):
        return _of_array(array.storage)
    if types.is_struct(kind):
        hashes = np.zeros(len(array), np.uint64)
        for number, name in enumerate(_of_texts(field.name for field in kind)):
            hashes += _named(name, _of_array(array.field(number)))
    elif arrays.is_listlike(kind):
        offsets, items = arrays.list_items(array)
        hashes = _of_lists(_of_array(items), offsets)
    elif types.is_boolean(kind) or arrays.is_number(kind):
        hashes = _of_numbers(arrays.to_numpy(array))
    elif types.is_primitive(kind) and kind.bit_width <= 64:
        hashes = arrays.to_numpy(array, f"u{kind.bit_width // 8}").astype(np.uint64)
        hashes *= np.uint64(_NANOSECONDS[getattr(kind, "unit", "ns")])
    elif arrays.is_byteslike(kind):
        hashes = hash_bytes(value or b"" for value in array.cast(pa.large_binary()).to_pylist())
    else:
        hashes = _of_texts(map(repr, array.to_pylist()))
    hashes = _finished(hashes)
    return np.where(arrays.to_numpy(array.is_null()), np.uint64(0), hashes) if array.null_count else hashes


def _of_texts(texts: Iterable[str]) -> Words:
    return hash_bytes(text.encode(errors="surrogatepass") for text in texts)


def _of_numbers(numbers: NDArray[Any]) -> Words:
    floats = numbers.astype(np.float64)
    if numbers.dtype.kind == "f":
        return floats.view(np.uint64)
    return np.where(abs(floats) < _EXACT_IN_A_FLOAT, floats.view(np.uint64), mix(numbers.astype(np.uint64)))


def _named(names: Any, values: Words) -> Words:
    """A null counts as an absent field, so that a column which only some files have changes nothing."""
    return np.where(values == 0, values, mix(values ^ names))


def _of_lists(items: Words, offsets: Indices) -> Words:
    places = np.arange(len(items)) - np.repeat(offsets[:-1], np.diff(offsets))
    return _sums(mix(items + hash_numbers(0, places)), offsets)


def _sums(items: Words, offsets: Indices) -> Words:
    return np.diff(np.concatenate([np.zeros(1, np.uint64), np.cumsum(items)])[offsets])


def _finished(hashes: Words) -> Words:
    """The result is never 0, which stands for null."""
    return mix(hashes + np.uint64(1)) | np.uint64(1)
