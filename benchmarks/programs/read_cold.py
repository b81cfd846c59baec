"""Read the start of an epoch, and count what came from the disk: read_cold CONTENDER SAMPLES ARG..."""

import importlib
import itertools
import json
import re
import sys
import time
from pathlib import Path

from benchmarks.programs.read_epoch import OPENERS


def disk_bytes() -> int:
    return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)[1])


def payload_bytes(value: object) -> int:
    """A number counts as 4 bytes, the least that any workload stores it in."""
    if isinstance(value, dict):
        return sum(map(payload_bytes, value.values()))
    if isinstance(value, list | tuple):
        return 4 * len(value) if isinstance(value[0], int) else sum(map(payload_bytes, value))
    return len(value) if isinstance(value, bytes | str) else 4


def main(contender: str, samples: str, *arguments: str) -> None:
    importlib.import_module("litdata" if contender.startswith("litdata") else "shardtool.adapters.torch")
    importlib.import_module("pyarrow.compute")  # libraries come from the disk too
    before = disk_bytes()  # the indexes and the check of every shard count
    epoch = OPENERS[contender](*arguments)
    start = time.perf_counter()
    needed = sum(map(payload_bytes, itertools.islice(epoch, int(samples))))
    seconds = time.perf_counter() - start
    read = disk_bytes() - before
    if read < needed:
        sys.exit(f"Only {read} of {needed} bytes came from a disk, so the cache was not cold. Use another --dir.")
    print(json.dumps({"rate": int(samples) / seconds, "needed": needed, "read": read}))


if __name__ == "__main__":
    main(*sys.argv[1:])
