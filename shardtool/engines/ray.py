"""Tasks on a Ray cluster."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardtool.engines import RETRIES, Context, Report, Result, Task
from shardtool.errors import Error, require


class RayEngine:
    def __init__(self, ray: Any, jobs: int | None, worker_environment: Mapping[str, str]) -> None:
        self.jobs = jobs or max(1, int(ray.cluster_resources().get("CPU", 1)))
        self._ray = ray
        self._environment = worker_environment
        self._run = ray.remote(max_retries=RETRIES, num_cpus=1)(_run)

    def map(
        self,
        function: Callable[[Context, Task, Report], Result],
        context: Context,
        tasks: Sequence[Task],
        report: Report,
    ) -> list[Result]:
        ray = self._ray
        shared = ray.put(context)
        results: dict[int, Result] = {}
        running: dict[Any, int] = {}
        try:
            while len(results) < len(tasks):
                for number in range(len(results) + len(running), min(len(tasks), len(results) + self.jobs)):
                    running[self._run.remote(function, shared, tasks[number], self._environment)] = number
                (finished,), _ = ray.wait(list(running))
                outcome, work = ray.get(finished)
                if isinstance(outcome, Exception):
                    raise outcome
                results[running.pop(finished)] = outcome
                report(work)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            raise Error(f"Ray could not finish a task: {error} Run the command again to carry on.") from error
        finally:
            for task in running:
                ray.cancel(task, force=True)
            # The caller may clean up next, so no task may still be writing.
            ray.wait(list(running), num_returns=len(running), timeout=30) if running else None
        return [results[number] for number in range(len(tasks))]


def _run(function: Callable[..., Any], context: Any, task: Any, environment: Mapping[str, str]) -> tuple[Any, int]:
    os.environ.update(environment)
    work: list[int] = []
    try:
        return function(context, task, work.append), sum(work)
    except (Error, OSError) as error:
        return error, 0  # returned, because Ray would wrap it in a traceback


@contextlib.contextmanager
def connected(jobs: int | None) -> Iterator[RayEngine]:
    """Use the caller's Ray session, else join RAY_ADDRESS, else start Ray on this machine."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # read on import: listen on loopback only
    ray = require("ray", "ray")
    if ray.is_initialized():
        yield RayEngine(ray, jobs, {})
        return
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    with contextlib.ExitStack() as cleanup:
        environment = {}
        try:
            if address == "local":
                environment["HOME"] = str(Path.home())  # workers need it back, for ~/.aws
                with _no_calls_home(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shardtool-"))):
                    ray.init(address="local", include_dashboard=False, num_gpus=0, resources={"TPU": 0}, **quiet)
            else:
                ray.init(address=address, **quiet)
        except ConnectionError as error:
            raise Error(f"Cannot join Ray at {address}: {error} Correct or unset RAY_ADDRESS.") from error
        cleanup.callback(ray.shutdown)
        yield RayEngine(ray, jobs, environment)


@contextlib.contextmanager
def _no_calls_home(home: str) -> Iterator[None]:
    """Even with usage statistics off, Ray probes cloud metadata servers unless it finds a cluster file in HOME."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    settings = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "PYTHONUSERBASE": _user_base()}
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _user_base() -> str:
    """Where `pip install --user` put packages, which Ray's processes must still find under another HOME."""
    return os.environ.get("PYTHONUSERBASE") or str(Path.home() / ".local")
