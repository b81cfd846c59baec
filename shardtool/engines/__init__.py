"""Where tasks run: in this process, in worker processes, or on a Ray cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Protocol, TypeVar

from shardtool.core.arguments import one_of
from shardtool.engines.machine import cores

Task = TypeVar("Task")
Result = TypeVar("Result")
Report = Callable[[int], None]

RETRIES = 3  # of a task whose worker died


class Engine(Protocol):
    jobs: int

    def map(self, function: Callable[[Task, Report], Result], tasks: Sequence[Task], report: Report) -> list[Result]:
        """Results in the order of `tasks`, or the first exception.

        `function` may be a lambda. It is sent to each worker only once, so what all tasks share belongs in it.
        A task may run twice, so it must be repeatable.
        What it passes to its `Report` reaches `report`.
        """


def check_engine(name: str) -> None:
    one_of("--engine", name, ("local", "ray"))


@contextmanager
def open_engine(name: str, jobs: int | None) -> Iterator[Engine]:
    if name == "ray":
        from shardtool.engines.ray import connected

        with connected(jobs) as engine:
            yield engine
    else:
        from shardtool.engines.processes import ProcessEngine

        with closing(ProcessEngine(jobs or cores())) as local:
            yield local


def in_threads(function: Callable[[Task], Result], tasks: Iterable[Task], threads: int = 16) -> list[Result]:
    """Run `function` on each task in threads, for work that mostly waits. The results keep the tasks' order."""
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, tasks))
    finally:
        pool.shutdown(cancel_futures=True)
