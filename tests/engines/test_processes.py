"""Worker processes: order, errors, deaths and orphans."""

import functools
import os
import subprocess
import sys

import psutil
import pytest

import shardtool
from shardtool.core.errors import Unreadable
from shardtool.engines import open_engine
from tests.engines.tasks import die, die_in_mid_answer, hang_or_raise, scale
from tests.failures.stops import KILL, Forked
from tests.support.data import contents, make_source
from tests.support.waiting import wait_until


def run(function, context, tasks, report=lambda amount: None):
    with open_engine("local", 2) as engine:
        return engine.map(functools.partial(function, context), tasks, report)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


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


def test_workers_serve_one_map_after_another_and_end_with_the_engine():
    with open_engine("local", 2) as engine:
        first, second = (engine.map(functools.partial(scale, factor), [1, 2], lambda amount: None) for factor in (3, 5))
    assert [value for value, _ in first + second] == [3, 6, 5, 10]
    assert {pid for _, pid in first} == {pid for _, pid in second}
    assert all(is_gone(pid) for _, pid in first)


def test_a_worker_that_dies_in_mid_answer_costs_only_its_task(tmp_path):
    assert run(die_in_mid_answer, tmp_path / "died", [0, 10**6]) == [b"", bytes(10**6)]
    assert (tmp_path / "died").exists()


def run_script(folder, text, *arguments):
    (folder / "script.py").write_text(text)
    done = subprocess.run([sys.executable, folder / "script.py", *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


UNGUARDED = """
import os, sys
from shardtool.engines import open_engine
from shardtool.storage import Storage
print("started", flush=True)
Storage().stat(sys.argv[1])
sys.inherited = True
offset = 10
with open_engine("local", 2) as engine:
    print(engine.map(lambda n, report: (n + offset, hasattr(sys, "inherited")), [1, 2], lambda _: None))
"""


@pytest.mark.parametrize("remote", [False, True])
def test_an_unguarded_script_hands_out_a_lambda_and_is_never_forked_with_a_client(tmp_path, s3, remote):
    output = run_script(tmp_path, UNGUARDED, s3.new_bucket() + "/a" if remote else tmp_path)
    assert output == f"started\n{[(11, not remote), (12, not remote)]}\n"


OWN_DRIVER = """
import sys, fsspec, shardtool
from fsspec.implementations.dirfs import DirFileSystem
class Vault(DirFileSystem):
    protocol = "vault"
fsspec.register_implementation("vault", Vault)
fsspec.config.conf["vault"] = {"path": sys.argv[1], "target_protocol": "file"}
shardtool.reshard("vault://data/raw", "vault://data/even", world_size=2, jobs=2)
"""


def test_workers_get_the_driver_and_the_settings_that_a_script_gave_to_fsspec(tmp_path):
    shardtool.reshard(make_source(tmp_path / "store/data/raw", (5, 9)), tmp_path / "even", world_size=2)
    run_script(tmp_path, OWN_DRIVER, tmp_path / "store")
    assert contents(tmp_path / "store/data/even/shards") == contents(tmp_path / "even/shards")
