"""One node of a distributed job that saves a checkpoint at each step: training.py MANIFEST FOLDER STEP_TO_DIE_AT"""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

import shardtool

manifest, folder, fatal_step = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo")
rank = dist.get_rank()
reader = shardtool.Reader(manifest, local=folder / f"disk-{rank}", batch_size=4)
loader = shardtool.Loader(reader, num_workers=2)
checkpoint, step = folder / f"checkpoint-{rank}.json", 0
if checkpoint.exists():
    step, state = json.loads(checkpoint.read_text())
    loader.load_state_dict(state)
for epoch in range(loader.epoch, 2):
    loader.set_epoch(epoch)
    for batch in loader:
        dist.all_reduce(batch["id"].sum())  # The nodes keep in step, as they would for gradients.
        step += 1
        checkpoint.write_text(json.dumps([step, loader.state_dict()]))
        with open(folder / f"seen-{rank}.jsonl", "a") as seen:
            print(batch["id"].tolist(), file=seen)
        if step == fatal_step:
            os.killpg(0, signal.SIGKILL)
dist.destroy_process_group()
