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
_REPORT_SECONDS = 0.1
_UNCERTAIN_BYTES = 2**16  # This much before a hole is fetched again, because a partly written block is no hole.


def ranges_of(entry: Entry) -> list[tuple[int, int]]:
    """The ranges to fetch in parallel, since one connection to S3 gives under 100 MB/s."""
    # A web server that ignores Range would send the file once for each, and a zip's member is unpacked from its start.
    step = max(entry.size, 1) if urls.is_web(entry.url) or entry.member else _RANGE_BYTES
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


class _Abandoned(Exception):
    """The download has failed elsewhere, so this range stops too."""


def download(
    storage: Storage,
    entry: Entry,
    write_at: Callable[[Bytes, int], None],
    connections: Executor,
    ranges: Sequence[tuple[int, int]] | None = None,
    report: Callable[[int], None] = lambda count: None,
) -> None:
    """Copy a whole file, or these ranges of it. Only `report`, which counts new bytes, runs on the caller's thread."""
    failures: list[BaseException] = []
    written = reported = 0
    writing = threading.Lock()  # the kernel admits one writer to a file, and lets the others spin

    def copy(position: int, stop: int) -> None:
        def sink(piece: Bytes) -> None:
            nonlocal position, written
            if failures:
                raise _Abandoned
            with writing:
                write_at(piece, position)
                written += len(piece)
            position += len(piece)

        try:
            if not failures:
                storage.receive(entry, position, stop, sink, any_thread=True)
        except BaseException as error:
            failures.append(error)

    copies = {connections.submit(copy, *each) for each in (ranges_of(entry) if ranges is None else ranges)}
    try:
        while copies:
            copies = wait(copies, _REPORT_SECONDS).not_done
            if count := written - reported:
                reported += count
                report(count)
    except BaseException as error:
        failures.append(error)
        raise
    if failures:
        raise failures[0]
