"""Files of earlier releases keep working beside new ones, and only they load the code for that."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest

import shardtool
from tests.spec.freeze import ORIGIN
from tests.support.cluster import Cluster
from tests.support.data import id_of, make_source

SPEC = Path(__file__).parents[1] / "spec"

A_CHANGING_RUN = """
import sys, shardtool

def legacy():
    return sorted(name for name in sys.modules if name.startswith("shardtool.legacy"))

def one_step(manifest, state=None):
    shardtool.stage(manifest, to="local", node=0)
    reader = shardtool.Reader(manifest, local="local", batch_size=3, node=0, local_rank=0, ranks_per_node=1)
    if state:
        reader.load_state_dict(state)
    next(iter(reader))
    return reader

shardtool.plan("raw", output="four.json", nodes=4)
shardtool.plan(previous="four.json", output="two.json", nodes=2)
running = one_step("two.json")
state = running.state_dict()
assert state["pace"]
shardtool.plan(previous="two.json", output="three.json", nodes=3, resume=state)
later = one_step("three.json", state).state_dict()
shardtool.plan(previous="three.json", output="cached.json", nodes=1, cache="1MB", resume=later)
one_step("cached.json", later)
assert shardtool.stage("cached.json", to="local", prune=True).in_use_files
shardtool.inspect("local")
assert not legacy(), legacy()
one_step("three.json", {**later, "version": 1, "pace": None})
assert legacy() == ["shardtool.legacy", "shardtool.legacy.states"]
"""


def test_current_files_load_no_legacy_code(tmp_path):
    make_source(tmp_path / "raw", [20, 20], "jsonl")
    subprocess.run([sys.executable, "-c", A_CHANGING_RUN], cwd=tmp_path, check=True)


@pytest.fixture
def at_origin():
    """Puts a release's files where it wrote them, so that its commands can be run again."""
    memory = fsspec.filesystem("memory")
    yield lambda folder: memory.put(f"{folder}/", ORIGIN, recursive=True)
    memory.rm(ORIGIN, recursive=True)


@pytest.mark.parametrize("overwrite", [False, True])
def test_planning_again_over_an_earlier_release_leaves_its_manifest_as_it_is(at_origin, overwrite):
    at_origin(SPEC / "format-3")
    resumes = {each["manifest"]: each for each in json.loads((SPEC / "format-3/expected.json").read_text())["resumes"]}
    commands = {
        "shared.json": {"previous": f"{ORIGIN}/four.json", "nodes": 2},
        "carried.json": {"previous": f"{ORIGIN}/tar", "nodes": 3, "resume": resumes["tar/manifest.json"]["state"]},
        "grown.json": {"previous": f"{ORIGIN}/weights.json", "nodes": 3, "resume": resumes["weights.json"]["state"]},
        "pins.json": {"nodes": 2, "pin": {"year=2024/*": 1}},
    }
    for name, options in commands.items():
        datasets = [] if "previous" in options else [f"{ORIGIN}/csv"]
        shardtool.plan(*datasets, output=f"{ORIGIN}/{name}", overwrite=overwrite, **options)
        assert fsspec.filesystem("memory").cat(f"{ORIGIN}/{name}") == (SPEC / "format-3" / name).read_bytes()


@pytest.mark.frameworks
def test_a_webdataset_pipeline_resumes_within_an_epoch_from_a_state_of_version_1(tmp_path):
    pytest.importorskip("webdataset")
    from shardtool.adapters.webdataset import as_pipeline

    manifest = shardtool.plan(
        make_source(tmp_path / "raw", [12], "tar"), output=tmp_path / "plan.json", nodes=1
    ).manifest
    first, second = (as_pipeline(Cluster(manifest, tmp_path).readers(4)[0]) for _ in range(2))
    before = list(itertools.islice(samples := iter(first), 5))
    state = first.state_dict()
    second.load_state_dict({**state, "reader": {**state["reader"], "version": 1, "pace": None}})
    assert list(map(id_of, second)) == list(map(id_of, samples)) and len(before) == 5
