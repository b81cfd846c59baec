"""gcsfs, against gcp-storage-emulator."""

import json
import sys
import urllib.request
import uuid
from pathlib import Path
from urllib.parse import quote

import pytest

import shardtool
from shardtool.storage import Storage
from tests.stores.common import check_whole_journey, running
from tests.support.data import FORMATS, make_source
from tests.support.journeys import journeys  # noqa: F401
from tests.support.tls import https_front


class Bucket:
    """Filled and looked into through the JSON API, and not the driver."""

    def __init__(self, endpoint):
        self._endpoint, self.name = endpoint, f"bucket-{uuid.uuid4().hex}"
        self.url, self.options = f"gs://{self.name}", {"token": "anon", "project": "test", "endpoint_url": endpoint}
        self._request("storage/v1/b?project=test", json.dumps({"name": self.name}).encode(), "application/json")

    def _request(self, path, data=None, kind="application/octet-stream"):
        with urllib.request.urlopen(
            urllib.request.Request(f"{self._endpoint}/{path}", data, {"Content-Type": kind})
        ) as response:
            return response.read()

    def put(self, name, data):
        # The emulator takes an empty object only in this form of upload.
        parts = {b"application/json": json.dumps({"name": name}).encode(), b"application/octet-stream": data}
        body = b"".join(b"--boundary\r\nContent-Type: %s\r\n\r\n%s\r\n" % part for part in parts.items())
        path = f"upload/storage/v1/b/{self.name}/o?uploadType=multipart"
        self._request(path, body + b"--boundary--", "multipart/related; boundary=boundary")

    def get(self, name):
        return self._request(f"download/storage/v1/b/{self.name}/o/{quote(name, safe='')}?alt=media")

    def names(self, prefix):
        listing = json.loads(self._request(f"storage/v1/b/{self.name}/o?prefix={prefix}"))
        return sorted(item["name"] for item in listing["items"])


@pytest.fixture(scope="module")
def emulator():
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--host=127.0.0.1", "--port=9023"]
    with running(command, 9023) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(emulator):
    return Bucket(emulator)


@pytest.mark.parametrize("format", FORMATS)
def test_the_whole_journey(bucket, tmp_path, format):
    check_whole_journey(bucket, make_source(tmp_path / "raw", (7, 7), format), tmp_path, jobs=1)


@pytest.mark.timeout(90)
def test_two_jobs_finish_after_the_driver_has_opened_grpc(emulator, bucket, certificate, tmp_path):
    """gcsfs uses gRPC only with an https endpoint, on the same port. A forked worker hangs in its first call."""
    calls = tmp_path / "calls"
    command = [sys.executable, Path(__file__).with_name("storage_control.py"), "9024", calls]
    with running(command, 9024) as control, https_front(emulator, certificate, control) as endpoint:
        bucket.options["endpoint_url"] = endpoint
        check_whole_journey(bucket, make_source(tmp_path / "raw", (7, 7), "tar"), tmp_path, jobs=2)
    assert calls.read_bytes().count(bucket.name.encode()) > 1  # each process asks once


@pytest.mark.parametrize("pattern", ["", "/*", "/*/*", "/**"])
def test_placeholders_of_folders_are_no_samples(bucket, go, pattern):
    for name in "images/", "images/cat/", "images/dog/", "images/empty/":
        bucket.put(name, b"")
    for name in "cat", "dog":
        bucket.put(f"images/{name}/1.jpg", name.encode())
    samples = go.resharded(f"{bucket.url}/images{pattern}", storage_options=bucket.options)
    assert [(sample["jpg"], sample["cls"]) for sample in samples] == [(b"cat", b"0"), (b"dog", b"1")]


def test_a_file_that_is_replaced_is_noticed(bucket):
    bucket.put("raw/x", b"before")
    (entry,) = Storage(bucket.options).walk(f"{bucket.url}/raw")
    bucket.put("raw/x", b"after!")
    with pytest.raises(shardtool.Error, match="changed while it was being read"):
        Storage(bucket.options).read(entry)
