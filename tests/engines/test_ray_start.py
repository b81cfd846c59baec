"""The cluster that shardtool starts itself, on a real Ray."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import shardtool
from shardtool.engines import open_engine, ray_head
from tests.support.ray import loopback_environment, usage_reports

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")

OBSERVER = """
import json, os, pathlib, sys, psutil
from shardtool.engines import open_engine

changed = set()
sys.addaudithook(lambda event, arguments: event in ("os.putenv", "os.unsetenv") and changed.add(arguments[0].decode()))
with open_engine("ray", None) as engine:
    import ray

    children = psutil.Process().children(recursive=True)
    (server,) = [child.environ() for child in children if child.name() == "gcs_server"]
    sockets = [each for process in [psutil.Process(), *children] for each in process.net_connections()]
    report = {
        "jobs": engine.jobs,
        "resources": ray.cluster_resources(),
        "server": server,
        "bootstrap": pathlib.Path(server["HOME"], "ray_bootstrap_config.yaml").read_text(),
        "listening": sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"}),
        "homes": engine.map(lambda task, report: os.environ["HOME"], [0], lambda count: None),
        "started": [child.pid for child in children],
    }
print(json.dumps({**report, "changed": sorted(changed), "is_initialized": ray.is_initialized()}))
"""

KILLED = """
import json, os, psutil, signal
from shardtool.engines import open_engine

with open_engine("ray", None):
    pass
with open_engine("ray", None):
    print(json.dumps([child.pid for child in psutil.Process().children(recursive=True)]), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""

FAILING = """
import json, shardtool
from shardtool.engines import open_engine

try:
    with open_engine("ray", None):
        pass
except shardtool.Error as error:
    print(json.dumps(str(error)))
"""


def run_program(program, environment, expect=0):
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == expect, done.stderr
    return json.loads(done.stdout)


def survivors(process_ids):
    processes = [each for each in psutil.process_iter() if each.pid in process_ids]
    return [each for each in psutil.wait_procs(processes, timeout=60)[1] if each.status() != psutil.STATUS_ZOMBIE]


@needs_ray
@pytest.mark.frameworks
@pytest.mark.slow
def test_a_local_ray_stays_on_loopback_and_the_caller_keeps_its_home(tmp_path):
    environment = loopback_environment(tmp_path)
    seen = run_program(OBSERVER, environment)
    assert "HOME" not in seen["changed"] and seen["homes"] == [environment["HOME"]]
    assert seen["server"]["HOME"] != environment["HOME"] and seen["bootstrap"] == "{}"
    assert seen["server"]["RAY_USAGE_STATS_ENABLED"] == "0" and usage_reports == []
    assert set(seen["listening"]) <= {"127.0.0.1", "::ffff:127.0.0.1"} and seen["listening"]
    assert seen["jobs"] == seen["resources"]["CPU"] and not {"GPU", "TPU"} & set(seen["resources"])
    assert not seen["is_initialized"] and not survivors(seen["started"])
    assert not os.path.exists(seen["server"]["HOME"])
    assert os.listdir(environment["HOME"]) == ["ray_bootstrap_config.yaml"]


@needs_ray
@pytest.mark.frameworks
@pytest.mark.slow
@pytest.mark.parametrize("has_token", [False, True])
def test_a_second_cluster_starts_and_ends_with_a_caller_that_is_killed(tmp_path, has_token):
    environment = loopback_environment(tmp_path)
    if has_token:
        Path(environment["HOME"], ".ray").mkdir()
        Path(environment["HOME"], ".ray", "auth_token").write_text("ab" * 32)
    started = run_program(KILLED, environment, expect=-signal.SIGKILL)
    assert len(started) > 2 and not survivors(started)


@needs_ray
@pytest.mark.frameworks
def test_a_failed_start_is_one_sentence_and_a_way_out(tmp_path):
    (tmp_path / "file").touch()
    message = run_program(FAILING, {**loopback_environment(tmp_path), "RAY_TMPDIR": str(tmp_path / "file")})
    assert re.fullmatch(r"Cannot start Ray on this machine \(.*Not a directory.*\)\. Use --engine local\.", message)


def test_usage_statistics_are_off_whatever_the_caller_has_set(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ray_head, "_HELPER", "import os; print('address', os.environ['RAY_USAGE_STATS_ENABLED'])")
    with ray_head.local_head({}) as seen_by_the_helper:
        assert seen_by_the_helper == "0"
    assert not list(tmp_path.iterdir())


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(shardtool.Error, match=r"pip install .*ray"), open_engine("ray", None):
        pass
