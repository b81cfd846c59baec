"""Each training example runs on two processes, and its model learns."""

import math
import os
import re
import sys
from pathlib import Path

import pytest

import shardtool
from tests.adapters.job import ROOT, rank_environments, rendezvous, run_all
from tests.support.ray import INIT_OPTIONS, loopback_environment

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


def on_two_ranks(example, *arguments, cwd):
    command = [sys.executable, EXAMPLES / example, *arguments]
    return run_all([(command, environment) for environment in rank_environments(2)], cwd)


def after(preparation, example):
    """A command that runs the example in a process that has first run `preparation`."""
    run = f"import runpy; runpy.run_path({str(EXAMPLES / example)!r}, run_name='__main__')"
    return [sys.executable, "-c", f"{preparation}; {run}"]


def has_learned(output):
    return min(map(float, re.findall(r"loss (\d+\.\d+)", output))) < GUESSING / 2


def test_no_torch(data):
    assert has_learned(run_all([([*after("import sys; sys.modules['torch'] = None", "no_torch.py"), *data], None)]))


@pytest.mark.slow
@pytest.mark.frameworks
def test_ddp_resumes_to_the_same_weights(data, tmp_path):
    torch = pytest.importorskip("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    command = [*torchrun, "--master-port", rendezvous()["MASTER_PORT"], EXAMPLES / "train_ddp.py", *data]
    assert has_learned(run_all([([*command, "--checkpoint", "unbroken.pt"], None)], tmp_path))

    on_two_ranks("train_ddp.py", *data, "--epochs", 2, cwd=tmp_path)  # its last checkpoint is mid-epoch
    assert "epoch 0" not in on_two_ranks("train_ddp.py", *data, "--workers", 0, cwd=tmp_path)
    unbroken, resumed = (torch.load(tmp_path / name) for name in ("unbroken.pt", "checkpoint.pt"))
    assert resumed["data"] == unbroken["data"]
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("example", "library"), [("train_trainer.py", "transformers"), ("train_accelerate.py", "accelerate")]
)
def test_hugging_face(data, tmp_path, example, library):
    pytest.importorskip(library)
    assert has_learned(on_two_ranks(example, *data, cwd=tmp_path))


@pytest.mark.slow
@pytest.mark.frameworks
def test_ddp_leaves_no_thread_of_its_group_that_could_abort_it_at_exit(data, tmp_path):
    pytest.importorskip("torch")
    names = "[open(path).read() for path in glob.glob('/proc/self/task/*/comm')]"
    watch = f"import atexit, glob, sys; sys.path.append({str(EXAMPLES)!r}); atexit.register(lambda: print({names}))"
    command = [*after(watch, "train_ddp.py"), *data, "--epochs", 1, "--batch-size", 256]
    threads = run_all([(command, environment) for environment in rank_environments(2)], tmp_path).splitlines()[-1]
    assert "python" in threads and "gloo" not in threads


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
@pytest.mark.parametrize("example", ["train_lightning.py", "train_fabric.py"])
def test_lightning(data, tmp_path, example):
    pytest.importorskip("lightning")
    command = [sys.executable, EXAMPLES / example, *data]
    assert has_learned(run_all([(command, {**os.environ, **rendezvous()})], tmp_path))


@pytest.mark.slow
@pytest.mark.frameworks
def test_ray_train(data, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("ray")
    start = f"import ray; ray.init(**{INIT_OPTIONS}, num_cpus=2, object_store_memory=80 * 2**20)"
    command = [*after(start, "train_ray.py"), data[0], tmp_path / "unstaged"]
    assert has_learned(run_all([(command, loopback_environment(tmp_path))], tmp_path))
