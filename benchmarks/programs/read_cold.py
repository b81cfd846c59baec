"""Read the start of an epoch of tar samples, and count what came from the disk: read_cold CONTENDER SAMPLES ARG..."""

import itertools
import json
import re
import sys
import time
from pathlib import Path

from benchmarks.programs.read_epoch import OPENERS


def disk_bytes() -> int:
    return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)[1])


def payload_bytes(sample: dict | tuple) -> int:
    fields = sample.values() if isinstance(sample, dict) else sample
    return sum(len(field) for field in fields if isinstance(field, bytes))


def main(contender: str, samples: str, *arguments: str) -> None:
    before = disk_bytes()  # indexes count too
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
