"""The real reader against one that was written from spec/earlier-orders.md."""

import functools

import pytest

import shardtool
from shardtool.reader.cursor import Cursor
from shardtool.schedule.run import Run
from tests.history.simulation import as_released, manifest_at
from tests.spec import earlier_reader, independent_reader
from tests.spec.freeze import BATCH_SIZE
from tests.spec.test_frozen import EXPECTED
from tests.support import caches
from tests.support.cluster import Cluster, epoch_of
from tests.support.data import flat, id_of, make_source, read_shard, write_table

TOPOLOGY = {"ranks_per_node": "2,4", "seed": -3}


def grouped(folder):
    write_table(folder / "users/a.parquet", {"id": range(400), "user": [int(n**0.5) for n in range(400)]})
    return shardtool.reshard(folder / "users", folder / "grouped", world_size=3, group_by="user").dataset


def in_order(folder):
    return shardtool.reshard(make_source(folder / "raw"), folder / "kept", world_size=5, shuffle=False).dataset


def three(folder):
    return [make_source(folder / f"{n}", [size], "jsonl", first=1000 * n) for n, size in enumerate([90, 20, 45])]


PLANS = {
    "long partitions": lambda folder: (make_source(folder / "raw", [6000, 147]), {}),
    "short partitions": lambda folder: (make_source(folder / "raw", format="tar"), {}),
    "several datasets": lambda folder: (three(folder), {}),
    "weights": lambda folder: (three(folder), {"weights": [0.2, 0.45, 0.35]}),
    "pins": lambda folder: (make_source(folder / "raw"), {"pin": {"part-0*": 4}}),
    "windows in files": lambda folder: (make_source(folder / "raw"), {"window": 6, "stride": 4}),
    "windows across shards": lambda folder: (in_order(folder), {"window": 9, "stride": 5}),
    "windows in groups": lambda folder: (grouped(folder), {"window": 4, "stride": 3}),
}


def by_the_docs(manifest, *arguments, **options):
    shard = functools.cache(read_shard)
    batches = earlier_reader.batches(manifest, *arguments, **options)
    return [[([id_of(shard(file)[row]) for file, row in rows], pads) for rows, pads in batch] for batch in batches]


def as_read(batches):
    def ids(sample):
        return sample["id"] if isinstance(sample["id"], list) else [id_of(sample)]

    return [[(ids(sample), sample.get("__padding__", False)) for sample in batch] for batch in batches]


def in_shards(folder):
    return [caches.resharded(folder, shards, 5, width=0, first=first) for first, shards in ((0, 50), (1000, 19))]


WITH_CACHE = {
    "blocks": lambda folder: (in_shards(folder)[0], {"cache": "200kB"}),
    "blocks of several datasets": lambda folder: (in_shards(folder), {"cache": "300kB"}),
    "blocks with weights": lambda folder: (in_shards(folder), {"cache": "300kB", "weights": [1, 2]}),
    "long blocks": lambda folder: (make_source(folder / "raw", [700] * 20), {"cache": "2.5MB"}),
    "blocks of windows": lambda folder: (grouped(folder), {"cache": "1MB", "window": 4, "stride": 3}),
}


@pytest.mark.parametrize("name", PLANS | WITH_CACHE)
def test_both_readers_agree(tmp_path, name, thorough):
    datasets, options = (PLANS | WITH_CACHE)[name](tmp_path)
    planned = shardtool.plan(datasets, output=tmp_path / "plan.json", **TOPOLOGY, **options)
    manifest = as_released(planned.manifest)
    assert name not in WITH_CACHE or min(planned.block_shards) > 1
    cluster = Cluster(manifest, tmp_path)
    ways = [("mask", 4), ("drop", 4), ("keep", 4), *[("mask", 6)] * (name != "pins")]
    for remainder, ranks in ways[1:] if thorough else ways[:1]:
        reader = cluster.readers(5, [ranks // 2, ranks], remainder=remainder)[ranks // 2 + 2]
        expected = by_the_docs(manifest, 2, 1, 2, ranks, 5, remainder)
        assert expected
        assert as_read(epoch_of(reader, 2)) == expected


@pytest.mark.parametrize("frozen", sorted(EXPECTED)[:3], ids=lambda folder: folder.name)
def test_both_readers_agree_on_what_a_release_stored(frozen):
    expected = EXPECTED[frozen]
    starts = [(name, None) for name in expected["epochs"]]
    for name, state in starts + [(each["manifest"], each["state"]) for each in expected["resumes"]]:
        manifest, fields = manifest_at(frozen / name), independent_reader.load(frozen / name)
        window, folder = fields.get("window"), (frozen / name).parent
        samples = flat(independent_reader.samples_of(each, window, folder) for each in fields["datasets"])
        cursor, run = Cursor(manifest, name, True), Run(manifest, name, True, len(manifest.nodes), BATCH_SIZE, "pad")
        cursor.load(state) if state else cursor.set_epoch(2)
        step = cursor.start(run)
        for place in run.places():
            found = run.draws(place, step, run.steps_left(step))
            specified = earlier_reader.batches(
                frozen / name, step.epoch, place.node, 0, 1, BATCH_SIZE, "pad", step.consumed, step.carried
            )
            assert list(zip(map(samples.__getitem__, found.ids), found.padding, strict=True)) == flat(specified)
