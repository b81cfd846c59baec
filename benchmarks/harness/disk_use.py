"""The most disk that some folders take, sampled while they are in use."""

import fcntl
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shardtool.cache.files import LOCKS_NAME

SAMPLE_SECONDS = 0.05


@contextmanager
def watching_disk(folders: Iterable[Path]) -> Iterator[dict[Path, int]]:
    """Each folder's peak so far, in allocated bytes. Files that are deleted but still open are not seen."""
    peaks, finished = dict.fromkeys(folders, 0), threading.Event()

    def watch() -> None:
        while not finished.wait(SAMPLE_SECONDS):
            for folder, peak in peaks.items():
                with _without_evictions(folder):
                    peaks[folder] = max(peak, _allocated(folder))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        finished.set()
        watcher.join()


@contextmanager
def _without_evictions(folder: Path) -> Iterator[None]:
    """Otherwise a shard could be counted along with the one that takes its place. Only shardtool has such a lock."""
    with ExitStack() as held:
        with suppress(FileNotFoundError):  # The folder is removed after each run.
            for path in folder.glob(f"cache/*/{LOCKS_NAME}"):
                fcntl.flock(held.enter_context(path.open("rb")), fcntl.LOCK_SH)
        yield


def _allocated(folder: Path) -> int:
    blocks = {}  # by inode, so that a file that is renamed meanwhile counts once
    for path in [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]:
        with suppress(FileNotFoundError):
            status = os.lstat(path)
            blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())
