"""The columns that travel with each sample to say where it belongs. spec/order.md specifies the order."""

from typing import Any

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.hashing import Words, derive_key, hash_numbers, mix
from shardtool.core.runs import Indices
from shardtool.sources.samples import ANNOTATIONS, ORIGINS, ROW_BITS

HASH, SECOND_HASH, ORDER, ORIGIN, PART, KEY, SIZE, RANK, TOKENS = (
    f"__shardtool_{name}__"
    for name in ("hash", "second_hash", "order", "origin", "part", "key", "size", "rank", "tokens")
)
SORT_COLUMNS = (HASH, SECOND_HASH, ORDER, ORIGIN, PART)


def source_of(origin: Any) -> Any:
    return origin >> ROW_BITS


def row_of(origin: Any) -> Any:
    return origin & ((1 << ROW_BITS) - 1)


def shuffling_hash(seed: int, origins: Indices, parts: Indices) -> Words:
    """The hash of a row's first result is a bijection of its origin, so without operations no two samples tie."""
    hashes = hash_numbers(derive_key(seed, "reshard"), origins)
    return np.where(parts, hash_numbers(hashes, parts), hashes) if parts.any() else hashes


def within_ranks(hashes: Words, ranks: Indices, world_size: int) -> Words:
    """Each rank gets an equal range of the hashes, in the order of the ranks."""
    width = np.uint64((2**64 - 1) // world_size)
    placed: Words = ranks.astype(np.uint64) * width + hashes % width
    return placed


def keyed_hash(seed: int, key_hashes: Words) -> Words:
    """Sorting by this and then by the key hash's second word still tells all 128-bit key hashes apart."""
    return mix(mix(key_hashes[:, 0] ^ np.uint64(derive_key(seed, "keys"))) ^ key_hashes[:, 1])


def sorted_places(batch: pa.RecordBatch) -> Indices:
    if {SECOND_HASH, PART, RANK}.isdisjoint(batch.schema.names):  # No two hashes are equal.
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
    return [name for name in schema.names if name not in (*SORT_COLUMNS, KEY, SIZE, RANK, TOKENS, ORIGINS, ANNOTATIONS)]
