"""Two jobs on one Ray cluster: a script with its arguments, and then a plain loop whose workers stage first.

python -m tests.adapters.programs.ray_jobs FOLDER SCRIPT ARGUMENT...
"""

import runpy
import sys

import ray
import ray.train
from ray.train.torch import TorchTrainer

import shardtool
from tests.adapters.job import Job
from tests.support.ray import INIT_OPTIONS


def work(config):
    from tests.adapters.programs.plain_loop import unbroken_and_resumed

    job = Job(config["folder"])
    shardtool.stage(job.manifest, to=job.local)
    job.report(ray.train.get_context().get_world_rank(), unbroken_and_resumed(job))


if __name__ == "__main__":
    ray.init(**INIT_OPTIONS, num_cpus=2, object_store_memory=80 * 2**20)
    folder, sys.argv = sys.argv[1], sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
    TorchTrainer(
        work,
        train_loop_config={"folder": folder},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=f"{folder}/results"),
    ).fit()
