"""Dealing tasks to worker processes on this machine.

Each worker has a pipe of its own. The executors of loky and of Python share one among all their workers, so the
parent waits forever for the rest of a dead worker's answer. loky 3.7 hung in five of six trials in which a worker
was killed while it sent 20 MB.
"""

import contextlib
import multiprocessing
from collections import Counter, deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any

import cloudpickle

from shardtool.core.errors import Error
from shardtool.engines.base import RETRIES, Report, Result, Task
from shardtool.engines.worker import Worker


def in_own_process(function: Callable[[Task], Result], task: Task) -> Result:
    """Run one task in a new process, so that whatever it imports does not stay in this one's memory."""
    if multiprocessing.current_process().daemon:
        return function(task)
    with contextlib.closing(ProcessEngine(1)) as engine:
        return engine._deal(lambda given, _: function(given), [task], lambda _: None)[0]


class ProcessEngine:
    """Keeps its workers from one `map` to the next, until it is closed."""

    def __init__(self, jobs: int) -> None:
        # A daemon, such as a DataLoader worker, may not have children.
        self.jobs = 1 if multiprocessing.current_process().daemon else jobs
        self._workers: list[Worker] = []

    def close(self) -> None:
        """Stops the workers, also in mid-task."""
        for worker in self._workers:
            worker.kill()
        while self._workers:
            self._workers.pop().reap()

    def map(self, function: Callable[[Task, Report], Result], tasks: Sequence[Task], report: Report) -> list[Result]:
        if self.jobs == 1 or len(tasks) <= 1:
            return [function(task, report) for task in tasks]
        try:
            return self._deal(function, tasks, report)
        except BaseException:
            self.close()  # The caller may clean up next, so no task may still be writing.
            raise

    def _deal(self, function: Callable[[Task, Report], Result], tasks: Sequence[Task], report: Report) -> list[Result]:
        work, waiting = cloudpickle.dumps(function), deque(range(len(tasks)))
        results: dict[int, Result] = {}
        deaths: Counter[int] = Counter()
        running: dict[Any, int] = {}  # by worker
        while waiting or running:
            while len(self._workers) < min(self.jobs, len(waiting) + len(running)):
                self._workers.append(Worker())
            for worker in self._workers:
                if waiting and worker not in running:
                    running[worker] = waiting.popleft()
                    worker.begin(work, tasks[running[worker]])
            ready: list[Any] = wait(list(running))
            for worker in ready:
                kind, value = worker.receive()
                if kind == "progress":
                    report(value)
                elif kind == "done":
                    results[running.pop(worker)] = value
                elif kind == "error":
                    raise value
                else:
                    waiting.appendleft(running.pop(worker))
                    deaths[waiting[0]] += 1
                    self._bury(worker, deaths[waiting[0]])
        return [results[number] for number in range(len(tasks))]

    def _bury(self, worker: Worker, deaths: int) -> None:
        self._workers.remove(worker)
        worker.kill()
        exit_code = worker.reap()
        if deaths > RETRIES:
            raise Error(
                f"A worker process died {deaths} times on one task (exit code {exit_code}). "
                "If memory ran out, lower --memory or --jobs. Finished shards are kept."
            )
