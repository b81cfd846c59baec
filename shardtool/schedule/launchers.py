"""What the launchers, the process group and the platform say about this process. docs/launchers.md has the rules."""

import json
import os
import re
import sys
from dataclasses import replace

from shardtool.core.errors import Error
from shardtool.schedule.ranks import Launch, dataloader_worker, process_group


def _number(*names: str) -> int | None:
    for name in names:
        value = os.environ.get(name, "").strip()
        if value.isdecimal():
            return int(value)
        if value not in ("", "-1"):
            raise Error(f"The variable {name} is {value!r}, not a whole number. Correct or unset it.")
    return None


def _named_node() -> tuple[int | None, int | None]:
    """The node and the node count as torchrun, DeepSpeed, Kubeflow or the user's own script has set them."""
    if (node := _number("GROUP_RANK", "CROSS_RANK", "NODE_RANK")) is not None:
        return node, _number("GROUP_WORLD_SIZE", "CROSS_SIZE")
    if (node := _number("PET_NODE_RANK")) is not None:
        is_elastic = ":" in os.environ.get("PET_NNODES", "")  # a range, such as 2:4
        return node, None if is_elastic else _number("PET_NNODES")
    return None, None


def _platform_node() -> tuple[int | None, int | None]:
    """The node and the node count from platforms that number machines. A known rank overrules them.

    SageMaker's MPI copies the first host's name to all hosts, and each Job of a JobSet counts from 0.
    """
    if "SM_HOSTS" in os.environ and "SM_CURRENT_HOST" in os.environ:
        try:
            hosts = json.loads(os.environ["SM_HOSTS"])
            return hosts.index(os.environ["SM_CURRENT_HOST"]), len(hosts)
        except (ValueError, AttributeError):
            raise Error(
                "SM_HOSTS is not a JSON list that holds SM_CURRENT_HOST. Correct them, or name the node."
            ) from None
    return _number("JOB_COMPLETION_INDEX"), None


def _torch() -> Launch | None:
    """Read the variables that torchrun, accelerate, DeepSpeed, Ray Train and Lightning set."""
    if (local_rank := _number("LOCAL_RANK")) is None:
        return None
    local = local_rank, _number("LOCAL_WORLD_SIZE", "LOCAL_SIZE")
    return Launch("the launcher", *_named_node(), *local, _number("RANK"), _number("WORLD_SIZE"))


def _open_mpi() -> Launch | None:
    # OMPI_COMM_WORLD_NODE_RANK is not a node index: it numbers the processes within one.
    local = _number("OMPI_COMM_WORLD_LOCAL_RANK"), _number("OMPI_COMM_WORLD_LOCAL_SIZE")
    rank, world_size = _number("OMPI_COMM_WORLD_RANK"), _number("OMPI_COMM_WORLD_SIZE")
    return None if rank is None else Launch("Open MPI", None, None, *local, rank, world_size)


def _mpich() -> Launch | None:
    numbers = _number("MPI_LOCALRANKID"), _number("MPI_LOCALNRANKS"), _number("PMI_RANK", "PMI_ID"), _number("PMI_SIZE")
    return None if numbers[0] is None else Launch("MPICH", None, None, *numbers)


def _slurm() -> Launch | None:
    # A batch script has SLURM_PROCID too, without being one of a step's tasks.
    if not any(f"SLURM_STEP_{name}" in os.environ for name in ("ID", "NUM_NODES", "TASKS_PER_NODE")):
        return None
    node, nodes = _number("SLURM_NODEID"), _number("SLURM_STEP_NUM_NODES")
    tasks = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as 2(x3),1
    counts = [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks) for _ in range(int(times or 1))]
    local_size = counts[node] if node is not None and node < len(counts) else None
    ranks = _number("SLURM_PROCID"), sum(counts) or _number("SLURM_NTASKS")
    return Launch(
        "SLURM", node, nodes or len(counts) or None, _number("SLURM_LOCALID"), local_size, *ranks, tuple(counts)
    )


def batch_script_node() -> int | None:
    return _number("SLURM_NODEID")


def _bare_ranks() -> Launch | None:
    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    if rank is None or world_size is None:
        return None
    node, nodes = _named_node()
    if node is None and rank == _platform_node()[0]:  # RANK counts machines until torchrun has started
        node, nodes = _platform_node()
    return Launch("the variable RANK", node, nodes, rank=rank, world_size=world_size)


def _is_child_process() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process()) and not dataloader_worker()


def _launcher() -> Launch | None:
    """The innermost launcher. Under `srun torchrun`, SLURM's ranks number the torchrun processes, not ours."""
    inner, outer = _torch(), _open_mpi() or _mpich() or _slurm()
    if inner:
        # Only torchrun sets TORCHELASTIC_RUN_ID. Without it, the variables may be left over from an image or a shell.
        is_doubtful = outer and outer.is_larger_than(inner) and "TORCHELASTIC_RUN_ID" not in os.environ
        return replace(inner, rival=outer) if is_doubtful else inner
    if outer:
        bare = _bare_ranks()
        rival = bare if bare and bare.is_larger_than(outer) else None
        return replace(outer, rival=rival, is_inherited=_is_child_process())
    return None


def _with_group(launcher: Launch | None, group: Launch) -> Launch:
    """A process group is made last, so it is the innermost source, unless it covers only a part of the job."""
    if launcher is None:
        node, nodes = _named_node()
        return replace(group, node=node, nodes=nodes)
    if (launcher.rank, launcher.world_size) == (group.rank, group.world_size):
        return replace(launcher, rival=None, is_inherited=False)
    if launcher.is_larger_than(group):
        return replace(launcher, rival=group)
    return replace(group, node=launcher.node, nodes=launcher.nodes)


def discover() -> Launch:
    launcher, group = _launcher(), process_group()
    launch = _with_group(launcher, group) if group else launcher or _bare_ranks() or Launch()
    if launch.node is not None:
        return launch
    machine, machines = _named_node()
    if machine is None:
        machine, machines = _platform_node()
    return replace(launch, machine=machine, nodes=machines)
