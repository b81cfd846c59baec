"""accelerate fills in DeepSpeed's "auto" batch size from a Loader."""

import sys

import accelerate
import deepspeed
import torch

import shardtool
from tests.adapters.job import Job
from tests.adapters.programs.plain_loop import Recorder

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Compiling it would take minutes.
job = Job(sys.argv[1])
config = {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto", "zero_optimization": {"stage": 0}}
accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))
recorder = Recorder()
optimizer = torch.optim.SGD(recorder.parameters(), lr=0.01)
engine, optimizer, loader = accelerator.prepare(recorder, optimizer, shardtool.Loader(job.reader()))
for batch in loader:
    accelerator.backward(engine(batch["id"]))
job.report(accelerator.process_index, {"seen": recorder.seen, "global batch": engine.train_batch_size()})
accelerator.wait_for_everyone()
