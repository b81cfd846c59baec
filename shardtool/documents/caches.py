"""The files and the locks of the caches in a staged folder."""

import enum
import fcntl
import glob
import os
import re
import struct
from collections import defaultdict

from shardtool.documents.staged import StagedFolder

LOCKS_NAME = "locks"
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_NAME_DIGITS = 14
# A reservation is an empty file whose name tells its size.
_OWN_NAME = re.compile(r"\.?([0-9a-f]{32}-staged)\.(?:room-(\d+)|(?:tar|jsonl|rows|idx|raw)(\.partial)?)")


class Lock(enum.IntEnum):
    # Of the whole folder:
    IN_USE = 0  # shared by every reader
    ROOM = 1  # held while room is counted and made
    TURN = 2  # held by the one reader that may evict what others want
    # Of a shard:
    READING = 3  # shared for the moments in which its files are touched
    WANTED = 4  # shared by those who will read it soon
    FETCHING = 5


def request_lock(descriptor: int, command: int, kind: int, lock: Lock, name: str = "") -> int:
    """A shard's name begins with a hash, which picks its byte of the file."""
    byte = (lock << 4 * _NAME_DIGITS) + int(name[:_NAME_DIGITS] or "0", 16)
    return int(_FLOCK.unpack(fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0)))[0])


def is_in_use(cache: str) -> bool:
    """It takes no lock and needs no right to write."""
    with open(os.path.join(cache, LOCKS_NAME), "rb") as file:
        return request_lock(file.fileno(), fcntl.F_OFD_GETLK, fcntl.F_WRLCK, Lock.IN_USE) != fcntl.F_UNLCK


def caches_in(folder: StagedFolder) -> list[str]:
    return sorted(map(os.path.dirname, glob.glob(f"{glob.escape(folder.caches)}/{'[0-9a-f]' * 32}/{LOCKS_NAME}")))


def files_by_shard(cache: str) -> dict[str, list[re.Match[str]]]:
    found = defaultdict(list)
    for match in filter(None, map(_OWN_NAME.fullmatch, os.listdir(cache))):
        found[match[1]].append(match)
    return found


def cached_files(cache: str) -> list[str]:
    """Offset indexes come first, since each says that its shard is whole and so must be removed first."""
    names = [match[0] for files in files_by_shard(cache).values() for match in files]
    return [os.path.join(cache, name) for name in sorted(names, key=lambda name: not name.endswith(".idx"))]
