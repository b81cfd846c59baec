"""macOS cannot be run here. This takes away what only Linux has, and leaves the 256 open files that macOS allows."""

import subprocess
import sys

import pytest

from tests.support.data import make_source

WITHOUT_LINUX = """
import ctypes, fcntl, os, resource, sys
import numpy, pyarrow

for module, prefixes in (os, ("posix_fa", "sched_", "O_TMPFILE", "O_PATH", "fdatasync")), (fcntl, ("F_OFD_", "fcntl")):
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
look_up = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda library, name: look_up(
    library, "absent" if name in ("process_vm_writev", "sync_file_range") else name
)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

import shardtool
from shardtool.reader.memory import can_probe

assert not can_probe()
shardtool.reshard("raw", "ready", world_size=1, shards=300, jobs=1)
shardtool.stage("ready", to="staged")
shardtool.plan("ready", output="cached.json", nodes=1, cache="1GB")
for manifest, folder in ("ready", "staged"), ("cached.json", "cache"):
    batches = shardtool.Reader(manifest, local=folder, batch_size=400)
    assert sorted(int(sample["id"]) for batch in batches for sample in batch) == list(range(600))
    assert not shardtool.verify(manifest, local=folder).problems and shardtool.inspect(folder).staging
"""


@pytest.mark.slow
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_the_main_job_needs_nothing_that_only_linux_has(tmp_path, format):
    make_source(tmp_path / "raw", [300, 300], format)
    subprocess.run([sys.executable, "-c", WITHOUT_LINUX], cwd=tmp_path, check=True)
