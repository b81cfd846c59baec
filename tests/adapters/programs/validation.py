"""A masked mean over the first one, two and three processes."""

import sys

import torch
import torch.distributed as dist

import shardtool
from tests.adapters.job import Job


def mean(reader, group):
    totals = torch.zeros(2, dtype=torch.int64)
    for batch in shardtool.Loader(reader, process_group=group):
        real = ~batch["__padding__"]
        totals += torch.stack([(batch["id"][real] ** 2).sum(), real.sum()])
    dist.all_reduce(totals, group=group)
    return totals[0].item() / totals[1].item()


if __name__ == "__main__":
    job = Job(sys.argv[1])
    dist.init_process_group("gloo")
    rank, means = dist.get_rank(), {}
    for size in 1, 2, 3:
        group = dist.new_group(list(range(size)))
        if rank < size:
            means[size] = mean(job.reader(remainder="mask", local_rank=rank, ranks_per_node=size), group)
    job.report(rank, means)
    dist.barrier()
    dist.destroy_process_group()
