"""Reading many byte ranges of many files in one call, with a bounded number of maps and descriptors.

Ranges are taken straight from the files' maps. `pread` is 4 to 9 times slower, so it serves only the files that have
no map, and those whose map cannot be read, for which it reports the cause.
"""

import contextlib
import functools
import itertools
import mmap
import os
import resource
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardtool.core.mapping import libc, map_file
from shardtool.core.runs import Indices, distinct, numbers_in_runs, running_totals
from shardtool.documents.staged_shards import StagedFile, open_at_random
from shardtool.reader.memory import View, address_of, are_readable, can_probe

_COLD_SHARE = 0.01  # Asking ahead for a page costs about a hundredth of waiting for it.
_COLD_CHUNKS = 3  # A chunk that was prefetched causes no disk reads of its own, so one is not enough to judge by.
_LONG_RANGE_BYTES = 2**14  # a system call for each such range costs less than a second copy
T = TypeVar("T")


@dataclass
class Allowance:
    """The maps, descriptors and memory that the readers of this process may still use.

    The first files keep theirs, and later ones are opened for each read. Reads come in shuffled order, so evicting
    files would not help.
    """

    maps: int = 10_000  # of the 65,530 that Linux gives a process
    mapped_bytes: int = 2**36  # their page tables take up to 128 MiB
    descriptors: int = 32  # Opening a few unmapped files for each read made them up to a quarter slower.
    copied_bytes: int = 2**25  # of small offsets files, which are kept in memory


allowance = Allowance()


class Ranges(NamedTuple):
    files: Indices
    starts: Indices
    sizes: Indices

    def part(self, which: "slice | Indices") -> "Ranges":
        return Ranges(self.files[which], self.starts[which], self.sizes[which])

    def merged(self, gap: int = 0) -> "Ranges":
        """With each range joined to the one before, if it begins at most `gap` bytes after that one's end."""
        if not len(self.files):
            return self
        stops = self.starts + self.sizes
        skipped = self.starts[1:] - stops[:-1]
        is_apart = (self.files[1:] != self.files[:-1]) | (skipped < 0) | (skipped > gap)
        firsts, lasts = np.flatnonzero(np.append(True, is_apart)), np.flatnonzero(np.append(is_apart, True))
        return Ranges(self.files[firsts], self.starts[firsts], stops[lasts] - self.starts[firsts])


@functools.cache
def _helper(process: int) -> ThreadPoolExecutor:
    """The helper thread of a process. A forked child needs its own, because it inherits no threads."""
    return ThreadPoolExecutor(1, "shardtool")


def _pages_from_disk() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock * 512 // mmap.PAGESIZE + usage.ru_majflt


@dataclass
class _Held:
    """What some files take from the allowance, by their numbers."""

    maps: dict[int, tuple[int, int]] = field(default_factory=dict)
    descriptors: dict[int, int] = field(default_factory=dict)
    copies: dict[int, bytes] = field(default_factory=dict)

    def release(self, number: int) -> None:
        if mapped := self.maps.pop(number, None):
            libc.munmap(*mapped)
            allowance.maps += 1
            allowance.mapped_bytes += mapped[1]
        if number in self.descriptors:
            os.close(self.descriptors.pop(number))
            allowance.descriptors += 1
        allowance.copied_bytes += len(self.copies.pop(number, b""))

    def retire(self, number: int, spare: int) -> None:
        """Hold the file under a spare number from now on, since another thread may be reading from it."""
        tables: list[dict[int, Any]] = [self.maps, self.descriptors, self.copies]
        for table in tables:
            if number in table:
                table[spare] = table.pop(number)

    def release_all(self) -> None:
        for number in {*self.maps, *self.descriptors, *self.copies}:
            self.release(number)


class Files:
    """Files are known by numbers that the caller chooses. Reads raise Damage, OSError or ValueError."""

    def __init__(self, count: int) -> None:
        self._files: dict[int, StagedFile] = {}
        self._sizes = np.zeros(count, np.int64)
        self._addresses = np.zeros(count, np.int64)  # 0 for a file that is not in memory
        self._to_map = np.zeros(count, np.bool_)  # at its first read, if the allowance lasts
        self._is_watched = np.zeros(count, np.bool_)
        self._spare_numbers = itertools.count(count)
        self._held = _Held()
        self._disk_pages, self._cold_chunks = _pages_from_disk(), 0
        weakref.finalize(self, self._held.release_all).atexit = False

    def add(self, number: int, file: StagedFile, copy: bytes | None = None, *, watched: bool) -> None:
        """It replaces any file of that number. `copy` is the whole file, if the caller has it at hand."""
        self._held.retire(number, next(self._spare_numbers))
        self._files[number], self._sizes[number], self._is_watched[number] = file, file.size, watched
        self._addresses[number] = self._to_map[number] = 0
        if copy and len(copy) <= allowance.copied_bytes and can_probe():
            allowance.copied_bytes -= len(copy)
            self._held.copies[number] = copy
            self._addresses[number] = address_of(copy)
        else:
            self._to_map[number] = file.size > 0 and can_probe()

    def remove(self, number: int) -> None:
        self._files.pop(number, None)
        self._sizes[number] = self._addresses[number] = self._to_map[number] = 0
        self._held.release(number)

    def note_chunk(self, rows: int) -> None:
        """Prefetching goes on for a few chunks after any that needed the disk.

        For cached pages it costs more than reading them. Testing a sample of each chunk's pages, in place of this
        count, made warm reads 5 to 13% slower.
        """
        before, self._disk_pages = self._disk_pages, _pages_from_disk()
        is_cold = abs(self._disk_pages - before) > _COLD_SHARE * rows  # A fork counts from 0 again.
        self._cold_chunks = _COLD_CHUNKS if is_cold else max(0, self._cold_chunks - 1)

    def prefetch(self, ranges: Ranges) -> None:
        """If reads have been reaching the disk, have it start on all these at once. Does not wait."""
        if not self._cold_chunks:
            return
        self._prepare(ranges)
        ranges = ranges.merged(gap=mmap.PAGESIZE)
        bases = self._addresses[ranges.files]
        starts = (bases + ranges.starts)[bases > 0]
        into_page = starts % mmap.PAGESIZE
        pages = dict.fromkeys(
            zip((starts - into_page).tolist(), (ranges.sizes[bases > 0] + into_page).tolist(), strict=True)
        )
        for address, size in pages:
            libc.madvise(address, size, mmap.MADV_WILLNEED)
        for _, descriptor, start, size in self._opened(ranges.part(np.flatnonzero(bases == 0))):
            if size and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)

    def fetch(self, ranges: Ranges) -> Any:
        """Prefetch and read at once, for ranges that were not known earlier."""
        self.prefetch(ranges)
        return self.read(ranges)

    def read(self, ranges: Ranges) -> Any:
        """The ranges' bytes end to end, as a buffer."""
        return self.view(ranges).joined(ranges.sizes)

    def read_each(self, ranges: Ranges, collect: Callable[[Iterable[bytes]], T]) -> T:
        """What `collect` makes of the ranges' bytes. It must take them all."""
        files = self._prepare(ranges)
        is_mapped = self._addresses[files] > 0
        if is_mapped.all() or (is_mapped.any() and ranges.sizes.sum() < _LONG_RANGE_BYTES * len(ranges.sizes)):
            view = self._view(ranges, files)
            collected = collect(view.copies(ranges.sizes))
        else:
            collected = collect(self._read_singly(ranges))
        self._check(files)
        return collected

    def view(self, ranges: Ranges) -> View:
        """The ranges in memory. Take what is needed from the view at once."""
        files = self._prepare(ranges)
        view = self._view(ranges, files)
        self._check(files)
        return view

    def in_background(self, ranges: Ranges, work: Callable[[View], T]) -> "Future[T] | None":
        """Have a helper thread work on a view of the ranges. None unless they are all at hand in memory.

        The work should be a few long NumPy calls, because after each the thread has to wait for Python's lock.
        """
        files = self._prepare(ranges)
        if self._cold_chunks or not self._addresses[files].all() or not self._may_touch(ranges, files):
            return None
        self._check(files)
        try:
            return _helper(os.getpid()).submit(self._collect, work, View(self._addresses[ranges.files] + ranges.starts))
        except RuntimeError:  # no thread can be started, as when Python is shutting down
            return None

    def wait_for_background(self) -> None:
        with contextlib.suppress(RuntimeError):
            _helper(os.getpid()).submit(lambda: None).result()

    def _collect(self, work: Callable[[View], T], view: View) -> T:
        """This is a method so that the queued task holds `self`, which keeps the files mapped until it has run."""
        return work(view)

    def _view(self, ranges: Ranges, files: Indices) -> View:
        bases = self._addresses[ranges.files] if self._may_touch(ranges, files) else np.zeros_like(ranges.files)
        addresses, copied = bases + ranges.starts, b""
        if not bases.all():
            others = np.flatnonzero(bases == 0)
            copied = b"".join(self._read_singly(ranges.part(others).merged()))
            addresses[others] = address_of(copied) + running_totals(ranges.sizes[others])[:-1]
        return View(addresses, copied)

    def _may_touch(self, ranges: Ranges, files: Indices) -> bool:
        """Touching a page that the disk cannot read, or that is past the end of a cut file, would kill the process.

        So the kernel first tries every page of the ranges while reads reach the disk. Otherwise that would cost as much
        as reading them, and it tries only the last byte of each file.
        """
        if not self._cold_chunks:
            bases = self._addresses[files]
            return are_readable((bases + self._sizes[files] - 1)[bases > 0])
        bases = self._addresses[ranges.files]
        firsts = (bases + ranges.starts) // mmap.PAGESIZE
        counts = (bases + ranges.starts + ranges.sizes - 1) // mmap.PAGESIZE + 1 - firsts
        return are_readable(numbers_in_runs(firsts, counts * (bases > 0)) * mmap.PAGESIZE)

    def _prepare(self, ranges: Ranges) -> Indices:
        """Checks the ranges and maps their files. Returns those files, each once."""
        starts, sizes, files = ranges.starts, ranges.sizes, distinct(ranges.files)
        if len(files) and (
            min(starts.min(), sizes.min()) < 0 or (sizes > self._sizes.take(ranges.files) - starts).any()
        ):
            raise ValueError("an offset lies outside its file")
        for number in files[self._to_map[files]].tolist():
            self._map(number)
        return files

    def _map(self, number: int) -> None:
        path, size, _ = self._files[number]
        self._to_map[number] = False
        if allowance.maps < 1 or allowance.mapped_bytes < size:
            return
        descriptor = os.open(path, os.O_RDONLY)
        try:
            address = map_file(descriptor, size)
        except OSError:
            return  # the process is out of maps, or the file system has none, and plain reads still work
        finally:
            os.close(descriptor)
        libc.madvise(address, size, mmap.MADV_RANDOM)
        allowance.maps -= 1
        allowance.mapped_bytes -= size
        self._held.maps[number] = address, size
        self._addresses[number] = address

    def _opened(self, ranges: Ranges) -> Iterator[tuple[int, int, int, int]]:
        """The place, descriptor, start and size of each range, file by file."""
        order = np.argsort(ranges.files, kind="stable")
        current = descriptor = -1
        borrowed: list[int] = []  # the descriptor in use, if it is not one that stays open
        try:
            for place, number, start, size in np.stack([order, *ranges.part(order)], axis=1).tolist():
                if number != current:
                    if borrowed:
                        os.close(borrowed.pop())
                    current, descriptor = number, self._held.descriptors.get(number, -1)
                    if descriptor < 0:
                        descriptor = open_at_random(self._files[number].path)
                        if allowance.descriptors > 0:
                            allowance.descriptors -= 1
                            self._held.descriptors[number] = descriptor
                        else:
                            borrowed.append(descriptor)
                yield place, descriptor, start, size
        finally:
            if borrowed:
                os.close(borrowed.pop())

    def _read_singly(self, ranges: Ranges) -> list[bytes]:
        pieces = [b""] * len(ranges.files)
        for place, descriptor, start, size in self._opened(ranges):
            piece = os.pread(descriptor, size, start)
            while len(piece) < size:
                if not (rest := os.pread(descriptor, size - len(piece), start + len(piece))):
                    raise ValueError("a file ends too early")
                piece += rest
            pieces[place] = piece
        return pieces

    def _check(self, files: Indices) -> None:
        """In a shard without checks, only its status shows a changed link, or a cut after which a map has zeros."""
        for number in files[self._is_watched[files]].tolist():
            self._files[number].check()
