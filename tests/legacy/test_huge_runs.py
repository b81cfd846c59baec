"""A run of an earlier release that is too large to carry in mid-pass."""

import msgspec
import pytest

import shardtool
from shardtool.documents import codec
from tests.history.simulation import Simulation, write_index


def test_it_is_refused_at_once_and_can_be_changed_at_the_end_of_a_pass(tmp_path):
    run = Simulation(tmp_path, True, write_index(tmp_path, 0, [10**9] * 8), nodes=4)
    run.path.write_bytes(old := codec.encode(msgspec.structs.replace(run.manifest, order="feistel-1")))
    state = shardtool.Reader(run.path, local=tmp_path, batch_size=1).state_dict()
    change = {"previous": run.path, "output": run.path, "nodes": 3}
    with pytest.raises(shardtool.Error, match=r"partway through 8,000,000,000 samples.*end of a pass"):
        shardtool.plan(resume={**state, "version": 2, "consumed": 4000}, **change)
    assert run.path.read_bytes() == old
    assert shardtool.plan(resume={**state, "version": 2, "consumed": 8 * 10**9}, **change).remaining_samples == 0
