"""The guarantees from Lossless to Once, over random datasets and topologies."""

import math
import multiprocessing
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from tests.support.cluster import Cluster, epoch_of, real
from tests.support.data import (
    FORMATS,
    contents,
    fetchable_bytes,
    flat,
    id_of,
    ids_of,
    make_source,
    read_shard,
    read_shards,
)
from tests.support.guarantees import check_even_sizes, has_steps, is_even


@st.composite
def jobs(draw, formats=FORMATS):
    ranks = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    shards = sum(ranks) * draw(st.integers(1, 3))
    format = draw(st.sampled_from(formats))
    least = int(format == "jsonl")  # An empty one has no bytes, which is taken for a failed download.
    sizes = [*draw(st.lists(st.integers(least, 40), max_size=4)), shards + draw(st.integers(0, 40))]
    return {
        "sizes": draw(st.permutations(sizes)),
        "format": format,
        "options": {"ranks_per_node": ranks, "shards": shards, "seed": draw(st.integers(-5, 2**63 - 1))},
    }


@contextmanager
def resharded(job):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_source(folder / "raw", job["sizes"], job["format"], width=200)
        shardtool.reshard(folder / "raw", folder / "even", **job["options"])
        yield folder


@contextmanager
def cluster_of(job, from_raw=False):
    with resharded(job) as folder:
        manifest = folder / "even/manifest.json"
        if from_raw:
            options = {name: job["options"][name] for name in ("ranks_per_node", "seed")}
            manifest = shardtool.plan(folder / "raw", output=folder / "plan.json", **options).manifest
        yield Cluster(manifest, folder)


@given(jobs())
def test_lossless(job):
    with resharded(job) as folder:
        source = flat(map(read_shard, (folder / "raw").iterdir()))
        assert sorted(flat(read_shards(folder / "even")), key=id_of) == sorted(source, key=id_of)
        if job["format"] == "parquet":
            schemas = [pq.read_schema(path) for path in (folder / "raw/part-0.parquet", *folder.glob("even/shards/*"))]
            assert all(schema.equals(schemas[0], check_metadata=True) for schema in schemas)


@given(jobs())
def test_even_and_each_partition_is_whole_shards(job):
    with cluster_of(job) as cluster:
        shards = ids_of(read_shards(Path(cluster.manifest).parent))
        total, count = sum(job["sizes"]), job["options"]["shards"]
        assert list(map(len, shards)) == [(i + 1) * total // count - i * total // count for i in range(count)]
        partitions = [flat(ids_of(reader)) for reader in cluster.readers(7, remainder="keep", shuffle=False)]
        run = count // len(partitions)
        assert sorted(partitions) == sorted(flat(shards[first : first + run]) for first in range(0, count, run))


@given(st.integers(0, 2**32), st.sampled_from(["parquet", "jsonl"]))
def test_shuffled_so_that_a_sorted_source_leaves_no_trace(seed, format):
    job = {"sizes": [1500, 100, 800], "format": format, "options": {"world_size": 2, "shards": 6, "seed": seed}}
    with resharded(job) as folder:
        shards = np.array(ids_of(read_shards(folder / "even")))
    counts = np.array([np.bincount(shard // 600, minlength=4) for shard in shards])
    assert ((counts - 100) ** 2 / 100).sum() < 55  # chi-squared with 15 degrees of freedom: once in a million
    order = shards.ravel()
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.1
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.1


@pytest.fixture(scope="module")
def elsewhere():
    """A process that can fork its workers. pytest's has loaded network clients, and would start interpreters."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


@given(jobs(), st.sampled_from([{"memory": "1kB"}, {"jobs": 2}, {"jobs": 3, "memory": "4GB"}]))
def test_repeatable_at_any_jobs_and_memory(elsewhere, job, resources):
    job["sizes"] = [*job["sizes"], 700]  # more than the smallest run
    with resharded(job) as folder:
        elsewhere.submit(shardtool.reshard, folder / "raw", folder / "again", **job["options"], **resources).result()
        assert contents(folder / "again") == contents(folder / "even")


@given(jobs(formats=["tar"]), st.sampled_from(FORMATS[1:]))
def test_no_order_depends_on_the_format_and_the_stored_one_not_on_the_shard_count(job, other_format):
    def orders(job):
        with cluster_of(job) as cluster:
            return [list(map(ids_of, cluster.readers(3, shuffle=shuffle))) for shuffle in (False, True)]

    first, other = orders(job), {**job, "format": other_format}
    assert orders(other) == first
    assert orders({**other, "options": {**job["options"], "shards": None}})[0] == first[0]


@given(jobs(), st.booleans())
def test_pinned(job, from_raw):
    job["sizes"] = [*job["sizes"], 200]  # so that two epochs cannot have one order by chance
    with cluster_of(job, from_raw) as cluster:
        for reader in [*cluster.readers(5, remainder="keep"), *cluster.readers(5, remainder="even")]:
            epochs = [tuple(flat(ids_of(epoch_of(reader, epoch)))) for epoch in range(3)]
            assert len(set(epochs)) == 3
            assert len(set(map(frozenset, epochs))) == 1
        if not from_raw:
            assert sum(node.fetched_bytes for node in cluster.staged) == fetchable_bytes(Path(cluster.manifest).parent)
        assert shardtool.stage(cluster.manifest, to=cluster.folders[0], node=0).fetched_bytes == 0


@given(jobs(), st.booleans(), st.integers(1, 30), st.sampled_from(["pad", "mask", "drop"]), st.integers(1, 3))
def test_no_hang(job, from_raw, batch_size, remainder, factor):
    with cluster_of(job, from_raw) as cluster:
        total, partitions = sum(job["sizes"]), sum(cluster.ranks)
        per_step = partitions * factor * batch_size
        if remainder == "drop":
            steps = partitions * (total // partitions) // per_step
        else:
            steps = math.ceil(partitions * math.ceil(total / partitions) / per_step)
        for reader in cluster.readers(batch_size, [ranks * factor for ranks in cluster.ranks], remainder=remainder):
            assert has_steps(reader) == (steps > 0)
            if steps:
                assert len(reader) == steps
                assert list(map(len, reader)) == [batch_size] * steps


@given(jobs(), st.booleans(), st.integers(1, 30), st.integers(1, 3))
def test_no_hang_and_no_padding_by_default(job, from_raw, batch_size, factor):
    with cluster_of(job, from_raw) as cluster:
        total, partitions = sum(job["sizes"]), sum(cluster.ranks)
        readers = cluster.readers(batch_size, [ranks * factor for ranks in cluster.ranks])
        is_possible = total >= len(readers) and (batch_size > 1 or total % len(readers) == 0)
        assert set(map(is_even, readers)) == {is_possible}
        if is_possible:
            batches = list(map(ids_of, readers))
            check_even_sizes(batches, batch_size)
            assert {len(batches[0]), *map(len, readers)} == {math.ceil(total / (partitions * factor * batch_size))}
            assert sorted(flat(flat(batches))) == list(range(total))


@given(jobs(), st.booleans(), st.integers(1, 30), st.integers(0, 1000), st.integers(1, 5))
def test_once(job, from_raw, batch_size, epoch, ranks_now):
    with cluster_of(job, from_raw) as cluster:
        everything = list(range(sum(job["sizes"])))
        ranks = [ranks_now] * len(cluster.ranks) if len(set(cluster.ranks)) == 1 else None

        def read(remainder, ranks):
            readers = cluster.readers(batch_size, ranks, remainder=remainder)
            return flat(epoch_of(reader, epoch) for reader in filter(has_steps, readers))

        masked = read("mask", ranks)
        assert sorted(map(id_of, real(masked))) == everything
        assert ids_of(read("pad", ranks)) == ids_of(masked)
        assert sorted(flat(ids_of(read("keep", None)))) == everything
        if is_even(cluster.readers(batch_size, ranks)[0]):
            assert sorted(flat(ids_of(read("even", ranks)))) == everything
        else:
            assert batch_size == 1 or len(everything) < 2 * sum(ranks or cluster.ranks)
        assert set(Counter(flat(ids_of(read("drop", ranks)))).values()) <= {1}


@pytest.mark.parametrize("remainder", ["mask", "drop"])
def test_the_padding_and_the_dropped_tail_change_each_epoch(remainder):
    with cluster_of({"sizes": [205], "format": "jsonl", "options": {"world_size": 2}}) as cluster:
        reader = cluster.readers(10, remainder=remainder)[0]
        epochs = [flat(epoch_of(reader, epoch)) for epoch in range(4)]
    assert (
        len({frozenset(id_of(sample) for sample in epoch if sample.get("__padding__", True)) for epoch in epochs}) == 4
    )
