"""The cores and the memory that this process may use. A container or a batch job has less than its machine."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, in either version of cgroups. Each can set a limit."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / each for each in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The words of those files that exist. Empty unless they are all numbers, since `max` and -1 mean no limit."""
    words = []
    for name in names:
        with contextlib.suppress(OSError):
            words += (folder / name).read_text().split()
    return list(map(int, words)) if all(map(str.isdecimal, words)) else []


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = (_numbers(each, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for each in _cgroups("cpu"))
    return min([allowed, *(math.ceil(quota / period) for quota, period in filter(None, quotas))])


def memory() -> int:
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = (limit for each in _cgroups("memory") for name in names for limit in _numbers(each, name))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])
