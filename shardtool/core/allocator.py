"""Tuning the memory allocator."""

import functools


@functools.cache
def keep_freed_memory() -> None:
    """Make glibc keep freed memory, so that each large chunk does not fault its pages in again.

    It keeps twice as much as the largest block that it has seen freed, so any array of this size has the same effect.
    """
    bytes(16 * 2**20)
