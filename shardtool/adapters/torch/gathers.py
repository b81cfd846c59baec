"""Gathering from ranks whose batches differ in size.

The frameworks' gathers take every rank's tensor to be shaped like their own. Otherwise gloo aborts, and NCCL hangs or
mixes up rows. They have no hook for this, so their functions are wrapped, once a Loader shows the need.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from shardtool.adapters.frameworks import accelerate_peers
from shardtool.adapters.rebatching import may_be_unequal
from shardtool.core.errors import Error
from shardtool.reader.reader import Reader

Gather = Callable[..., torch.Tensor]

_STRATEGY_MODULES = [
    f"{package}.strategies.parallel"
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
]


def gather_rows(gather: Gather, tensor: torch.Tensor) -> torch.Tensor:
    """The rows of all ranks, by a `gather` that joins tensors of one shape."""
    if not tensor.ndim:
        return gather(tensor)
    counts = gather(torch.tensor(len(tensor), device=tensor.device)).reshape(-1).tolist()
    padded = tensor.new_zeros((max(1, *counts), *tensor.shape[1:]))
    padded[: len(tensor)] = tensor
    parts = torch.split(gather(padded), len(padded))
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def prepare_gathers(reader: Reader) -> None:
    """A wrapped gather exchanges sizes first, so all processes must wrap it. All do if each reads a share."""
    if not (dist.is_available() and dist.is_initialized() and may_be_unequal(reader)):
        return
    if not 1 < reader.place.world_size == dist.get_world_size() // accelerate_peers():
        return
    if operations := sys.modules.get("accelerate.utils.operations"):
        _wrap(operations, "_gpu_gather", _joining)  # Every gather of accelerate ends there, on CPUs too.
    for module in filter(None, map(sys.modules.get, _STRATEGY_MODULES)):
        _wrap(module, "_all_gather_ddp_if_available", _stacking)


def _wrap(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
    if getattr(stock := getattr(module, name), "func", None) is not wrapper:
        setattr(module, name, functools.partial(wrapper, stock))


def _joining(gather: Gather, data: Any) -> Any:
    apply = sys.modules["accelerate.utils.operations"].recursively_apply
    return apply(functools.partial(gather_rows, gather), data, error_on_other_type=True)


def _stacking(gather: Gather, tensor: torch.Tensor, group: Any = None, **options: Any) -> torch.Tensor:
    """Lightning returns a tensor with one slice for each rank, which cannot hold different numbers of rows."""
    counts = set(gather(torch.tensor(len(tensor), device=tensor.device), group).tolist()) if tensor.ndim else set()
    if len(counts) > 1:
        raise Error(
            f"all_gather needs as many rows from each rank, but they have from {min(counts):,} to {max(counts):,}, "
            "since no sample is repeated. Gather sums and counts, or use torchmetrics.CatMetric or "
            'torch.distributed.all_gather_object. For batches of one size, give the Reader remainder="mask" and no '
            "batch_budget."
        )
    return gather(tensor, group, **options)


@contextlib.contextmanager
def keeping_gathered_rows() -> Iterator[None]:
    """During the last step of a loader of its own, accelerate cuts whatever is gathered to that step's real rows."""
    state = sys.modules.get("accelerate.state")
    if not (state and state.GradientState._shared_state and state.GradientState().end_of_dataloader):
        yield
        return
    outer = state.GradientState().active_dataloader
    remainder, outer.remainder = outer.remainder, 0
    try:
        yield
    finally:
        outer.remainder = remainder
