"""Putting a folder's files into the page cache and taking them out, with no need to be root."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def warm(folder: Path) -> None:
    """A warm-up run is not enough: some virtual machines take back idle pages while the others run."""
    for file in _open_each(folder):
        while file.read(1 << 20):
            pass


def evict(folder: Path) -> None:
    for file in _open_each(folder):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _open_each(folder: Path) -> Iterator[BinaryIO]:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                yield file
