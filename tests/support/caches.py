"""Plans with a cache, and watching what a cache takes and fetches."""

import contextlib
import fcntl
import gc
import os
import re
import stat
import threading
import time
from collections import Counter
from operator import attrgetter
from pathlib import Path

import psutil

import shardtool
from shardtool.core.flags import parse_size
from shardtool.folder.fetching import Fetcher
from tests.support.data import flat, make_source


def least_cache(*datasets, **options):
    """The size that a refusal advises."""
    try:
        shardtool.plan(*datasets, cache=1, **options)
    except shardtool.Error as error:
        if match := re.search(r"Pass --cache (\S+) or more", str(error)):
            return parse_size("--cache", match[1])
        raise
    raise AssertionError("a cache of one byte was accepted")


def resharded(folder, shards, per_shard=8, format="jsonl", width=1000, first=0, dst=None, **options):
    source = make_source(Path(folder) / f"raw-{first}", [shards * per_shard], format, first, width)
    options = {"world_size": 1, **options}
    return shardtool.reshard(source, dst or Path(folder) / f"even-{first}", shards=shards, jobs=1, **options).dataset


def planned(folder, dataset, share=0.5, **topology):
    """With a cache of about that part of what a node would hold."""
    options = {"output": Path(folder) / "cached.json", "overwrite": True, **(topology or {"nodes": 1})}
    whole = max(node.disk_bytes for node in shardtool.plan(dataset, **options).nodes)
    return shardtool.plan(dataset, cache=int(share * whole), **options)


def readers(plan, folder, batch_size, **options):
    """One for each rank, with a folder for each node. Nothing is staged."""
    return [
        shardtool.Reader(
            plan.manifest,
            local=Path(folder) / f"node-{node.node}",
            batch_size=batch_size,
            node=node.node,
            local_rank=rank,
            ranks_per_node=node.ranks,
            **options,
        )
        for node in plan.nodes
        for rank in range(node.ranks)
    ]


def settle():
    """Waits for the fetches that are under way, once the readers that were dropped can start no more."""
    gc.collect()
    while any(each.name in ("shardtool-fetch", "shardtool-close") for each in threading.enumerate()):
        time.sleep(0.002)


def allocated(status):
    return 512 * status.st_blocks


def held_bytes(folder, processes=(), size_of=attrgetter("st_size")):
    """With the files that are deleted, but that these processes still have open or mapped."""
    folder = str(folder)
    found = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                found.append(os.stat(f"{parent}/{name}"))
    for path in flat(_held_by(process, folder) for process in processes):
        with contextlib.suppress(OSError):
            # By now a descriptor's number may stand for another file, so the file is pinned and judged again.
            pinned = os.open(path, os.O_PATH)
            found += [os.fstat(pinned)] if _leads_into(f"/proc/self/fd/{pinned}", folder) else []
            os.close(pinned)
    return sum({each.st_ino: size_of(each) for each in found if stat.S_ISREG(each.st_mode)}.values())


def _held_by(process, folder):
    """A link for each of the folder's files that the process has open or mapped."""
    try:
        links = [entry.path for entry in os.scandir(f"/proc/{process}/fd") if _leads_into(entry.path, folder)]
        return links + [f"/proc/{process}/map_files/{line.split()[0]}" for line in maps_of(folder, process)]
    except OSError:
        return []


def maps_of(folder, process="self"):
    """The lines of /proc for its files. psutil would also have the kernel count the pages of every map."""
    folder = str(folder)
    return [line for line in Path(f"/proc/{process}/maps").read_text().splitlines() if folder in line]


def _leads_into(link, folder):
    with contextlib.suppress(OSError):
        return os.readlink(link).startswith(folder)


class Watch:
    """The most that a folder takes, for this process and perhaps all its children."""

    def __init__(self, folder, size_of=attrgetter("st_size"), children=False):
        self._children = children
        self.peak = 0
        self._size_of = size_of
        self._folder = Path(folder)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _run(self):
        while not self._stop.wait(0.02):
            self.look()
        self.look()

    def look(self):
        children = psutil.Process().children(recursive=True) if self._children else []
        processes = [os.getpid(), *(child.pid for child in children)]
        for path in self._folder.glob("cache/*/locks"):
            # Without the lock, a shard could be counted along with the one that takes its place.
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                self.peak = max(self.peak, held_bytes(self._folder, processes, self._size_of))
                fcntl.flock(file, fcntl.LOCK_UN)  # A worker may have been forked meanwhile.


def counting_fetches(monkeypatch, folder):
    """How often this process has fetched each shard, by its path. Earlier readers may still be fetching elsewhere."""
    counts, fill = Counter(), Fetcher._fill

    def counting(fetcher, raw, entry, ranges):
        if Path(raw._path).is_relative_to(folder):
            counts[str(entry.url)] += 1
        fill(fetcher, raw, entry, ranges)

    monkeypatch.setattr(Fetcher, "_fill", counting)
    return counts
