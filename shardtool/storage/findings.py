"""What a run has found out about its stores, such as which have answered it and where a branch pointed."""

import contextlib
import json
import os
import tempfile
import weakref
from collections.abc import Callable, Mapping
from typing import Any


class Findings:
    """The first value that is recorded for a key stands. Another process gets a copy of those that are known."""

    def __init__(self, known: Mapping[str, str] | None = None) -> None:
        self._known = dict(known or {})

    def get(self, key: str) -> str | None:
        return self._known.get(key)

    def record(self, key: str, value: str = "yes") -> str:
        return self._known.setdefault(key, value)


class SharedFindings(Findings):
    """Findings that child processes share, so that an epoch's workers know what the last epoch's found out.

    They are lines in a file without a name, which no cleaner can delete and no kill leaves behind. If that cannot be
    written, each process keeps its own.
    """

    def __init__(self, known: Mapping[str, str] | None = None, inherited: Any = None) -> None:
        super().__init__(known)
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            self._descriptor = inherited.detach() if inherited else _nameless_file()
            weakref.finalize(self, os.close, self._descriptor).atexit = False

    def __reduce__(self) -> tuple[Callable[..., Findings], tuple[Any, ...]]:
        from multiprocessing import context, reduction

        self._catch_up()
        if self._descriptor is None or context.get_spawning_popen() is None:
            return SharedFindings, (self._known,)
        return SharedFindings, (self._known, reduction.DupFd(self._descriptor))

    def _catch_up(self) -> None:
        if self._descriptor is not None:
            for line in os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0).splitlines():
                with contextlib.suppress(ValueError):  # A full disk may have cut the line.
                    self._known.setdefault(*json.loads(line))

    def get(self, key: str) -> str | None:
        if key not in self._known:
            self._catch_up()
        return super().get(key)

    def record(self, key: str, value: str = "yes") -> str:
        if self._descriptor is not None and self.get(key) is None:
            with contextlib.suppress(OSError):
                os.write(self._descriptor, f"{json.dumps([key, value])}\n".encode())
            self._catch_up()
        return super().record(key, value)


def _nameless_file() -> int:
    """All copies of the descriptor share one position, so each write lands behind the last."""
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
