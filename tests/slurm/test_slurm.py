"""Under a real SLURM, each rank trains on its own samples, from its own node's disk."""

import json
import shutil
import sys

import pytest

import shardtool
from tests.adapters.job import BATCH_SIZE, ROOT, SAMPLES, Job
from tests.support.cluster import Cluster
from tests.support.data import flat, ids_of, make_source

TRAIN = 'tests/slurm/train.py "$1" "$2"'
TORCHRUN = 'torchrun --nnodes 3 --node-rank "$SLURM_NODEID" --nproc-per-node 2 --master-addr n0'
MPIRUN = "mpirun --allow-run-as-root --bind-to none --mca oob_tcp_if_include lo -x PYTHONPATH"
LAUNCHES = {
    "srun python": (3, f"srun --ntasks-per-node 2 python {TRAIN}"),
    "srun python, cyclic": (3, f"srun --ntasks 6 --distribution cyclic python {TRAIN}"),
    "srun torchrun": (3, f"srun --ntasks 3 --ntasks-per-node 1 bash -c '{TORCHRUN} {TRAIN}' - \"$@\""),
    "srun mp.spawn": (3, f"srun --ntasks 3 --ntasks-per-node 1 python {TRAIN} 2"),
    "srun mp.spawn, one node": (1, f"srun --ntasks 1 --ntasks-per-node 1 python {TRAIN} 2"),
    "mpirun": (3, f"{MPIRUN} --map-by ppr:2:node python {TRAIN}"),
    "mpirun mp.spawn, one node": (1, f"{MPIRUN} -np 1 python {TRAIN} 2"),
}
RECORDING_MODEL = """
import json, os
import plain_lm

class TinyLM(plain_lm.TinyLM):
    def forward(self, input_ids):
        if self.training:
            with open(f"rank-{os.environ['RANK']}.jsonl", "a") as file:
                print(json.dumps(input_ids.tolist()), file=file)
        return super().forward(input_ids)
"""


@pytest.mark.parametrize("launch", LAUNCHES)
def test_each_rank_trains_on_its_own_samples(slurm, tmp_path, launch):
    nodes, command = LAUNCHES[launch]
    job, disk = Job(tmp_path), slurm.disk / tmp_path.name
    shardtool.reshard(make_source(tmp_path / "raw", [SAMPLES]), tmp_path / "even", nodes=nodes, ranks_per_node=2)
    stage = 'srun --ntasks $SLURM_NNODES --ntasks-per-node 1 shardtool stage "$1/even/manifest.json" --to "$2"'
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\nset -e\ncd {ROOT}\n{stage}\n{command}\n")
    slurm.submit(f"--nodes={nodes}", "--ntasks-per-node=2", "job.sh", tmp_path, disk, cwd=tmp_path)

    expected = list(map(ids_of, Cluster(job.manifest, tmp_path / "expected").readers(BATCH_SIZE)))
    assert sorted(flat(flat(expected))) == list(range(SAMPLES))
    reports = job.reports(2 * nodes)
    for node in range(nodes):
        assert [each["seen"] for each in reports if each["host"] == f"n{node}"] == expected[2 * node : 2 * node + 2]
        markers = (slurm.disk_of(node) / tmp_path.name).glob("manifests/*.node-*")
        assert [marker.suffix for marker in markers] == [f".node-{node}"]


def test_the_example_trains_on_each_sample_once_an_epoch(slurm, tmp_path):
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (examples / "tiny_lm.py").rename(examples / "plain_lm.py")
    (examples / "tiny_lm.py").write_text(RECORDING_MODEL)
    slurm.run(sys.executable, examples / "make_tokens.py", tmp_path / "raw")
    manifest = shardtool.reshard(tmp_path / "raw", tmp_path / "even", nodes=2, ranks_per_node=2).manifest
    smaller = "--nodes=2", "--gpus-per-node=2"
    slurm.submit(*smaller, "examples/slurm.sbatch", manifest, slurm.disk / "example", cwd=tmp_path)

    for rank, reader in enumerate(Cluster(manifest, tmp_path / "expected").readers(16)):
        expected = [[sample["input_ids"] for sample in batch] for _ in range(3) for batch in reader]
        assert list(map(json.loads, (tmp_path / f"rank-{rank}.jsonl").read_text().splitlines())) == expected
