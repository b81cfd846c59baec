"""What may be known of a process's rank, and what torch knows of this one."""

import sys
from dataclasses import dataclass
from typing import Any

from shardtool.core.arguments import whole_number
from shardtool.core.errors import UsageError


@dataclass(frozen=True)
class Place:
    node: int
    local_rank: int
    ranks_per_node: int
    world_size: int
    rank: int


@dataclass
class RankArguments:
    """What the user, or a framework's parallel layout, says of this process."""

    node: int | str | None = None
    local_rank: int | None = None
    ranks_per_node: int | None = None
    rank: int | None = None
    world_size: int | None = None

    def __post_init__(self) -> None:
        for name, least in ("local_rank", 0), ("ranks_per_node", 1), ("rank", 0), ("world_size", 1):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), least=least))
        if self.rank is None and self.world_size is None:
            return
        if self.rank is None or self.world_size is None:
            raise UsageError("rank and world_size go together. Give both, or neither to ask the launcher.")
        if self.local_rank is not None or self.ranks_per_node is not None:
            raise UsageError("Give either rank and world_size, or local_rank and ranks_per_node, but not both.")
        if self.rank >= self.world_size:
            raise UsageError(f"rank must be 0 to {self.world_size - 1} for that world_size, not {self.rank}.")

    @property
    def counts_ranks(self) -> bool:
        """Whether it says how many data ranks there are. Only then can processes be peers, with the same batches."""
        return self.world_size is not None or self.ranks_per_node is not None


@dataclass(frozen=True)
class Launch:
    """What one launcher, process group or platform says about this process. Unknown fields are None."""

    name: str = "no launcher"
    node: int | None = None
    nodes: int | None = None
    local_rank: int | None = None
    ranks_per_node: int | None = None
    rank: int | None = None
    world_size: int | None = None
    shape: tuple[int, ...] = ()  # the ranks of every node
    machine: int | None = None  # a number for the node that may be wrong, and so counts for less than the rank
    rival: "Launch | None" = None  # a source that disagrees, where it is unknown which of the two is the inner one
    is_inherited: bool = False  # the rank is that of a parent process, which may have other children

    @property
    def claim(self) -> str:
        rank = "a rank" if self.rank is None else f"rank {self.rank}"
        return f"{self.name} says that this is {rank}" + (f" of {self.world_size}" if self.world_size else "")

    def is_larger_than(self, other: "Launch") -> bool:
        return bool(self.world_size and other.world_size and self.world_size > other.world_size)


def dataloader_worker() -> Any:
    """torch's description of this process, if it is a DataLoader's worker."""
    torch_data = sys.modules.get("torch.utils.data")
    return torch_data.get_worker_info() if torch_data else None


def process_group() -> Launch | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Launch("the process group", rank=distributed.get_rank(), world_size=distributed.get_world_size())
    return None
