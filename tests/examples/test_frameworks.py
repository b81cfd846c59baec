"""Each training example runs on two processes, and its model learns."""

import math
import os
import re
import sys
from pathlib import Path

import pytest

import shardtool
from tests.adapters.fork_server import HUGGING_FACE, run_forked
from tests.adapters.job import ROOT, STARTS, Job, rank_environments, rendezvous, run_all
from tests.support.ray import loopback_environment

EXAMPLES = ROOT / "examples"
GUESSING = math.log(64)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The manifest and the staged folder."""
    folder = tmp_path_factory.mktemp("corpus")
    run_all([([sys.executable, EXAMPLES / "make_tokens.py", folder / "raw"], None)])
    shardtool.reshard(folder / "raw", folder / "even", world_size=2, jobs=1)
    shardtool.stage(folder / "even" / "manifest.json", to=folder / "local")
    return folder / "even" / "manifest.json", folder / "local"


def on_two_ranks(example, *arguments, **options):
    command = [sys.executable, EXAMPLES / example, *arguments]
    return run_forked([(command, environment) for environment in rank_environments(2)], **options)


def after(preparation, example):
    """A command that runs the example in a process that has first run `preparation`."""
    run = f"import runpy; variables = runpy.run_path({str(EXAMPLES / example)!r}, run_name='__main__')"
    return [sys.executable, "-c", f"import sys; sys.path.append({str(EXAMPLES)!r}); {preparation}; {run}"]


def naming_its_threads(example):
    """A command that runs the example, and at the very end writes the names of its threads into threads-RANK."""
    names = "[open(path).read() for path in glob.glob('/proc/self/task/*/comm')]"
    report = f"atexit.register(lambda: open('threads-' + os.environ.get('RANK', '0'), 'w').write(str({names})))"
    return after(f"import atexit, glob, os; {report}", example)


def ended_its_group(folder, rank=0):
    """A thread of gloo that outlives the program can hang or abort it at exit."""
    threads = (folder / f"threads-{rank}").read_text()
    return "python" in threads and "gloo" not in threads


def has_learned(output):
    return min(map(float, re.findall(r"loss (\d+\.\d+)", output))) < GUESSING / 2


def test_no_torch(data):
    assert has_learned(run_all([([*after("sys.modules['torch'] = None", "no_torch.py"), *data], None)]))


@pytest.mark.slow
@pytest.mark.frameworks
class TestDdp:
    @pytest.fixture(scope="class")
    @classmethod
    def unbroken(cls, data, tmp_path_factory):
        """The folder and the output of a run under torchrun, whose ranks name their threads as they exit."""
        pytest.importorskip("torch")
        folder = tmp_path_factory.mktemp("unbroken")
        rank = naming_its_threads("train_ddp.py")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
        command = [*torchrun, "--master-port", rendezvous()["MASTER_PORT"], "--no-python", *rank, *data]
        return folder, run_forked([(command, None)], cwd=folder)

    def test_it_resumes_to_the_same_weights(self, data, unbroken, tmp_path):
        import torch

        folder, output = unbroken
        assert has_learned(output)
        on_two_ranks("train_ddp.py", *data, "--epochs", 2, cwd=tmp_path)  # its last checkpoint is mid-epoch
        assert "epoch 0" not in on_two_ranks("train_ddp.py", *data, "--workers", 0, cwd=tmp_path)
        whole, resumed = (torch.load(each / "checkpoint.pt") for each in (folder, tmp_path))
        assert resumed["data"] == whole["data"]
        torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=0)

    def test_it_leaves_no_thread_of_its_group_that_could_abort_it_at_exit(self, unbroken):
        assert ended_its_group(unbroken[0], 0) and ended_its_group(unbroken[0], 1)


@pytest.mark.slow
@pytest.mark.frameworks
def test_trainer(data, tmp_path):
    pytest.importorskip("transformers")
    assert has_learned(on_two_ranks("train_trainer.py", *data, imports=HUGGING_FACE, cwd=tmp_path, fresh=1))


@pytest.mark.slow
@pytest.mark.frameworks
def test_accelerate(data, tmp_path):
    pytest.importorskip("accelerate")
    commands = (
        [*naming_its_threads("train_accelerate.py"), *data],
        [sys.executable, EXAMPLES / "train_accelerate.py", *data],
    )
    assert has_learned(run_forked(list(zip(commands, rank_environments(2), strict=True)), cwd=tmp_path, fresh=1))
    assert ended_its_group(tmp_path)


@pytest.mark.slow
@pytest.mark.frameworks
def test_the_commands_of_the_kubernetes_job_stage_and_train_each_pods_share(data, tmp_path):
    yaml = pytest.importorskip("yaml")
    service, job = yaml.safe_load_all((EXAMPLES / "kubernetes_job.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (staging,), (training,) = pod["initContainers"], pod["containers"]
    variables = {each["name"]: each["value"] for each in training["env"]}
    assert variables["MASTER_ADDR"] == f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    assert int(variables["NODES"]) == job["spec"]["completions"] == job["spec"]["parallelism"]

    manifest = shardtool.plan(data[0].parent, output=tmp_path / "two.json", nodes=2).manifest
    variables |= {"MANIFEST": manifest, "NODES": "2", "RANKS_PER_NODE": "1", "CHECKPOINT": str(tmp_path / "saved.pt")}
    shared = {**os.environ, **variables, **rendezvous(), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    pods = [{**shared, "JOB_COMPLETION_INDEX": str(n), "LOCAL": str(tmp_path / f"pod-{n}")} for n in range(2)]

    def expanded(container, pod):
        return [re.sub(r"\$\((\w+)\)", lambda name: pod[name[1]], word) for word in container["command"]]

    run_all([(expanded(staging, each), each) for each in pods])
    assert [[path.suffix for path in tmp_path.glob(f"pod-{n}/manifests/*.node-*")] for n in range(2)] == [
        [".node-0"],
        [".node-1"],
    ]
    assert has_learned(run_all([(expanded(training, each), each) for each in pods]))


@pytest.mark.slow
@pytest.mark.frameworks
def test_lightning(data, tmp_path):
    pytest.importorskip("lightning")
    command = [sys.executable, EXAMPLES / "train_lightning.py", *data]
    assert has_learned(run_all([(command, {**os.environ, **rendezvous()})], tmp_path))


@pytest.mark.slow
@pytest.mark.frameworks
def test_fabric(data, tmp_path):
    pytest.importorskip("lightning")
    command = [*naming_its_threads("train_fabric.py"), *data]
    assert has_learned(run_all([(command, {**os.environ, **rendezvous()})], tmp_path))
    assert ended_its_group(tmp_path)


@pytest.mark.slow
@pytest.mark.frameworks
def test_ray_train_learns_and_workers_that_stage_first_see_the_readers_batches(data, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("ray")
    job = Job.create(tmp_path, stage=False)
    command = [*job.command("ray_jobs"), EXAMPLES / "train_ray.py", data[0], tmp_path / "unstaged"]
    assert has_learned(run_all([(command, loopback_environment(tmp_path) | {"PYTHONPATH": str(ROOT)})], tmp_path))
    for rank, report in enumerate(job.reports()):
        for run in "unbroken", "mid-epoch", "epoch end":
            assert report[run] == job.expected(rank)[STARTS[run] :]
