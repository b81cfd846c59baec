"""The files of the caches in a staged folder."""

import contextlib
import glob
import os
import re
from collections import defaultdict

from shardtool.cache.locks import LockFile, is_held
from shardtool.documents.staged import StagedFolder
from shardtool.storage.local import PARTIAL_SUFFIX, remove_file

LOCKS_NAME, TURN_NAME = "locks", "turn"
_DATA_KINDS = "tar", "jsonl", "rows"
# A reservation is an empty file whose name tells its size.
_OWN_NAME = re.compile(r"\.?([0-9a-f]{32}-staged)\.(?:room-(\d+)|fetching|(?:tar|jsonl|rows|idx|raw)(?:\.partial)?)")


def caches_in(folder: StagedFolder) -> list[str]:
    return sorted(map(os.path.dirname, glob.glob(f"{glob.escape(folder.caches)}/{'[0-9a-f]' * 32}/")))


def files_by_shard(cache: str) -> dict[str, list[re.Match[str]]]:
    found = defaultdict(list)
    with contextlib.suppress(FileNotFoundError):
        for match in filter(None, map(_OWN_NAME.fullmatch, os.listdir(cache))):
            found[match[1]].append(match)
    return found


def cached_files(cache: str) -> list[str]:
    """Offsets files come first, since each says that its shard is whole and so must be removed first."""
    names = [match[0] for files in files_by_shard(cache).values() for match in files]
    return [os.path.join(cache, name) for name in sorted(names, key=lambda name: not name.endswith(".idx"))]


class CachedShard:
    """The files that a shard may have. Readers share a lock on its offsets file while they touch it or its data."""

    def __init__(self, cache: str, name: str) -> None:
        self.stem = f"{cache}/{name}"
        self.offsets = f"{self.stem}.idx"
        self.data = [f"{self.stem}.{kind}" for kind in _DATA_KINDS]
        self.unfinished = [f"{cache}/.{name}.{kind}{PARTIAL_SUFFIX}" for kind in ("idx", "raw", *_DATA_KINDS)]
        self.paths = [self.offsets, *self.data, *self.unfinished]
        self.lease = f"{self.stem}.fetching"

    def reservation(self, size: int) -> str:
        return f"{self.stem}.room-{size}"

    def hold(self) -> LockFile | None:
        """A lock that keeps the files whole until it is closed. None if the shard is missing or being evicted."""
        try:
            file = LockFile(self.offsets)
        except FileNotFoundError:
            return None
        if file.try_lock(shared=True) and file.is_in_place():
            return file
        file.close()
        return None

    def is_being_read(self) -> bool:
        with contextlib.suppress(FileNotFoundError), contextlib.closing(self._opened_offsets()) as offsets:
            return not offsets.try_lock()
        return False

    def remove(self, *, even_if_read: bool) -> bool:
        """The offsets file goes first, since it says that the shard is whole."""
        with contextlib.ExitStack() as held:
            with contextlib.suppress(FileNotFoundError):
                offsets = held.enter_context(contextlib.closing(self._opened_offsets()))
                if offsets.try_lock():
                    self._cut(offsets)
                elif not even_if_read:
                    return False
            for path in self.paths:
                remove_file(path)
        return True

    def disown_unfinished(self) -> None:
        """Delete the unfinished files of a job that has lost its lease, so that it cannot publish them if it wakes."""
        present = [path for path in self.unfinished if os.access(path, os.F_OK)]
        # The files of a killed job stay for the next fetch to resume, unless this user may not write them.
        if any(not os.access(path, os.R_OK | os.W_OK) or is_held(path) for path in present):
            for path in self.unfinished:
                remove_file(path)

    def _opened_offsets(self) -> LockFile:
        # NFS grants an exclusive lock only on a file that is open for writing.
        return LockFile(self.offsets, os.O_RDWR if os.access(self.offsets, os.W_OK) else os.O_RDONLY)

    def _cut(self, offsets: LockFile) -> None:
        """An idle reader may still have the files mapped, which would keep their bytes on the disk."""
        for path in [self.offsets, *self.data]:
            # Links are not followed, and another user's files cannot be cut.
            with contextlib.suppress(OSError), contextlib.closing(LockFile(path, os.O_RDWR | os.O_NOFOLLOW)) as file:
                if os.fstat(file.descriptor).st_nlink == 1 and offsets.is_in_place():
                    os.ftruncate(file.descriptor, 0)
