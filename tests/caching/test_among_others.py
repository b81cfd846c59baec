"""A cache among cleaners, suspended jobs, other nodes and other users."""

import contextlib
import errno
import fcntl
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

import shardtool
from shardtool.cache import locks
from shardtool.folder.fetching import Fetcher
from shardtool.reader.shelf import Shelf
from shardtool.storage import Storage
from shardtool.storage.local import LocalUpload
from tests.support import caches
from tests.support.cases import sampled
from tests.support.data import ids_of
from tests.support.outages import Gate
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def smallest_plan(folder):
    dataset, options = caches.resharded(folder, 12), {"output": Path(folder) / "plan.json", "nodes": 1}
    return shardtool.plan(dataset, cache=caches.least_cache(dataset, **options), **options)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return smallest_plan(tmp_path_factory.mktemp("plan"))


def epoch(plan, folder):
    return ids_of(shardtool.Reader(plan.manifest, local=folder, batch_size=4))


@pytest.fixture(scope="module")
def expected(plan, tmp_path_factory):
    return epoch(plan, tmp_path_factory.mktemp("undisturbed"))


@pytest.fixture
def start():
    """Starts sharing.py."""
    jobs = []

    def started(plan, folder, **options):
        command = [sys.executable, Path(__file__).with_name("sharing.py"), plan.manifest, folder]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        jobs.append(subprocess.Popen([*command, *map("{0[0]}={0[1]}".format, options.items())], text=True, **pipes))
        return jobs[-1]

    yield started
    for job in jobs:
        job.kill()
        job.wait()


def finish(job):
    """Its batches and its messages."""
    output, errors = job.communicate("\n")
    return list(map(json.loads, output.splitlines())), errors


def delete(folder, pattern):
    for path in list(folder.glob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


MOMENTS = {"download": (Fetcher, "_fill"), "publication": (LocalUpload, "commit"), "read": (Shelf, "locate")}
VICTIMS = "cache/*/*.jsonl", "cache/*/*.idx", "cache/*/.*.partial", "cache/*/[lu]*", "cache/*/*.[rf]*", "cache"


@pytest.mark.parametrize("moment", MOMENTS)
@sampled("victims", VICTIMS, one_in=5)
def test_files_are_deleted_just_before_they_are_needed(plan, expected, tmp_path, monkeypatch, moment, victims):
    owner, name = MOMENTS[moment]
    original, calls = getattr(owner, name), []

    def after_a_cleaner(*arguments):
        calls.append(name)
        if len(calls) in (1, 2, 5):
            with contextlib.suppress(OSError):  # A fetch may be making files meanwhile.
                delete(tmp_path, victims)
        return original(*arguments)

    monkeypatch.setattr(owner, name, after_a_cleaner)
    assert epoch(plan, tmp_path) == expected and len(calls) > 5
    caches.settle()
    assert caches.held_bytes(tmp_path) <= plan.cache_bytes


@sampled("seed", range(4), one_in=4)
def test_jobs_outlast_a_cleaner_that_deletes_at_random(plan, expected, tmp_path, start, seed):
    jobs, choices, deleted = [start(plan, tmp_path / "local") for _ in range(2)], random.Random(seed), 0
    while any(job.poll() is None for job in jobs):
        with contextlib.suppress(OSError, IndexError):
            path = choices.choice(list(tmp_path.rglob("*")))
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            deleted += 1
        threading.Event().wait(0.01)
    for batches, errors in map(finish, jobs):
        assert batches == expected and all(line.endswith("is missing.") for line in errors.splitlines())
    assert deleted > 5


def test_a_cleaner_that_lets_no_fetch_finish_is_an_error(plan, tmp_path, monkeypatch):
    monkeypatch.setattr("shardtool.cache.prefetch._LOSSES_IN_A_ROW", 3)
    fill = Fetcher._fill
    monkeypatch.setattr(Fetcher, "_fill", lambda *given: (fill(*given), os.unlink(given[1].temporary)))
    with pytest.raises(shardtool.Error, match=r"deleted 3 times.*cleaned less often"):
        epoch(plan, tmp_path)


def test_a_writer_that_has_lost_its_file_does_not_publish_that_of_the_next(tmp_path):
    first = LocalUpload(str(tmp_path / "shard"))
    os.unlink(first.temporary)
    second = LocalUpload(str(tmp_path / "shard"))
    with pytest.raises(shardtool.Error, match="deleted while it was being written"):
        first.commit()
    first.abort()
    second.write(b"whole")
    second.commit()
    assert (tmp_path / "shard").read_bytes() == b"whole"


STOPS = [
    "shardtool.folder.fetching.Fetcher._fill",
    "shardtool.cache.pool.Pool._add",
    "shardtool.cache.files.CachedShard._cut",
    "shardtool.reader.shelf.Shelf.locate",
]


@sampled("stop", STOPS, one_in=4)
def test_a_suspended_job_is_taken_over_from_and_then_carries_on(plan, expected, tmp_path, start, stop):
    suspended = start(plan, tmp_path, stop=stop)
    assert os.WIFSTOPPED(os.waitpid(suspended.pid, os.WUNTRACED)[1])
    batches, messages = finish(start(plan, tmp_path, takeover=1))
    assert batches == expected and ("has stood still" in messages or stop.endswith("locate"))
    third = start(plan, tmp_path)
    suspended.send_signal(signal.SIGCONT)
    assert finish(suspended)[0] == finish(third)[0] == expected
    assert caches.held_bytes(tmp_path) <= plan.cache_bytes


def test_shards_that_a_suspended_job_was_reading_make_way_but_stay_whole(plan, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("shardtool.cache.prefetch.TAKEOVER_SECONDS", 0.1)
    assert epoch(plan, tmp_path) == expected
    caches.settle()
    with contextlib.ExitStack() as opened:
        files = {opened.enter_context(each.open("rb")): each.read_bytes() for each in tmp_path.glob("cache/*/*.idx")}
        for file in files:
            fcntl.flock(file, fcntl.LOCK_SH)
        assert epoch(plan, tmp_path) == expected
        assert files and all(file.read() == content for file, content in files.items())


@pytest.mark.slow
def test_a_fetch_that_waits_for_its_store_is_not_taken_over(plan, expected, tmp_path, monkeypatch, start):
    fill, is_waiting, is_back = Fetcher._fill, threading.Event(), threading.Event()
    monkeypatch.setattr(Fetcher, "_fill", lambda *given: (is_waiting.set(), is_back.wait(), fill(*given)))
    with ThreadPoolExecutor() as background:
        own = background.submit(epoch, plan, tmp_path)
        is_waiting.wait()
        other = start(plan, tmp_path, takeover=3)
        try:
            wait_until(lambda: len(list(tmp_path.glob("cache/*/users/*"))) == 2)
            with pytest.raises(subprocess.TimeoutExpired):
                other.wait(10 * locks.BEAT_SECONDS)
        finally:
            is_back.set()
        assert finish(other) == (expected, "") and own.result() == expected


def test_a_node_whose_locks_are_its_own_is_refused_until_the_other_has_gone(plan, expected, tmp_path, start):
    (tmp_path / "locks").mkdir()
    first = start(plan, tmp_path / "shared", locks=tmp_path / "locks", pause=1)
    assert json.loads(first.stdout.readline()) == expected[0]
    with pytest.raises(shardtool.Error, match=r"is using that folder too.*Give each node a folder of its own"):
        epoch(plan, tmp_path / "shared")
    assert finish(first) == (expected[1:], "")
    assert epoch(plan, tmp_path / "shared") == expected


def test_a_killed_job_of_another_host_is_no_obstacle(plan, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("shardtool.cache.users._WATCHING_SECONDS", 0.2)
    shardtool.stage(plan.manifest, to=tmp_path)
    (home := next(tmp_path.glob("cache/*")) / f"users/elsewhere-{os.getpid()}-0").mkdir(parents=True)
    (home / "alive").touch()
    assert epoch(plan, tmp_path) == expected and not home.exists()


def test_a_file_system_without_locks_is_refused(plan, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", refuse)
    with pytest.raises(shardtool.Error, match="has no locks, which a cache needs"):
        epoch(plan, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_second_user_gets_advice_that_works_and_may_share_an_open_folder(start):
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders keep other users out.
        (folder := Path(name)).chmod(0o1777)
        plan = smallest_plan(folder)
        expected, messages = finish(start(plan, folder / "first"))
        assert len(expected) == 24 and not messages
        assert "a folder of their own" in finish(start(plan, folder / "first", user=65534))[1]
        assert finish(start(plan, folder / "second", user=65534)) == (expected, "")
        for each in folder.glob("first/cache/**"):
            each.chmod(0o777 if each.is_dir() else 0o644)
        jobs = [start(plan, folder / "first", user=user) for user in (65534, 65533)]
        assert list(map(finish, jobs)) == [(expected, "")] * 2
        assert caches.held_bytes(folder / "first") <= plan.cache_bytes


@sampled("spare", [0, 1, 2, 3], one_in=4)
def test_too_many_open_files_names_the_limit(plan, tmp_path, start, spare):
    message = finish(start(plan, tmp_path, spare_files=spare))[1]
    assert re.search(r"Too many open files.*may have \d+\..*ulimit -n", message) and "Check the path" not in message


def test_too_many_open_files_is_not_blamed_on_the_store(s3):
    url, limits = f"{s3.new_bucket()}/absent", resource.getrlimit(resource.RLIMIT_NOFILE)
    with Gate(s3.endpoint) as gate:
        gate.open()
        storage = Storage({"endpoint_url": gate.endpoint}, attempts=2)
        assert storage.stat(url) is None
        gate.shut()  # The next request needs a new connection.
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            with pytest.raises(shardtool.Error, match=r"Too many open files.*may have 3\."):
                storage.stat(url)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_cache_that_an_earlier_release_filled_is_used(tmp_path):
    dataset = caches.resharded(tmp_path, 4)
    plan = caches.planned(tmp_path, dataset, 2)
    expected = epoch(plan, tmp_path / "local")
    caches.settle()
    # Those releases kept `locks` empty, knew no users, and could leave a reservation when they were killed.
    delete(tmp_path, "local/cache/*/users")
    next(tmp_path.glob("local/cache/*/locks")).write_bytes(b"")
    next(tmp_path.glob("local/cache/*/*.idx")).with_suffix(f".room-{plan.cache_bytes}").touch()
    shutil.rmtree(dataset)
    assert epoch(plan, tmp_path / "local") == expected and not list(tmp_path.glob("local/cache/*/*.room-*"))


def test_the_folder_is_not_listed_for_each_shard(tmp_path, monkeypatch):
    plan, listed, listdir = caches.planned(tmp_path, caches.resharded(tmp_path, 120, per_shard=2)), [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: (listed.append(os.path.basename(path)), listdir(path))[1])
    assert len(epoch(plan, tmp_path / "local")) == 60
    assert 0 < listed.count(next(tmp_path.glob("local/cache/*")).name) < 60


@pytest.mark.slow
def test_a_rank_that_has_fetched_nothing_itself_waits_for_its_store(tmp_path, s3, monkeypatch):
    plan = caches.planned(tmp_path, caches.resharded(tmp_path, 12, dst=f"{s3.new_bucket()}/even", width=2000), 2)
    expected = epoch(plan, tmp_path / "local")
    caches.settle()
    with Gate(s3.endpoint) as gate, ThreadPoolExecutor() as background:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gate.endpoint)
        gate.open()
        reader = shardtool.Reader(plan.manifest, local=tmp_path / "local", batch_size=4)
        assert ids_of(reader) == expected and not reader.stats()["fetched_bytes"]
        gate.shut()
        delete(tmp_path, "local/cache")
        reader.set_epoch(0)
        again = background.submit(ids_of, reader)
        try:
            # A server that has never answered would be given up on in this time.
            assert not wait([again], timeout=4).done, again.result()
        finally:
            gate.open()
        assert again.result() == expected


@pytest.mark.slow
def test_a_warm_cache_does_not_make_a_wrong_address_worth_waiting_for(tmp_path, s3, monkeypatch):
    plan = caches.planned(tmp_path, caches.resharded(tmp_path, 12, dst=f"{s3.new_bucket()}/even", width=2000))
    shardtool.stage(plan.manifest, to=tmp_path / "local")
    with Gate() as gate:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gate.endpoint)
        with pytest.raises(shardtool.Error, match="Gave up after 6 attempts"):
            epoch(plan, tmp_path / "local")
