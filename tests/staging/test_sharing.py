"""A staging folder is safe to share with jobs that are reading from it."""

import os
import re

import pytest

import shardtool
from tests.support import caches
from tests.support.command_line import invoke
from tests.support.data import contents, flat, ids_of, make_source


def manifest_of(folder, first=0, format="tar", nodes=1):
    source = make_source(folder / f"raw-{first}", [24], format, first)
    return shardtool.reshard(source, folder / f"even-{first}", nodes=nodes, shards=4, jobs=1).manifest


def reading(manifest, local, **options):
    """A job that has taken one step."""
    batches = iter(shardtool.Reader(manifest, local=local, batch_size=2, **options))
    return [next(batches)], batches


def finish(job):
    return sorted(flat(ids_of([*job[0], *job[1]])))


@pytest.mark.parametrize("is_from_release_1", [False, True])
def test_pruning_leaves_the_files_of_a_running_job(tmp_path, is_from_release_1):
    running, ended, new = (manifest_of(tmp_path, first) for first in (0, 100, 200))
    local = tmp_path / "local"
    shardtool.stage(running, ended, to=local)
    for marker in local.glob("manifests/*.node-0") if is_from_release_1 else ():
        marker.write_bytes(b"")
    job = reading(running, local)
    dry, real = (shardtool.stage(new, to=local, prune=True, dry_run=each) for each in (True, False))
    assert (dry.pruned_files, dry.in_use_files) == (real.pruned_files, real.in_use_files)
    assert "that a running job has in use" in real.warnings[0]
    assert len(list(local.glob("shards/*.tar"))) == (12 if is_from_release_1 else 8)
    assert finish(job) == finish(reading(running, local)) == list(range(24))
    del job
    assert shardtool.stage(new, to=local, prune=True).warnings == []
    assert len(list(local.glob("shards/*.tar"))) == 4


@pytest.mark.parametrize("change", ["csv_options", "folder name"])
def test_pruning_leaves_the_files_of_jobs_whose_manifests_share_a_marker(tmp_path, change):
    local, source = tmp_path / "local", tmp_path / "raw/year=2024/a.csv"
    source.parent.mkdir(parents=True)
    source.write_bytes(("id,name\n" + "".join(f"{n},é\n" for n in range(24))).encode())

    def staged(name, **options):
        manifest = shardtool.plan(tmp_path / "raw", output=tmp_path / name, nodes=1, **options).manifest
        assert shardtool.stage(manifest, to=local).fetched_shards == 1
        return manifest

    first = staged("first.json")
    jobs = [reading(first, local)]
    if change == "csv_options":
        second = staged("second.json", csv_options={"encoding": "latin-1"})
    else:
        source.parent.rename(tmp_path / "raw/year=2025")
        second = staged("second.json")
    jobs.append(reading(second, local))
    assert jobs[0][0] != jobs[1][0] and len(list(local.glob("manifests/*.node-0"))) == 1
    for manifest in first, second, manifest_of(tmp_path):
        shardtool.stage(manifest, to=local, prune=True)
        assert len(list(local.glob("shards/*.rows"))) == 2
    assert list(map(finish, jobs)) == [list(range(24))] * 2
    jobs.clear()
    shardtool.stage(second, to=local, prune=True)
    assert len(list(local.glob("shards/*.rows"))) == 1 and finish(reading(second, local)) == list(range(24))


def test_links_that_a_job_is_reading_are_not_replaced(tmp_path):
    manifest, local = manifest_of(tmp_path), tmp_path / "local"
    assert shardtool.stage(manifest, to=local, link=True).warnings == []
    job = reading(manifest, local)
    staged = shardtool.stage(manifest, to=local)
    assert (staged.in_use_files, staged.fetched_shards) == (4, 0) and "Left 4 links" in staged.warnings[0]
    assert finish(job) == list(range(24))
    del job
    assert shardtool.stage(manifest, to=local).fetched_shards == 4


def test_other_nodes_shares_are_dropped_only_on_request_and_unless_in_use(tmp_path):
    manifest, local = manifest_of(tmp_path, nodes=4), tmp_path / "local"
    for node in range(3):
        shardtool.stage(manifest, to=local, node=node)
    assert shardtool.stage(manifest, to=local, node=0, prune=True).pruned_files == 0
    job = reading(manifest, local, node=1)
    done = invoke("stage", manifest, "--to", local, "--node", 0, "--prune", "--drop-other-nodes")
    assert "Pruned 3 files" in done.stdout and "Left 3 files" in done.stderr
    assert len(finish(job)) == 6
    with pytest.raises(shardtool.Error, match="Give both"):
        shardtool.stage(manifest, to=local, node=0, drop_other_nodes=True)


def test_link_says_when_it_had_to_copy(tmp_path):
    staged = shardtool.stage(manifest_of(tmp_path, format="parquet"), to=tmp_path / "local", link=True)
    assert staged.warnings == ["--link had to copy 4 shards, since they have to be unpacked or rewritten to be read."]


def test_the_advice_for_a_linked_folder_keeps_its_links(tmp_path):
    manifest, local = manifest_of(tmp_path), tmp_path / "local"
    shardtool.stage(manifest, to=local, link=True)
    next(local.glob("shards/*.idx")).unlink()
    assert shardtool.verify(manifest, local=local).problems[0].message.endswith("--link --verify")
    invoke(*re.search("Run: shardtool (.*)", shardtool.verify(manifest, local=local).problems[0].message)[1].split())
    assert list(map(os.path.islink, local.glob("shards/*.tar"))) == [True] * 4
    next(local.glob("shards/*.tar")).unlink()
    reading(manifest, local)  # The reader mends it in the same way.
    assert list(map(os.path.islink, local.glob("shards/*.tar"))) == [True] * 4


@pytest.mark.slow
def test_caches_and_whole_shares_live_in_one_folder(tmp_path):
    whole, local = manifest_of(tmp_path, first=1000), tmp_path / "node-0"
    dataset = caches.resharded(tmp_path, 16)
    plan, source = caches.planned(tmp_path, dataset), contents(dataset)
    assert "since a cache holds only copies" in shardtool.stage(whole, plan.manifest, to=local, link=True).warnings[0]
    job = reading(plan.manifest, local)
    assert shardtool.stage(whole, to=local, link=True, prune=True).in_use_files
    assert finish(job) == list(range(128)) and finish(reading(whole, local)) == list(range(1000, 1024))
    del job
    caches.settle()
    assert shardtool.stage(whole, to=local, link=True, prune=True).in_use_files == 0
    assert [path.name for path in local.glob("cache/*/*")] == ["locks"] and contents(dataset) == source
