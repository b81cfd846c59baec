"""From uneven files in S3 to real processes that exchange gradients."""

import json
import subprocess
import sys

import pytest

from tests.support.command_line import invoke_json, run_json
from tests.support.data import flat, make_source

pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks

# The ranks are forked from one process, since each would spend most of its time importing torch.
TRAIN = """
import datetime, json, os, sys
import torch, torch._dynamo, torch.distributed as dist

def train(rank, manifests, variables):
    os.environ.update(variables[rank])
    import shardtool

    rendezvous = "file://" + os.path.abspath("rendezvous")
    dist.init_process_group("gloo", rendezvous, datetime.timedelta(seconds=120), 4, rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    runs = {}
    for name, manifest in manifests.items():
        reader = shardtool.Reader(manifest, local=f"node-{rank // 2}", batch_size=8, transform=lambda s: int(s["id"]))
        loader = shardtool.Loader(reader, num_workers=rank % 2)
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            runs.setdefault(name, []).append([])
            for batch in loader:
                model(batch.float()[:, None]).sum().backward()
                runs[name][-1].append(batch.tolist())
    with open(f"rank-{rank}.json", "w") as file:
        json.dump(runs, file)
    dist.barrier()
    del model
    dist.destroy_process_group()

torch.multiprocessing.start_processes(train, json.loads(sys.argv[1]), nprocs=4, start_method="fork")
"""


def torchrun_variables(rank):
    node, local_rank = divmod(rank, 2)
    numbers = {"RANK": rank, "LOCAL_RANK": local_rank, "GROUP_RANK": node}
    return {
        name: str(value)
        for name, value in {**numbers, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2, "GROUP_WORLD_SIZE": 2}.items()
    }


@pytest.mark.slow
def test_two_nodes_of_two_ranks_train_from_s3(tmp_path, s3, proxy):
    bucket, topology, manifests = s3.new_bucket(), ["--nodes", 2, "--ranks-per-node", 2], {}
    for format, shardtool in ("tar", run_json), ("parquet", invoke_json):  # One format shows that real processes work.
        raw, even = f"{bucket}/{format}", f"{bucket}/{format}-even"
        s3.upload(make_source(tmp_path / format, format=format), raw)
        steps = shardtool("inspect", raw, *topology, "--batch-size", 8)["steps"]
        assert (steps["per_rank"], steps["hangs"]) == ([58, 37, 20, 12], True)
        written = shardtool("reshard", raw, even, *topology)
        assert (written["samples"], written["shards"]) == (1003, 4)
        manifests[format] = written["manifest"]
        for node in (0, 1):
            proxy.requests.clear()
            staged = shardtool(
                "stage", written["manifest"], "--to", tmp_path / f"node-{node}", env=torchrun_variables(2 * node)
            )
            sent = sum(request.response_bytes for request in proxy.requests if "/shards/" in request.path)
            origins = sum(request.response_bytes for request in proxy.requests if "/origins/" in request.path)
            assert 0.45 < sent / written["bytes"] < 0.55
            assert sent + origins == staged["fetched_bytes"]

    proxy.requests.clear()
    arguments = json.dumps([manifests, list(map(torchrun_variables, range(4)))])
    subprocess.run([sys.executable, "-c", TRAIN, arguments], cwd=tmp_path, check=True)
    outputs = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(4)]
    assert {request.path.rpartition("/")[2] for request in proxy.requests} == {"manifest.json"}
    for format in manifests:
        ranks = [output[format] for output in outputs]
        assert {len(epoch) for epochs in ranks for epoch in epochs} == {32}
        nodes = [[flat(first + second) for first, second in zip(*pair, strict=True)] for pair in (ranks[:2], ranks[2:])]
        assert sorted(nodes[0][0] + nodes[1][0]) == list(range(1003))
        for epochs in nodes:
            assert len(set(map(frozenset, epochs))) == 1
            assert len(set(map(tuple, epochs))) == 3
