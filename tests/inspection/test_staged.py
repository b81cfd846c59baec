import gc
import os
import shlex
import shutil
from pathlib import Path

import pytest

import shardtool
from tests.inspection.screens import screen_of
from tests.support import caches
from tests.support.annotations import add_annotation
from tests.support.command_line import invoke
from tests.support.data import contents, make_source


def staged(tmp_path, name, first, node=0, **options):
    source = make_source(tmp_path / f"raw-{name}", [40], "jsonl", first)
    manifest = shardtool.reshard(source, tmp_path / name, nodes=2).manifest
    shardtool.stage(manifest, to=tmp_path / "local", node=node, **options)
    return manifest


def follow(result, folder):
    """Keeps only the manifest that was used last, and checks that this frees what was promised."""
    kept = result.staging.manifests[0]
    before = {path: path.lstat().st_size for path in folder.rglob("*") if not path.is_dir()}
    invoke(*shlex.split(kept.prune_command)[1:])
    assert sum(size for path, size in before.items() if not path.exists()) == kept.prune_bytes > 0
    assert kept.prune_bytes <= result.staging.freeable_bytes


def test_it_lists_manifests_and_nodes_and_changes_nothing(tmp_path):
    local = tmp_path / "local"
    shardtool.stage(staged(tmp_path, "a", 0), to=local, node=1)
    before = contents(local)
    result = shardtool.inspect(local, html=tmp_path / "page.html")
    (manifest,) = result.staging.manifests
    assert (result.kind, result.shards, result.bytes) == ("staging", 2, sum(map(len, before.values())))
    assert (manifest.nodes, manifest.shards, manifest.samples, manifest.in_use) == ([0, 1], 2, 40, False)
    assert (result.next_command, contents(local)) == (None, before)
    assert "Nothing could be freed" in screen_of(result) and "Next" not in screen_of(result)
    assert f"{tmp_path}/a/manifest.json" in (tmp_path / "page.html").read_text()
    with pytest.raises(shardtool.Error, match="is a staging folder, so it takes no --show"):
        shardtool.inspect(local, show=1)


@pytest.mark.parametrize("link", [False, True])
def test_pruning_frees_what_was_promised(tmp_path, link):
    local = tmp_path / "local"
    manifests = staged(tmp_path, "a", 0, link=link), staged(tmp_path, "b", 100, node=1, link=link)
    (local / "shards/mine.txt").write_text("not shardtool's")
    result = shardtool.inspect(local)
    for each in result.staging.manifests:
        (node,) = each.nodes
        dry = shardtool.stage(manifests[node], to=local, node=node, link=link, prune=True, dry_run=True)
        assert dry.pruned_bytes == each.prune_bytes
    follow(result, local)
    after = shardtool.inspect(local).staging
    assert ([each.origins for each in after.manifests], after.freeable_bytes) == ([[str(manifests[1])]], 0)


def test_it_says_where_each_manifest_is_from_and_when_it_was_last_used(tmp_path):
    local = tmp_path / "local"
    manifests = [str(staged(tmp_path, name, 100 * n)) for n, name in enumerate("abc")]
    for path in (local / "manifests").iterdir():
        os.utime(path, (1_600_000_000, 1_600_000_000))
    shardtool.stage(manifests[1], to=local, node=0)
    shardtool.Reader(manifests[0], local=local, batch_size=2, rank=0, world_size=2).batch(0, 0)
    gc.collect()
    result = shardtool.inspect(local)
    assert [each.origins for each in result.staging.manifests] == [[each] for each in manifests]
    assert [each.last_used.startswith("2020-09-13") for each in result.staging.manifests] == [False, False, True]
    screen = screen_of(result)
    assert all(each in screen for each in [*manifests, "2020-09-1"])
    assert not any(each.name in screen for each in result.staging.manifests)
    assert result.next_command == f"shardtool stage MANIFEST... --to {local} --prune"


@pytest.mark.parametrize("release", [1, 2, 3])
def test_a_folder_of_an_earlier_release_opens(tmp_path, release):
    local = shutil.copytree(Path(__file__).parents[1] / f"spec/format-{release}/staged", tmp_path / "local")
    result = shardtool.inspect(local)
    assert result.staging.manifests and not result.problems
    assert screen_of(result).count("a manifest of ") == min(12, len(result.staging.manifests))


def test_what_running_jobs_read_is_not_promised(tmp_path):
    local = tmp_path / "local"
    manifests = [staged(tmp_path, name, 100 * n) for n, name in enumerate("abc")]
    readers = [shardtool.Reader(each, local=local, batch_size=2, rank=0, world_size=2) for each in manifests[:2]]
    assert all(reader.batch(0, 0) for reader in readers)
    result = shardtool.inspect(local)
    assert [each.in_use for each in result.staging.manifests] == [True, True, False]
    assert result.staging.in_use_bytes + result.staging.idle_bytes == result.bytes
    assert "Running jobs have" in screen_of(result)
    follow(result, local)
    assert all(reader.batch(0, 1) for reader in readers)


def test_a_cache_is_in_use_until_its_reader_ends(tmp_path):
    local = tmp_path / "node-0"
    run = caches.planned(tmp_path, caches.resharded(tmp_path, 16))
    (reader,) = caches.readers(run, tmp_path, 4)
    reader.batch(0, 0)
    caches.settle()
    busy = shardtool.inspect(local)
    assert (busy.staging.caches[0].in_use, busy.staging.freeable_bytes) == (True, 0)
    assert busy.staging.in_use_bytes == busy.bytes > 0
    del reader
    gc.collect()
    caches.settle()
    idle = shardtool.inspect(local)
    assert idle.next_command == f"shardtool stage MANIFEST... --to {local} --prune"
    (cache,) = idle.staging.caches
    assert cache.origins == [str(run.manifest)] and cache.origins[0] in screen_of(idle)
    assert cache.last_used > busy.staging.caches[0].last_used
    other = staged(tmp_path, "other", 1000)
    assert shardtool.stage(other, to=local, node=0, prune=True).pruned_bytes == idle.staging.freeable_bytes > 0


def test_a_staged_cache_is_kept_for_its_manifest(tmp_path):
    staged(tmp_path, "other", 1000)
    local = tmp_path / "local"
    shardtool.stage(caches.planned(tmp_path, caches.resharded(tmp_path, 16)).manifest, to=local)
    gc.collect()
    result = shardtool.inspect(local)
    (cache,), latest = result.staging.caches, result.staging.manifests[0]
    assert (latest.cache, latest.bytes, latest.shards, result.problems) == (cache.name, cache.bytes, cache.shards, [])
    follow(result, local)


def test_a_replaced_manifest_and_a_lost_shard(tmp_path):
    local, path = tmp_path / "local", tmp_path / "plan.json"
    for first in (0, 100):
        shardtool.plan(
            make_source(tmp_path / f"raw-{first}", [9], "jsonl", first), output=path, nodes=1, overwrite=True
        )
        shardtool.stage(path, to=local)
    result = shardtool.inspect(local)
    assert [(each.copy is None, each.shards) for each in result.staging.manifests] == [(False, 1), (True, 1)]
    assert f"an earlier {path}" in screen_of(result)
    follow(result, local)
    next(Path(local, "shards").glob("*.jsonl")).unlink()
    assert "lacks 1 of the shards" in shardtool.inspect(local).problems[0].message


@pytest.mark.parametrize("cache", [None, 10**6])
def test_a_shard_counts_once_with_its_annotations(tmp_path, cache):
    dataset, local = caches.resharded(tmp_path, 4, 5, "tar"), tmp_path / "local"
    files = add_annotation(dataset, lambda sample: {"key": sample["__key__"]})
    run = shardtool.plan(dataset, output=tmp_path / "run.json", world_size=1, cache=cache).manifest
    shardtool.stage(run, to=local)
    result = shardtool.inspect(local)
    assert [each.shards for each in (result, *result.staging.manifests, *result.staging.caches)] == [4] * (
        3 if cache else 2
    )
    assert len(list(local.rglob("*.rows"))) == len(list(files.iterdir())) == 4
    next(local.rglob("*.rows")).unlink()
    (manifest,) = shardtool.inspect(local).staging.manifests
    assert (manifest.shards, manifest.missing_shards) == (3, 0 if cache else 1)
