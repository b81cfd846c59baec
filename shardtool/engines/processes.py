"""Worker processes on this machine.

The standard pools will not do: one dead worker breaks or hangs them, their workers outlive a
killed parent, and they cannot be stopped in mid-task.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import Counter, deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from shardtool.core.errors import Error, redact
from shardtool.engines import RETRIES, Context, Report, Result, Task

_REPORT_SECONDS = 0.1
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


class ProcessEngine:
    def __init__(self, jobs: int) -> None:
        # A daemon, such as a DataLoader worker, may not have children.
        self.jobs = 1 if multiprocessing.current_process().daemon else jobs

    def map(
        self,
        function: Callable[[Context, Task, Report], Result],
        context: Context,
        tasks: Sequence[Task],
        report: Report,
    ) -> list[Result]:
        if self.jobs == 1 or len(tasks) <= 1:
            return [function(context, task, report) for task in tasks]
        waiting = deque(range(len(tasks)))
        results: dict[int, Result] = {}
        deaths: Counter[int] = Counter()
        busy: dict[Any, _Worker] = {}
        try:
            while waiting or busy:
                while waiting and len(busy) < self.jobs:
                    worker = _Worker(function, context)
                    busy[worker.pipe] = worker
                    worker.begin(waiting.popleft(), tasks)
                for pipe in wait(list(busy)):
                    worker = busy[pipe]
                    kind, value = worker.receive()
                    if kind == "progress":
                        report(value)
                    elif kind == "error":
                        raise value
                    elif kind == "died":
                        exit_code = busy.pop(pipe).stop()
                        deaths[worker.task] += 1
                        if deaths[worker.task] > RETRIES:
                            raise Error(
                                f"A worker process died {RETRIES + 1} times on one task (exit code {exit_code}). "
                                "If memory ran out, lower --memory or --jobs. Finished shards are kept."
                            )
                        waiting.appendleft(worker.task)
                    else:
                        results[worker.task] = value
                        if waiting:
                            worker.begin(waiting.popleft(), tasks)
                        else:
                            busy.pop(pipe).stop()
        finally:
            for worker in busy.values():
                worker.stop()
        return [results[number] for number in range(len(tasks))]


class _Worker:
    def __init__(self, function: Callable[..., Any], context: Any) -> None:
        # Forking skips the imports, and needs no `if __name__ == "__main__"` in the caller's script.
        start: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self.pipe, far_end = start.Pipe()
        self.task = -1
        self._process = start.Process(target=_serve, args=(far_end, function, context, os.getpid()), daemon=True)
        with warnings.catch_warnings():
            # Python warns of our own idle threads. The child uses none of their locks or clients.
            warnings.simplefilter("ignore", DeprecationWarning)
            # Ctrl-C must not reach the child before it has chosen to ignore it.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            try:
                self._process.start()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        far_end.close()

    def begin(self, number: int, tasks: Sequence[Any]) -> None:
        self.task = number
        with contextlib.suppress(OSError):  # `receive` notices a dead worker
            self.pipe.send(tasks[number])

    def receive(self) -> tuple[str, Any]:
        try:
            message: tuple[str, Any] = self.pipe.recv()
        except (EOFError, OSError):
            return "died", None
        return message

    def stop(self) -> int | None:
        self._process.kill()
        self._process.join()
        self.pipe.close()
        exit_code: int | None = self._process.exitcode
        return exit_code


def _serve(pipe: Connection, function: Callable[..., Any], context: Any, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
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
            task = pipe.recv()
            try:
                result = function(context, task, report)
                report(0, at_once=True)
                pipe.send(("done", result))
            except MemoryError:
                pipe.send(("error", MemoryError()))
            except (Error, OSError, KeyboardInterrupt) as error:
                pipe.send(("error", error))
            except Exception:
                pipe.send(("error", RuntimeError(redact(f"A worker failed:\n{traceback.format_exc()}"))))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)
