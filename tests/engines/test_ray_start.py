"""What Ray is started with. A stand-in takes its place, so these tests need no Ray and start none."""

import importlib
import os
import sys
from pathlib import Path

import pytest

import shardtool
from shardtool.engines import open_engine
from tests.support.ray import INIT_OPTIONS

STAND_IN = """
import os, pathlib, types

at_import, calls, failure, initialized = dict(os.environ), [], None, False
is_initialized = lambda: initialized
cluster_resources = lambda: {"CPU": 6.0}
remote = lambda **options: lambda function: types.SimpleNamespace(remote=function)
get = lambda value: value
shutdown = lambda: calls.append("shutdown")

def init(**options):
    if failure:
        raise failure
    files = {path.name: path.read_text() for path in pathlib.Path(os.environ["HOME"]).glob("*.yaml")}
    calls.append((options, dict(os.environ), files))
"""


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ray", None)  # so that whatever was there is put back
    del sys.modules["ray"]


def test_a_local_ray_is_kept_on_loopback_with_usage_statistics_off(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    before = dict(os.environ)
    with open_engine("ray", None) as engine:
        assert engine.jobs == 6
        assert dict(os.environ) == before
    ray = sys.modules["ray"]
    (options, environment, files), last = ray.calls

    assert ray.at_import["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert files == {"ray_bootstrap_config.yaml": "{}"}
    assert options.items() >= INIT_OPTIONS.items()
    assert last == "shutdown"
    assert not Path(environment["HOME"]).exists()
    assert not list(tmp_path.glob("*.yaml")), "the user's own HOME is left alone"


def test_the_callers_session_is_used_and_left_running():
    ray = importlib.import_module("ray")
    ray.initialized = True
    with open_engine("ray", 3) as engine:
        assert engine.jobs == 3
    assert ray.calls == []


def test_a_cluster_is_joined_as_it_is(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    with open_engine("ray", None):
        options, environment, _ = sys.modules["ray"].calls[0]
    assert options["address"] == "auto"
    assert "resources" not in options
    assert environment == dict(os.environ)


def test_a_failed_start_is_one_sentence_and_a_way_out():
    importlib.import_module("ray").failure = RuntimeError("No space left.\nA long log follows")
    with (
        pytest.raises(
            shardtool.Error, match=r"^Cannot start Ray on this machine \(No space left\). Use --engine local"
        ),
        open_engine("ray", None),
    ):
        pass


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(shardtool.Error, match=r"pip install .*ray"), open_engine("ray", None):
        pass
