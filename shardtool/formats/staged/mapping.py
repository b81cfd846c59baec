"""Read-only memory maps that hold no file open.

Python's mmap keeps a descriptor for each map, and a node may have more shards than it may open files.
"""

import ctypes
import mmap
import os
import resource
import time
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from shardtool.core.runs import Indices

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_FAILED = ctypes.c_void_p(-1).value
WORTH_WARMING = 64  # ranges


class Mapped:
    def __init__(self, descriptor: int) -> None:
        self._size = os.fstat(descriptor).st_size
        self.address = 0
        # Slices of `bytes` are bytes, and it stays mapped for as long as anything views it.
        self.bytes: Any = b""
        if self._size:
            self.address = _libc.mmap(None, self._size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
            if self.address == _FAILED:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            self.bytes = (ctypes.c_char * self._size).from_address(self.address)
            weakref.finalize(self.bytes, _libc.munmap, self.address, self._size).atexit = False

    @classmethod
    def open(cls, path: str) -> "Mapped":
        with open(path, "rb", buffering=0) as file:
            return cls(file.fileno())

    def expect_random_access(self) -> None:
        """Turn off read-ahead, which on a cold cache reads up to 15 times the bytes needed."""
        _libc.madvise(self.address, self._size, mmap.MADV_RANDOM)

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        for start, stop in ranges:
            start -= start % mmap.PAGESIZE
            if 0 <= start < stop <= self._size:
                _libc.madvise(self.address + start, stop - start, mmap.MADV_WILLNEED)

    def warm(self, starts: Indices, stops: Indices) -> None:
        """Touch both ends of many small ranges in one go, so that the CPU waits for all its cache misses at once."""
        if len(starts) >= WORTH_WARMING and self._size:
            view = np.frombuffer(self.bytes, np.uint8)
            view.take(starts, mode="clip")
            view.take(stops - 1, mode="clip")

    def release(self) -> None:
        """Give the pages read so far back to the page cache."""
        _libc.madvise(self.address, self._size, mmap.MADV_DONTNEED)


class DiskWatch:
    """Tells whether reads are reaching the disk. Prefetching is vital then, and only a cost otherwise."""

    _QUIET_CHECKS = 4
    _QUIET_SECONDS = 0.001  # between checks while all is quiet; a few reads from a disk take that long

    def __init__(self) -> None:
        self._reads = -1
        self._quiet = 0
        self._quiet_until = 0.0

    def is_cold(self) -> bool:
        if (now := time.monotonic()) < self._quiet_until:
            return False
        usage = resource.getrusage(resource.RUSAGE_SELF)
        reads = usage.ru_inblock + usage.ru_majflt
        self._quiet = self._quiet + 1 if reads == self._reads else 0
        self._reads = reads
        if self._quiet < self._QUIET_CHECKS:
            return True
        self._quiet_until = now + self._QUIET_SECONDS
        return False
