"""Runs of earlier releases carry on in today's order, and keep their own for as long as their states must load."""

import shutil
from collections import Counter

import numpy as np
import pytest

import shardtool
from shardtool.schedule.orders import rest_of_epoch
from tests.history.simulation import Simulation, manifest_at
from tests.spec.freeze import BATCH_SIZE
from tests.spec.test_frozen import EXPECTED
from tests.support.cases import sampled
from tests.support.data import flat

RELEASED = {folder.name: folder for folder in sorted(EXPECTED)[:3]}
MANIFESTS = [(name, manifest) for name, folder in RELEASED.items() for manifest in EXPECTED[folder]["epochs"]]
MANIFESTS.remove(("format-3", "annealed.json"))  # Its passes began in earlier plans, so it needs its stored state.
STATES = [(name, number) for name, folder in RELEASED.items() for number in range(len(EXPECTED[folder]["resumes"]))]
CHANGES = {}, {"nodes": 3, "lost": 0}, {"nodes": 1, "cache": "2MB"}


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    folder, without = tmp_path_factory.mktemp("released"), shutil.ignore_patterns("staged")
    return {name: shutil.copytree(each, folder / name, ignore=without) for name, each in RELEASED.items()}


def drawn(run, part=None, steps=None):
    return Counter(flat(run.train(BATCH_SIZE, part, steps).values()))


def carried(path, state, output, change):
    manifest = manifest_at(path)
    if manifest.is_assigned or manifest.pins or (manifest.window and "cache" in change):
        change = {}
    shardtool.plan(previous=path, output=output, resume=state, accept="skewed", overwrite=True, **change)
    run = Simulation.of(output, state)
    assert run.manifest.order == "lanes-1"
    return run


def check_carrying(path, state, tmp_path, times=None):
    """`times` counts what the run has read, and is needed with weights."""
    old = Simulation.of(path, state)
    expected = drawn(old, 1)
    for change in CHANGES:
        new = carried(path, state, tmp_path / "new.json", change)
        if new.manifest.weights:
            assert all(len(levels) == 1 for levels in new.levels(times))
            assert drawn(new, 1).total() == expected.total()
        else:
            assert drawn(new, 1) == expected
            assert drawn(new, 1) == Counter(range(new.starts[-1]))


@sampled("release, manifest", MANIFESTS, one_in=9)
def test_a_run_that_stops_now_is_carried_on(copies, tmp_path, release, manifest):
    run = Simulation.of(copies[release] / manifest)
    times = drawn(run, 1) + drawn(run, 0.4)
    check_carrying(run.path, run.state, tmp_path, times)


@sampled("release, number", STATES, one_in=4, always=[STATES[-1]])
def test_a_stored_state_is_carried_on(copies, tmp_path, release, number):
    resumes, times = EXPECTED[RELEASED[release]]["resumes"], Counter()
    path, state = copies[release] / resumes[number]["manifest"], resumes[number]["state"]
    if manifest_at(path).weights:  # Each of these was saved one step after the one before it.
        times, earlier = drawn(first := Simulation.of(copies[release] / "weights.json"), 1), first.state
        for each in resumes[3 : number + 1]:
            times += drawn(Simulation.of(copies[release] / each["manifest"], earlier), steps=1)
            earlier = each["state"]
    check_carrying(path, state, tmp_path, times)


@sampled("release, number", STATES, one_in=4)
def test_without_a_state_the_order_is_kept_so_that_all_states_load(copies, tmp_path, release, number):
    resume = EXPECTED[RELEASED[release]]["resumes"][number]
    old = Simulation.of(copies[release] / resume["manifest"], resume["state"])
    nodes = old.manifest.nodes
    ranks = [node.ranks for node in nodes] if resume["state"]["pace"] else [len(nodes)]
    shardtool.plan(
        previous=old.path, output=tmp_path / "new.json", ranks_per_node=ranks, cache=old.manifest.cache and "2MB"
    )
    new = Simulation.of(tmp_path / "new.json", resume["state"])
    for run in old, new, old, new:
        run.train(BATCH_SIZE, 1)
    assert new.manifest.order == old.manifest.order and new.log == old.log


def test_without_a_state_new_partitions_have_todays_order(copies, tmp_path):
    shardtool.plan(previous=copies["format-3"] / "carried.json", output=tmp_path / "new.json", nodes=2)
    run = Simulation.of(tmp_path / "new.json")
    assert run.manifest.order == "lanes-1" and drawn(run, 1) == Counter(range(run.starts[-1]))


def test_an_old_state_can_skip_steps_once_a_reader_has_saved_it_again(copies, tmp_path):
    resume = EXPECTED[RELEASED["format-3"]]["resumes"][0]
    old = Simulation.of(copies["format-3"] / resume["manifest"], resume["state"])
    with pytest.raises(shardtool.Error, match=r"does not record its batch size.*reader\.seek"):
        carried(old.path, resume["state"], tmp_path / "new.json", {"skip_steps": 1})
    drawn(old, steps=0)
    new = carried(old.path, old.state, tmp_path / "new.json", {"skip_steps": 1})
    assert drawn(old, steps=1) and drawn(new, 1) == drawn(old, 1)


@pytest.mark.parametrize("release", RELEASED)
def test_inspect_follows_a_run_back_as_far_as_its_plans_can_be_found(copies, release):
    state, folder = EXPECTED[RELEASED[release]]["resumes"][1]["state"], copies[release]
    new = carried(folder / "carried.json", state, folder / "inspected.json", {"nodes": 2})

    def listed(path, step):
        return shardtool.inspect(path, epoch=1, step=step, batch_size=BATCH_SIZE).step_samples

    assert listed(new.path, 1) == listed(folder / "carried.json", 1)
    with pytest.raises(shardtool.Error, match=r"Step 0 of epoch 1 belongs to .*, an earlier plan that is gone"):
        listed(new.path, 0)


@pytest.mark.parametrize("release", RELEASED)
def test_find_names_the_steps_of_an_old_order(copies, release):
    path, read = copies[release] / "carried.json", Counter()
    for step in range(shardtool.inspect(path, batch_size=BATCH_SIZE).steps.per_rank[0]):
        listed = shardtool.inspect(path, epoch=2, step=step, batch_size=BATCH_SIZE).step_samples
        read.update((step, each.rank, each.shard, each.row) for each in listed)
    found = shardtool.inspect(path, epoch=2, find="true", batch_size=BATCH_SIZE).found
    assert read and Counter((each.step, each.rank, each.shard, each.row) for each in found) == read


def test_a_carryover_whose_counts_are_wrong_is_refused():
    manifest = manifest_at(RELEASED["format-1"] / "carried.json")
    manifest.carryover["remaining"][0] -= 1
    with pytest.raises(shardtool.Error, match=r"partition 0 has \d+ samples left.*plan --from"):
        rest_of_epoch(manifest).ids(0, 1, np.arange(4))
