"""Datasets and splits with fewer samples, groups or packs than ranks or shards."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import shardtool
from tests.support.cluster import Cluster, real
from tests.support.command_line import invoke
from tests.support.data import flat, id_of, make_source, read_shards, write_table
from tests.support.guarantees import batch_sizes, formats, fresh_folder, node_lists, seeds
from tests.support.series import write_series


def read_by_rank(manifest, folder, batch_size=2):
    """The samples of each rank, without the padding. All must take the same steps, with full batches."""
    epochs = [list(reader) for reader in Cluster(manifest, folder).readers(batch_size, remainder="mask")]
    assert len(set(map(len, epochs))) == 1 and set(map(len, flat(epochs))) == {batch_size}
    return list(map(real, epochs))


def ids_by_rank(manifest, folder, batch_size=2):
    return [list(map(id_of, samples)) for samples in read_by_rank(manifest, folder, batch_size)]


def test_fifty_validation_samples_on_64_ranks_reshard_plan_and_read(tmp_path):
    make_source(tmp_path / "raw/train", [130], "jsonl")
    make_source(tmp_path / "raw/val", [50], "jsonl", first=130)
    screen = invoke("reshard", tmp_path / "raw", tmp_path / "even", "--nodes", 2, "--ranks-per-node", 32).stdout
    assert "val: 50 samples in 50 shards" in screen and screen.count("remainder") == 1
    assert 'val: There are fewer samples than ranks, so read with remainder="mask".' in screen
    assert shardtool.verify(tmp_path / "even", against=tmp_path / "raw").problems == []
    assert shardtool.inspect(tmp_path / "raw", world_size=64).problems == []
    screen = invoke(
        "plan", tmp_path / "even/val", "-o", tmp_path / "plan.json", "--nodes", 4, "--world-size", 64
    ).stdout
    assert 'read with remainder="mask".' in screen
    for target in ("even/val", "plan.json"):
        screen = invoke("inspect", tmp_path / target, "--nodes", 4, "--world-size", 64, "--batch-size", 2, "--strict")
        assert "1 step, with 78 samples of padding. The default remainder would be refused" in screen.stdout
    for number, manifest in enumerate([tmp_path / "even/val/manifest.json", tmp_path / "plan.json"]):
        assert sorted(flat(ids_by_rank(manifest, tmp_path / str(number)))) == list(range(130, 180))


@given(
    formats,
    st.integers(1, 12),
    node_lists,
    st.integers(1, 3),
    st.sampled_from([{}, {"shuffle": False}, {"align_by": "id"}]),
    batch_sizes,
    seeds,
)
@example("tar", 1, [2, 1], 1, {}, 1, 0)
@example("arrow", 4, [3, 3], 2, {"shuffle": False}, 2, 0)
@example("parquet", 5, [2], 3, {"align_by": "id"}, 2, 0)
def test_any_few_samples_are_written_and_read_once(format, samples, ranks, per_rank, placement, batch_size, seed):
    world = sum(ranks)
    with fresh_folder() as folder:
        raw = make_source(folder / "raw", [samples], format)
        options = {"ranks_per_node": ranks, "shards": world * per_rank, "seed": seed, **placement}
        made = shardtool.reshard(raw, folder / "even", **options)
        shards = read_shards(made.dataset)
        fitting = [count for count in range(world, world * per_rank + 1, world) if count <= samples]
        assert all(shards) and len(shards) == made.shards == max(fitting, default=samples)
        assert shardtool.verify(made.dataset, against=raw).problems == []
        held = ids_by_rank(made.manifest, folder, batch_size)
        assert sorted(flat(held)) == list(range(samples))
        assert (min(map(len, held)), max(map(len, held))) == (samples // world, -(-samples // world))
        assert bool(made.remainder_advice) == (samples < world)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(4, 7), seeds)
def test_fewer_groups_than_ranks_get_a_rank_each(sizes, world, seed):
    with fresh_folder() as folder:
        raw = write_series(folder / "raw", sizes, "jsonl")
        made = shardtool.reshard(raw, folder / "even", world_size=world, shards=2 * world, seed=seed, group_by="user")
        assert made.shards == len(sizes) and shardtool.verify(made.dataset, against=raw).problems == []
        held = [[sample["user"] for sample in samples] for samples in read_by_rank(made.manifest, folder)]
        assert sorted(filter(None, held)) == [[user] * size for user, size in enumerate(sizes)]


def test_small_aligned_parties_get_the_same_keys_padding_included(tmp_path):
    batches, digests = [], set()
    for format in ("tar", "parquet"):
        raw = make_source(tmp_path / f"raw-{format}", [5], format)
        made = shardtool.reshard(raw, tmp_path / format, nodes=2, ranks_per_node=4, align_by="id")
        readers = Cluster(made.manifest, tmp_path / f"local-{format}").readers(2, remainder="mask")
        batches.append([[(id_of(each), each["__padding__"]) for each in flat(reader)] for reader in readers])
        digests.add(made.key_digest)
    assert batches[0] == batches[1] and len(digests) == 1


def test_a_small_fraction_of_an_iterable_is_written_beside_the_rest(tmp_path):
    rows = ({"id": number} for number in range(100))
    made = shardtool.reshard(rows, tmp_path / "even", world_size=16, shards=32, split="train=0.94,val=0.06")
    train, val = made.splits.values()
    assert train.shards == 32 and 0 < val.samples == val.shards < 16
    ids = [flat(ids_by_rank(each.manifest, tmp_path / name)) for name, each in made.splits.items()]
    assert sorted(flat(ids)) == list(range(100))


def test_many_documents_may_make_fewer_packs_than_ranks(tmp_path):
    raw = write_table(tmp_path / "raw.parquet", {"input_ids": [[number] * 2 for number in range(1, 13)]})
    made = shardtool.reshard(raw, tmp_path / "even", world_size=4, pack=8)
    assert (made.samples, made.shards) == (3, 3) and shardtool.verify(made.dataset, against=raw).problems == []
    tokens = flat(pack["input_ids"] for pack in flat(read_by_rank(made.manifest, tmp_path)))
    assert sorted(tokens) == sorted([*range(1, 13)] * 2)


@pytest.mark.parametrize(
    ("sizes", "flags", "advice"),
    [
        ([3, 4], "--nodes 2 --group-by user", None),
        ([90, 10], "--world-size 2 --group-by user", "Partitions of 10 to 90 samples are too uneven"),
        ([3, 4], "--nodes 3 --group-by user", "Partitions of 0 to 4 samples are too uneven"),
        ([3, 4], "--nodes 2 --shards 8", "too little for 8 shards"),
    ],
)
def test_reshard_says_only_what_the_reader_needs_to_know(tmp_path, sizes, flags, advice):
    command = "reshard", write_series(tmp_path / "raw", sizes, "jsonl"), tmp_path / "even", *flags.split()
    for start in ("Wrote", "Already done"):
        first, *middle, _ = invoke(*command).stdout.splitlines()
        assert first.startswith(start) and [advice in line for line in middle] == [True] * bool(advice)
    if advice and "uneven" in advice:
        with pytest.raises(shardtool.Error, match="cannot take equal steps"):
            list(map(len, Cluster(tmp_path / "even/manifest.json", tmp_path).readers(2)))
    else:
        assert len(flat(flat(Cluster(tmp_path / "even/manifest.json", tmp_path).readers(2)))) == sum(sizes)
