"""What each engine provides."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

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
