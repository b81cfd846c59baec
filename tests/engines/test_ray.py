"""The Ray engine, on a real Ray on loopback and against S3."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pyarrow as pa
import pytest

import shardtool
from tests.annotating.support import samples
from tests.support import tokenizers
from tests.support.command_line import SHARDTOOL, run, run_json
from tests.support.data import contents, make_source, write_table
from tests.support.proxy import S3Error
from tests.support.ray import INIT_OPTIONS, loopback_environment, usage_reports

pytestmark = [
    pytest.mark.frameworks,
    # Not imported here: Ray reads its settings on import, so only processes with the loopback environment may.
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed"),
]

HEAD = f"""
import sys, ray
print(ray.init(num_cpus=2, **{INIT_OPTIONS}).address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


class Head:
    def __init__(self, process, folder):
        self.address = process.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:")
        self._process, self._folder = psutil.Process(process.pid), folder

    @property
    def environment(self):
        """For a driver. It has the test's S3 settings, which the cluster was started without."""
        return {**loopback_environment(self._folder), "RAY_ADDRESS": self.address}

    def kill_busy_workers(self):
        killed = 0
        for child in self._process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "".join(child.cmdline()).startswith("ray::") and "_run" in "".join(child.cmdline()):
                    child.kill()
                    killed += 1
        return killed

    def python(self, script, *arguments):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


@pytest.fixture(scope="module")
def head(tmp_path_factory, s3_server):
    folder = tmp_path_factory.mktemp("ray")
    environment = {**loopback_environment(folder), **s3_server.environment}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HEAD], env=environment, **pipes) as process:
        yield Head(process, folder)
    assert usage_reports == []


@pytest.fixture
def job(s3, tmp_path):
    """The arguments of a reshard within S3, and what the local engine makes of the same source."""
    bucket = s3.new_bucket()
    s3.upload(make_source(tmp_path / "raw", format="tar"), f"{bucket}/raw")
    shardtool.reshard(f"{bucket}/raw", tmp_path / "expected", nodes=2, shards=12, jobs=1)
    arguments = ["reshard", f"{bucket}/raw", f"{bucket}/even", "--nodes", "2", "--shards", "12", "--engine", "ray"]
    arguments += ["--spill", f"{bucket}/spill", "--memory", "1MB"]
    return bucket, arguments, contents(tmp_path / "expected")


def is_shard_upload(request):
    return request.method == "PUT" and "/shards/" in request.path


@pytest.mark.slow
def test_ray_is_started_and_writes_the_same_bytes_as_the_local_engine(s3, job, tmp_path):
    bucket, arguments, expected = job
    done = run(*arguments, "--json", "--jobs", 2, env=loopback_environment(tmp_path))
    assert json.loads(done.stdout)["rounds"] == 2
    assert "Warning" not in done.stderr
    assert s3.contents(f"{bucket}/even") == expected
    assert s3.contents(f"{bucket}/spill") == {}
    assert usage_reports == []


def test_grouped_tables_come_out_the_same_on_a_joined_cluster(head, tmp_path):
    for part in range(3):
        ids = range(part * 2000, (part + 1) * 2000)
        write_table(tmp_path / "raw" / f"{part}.parquet", {"id": ids, "user": [n % 97 for n in ids]})
    shardtool.reshard(tmp_path / "raw", tmp_path / "local", world_size=4, group_by="user", order_by="id", jobs=1)
    arguments = ("--world-size", 4, "--group-by", "user", "--order-by", "id", "--engine", "ray")
    run("reshard", "raw", "ray", *arguments, env=head.environment, cwd=tmp_path)
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")


def test_annotations_come_out_the_same_on_a_joined_cluster(head, tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw"), tmp_path / "local", world_size=4, jobs=1)
    shutil.copytree(tmp_path / "local", tmp_path / "ray")
    write_table(tmp_path / "t.parquet", {"id": range(1003), "a": range(1003)})
    (tmp_path / "mine.py").write_text("def f(sample): return {'b': -sample['a']}")
    for engine in ("local", "ray"):
        arguments = ("--join", "t.parquet", "--on", "id", "--map", "mine:f", "--engine", engine, "--jobs", 2)
        run("annotate", engine, *arguments, env=head.environment, cwd=tmp_path)
    assert samples(tmp_path / "ray") == samples(tmp_path / "local")
    assert all(each["b"] == -each["id"] for each in samples(tmp_path / "ray"))


def test_operations_come_out_the_same_on_a_cluster_that_lacks_the_users_files(head, tmp_path):
    tokenizers.bytewise(tmp_path / "tokenizer")
    write_table(tmp_path / "raw/a.jsonl", {"text": [f"{n} " * (n % 30) for n in range(2000)]})
    (tmp_path / "clean.py").write_text("def keep(sample):\n    return sample if '7' in sample['text'] else None\n")
    steps = "--map", "clean:keep", "--split", "a=0.5,b=0.5", "--tokenizer", "tokenizer", "--pack", 64
    for engine in "local", "ray":
        run("reshard", "raw", engine, "--world-size", 2, *steps, "--engine", engine, env=head.environment, cwd=tmp_path)
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")


def test_inspect_finds_the_same_as_the_local_engine(head, s3, job):
    bucket, _, _ = job
    s3.client.put_object(Bucket=bucket[5:], Key="raw/part-9.tar", Body=s3.contents(bucket)["raw/part-0.tar"][:5000])
    on_ray = run_json("inspect", f"{bucket}/raw", "--engine", "ray", env=head.environment)
    assert on_ray == run_json("inspect", f"{bucket}/raw")
    assert "part-9.tar" in str(on_ray["problems"])


def test_plan_scans_the_same_as_the_local_engine(head, job, tmp_path):
    bucket, _, _ = job
    for engine in "local", "ray":
        arguments = "-o", tmp_path / f"{engine}.json", "--nodes", 2, "--columns", "id", "--where", "id < 500"
        run("plan", f"{bucket}/raw", *arguments, "--engine", engine, env=head.environment)
    assert (tmp_path / "ray.json").read_bytes() == (tmp_path / "local.json").read_bytes()


def test_a_killed_workers_task_is_retried(head, s3, job, proxy):
    bucket, arguments, expected = job
    killed = []

    def kill_once(request):
        if is_shard_upload(request) and not killed:
            killed.append(head.kill_busy_workers())

    proxy.fault = kill_once  # only a worker that was given the driver's endpoint comes this way
    assert run_json(*arguments, env=head.environment)["samples"] == 1003, "Ray's own report must not spoil the JSON"
    assert killed[0] >= 1
    assert s3.contents(f"{bucket}/even") == expected
    assert s3.open_uploads(bucket) == []


def test_a_killed_driver_resumes(head, s3, job, proxy):
    bucket, arguments, expected = job

    def kill_driver(request):
        if is_shard_upload(request) and sum(map(is_shard_upload, proxy.requests)) > 6:
            driver.kill()
            return S3Error(403, "AccessDenied")
        return None

    proxy.fault = kill_driver
    with subprocess.Popen([*SHARDTOOL, *arguments], env=head.environment, stderr=subprocess.DEVNULL) as driver:
        assert driver.wait() == -signal.SIGKILL
    assert "index.json" not in s3.contents(f"{bucket}/even")

    proxy.fault, before = None, len(proxy.requests)
    assert run_json(*arguments, env=head.environment)["reused_shards"] >= 5
    assert s3.contents(f"{bucket}/even") == expected
    assert s3.contents(f"{bucket}/spill") == {}
    assert sum(each.response_bytes for each in proxy.requests[before:] if "/raw/" in each.path) < 100_000


def test_a_workers_refusal_reaches_the_user_as_a_sentence(head, tmp_path):
    source = make_source(tmp_path / "raw", format="tar")
    os.truncate(source / "part-2.tar", 5000)
    done = run("reshard", source, tmp_path / "even", "--nodes", 2, "--engine", "ray", expect=1, env=head.environment)
    assert "part-2.tar" in done.stderr
    assert not (tmp_path / "even").exists()


REFUSALS = """
import json, os, shardtool
from shardtool.engines import open_engine

def refusal():
    try:
        with open_engine("ray", None) as engine:
            engine.map(lambda task, report: os._exit(1), [0], print)
    except shardtool.Error as error:
        return str(error)

dying = refusal()
shardtool.__version__ = "0.0.0"
print(json.dumps([dying, refusal()]))
"""


def test_a_task_that_keeps_dying_and_another_version_are_refused(head):
    dying, version = head.python(REFUSALS)
    assert "A Ray worker died 4 times on one task" in dying
    assert f"has shardtool {shardtool.__version__}, but this is shardtool 0.0.0. Install the same" in version


SESSIONS = """
import json, os, ray
from shardtool.engines import open_engine

before = dict(os.environ)
with open_engine("ray", None) as engine:
    joined = [ray.get_runtime_context().gcs_address, engine.jobs, os.environ["HOME"] == before["HOME"]]
was_closed = not ray.is_initialized()
ray.init(log_to_driver=False)
job = ray.get_runtime_context().get_job_id()
with open_engine("ray", 3) as engine:
    pass
is_same = ray.is_initialized() and ray.get_runtime_context().get_job_id() == job
print(json.dumps([joined, was_closed, engine.jobs, is_same]))
"""


def test_a_cluster_is_joined_as_it_is_and_the_callers_session_is_left_running(head):
    assert head.python(SESSIONS) == [[head.address, 2, True], True, 3, True]


ONE_FAILS = """
import json, os, pathlib, sys, time, shardtool
from shardtool.engines import open_engine

path = pathlib.Path(sys.argv[1])

def work(fails, report):
    if not fails:
        path.write_text(str(os.getpid()))
        time.sleep(600)
    while not path.exists():
        time.sleep(0.01)
    raise shardtool.Error("refused")

try:
    with open_engine("ray", 2) as engine:
        try:
            engine.map(work, [False, True], print)
        finally:
            status = pathlib.Path("/proc", pathlib.Path(sys.argv[1]).read_text(), "cmdline")
            running = status.exists() and b"_run" in status.read_bytes()
except shardtool.Error as error:
    print(json.dumps([str(error), running]))
"""


def test_a_failure_stops_the_other_tasks_before_the_caller_cleans_up(head, tmp_path):
    assert head.python(ONE_FAILS, tmp_path / "pid") == ["refused", False]


def test_an_address_where_nothing_listens_is_refused(tmp_path):
    source = make_source(tmp_path / "raw")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        environment = {**loopback_environment(tmp_path), "RAY_ADDRESS": address}
        done = run("inspect", source, "--engine", "ray", expect=1, env=environment)
    assert f"Cannot join Ray at {address}" in done.stderr


WATCHED_DRIVER = """
import json, socket, sys, tracemalloc
import cloudpickle, pyarrow, ray, shardtool
from shardtool.engines.ray import RayEngine

ray.init(log_to_driver=False)  # joins RAY_ADDRESS, and all three runs use this session
traffic = [0]
real_map, receive, send = RayEngine.map, socket.socket.recv_into, socket.socket.sendall

def count(size):
    traffic[0] += size
    return size

def watched_map(engine, function, tasks, report):
    results = real_map(engine, function, tasks, report)
    count(len(cloudpickle.dumps((function, tasks, results))))
    return results

RayEngine.map = watched_map
socket.socket.recv_into = lambda *arguments: count(receive(*arguments))
socket.socket.sendall = lambda self, data: (count(len(data)), send(self, data))[1]

measured = []
for source in sys.argv[1:]:
    traffic[0] = 0
    if measured:  # the first run is for the imports
        tracemalloc.start()
    shardtool.reshard(source, source + "-even", world_size=4, engine="ray", overwrite=True)
    held = tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory()
    measured.append({"traffic": traffic[0], "memory": held})
    tracemalloc.stop()
print(json.dumps(measured[1:]))
"""


def test_the_driver_sees_no_samples_and_its_memory_does_not_grow_with_them(head, s3, tmp_path):
    bucket = s3.new_bucket()
    for name, rows in (("few", 500), ("many", 500_000)):
        for part in range(2):
            write_arrow(tmp_path / name / f"{part}.arrow", rows, first=part * rows)
        s3.upload(tmp_path / name, f"{bucket}/{name}")
    few, many = head.python(WATCHED_DRIVER, f"{bucket}/few", f"{bucket}/few", f"{bucket}/many")
    # A million more samples, of 8 bytes each.
    assert 0 < many["traffic"] < few["traffic"] + 300_000
    assert 0 < many["memory"] < few["memory"] + 500_000


def write_arrow(path, rows, first=0):
    path.parent.mkdir(exist_ok=True)
    table = pa.table({"id": np.arange(first, first + rows)})
    with pa.ipc.new_file(path, table.schema) as file:
        file.write_table(table)
