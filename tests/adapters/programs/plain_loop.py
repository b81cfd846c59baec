"""A hand-written DDP loop, for torchrun and for Ray Train."""

import json

import torch

import shardtool
from tests.adapters.job import STEPS


class Recorder(torch.nn.Module):
    """Notes the ids that reach the forward pass."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []

    def forward(self, ids):
        self.seen.append(ids.tolist())
        return (self.weight * ids).mean()


def train(job, state=None, **options):
    """The ids of each step, and the state after it."""
    loader = shardtool.Loader(job.reader(), **options)
    if state:
        loader.load_state_dict(json.loads(state))
    model = torch.nn.parallel.DistributedDataParallel(Recorder())
    states = []
    for epoch in range(loader.epoch, 2):
        loader.set_epoch(epoch)
        for batch in loader:
            model(batch["id"]).backward()
            states.append(json.dumps(loader.state_dict()))
    return model.module.seen, states


def unbroken_and_resumed(job, **options):
    seen, states = train(job, **options)
    return {
        "unbroken": seen,
        "states": states,
        "mid-epoch": train(job, states[1])[0],
        "epoch end": train(job, states[STEPS - 1])[0],
    }
