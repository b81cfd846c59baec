"""`--rank-by` and `--dirichlet`."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import shardtool
from tests.support.cases import sampled
from tests.support.cluster import Cluster
from tests.support.data import contents, flat, id_of, make_source, write_table, write_tar
from tests.support.packs import documents_of
from tests.support.workers import reshard_with_workers


def by_rank(manifest, folder):
    return [flat(reader) for reader in Cluster(manifest, folder).readers(500, remainder="keep")]


def values(ranks, column):
    return [{each[column] for each in samples} for samples in ranks]


@pytest.fixture
def assigned(tmp_path):
    source = write_table(tmp_path / "a.parquet", {"id": range(400), "rank": [min(3, n // 20) for n in range(400)]})
    return shardtool.reshard(source, tmp_path / "out", nodes=2, ranks_per_node=2, rank_by="rank", shards=12)


def test_integers_are_ranks_and_the_fullest_rank_gets_the_most_shards(assigned, tmp_path):
    ranks = by_rank(assigned.manifest, tmp_path)
    assert values(ranks, "rank") == [{0}, {1}, {2}, {3}] and sorted(map(id_of, flat(ranks))) == list(range(400))
    assert assigned.padding == 3 * 320
    found = shardtool.inspect(assigned.dataset, world_size=4, batch_size=10)
    assert (found.arrangement, found.shard_samples.most, found.steps.per_rank) == ("assigned", 38, [34] * 4)
    assert found.steps.needs_remainder and "20 to 340 samples" in assigned.remainder_advice
    assert not shardtool.verify(assigned.dataset, against=tmp_path / "a.parquet").problems


def test_a_tars_digits_are_ranks_too(tmp_path):
    write_tar(tmp_path / "a.tar", [(f"{n}.cls", b"%d" % (n % 2)) for n in range(10)])
    result = shardtool.reshard(tmp_path / "a.tar", tmp_path / "out", world_size=2, rank_by="cls")
    assert values(by_rank(result.manifest, tmp_path), "cls") == [{b"0"}, {b"1"}]


def test_a_client_keeps_its_rank_across_splits_and_datasets(tmp_path):
    clients = [f"client {n % 40}" for n in range(2000)]
    first = write_table(tmp_path / "a.parquet", {"id": range(2000), "client": clients})
    second = write_table(tmp_path / "b.jsonl", {"client": clients[:500][::-1]})
    options = {"world_size": 3, "rank_by": "client"}
    splits = shardtool.reshard(first, tmp_path / "a", split="train=0.7,test=0.3", **options).splits
    results = [*splits.values(), shardtool.reshard(second, tmp_path / "b", **options)]
    train, test, other = (values(by_rank(each.manifest, tmp_path), "client") for each in results)
    assert train == test == other and sum(map(len, train)) == 40
    assert (
        values(by_rank(shardtool.reshard(second, tmp_path / "c", seed=1, **options).manifest, tmp_path), "client")
        != train
    )


@sampled("alpha", [0.1, 1, 100], one_in=3)
@pytest.mark.slow
def test_each_value_is_shared_out_by_a_draw_from_the_dirichlet_distribution(tmp_path, alpha):
    source = write_table(tmp_path / "a.arrow", {"id": np.arange(60_000), "label": np.arange(60_000) % 150})
    options = {"world_size": 4, "rank_by": "label", "dirichlet": alpha, "split": "a=0.5,b=0.5"}
    shares = []
    for split in shardtool.reshard(source, tmp_path / "out", **options).splits.values():
        shards = sorted(Path(split.dataset).glob("shards/*"))  # one for each rank
        counts = np.array([np.bincount(pa.ipc.open_file(each).read_all()["label"], minlength=150) for each in shards])
        shares.append(counts / counts.sum(axis=0))
    spread = 3 / 16 / (4 * alpha + 1)
    assert shares[0].var() == pytest.approx(spread + (3 / 16 - spread) / 200, rel=0.2)
    assert np.abs(shares[0] - shares[1]).mean() < 0.05, "both splits have the same shares"


def test_the_bytes_depend_on_neither_jobs_nor_memory(tmp_path):
    source = make_source(tmp_path / "raw", width=200)
    options = {
        "world_size": 3,
        "map": lambda each: [{**each, "label": each["id"] % 5}] * 2,
        "rank_by": "label",
        "dirichlet": 1,
    }
    shardtool.reshard(source, tmp_path / "a", jobs=1, memory="200kB", **options)
    reshard_with_workers(source, tmp_path / "b", **options)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_a_pack_holds_one_ranks_documents(tmp_path):
    source = write_table(
        tmp_path / "a.jsonl", {"input_ids": [[1 + n % 3] * (1 + n % 7) for n in range(90)], "client": [0, 1, 2] * 30}
    )
    result = shardtool.reshard(source, tmp_path / "out", world_size=3, rank_by="client", pack=16)
    documents = list(map(documents_of, by_rank(result.manifest, tmp_path)))
    assert [({ids[0] for ids, _ in own}, len(own)) for own in documents] == [({1}, 30), ({2}, 30), ({3}, 30)]


def test_later_plans_keep_the_assignment(assigned, tmp_path):
    other = make_source(tmp_path / "other", [40], first=1000)
    plain = shardtool.plan(other, output=tmp_path / "plain.json", nodes=4)
    for name, arguments, options in [
        ("fresh", [assigned.dataset], {"nodes": 4, "seed": 5}),
        ("mix", [other, assigned.dataset], {"world_size": 4, "weights": [1, 3]}),
        ("cached", [assigned.dataset], {"world_size": 4, "cache": "1MB"}),
        ("lost", [], {"previous": assigned.manifest, "lost": 0}),
        ("added", [], {"previous": plain.manifest, "add": assigned.dataset}),
    ]:
        ranks = by_rank(
            shardtool.plan(*arguments, output=tmp_path / f"{name}.json", **options).manifest, tmp_path / name
        )
        assert [{each["rank"] for each in own if "rank" in each} for own in ranks] == [{0}, {1}, {2}, {3}], name


def test_or_refuse(assigned, tmp_path):
    for arguments, options, cause in [
        ([assigned.dataset], {"world_size": 2}, "assigned a dataset's samples to 4 ranks"),
        ([], {"previous": assigned.manifest, "world_size": 2}, "assigned a dataset's samples to 4 ranks"),
        ([assigned.dataset], {"world_size": 4, "pin": {"*": 0}}, "Leave --pin out"),
        ([assigned.dataset], {"world_size": 4, "disk": 100}, "put fewer of them on a node"),
    ]:
        with pytest.raises(shardtool.Error, match=cause):
            shardtool.plan(*arguments, output=tmp_path / "new.json", **options)
    with pytest.raises(shardtool.Error, match="--rank-by ties its data to those ranks"):
        len(Cluster(assigned.manifest, tmp_path).readers(2, ranks=[1, 1])[0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank_by": "rank", "world_size": 4}, "leaves rank 1, 3 empty"),
        ({"rank_by": "absent"}, "has no column 'absent'"),
        ({"dirichlet": 0.5}, "--dirichlet needs --rank-by"),
        ({"rank_by": "rank", "dirichlet": 0}, "a number above 0"),
        ({"rank_by": "rank", "group_by": "rank"}, "places the samples itself"),
    ],
)
def test_refusals(tmp_path, go, options, cause):
    assert cause in go.refusal(write_table(tmp_path / "a.parquet", {"rank": [0, 2] * 5}), **options)
