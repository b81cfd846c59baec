"""`plan --from`: what is kept, what is recut, and how many bytes that moves."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from shardtool.core.arguments import Topology
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.manifest import Manifest, length
from shardtool.partitioning.dealing import deal, planned_nodes
from shardtool.planning.replanning import replan, survivors
from shardtool.planning.report import node_shares
from tests.support import command_line
from tests.support.cases import examples
from tests.support.data import flat, id_of, make_source, read_shard, write_table
from tests.support.elastic import GROUP_OF, SAMPLES, Run, changes, make_datasets, train, trained

KINDS = ("raw", "even", "grouped", "aligned", "several")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("replanning")


@pytest.fixture(scope="module")
def datasets(folder):
    return make_datasets(folder)


def files_of(sources):
    """The file that holds each sample, by id."""
    folders = (each / "shards" if (each / "shards").is_dir() else each for each in sources)
    return {id_of(sample): path for folder in folders for path in folder.iterdir() for sample in read_shard(path)}


def partitions_of(run):
    return json.loads(Path(run.manifest).read_text())["partitions"]


@examples(40)
@given(st.sampled_from(KINDS), changes())
def test_survivors_keep_their_data_and_stage_fetches_what_plan_reported(folder, datasets, kind, change):
    before, after, lost = change
    old = Run.start(folder, datasets[kind], before)
    new = old.replan(after, lost=lost)

    alive = [node for node in range(len(before)) if node not in lost]
    assert [node.previous_node for node in new.planned.nodes] == (alive + [None] * 4)[: len(after)]
    assert [staged.fetched_bytes for staged in new.staged] == [node.moved_bytes for node in new.planned.nodes]
    assert new.planned.moved_bytes == sum(staged.fetched_bytes for staged in new.staged)
    had, has = old.ids_by_node(), new.ids_by_node()
    assert sorted(flat(has)) == list(range(SAMPLES))
    if kind == "grouped":
        assert sum(len({GROUP_OF[number] for number in ids}) for ids in has) == len(set(GROUP_OF))
        return
    sizes = list(map(length, partitions_of(new)))
    assert max(sizes) - min(sizes) <= 1
    files, staying, possible = files_of(datasets[kind]), 0, 0
    for was, ids in zip(alive, has, strict=False):
        held = set(map(files.get, had[was]))
        staying += sum(files[number] in held for number in ids)
        # With several datasets, rounding may trade a sample of one for a sample of another for each rank.
        possible += min(len(had[was]), len(ids)) - (3 if kind == "several" else 0)
    assert staying >= possible


@given(changes())
def test_partitions_are_kept_exactly_when_the_nodes_can_share_them(folder, datasets, change):
    before, after, lost = change
    old = Run.start(folder, datasets["even"], before)
    new = old.replan(after, lost=lost)
    shareable = all(sum(before) * ranks % sum(after) == 0 for ranks in after)
    assert new.planned.partitions == (sum(before) if shareable else sum(after))
    assert new.planned.kept_partitions == (partitions_of(new) == partitions_of(old))
    assert new.planned.kept_partitions or not shareable


def imagined(rows, ranks, arrangement, seed):
    """A manifest of shards that do not exist, at a byte for each sample."""
    shards = [
        Shard(path=f"{n}.tar", bytes=size, rows=size, hash=f"{n:032x}", staged_bytes=size)
        for n, size in enumerate(rows)
    ]
    datasets = [Dataset(root=".", format="tar", arrangement=arrangement, shards=shards)]
    nodes, partitions = planned_nodes(Topology(tuple(ranks))), deal(datasets, sum(ranks), seed)
    return Manifest(order="lanes-1", seed=seed, nodes=nodes, partitions=partitions, datasets=datasets)


@examples(500)
@given(st.integers(0, 2**32), st.sampled_from(["source", "shuffled", "aligned"]), st.sampled_from([1, 1, 2, 8]))
def test_a_first_replan_moves_at_most_one_shard_per_partition_over_the_minimum(seed, arrangement, most_ranks):
    draw = random.Random(seed)
    before, after = ([draw.randint(1, most_ranks) for _ in range(draw.randint(1, 12))] for _ in range(2))
    lost = draw.sample(range(len(before)), draw.randrange(len(before)))
    if arrangement == "source":
        rows = [draw.choice([1000, draw.randint(100, 1000)]) for _ in range(draw.randint(1, 60))]
    else:
        count = sum(before) * draw.randint(1, 5)
        total = 1000 * count + draw.randrange(count)
        rows = [(n + 1) * total // count - n * total // count for n in range(count)]
    old, topology = imagined(rows, before, arrangement, seed), Topology(tuple(after))
    kept = survivors(old, topology, lost)
    new = replan(old, old.datasets, topology, kept, lambda _: None)

    new.check()
    had, has = node_shares(old)[0], node_shares(new, old, kept)[0]
    staying = sum(min(had[was].samples, node.samples) for was, node in zip(kept, has, strict=False))
    assert sum(node.moved_bytes for node in has) <= sum(rows) - staying + len(new.partitions) * max(rows)


def test_a_replaced_node_is_the_only_one_that_fetches(folder, datasets):
    old = Run.start(folder, datasets["even"], [2, 2, 2])
    new = old.replan([2, 2, 2], lost=0)
    assert [staged.fetched_bytes for staged in new.staged] == [0, 0, old.staged[0].fetched_bytes]
    assert new.ids_by_node() == [old.ids_by_node()[node] for node in (1, 2, 0)]


def test_other_ranks_per_node_fetch_nothing(folder, datasets):
    new = Run.start(folder, datasets["raw"], [2, 2, 4]).replan([3, 3, 6])
    assert (new.planned.kept_partitions, new.planned.moved_bytes) == (True, 0)


def test_replanning_again_and_again_keeps_every_sample_in_even_partitions(folder, datasets):
    run = Run.start(folder, datasets["raw"], [1] * 5)
    for nodes, lost in ((4, 2), (3, 0), (7, None), (6, 6), (5, 1)):
        run = run.replan([1] * nodes, lost=lost)
        assert sorted(flat(run.ids_by_node())) == list(range(SAMPLES))
        assert run.planned.padding == -SAMPLES % nodes


def test_a_recut_keeps_each_group_on_one_rank(folder, datasets):
    new = Run.start(folder, datasets["grouped"], [2, 2]).replan([3, 2, 2])
    groups = [{GROUP_OF[number] for number in trained([batches])} for batches in train(new.readers(8))]
    assert sorted(flat(groups)) == sorted(set(GROUP_OF))


def test_a_giant_group_leaves_no_rank_empty_while_there_are_groups_enough(tmp_path):
    write_table(tmp_path / "users.parquet", {"id": range(105), "user": [0] * 100 + [1, 2, 3, 4, 5]})
    shardtool.reshard(tmp_path / "users.parquet", tmp_path / "grouped", world_size=2, group_by="user")
    old = Run.start(tmp_path, [tmp_path / "grouped"], [1, 1])
    for ranks, expected in ([2, 2, 2], [1] * 5 + [100]), ([1] * 7, [0] + [1] * 5 + [100]):
        batches = train(old.replan(ranks).readers(8))
        assert trained(batches) == list(range(105))
        assert sorted(len(trained([own])) for own in batches) == expected


def test_aligned_datasets_with_other_shard_counts_stay_aligned(tmp_path):
    source, orders = make_source(tmp_path / "raw", (100,)), []
    for shards in (3, 12):
        shardtool.reshard(source, tmp_path / str(shards), nodes=3, shards=shards, align_by="id", jobs=1)
        run = Run.start(tmp_path, [tmp_path / str(shards)], [1, 1, 1]).replan([1, 1], lost=1).replan([1] * 5)
        orders.append([train(run.readers(4, remainder=each)) for each in ("mask", "even")])
    assert orders[0] == orders[1]


def test_a_recut_keeps_the_weighted_mix_on_every_rank(folder, datasets):
    new = Run.start(folder, datasets["several"], [1, 1, 1], weights=[1, 4]).replan([1, 1], lost=1)
    for batches in train(new.readers(5)):
        assert sum(number < 130 for number in trained([batches])) == 105 // 5


def test_pinned_shards_stay_with_their_rank_and_the_rest_with_its_node(folder, datasets):
    old = Run.start(folder, datasets["raw"], [1, 1, 1], pin={"part-2*": 1})
    new = old.replan([1, 1], lost=2)
    assert set(range(64, 94)) <= new.ids_by_node()[1]
    files = files_of(datasets["raw"])
    had, has = ([set(map(files.get, ids)) for ids in run.ids_by_node()] for run in (old, new))
    assert (has[0] - had[0]) | (has[1] - had[1]) <= had[2], "only the lost node's files are fetched"
    assert set(range(64, 94)) <= old.replan([1, 1], lost=1).ids_by_node()[1]
    assert partitions_of(old.replan([1, 1, 1])) == partitions_of(old)
    with pytest.raises(shardtool.Error, match=r"part-2\*=1 names no rank"):
        old.replan([1])


def test_a_lost_node_that_never_was_is_refused(folder, datasets):
    with pytest.raises(shardtool.Error, match=r"--lost 2 names no node\. Choose from the old manifest's 0 to 1"):
        Run.start(folder, datasets["even"], [1, 1]).replan([1], lost=2)


def test_the_command_reports_the_bytes_to_move(folder, datasets, tmp_path):
    old = Run.start(folder, datasets["even"], [1, 1, 1])
    arguments = ("plan", "--from", old.manifest, "-o", tmp_path / "new.json", "--nodes", 2, "--lost", 1)
    assert command_line.invoke_json(*arguments)["moved_bytes"] == old.staged[1].fetched_bytes
    assert "The partitions are recut. To move:" in command_line.invoke(*arguments).stdout
