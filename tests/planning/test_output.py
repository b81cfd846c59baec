"""`plan -o` never costs a manifest that a checkpoint needs."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from tests.support.cluster import Cluster
from tests.support.command_line import invoke
from tests.support.data import contents, make_source
from tests.support.elastic import saved, train, trained
from tests.support.guarantees import fresh_folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("output")
    for name, first in ("a", 0), ("b", 1000):
        shardtool.reshard(make_source(folder / f"raw-{name}", [120], "jsonl", first), folder / name, world_size=6)
    return folder


def resumed(manifest, state, steps=None):
    readers = Cluster(manifest, Path(manifest).parent / "staged").readers(2, remainder="mask")
    for reader in readers if state else ():
        reader.load_state_dict(state)
    return trained(train(readers, steps)), saved(readers)


def test_another_plan_is_replaced_only_with_overwrite_and_the_same_one_always(data, tmp_path):
    own = shutil.copytree(data / "a", tmp_path / "a")
    arguments = "-o", own / "manifest.json", "--world-size", 6
    assert "--overwrite" in invoke("plan", data / "b", *arguments, expect=1).stderr
    invoke("plan", own, *arguments)
    assert contents(own) == contents(data / "a")
    invoke("plan", data / "b", *arguments, "--overwrite")
    assert resumed(own / "manifest.json", None)[0] == list(range(1000, 1120))


def test_a_manifest_of_an_earlier_release_counts_as_the_same_and_keeps_its_order(tmp_path):
    frozen = shutil.copytree(Path(__file__).parents[1] / "spec/format-1/parquet", tmp_path / "parquet")
    before = [list(reader) for reader in Cluster(frozen / "manifest.json", tmp_path).readers(4)]
    assert shardtool.plan(frozen, output=frozen / "manifest.json", nodes=2).samples == 23
    moved = shutil.copytree(frozen, tmp_path / "moved")
    shutil.rmtree(frozen / "shards")
    shardtool.plan(moved, output=frozen / "manifest.json", nodes=2)
    assert [list(reader) for reader in Cluster(frozen / "manifest.json", tmp_path / "new").readers(4)] == before


def test_a_change_that_is_written_elsewhere_replaces_nothing_either(data, tmp_path):
    shardtool.plan(data / "b", output=tmp_path / "new.json", nodes=2)
    with pytest.raises(shardtool.Error, match=r"new.json holds another plan"):
        shardtool.plan(previous=data / "a", output=tmp_path / "new.json", nodes=2)


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 9)), min_size=2, max_size=5), st.booleans())
def test_the_restart_script_resumes_any_earlier_checkpoint(data, restarts, is_weighted):
    with fresh_folder() as folder:
        weights = [1, 1] if is_weighted else None
        manifest = shardtool.plan(data / "a", data / "b", output=folder / "run.json", nodes=3, weights=weights).manifest
        checkpoints = [resumed(manifest, None, 1)]
        for nodes, choice in restarts:
            done, state = checkpoints[choice % len(checkpoints)]
            shardtool.plan(previous=manifest, output=manifest, nodes=nodes, resume=state)
            before = contents(folder)
            shardtool.plan(previous=manifest, output=manifest, nodes=nodes, resume=state)
            assert contents(folder) == before
            more, later = resumed(manifest, state, 1)
            checkpoints.append((done + more, later))
            assert max(Counter(done + more).values()) == 1
        if not is_weighted:
            assert sorted(done + resumed(manifest, state)[0]) == [*range(120), *range(1000, 1120)]


def test_going_back_keeps_the_present_mix_even_after_the_folder_has_moved(data, tmp_path):
    manifest = shardtool.plan(data / "a", output=tmp_path / "job/run.json", nodes=3).manifest
    done, old = resumed(manifest, None, 2)
    shardtool.plan(previous=manifest, output=manifest, nodes=2, add=data / "b", resume=resumed(manifest, old, 5)[1])
    manifest = shutil.move(tmp_path / "job", tmp_path / "moved") / "run.json"
    with pytest.raises(shardtool.Error, match=r"belongs to .*/run\.\w{12}\.json.*run: shardtool plan --from"):
        resumed(manifest, old)
    (kept,) = manifest.parent.glob("run.*.json")
    assert sorted(done + resumed(kept, old)[0]) == list(range(120))
    shardtool.plan(previous=manifest, output=manifest, resume=old)
    assert sorted(done + resumed(manifest, old)[0]) == [*range(120), *range(1000, 1120)]
