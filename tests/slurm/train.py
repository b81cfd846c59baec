"""Trains with DDP, however it was started: train.py FOLDER DISK [PROCESSES_TO_SPAWN]"""

import os
import sys

import torch
import torch.distributed as dist

import shardtool
from tests.adapters.job import BATCH_SIZE, Job
from tests.adapters.programs.plain_loop import Recorder


def variable(*names):
    return int(next(os.environ[name] for name in names if name in os.environ))


def train(child, children):
    job, disk = Job(sys.argv[1]), sys.argv[2]
    rank = variable("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID") * children + child
    size = variable("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS") * children
    dist.init_process_group("gloo", init_method=f"file://{job.folder}/store", rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(Recorder())
    for batch in shardtool.Loader(shardtool.Reader(job.manifest, local=disk, batch_size=BATCH_SIZE)):
        model(batch["id"]).backward()
    job.report(rank, {"host": os.uname().nodename, "seen": model.module.seen})
    dist.barrier()
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[3:]:
        torch.multiprocessing.spawn(train, (int(sys.argv[3]),), nprocs=int(sys.argv[3]))
    else:
        train(0, 1)
