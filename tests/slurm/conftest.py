"""A real SLURM of three nodes, each with its own host name and disk. `make test-slurm` gives it its namespaces."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.adapters.job import ROOT

NODES = ["n0", "n1", "n2"]
_SETTINGS = """
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
MessageTimeout=60
GresTypes=gpu
NodeName=n[0-2] NodeAddr=127.0.0.1,127.0.0.1,127.0.0.1 Port=[17001-17003] CPUs=32 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.disk = folder / "disk"  # On each node, this path leads to that node's own folder.
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": path, "PYTHONPATH": str(ROOT)}
        self.environment["SLURM_KILL_BAD_EXIT"] = "1"
        self.daemons = []

    def disk_of(self, node):
        return self.folder / f"disk-{NODES[node]}"

    def run(self, *command, cwd=None):
        done = subprocess.run(list(map(str, command)), env=self.environment, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def submit(self, *arguments, cwd):
        """Runs a batch job to its end. `sbatch --wait` would look only every half minute."""
        job = self.run("sbatch", "--parsable", *arguments, cwd=cwd).strip()
        self._wait_until(lambda: not self.run("squeue", "--noheader"))
        assert "JobState=COMPLETED" in self.run("scontrol", "show", "job", job), (cwd / f"slurm-{job}.out").read_text()

    def start(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "hosts").write_text(f"127.0.0.1 localhost head {' '.join(NODES)}\n::ffff:127.0.0.1 loopback\n")
        (folder / "munge.key").write_bytes(os.urandom(64))
        for each in self.disk, *map(self.disk_of, range(len(NODES))):
            each.mkdir()
        socket.sethostname("head")
        self.run("mount", "--bind", folder / "hosts", "/etc/hosts")
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or name look-ups find no IPv4 to be set up

        files = {"socket": "munge.sock", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        self._daemon("munged", "-F", "-f", *(f"--{option}={folder / name}" for option, name in files.items()))
        self._wait_until((folder / "munge.sock").exists)
        self._daemon("slurmctld", "-D", "-c")
        for number, node in enumerate(NODES):
            script = 'hostname "$0" && mount --bind "$1" "$2" && exec slurmd -D -N "$0"'
            self._daemon("unshare", "--mount", "--uts", "sh", "-c", script, node, self.disk_of(number), self.disk)
        self._wait_until(lambda: self.run("sinfo", "--noheader", "--format=%D %t").split() == ["3", "idle"])

    def _daemon(self, *command):
        with (self.folder / "daemons.log").open("a") as log:
            self.daemons.append(subprocess.Popen(list(map(str, command)), env=self.environment, stdout=log, stderr=log))

    def _wait_until(self, is_ready):
        while not is_ready():
            assert all(each.poll() is None for each in self.daemons), (self.folder / "daemons.log").read_text()
            time.sleep(0.2)


@pytest.fixture(scope="session")
def slurm(tmp_path_factory):
    if os.getppid() != 1:
        pytest.fail("These tests change the host name and /etc/hosts. Run `make test-slurm`, which isolates them.")
    cluster = Slurm(tmp_path_factory.mktemp("slurm"))
    try:
        cluster.start()
        yield cluster
    finally:
        for daemon in cluster.daemons:
            daemon.kill()
