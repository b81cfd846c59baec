"""Training waits for a store that has answered it, and for no other."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import requests

import shardtool
from shardtool.storage import Storage
from tests.support import caches
from tests.support.data import ids_of
from tests.support.outages import Gate
from tests.support.proxy import ACCESS_DENIED, SLOW_DOWN, first
from tests.support.waiting import wait_until

NOTICE = "shardtool is waiting for the store, for up to"
PROGRAM = Path(__file__).parents[1] / "support/programs/epochs_on_request.py"

pytestmark = pytest.mark.slow


@pytest.fixture
def dataset(tmp_path, s3):
    return caches.resharded(tmp_path, 12, dst=f"{s3.new_bucket()}/even", width=2000)


@pytest.fixture
def plan(tmp_path, dataset):
    return caches.planned(tmp_path, dataset)


@pytest.fixture
def gate(s3, plan, monkeypatch):
    """An address that has answered nobody yet, and is shut."""
    with Gate(s3.endpoint) as made:
        monkeypatch.setenv("AWS_ENDPOINT_URL", made.endpoint)
        yield made


@pytest.fixture
def expected(plan, tmp_path):
    """The batches of two undisturbed epochs. Ask for it before `gate`."""
    (reader,) = caches.readers(plan, tmp_path / "undisturbed", 4)
    return [ids_of(reader), ids_of(reader)]


def test_training_outlasts_more_faults_than_a_command_would(dataset, flaky):
    storage, undisturbed = Storage().patient(), Storage().read(Storage().entry(f"{dataset}/index.json"))
    entry = storage.entry(f"{dataset}/index.json")
    flaky.fault = first(10, SLOW_DOWN)
    assert storage.read(entry) == undisturbed
    flaky.fault = first(10, SLOW_DOWN)
    with pytest.raises(shardtool.Error, match="Gave up after 10 attempts"):
        Storage().read(entry)


def test_the_faults_of_any_driver_are_waited_out(s3):
    class Driver(fsspec.AbstractFileSystem):
        def info(self, path):
            requests.get(gate.endpoint, timeout=60)
            return {"type": "file", "size": 1}

    fsspec.register_implementation("gated", Driver, clobber=True)
    with Gate(s3.endpoint) as gate:
        storage = Storage().patient().until(SimpleNamespace(wait=lambda seconds: gate.open()))
        assert storage.stat("gated://host/a")


def test_patience_ends_and_training_can_then_go_on(expected, plan, gate, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTOOL_PATIENCE", "1")
    gate.open()
    (reader,) = caches.readers(plan, tmp_path, 4)
    read = [next(batches := iter(reader))]
    gate.shut()
    with pytest.raises(shardtool.Error, match=r"shard-\d+\.jsonl: .* Gave up after \d+ s; SHARDTOOL_PATIENCE sets"):
        read.extend(batches)
    gate.open()
    reader.load_state_dict(reader.state_dict())
    assert ids_of([*read, *reader]) == expected[0]


def test_a_wrong_address_is_not_waited_for_although_another_has_answered(
    dataset, plan, gate, tmp_path, flaky, monkeypatch
):
    assert Storage().stat(f"{dataset}/index.json")
    monkeypatch.setenv("AWS_ENDPOINT_URL", gate.endpoint)
    with pytest.raises(shardtool.Error, match=r"Could not connect.*Gave up after 6 attempts"):
        list(caches.readers(plan, tmp_path, 4)[0])


def test_refused_credentials_are_not_waited_for(plan, proxy, tmp_path):
    (reader,) = caches.readers(plan, tmp_path, 4)
    next(batches := iter(reader))
    proxy.fault = lambda request: ACCESS_DENIED
    with pytest.raises(shardtool.Error, match="Access was denied"):
        list(batches)


def test_a_copy_knows_which_stores_have_answered(dataset, gate, monkeypatch):
    monkeypatch.setenv("SHARDTOOL_PATIENCE", "0")
    storage, url = Storage().patient(), f"{dataset}/index.json"
    gate.open()
    assert storage.stat(url)
    gate.shut()
    with pytest.raises(shardtool.Error, match="SHARDTOOL_PATIENCE"):
        pickle.loads(pickle.dumps(storage)).stat(url)


def test_a_patience_that_is_no_number_is_refused_before_training(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTOOL_PATIENCE", "10m")
    with pytest.raises(shardtool.Error, match=r"SHARDTOOL_PATIENCE is '10m'\. Set it to a whole number of seconds"):
        caches.readers(plan, tmp_path, 4)


@contextmanager
def training(manifest, folder, method):
    """Yields a function that runs an epoch, and the file of the job's messages."""
    pytest.importorskip("torch")
    command, log = [sys.executable, PROGRAM, manifest, folder / "local", method], folder / "log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, start_new_session=True, **pipes) as job:

        def epoch():
            print(file=job.stdin, flush=True)
            return json.loads(job.stdout.readline() or pytest.fail(log.read_text()))

        try:
            assert job.stdout.readline() == "ready\n", log.read_text()
            yield epoch, log
        finally:
            os.killpg(job.pid, 9)


def through_an_outage(gate, epoch, log):
    gate.shut()
    with ThreadPoolExecutor() as background:
        batches = background.submit(epoch)
        try:
            wait_until(lambda: batches.done() or NOTICE in log.read_text())
            # A server that has never answered would be given up on in this time.
            assert not wait([batches], timeout=3).done, batches.result()
        finally:
            gate.open()
        assert log.read_text().count(NOTICE) == 1
        return batches.result()


@pytest.mark.slow
@pytest.mark.frameworks
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_an_epochs_new_workers_wait_for_a_store_that_only_their_forerunners_reached(
    expected, plan, gate, tmp_path, method
):
    gate.open()
    with training(plan.manifest, tmp_path, method) as (epoch, log):
        assert epoch() == expected[0]
        for path in tmp_path.glob("local/cache/*/*-staged.*"):
            path.unlink()
        assert through_an_outage(gate, epoch, log) == expected[1]


@pytest.mark.slow
@pytest.mark.frameworks
def test_the_first_workers_wait_for_the_store_that_gave_the_manifest(
    expected, dataset, plan, s3, tmp_path, monkeypatch
):
    remote = f"{dataset}/cached.json"
    shardtool.plan(dataset, output=remote, nodes=1, cache=plan.cache_bytes)
    with Gate(s3.endpoint) as gate:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gate.endpoint)
        gate.open()
        with training(remote, tmp_path, "spawn") as (epoch, log):
            assert through_an_outage(gate, epoch, log) == expected[0]
