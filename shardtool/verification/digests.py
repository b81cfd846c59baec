"""A digest of samples that ignores their order, their files and how they are batched."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyarrow import types
from xxhash import xxh3_64_intdigest

from shardtool.core import arrays
from shardtool.core.permutation import Words, derive_key, hash_numbers, mix
from shardtool.formats import Kind
from shardtool.formats.parsing.tar_members import fields_of, original_key

_SPARE_KEY = re.compile(rb"\d{5,}-\d{9,}")


@dataclass
class Digest:
    """The sum of the samples' hashes. An exclusive or would not do, because repeated samples would cancel out."""

    samples: int = 0
    total: int = 0

    def add(self, other: "Digest") -> None:
        self.samples += other.samples
        self.total = (self.total + other.total) % 2**64


def digest_of(batch: pa.RecordBatch, kind: Kind, keys_are_made_up: bool) -> Digest:
    if kind == "tar":
        pairs = zip(batch["key"].to_pylist(), batch["data"].to_pylist(), strict=True)
        hashes = _hash_each(_tar_sample(key, data, keys_are_made_up) for key, data in pairs)
    else:
        hashes = _fields(batch.schema.names, batch.columns, len(batch))
    return Digest(len(batch), int(mix(hashes).sum(dtype=np.uint64)))


def _tar_sample(key: bytes, data: bytes, keys_are_made_up: bool) -> bytes:
    key = b"" if keys_are_made_up and _SPARE_KEY.fullmatch(key) else original_key(key)
    return repr((key, sorted((name, xxh3_64_intdigest(value)) for name, value in fields_of(data).items()))).encode()


def _hash_each(values: Iterable[bytes]) -> Words:
    return np.fromiter(map(xxh3_64_intdigest, values), np.uint64)


def _fields(names: Iterable[str], columns: Iterable[pa.Array], count: int) -> Words:
    """A null counts as an absent field, so that a column which only some files have changes nothing."""
    total = np.ones(count, np.uint64)
    for name, column in zip(names, columns, strict=True):
        hashes = _values(column)
        total += np.where(hashes == 0, hashes, mix(hashes ^ np.uint64(derive_key(name))))
    return total


def _values(array: pa.Array) -> Words:
    """One hash for each value, and 0 for null."""
    kind = array.type
    if array.null_count == len(array):
        return np.zeros(len(array), np.uint64)
    if isinstance(kind, pa.BaseExtensionType):
        return _values(array.storage)
    if types.is_struct(kind):
        hashes = _fields((field.name for field in kind), map(array.field, range(kind.num_fields)), len(array))
    elif arrays.is_listlike(kind):
        offsets, items = arrays.list_items(array)
        places = np.arange(len(items)) - np.repeat(offsets[:-1], np.diff(offsets))
        totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(mix(_values(items) + hash_numbers(0, places)))])
        hashes = np.diff(totals[offsets])
    elif types.is_boolean(kind):
        hashes = arrays.to_numpy(array).astype(np.uint64)
    elif types.is_primitive(kind) and kind.bit_width <= 64:
        hashes = arrays.to_numpy(array, f"u{kind.bit_width // 8}").astype(np.uint64)
    elif arrays.is_byteslike(kind):
        hashes = _hash_each(value or b"" for value in array.cast(pa.large_binary()).to_pylist())
    else:
        hashes = _hash_each(repr(value).encode() for value in array.to_pylist())
    hashes = mix(hashes + np.uint64(1)) | np.uint64(1)
    return np.where(arrays.to_numpy(array.is_null()), np.uint64(0), hashes) if array.null_count else hashes
