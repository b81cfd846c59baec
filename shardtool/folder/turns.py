"""Taking turns at fetching a shard. Its unfinished offsets file is locked while it is open, and serves as the lock."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from shardtool.documents.staged_shards import StagedShard
from shardtool.storage.local import LocalUpload, partial_path, remove_file

BEAT_SECONDS = 0.5
TAKEOVER_SECONDS = 10.0
_POLL_SECONDS = 0.05


class _Taken(Exception):
    pass


def report_takeover(folder: str, seconds: float) -> None:
    message = "shardtool takes over in %s from a job that has stood still for %d s."
    logging.getLogger("shardtool").warning(message, folder, seconds)


def keep_beating(paths: Callable[[], Iterable[str]], until: threading.Event) -> None:
    """Touch the files again and again in the background, which shows others that this process is not suspended."""

    def beat() -> None:
        while not until.wait(BEAT_SECONDS):
            for path in paths():
                with contextlib.suppress(OSError):
                    os.utime(path)

    threading.Thread(target=beat, name="shardtool-beat", daemon=True).start()


@contextlib.contextmanager
def turn_at(files: StagedShard, raw_path: str, mode: int, while_waiting: Callable[[], None]) -> Iterator[LocalUpload]:
    """Waits for the turn, or takes it from a suspended holder, and yields the unfinished offsets file."""
    offsets, is_over = _wait_for_turn(files, raw_path, mode, while_waiting), threading.Event()
    try:
        keep_beating(lambda: [offsets.temporary], is_over)
        yield offsets
    finally:
        is_over.set()
        offsets.abort()


def _wait_for_turn(files: StagedShard, raw_path: str, mode: int, while_waiting: Callable[[], None]) -> LocalUpload:
    def refuse() -> None:
        raise _Taken  # A suspended holder never unlocks its file, so each attempt opens the name anew.

    latest, still_seconds = None, 0.0  # Polls are counted, since this process may have been suspended as well.
    while True:
        with contextlib.suppress(_Taken):
            return LocalUpload(files.offsets, while_waiting=refuse, mode=mode)
        while_waiting()
        time.sleep(_POLL_SECONDS)
        beat = latest_beat(partial_path(files.offsets))
        latest, still_seconds = beat, still_seconds + _POLL_SECONDS if beat and beat == latest else 0.0
        if still_seconds > TAKEOVER_SECONDS:
            report_takeover(os.path.dirname(files.stem), TAKEOVER_SECONDS)
            for path in raw_path, *files.data_paths, files.offsets:  # Without them, it can publish nothing.
                remove_file(partial_path(path))


def latest_beat(path: str) -> tuple[int, int] | None:
    """A value that changes whenever the file is touched. NFS gives the latest time only of an open file."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        return status.st_ino, status.st_mtime_ns
    return None
