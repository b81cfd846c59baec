"""What the reader opens, maps and asks the disk for."""

import builtins
import gc
import itertools
import os
import subprocess
import sys
from collections import Counter

import msgspec
import psutil
import pytest

import shardtool
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest
from shardtool.reader import files
from tests.support.caches import maps_of
from tests.support.cases import sampled
from tests.support.cluster import Cluster
from tests.support.data import FORMATS, flat, ids_of, make_source, text_of, write_table

SHARDS, SAMPLES, WIDTH = 40, 4000, 500


@pytest.fixture(scope="module", params=FORMATS)
def cluster(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("costs")
    make_source(folder / "raw", [SAMPLES], request.param, width=WIDTH)
    return Cluster(shardtool.reshard(folder / "raw", folder / "even", nodes=1, shards=SHARDS, jobs=1).manifest, folder)


@pytest.fixture(scope="module")
def expected(cluster):
    """The batches of a reader that nothing restricts."""
    return list(cluster.readers(300)[0])


@pytest.fixture
def opened(monkeypatch):
    """How often each staged shard file has been opened."""
    counts = Counter()

    def counting(function):
        def wrapper(path, *arguments, **options):
            counts.update([path] if "/shards/" in str(path) else [])
            return function(path, *arguments, **options)

        return wrapper

    monkeypatch.setattr(os, "open", counting(os.open))
    monkeypatch.setattr(builtins, "open", counting(builtins.open))
    return counts


@pytest.fixture
def allow(monkeypatch):
    if files.allowance != files.Allowance():
        gc.collect()  # Readers of earlier tests would hand their maps to the new allowance.
    return lambda **amounts: monkeypatch.setattr(files, "allowance", files.Allowance(**amounts))


@pytest.fixture
def asked(monkeypatch, allow):
    """The size of every read of a data file. Nothing is mapped, so that every byte comes through a system call."""
    allow(maps=0)
    sizes, pread = [], os.pread

    def counting(descriptor, size, start):
        sizes.extend([] if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".idx") else [size])
        return pread(descriptor, size, start)

    monkeypatch.setattr(os, "pread", counting)
    return sizes


def through_loader(reader):
    pytest.importorskip("torch")
    return shardtool.Loader(reader, collate_fn=list)


WAYS = [
    pytest.param(iter, id="Reader"),
    pytest.param(lambda reader: (reader.batch(0, step) for step in range(len(reader))), id="batch"),
    pytest.param(through_loader, id="Loader", marks=pytest.mark.frameworks),
]


@pytest.mark.parametrize("way", WAYS)
def test_an_epoch_opens_each_file_once(cluster, opened, way):
    assert sorted(flat(ids_of(way(cluster.readers(32)[0])))) == list(range(SAMPLES))
    assert len(opened) == 2 * SHARDS
    assert opened.total() <= 2 * SHARDS + 1  # a table's schema is read from one of them


@pytest.mark.parametrize("way", WAYS)
def test_little_more_is_asked_for_than_the_samples_that_were_taken(cluster, asked, way):
    batches, taken = iter(way(cluster.readers(32)[0])), 0
    for steps in 1, 19, 40:
        taken += len(flat(itertools.islice(batches, steps)))
        assert taken * WIDTH <= sum(asked) <= 1.25 * taken * (WIDTH + 32)


def test_a_row_of_a_table_is_one_read_however_many_columns_it_has(tmp_path, asked):
    columns = {"n": [None, *range(199)], "txt": list(map(text_of, range(200))), "chat": [[{"role": "user"}]] * 200}
    source = write_table(tmp_path / "raw.parquet", {f"{name}{n}": v for n in range(10) for name, v in columns.items()})
    (reader,) = Cluster(shardtool.plan(source, output=tmp_path / "plan.json", nodes=1).manifest, tmp_path).readers(1)
    asked.clear()
    assert len([reader.batch(0, step) for step in range(50)]) == len(asked)


def test_a_resume_asks_for_nothing_before_its_position(cluster, asked):
    first, second = (cluster.readers(32)[0] for _ in range(2))
    list(itertools.islice(first, len(first) - 2))
    second.load_state_dict(first.state_dict())
    asked.clear()
    assert len(flat(second)) == 64
    assert 64 * WIDTH <= sum(asked) <= 64 * (WIDTH + 32)


def held(cluster, part="shards"):
    """The maps and the descriptors of staged files in this process."""
    folder = str(cluster.folders[0] / part)
    return [len(maps_of(folder)), sum(each.path.startswith(folder) for each in psutil.Process().open_files())]


@pytest.mark.parametrize("amounts", [{"maps": 7}, {"mapped_bytes": 1}, {"maps": 7, "copied_bytes": 0}], ids=str)
def test_all_readers_together_stay_within_the_allowance_and_give_it_back(cluster, expected, allow, amounts):
    allow(descriptors=3, **amounts)
    readers = [cluster.readers(300)[0] for _ in range(2)]
    assert [list(reader) for reader in readers] == [expected] * 2
    assert held(cluster) == [amounts.get("maps", 0), 3]
    assert held(cluster, "manifests") == [0, 2], "each reader locks its marker, so that `stage` knows of it"
    del readers
    gc.collect()
    assert (held(cluster, ""), files.allowance) == ([0, 0], files.Allowance(descriptors=3, **amounts))


def test_a_sandbox_that_forbids_probing_maps_gets_the_same_batches(cluster, expected, monkeypatch):
    gc.collect()
    monkeypatch.setattr(files, "can_probe", lambda: False)
    (reader,) = cluster.readers(300)
    assert (list(reader), held(cluster)[0]) == (expected, 0)


@sampled(("datasets", "shards"), [(55, 200), (18, 2000)], one_in=2)
@pytest.mark.slow
def test_many_datasets_of_many_shards_finish_an_epoch(tmp_path, monkeypatch, datasets, shards):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    source = make_source(tmp_path / "raw", [2] * shards, "jsonl")
    shardtool.plan(source, output=tmp_path / "one.json", nodes=1)
    shardtool.stage(tmp_path / "one.json", to=tmp_path / "local", jobs=2)
    # The reader opens each dataset's shards by themselves, so one set of files can stand for them all.
    one = codec.decode((tmp_path / "one.json").read_bytes(), Manifest, "one.json")
    partition = [(n, 0, 2 * shards) for n in range(datasets)]
    mix = msgspec.structs.replace(one, datasets=one.datasets * datasets, partitions=[partition])
    (tmp_path / "mix.json").write_bytes(codec.encode(mix))
    assert shardtool.stage(tmp_path / "mix.json", to=tmp_path / "local").fetched_bytes == 0
    program = f"""
import resource, shardtool
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
reader = shardtool.Reader("mix.json", local="local", batch_size=100)
seen = sorted((sample["__dataset__"], sample["id"]) for batch in reader for sample in batch)
assert seen == [(dataset, number) for dataset in range({datasets}) for number in range({2 * shards})]
assert open("/proc/self/maps").read().count("/local/shards/") == 10_000
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_many_datasets_of_large_samples_share_one_read_ahead(tmp_path, asked):
    sources = [make_source(tmp_path / f"{n}", [40], "tar", first=40 * n, width=100_000) for n in range(20)]
    manifest = shardtool.plan(*sources, output=tmp_path / "plan.json", nodes=1, weights=[1] * 20).manifest
    (reader,) = Cluster(manifest, tmp_path).readers(2)
    asked.clear()
    assert max(sum(asked) - 200_000 * step for step, _ in enumerate(reader, 1)) < 9 * 2**20
