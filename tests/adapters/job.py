"""A small staged dataset, and programs that run on it in several processes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import shardtool
from tests.adapters.fork_server import ROOT, TORCH, run_forked, starting_quickly
from tests.support.data import ids_of, make_source

SAMPLES = 41  # Two ranks have 21 and 20, so in batches of 4 a padded last batch would be all padding.
BATCH_SIZE = 4
STEPS = 6  # on two ranks
STARTS = {"unbroken": 0, "mid-epoch": 2, "epoch end": STEPS, "twice": STEPS + 3}  # the steps taken before each run


class Job:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.manifest = self.folder / "even" / "manifest.json"
        self.local = self.folder / "local"

    @classmethod
    def create(cls, folder, world_size=2, samples=SAMPLES, format="parquet", seed=0, stage=True):
        job = cls(folder)
        source = make_source(job.folder / "raw", [samples], format)
        shardtool.reshard(source, job.folder / "even", world_size=world_size, seed=seed, jobs=1)
        if stage:
            shardtool.stage(job.manifest, to=job.local)
        return job

    def reader(self, batch_size=BATCH_SIZE, **options):
        return shardtool.Reader(self.manifest, local=self.local, batch_size=batch_size, **options)

    def expected(self, rank=0, epochs=2, **options):
        """The ids of each batch of an unbroken run."""
        reader = self.reader(local_rank=rank, **options)
        return ids_of(reader.batch(epoch, step) for epoch in range(epochs) for step in range(len(reader)))

    def report(self, rank, results):
        (self.folder / f"rank-{rank}.json").write_text(json.dumps(results))

    def reports(self, ranks=2):
        return [json.loads((self.folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]

    def command(self, program):
        return [sys.executable, "-m", f"tests.adapters.programs.{program}", self.folder]

    def launch(self, program, ranks=2, imports=TORCH):
        """Each rank's report."""
        run_forked([(self.command(program), environment) for environment in rank_environments(ranks)], imports)
        return self.reports(ranks)


def rendezvous():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}


def rank_environments(ranks):
    """What torchrun would set, without the seconds that it takes to import."""
    shared = {**os.environ, **rendezvous(), "WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def run_all(launches, cwd=ROOT):
    """Runs (command, environment) pairs side by side as new programs, and returns the first one's output."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    processes = [
        subprocess.Popen(list(map(str, command)), env=starting_quickly(env), cwd=cwd, **options)
        for command, env in launches
    ]
    try:
        outputs = [process.communicate()[0] for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    assert not any(process.returncode for process in processes), "\n".join(output[-4000:] for output in outputs)
    return outputs[0]


def refusal(action):
    """The message with which `action` is refused, or None."""
    try:
        action()
    except shardtool.Error as error:
        return str(error)
    return None
