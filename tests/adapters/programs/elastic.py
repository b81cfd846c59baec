"""A worker of an elastic job. It stages for itself, and notes each step once all ranks have taken it."""

import json
import os
import sys
import time

import torch.distributed as dist

import shardtool
from tests.adapters.job import Job

job, disk, hang_at = Job(sys.argv[1]), sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo")
shardtool.stage(job.manifest, to=disk)
loader = shardtool.Loader(shardtool.Reader(job.manifest, local=disk, batch_size=4, remainder="mask"))
checkpoint = job.folder / "checkpoint.json"
saved = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"steps": [], "data": loader.state_dict()}
loader.load_state_dict(saved["data"])

for batch in loader:
    if len(saved["steps"]) == hang_at:
        (job.folder / "hanging").write_text(str(os.getpid()))
        time.sleep(600)
    step = [None] * dist.get_world_size()
    own = {"ids": batch["id"][~batch["__padding__"]].tolist(), "restarts": os.environ["TORCHELASTIC_RESTART_COUNT"]}
    dist.all_gather_object(step, own)
    saved = {"steps": [*saved["steps"], step], "data": loader.state_dict()}
    if dist.get_rank() == 0:
        checkpoint.write_text(json.dumps(saved))
    dist.barrier()
dist.destroy_process_group()
