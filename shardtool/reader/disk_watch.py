"""Telling from the process's counters whether recent reads reached the disk."""

import collections
import mmap
import resource


class DiskWatch:
    """The disk is busy if prefetching would pay, and idle if it was not read at all."""

    _MEMORY = 3  # reads. A prefetched one causes no disk reads of its own, so one is not enough to judge by.
    _BUSY_SHARE = 0.01  # prefetching a page costs about a hundredth of waiting for it

    def __init__(self) -> None:
        self.is_idle = False
        self._shares: collections.deque[float] = collections.deque(maxlen=self._MEMORY)
        self._pages = self._pages_from_disk()

    @property
    def is_busy(self) -> bool:
        """Before the first read, it goes by whether opening the shards reached the disk."""
        return max(self._shares) >= self._BUSY_SHARE if self._shares else self._pages_from_disk() != self._pages

    def note_read(self, rows: int, size: int) -> None:
        before, self._pages = self._pages, self._pages_from_disk()
        self._shares.append(abs(self._pages - before) / max(rows, size // mmap.PAGESIZE))  # a fork starts at 0 again
        self.is_idle = not any(self._shares)

    @staticmethod
    def _pages_from_disk() -> int:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_inblock * 512 // mmap.PAGESIZE + usage.ru_majflt
