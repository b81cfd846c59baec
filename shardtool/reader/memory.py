"""Copying many byte ranges out of this process's memory at once, whichever maps they lie in."""

import ctypes
import functools
import os
from typing import Any, NamedTuple

import numpy as np

from shardtool.core.mapping import libc
from shardtool.core.runs import Indices, running_totals, spans

_RANGES_PER_CALL = 1024  # the kernel's limit
_LONGEST_ITEM = 2**14  # NumPy cannot describe all of memory in longer items
_SHORT_BYTES = 32
# All of memory as one buffer, so that one NumPy call serves any number of maps. It starts at 1, since 0 means null.
_MEMORY = (ctypes.c_char * 2**48).from_address(1)
_SINK = ctypes.create_string_buffer(_RANGES_PER_CALL)
_INTO_SINK = (ctypes.c_size_t * 2)(ctypes.addressof(_SINK), len(_SINK))


def address_of(data: bytes) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data


def copy_out(addresses: Indices, sizes: Indices) -> bytes | None:
    """Have the kernel copy these ranges end to end. An unreadable one gives None, where touching it would crash."""
    totals = running_totals(sizes)
    data = bytes(int(totals[-1]))  # new, so nothing else can see it being filled
    ranges = np.stack([addresses, sizes], axis=1)
    source, target = ranges.ctypes.data, address_of(data)
    for first in range(0, len(sizes), _RANGES_PER_CALL):
        count = min(_RANGES_PER_CALL, len(sizes) - first)
        start, size = int(totals[first]), int(totals[first + count] - totals[first])
        into = (ctypes.c_size_t * 2)(target + start, size)
        if size and libc.process_vm_writev(os.getpid(), source + 16 * first, count, into, 1, 0) != size:
            return None
    return data


def are_readable(single_bytes: Indices) -> bool:
    """Whether the kernel can read some bytes, each given as its address and a 1."""
    for first in range(0, len(single_bytes), _RANGES_PER_CALL):
        some = single_bytes[first : first + _RANGES_PER_CALL]
        if libc.process_vm_writev(os.getpid(), some.tobytes(), len(some), _INTO_SINK, 1, 0) != len(some):
            return False
    return True


@functools.cache
def can_copy_out() -> bool:
    """Whether `copy_out` works. Some sandboxes forbid its system call, and then no file may be mapped."""
    if not hasattr(libc, "process_vm_writev"):
        return False
    libc.process_vm_writev.restype = ctypes.c_ssize_t
    libc.process_vm_writev.argtypes = (ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong)
    probe = b"probe"
    return copy_out(np.array([address_of(probe)]), np.array([len(probe)])) == probe


@functools.cache
def keep_freed_memory() -> None:
    """Make glibc keep freed memory, so that each large chunk does not fault its pages in again.

    It keeps twice as much as the largest block that it has seen freed, so any array of this size has the same effect.
    """
    bytes(16 * 2**20)


class View(NamedTuple):
    """A buffer, and where some ranges start in it. Only bytes within those ranges may be asked for."""

    data: Any
    starts: Indices

    @classmethod
    def in_place(cls, addresses: Indices) -> "View":
        return cls(_MEMORY, addresses - 1)

    def pieces(self, sizes: Indices) -> list[bytes]:
        data, stops = self.data, self.starts + sizes
        if data is _MEMORY:
            # Touch both ends of all the ranges in one go, so that the CPU waits for its cache misses together.
            self.items(np.append(self.starts[sizes > 0], stops[sizes > 0] - 1), 1)
        return [data[start:stop] for start, stop in zip(self.starts.tolist(), stops.tolist(), strict=True)]

    def items(self, starts: Indices, size: int) -> Any:
        """Ranges of one size, end to end."""
        if size > _LONGEST_ITEM:
            return self.joined(starts, np.full_like(starts, size))
        return np.ndarray((len(self.data) - size + 1,), f"V{size}", self.data, strides=(1,))[starts].view(np.uint8)

    def joined(self, starts: Indices, sizes: Indices) -> Any:
        """Ranges of any sizes, end to end."""
        total = int(sizes.sum())
        if total in (0, len(self.data)):
            return self.data if total else b""
        if sizes[0] <= _LONGEST_ITEM and (sizes == sizes[0]).all():
            return self.items(starts, int(sizes[0]))
        if total <= _SHORT_BYTES * len(sizes):
            return np.frombuffer(self.data, np.uint8)[spans(starts, sizes)]
        return b"".join(View(self.data, starts).pieces(sizes))
