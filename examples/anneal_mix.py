"""Plans a run in tokens that ends by annealing. Under DDP it loses a node twice and is lengthened, with no repeat.

    python examples/anneal_mix.py

Each "node" is a process with a folder of its own. `restart` is what a scheduler would run before each launch.
"""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from tiny_lm import TinyLM

import shardtool

SIZES = {"web": 1800, "code": 900, "math": 600}
LENGTH, BATCH_SIZE, SAVE_EVERY = 16, 8, 5
PHASES = ["0:web=0.75,code=0.25", "75%:code=0.25,math=0.75"]


def write_datasets():
    random = np.random.default_rng(0)
    for stride, (name, size) in enumerate(SIZES.items(), 1):
        rows = ({"input_ids": ((random.integers(64) + stride * np.arange(LENGTH)) % 64).tolist()} for _ in range(size))
        shardtool.reshard(rows, name, nodes=4, shards=12, format="parquet")


def train(variables, disk, dies_at):
    os.environ.update(variables)
    os.dup2(os.open("errors.log", os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())
    reader = shardtool.Reader("mix.json", local=disk, batch_size=BATCH_SIZE, batch_format="numpy", with_index=True)
    loader = shardtool.Loader(reader)
    torch.set_num_threads(1)  # The nodes share one machine.
    torch.manual_seed(0)
    model = TinyLM()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    parts, step, seen = {"model": model, "optimizer": optimizer, "data": loader}, 0, []
    if os.path.exists("checkpoint.pt"):
        checkpoint = torch.load("checkpoint.pt")
        step, seen = checkpoint["step"], checkpoint["seen"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    dist.init_process_group("gloo")
    parallel_model = torch.nn.parallel.DistributedDataParallel(model)
    for batch in loader:
        optimizer.zero_grad()
        loss = parallel_model(batch["input_ids"]).mean()
        loss.backward()
        optimizer.step()
        step += 1
        # This only serves to show at the end that nothing was repeated.
        own = torch.stack([batch["__dataset__"].long(), batch["__index__"]], dim=1)
        dist.all_gather(everyones := [torch.empty_like(own) for _ in range(dist.get_world_size())], own)
        seen += torch.cat(everyones).tolist()
        if step == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save({"step": step, "seen": seen, **saved}, "checkpoint.pt")
            print(f"  step {step}: loss {loss.item():.3f}", flush=True)
    del parallel_model
    dist.destroy_process_group()


def launch(disks, victim=None, dies_at=0):
    """The others fail when a node dies, as they do in a real job. Their complaints go to a log."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "WORLD_SIZE": str(len(disks))}
    Path("errors.log").write_text("")
    nodes = []
    for node, disk in enumerate(disks):
        shardtool.stage("mix.json", to=disk, node=node)
        place = {"RANK": str(node), "GROUP_RANK": str(node), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        arguments = job | place, disk, dies_at if node == victim else 0
        nodes.append(multiprocessing.Process(target=train, args=arguments))
        nodes[-1].start()
    for process in nodes:
        process.join()
    if victim is None and any(process.exitcode for process in nodes):
        sys.exit(Path("errors.log").read_text())


def restart(**changes):
    state = torch.load("checkpoint.pt")["data"]
    planned = shardtool.plan(previous="mix.json", output="mix.json", resume=state, **changes)
    print("; ".join(planned.history[-1].changes), flush=True)


def main():
    write_datasets()
    shardtool.plan(*SIZES, output="mix.json", nodes=4, tokens="20k", phase=PHASES, max_passes=1)
    launch(["a", "b", "c", "d"], victim=1, dies_at=17)
    restart(nodes=3, lost=1)
    launch(["a", "c", "d"], victim=2, dies_at=33)
    restart(nodes=2, lost=2, tokens=26_240, phase=PHASES)  # The anneal moves to the end of the longer run.
    launch(["a", "c"])

    times = Counter(map(tuple, torch.load("checkpoint.pt")["seen"]))
    for number, name in enumerate(SIZES):
        own = [count for (dataset, _), count in times.items() if dataset == number]
        print(f"{name}: {sum(own)} samples, {len(own)} different")


if __name__ == "__main__":
    # Each node would otherwise spend seconds on importing torch, and the part of it that optimizers need.
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
