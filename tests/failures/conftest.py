import pytest

from shardtool.storage import retries, s3_upload


@pytest.fixture
def flaky(proxy, monkeypatch):
    """The proxy, with retries that hardly wait and the smallest parts that S3 allows."""
    monkeypatch.setattr(retries, "_FIRST_DELAY", 0.001)
    monkeypatch.setattr(s3_upload, "PART_BYTES", 5 * 2**20)
    return proxy
