"""Fitting this process into a manifest's nodes and ranks, from the user's arguments or else from the launcher."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from shardtool.core.arguments import Topology, counted
from shardtool.core.errors import Error, UsageError
from shardtool.schedule.launchers import batch_script_node, discover
from shardtool.schedule.ranks import Launch, Place, RankArguments

_NAME_THE_RANK = "pass rank= and world_size= to the Reader"


@dataclass(frozen=True)
class Placer:
    """Works out which of a manifest's nodes and ranks this process is."""

    plan: Topology
    manifest: str  # its name, for messages
    staged: Callable[[], list[int]]  # the nodes that the local folder holds

    def node(self, given: RankArguments) -> int:
        """The node whose files this machine holds, for commands. Works in a batch script too."""
        if given.rank is not None:
            return self.place(given).node
        if given.node is not None:
            return self._given_node(given.node)
        if self.plan.nodes == 1:
            return 0
        launch = discover()
        node = self._launched_node(launch)
        node = batch_script_node() if node is None else node
        if node is None:
            raise UsageError(
                f"{self.manifest} has {self.plan.nodes} nodes, and no launcher says which this is. "
                f"Pass --node 0 to {self.plan.nodes - 1}."
            )
        self._check_nodes(launch, node)
        return node

    def place(self, given: RankArguments) -> Place:
        if given.rank is not None and given.world_size is not None:
            return self._place_of_rank(given.rank, given.world_size, given.node)
        node_is_fixed = given.node not in (None, "staged")
        is_all_given = node_is_fixed and None not in (given.local_rank, given.ranks_per_node)
        launch = Launch() if is_all_given else discover()
        if given.local_rank is None:
            self._check_is_certain(launch)
        node = self._launched_node(launch) if given.node is None else self._given_node(given.node)
        if node is None and self.plan.nodes > 1:
            raise self._unknown_rank()
        node = node or 0
        if not node_is_fixed:
            self._check_nodes(launch, node)
        shape = self._shape(launch, node, given.ranks_per_node)
        local_rank = self._local_rank(launch, given, node, shape)
        if not 0 <= local_rank < shape[node]:
            raise UsageError(
                f"The local rank is {local_rank}, but node {node} has {counted(shape[node], 'rank')}. Correct "
                "local_rank or ranks_per_node."
            )
        return Place(node, local_rank, shape[node], sum(shape), sum(shape[:node]) + local_rank)

    def _place_of_rank(self, rank: int, world_size: int, given_node: int | str | None) -> Place:
        shape = self._scaled(world_size)
        if sum(shape) != world_size:
            nodes = math.gcd(self.plan.nodes, world_size)
            found = f"its nodes cannot share a world_size of {world_size}"
            raise self._misfit(Launch(nodes=nodes, world_size=world_size), found)
        node = _node_in_blocks(shape, rank)
        local_rank = rank - sum(shape[:node])
        if given_node is not None and (named := self._given_node(given_node)) != node:
            if given_node != "staged" or shape[named] != shape[node]:
                raise UsageError(
                    f"Rank {rank} of {world_size} belongs to node {node} of {self.manifest}, not to node {named}. "
                    "Leave out the node."
                )
            node = named
        return Place(node, local_rank, shape[node], world_size, sum(shape[:node]) + local_rank)

    def _scaled(self, world_size: int) -> list[int]:
        """The ranks of each node in a job of that size, rounded down."""
        planned = self.plan.world_size
        return [ranks * world_size // planned for ranks in self.plan.ranks]

    def _check_is_certain(self, launch: Launch) -> None:
        if launch.rival:
            raise Error(
                f"The rank is unclear: {launch.claim}, but {launch.rival.claim}. Unset the variables that are wrong, "
                f"start one process group of all ranks before reading, or {_NAME_THE_RANK}."
            )
        if launch.is_inherited and (launch.world_size or 1) < self.plan.world_size:
            raise Error(
                f"The rank is unclear: {launch.claim}, but it says so to every child of that task, and "
                f"{self.manifest} is planned for {self.plan.world_size} ranks. Call init_process_group before "
                f"reading, or {_NAME_THE_RANK}."
            )

    def _launched_node(self, launch: Launch) -> int | None:
        if launch.node is not None:
            return launch.node
        if launch.rank is None or not launch.world_size:
            return launch.machine
        if self.plan.nodes == 1 and not launch.machine:
            return 0
        # MPI does not name the node. By default it fills one node after another, but it can also deal ranks out in
        # turn.
        shape = self._scaled(launch.world_size)
        node = _node_in_blocks(shape, launch.rank)
        fits_blocks = launch.local_rank in (None, launch.rank - sum(shape[:node]))
        if launch.local_rank is not None and launch.machine is not None:
            fits_turns = launch.rank == launch.local_rank * self.plan.nodes + launch.machine
            # A machine number that was copied from the first host is 0 everywhere, and may fit by chance.
            if fits_turns and (launch.machine or not fits_blocks):
                return launch.machine
        if fits_blocks:
            return node
        if launch.ranks_per_node != shape[node]:
            raise self._misfit(launch, f"{launch.name} started {launch.ranks_per_node} ranks on this node")
        raise Error(
            f"{launch.name} did not number its ranks node by node (rank {launch.rank} has local rank "
            f"{launch.local_rank}), so the node is unknown. Map ranks by slot, or name the node."
        )

    def _given_node(self, given: int | str) -> int:
        if given == "staged":
            nodes = self.staged()
            if len(nodes) != 1:
                raise Error(
                    f'"staged" needs exactly one node of {self.manifest} in the folder, but it holds '
                    f"{nodes or 'none'}. Give the node's number: shardtool stage {self.manifest} --to DIR --node I"
                )
            return nodes[0]
        if not str(given).isdecimal() or int(given) >= self.plan.nodes:
            raise UsageError(
                f'The node must be "staged" or 0 to {self.plan.nodes - 1} for {self.manifest}, not {given!r}.'
            )
        return int(given)

    def _check_nodes(self, launch: Launch, node: int) -> None:
        if launch.nodes not in (None, self.plan.nodes):
            raise self._misfit(launch, f"the job has {counted(launch.nodes or 0, 'node')}")
        if node >= self.plan.nodes:
            raise self._misfit(replace(launch, nodes=node + 1), f"this is node {node}")

    def _shape(self, launch: Launch, node: int, given_ranks: int | None) -> list[int]:
        """The ranks of every node. They may differ from the plan's by one factor."""
        plan = self.plan
        ranks = given_ranks or launch.ranks_per_node or self._scaled(launch.world_size or plan.world_size)[node]
        if not ranks or any(ranks * planned % plan.ranks[node] for planned in plan.ranks):
            actual = replace(launch, ranks_per_node=ranks, nodes=launch.nodes or (plan.nodes if ranks else None))
            raise self._misfit(
                actual, f"{counted(ranks, 'rank')} on node {node} would leave another node a fraction of a rank"
            )
        shape = [ranks * planned // plan.ranks[node] for planned in plan.ranks]
        if given_ranks is None and launch.world_size not in (None, sum(shape)):
            raise self._misfit(launch, f"{launch.name} started {launch.world_size} ranks, {ranks} of them here")
        return shape

    def _local_rank(self, launch: Launch, given: RankArguments, node: int, shape: list[int]) -> int:
        for told in given.local_rank, launch.local_rank:
            if told is not None:
                return told
        if launch.rank is None:
            if shape[node] > 1:
                raise self._unknown_rank()
            return 0
        if len(set(shape)) == 1 and (given.node is not None or given.ranks_per_node):
            return launch.rank % shape[node]
        if given.node is None and _node_in_blocks(shape, launch.rank) != node:
            raise Error(
                f"The rank is unclear: {launch.claim}, which belongs to node {_node_in_blocks(shape, launch.rank)}, "
                f"but the launcher says that this is node {node}. Number the ranks node by node, or {_NAME_THE_RANK}."
            )
        return launch.rank - sum(shape[:node])

    def _unknown_rank(self) -> Error:
        return Error(
            f"{self.manifest} is planned for {self.plan.flags}, but no launcher says which rank this is. Start it "
            f"with torchrun, srun or mpirun, or {_NAME_THE_RANK}."
        )

    def _misfit(self, launch: Launch, found: str) -> Error:
        nodes = launch.nodes or max(1, (launch.world_size or 1) // (launch.ranks_per_node or launch.world_size or 1))
        ranks = launch.ranks_per_node or max(1, (launch.world_size or self.plan.ranks[0] * nodes) // nodes)
        actual = Topology(launch.shape or (ranks,) * nodes)
        return Error(
            f"{self.manifest} was planned for {self.plan.flags}, but {found}. Launch as planned, or run: "
            f"shardtool plan --from {self.manifest} -o new-manifest.json {actual.flags}"
        )


def _node_in_blocks(shape: list[int], rank: int) -> int:
    """The node of a rank, if the ranks fill one node after another."""
    return min(len(shape) - 1, sum(end <= rank for end in itertools.accumulate(shape)))
