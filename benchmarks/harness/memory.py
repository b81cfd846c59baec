"""The peak memory of a process and all its descendants, sampled from /proc."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

SAMPLE_SECONDS = 0.01


class Memory(NamedTuple):
    """Bytes, summed over processes."""

    pss: int = 0  # a page that several processes share counts once
    rss: int = 0  # it counts in each of them
    anonymous: int = 0  # without mapped files, which are page cache


def peak_until_exit(process: subprocess.Popen) -> Memory:
    root = psutil.Process(process.pid)
    peak = Memory()
    while process.poll() is None:
        members = [_usage(member.pid) for member in [root, *root.children(recursive=True)]]
        total = map(sum, zip(*members, strict=True))
        peak = Memory(*map(max, peak, total))
        time.sleep(SAMPLE_SECONDS)
    return peak


def _usage(pid: int) -> Memory:
    with suppress(OSError, KeyError):  # it has just exited
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
        sizes = {name: int(kibibytes) * 1024 for name, kibibytes, _ in map(str.split, lines)}
        return Memory(sizes["Pss:"], sizes["Rss:"], sizes["Anonymous:"])
    return Memory()
