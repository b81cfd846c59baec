"""Tasks on a Ray cluster."""

import contextlib
import functools
import importlib
import ipaddress
import itertools
import logging
import os
import re
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shardtool.core.errors import Error, require
from shardtool.engines.base import RETRIES, Report, Result, Task
from shardtool.engines.ray_head import local_head, token_settings

Environment = Mapping[str, str | None]  # None unsets a variable

_S3_PLACE = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")
_S3_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Ray reads this when it is imported, on Linux too.
_CONNECT_SECONDS = 10
_GRACE_SECONDS, _CANCEL_SECONDS = 2, 30


class RayEngine:
    def __init__(self, ray: Any, jobs: int | None, environment: Environment) -> None:
        self.jobs = jobs or max(1, int(ray.cluster_resources().get("CPU", 1)))
        self._ray = ray
        self._environment = environment
        self._run = ray.remote(max_retries=RETRIES, num_cpus=1)(_run)

    def map(self, function: Callable[[Task, Report], Result], tasks: Sequence[Task], report: Report) -> list[Result]:
        ray = self._ray
        shared = [ray.put((function, self._environment))]  # in a list, or Ray would unpack it for each task
        waiting = enumerate(tasks)
        results: dict[int, Result] = {}
        running: dict[Any, int] = {}
        try:
            while len(results) < len(tasks):
                for number, task in itertools.islice(waiting, self.jobs - len(running)):
                    running[self._run.remote(shared, task)] = number
                ray.wait(list(running))
                for finished in ray.wait(list(running), num_returns=len(running), timeout=0)[0]:
                    number = running.pop(finished)
                    results[number], work = self._outcome(finished)
                    report(work)
        finally:
            self._stop(list(running))
        return [results[number] for number in range(len(tasks))]

    def _stop(self, tasks: list[Any]) -> None:
        """End these tasks and wait for them. The caller may clean up next, so none may still be writing."""
        ray = self._ray
        # Ray can abort the whole driver if a task ends just as it is cancelled, so short ones are left to finish.
        if tasks and (slow := ray.wait(tasks, num_returns=len(tasks), timeout=_GRACE_SECONDS)[1]):
            for task in slow:
                ray.cancel(task, force=True)
            ray.wait(slow, num_returns=len(slow), timeout=_CANCEL_SECONDS)

    def _outcome(self, finished: Any) -> tuple[Any, int]:
        failures = self._ray.exceptions
        try:
            outcome, work = self._ray.get(finished)
        except failures.RayTaskError:
            raise  # a bug, whose traceback is wanted
        except (failures.WorkerCrashedError, failures.OutOfMemoryError) as error:
            raise Error(
                f"A Ray worker died {RETRIES + 1} times on one task. If memory ran out, lower --memory, which is for "
                "each worker. Finished shards are kept."
            ) from error
        except failures.RayError as error:
            raise Error(f"Ray could not finish a task ({_gist(error)}). Run the command again to carry on.") from error
        if isinstance(outcome, Exception):
            raise outcome
        return outcome, work


def _run(shared: list[Any], task: Any) -> tuple[Any, int]:
    function, environment = _unpacked(shared[0])
    work: list[int] = []
    try:
        with _environment(environment):
            return function(task, work.append), sum(work)
    except (Error, OSError) as error:
        return error, 0  # returned, because Ray would wrap it in a traceback


@functools.lru_cache(maxsize=1)
def _unpacked(shared: Any) -> Any:
    return require("ray", "ray").get(shared)


@contextlib.contextmanager
def connected(jobs: int | None) -> Iterator[RayEngine]:
    """Use the caller's Ray session, else join RAY_ADDRESS, else start Ray on this machine."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    environment = _s3_settings()
    with contextlib.ExitStack() as cleanup:
        with _environment(_ON_LOOPBACK if address == "local" else {}):
            ray = require("ray", "ray")
        if not ray.is_initialized():
            token = token_settings() if address == "local" else {}
            if address == "local":
                # A program that imported Ray first has made that choice already, and the cluster must agree with it.
                is_on_loopback = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
                address = cleanup.enter_context(local_head(token | (_ON_LOOPBACK if is_on_loopback else {})))
                environment["HOME"] = os.environ.get("HOME")  # Tasks need it back, for ~/.aws.
            cleanup.enter_context(_silenced())
            with _environment(token):
                _join(ray, address)
            cleanup.callback(ray.shutdown)
        _check_version(ray)
        yield RayEngine(ray, jobs, environment)


def _s3_settings() -> dict[str, str | None]:
    """Workers must reach the same server as the driver. Where it has no keys they use their own, such as a role."""
    settings: dict[str, str | None] = {name: os.environ[name] for name in _S3_PLACE if name in os.environ}
    if _S3_KEYS[0] in os.environ:
        settings |= {name: os.environ.get(name) for name in _S3_KEYS}
    return settings


def _join(ray: Any, address: str) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if place := re.fullmatch(r"([\w.-]+):(\d+)", address):  # Ray itself would keep trying for minutes
            socket.create_connection((place[1], int(place[2])), _CONNECT_SECONDS).close()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, OverflowError) as error:
        advice = "Correct or unset RAY_ADDRESS" if os.environ.get("RAY_ADDRESS") == address else "Use --engine local"
        raise Error(f"Cannot join Ray at {address} ({_gist(error)}). {advice}.") from error
    finally:
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray replaces it


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Ray reports a dead worker on stdout, where it would spoil --json, and has no public switch for that."""
    worker = vars(sys.modules["ray._private.worker"]) if "ray._private.worker" in sys.modules else {}
    before, worker["_worker_logs_enabled"] = worker.get("_worker_logs_enabled", True), False
    try:
        yield
    finally:
        worker["_worker_logs_enabled"] = before


def _check_version(ray: Any) -> None:
    def version() -> str:  # nested, so that it travels as code to a worker that lacks shardtool
        try:
            return f"shardtool {importlib.import_module('shardtool').__version__}"
        except ImportError:
            return "no shardtool"

    theirs = ray.get(ray.remote(num_cpus=1)(version).remote())
    if theirs != version():
        raise Error(f"A Ray worker has {theirs}, but this is {version()}. Install the same on every node.")


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".:") or type(error).__name__


@contextlib.contextmanager
def _environment(settings: Environment) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    _set(settings)
    try:
        yield
    finally:
        _set(before)


def _set(settings: Environment) -> None:
    for name, value in settings.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
