"""Stores that are reached through fsspec's drivers."""

import shutil
import sys
import types
import uuid

import fsspec
import pytest

import shardtool
from shardtool.storage import Storage
from tests.support.data import FORMATS, contents, id_of, make_source
from tests.support.journeys import journeys  # noqa: F401


@pytest.fixture
def memory():
    root = f"memory://{uuid.uuid4().hex}"
    yield root
    filesystem = fsspec.filesystem("memory")
    if filesystem.exists(root):
        filesystem.rm(root, recursive=True)


def upload(folder, url):
    for path, data in contents(folder).items():
        fsspec.filesystem("memory").pipe_file(f"{url}/{path}", data)
    return url


def ids_staged(manifest, folder, **options):
    shardtool.stage(manifest, to=folder, **options)
    reader = shardtool.Reader(manifest, local=folder, batch_size=4, remainder="keep", **options)
    return sorted(id_of(sample) for batch in reader for sample in batch)


@pytest.mark.parametrize("format", FORMATS)
def test_the_whole_journey_runs_in_memory_with_the_same_bytes(tmp_path, memory, go, format):
    source = upload(make_source(tmp_path / "raw", (5, 9), format), f"{memory}/raw")
    result = shardtool.reshard(source, f"{memory}/even", world_size=1, shards=2, jobs=2)
    assert ids_staged(result.manifest, tmp_path / "local") == list(range(14))
    assert not shardtool.verify(result.dataset, against=f"{source}/*.{format}").problems
    for name, data in contents(go.reshard(tmp_path / "raw", shards=2, shuffle=True) / "shards").items():
        assert fsspec.filesystem("memory").cat_file(f"{memory}/even/shards/{name}") == data


def test_a_source_replaced_by_one_of_its_size_is_not_taken_for_finished(tmp_path, memory):
    for first in 1, 2:
        (tmp_path / "x.jsonl").write_text(f'{{"id": {first}}}\n')
        result = shardtool.reshard(upload(tmp_path, f"{memory}/raw"), f"{memory}/even", world_size=1, overwrite=True)
    assert ids_staged(result.manifest, tmp_path / "local") == [2]


@pytest.mark.parametrize("pattern", ["raw", "raw/*.tar", "raw/part-{0,1}.tar"])
def test_a_driver_gets_its_storage_options(tmp_path, go, pattern):
    make_source(tmp_path / "files/raw", (2, 3), "tar")
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "files")
    samples = go.resharded(f"zip://{pattern}", storage_options={"fo": archive})
    assert list(map(id_of, samples)) == list(range(5))


def test_a_driver_with_real_folders_is_written_by_several_jobs(tmp_path):
    make_source(tmp_path / "store/data/raw", (5, 9))
    options = {"storage_options": {"path": str(tmp_path / "store"), "target_protocol": "file"}}
    result = shardtool.reshard("dir://data/raw", "dir://data/even", world_size=1, shards=2, jobs=2, **options)
    assert sorted(contents(tmp_path / "store/data/even")) == [
        "annotations/origins/00000.annotation",
        "annotations/origins/00001.annotation",
        "index.json",
        "manifest.json",
        "shards/shard-00000.parquet",
        "shards/shard-00001.parquet",
    ]
    assert ids_staged(result.manifest, tmp_path / "local", **options) == list(range(14))


@pytest.mark.parametrize("pattern", ["", "/*/*.parquet", "/**/*.parquet"])
def test_a_folder_that_cannot_be_listed_is_not_left_out(tmp_path, memory, go, monkeypatch, pattern):
    for number, name in enumerate("ab"):
        make_source(tmp_path / name, [1], first=number)
    assert len(go.resharded(upload(tmp_path, memory) + pattern)) == 2
    driver = fsspec.get_filesystem_class("memory")
    listing = driver.ls

    def denying(self, path, *arguments, **options):
        if path.endswith("/b"):
            raise PermissionError("Denied")
        return listing(self, path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(driver, "ls", denying)
        assert "/b: Denied" in go.refusal(memory + pattern)


def test_a_file_is_not_published_by_a_writer_that_fails(memory):
    with pytest.raises(KeyboardInterrupt), Storage().create(f"{memory}/x") as write:
        write(b"half")
        raise KeyboardInterrupt
    assert Storage().walk(memory) == []


@pytest.mark.parametrize(("scheme", "package"), [("gs", "gcsfs"), ("az", "adlfs"), ("hf", "huggingface_hub")])
def test_a_missing_driver_names_its_install_command(monkeypatch, scheme, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    with pytest.raises(shardtool.Error, match=f"needs a driver for {scheme}://. Run: pip install {package}$"):
        shardtool.inspect(f"{scheme}://bucket/data")


@pytest.mark.parametrize(
    ("url", "cause"), [("s4://bucket/data", "Protocol not known: s4"), ("zip::memory://x.zip", "chains file systems")]
)
def test_a_scheme_that_cannot_be_used_is_refused(url, cause):
    with pytest.raises(shardtool.Error, match=cause):
        shardtool.inspect(url)


def test_a_store_is_reached_while_another_thread_is_importing_fsspec(s3, monkeypatch):
    storage, bucket = Storage(), s3.new_bucket()
    storage.write(f"{bucket}/a", b"abc")
    monkeypatch.setitem(sys.modules, "fsspec.registry", types.ModuleType("fsspec.registry"))
    assert storage.stat(f"{bucket}/a").size == 3
