"""The columns that travel with each sample to say where it belongs. docs/order.md specifies the order."""

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.permutation import Words, derive_key, hash_numbers, mix
from shardtool.core.runs import Indices

HASH, SECOND_HASH, ORDER, ORIGIN, KEY, SIZE = (
    f"__shardtool_{name}__" for name in ("hash", "second_hash", "order", "origin", "key", "size")
)
SORT_COLUMNS = (HASH, SECOND_HASH, ORDER, ORIGIN)
_ROW_BITS = 40


def origins(source: int, first_row: int, count: int) -> Indices:
    first = (source << _ROW_BITS) + first_row
    return np.arange(first, first + count)


def source_of(origin: Indices) -> Indices:
    return origin >> _ROW_BITS


def row_of(origin: Indices) -> Indices:
    return origin & ((1 << _ROW_BITS) - 1)


def shuffling_hash(seed: int, origin: Indices) -> Words:
    """A bijection, so no two samples ever tie."""
    return hash_numbers(derive_key(seed, "reshard"), origin)


def keyed_hash(seed: int, key_hashes: Words) -> Words:
    """With the second word beside it, this still tells all 128-bit key hashes apart."""
    return mix(mix(key_hashes[:, 0] ^ np.uint64(derive_key(seed, "keys"))) ^ key_hashes[:, 1])


def sorted_places(batch: pa.RecordBatch) -> Indices:
    if SECOND_HASH not in batch.schema.names:
        return np.argsort(arrays.to_numpy(batch[HASH]))
    import pyarrow.compute as pc

    keys = [(name, "ascending") for name in SORT_COLUMNS if name in batch.schema.names]
    return arrays.to_numpy(pc.sort_indices(batch, sort_keys=keys)).astype(np.int64)


def key_words(batch: pa.RecordBatch) -> Words:
    return np.stack([arrays.to_numpy(batch[HASH]), arrays.to_numpy(batch[SECOND_HASH])], axis=1)


def key_changes(words: Words) -> Indices:
    """The rows of sorted keys at which a new one starts, the first aside."""
    return np.flatnonzero((words[1:] != words[:-1]).any(axis=1)) + 1


def payload(schema: pa.Schema) -> list[str]:
    return [name for name in schema.names if name not in (*SORT_COLUMNS, KEY, SIZE)]
