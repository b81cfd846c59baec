"""A program that ends in mid-epoch prints nothing."""

import subprocess
import sys

import pytest

import shardtool
from tests.adapters.job import Job

# Whatever keeps a script's module alive, as frameworks do, has Python close its iterators after emptying other modules.
READERS = """
import sys, shardtool
sys.script = sys.modules[__name__]

def readers():
    for options in {}, {"transform": dict}, {"batch_format": "numpy"}:
        yield shardtool.Reader(sys.argv[1], local=sys.argv[2], batch_size=4, **options)

def begun(iterable):
    iterator = iter(iterable)
    next(iterator), next(iterator)
    return iterator

unfinished = list(map(begun, readers()))
"""
ADAPTERS = """
from shardtool.adapters.datasets import as_iterable_dataset
from shardtool.adapters.webdataset import as_pipeline

for options in {}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}:
    unfinished += [begun(shardtool.Loader(reader, **options)) for reader in readers()]
unfinished += [begun(stream(reader)) for stream in (as_iterable_dataset, as_pipeline) for reader in readers()]
"""


@pytest.mark.parametrize("place", [("even/manifest.json", "local"), ("cached.json", "cache")], ids=["staged", "cached"])
@pytest.mark.parametrize(
    "script",
    [READERS, pytest.param(READERS + ADAPTERS, marks=[pytest.mark.frameworks, pytest.mark.slow])],
    ids=["readers", "adapters"],
)
def test_unfinished_iterators_are_closed_in_silence(tmp_path, script, place):
    Job.create(tmp_path, world_size=1)
    shardtool.plan(tmp_path / "even", output=tmp_path / "cached.json", nodes=1, cache="4MB")
    done = subprocess.run([sys.executable, "-c", script, *place], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
