"""Finding this process's node and rank from whatever launched it."""

import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from shardtool.core.arguments import Topology, counted
from shardtool.core.errors import Error, UsageError


@dataclass(frozen=True)
class Launch:
    """What a launcher tells. None where it is silent."""

    name: str = "no launcher"
    node: int | None = None
    nodes: int | None = None
    local_rank: int | None = None
    ranks_per_node: int | None = None
    rank: int | None = None
    world_size: int | None = None
    shape: tuple[int, ...] = ()  # the ranks of every node


@dataclass(frozen=True)
class Place:
    node: int
    local_rank: int
    ranks_per_node: int
    world_size: int
    rank: int


def _number(*names: str) -> int | None:
    for name in names:
        if value := os.environ.get(name, "").strip():
            if not value.isdecimal():
                raise Error(f"The variable {name} is {value!r}, not a whole number. Correct or unset it.")
            return int(value)
    return None


def _torch() -> Launch | None:
    """torchrun, accelerate, Ray Train and Lightning."""
    if os.environ.get("LOCAL_RANK", "-1") in ("", "-1"):
        return None
    node, nodes = _number("GROUP_RANK", "NODE_RANK"), _number("GROUP_WORLD_SIZE")
    local = _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE")
    return Launch("the launcher", node, nodes, *local, _number("RANK"), _number("WORLD_SIZE"))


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


def _process_group() -> Launch | None:
    """Processes that were spawned by hand."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Launch("torch.distributed", rank=distributed.get_rank(), world_size=distributed.get_world_size())
    return None


def _bare_ranks() -> Launch | None:
    # Kubeflow sets these two for each pod, and numbers nodes with them when torchrun follows.
    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    return (
        None if rank is None or world_size is None else Launch("RANK and WORLD_SIZE", rank=rank, world_size=world_size)
    )


def _machine() -> tuple[int | None, int | None]:
    """Node and node count from the platforms that number machines but not processes."""
    if (node := _number("GROUP_RANK", "NODE_RANK")) is not None:
        return node, _number("GROUP_WORLD_SIZE")
    if "SM_HOSTS" in os.environ and "SM_CURRENT_HOST" in os.environ:
        try:
            hosts = json.loads(os.environ["SM_HOSTS"])
            return hosts.index(os.environ["SM_CURRENT_HOST"]), len(hosts)
        except (ValueError, AttributeError):
            raise Error(
                "SM_HOSTS is not a JSON list that holds SM_CURRENT_HOST. Correct them, or name the node."
            ) from None
    return _number("JOB_COMPLETION_INDEX"), None


def discover() -> Launch:
    """The innermost launcher wins. Under `srun torchrun`, SLURM's ranks number the launchers."""
    families = (_torch, _open_mpi, _mpich, _slurm, _process_group, _bare_ranks)
    launch = next(filter(None, (family() for family in families)), Launch())
    if launch.node is None:
        node, nodes = _machine()
        launch = replace(launch, node=node, nodes=nodes)
    return launch


def _misfit(launch: Launch, plan: Topology, manifest: str, found: str) -> Error:
    nodes = launch.nodes or max(1, (launch.world_size or 1) // (launch.ranks_per_node or launch.world_size or 1))
    ranks = launch.ranks_per_node or max(1, (launch.world_size or plan.ranks[0] * nodes) // nodes)
    actual = Topology(launch.shape or (ranks,) * nodes)
    return Error(
        f"{manifest} was planned for {plan.flags}, but {found}. Launch as planned, or run: "
        f"shardtool plan --from {manifest} -o new-manifest.json {actual.flags}"
    )


def _ranks_on(node: int, plan: Topology, world_size: int) -> int:
    return plan.ranks[node] * world_size // plan.world_size


def _launcher_node(launch: Launch, plan: Topology, manifest: str) -> int | None:
    if launch.node is not None or launch.rank is None or not launch.world_size:
        return launch.node
    # MPI tells no node, but fills one after another unless asked not to.
    first = 0
    for node in range(plan.nodes):
        if launch.rank < first + _ranks_on(node, plan, launch.world_size):
            break
        first += _ranks_on(node, plan, launch.world_size)
    if launch.local_rank not in (None, launch.rank - first):
        if launch.ranks_per_node != _ranks_on(node, plan, launch.world_size):
            raise _misfit(launch, plan, manifest, f"{launch.name} started {launch.ranks_per_node} ranks on this node")
        raise Error(
            f"{launch.name} did not number its ranks node by node (rank {launch.rank} has local rank "
            f"{launch.local_rank}), so the node is unknown. Map ranks by slot, or name the node."
        )
    return node


def find_node(plan: Topology, given: int | str | None, staged: Callable[[], list[int]], manifest: str) -> int:
    """The node whose files this machine holds, for commands. Works in a batch script too."""
    if given is not None:
        return _given_node(plan, given, staged, manifest)
    if plan.nodes == 1:
        return 0
    launch = discover()
    node = _launcher_node(launch, plan, manifest)
    node = _number("SLURM_NODEID") if node is None else node
    if node is None:
        raise UsageError(
            f"{manifest} has {plan.nodes} nodes, and no launcher says which this is. Pass --node 0 to {plan.nodes - 1}."
        )
    _check_nodes(launch, node, plan, manifest)
    return node


def _check_nodes(launch: Launch, node: int, plan: Topology, manifest: str) -> None:
    if launch.nodes not in (None, plan.nodes):
        raise _misfit(launch, plan, manifest, f"the job has {counted(launch.nodes or 0, 'node')}")
    if node >= plan.nodes:
        raise _misfit(replace(launch, nodes=node + 1), plan, manifest, f"this is node {node}")


def _given_node(plan: Topology, given: int | str, staged: Callable[[], list[int]], manifest: str) -> int:
    if given == "staged":
        nodes = staged()
        if len(nodes) != 1:
            raise Error(
                f'"staged" needs exactly one node of {manifest} in the folder, but it holds {nodes or "none"}. '
                f"Give the node's number: shardtool stage {manifest} --to DIR --node I"
            )
        return nodes[0]
    if not str(given).isdecimal() or int(given) >= plan.nodes:
        raise UsageError(f'The node must be "staged" or 0 to {plan.nodes - 1} for {manifest}, not {given!r}.')
    return int(given)


def find_place(
    plan: Topology,
    node: int | str | None,
    local_rank: int | None,
    ranks_per_node: int | None,
    staged: Callable[[], list[int]],
    manifest: str,
) -> Place:
    node_is_fixed = node not in (None, "staged")
    launch = Launch() if node_is_fixed and None not in (local_rank, ranks_per_node) else discover()
    unknown = Error(
        f"{manifest} is planned for {plan.flags}, but no launcher says which rank this is. Start it with torchrun, "
        "srun or mpirun, or pass node= and local_rank= to the Reader."
    )
    if node is not None:
        node = _given_node(plan, node, staged, manifest)
    else:
        node = 0 if plan.nodes == 1 and launch.node is None else _launcher_node(launch, plan, manifest)
    if node is None:
        raise unknown
    if not node_is_fixed:
        _check_nodes(launch, node, plan, manifest)

    ranks = ranks_per_node or launch.ranks_per_node or _ranks_on(node, plan, launch.world_size or plan.world_size)
    world_size = ranks * plan.world_size // plan.ranks[node]
    if not ranks or any(ranks * planned % plan.ranks[node] for planned in plan.ranks):
        found = f"{counted(ranks, 'rank')} on node {node} would leave another node a fraction of a rank"
        raise _misfit(
            replace(launch, ranks_per_node=ranks, nodes=launch.nodes or plan.nodes * bool(ranks)), plan, manifest, found
        )
    if ranks_per_node is None and launch.world_size not in (None, world_size):
        raise _misfit(launch, plan, manifest, f"{launch.name} started {launch.world_size} ranks, {ranks} of them here")

    first = sum(plan.ranks[:node]) * ranks // plan.ranks[node]
    if local_rank is None:
        local_rank = launch.local_rank
    if local_rank is None and launch.rank is not None:
        local_rank = launch.rank % ranks if len(set(plan.ranks)) == 1 else launch.rank - first
    if local_rank is None and ranks > 1:
        raise unknown
    local_rank = local_rank or 0
    if not 0 <= local_rank < ranks:
        raise UsageError(
            f"The local rank is {local_rank}, but node {node} has {counted(ranks, 'rank')}. Correct local_rank or "
            "ranks_per_node."
        )
    return Place(node, local_rank, ranks, world_size, first + local_rank)
