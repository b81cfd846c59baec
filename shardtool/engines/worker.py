"""One worker process: how it starts, and both ends of its pipe."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from shardtool.core.errors import Error, redact

_REPORT_SECONDS = 0.1
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_CLIENT_LIBRARIES = ("fsspec", "grpc", "urllib3", "aiohttp", "httpx")


def _start_method() -> Any:
    """Choose between forking and loky. Neither runs the caller's script again, so it needs no `__main__` guard.

    Forking saves the imports. But a store's client has threads and sockets that a fork breaks, and gRPC then hangs.
    """
    if sys.platform == "linux" and sys.modules.keys().isdisjoint(_CLIENT_LIBRARIES):
        return multiprocessing.get_context("fork")
    from multiprocessing import resource_tracker

    import loky.backend.resource_tracker

    # Start the trackers now. Starting them along with the first worker would unblock the signals that it must not get.
    resource_tracker.ensure_running()
    loky.backend.resource_tracker.ensure_running()
    return loky.backend.get_context("loky")


class Worker:
    def __init__(self) -> None:
        start = _start_method()
        self._pipe, far_end = start.Pipe()
        self._work: bytes | None = None
        self._process = start.Process(target=_serve, args=(far_end, os.getpid()), daemon=True)
        with warnings.catch_warnings():
            # Python warns of our own idle threads. The child uses none of their locks.
            warnings.simplefilter("ignore", DeprecationWarning)
            # Ctrl-C must not reach the child before it has chosen to ignore it.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            try:
                self._process.start()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        far_end.close()

    def fileno(self) -> int:
        """Readable once `receive` has something to tell."""
        return int(self._pipe.fileno())

    def begin(self, work: bytes, task: Any) -> None:
        """`work` is a pickled function. It is sent only if it is not the last task's."""
        with contextlib.suppress(OSError):  # `receive` notices a dead worker.
            self._pipe.send_bytes(b"" if work is self._work else work)
            self._pipe.send_bytes(cloudpickle.dumps(task))
        self._work = work

    def receive(self) -> tuple[str, Any]:
        """The next message: its kind ("progress", "done", "error" or "died") and its value."""
        try:
            message: tuple[str, Any] = self._pipe.recv()
        except (EOFError, OSError):
            return "died", None
        return message

    def kill(self) -> None:
        if self._process.is_alive():
            os.kill(self._process.pid, signal.SIGKILL)

    def reap(self) -> int:
        """Waits for its end, and returns its exit code."""
        self._process.join()
        self._pipe.close()
        return int(self._process.exitcode)


def _serve(pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    lock = threading.Lock()
    unreported, last_report = 0, 0.0

    def report(amount: int, at_once: bool = False) -> None:
        nonlocal unreported, last_report
        with lock:
            unreported += amount
            if at_once or time.monotonic() - last_report > _REPORT_SECONDS:
                pipe.send(("progress", unreported))
                unreported, last_report = 0, time.monotonic()

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            work, task = pipe.recv_bytes(), pipe.recv_bytes()
            try:
                if work:
                    function = pickle.loads(work)
                    del work
                result = function(pickle.loads(task), report)
                report(0, at_once=True)
                pipe.send_bytes(cloudpickle.dumps(("done", result)))
            except MemoryError:
                pipe.send(("error", MemoryError()))
            except (Error, OSError, KeyboardInterrupt) as error:
                pipe.send_bytes(cloudpickle.dumps(("error", error)))
            except Exception:
                pipe.send(("error", RuntimeError(redact(f"A worker failed:\n{traceback.format_exc()}"))))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)
