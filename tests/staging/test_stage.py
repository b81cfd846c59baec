"""What `stage` fetches, keeps, links, mends and removes."""

import contextlib
import gzip
import os
import shutil
from types import SimpleNamespace

import pytest

import shardtool
from shardtool.folder import fetching
from tests.support.data import FORMATS, contents, fetchable_bytes, flat, ids_of, make_source

ALL = list(range(60))


def dataset(tmp_path, format="tar", name="even", first=0, **options):
    source = make_source(tmp_path / f"{name}-raw", (40, 20), format, first=first)
    return shardtool.reshard(source, tmp_path / name, **{"nodes": 1, "shards": 4, **options}).manifest


def read(manifest, folder, node=0, **options):
    place = {**options, "node": node, "local_rank": 0, "ranks_per_node": 1}
    return sorted(flat(ids_of(shardtool.Reader(manifest, local=folder, batch_size=8, remainder="keep", **place))))


@contextlib.contextmanager
def store_away(tmp_path):
    """So that the reader cannot mend anything."""
    (tmp_path / "even/shards").rename(tmp_path / "away")
    yield
    (tmp_path / "away").rename(tmp_path / "even/shards")


def flip_a_byte(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def pretend_free(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.mark.parametrize("format", FORMATS)
def test_a_second_run_fetches_nothing_and_the_source_is_no_longer_needed(tmp_path, local, format):
    manifest = dataset(tmp_path, format)
    total = fetchable_bytes(tmp_path / "even")
    assert shardtool.stage(manifest, to=local).fetched_bytes == total
    assert shardtool.stage(manifest, to=local).fetched_bytes == 0
    shutil.rmtree(tmp_path / "even")
    for command in (
        lambda **options: read(manifest, local, **options) == read(tmp_path / "even", local, **options) == ALL,
        lambda **options: shardtool.stage(manifest, to=local, **options).fetched_bytes == 0,
        lambda **options: shardtool.verify(manifest, local=local, **options).problems == [],
    ):
        with pytest.raises(shardtool.Error, match=r"There is no manifest at .* --accept local-copy"):
            command()
        assert command(accept=["local-copy"])


def test_train_and_validation_share_a_folder(tmp_path, local):
    train, validation = dataset(tmp_path), dataset(tmp_path, name="validation", first=60)
    shardtool.stage(train, to=local)
    assert shardtool.stage(train, validation, to=local).fetched_shards == 4
    assert (read(train, local), read(validation, local)) == (ALL, list(range(60, 120)))


def test_a_new_plan_reuses_what_is_there(tmp_path, local):
    shardtool.stage(dataset(tmp_path, nodes=2), to=local, node=0)
    shardtool.plan(tmp_path / "even", output=tmp_path / "one.json", nodes=1)
    assert shardtool.stage(tmp_path / "one.json", to=local).fetched_shards == 2
    assert read(tmp_path / "one.json", local) == ALL


def test_a_dry_run_tells_the_bytes_and_changes_nothing(tmp_path, local):
    manifest, other = dataset(tmp_path), dataset(tmp_path, name="other", first=60)
    dry = shardtool.stage(manifest, to=local, dry_run=True)
    assert not local.exists() and dry.fetched_bytes == 0
    assert dry.needed_bytes == shardtool.stage(manifest, to=local).fetched_bytes
    before = contents(local)
    dry = shardtool.stage(other, to=local, dry_run=True, prune=True)
    assert contents(local) == before
    assert (dry.pruned_files, dry.pruned_bytes) == (len(before), sum(map(len, before.values())))


@pytest.mark.parametrize("format", FORMATS)
def test_link_uses_seekable_files_in_place_and_unpacks_the_rest(tmp_path, local, format):
    manifest = dataset(tmp_path, format)
    before = contents(tmp_path / "even")
    result = shardtool.stage(manifest, to=local, link=True)
    links = [path for path in local.rglob("*") if path.is_symlink()]
    assert len(links) == result.linked_shards == (0 if format == "parquet" else 4)
    assert (result.fetched_bytes == 0) == (format != "parquet")
    assert read(manifest, local) == ALL
    assert shardtool.stage(manifest, to=local, link=True).needed_bytes == 0
    shardtool.stage(dataset(tmp_path, name="other", first=60), to=local, prune=True)
    assert contents(tmp_path / "even") == before


def test_a_linked_file_that_changes_is_noticed_and_a_run_without_link_makes_copies(tmp_path, local):
    manifest, shard = dataset(tmp_path), tmp_path / "even" / "shards" / "shard-00001.tar"
    shardtool.stage(manifest, to=local, link=True)
    flip_a_byte(shard)
    os.utime(shard, (1, 1))
    with pytest.raises(shardtool.Error, match=r"links to .*shard-00001.tar, which has changed"):
        read(manifest, local)
    flip_a_byte(shard)
    assert shardtool.stage(manifest, to=local).fetched_shards == 4
    shutil.rmtree(tmp_path / "even" / "shards")
    assert read(manifest, local) == ALL


@pytest.mark.parametrize("dry_run", [False, True])
def test_too_little_space_is_refused_before_anything_is_fetched(tmp_path, local, monkeypatch, dry_run):
    manifest = dataset(tmp_path)
    pretend_free(monkeypatch, 100_000)
    with pytest.raises(shardtool.Error, match=r"local has 100.0 kB of free space, but this node needs 13\d\.\d kB"):
        shardtool.stage(manifest, to=local, dry_run=dry_run)
    assert not list(local.rglob("*"))
    assert shardtool.stage(manifest, to=local, link=True).linked_shards == 4


def test_link_needs_space_for_what_it_has_to_unpack(tmp_path, local, monkeypatch):
    (part,) = make_source(tmp_path / "raw", (60,), "jsonl").iterdir()
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(part.read_bytes()))
    shardtool.plan(tmp_path / "a.jsonl.gz", output=tmp_path / "plan.json", nodes=1)
    pretend_free(monkeypatch, 1000)
    with pytest.raises(shardtool.Error, match="of free space"):
        shardtool.stage(tmp_path / "plan.json", to=local, link=True)


def test_a_tight_disk_unpacks_one_shard_at_a_time(tmp_path, local, monkeypatch):
    manifest = dataset(tmp_path, "parquet")
    largest = max(map(len, contents(tmp_path / "even" / "shards").values()))
    pretend_free(monkeypatch, shardtool.stage(manifest, to=local, dry_run=True).disk_bytes + largest)
    held = []
    shardtool.stage(manifest, to=local, progress=lambda _: held.append(len(list(local.glob("shards/.*.raw.partial")))))
    assert max(held) == 1 < fetching.SHARDS_AT_ONCE
    assert read(manifest, local) == ALL


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (flip_a_byte, "has changed or been damaged since it was planned: its checksum differs.*--save-index"),
        (lambda path: os.truncate(path, 1024), "has changed or been damaged since it was planned: it has 1,024 bytes"),
        (os.unlink, "is missing"),
    ],
)
def test_a_shard_that_changed_since_it_was_planned_is_caught(tmp_path, local, change, message):
    manifest = dataset(tmp_path)
    change(tmp_path / "even" / "shards" / "shard-00002.tar")
    for link in (False, True):
        with pytest.raises(shardtool.Error, match=f"shard-00002.tar {message}"):
            shardtool.stage(manifest, to=local, link=link)
    with pytest.raises(shardtool.Error, match="is not staged"):
        read(manifest, local)
    assert not list(local.rglob("*.partial"))


DAMAGE = {"flipped": flip_a_byte, "cut": lambda path: os.truncate(path, 200), "deleted": os.unlink}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("format", "suffix"), [("tar", "tar"), ("tar", "idx"), ("parquet", "rows"), ("jsonl", "idx")])
def test_damage_is_named_and_only_that_shard_is_fetched_again(tmp_path, local, format, suffix, damage):
    manifest = dataset(tmp_path, format)
    shardtool.stage(manifest, to=local)
    whole, victim = contents(local), min(local.glob(f"shards/*.{suffix}"))
    DAMAGE[damage](victim)
    (problem,) = shardtool.verify(manifest, local=local).problems
    assert str(victim) in problem.message and "shards/shard-0000" in problem.message
    assert problem.message.endswith("--node 0 --verify")
    if damage != "flipped":
        with store_away(tmp_path), pytest.raises(shardtool.Error, match=f"{victim.name} .* run: shardtool stage"):
            read(manifest, local)
    assert shardtool.stage(manifest, to=local, verify=damage == "flipped").fetched_shards == 1
    assert contents(local) == whole


def test_a_flip_in_any_part_of_an_offsets_file_is_found(tmp_path, local):
    manifest = dataset(tmp_path, "jsonl")
    shardtool.stage(manifest, to=local)
    victim = min(local.glob("shards/*.idx"))
    for at in range(0, victim.stat().st_size, 7):
        flip_a_byte(victim, at)
        assert len(shardtool.verify(manifest, local=local, jobs=1).problems) == 1, at
        flip_a_byte(victim, at)


def test_one_shard_cannot_pass_for_another_of_the_same_size(tmp_path, local):
    manifest = dataset(tmp_path)
    shardtool.stage(manifest, to=local)
    for suffix in ("tar", "idx"):
        shutil.copy(*sorted(local.glob(f"shards/*.{suffix}"))[:2])
    with store_away(tmp_path), pytest.raises(shardtool.Error, match="belongs to another shard"):
        read(manifest, local)


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_that_is_cut_during_training_is_named(tmp_path, local, format):
    manifest = dataset(tmp_path, format)
    shardtool.stage(manifest, to=local)
    reader = shardtool.Reader(manifest, local=local, batch_size=4)
    assert len(list(reader)) == 15
    victim = min(path for path in local.glob("shards/*") if path.suffix != ".idx")
    os.truncate(victim, 0)
    with store_away(tmp_path), pytest.raises(shardtool.Error, match=f"{victim.name} has 0 bytes"):
        list(reader)


def test_prune_keeps_every_staged_node_and_every_file_of_the_user(tmp_path, local):
    kept, dropped = dataset(tmp_path, nodes=2), dataset(tmp_path, name="dropped", first=60)
    for node in (0, 1):
        shardtool.stage(kept, to=local, node=node)
    hashed = "0123456789abcdef" * 2
    for name in ("notes.txt", f"shards/{hashed}.tar", f"manifests/{hashed}.json", "shards/.mine.partial"):
        (local / name).write_text("mine")
    before = contents(local)
    shardtool.stage(dropped, to=local)
    result = shardtool.stage(kept, to=local, node=0, prune=True)
    assert contents(local) == before
    assert (result.pruned_files, result.fetched_bytes) == (11, 0)
    assert sorted(read(kept, local, 0) + read(kept, local, 1)) == ALL


def test_a_manifest_moved_beside_another_dataset_finds_its_own(tmp_path, local):
    dataset(tmp_path, name="a/even")
    dataset(tmp_path, name="b/even", shards=2)
    shardtool.plan(tmp_path / "a" / "even", output=tmp_path / "a" / "plan.json", nodes=1)
    moved = shutil.move(tmp_path / "a" / "plan.json", tmp_path / "b")
    assert shardtool.stage(moved, to=local).fetched_shards == 4


def test_places_that_are_no_staging_folder_are_refused(tmp_path):
    manifest = dataset(tmp_path)
    before = contents(tmp_path)
    for to, message in {
        "s3://bucket/local": "must be a folder on this machine",
        manifest: "is a file, but --to must be a folder",
        f"{manifest}/below": "Not a directory",
        tmp_path / "even": "is a dataset, and staged files would land among its shards",
    }.items():
        with pytest.raises(shardtool.Error, match=message):
            shardtool.stage(manifest, to=to)
    with pytest.raises(shardtool.Error, match=r"There is no manifest at .*absent"):
        shardtool.stage(tmp_path / "absent", to=tmp_path / "local")
    assert contents(tmp_path) == before
