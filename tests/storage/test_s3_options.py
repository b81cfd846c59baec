import pytest

import shardtool
from shardtool.storage import Storage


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
    assert storage._backend(url).call("head_object", url, Key="a")["ContentType"] == "text/x-shard"


def test_an_unknown_option_is_refused_by_name_but_not_by_value():
    with pytest.raises(shardtool.Error, match="secrett is not one of the options key") as refusal:
        Storage({"secrett": "hunter22"}).stat("s3://bucket/a")
    assert "hunter22" not in str(refusal.value)
