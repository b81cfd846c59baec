"""`stage`, stopped at every step and run by many processes at once."""

import itertools
import os
import shutil
import signal
import subprocess
import time
from collections import Counter

import pytest

import shardtool
from shardtool.storage import transfer
from shardtool.storage.local import LocalUpload
from tests.failures.stops import (
    CTRL_C,
    FULL_DISK,
    KILL,
    Forked,
    at_every_step,
    signal_before_publishing,
    stamps,
    tree,
)
from tests.support.cases import sampled
from tests.support.command_line import SHARDTOOL
from tests.support.data import flat, ids_of, make_source, write_tar
from tests.support.proxy import ACCESS_DENIED, SLOW_DOWN, Stall
from tests.support.waiting import wait_until


def dataset(tmp_path, format, shards=2, name="even", **options):
    source = tmp_path / "raw" if (tmp_path / "raw").exists() else make_source(tmp_path / "raw", (20, 9), format)
    return shardtool.reshard(source, tmp_path / name, world_size=1, shards=shards, **options).manifest


def read(manifest, folder):
    return sorted(flat(ids_of(shardtool.Reader(manifest, local=folder, batch_size=8, remainder="keep"))))


def assert_whole_or_refused(manifest, folder):
    try:
        assert read(manifest, folder) == list(range(29))
    except shardtool.Error as error:
        assert "is not staged" in str(error) and "Run: shardtool stage" in str(error)


@pytest.mark.parametrize(
    ("way", "format", "link"),
    [
        (KILL, "tar", False),
        (KILL, "parquet", False),
        (KILL, "arrow", True),
        (CTRL_C, "jsonl", False),
        (FULL_DISK, "parquet", False),
    ],
)
def test_a_rerun_fetches_only_what_is_unfinished(tmp_path, way, format, link, thorough):
    manifest, local = dataset(tmp_path, format), tmp_path / "local"

    def stage(to=local):
        return shardtool.stage(manifest, to=to, jobs=1, link=link)

    stage(tmp_path / "whole")
    for step in at_every_step(stage, way, lambda: shutil.rmtree(local, ignore_errors=True), thorough):
        assert_whole_or_refused(manifest, local)
        assert way != FULL_DISK or not list(local.rglob("*.partial"))
        finished = stamps(local / "shards", "*.idx")
        result = stage()
        assert result.fetched_shards + result.linked_shards == 2 - len(finished), step
        assert finished.items() <= stamps(local / "shards").items()
        assert tree(local) == tree(tmp_path / "whole"), step


def test_a_killed_prune_never_leaves_a_node_marked_without_its_shards(tmp_path, thorough):
    old, new, local = dataset(tmp_path, "tar", name="old"), dataset(tmp_path, "tar", seed=1), tmp_path / "local"
    shardtool.stage(new, to=tmp_path / "whole")

    def prune():
        return shardtool.stage(new, to=local, prune=True, jobs=1)

    for _ in at_every_step(prune, KILL, lambda: shardtool.stage(old, new, to=local), thorough):
        assert_whole_or_refused(old, local)
        prune()
        assert tree(local) == tree(tmp_path / "whole")


def test_a_process_that_waits_for_a_shard_takes_over_when_its_holder_is_killed(tmp_path):
    manifest, local = dataset(tmp_path, "tar"), tmp_path / "local"

    def frozen():
        signal_before_publishing(".idx", signal.SIGSTOP)
        shardtool.stage(manifest, to=local, jobs=1)

    holder = Forked(frozen)
    os.waitpid(holder.process.pid, os.WUNTRACED)
    waiter = Forked(lambda: shardtool.stage(manifest, to=local))
    try:
        wait_until(lambda: list(local.glob("shards/*.idx")))  # the shard that nobody holds
        assert waiter.process.is_alive() and not (local / "manifests").exists()
    finally:
        holder.process.kill()
    assert (holder.outcome(), waiter.outcome().fetched_shards) == (KILL, 2)
    assert read(manifest, local) == list(range(29)) and not list(local.rglob("*.partial"))


@sampled("options", [{}, {"prune": True}, {"verify": True}], one_in=3, ids=str)
def test_eight_processes_fetch_each_shard_once_between_them(tmp_path, options):
    manifest, local = dataset(tmp_path, "parquet", shards=20), tmp_path / "local"
    running = [Forked(lambda: shardtool.stage(manifest, to=local, **options)) for _ in range(8)]
    results = [each.outcome() for each in running]
    assert sum(result.fetched_shards for result in results) == 20
    assert [result.damaged for result in results] == [[]] * 8
    shardtool.stage(manifest, to=tmp_path / "whole")
    assert tree(local) == tree(tmp_path / "whole")


@pytest.fixture(scope="module")
def remote(tmp_path_factory, s3_server):
    folder, bucket = tmp_path_factory.mktemp("remote"), s3_server.new_bucket()
    dataset(folder, "tar", shards=4)
    s3_server.upload(folder / "even", bucket)
    return f"{bucket}/manifest.json"


def is_shard_download(request):
    return request.method == "GET" and request.path.endswith(".tar")


def test_s3_sees_one_download_of_each_shard_and_none_on_a_second_run(flaky, remote, tmp_path):
    running = [Forked(lambda: shardtool.stage(remote, to=tmp_path / "local")) for _ in range(3)]
    assert sum(each.outcome().fetched_shards for each in running) == 4
    assert shardtool.stage(remote, to=tmp_path / "local").fetched_bytes == 0
    assert list(Counter(each.path for each in flaky.requests if is_shard_download(each)).values()) == [1] * 4


@pytest.mark.slow
def test_cut_off_from_s3_at_every_request(flaky, remote, tmp_path):
    shardtool.stage(remote, to=tmp_path / "whole", jobs=1)
    for step in range(len(flaky.requests)):
        local, flaky.requests = tmp_path / f"{step}", []
        flaky.fault = lambda request, step=step: ACCESS_DENIED if len(flaky.requests) > step else None
        with pytest.raises(shardtool.Error, match="Access was denied"):
            shardtool.stage(remote, to=local, jobs=1)
        flaky.fault, finished = None, stamps(local / "shards", "*.idx")
        assert shardtool.stage(remote, to=local).fetched_shards == 4 - len(finished)
        assert tree(local) == tree(tmp_path / "whole")


def test_a_refusal_stops_the_retries_of_other_shards(proxy, remote, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDTOOL_ATTEMPTS", "1000000")
    proxy.fault = lambda each: {"3.tar": ACCESS_DENIED, "0.tar": SLOW_DOWN}.get(each.path[-5:])
    with pytest.raises(shardtool.Error, match=r"Access was denied to .*shard-00003.tar"):
        shardtool.stage(remote, to=tmp_path / "local")
    assert not list((tmp_path / "local").rglob("*.partial"))


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_stalled_download(proxy, remote, tmp_path):
    proxy.fault = lambda request: Stall(after=100) if is_shard_download(request) else None
    for_ever = {**os.environ, "SHARDTOOL_ATTEMPTS": "1000000"}
    command = [*SHARDTOOL, "stage", remote, "--to", tmp_path / "local"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=for_ever)
    wait_until(lambda: sum(request.response_bytes == 100 for request in proxy.requests) == 4)
    process.send_signal(signal.SIGINT)
    assert "Interrupted" in process.communicate()[1] and process.returncode == 130
    assert sum(map(is_shard_download, proxy.requests)) == 4
    proxy.fault = None
    assert shardtool.stage(remote, to=tmp_path / "local").fetched_shards == 4
    assert not list((tmp_path / "local").rglob("*.partial"))


def test_a_busy_server_is_outwaited_and_the_copy_of_a_manifest_serves_only_if_accepted(flaky, remote, tmp_path):
    def stage(**options):
        return shardtool.stage(remote, to=tmp_path / "local", **options).shards == 4

    def reader(**options):
        return shardtool.Reader(remote, local=tmp_path / "local", batch_size=1, **options).total_samples == 29

    for command in stage, reader:
        flaky.requests, flaky.fault = [], lambda request: SLOW_DOWN if len(flaky.requests) < 5 else None
        assert command() and flaky.requests[-1].fault is None
        flaky.fault = lambda request: ACCESS_DENIED
        with pytest.raises(shardtool.Error, match=r'Access was denied.*accept=\["local-copy"\]'):
            command()
        assert command(accept=["local-copy"])


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    """A dataset of one shard, with its staged copy `whole` beside it."""
    folder = tmp_path_factory.mktemp("large")
    source = write_tar(folder / "a.tar", [(f"{n}.bin", os.urandom(2**20 - 512)) for n in range(24)])
    shardtool.stage(shardtool.reshard(source, folder / "even", world_size=1).manifest, to=folder / "whole")
    return folder / "even"


@pytest.fixture(scope="module")
def bucket(even, s3_server):
    url = s3_server.new_bucket()
    s3_server.upload(even, url)
    return url


class TestAHalfFetchedShard:
    SIZE = 24 * 2**20

    @pytest.fixture
    def manifest(self, even, monkeypatch):
        monkeypatch.setattr(transfer, "_RANGE_BYTES", self.SIZE // 4)
        return even / "manifest.json"

    def stop_half_way(self, manifest, local, number, send=lambda number: os.killpg(0, number)):
        write_at, megabytes = LocalUpload.write_at, itertools.count(1)

        def write_and_stop(*arguments):
            write_at(*arguments)
            if next(megabytes) == 13:
                send(number)
                time.sleep(0.5)  # for the main thread to hear of it

        def stage():
            LocalUpload.write_at = write_and_stop
            return shardtool.stage(manifest, to=local)

        Forked(stage).outcome()
        (partial,) = local.glob("shards/.*.raw.partial")
        return partial

    @pytest.mark.parametrize("prune", [False, True])
    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
    def test_is_mostly_kept(self, even, manifest, tmp_path, number, prune):
        self.stop_half_way(manifest, tmp_path / "local", number)
        assert 0 < shardtool.stage(manifest, to=tmp_path / "local", prune=prune).fetched_bytes < 0.55 * self.SIZE
        assert tree(tmp_path / "local") == tree(even.with_name("whole"))

    def test_is_left_by_a_ctrl_c_that_does_not_wake_the_main_thread(self, manifest, tmp_path):
        """`raise_signal` sends it to the calling thread alone."""
        self.stop_half_way(manifest, tmp_path / "local", signal.SIGINT, send=signal.raise_signal)
        assert not list(tmp_path.glob("local/shards/*.idx"))

    @pytest.mark.parametrize("prune", [False, True])
    def test_is_kept_by_link_if_only_the_manifest_is_local(self, manifest, tmp_path, s3, bucket, prune):
        local = tmp_path / "local"
        shardtool.plan(bucket, output=tmp_path / "plan.json", world_size=1)
        self.stop_half_way(manifest, local, signal.SIGKILL)
        staged = shardtool.stage(tmp_path / "plan.json", to=local, link=True, prune=prune)
        assert 0 < staged.fetched_bytes < 0.55 * self.SIZE
        assert shardtool.verify(tmp_path / "plan.json", local=local).problems == []

    def test_is_removed_once_the_shard_is_linked(self, manifest, tmp_path):
        partial = self.stop_half_way(manifest, tmp_path / "local", signal.SIGKILL)
        assert shardtool.stage(manifest, to=tmp_path / "local", link=True).linked_shards == 1
        assert not partial.exists()

    @pytest.mark.parametrize("offset", [5, 2 * SIZE])
    def test_is_fetched_again_if_it_was_damaged(self, manifest, tmp_path, offset):
        with self.stop_half_way(manifest, tmp_path / "local", signal.SIGKILL).open("r+b") as file:
            file.seek(offset)
            file.write(b"damage" * 400_000)
        assert shardtool.stage(manifest, to=tmp_path / "local").fetched_bytes > self.SIZE
        assert shardtool.verify(manifest, local=tmp_path / "local").problems == []
