"""Downloading whole files."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, wait

from shardtool.core import urls
from shardtool.core.urls import Entry
from shardtool.storage import Storage
from shardtool.storage.backend import Bytes

_RANGE_BYTES = 32 * 2**20


def download(storage: Storage, entry: Entry, write_at: Callable[[Bytes, int], None], connections: Executor) -> None:
    """Copy a file in ranges at once, since one connection to S3 gives under 100 MB/s."""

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

    # A web server that ignores Range would send the file once for each.
    step = max(entry.size, 1) if urls.is_web(entry.url) else _RANGE_BYTES
    failures: list[BaseException] = []
    writing = threading.Lock()  # the kernel admits one writer to a file, and lets the others spin
    ranges = [connections.submit(copy, start, min(entry.size, start + step)) for start in range(0, entry.size, step)]
    try:
        wait(ranges)
    except BaseException as error:
        failures.append(error)
        raise
    if failures:
        raise failures[0]
