import dataclasses
import os
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardtool
from shardtool.documents import codec
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.index import Index
from shardtool.sources.destinations import folder_beside
from tests.inspection.screens import screen_of
from tests.support import caches
from tests.support.cluster import Cluster
from tests.support.command_line import invoke
from tests.support.data import FORMATS, UNEVEN, id_of, make_source, read_shard


@pytest.mark.parametrize("format", FORMATS)
def test_it_counts_and_predicts_the_hang(tmp_path, format):
    source = make_source(tmp_path / "raw", format=format)
    result = shardtool.inspect(source, nodes=2, ranks_per_node=2, batch_size=8)
    sizes = [path.stat().st_size for path in source.iterdir()]
    assert (result.format, result.shards, result.samples, result.bytes) == (format, 7, 1003, sum(sizes))
    assert (result.shard_samples.least, result.shard_samples.median, result.shard_samples.most) == (4, 150, 301)
    assert (result.shard_bytes.least, result.shard_bytes.most) == (min(sizes), max(sizes))
    assert sum(each.shards for each in result.shard_bytes.histogram) == len(UNEVEN)
    assert {name: field.samples for name, field in result.fields.items()} == {"id": 1003, "txt": 1003}
    assert (result.steps.per_rank, result.steps.hangs, result.problems) == ([58, 37, 20, 12], True, [])
    assert "DDP would hang after step 12: rank 3 runs out, and others have up to 58." in screen_of(result)


def test_after_a_reshard_the_hang_is_gone(tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw"), tmp_path / "even", world_size=4)
    for target in ("even", "even/manifest.json"):
        result = shardtool.inspect(tmp_path / target, world_size=4, batch_size=8, strict=True)
        assert result.steps.per_rank == [32] * 4
        assert "No hang: every rank takes 32 steps" in screen_of(result)


def test_a_dataset_is_judged_by_its_manifest_when_one_sample_would_tip_whole_files(tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw", [33]), tmp_path / "even", world_size=2)
    steps = shardtool.inspect(tmp_path / "even", world_size=2, batch_size=8, strict=True).steps
    assert (steps.per_rank, steps.hangs, steps.padding) == ([3, 3], False, 0)


def test_strict_fails_on_unequal_steps_and_on_any_problem(tmp_path):
    source = make_source(tmp_path / "raw", [16, 16, 8], "tar")
    invoke("inspect", source, "--strict", "--world-size", 1)
    assert (
        "2 to 3 steps" in invoke("inspect", source, "--strict", "--world-size", 2, "--batch-size", 8, expect=1).stderr
    )
    os.truncate(source / "part-1.tar", 2048)
    assert "part-1.tar cannot be read" in invoke("inspect", source, "--strict", expect=1).stdout
    assert shardtool.inspect(source).next_command.endswith("--skip-bad")
    with pytest.raises(shardtool.Error, match=r"part-1\.tar"):
        shardtool.inspect(source, strict=True)


def test_a_dataset_that_lost_a_shard_has_a_problem(tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw"), tmp_path / "even", world_size=2)
    (tmp_path / "even/shards/shard-00001.parquet").unlink()
    (problem,) = shardtool.inspect(tmp_path / "even").problems
    assert "shard-00001.parquet is missing" in problem.message


@pytest.mark.parametrize(
    "pattern", ["raw", "raw/", "raw/*.tar", "raw/part-{0..6}.tar", "raw/part-0.tar", "raw/**/*.tar"]
)
def test_the_suggested_command_works(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    make_source("raw", [2] * 7, "tar")
    command = shardtool.inspect(pattern, world_size=2).next_command
    assert command.endswith(" raw-even --nodes 1 --ranks-per-node 2")
    assert shardtool.reshard(pattern, "raw-even", world_size=2).shards == 2


@pytest.mark.parametrize(
    ("source", "suggested"),
    [
        ("/data/a.csv", "/data/even"),
        ("/data", "/data-even"),
        ("s3://b/*.tar", "s3://b/even"),
        ("a.csv", "even"),
        ("s3://b/coco/val2017", "s3://b/coco-even/val2017"),
        ("s3://b/train", "s3://b/train-even"),
        ("s3://b", "DST"),
        ("https://example.org/set/a-{0..3}.tar", "even"),
        ("/home/me/dev/raw", "/home/me/dev/raw-even"),
        (".", "../even"),
    ],
)
def test_the_suggested_folder_is_one_that_users_may_create(source, suggested):
    assert folder_beside([source]) == suggested


@pytest.mark.parametrize(("window", "batch_size", "remainder"), [(None, 4, "even"), (3, 4, "even"), (None, 1, "mask")])
def test_the_samples_of_a_step_are_those_that_the_readers_get(tmp_path, window, batch_size, remainder):
    """Batches of one cannot be even here, so `inspect` lists them with padding."""
    sources = make_source(tmp_path / "a", [20, 9]), make_source(tmp_path / "b", [12], "jsonl", first=100)
    manifest = shardtool.plan(*sources, output=tmp_path / "plan.json", ranks_per_node="2,1", window=window).manifest
    readers = Cluster(manifest, tmp_path).readers(batch_size, remainder=remainder)
    for step in (0, len(readers[0]) - 1):
        result = shardtool.inspect(manifest, batch_size=batch_size, epoch=2, step=step)
        listed = [
            (each.rank, id_of(read_shard(sources[each.dataset] / each.shard)[each.row]), each.padding)
            for each in result.step_samples
        ]
        assert listed == [
            (rank, sample["id"][0] if window else sample["id"], sample.get("__padding__", False))
            for rank, reader in enumerate(readers)
            for sample in reader.batch(2, step)
        ]
    assert "rank 2\n" in screen_of(result)
    assert ("(padding)" in screen_of(result)) == result.steps.needs_remainder == (remainder == "mask")


def test_parquet_in_s3_is_inspected_by_its_footers(tmp_path, s3, proxy):
    source, url = make_source(tmp_path / "raw", [3000, 2000]), s3.new_bucket() + "/raw"
    for path in source.iterdir():
        table = pq.read_table(path)
        pq.write_table(table.append_column("noise", pa.array([os.urandom(500) for _ in range(len(table))])), path)
    s3.upload(source, url)
    assert shardtool.inspect(url).samples == 5000
    assert sum(request.response_bytes for request in proxy.requests if "/part-" in request.path) < 0.03 * 5000 * 500


def test_a_saved_index_spares_remote_tars_a_second_scan(tmp_path, s3, proxy):
    url = s3.new_bucket() + "/raw"
    s3.upload(make_source(tmp_path / "raw", format="tar"), url)
    first = shardtool.inspect(url, world_size=4, save_index=tmp_path / "index.json")
    proxy.requests.clear()
    again = shardtool.inspect(tmp_path / "index.json", world_size=4)
    planned = shardtool.plan(tmp_path / "index.json", output=tmp_path / "plan.json", nodes=2)
    assert (again.samples, again.steps, again.fields, planned.samples) == (1003, first.steps, first.fields, 1003)
    assert not [request for request in proxy.requests if request.method == "GET" and "/part-" in request.path]
    assert (
        shardtool.stage(planned.manifest, to=tmp_path / "local", node=0).fetched_bytes == planned.nodes[0].fetch_bytes
    )


def test_an_index_is_not_saved_over_another_file(tmp_path):
    source = make_source(tmp_path / "raw", [5], "jsonl")
    with pytest.raises(shardtool.Error, match="not a saved index, so it is not overwritten"):
        shardtool.inspect(source, save_index=source / "part-0.jsonl")
    assert len(read_shard(source / "part-0.jsonl")) == 5


@pytest.mark.slow
def test_the_screen_and_the_page_stay_small_with_100000_shards_and_8192_ranks(tmp_path, monkeypatch):
    shards = [
        Shard(path=f"{n}.tar", bytes=1 + n % 977 * 10**6, rows=1 + n % 977, hash="0" * 32, staged_bytes=1)
        for n in range(100_000)
    ]
    dataset = Dataset(root=".", format="tar", arrangement="source", shards=shards)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saved.json").write_bytes(codec.encode(Index(samples=dataset.rows, dataset=dataset)))
    result = shardtool.inspect("saved.json", nodes=1024, ranks_per_node=8, batch_size=32, html="page.html")
    assert len(result.problems) == 100_000
    for problems, rows in ((result.problems, 40), ([], 24)):
        lines = screen_of(dataclasses.replace(result, problems=problems, html=None)).splitlines()
        assert sum(len(line) // 81 + 1 for line in lines) <= rows
        assert any("5 of 8,192 ranks" in line for line in lines)
    page = (tmp_path / "page.html").read_bytes()
    assert len(page) < 60_000 and b"rank 8,191" in page and b"99,970 more" in page


@pytest.mark.parametrize(
    ("inside", "sources", "suggested"),
    [
        (".", ["data/train"], "data-even/train"),
        (".", ["data/train/*.tar"], "data-even/train"),
        (".", ["data/train", "data/more"], "data-even"),
        ("data", ["**/*.tar"], "../even"),
        ("data", ["*/part-0.tar"], "../even"),
    ],
)
def test_the_suggested_folder_lies_outside_the_tree(tmp_path, monkeypatch, inside, sources, suggested):
    make_source(tmp_path / "data/train", [4], "tar")
    make_source(tmp_path / "data/more", [4], "tar", first=4)
    before = sorted((tmp_path / "data").rglob("*"))
    monkeypatch.chdir(tmp_path / inside)
    command = shardtool.inspect(*sources, accept="splits").next_command
    assert shlex.split(command)[2 : len(sources) + 3] == [*sources, suggested]
    shardtool.reshard(sources, suggested, world_size=1, accept="splits")
    assert sorted((tmp_path / "data").rglob("*")) == before


def test_types_are_shown_whole(tmp_path):
    table = pa.table({"messages": [[{"role": "user", "content": "hi"}]], "image": [{"bytes": b"x", "path": "x"}]})
    pq.write_table(table, tmp_path / "a.parquet")
    screen = screen_of(shardtool.inspect(tmp_path / "a.parquet"))
    assert all(f"{field.name}: {field.type}" in screen for field in pq.read_schema(tmp_path / "a.parquet"))


def test_loose_files_are_not_called_shards(tmp_path):
    for name in ("cat/1.jpg", "cat/2.jpg", "dog/3.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\xff\xd8\xff")
    screen = screen_of(shardtool.inspect(tmp_path))
    assert screen.startswith("3 samples in loose files") and "Sample sizes\n" in screen and "Shard" not in screen


def test_a_manifest_with_a_cache_needs_no_staging(tmp_path):
    manifest = caches.planned(tmp_path, caches.resharded(tmp_path, 16)).manifest
    screen = screen_of(shardtool.inspect(manifest, batch_size=4))
    assert f"Next, in Python: shardtool.Reader('{manifest}', local='DIR', batch_size=4)" in screen
    assert "shardtool stage" not in screen
