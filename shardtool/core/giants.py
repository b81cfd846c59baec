"""Keeping the copies of a giant value out of the process's memory."""

import mmap
import threading
import time
import weakref

import pyarrow as pa

GIANT_BYTES = 64 * 2**20
_RELEASE_SECONDS = 0.005


def make_room(size: int) -> None:
    """Call this before a giant allocation. Arrow's allocator keeps freed memory, which would add to it."""
    if size >= GIANT_BYTES:
        pa.default_memory_pool().release_unused()


def released_map(descriptor: int, size: int) -> mmap.mmap:
    """A map that keeps giving its pages back to the page cache.

    They count as the process's memory until then. A thread does it, since an encoder never pauses.
    """
    mapped = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
    threading.Thread(target=_keep_releasing, args=[weakref.ref(mapped)], daemon=True).start()
    return mapped


def _keep_releasing(reference: "weakref.ref[mmap.mmap]") -> None:
    while (mapped := reference()) is not None:
        mapped.madvise(mmap.MADV_DONTNEED)
        del mapped  # Otherwise this thread would keep the map alive while it sleeps.
        time.sleep(_RELEASE_SECONDS)
