"""Worker processes: order, errors, deaths and orphans."""

import os
import signal
import time

import psutil
import pytest

import shardtool
from shardtool.core.errors import Unreadable
from shardtool.engines.processes import ProcessEngine
from tests.failures.stops import KILL, Forked, wait_until


def run(function, context, tasks, report=lambda amount: None):
    return ProcessEngine(2).map(function, context, tasks, report)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def scale(factor, task, report):
    report(task)
    return task * factor, os.getpid()


def die(folder, task, report):
    if task and len(list(folder.iterdir())) < task:
        (folder / str(os.getpid())).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return task


def hang_or_raise(folder, error, report):
    (folder / str(os.getpid())).touch()
    wait_until(lambda: len(list(folder.iterdir())) == 2)
    if error:
        raise error
    time.sleep(600)


def test_results_keep_their_order_and_all_progress_arrives():
    reports = []
    values, pids = zip(*run(scale, 3, range(50), reports.append), strict=True)
    assert values == tuple(range(0, 150, 3)) and sum(reports) == sum(range(50))
    assert len(set(pids) - {os.getpid()}) == 2


def test_a_task_outlives_three_dead_workers(tmp_path):
    assert run(die, tmp_path, [0, 3, 0]) == [0, 3, 0]


def test_a_task_that_kills_every_worker_is_given_up(tmp_path):
    with pytest.raises(shardtool.Error, match=r"died 4 times on one task \(exit code -9\).*lower --memory"):
        run(die, tmp_path, [0, 99])


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (Unreadable("a.tar", "it is cut"), Unreadable, "a.tar cannot be read: it is cut"),
        (OSError(28, "No space left"), OSError, "No space left"),
        (MemoryError(), MemoryError, None),
        (KeyError("https://user:secret@host/a"), RuntimeError, "KeyError: 'https://host/a'"),
    ],
)
def test_an_error_arrives_and_stops_the_other_workers(tmp_path, error, kind, message):
    with pytest.raises(kind, match=message):
        run(hang_or_raise, tmp_path, [None, error])
    assert [is_gone(int(path.name)) for path in tmp_path.iterdir()] == [True, True]


def test_workers_do_not_outlive_a_killed_parent(tmp_path):
    parent = Forked(lambda: run(hang_or_raise, tmp_path, [None, None]))
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    parent.process.kill()
    assert parent.outcome() == KILL
    wait_until(lambda: all(is_gone(int(path.name)) for path in tmp_path.iterdir()))
