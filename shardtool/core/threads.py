"""Waiting for work that runs in threads, without missing a Ctrl-C."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

WAKING_SECONDS = 0.1  # An endless wait would miss a Ctrl-C that came just before it, or to another thread.


def result_of(future: Future[Result]) -> Result:
    while not future.done():
        wait([future], WAKING_SECONDS)
    return future.result()


def in_threads(function: Callable[[Task], Result], tasks: Iterable[Task], threads: int = 16) -> list[Result]:
    """The results keep the tasks' order. After a failure it waits for the running tasks, since they may be writing."""
    pool = ThreadPoolExecutor(threads)
    try:
        return list(map(result_of, [pool.submit(function, task) for task in tasks]))
    finally:
        pool.shutdown(cancel_futures=True)


def ahead_in_threads(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    threads: int,
    is_large: Callable[[Task], bool] = lambda _: False,
) -> Iterator[Result]:
    """The results in order, of which only a few are held at a time. No task starts behind a large one until it ends."""
    pool, pending = ThreadPoolExecutor(threads), deque[Future[Result]]()
    try:
        for task in tasks:
            pending.append(pool.submit(function, task))
            while len(pending) > (0 if is_large(task) else threads):
                yield result_of(pending.popleft())
        while pending:
            yield result_of(pending.popleft())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
