"""Bytes on disk: the estimate, --columns and --disk."""

import functools
import gzip
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from tests.support.cases import sampled
from tests.support.cluster import Cluster, read_back
from tests.support.data import FORMATS, make_source, write_table, write_tar
from tests.support.guarantees import fresh_folder, node_lists, on_disk, seeds


def write_articles(folder, format):
    """Three files whose texts differ in length, beside columns that do not."""
    for part, (first, count, width) in enumerate([(0, 600, 20), (600, 300, 600), (900, 900, 100)]):
        ids = range(first, first + count)
        rows = [{"id": n, "txt": f"{n}".ljust(width, "x"), "lang": f"language {n % 3} " * 4} for n in ids]
        path = folder / f"part-{part}.{format}"
        if format == "tar":
            write_tar(path, [(f"{row['id']:07d}.{k}", str(v).encode()) for row in rows for k, v in row.items()])
        elif format == "csv":
            pyarrow.csv.write_csv(pa.Table.from_pylist(rows), path)
        elif format == "jsonl.gz":
            path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
        else:
            write_table(path, pa.Table.from_pylist(rows))
    return folder


@pytest.fixture(scope="module")
def articles(tmp_path_factory):
    return functools.cache(lambda format: write_articles(tmp_path_factory.mktemp("articles"), format))


def check_estimate(dataset, folder, tolerance, nodes=2, **options):
    """Returns the samples of the first rank."""
    folder.mkdir()
    planned = shardtool.plan(dataset, output=folder / "plan.json", nodes=nodes, **options)
    cluster = Cluster(planned.manifest, folder)
    written = list(map(on_disk, cluster.folders))
    assert [node.disk_bytes for node in planned.nodes] == pytest.approx(written, rel=tolerance)
    return cluster.readers(1)[0].batch(0, 0)


@sampled(
    ("format", "resharded_as"),
    [(format, None) for format in (*FORMATS, "csv", "jsonl.gz")]
    + [(format, format) for format in FORMATS]
    + [("parquet", "tar"), ("parquet", "jsonl"), ("tar", "parquet")],
    one_in=3,
)
def test_only_the_chosen_columns_are_staged_and_their_size_is_foretold(articles, tmp_path, format, resharded_as):
    dataset = articles(format)
    if resharded_as:
        dataset = shardtool.reshard(dataset, tmp_path / "even", nodes=2, format=resharded_as).dataset
    key = {"__key__"} if (resharded_as or format) == "tar" else set()
    check_estimate(dataset, tmp_path / "all", 0.03)
    for columns in "id", "txt", "lang,id":
        (sample,) = check_estimate(dataset, tmp_path / columns, 0.04, columns=columns)
        assert set(sample) == key | set(columns.split(","))
    with pytest.raises(shardtool.Error, match=r"no column 'text' in .*Choose from: .*txt"):
        shardtool.plan(dataset, output=tmp_path / "plan.json", nodes=2, columns="id,text")


@pytest.mark.parametrize("resharded", [False, True])
def test_dictionaries_are_counted_as_they_will_be_unpacked(tmp_path, resharded):
    rows = 4000
    table = {
        "category": pa.array(["a long name " * 20, "b"] * (rows // 2)).dictionary_encode(),
        "repeated": ["the same text " * 10] * rows,
        "vector": pa.FixedSizeListArray.from_arrays(np.zeros(rows * 64, np.float32), 64),
        "tokens": [[7] * (n % 20) for n in range(rows)],
    }
    dataset = write_table(tmp_path / "raw/part.parquet", table)
    if resharded:
        dataset = shardtool.reshard(dataset, tmp_path / "even", nodes=2).dataset
    for columns in None, "category", "vector", "tokens,repeated":
        check_estimate(dataset, tmp_path / f"plan-{columns}", 0.03, columns=columns)
    assert on_disk(tmp_path / "plan-None/node-0") > 5 * (tmp_path / "raw/part.parquet").stat().st_size


@pytest.mark.parametrize("format", FORMATS)
def test_a_saved_index_tells_the_size_of_columns_over_the_whole_dataset(articles, tmp_path, format):
    shardtool.inspect(articles(format), save_index=tmp_path / "index.json")
    for columns in "id,txt", "lang":
        check_estimate(tmp_path / "index.json", tmp_path / columns, 0.04, nodes=1, columns=columns)


def test_columns_of_remote_json_are_measured_from_a_few_shards(articles, tmp_path, s3, proxy):
    made = shardtool.reshard(articles("jsonl"), tmp_path / "even", nodes=2, shards=8)
    bucket = s3.new_bucket()
    s3.upload(made.dataset, bucket)
    shardtool.plan(bucket, output=tmp_path / "plan.json", nodes=2, columns="id")
    read = {request.path for request in proxy.requests if request.method == "GET" and "/shards/" in request.path}
    assert len(read) == 3
    check_estimate(bucket, tmp_path / "narrow", 0.04, columns="id")


def test_a_field_that_one_sample_has_can_be_chosen(tmp_path):
    records = [{"id": n, **({"rare": "x"} if n == 77 else {})} for n in range(200)]
    for format in "jsonl", "tar":
        made = shardtool.reshard(records, tmp_path / format, world_size=1, shards=20, format=format, jobs=1)
        shardtool.plan(made.dataset, output=tmp_path / "plan.json", world_size=1, columns=["rare"], overwrite=True)
        assert sum("rare" in sample for sample in read_back(tmp_path / "plan.json", tmp_path)) == 1


def test_each_dataset_of_a_mix_keeps_the_chosen_columns_that_it_has(tmp_path):
    texts = make_source(tmp_path / "texts", [4], "tar")
    prices = write_table(tmp_path / "prices/part.parquet", {"price": [1, 2], "shop": ["a", "b"]})
    shardtool.plan(texts, prices, output=tmp_path / "plan.json", world_size=1, columns="txt,price")
    shapes = {tuple(sorted(sample)) for sample in read_back(tmp_path / "plan.json", tmp_path)}
    assert shapes == {("__dataset__", "__key__", "txt"), ("__dataset__", "price")}
    for columns, lacking in ("txt", "prices"), ("price", "texts"):
        with pytest.raises(shardtool.Error, match=f"{lacking} has none of the columns {columns}. Add one of its own"):
            shardtool.plan(texts, prices, output=tmp_path / "plan.json", world_size=1, columns=columns)


@pytest.mark.parametrize("columns", ["", "id,", [], [3]])
def test_columns_must_be_names(tmp_path, columns):
    with pytest.raises(shardtool.Error, match="--columns takes names"):
        shardtool.plan(make_source(tmp_path, [4]), output=tmp_path / "plan.json", nodes=2, columns=columns)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    raw = make_source(folder / "raw", [30, 7, 15, 9, 16, 28, 4, 20, 11, 25, 18, 12], "jsonl", width=200)
    return raw, shardtool.reshard(raw, folder / "even", world_size=1, shards=12).dataset


@given(st.booleans(), node_lists, st.floats(0.1, 1.1), seeds)
def test_the_node_count_in_a_refusal_is_the_least_that_fits(datasets, resharded, ranks, share, seed):
    with fresh_folder() as folder:

        def fullest(**options):
            planned = shardtool.plan(
                datasets[resharded], output=folder / "plan.json", seed=seed, overwrite=True, **options
            )
            return max(node.disk_bytes for node in planned.nodes)

        needed = fullest(ranks_per_node=ranks)
        room = int(max(needed * share, fullest(nodes=24, ranks_per_node=max(ranks))))
        if needed <= room:
            assert fullest(ranks_per_node=ranks, disk=room) == needed
            return
        with pytest.raises(shardtool.Error, match=r"A node needs .* but --disk is") as refusal:
            fullest(ranks_per_node=ranks, disk=room)
        advice = re.search(r"(\d+) nodes would fit: plan for --nodes \1 --ranks-per-node (\d+)", str(refusal.value))
        nodes, per_node = map(int, advice.groups())
        assert fullest(nodes=nodes, ranks_per_node=per_node, disk=room) <= room
        assert nodes == len(ranks) or fullest(nodes=nodes - 1, ranks_per_node=per_node) > room


def test_room_for_just_one_shard_is_met_by_a_node_for_each(tmp_path):
    made = shardtool.reshard(make_source(tmp_path / "raw", [1003], "tar"), tmp_path / "even", nodes=50)
    options = {"output": tmp_path / "plan.json", "ranks_per_node": 3}
    one_shard = max(node.disk_bytes for node in shardtool.plan(made.dataset, nodes=50, **options).nodes)
    with pytest.raises(shardtool.Error, match="50 nodes would fit"):
        shardtool.plan(made.dataset, nodes=2, disk=2 * one_shard - 5000, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disk": "1kB"}, r"No number of nodes .* up to 7\.\d kB: reshard with a smaller --shard-size"),
        ({"disk": "20kB", "pin": {"part-[0-7].*": 0}}, "More nodes would not help: pin less to one node"),
    ],
)
def test_a_refusal_says_when_more_nodes_would_not_help(datasets, tmp_path, options, message):
    with pytest.raises(shardtool.Error, match=message):
        shardtool.plan(datasets[0], output=tmp_path / "plan.json", nodes=2, **options)
    assert not (tmp_path / "plan.json").exists()
