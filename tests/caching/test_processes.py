"""Real processes that share a cache, are killed, and lose their store."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import shardtool
from tests.adapters.job import rendezvous
from tests.support import caches
from tests.support.cases import sampled
from tests.support.data import flat, ids_of
from tests.support.proxy import ACCESS_DENIED, INTERNAL_ERROR, SLOW_DOWN, Reset, ShortBody, Stall
from tests.support.waiting import wait_until

HERE = Path(__file__).parent


def start(plan, folder, rank):
    command = [sys.executable, HERE / "reading.py", plan.manifest, folder, rank, plan.world_size]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finished(process):
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return list(map(json.loads, output.splitlines()))


def two_epochs(plan, folder, batch_size=3):
    return [ids_of([*reader, *reader]) for reader in caches.readers(plan, folder, batch_size)]


def shard_requests(proxy):
    return [request for request in proxy.requests if request.method == "GET" and "/shards/" in request.path]


@pytest.mark.slow
def test_ranks_and_their_peers_share_the_smallest_cache(tmp_path):
    dataset = caches.resharded(tmp_path, 20, format="parquet", world_size=2)
    options = {"output": tmp_path / "plan.json", "world_size": 2}
    plan = shardtool.plan(dataset, cache=caches.least_cache(dataset, **options), **options)
    with caches.Watch(tmp_path / "shared", children=True) as watch:
        processes = [start(plan, tmp_path / "shared", rank) for rank in (0, 1, 0, 1)]
        assert list(map(finished, processes)) == 2 * two_epochs(plan, tmp_path)
    assert 0 < watch.peak <= plan.cache_bytes


@pytest.fixture(scope="module")
def uploaded():
    """Datasets in the store, by their number of shards."""
    return {}


@pytest.fixture
def remote(tmp_path, s3, uploaded):
    def planned(shards, **options):
        if shards not in uploaded:
            uploaded[shards] = caches.resharded(tmp_path, shards, dst=f"{s3.new_bucket()}/even", width=2000)
        return caches.planned(tmp_path, uploaded[shards], **options)

    return planned


@pytest.mark.slow
def test_a_reader_that_is_killed_in_mid_fetch_leaves_nothing_to_clean_up(tmp_path, remote, proxy):
    plan = remote(12)
    expected = two_epochs(plan, tmp_path)[0]
    caches.settle()
    proxy.fault = lambda request: Stall(after=5000) if request.method == "GET" else None
    local = tmp_path / "shared/node-0"
    with caches.Watch(local, children=True) as watch, ThreadPoolExecutor() as background:
        victim = start(plan, local, 0)
        wait_until(lambda: victim.poll() is not None or list(local.glob("cache/*/.*raw.partial")))
        assert victim.poll() is None
        proxy.fault = None
        survivor = background.submit(two_epochs, plan, local.parent)
        victim.kill()
        victim.communicate()
        assert survivor.result() == [expected]
        caches.settle()
    assert watch.peak <= plan.cache_bytes
    assert not [path for path in local.glob("cache/*/*") if "partial" in path.name or "room" in path.name]


@sampled("fault", [SLOW_DOWN, INTERNAL_ERROR, Reset(after=3000), ShortBody(after=3000)], one_in=2, ids=repr)
def test_passing_faults_of_the_store_do_not_reach_the_training_loop(tmp_path, remote, proxy, fault):
    plan = remote(8, share=0.7)
    seen = Counter()

    def every_first_attempt(request):
        seen[request.method, request.path] += 1
        return fault if request.method == "GET" and seen[request.method, request.path] == 1 else None

    proxy.fault = every_first_attempt
    assert sorted(flat(ids_of(caches.readers(plan, tmp_path, 4)[0]))) == list(range(64))
    assert sum(bool(request.fault) for request in proxy.requests) == 2 * 8  # each shard and its origins


@pytest.mark.parametrize("fault", [INTERNAL_ERROR, ACCESS_DENIED], ids=repr)
def test_a_store_that_stays_down_is_an_error_that_names_the_shard(tmp_path, remote, proxy, monkeypatch, fault):
    monkeypatch.setenv("SHARDTOOL_ATTEMPTS", "2")
    (reader,) = caches.readers(remote(12), tmp_path, 4)
    batches = iter(reader)
    read = [next(batches) for _ in range(3)]
    proxy.fault = lambda request: fault
    with pytest.raises(shardtool.Error, match=r"cannot be fetched.*shards/shard-\d+\.jsonl"):
        read.extend(batches)
    proxy.fault = None
    reader.load_state_dict(reader.state_dict())
    assert sorted(flat(ids_of([*read, *reader]))) == list(range(96))


ONE_BATCH = """
import gc, sys, weakref
import shardtool
from shardtool.cache import prefetch

prefetch._SECONDS_TO_FINISH = 3600
batches = iter(shardtool.Reader(sys.argv[1], local=sys.argv[2], batch_size=1, shuffle=False))
print(len(next(batches)))
prefetchers = [each for each in gc.get_objects() if type(each) is prefetch.Prefetcher]
# s3fs closes its connections in such a finalizer.
weakref.finalize(sys, lambda: print(sum(len(each._running) for each in prefetchers), "running"))
"""


def test_a_program_that_ends_does_not_wait_for_the_shards_that_it_would_read_next(tmp_path, remote, proxy, monkeypatch):
    plan = remote(12)
    monkeypatch.setenv("SHARDTOOL_ATTEMPTS", "1000")
    is_prefetching = threading.Event()

    def only_the_first_shard(request):
        if re.search(r"/shard-0*[1-9]", request.path):
            is_prefetching.set()
            return SLOW_DOWN
        if "/shard-" in request.path and not is_prefetching.is_set():
            return SLOW_DOWN  # so that the program cannot end before it has asked for another
        return None

    proxy.fault = only_the_first_shard
    command = [sys.executable, "-c", ONE_BATCH, plan.manifest, tmp_path / "local"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "1\n0 running\n", "")
    assert not [path for path in tmp_path.glob("local/cache/*/*") if "partial" in path.name or "room" in path.name]


@pytest.mark.slow
@pytest.mark.frameworks
def test_two_nodes_train_from_s3_are_killed_and_resume_on_empty_disks(tmp_path, remote, proxy):
    pytest.importorskip("torch")
    plan = remote(48, nodes=2)

    def launch(fatal_step):
        shared = {**os.environ, **rendezvous(), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
        command = [sys.executable, str(HERE / "training.py"), plan.manifest, str(tmp_path), str(fatal_step)]
        nodes = [{**shared, "RANK": str(node), "GROUP_RANK": str(node)} for node in range(2)]
        return [each.wait() for each in [subprocess.Popen(command, env=env, start_new_session=True) for env in nodes]]

    with caches.Watch(tmp_path / "disk-0", children=True) as watch:
        assert launch(61) == [-9, -9]
    for node in range(2):
        shutil.rmtree(tmp_path / f"disk-{node}")
    proxy.requests.clear()
    assert launch(0) == [0, 0]
    assert 0 < watch.peak <= plan.cache_bytes
    # A quarter of the second epoch had been read. Each node also fetches a block of the third.
    assert len(shard_requests(proxy)) <= 48 - 12 + 2 * plan.block_shards[0]
    seen = [list(map(json.loads, (tmp_path / f"seen-{node}.jsonl").read_text().splitlines())) for node in range(2)]
    assert seen == two_epochs(plan, tmp_path, 4)
