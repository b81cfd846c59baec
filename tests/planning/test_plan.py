"""The manifest, and what `plan` says about it."""

import json
import shutil

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import shardtool
from tests.support.cases import sampled
from tests.support.cluster import Cluster, read_back
from tests.support.command_line import invoke
from tests.support.data import UNEVEN, contents, id_of, ids_of, make_source
from tests.support.guarantees import batch_sizes, check_reading, formats, fresh_folder, node_lists, seeds, spread


@given(formats, st.lists(st.integers(0, 40), min_size=1, max_size=5), node_lists, st.booleans(), batch_sizes, seeds)
def test_any_data_is_shared_among_unequal_nodes_by_their_ranks(format, sizes, ranks, resharded, batch_size, seed):
    assume(sum(sizes) >= (6 if resharded else 1))
    assume(all(sizes) or format != "jsonl")  # An empty one has no bytes, which is taken for a failed download.
    with fresh_folder() as folder:
        dataset = make_source(folder / "raw", sizes, format)
        if resharded:
            dataset = shardtool.reshard(dataset, folder / "even", world_size=3, shards=6).dataset
        planned = shardtool.plan(dataset, output=folder / "plan.json", ranks_per_node=ranks, seed=seed)
        held = check_reading(planned, folder, batch_size, range(sum(sizes)))
    assert spread(map(len, held)) <= 1
    assert [node.ranks for node in planned.nodes] == ranks
    assert all(abs(node.samples - sum(sizes) * node.ranks / sum(ranks)) < 1 for node in planned.nodes) or resharded


@pytest.fixture
def raw(tmp_path):
    return make_source(tmp_path / "job" / "raw")


def test_the_same_seed_gives_the_same_bytes_and_another_deals_differently(raw, tmp_path):
    shardtool.inspect(raw, save_index=tmp_path / "index.json")

    def written(source, seed):
        shardtool.plan(source, output=tmp_path / "plan.json", nodes=3, seed=seed, overwrite=True)
        return (tmp_path / "plan.json").read_bytes()

    assert written(raw, 1) == written(raw, 1)
    of_files, of_index = (json.loads(written(each, 1)) for each in (raw, tmp_path / "index.json"))
    assert [each["datasets"][0].pop("pattern") for each in (of_files, of_index)] == [".", "../../index.json"]
    assert {**of_files, "checksum": ""} == {**of_index, "checksum": ""}
    assert json.loads(written(raw, 1))["partitions"] != json.loads(written(raw, 2))["partitions"]


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"align_by": "id"}, {"group_by": "txt"}])
def test_plan_writes_the_manifest_that_reshard_wrote(raw, tmp_path, options):
    made = shardtool.reshard(raw, tmp_path / "even", ranks_per_node="2,1", shards=6, seed=9, **options)
    planned = shardtool.plan(made.dataset, output=tmp_path / "even/again.json", ranks_per_node="2,1", seed=9)
    assert (tmp_path / "even/again.json").read_bytes() == (tmp_path / "even/manifest.json").read_bytes()
    assert planned.shared_bytes == 0


def test_planning_leaves_the_source_alone(raw, tmp_path):
    before = contents(raw)
    shardtool.plan(raw, output=tmp_path / "plan.json", nodes=2)
    assert contents(raw) == before


@pytest.mark.parametrize("options", [{}, {"window": 2}])
@sampled("many", [1000, 20_000], one_in=2)
def test_the_manifest_grows_with_shards_and_not_with_samples_or_groups(tmp_path, options, many):
    def size(samples, shards):
        rows = [{"user": n // 2} for n in range(samples)]
        folder = tmp_path / f"{samples}-{shards}"
        made = shardtool.reshard(rows, folder, world_size=2, shards=shards, group_by="user", jobs=1)
        shardtool.plan(made.dataset, output=f"{made.dataset}/plan.json", nodes=2, **options)
        return len(contents(made.dataset)["plan.json"])

    assert size(many, 4) < size(200, 4) + 60 < size(200, 8)


@pytest.mark.parametrize("place", ["raw/plan.json", "plan.json", "plans/new/plan.json"])
@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_a_manifest_follows_its_dataset(raw, tmp_path, place, transfer):
    shardtool.plan(raw, output=tmp_path / "job" / place, world_size=1)
    transfer(tmp_path / "job", tmp_path / "elsewhere")
    for path in raw.glob("*.parquet"):  # a copy must not lean on the original
        path.write_bytes(b"overwritten")
    assert sorted(map(id_of, read_back(tmp_path / "elsewhere" / place, tmp_path))) == list(range(1003))


def test_a_manifest_moved_alone_still_finds_its_dataset(raw, tmp_path):
    shardtool.plan(raw, output=tmp_path / "job/plan.json", world_size=1)
    (tmp_path / "job/plan.json").rename(tmp_path / "plan.json")
    assert len(read_back(tmp_path / "plan.json", tmp_path)) == 1003


def test_files_from_a_shell_wildcard_are_one_dataset(raw, tmp_path):
    def batches(*sources):
        shardtool.plan(*sources, output=tmp_path / "plan.json", world_size=8)
        return [ids_of(reader) for reader in Cluster(tmp_path / "plan.json", tmp_path).readers(16)]

    assert batches(*sorted(raw.iterdir())) == batches(raw)


def test_bytes_that_two_nodes_fetch_are_reported(raw, tmp_path):
    planned = shardtool.plan(raw, output=tmp_path / "plan.json", nodes=4)
    fetched = sum(each.fetched_bytes for each in Cluster(planned.manifest, tmp_path).staged)
    assert planned.shared_bytes == fetched - sum(map(len, contents(raw).values())) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--nodes N --ranks-per-node R"),
        ({"nodes": 2, "ranks_per_node": "8,8,4"}, "lists 3 nodes, but --nodes is 2"),
        ({"nodes": 2, "disk": "lots"}, "--disk must be a size"),
        ({"nodes": 2, "lost": [0]}, "Name it with --from"),
        ({"nodes": 2, "skip_steps": 1}, "--skip-steps counts from the state of a run"),
        ({"nodes": 2, "seed": 1.5}, "--seed must be a whole number"),
    ],
)
def test_a_refused_plan_writes_nothing(raw, tmp_path, options, message):
    with pytest.raises(shardtool.Error, match=message):
        shardtool.plan(raw, output=tmp_path / "plan.json", **options)
    assert not (tmp_path / "plan.json").exists()


def test_a_file_named_twice_is_refused_under_any_name(raw, tmp_path):
    (tmp_path / "link").symlink_to(raw)
    for second in raw, raw / "part-0.parquet", tmp_path / "link":
        with pytest.raises(shardtool.Error, match=r"part-0\.parquet is named twice"):
            shardtool.plan(raw, second, output=tmp_path / "plan.json", nodes=2)


def test_datasets_that_share_a_shard_are_doubted_even_if_added_together(tmp_path):
    one, two, three = (make_source(tmp_path / f"{n}", [4], first=4 * n) for n in range(3))
    copy, output = shutil.copytree(three, tmp_path / "copy"), tmp_path / "new.json"
    old = shardtool.plan(one, two, output=tmp_path / "old.json", nodes=1).manifest
    with pytest.raises(shardtool.Error, match=r"copy/part-0\.parquet.* copy of a shard of .*2"):
        shardtool.plan(three, copy, output=output, nodes=1)
    with pytest.raises(shardtool.Error, match=r"copy/part-0\.parquet.* copy of a shard of .*2"):
        shardtool.plan(previous=old, add=[three, copy], output=output)
    assert shardtool.plan(previous=old, add=[three, copy], output=output, accept="repeated").samples == 16


@pytest.mark.parametrize(
    ("name", "message"), [("part-0.parquet", "not a manifest"), (".", "raw.* a (folder|directory)")]
)
def test_the_output_replaces_nothing_but_a_manifest(raw, name, message):
    before = contents(raw.parent)
    with pytest.raises(shardtool.Error, match=message):
        shardtool.plan(raw, output=raw / name, nodes=2)
    assert contents(raw.parent) == before


def test_the_command_shows_each_node_and_what_the_plan_costs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_source(tmp_path / "raw", UNEVEN, "jsonl")
    options = ["--ranks-per-node", "2,2,1", "--pin", "part-0.*=4", "--window", 8, "--stride", 2]
    done = invoke("plan", "raw", "-o", "plan.json", *options)
    text = " ".join(done.stdout.split())
    assert "Planned 480 samples in 7 shards for 5 ranks on 3 nodes" in text
    assert "node ranks samples shards to fetch on disk 0 2 167" in text and " 2 1 147 1 " in text
    assert "fetched twice" in text and "2 groups" in text
    assert "padding" not in text and "remainder" not in text  # Partitions of 83 and 147 can take even steps.
    assert "shardtool stage plan.json" in text
