"""The 32-bit checks that `stage` stores for each sample and the reader compares. spec/formats.md specifies them."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from shardtool.core.runs import Indices, map_by_value, running_totals

CHECK = np.dtype("<u4")
BLOCK_BYTES = 512  # A row of an Arrow file lies in many places, so such a file has a check for each block.
_LONGEST_SUMMED = 1024  # Above this, XXH3 is faster than NumPy, even at one call for each row.
_LOW_BITS = 2**32 - 1


def hashes(pieces: Iterable[Any]) -> Indices:
    return np.frombuffer(b"".join(map(xxh3_64_digest, pieces)), ">u4")[1::2].astype(np.int64)


def with_hashes(pieces: Iterable[bytes]) -> tuple[list[bytes], Indices]:
    """Each is hashed as soon as it is made, while the CPU's cache still has it. For images, that saves a third."""
    kept, passing = itertools.tee(pieces)
    found = hashes(passing)
    return list(kept), found


def hashes_in(buffer: Any, starts: Indices, sizes: Indices) -> Indices:
    places = map(slice, starts.tolist(), (starts + sizes).tolist())
    return hashes(map(operator.getitem, itertools.repeat(buffer), places))


@functools.cache
def _factors() -> NDArray[np.uint64]:
    return np.array([xxh3_64_intdigest(bytes([number])) for number in range(_LONGEST_SUMMED // 4)], np.uint64)


def sums(rows: NDArray[np.uint8]) -> Indices:
    """A multilinear hash of each row of bytes, which NumPy works out for all rows in one call. Long rows get XXH3.

    Words have half the bits of their factors. With as many, flips of the top bits of two words would cancel.
    """
    count, size = rows.shape
    if size > _LONGEST_SUMMED:
        return hashes(rows)
    if size % 4:
        rows = np.concatenate([rows, np.zeros((count, -size % 4), np.uint8)], axis=1)
    words = rows.view("<u4")
    high_bits = np.einsum("ij,j->i", words, _factors()[: words.shape[1]]).view(np.int64) >> 32
    checks: Indices = (high_bits + size) & _LOW_BITS  # The size keeps a wiped check from matching a wiped row.
    return checks


def sums_in(buffer: Any, starts: Indices, sizes: Indices) -> Indices:
    """`sums` of ranges that have only a few different sizes."""

    def of_size(size: int, places: Indices) -> Indices:
        if not 0 < size <= _LONGEST_SUMMED:
            return hashes_in(buffer, starts[places], sizes[places])
        everywhere = np.ndarray((len(buffer) - size + 1,), f"V{size}", buffer, strides=(1,))
        return sums(everywhere[starts[places]].view(np.uint8).reshape(-1, size))

    return map_by_value(sizes, of_size)


def of_records(contents: Indices, flagged: NDArray[Any]) -> Indices:
    """Whether a record begins with null flags decides what its bytes mean."""
    checks: Indices = contents ^ flagged
    return checks


def of_tar_samples(keys: Indices, first_members: Indices, fields: Indices, payloads: Indices) -> Indices:
    """From the hashes of the keys and of the payloads. `first_members` ends with the number of members."""
    members = np.diff(running_totals(payloads * (2 * fields + 3))[first_members])
    return (keys + members) & _LOW_BITS
