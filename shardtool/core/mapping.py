"""Read-only memory maps that hold no file open.

Python's mmap keeps a descriptor for each map, and a node may have more shards than it may open files.
"""

import ctypes
import mmap
import os
import weakref
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_FAILED = ctypes.c_void_p(-1).value


def map_file(descriptor: int, size: int) -> int:
    """The address of a new map, which the caller must unmap."""
    address: int = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


class Mapped:
    """A whole file, which stays mapped for as long as anything views its `bytes`."""

    def __init__(self, descriptor: int) -> None:
        self._size = os.fstat(descriptor).st_size
        self.address = 0
        self.bytes: Any = b""
        if self._size:
            self.address = map_file(descriptor, self._size)
            self.bytes = (ctypes.c_char * self._size).from_address(self.address)
            weakref.finalize(self.bytes, libc.munmap, self.address, self._size).atexit = False

    def expect_random_access(self) -> None:
        """Turn off the kernel's read-ahead."""
        libc.madvise(self.address, self._size, mmap.MADV_RANDOM)

    def release(self) -> None:
        """Give the pages read so far back to the page cache."""
        libc.madvise(self.address, self._size, mmap.MADV_DONTNEED)

    def open_ipc(self) -> Any:
        """Open the mapped bytes as an Arrow file or stream."""
        import pyarrow as pa

        opener = pa.ipc.open_file if self.bytes[:6] == b"ARROW1" else pa.ipc.open_stream
        return opener(pa.py_buffer(self.bytes), options=pa.ipc.IpcReadOptions(use_threads=False))

    def batches(self) -> list[Any]:
        """All the record batches of an Arrow file or stream. Only their headers are read."""
        reader = self.open_ipc()
        return list(map(reader.get_batch, range(reader.num_record_batches)) if hasattr(reader, "get_batch") else reader)
