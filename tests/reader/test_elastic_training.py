"""Real processes: three gloo nodes, of which one is killed, and DataLoader workers in a carried-over epoch."""

import json
import os
import signal
import subprocess
import sys

import pytest

import shardtool
from tests.support.command_line import invoke, invoke_json
from tests.support.data import UNEVEN, make_source
from tests.support.elastic import Run, saved, train, trained

pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks

TRAIN = """
import json, os, signal, sys
from pathlib import Path

import torch
import torch.distributed as dist

import shardtool

manifest, local, folder, samples, fatal_step = *sys.argv[1:3], Path(sys.argv[3]), *map(int, sys.argv[4:])
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", init_method=f"file://{folder}/meeting-{world}", rank=rank, world_size=world)
loader = shardtool.Loader(shardtool.Reader(manifest, local=local, batch_size=8, remainder="mask"))

model = torch.zeros(2, samples)  # how often each sample was trained in each epoch
if (folder / "model.pt").exists():
    model = torch.load(folder / "model.pt")
    loader.load_state_dict(json.loads((folder / "state.json").read_text()))

for epoch in range(loader.epoch, 2):
    loader.set_epoch(epoch)
    for step, batch in enumerate(loader, 1):
        if step == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
        gradient = torch.bincount(batch["id"][~batch["__padding__"]], minlength=samples)
        dist.all_reduce(gradient)
        model[epoch] += gradient
        if rank == 0 and step % 5 == 0:
            torch.save(model, folder / "model.pt")
            (folder / "state.json").write_text(json.dumps(loader.state_dict()))
print(json.dumps(model.unique().tolist()))
dist.destroy_process_group()
"""


def launch(manifest, disks, folder, fatal_steps):
    """One process for each node. Returns their exit codes and outputs."""
    processes = []
    try:
        for node, (disk, fatal_step) in enumerate(zip(disks, fatal_steps, strict=True)):
            place = {"RANK": node, "GROUP_RANK": node, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
            place |= {"WORLD_SIZE": len(disks), "GROUP_WORLD_SIZE": len(disks)}
            command = [sys.executable, "-c", TRAIN, *map(str, (manifest, disk, folder, sum(UNEVEN), fatal_step))]
            environment = {**os.environ, **{name: str(value) for name, value in place.items()}}
            processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


@pytest.mark.slow
def test_two_nodes_finish_the_epoch_in_which_the_third_was_killed(tmp_path):
    old = shardtool.reshard(make_source(tmp_path / "raw"), tmp_path / "even", nodes=3, shards=12).manifest
    disks = [tmp_path / f"disk-{node}" for node in range(3)]
    fetched = [shardtool.stage(old, to=disk, node=node).fetched_bytes for node, disk in enumerate(disks)]

    codes, _ = launch(old, disks, tmp_path, fatal_steps=[0, 18, 0])
    assert codes[1] == -signal.SIGKILL
    assert 0 not in codes

    new = tmp_path / "two.json"
    planned = invoke_json(
        "plan", "--from", old, "-o", new, "--nodes", 2, "--lost", 1, "--resume", tmp_path / "state.json"
    )
    assert planned["remaining_samples"] == sum(UNEVEN) - 15 * 3 * 8
    assert planned["moved_bytes"] <= fetched[1] * 1.6
    del disks[1]
    for node, disk in enumerate(disks):
        invoke("stage", new, "--to", disk, "--node", node)

    codes, outputs = launch(new, disks, tmp_path, fatal_steps=[0, 0])
    assert codes == [0, 0]
    assert list(map(json.loads, outputs)) == [[1], [1]], "every sample once in each epoch"


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_stop_and_resume_inside_the_carried_over_epoch(tmp_path):
    old = Run.start(tmp_path, [make_source(tmp_path / "raw")], [1, 1, 1])
    readers = old.readers(8)
    done, state = trained(train(readers, 11)), saved(readers)
    new = old.replan([1, 1], lost=0, resume=state)
    unbroken = new.readers(8, state)
    rest, next_epoch = train(unbroken), train(unbroken)
    assert sorted(done + trained(rest)) == list(range(sum(UNEVEN)))

    def loaders(state, **options):
        made = [shardtool.Loader(reader, collate_fn=list, **options) for reader in new.readers(8)]
        for loader in made:
            loader.load_state_dict(state)
        return made

    first = loaders(state, num_workers=2)
    assert train(first, 7) == [batches[:7] for batches in rest]
    second = loaders(saved(first), num_workers=3, persistent_workers=True)
    assert train(second) == [batches[7:] for batches in rest]
    assert train(second) == next_epoch
