"""Taking many byte ranges out of this process's memory at once, whichever maps they lie in."""

import ctypes
import functools
import os
from typing import Any, NamedTuple

import numpy as np

from shardtool.core.mapping import libc
from shardtool.core.runs import Indices, numbers_in_runs
from shardtool.documents import checks

_RANGES_PER_CALL = 1024  # the kernel's limit
_LONGEST_ITEM = 2**14  # NumPy cannot describe all of memory in longer items
_SHORT_BYTES = 32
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


class View(NamedTuple):
    """The addresses at which some ranges start. Only bytes within those ranges may be asked for."""

    starts: Indices
    copied: bytes = b""  # It keeps the ranges that lie in no map from being freed.

    def pieces(self, sizes: Indices) -> list[bytes]:
        # Touch both ends of all the ranges in one go, so that the CPU waits for its cache misses together.
        stops = self.starts + sizes
        View(np.append(self.starts[sizes > 0], stops[sizes > 0] - 1)).items(1)
        bounds = zip((self.starts - 1).tolist(), (stops - 1).tolist(), strict=True)
        return [_MEMORY[start:stop] for start, stop in bounds]

    def hashes(self, sizes: Indices) -> Indices:
        return checks.hashes_in(_MEMORY_VIEW, self.starts - 1, sizes)

    def sums(self, sizes: Indices) -> Indices:
        return checks.sums_in(_MEMORY_VIEW, self.starts - 1, sizes)

    def items(self, size: int) -> Any:
        """Ranges of one size, end to end."""
        if size > _LONGEST_ITEM:
            return self.joined(np.full_like(self.starts, size))
        return np.ndarray((len(_MEMORY) - size + 1,), f"V{size}", _MEMORY, strides=(1,))[self.starts - 1].view(np.uint8)

    def joined(self, sizes: Indices) -> Any:
        """Ranges of any sizes, end to end."""
        if not (total := int(sizes.sum())):
            return b""
        if sizes[0] <= _LONGEST_ITEM and (sizes == sizes[0]).all():
            return self.items(int(sizes[0]))
        if total <= _SHORT_BYTES * len(sizes):
            return np.frombuffer(_MEMORY, np.uint8)[numbers_in_runs(self.starts - 1, sizes)]
        return b"".join(self.pieces(sizes))
