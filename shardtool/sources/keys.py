"""The values that samples are aligned, grouped or ordered by."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from shardtool.core import arrays
from shardtool.core.checksums import checksum
from shardtool.core.errors import BadInput
from shardtool.formats.tar.building import RENAMED

KeyHashes = NDArray[np.uint64]  # two words for each key
_WHOLE_HASH = np.dtype("V16")


def as_text(column: "pa.Array | Sequence[Any]", name: str, file: str) -> list[bytes]:
    """The keys as text, so that 7 in one party's Parquet matches "7" in the other's JSON."""
    try:
        if not isinstance(column, pa.Array):
            return [_text(value) for value in column]
        if isinstance(column.type, pa.BaseExtensionType):
            return [str(value).encode() for value in column.to_pylist()]
        if "binary" not in str(column.type).partition("<")[0]:
            column = column.cast(pa.large_string())
        texts: list[bytes] = column.cast(pa.large_binary()).to_pylist()
    except (pa.ArrowException, OverflowError):
        raise BadInput(
            f"{file}: {name!r} holds lists or objects, which cannot serve as keys. Choose another."
        ) from None
    return texts


def _text(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if type(value) in (str, int):
        return str(value).encode(errors="surrogatepass")
    return str(pa.scalar(value).cast(pa.string()).as_py()).encode()


def as_in_source(keys: pa.Array) -> pa.Array:
    """Values of `__key__` without the suffixes that `reshard` gave those that collided within a shard."""
    import pyarrow.compute as pc

    has_any = arrays.is_byteslike(keys.type) and pc.match_substring(keys, "~dup").true_count
    return pc.replace_substring_regex(keys, RENAMED.pattern, "") if has_any else keys


def as_sortable(column: "pa.Array | Sequence[Any]", name: str, file: str) -> pa.Array:
    if isinstance(column, pa.Array):
        values = column.storage if isinstance(column.type, pa.BaseExtensionType) else column
        if values.type.num_fields or pa.types.is_interval(values.type):
            raise BadInput(f"{file}: {name!r} holds {column.type}, which has no order. Choose another column.")
        return values.cast(pa.float32()) if pa.types.is_float16(values.type) else values
    return pa.array([_sortable_bytes(value, name, file) for value in column], pa.large_binary())


def _sortable_bytes(value: Any, name: str, file: str) -> bytes:
    """JSON and tar values have no common type, so they become bytes that sort as they would: numbers, then text."""
    if isinstance(value, bytes):
        for number_type in (int, float):
            try:
                return _sortable_bytes(number_type(value), name, file)
            except ValueError:
                continue
    if (isinstance(value, float) and value == value) or (isinstance(value, int) and abs(value) < 2**100):
        (bits,) = struct.unpack(">Q", struct.pack(">d", value + 0.0))
        rounding = value - int(float(value)) if isinstance(value, int) else 0  # nanosecond times exceed a float
        return struct.pack(">BQQ", 0, bits ^ (2**64 - 1 if bits >> 63 else 2**63), rounding + 2**63)
    return b"\1" + as_text([value], name, file)[0]


def hash_keys(texts: Iterable[bytes]) -> KeyHashes:
    return np.frombuffer(b"".join(map(xxh3_128_digest, texts)), ">u8").astype(np.uint64).reshape(-1, 2)


def sum_of(hashes: KeyHashes) -> tuple[int, int]:
    first, second = hashes.sum(axis=0, dtype=np.uint64).tolist()
    return first, second


def key_digest(sums: Iterable[tuple[int, int]]) -> str:
    """A hash of a set of keys that depends neither on their order nor on the seed."""
    totals = [sum(words) % 2**64 for words in zip(*sums, strict=True)]
    return checksum(repr(totals).encode())


class KeySet:
    """Keys, held as 16 bytes each."""

    def __init__(self, hashes: KeyHashes) -> None:
        self._sorted = np.unique(np.ascontiguousarray(hashes).view(_WHOLE_HASH))

    def __len__(self) -> int:
        return len(self._sorted)

    @property
    def identity(self) -> str:
        return checksum(self._sorted.tobytes())

    @property
    def hashes(self) -> KeyHashes:
        return self._sorted.view(np.uint64).reshape(-1, 2)

    def places(self, hashes: KeyHashes) -> NDArray[np.intp]:
        return np.searchsorted(self._sorted, np.ascontiguousarray(hashes).view(_WHOLE_HASH).ravel())

    def contains(self, hashes: KeyHashes) -> NDArray[np.bool_]:
        nearest = self._sorted.take(self.places(hashes), mode="clip").view(np.uint64).reshape(-1, 2)
        found: NDArray[np.bool_] = (nearest == hashes).all(axis=1)
        return found
