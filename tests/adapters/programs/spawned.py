"""A launcher's task starts two processes of its own, which inherit its variables."""

import os
import sys

import torch
import torch.distributed as dist

import shardtool
from shardtool.adapters.webdataset import as_pipeline
from tests.adapters.job import Job, refusal
from tests.support.data import id_of, ids_of

SLURM = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0", "SLURM_STEP_TASKS_PER_NODE": "1"}
MPI = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GROUP_RANK": "0"}
OUTER = {
    "srun": SLURM,
    "mpirun": MPI,
    "torchrun": TORCHRUN,
    "left over": {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0"},
    "JobSet": {"JOB_COMPLETION_INDEX": "0"},
}


def under(variables, action):
    os.environ.update(variables)
    try:
        return action()
    finally:
        for name in variables:
            del os.environ[name]


def through_spawned_worker(reader):
    loader = torch.utils.data.DataLoader(as_pipeline(reader), None, num_workers=1, multiprocessing_context="spawn")
    return list(map(id_of, loader))


def work(rank, job, used_before):
    results = {"no group": under(SLURM, lambda: refusal(lambda: len(job.reader())))}
    dist.init_process_group("gloo", init_method=f"file://{job.folder}/store", rank=rank, world_size=2)
    for name, variables in OUTER.items():
        results[name] = under(variables, lambda: ids_of(shardtool.Loader(job.reader(), collate_fn=list)))
    results["used before"] = under(SLURM, lambda: ids_of(used_before))
    results["worker"] = under(SLURM, lambda: through_spawned_worker(job.reader()))
    results["smaller group"] = under(
        SLURM | {"SLURM_STEP_TASKS_PER_NODE": "4"}, lambda: refusal(lambda: len(job.reader()))
    )
    job.report(rank, results)
    dist.destroy_process_group()


if __name__ == "__main__":
    job = Job(sys.argv[1])
    reader = job.reader()
    under(SLURM, lambda: len(reader))
    torch.multiprocessing.spawn(work, (job, reader), nprocs=2)
