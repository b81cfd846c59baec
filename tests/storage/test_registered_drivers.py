"""A driver that the user has registered with fsspec takes the place of the usual one."""

import sys

import fsspec
import pytest
import s3fs
from fsspec.implementations.dirfs import DirFileSystem

import shardtool
from tests.support.data import make_source
from tests.support.journeys import journeys  # noqa: F401


@pytest.fixture
def register(monkeypatch):
    def register_for_this_test(scheme, driver):
        monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, scheme, driver)  # so that it is undone
        fsspec.register_implementation(scheme, driver, clobber=True)

    return register_for_this_test


def test_a_subclass_of_s3fs_supplies_the_endpoint_and_takes_its_own_options(s3, register, monkeypatch, tmp_path):
    class CompanyStore(s3fs.S3FileSystem):
        def __init__(self, site=None, **options):
            super().__init__(**options, endpoint_url={"lab": s3.endpoint}[site])

    bucket = s3.new_bucket()
    s3.upload(make_source(tmp_path / "raw", (5, 9)), f"{bucket}/raw")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    register("s3", CompanyStore)
    options = {"world_size": 1, "jobs": 1, "storage_options": {"site": "lab"}}
    assert shardtool.reshard(f"{bucket}/raw", f"{bucket}/even", **options).samples == 14
    assert "manifest.json" in s3.contents(f"{bucket}/even")


@pytest.mark.parametrize("scheme", ["s3", "http", "hf"])
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_driver_of_another_kind_is_used_in_every_job(register, tmp_path, go, scheme, jobs):
    class Mirror(DirFileSystem):
        protocol = scheme

        def __init__(self, **options):
            super().__init__(path=str(tmp_path), target_protocol="file")

    make_source(tmp_path / "127.0.0.1:9/raw", (5, 9))
    register(scheme, Mirror)
    assert len(go.resharded(f"{scheme}://127.0.0.1:9/raw", jobs=jobs)) == 14
