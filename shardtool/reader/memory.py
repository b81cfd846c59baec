"""Taking many byte ranges out of this process's memory at once, whichever maps they lie in."""

import ctypes
import functools
import math
import os
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from shardtool.core.mapping import libc
from shardtool.core.runs import Indices, numbers_in_runs
from shardtool.documents import checks

_RANGES_PER_CALL = 1024  # the kernel's limit
_LONGEST_ITEM = 2**14  # NumPy cannot describe all of memory in longer items
_TINY_BYTES = 32
# Ranges are packed if they are this many and, on average, this short. `_cutter` has six digits for a size or a gap.
_MANY, _SHORT_BYTES, _LONGEST_PACKED = 256, 2048, 400_000
_LONGEST_BLOCK = 256
# All of memory as one buffer, so that one NumPy call serves any number of maps. It starts at 1, since 0 means null.
_MEMORY: Any = (ctypes.c_char * 2**48).from_address(1)
_MEMORY_VIEW = memoryview(_MEMORY)  # Its slices are not copies.
_SINK = ctypes.create_string_buffer(_RANGES_PER_CALL)
_INTO_SINK = (ctypes.c_size_t * 2)(ctypes.addressof(_SINK), len(_SINK))


def address_of(data: bytes) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data


def are_readable(addresses: Indices) -> bool:
    """Have the kernel read the byte at each address. It reports a failure where touching the byte would crash."""
    single_bytes = np.ones((len(addresses), 2), np.int64)
    single_bytes[:, 0] = addresses
    for first in range(0, len(addresses), _RANGES_PER_CALL):
        some = single_bytes[first : first + _RANGES_PER_CALL]
        if libc.process_vm_writev(os.getpid(), some.tobytes(), len(some), _INTO_SINK, 1, 0) != len(some):
            return False
    return True


@functools.cache
def can_probe() -> bool:
    """Whether `are_readable` works. Some sandboxes forbid its system call, and then no file may be mapped."""
    if not hasattr(libc, "process_vm_writev"):
        return False
    libc.process_vm_writev.restype = ctypes.c_ssize_t
    libc.process_vm_writev.argtypes = (ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong)
    return are_readable(np.array([ctypes.addressof(_SINK)]))


def _blocks(size: int, numbers: Indices) -> Any:
    """A copy of some of the blocks that memory is made of. Block 0 lies at the null address, and cannot be had."""
    return np.frombuffer(_MEMORY, f"V{size}", len(_MEMORY) // size - 1, size - 1).take(numbers - 1)


@functools.cache
def _format_parts() -> Any:
    return np.array([pattern % number for pattern in (b" %03d", b"%03dx", b"%03ds") for number in range(1000)])


def _cutter(starts: Indices, sizes: Indices) -> struct.Struct:
    """It skips to each range and takes it, as in " 000017x 001024s". That makes `bytes` twice as fast as slices do."""
    gaps = starts - np.concatenate([starts[:1], starts[:-1] + sizes[:-1]])
    parts = np.empty((len(sizes), 2, 2), np.int64)
    for place, counts in enumerate((gaps, sizes)):
        thousands = counts // 1000
        parts[:, place, 0], parts[:, place, 1] = thousands, counts - 1000 * thousands + 1000 * (place + 1)
    return struct.Struct(_format_parts().take(parts).tobytes())


class View(NamedTuple):
    """The addresses at which some ranges start. Only bytes within those ranges may be asked for."""

    starts: Indices
    copied: Any = b""  # It keeps the ranges that lie in no map from being freed.
    is_packed: bool = False  # They all lie in `copied`, in their order and close together.

    def packed(self, sizes: Indices) -> "View":
        """A packed copy if the ranges are many and short, and otherwise this view.

        One NumPy call copies them in whole blocks, so the CPU waits for many of its cache misses at once.
        """
        if self.is_packed or len(sizes) < _MANY:
            return self
        if (mean := int(sizes.sum()) // len(sizes)) > _SHORT_BYTES or sizes.max() > _LONGEST_PACKED:
            return self
        block = min(1 << mean.bit_length(), _LONGEST_BLOCK)  # It divides a page, so no further page is touched.
        within = (self.starts & (block - 1)) * (sizes > 0)  # An empty range may lie beyond a map, and gets no block.
        counts = (within + sizes + (block - 1)) // block
        copy = _blocks(block, numbers_in_runs(self.starts // block, counts))
        return View(address_of(copy) + (counts.cumsum() - counts) * block + within, copy, is_packed=True)

    def pieces(self, sizes: Indices) -> list[bytes]:
        return list(self.copies(sizes))

    def copies(self, sizes: Indices) -> Iterable[bytes]:
        """Long ranges are copied only as they are asked for, so keep this view until then."""
        if (view := self.packed(sizes)).is_packed:
            return _cutter(view.starts, sizes).unpack_from(_MEMORY, view.starts[0] - 1)
        starts, stops = self.starts - 1, self.starts - 1 + sizes
        # Touch both ends of all the ranges in one go, so that the CPU waits for its cache misses together.
        np.frombuffer(_MEMORY, np.uint8).take(np.concatenate([starts[sizes > 0], stops[sizes > 0] - 1]))
        return (_MEMORY[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True))

    def hashes(self, sizes: Indices) -> Indices:
        if self.is_packed:
            return checks.hashes(self.pieces(sizes))
        return checks.hashes_in(_MEMORY_VIEW, self.starts - 1, sizes)

    def sums(self, sizes: Indices) -> Indices:
        return checks.sums_in(_MEMORY_VIEW, self.starts - 1, sizes)

    def items(self, size: int) -> Any:
        """Ranges of one size, end to end."""
        if size > _LONGEST_ITEM:
            return self.joined(np.full_like(self.starts, size))
        word = math.gcd(size, 8, int(np.bitwise_or.reduce(self.starts))) if size <= _TINY_BYTES else 1
        if size <= 4 * word:  # `take` is many times quicker than indexing, but it cannot start within an item.
            firsts = self.starts >> (word.bit_length() - 1)
            return _blocks(word, np.stack([firsts + n for n in range(size // word)], axis=1)).view(np.uint8).ravel()
        return np.ndarray((len(_MEMORY) - size + 1,), f"V{size}", _MEMORY, strides=(1,))[self.starts - 1].view(np.uint8)

    def joined(self, sizes: Indices) -> Any:
        """Ranges of any sizes, end to end."""
        if not (total := int(sizes.sum())):
            return b""
        if sizes[0] <= _LONGEST_ITEM and (sizes == sizes[0]).all():
            return self.items(int(sizes[0]))
        if total <= _TINY_BYTES * len(sizes):
            return np.frombuffer(_MEMORY, np.uint8)[numbers_in_runs(self.starts - 1, sizes)]
        return b"".join(self.pieces(sizes))
