"""The bytes that a server has sent, in a file that other processes can read at any moment."""

import mmap
import threading


class SentBytes:
    def __init__(self, path: str) -> None:
        with open(path, "a+b") as file:
            file.truncate(8)
            self._count = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
        self._adding = threading.Lock()

    def add(self, size: int) -> None:
        with self._adding:
            self._count[0] += size

    def so_far(self) -> int:
        return self._count[0]
