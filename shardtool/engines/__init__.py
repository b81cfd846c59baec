"""Where tasks run: in this process, in worker processes, or on a Ray cluster."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from shardtool.core.arguments import one_of
from shardtool.core.threads import in_threads
from shardtool.engines.base import Engine, Report, Result, Task
from shardtool.engines.machine import cores

__all__ = ["Engine", "Report", "Result", "Task", "check_engine", "in_threads", "open_engine"]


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
