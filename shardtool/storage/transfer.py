"""Downloading whole files."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, wait

from shardtool.core import urls
from shardtool.core.urls import Entry
from shardtool.storage import Storage
from shardtool.storage.backend import Bytes

_RANGE_BYTES = 32 * 2**20
_UNCERTAIN_BYTES = 2**16  # before a hole, since a block counts as written once its first byte is


def ranges_of(entry: Entry) -> list[tuple[int, int]]:
    """To be fetched at once, since one connection to S3 gives under 100 MB/s."""
    # A web server that ignores Range would send the file once for each.
    step = max(entry.size, 1) if urls.is_web(entry.url) else _RANGE_BYTES
    return [(start, min(entry.size, start + step)) for start in range(0, entry.size, step)]


def unwritten_ranges(entry: Entry, descriptor: int) -> list[tuple[int, int]]:
    """What an interrupted download into that file seems to lack. Only a checksum can tell for sure.

    Each range was written from its start, so it got as far as the first hole in it.
    """
    size, ranges = os.fstat(descriptor).st_size, []
    for start, stop in ranges_of(entry):
        reached = min(stop, os.lseek(descriptor, start, os.SEEK_HOLE)) if start < size else start
        ranges.append((max(start, reached - _UNCERTAIN_BYTES), stop))
    return ranges


def download(
    storage: Storage,
    entry: Entry,
    write_at: Callable[[Bytes, int], None],
    connections: Executor,
    ranges: Sequence[tuple[int, int]] | None = None,
) -> None:
    """Copy a whole file, or these ranges of it."""

    def copy(position: int, stop: int) -> None:
        def sink(piece: Bytes) -> None:
            nonlocal position
            if failures:
                raise failures[0]
            with writing:
                write_at(piece, position)
            position += len(piece)

        try:
            if not failures:
                storage.receive(entry, position, stop, sink)
        except BaseException as error:
            failures.append(error)

    failures: list[BaseException] = []
    writing = threading.Lock()  # the kernel admits one writer to a file, and lets the others spin
    copies = [connections.submit(copy, *each) for each in (ranges_of(entry) if ranges is None else ranges)]
    try:
        wait(copies)
    except BaseException as error:
        failures.append(error)
        raise
    if failures:
        raise failures[0]
