"""Looking up AWS credentials can fail for a moment. The metadata service stays switched off."""

import json
from types import SimpleNamespace

import pytest

import shardtool
from shardtool.storage import Storage
from tests.support.s3 import ACCESS_KEY, SECRET_KEY


@pytest.fixture
def entry(s3, tmp_path, monkeypatch):
    """A file in the store. The machine has no credentials for it."""
    url = f"{s3.new_bucket()}/a"
    Storage().write(url, b"data")
    found = Storage().entry(url)
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return found


def provide_credentials(folder):
    keys = f"[default]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}"
    (folder / "credentials").write_text(keys)


def test_a_look_up_that_finds_none_is_made_again(entry, tmp_path):
    storage = Storage().until(SimpleNamespace(wait=lambda seconds: provide_credentials(tmp_path)))
    assert storage.read(entry) == b"data"


def test_a_machine_without_credentials_is_soon_told_and_can_then_be_given_some(entry, tmp_path):
    with pytest.raises(shardtool.Error, match=r"Unable to locate credentials.*after 4 attempts.*anon=true"):
        Storage().patient().stat(entry.url)
    provide_credentials(tmp_path)
    Storage().write(entry.url, b"more")
    assert Storage().read(Storage().entry(entry.url)) == b"more"


def test_a_provider_that_fails_is_asked_again(entry, tmp_path):
    keys = json.dumps({"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY})
    (tmp_path / "provider").write_text(f"if mkdir {tmp_path}/asked; then exit 1; fi; echo '{keys}'")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {tmp_path}/provider")
    assert Storage().read(entry) == b"data"
    assert (tmp_path / "asked").exists()
