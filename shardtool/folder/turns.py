"""Taking turns at fetching a shard. Its unfinished offsets file is locked while it is open, and serves as the lock."""

import contextlib
import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator

from shardtool.documents.staged_shards import StagedShard
from shardtool.storage.local import LocalUpload, is_at, partial_path

BEAT_SECONDS = 0.5
TAKEOVER_SECONDS = 10.0
_POLL_SECONDS = 0.05


class _Taken(Exception):
    pass


def report_takeover(folder: str, seconds: float) -> None:
    message = "shardtool takes over in %s from a job that has stood still for %d s."
    logging.getLogger("shardtool").warning(message, folder, seconds)


@contextlib.contextmanager
def turn_at(files: StagedShard, raw_path: str, mode: int, while_waiting: Callable[[], None]) -> Iterator[LocalUpload]:
    """The unfinished offsets file. Its time is kept fresh, which shows that this process is not suspended."""
    offsets, is_over = _wait_for_turn(files, raw_path, mode, while_waiting), threading.Event()

    def beat() -> None:
        while not is_over.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(offsets.temporary)

    try:
        threading.Thread(target=beat, name="shardtool-turn", daemon=True).start()
        yield offsets
    finally:
        is_over.set()
        offsets.abort()


def check_turn(offsets: LocalUpload) -> None:
    """A job that wakes up must not remove what its successor has fetched."""
    if not is_at(offsets.descriptor, offsets.temporary):
        raise FileNotFoundError(errno.ENOENT, "It was deleted while it was being written", offsets.temporary)


def _wait_for_turn(files: StagedShard, raw_path: str, mode: int, while_waiting: Callable[[], None]) -> LocalUpload:
    def refuse() -> None:
        raise _Taken  # A suspended holder never unlocks its file, so each attempt opens the name anew.

    latest, still_seconds = None, 0.0  # Polls are counted, since this process may have been suspended as well.
    while True:
        with contextlib.suppress(_Taken):
            return LocalUpload(files.offsets, while_waiting=refuse, mode=mode)
        while_waiting()
        time.sleep(_POLL_SECONDS)
        beat = _latest_beat(partial_path(files.offsets))
        latest, still_seconds = beat, still_seconds + _POLL_SECONDS if beat and beat == latest else 0.0
        if still_seconds > TAKEOVER_SECONDS:
            report_takeover(os.path.dirname(files.stem), TAKEOVER_SECONDS)
            for path in raw_path, *files.data_paths, files.offsets:  # Without them, it can publish nothing.
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(partial_path(path))


def _latest_beat(path: str) -> tuple[int, int] | None:
    # NFS gives a file's latest time only once the file has been opened.
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        return status.st_ino, status.st_mtime_ns
    return None
