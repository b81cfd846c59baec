from urllib.parse import parse_qs

import pytest

import shardtool
from shardtool.storage import Storage, s3_upload
from tests.support.proxy import S3Error, first


def test_keys_and_endpoint_can_come_from_options_alone(s3, monkeypatch):
    url = s3.new_bucket() + "/a"
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    keys = {"key": "testing", "secret": "testing123", "default_block_size": 5}
    Storage({**keys, "endpoint_url": s3.endpoint}).write(url, b"data")
    storage = Storage({**keys, "client_kwargs": {"endpoint_url": s3.endpoint}})
    assert storage.read(storage.entry(url)) == b"data"


def test_anon_sends_no_credentials(s3):
    url = s3.new_bucket() + "/private"
    Storage().write(url, b"data")
    storage = Storage({"anon": True})
    with pytest.raises(shardtool.Error, match="Access was denied"):
        storage.read(storage.entry(url))


def test_additional_arguments_reach_only_the_requests_that_take_them(s3):
    url = s3.new_bucket() + "/a"
    storage = Storage({"s3_additional_kwargs": {"ContentType": "text/x-shard"}, "requester_pays": True})
    storage.write(url, b"data")
    assert storage.read(storage.entry(url)) == b"data"
    assert s3.client.head_object(Bucket=url.split("/")[2], Key="a")["ContentType"] == "text/x-shard"


def test_every_kind_of_request_says_that_the_requester_pays(s3, proxy, monkeypatch):
    monkeypatch.setattr(s3_upload, "PART_BYTES", 5 * 2**20)
    bucket, storage, two_parts = s3.new_bucket(), Storage({"requester_pays": True}), bytes(5 * 2**20 + 1)
    storage.write(f"{bucket}/d/small", b"data")
    storage.write(f"{bucket}/d/large", two_parts)
    assert storage.read(storage.entry(f"{bucket}/d/small")) == b"data"
    assert len(storage.walk(f"{bucket}/d")) == 2
    storage.move(storage.entry(f"{bucket}/d/small"), f"{bucket}/d/moved", fence=lambda: None)
    s3.client.create_multipart_upload(Bucket=bucket.removeprefix("s3://"), Key="d/unfinished")
    storage.abort_uploads(f"{bucket}/d", lambda path: True)
    proxy.fault = first(1, S3Error(501, "NotImplemented"))  # so that objects are deleted one by one
    storage.remove([f"{bucket}/d/large"])

    def kind(request):
        markers = {"list-type", "uploads", "uploadId", "delete"} & parse_qs(request.query, True).keys()
        return " ".join([request.method, *markers, *["copy"] * ("x-amz-copy-source" in request.headers)])

    assert set(map(kind, proxy.requests)) == {
        *("HEAD", "GET", "GET list-type", "PUT", "PUT copy", "DELETE", "POST delete"),
        *("POST uploads", "PUT uploadId", "POST uploadId", "GET uploads", "DELETE uploadId"),
    }
    assert {kind(each) for each in proxy.requests if each.headers.get("x-amz-request-payer") != "requester"} == set()


def test_an_unknown_option_is_refused_by_name_but_not_by_value():
    with pytest.raises(shardtool.Error, match="secrett is not one of the options key") as refusal:
        Storage({"secrett": "hunter22"}).stat("s3://bucket/a")
    assert "hunter22" not in str(refusal.value)
