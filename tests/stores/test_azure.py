"""adlfs, against Azurite."""

import base64
import uuid

import pytest

import shardtool
from shardtool.storage import Storage
from tests.stores.common import check_whole_journey, running
from tests.support.data import make_source
from tests.support.journeys import journeys  # noqa: F401

KEY = base64.b64encode(b"a key for the tests").decode()


class Container:
    """Filled and looked into through Azure's own client, and not the driver."""

    def __init__(self, endpoint):
        from azure.storage.blob import BlobServiceClient

        settings = f"DefaultEndpointsProtocol=http;AccountName=tests;AccountKey={KEY};BlobEndpoint={endpoint}/tests;"
        name = uuid.uuid4().hex
        self.url, self.options = f"az://{name}", {"connection_string": settings}
        self._client = BlobServiceClient.from_connection_string(settings).create_container(name)

    def put(self, name, data):
        self._client.upload_blob(name, data, overwrite=True)

    def get(self, name):
        return self._client.download_blob(name).readall()

    def names(self, prefix):
        return sorted(self._client.list_blob_names(name_starts_with=prefix))


@pytest.fixture(scope="module")
def azurite():
    command = ["env", f"AZURITE_ACCOUNTS=tests:{KEY}", "azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", "10000"]
    with running([*command, "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"], 10000) as endpoint:
        yield endpoint


@pytest.fixture
def container(azurite):
    return Container(azurite)


@pytest.mark.parametrize(("format", "jobs"), [("tar", 2), ("parquet", 1)])
def test_the_whole_journey(container, tmp_path, format, jobs):
    check_whole_journey(container, make_source(tmp_path / "raw", (7, 7), format), tmp_path, jobs)


def test_a_listed_file_counts_as_changed_only_once_it_is_replaced(container):
    container.put("raw/x", b"before")
    storage = Storage(container.options)
    entries = [*storage.walk(f"{container.url}/raw"), *storage.glob(f"{container.url}/raw/*")]
    assert [storage.read(entry) for entry in entries] == [b"before", b"before"]
    container.put("raw/x", b"after!")
    for entry in entries:
        with pytest.raises(shardtool.Error, match="changed while it was being read"):
            storage.read(entry)


def test_a_wrong_key_is_refused_and_not_shown(container, go):
    container.put("raw/x.jsonl", b'{"id": 1}\n')
    wrong = base64.b64encode(b"another key").decode()
    options = {"connection_string": container.options["connection_string"].replace(KEY, wrong)}
    message = go.refusal(f"{container.url}/raw", storage_options=options)
    assert "Check the credentials" in message and wrong not in message
