"""Fitting an existing plan to other nodes while moving as little as possible."""

import itertools
from collections.abc import Sequence

import msgspec

from shardtool.arguments import Topology
from shardtool.documents.manifest import Carryover, Manifest, Node, Partition, length
from shardtool.documents.state import State
from shardtool.errors import BadInput, UsageError
from shardtool.partitioning.cuts import cut, level, merged
from shardtool.partitioning.dealing import GroupStarts, deal, planned_nodes
from shardtool.planning.placement import pinned_shards
from shardtool.runtime.cursor import layout_of
from shardtool.runtime.order import CarriedOrder


def survivors(old: Manifest, topology: Topology, lost: Sequence[int]) -> list[int]:
    """The old number of each new node that has one. Added nodes come after these."""
    for node in lost:
        if node >= len(old.nodes):
            raise UsageError(f"--lost {node} names no node: the old manifest has 0 to {len(old.nodes) - 1}.")
    return [node for node in range(len(old.nodes)) if node not in lost][: topology.nodes]


def replan(old: Manifest, topology: Topology, kept: list[int], group_starts: GroupStarts) -> Manifest:
    count, world = len(old.partitions), topology.world_size
    if old.pins:
        pins = pinned_shards(old.pins, old.datasets, world)
        partitions = deal(old.datasets, world, old.seed, old.window, pins, group_starts)
    elif all(count * ranks % world == 0 for ranks in topology.ranks):
        return msgspec.structs.replace(old, nodes=_share_partitions(old, topology, kept))
    else:
        partitions = _recut(old, topology, kept, group_starts)
    return msgspec.structs.replace(old, nodes=planned_nodes(topology), partitions=partitions, carryover=None)


def _share_partitions(old: Manifest, topology: Topology, kept: list[int]) -> list[Node]:
    quotas = [len(old.partitions) * ranks // topology.world_size for ranks in topology.ranks]
    own = [old.nodes[node].partitions[:quota] for node, quota in zip(kept, quotas, strict=False)]
    own += [[]] * (len(quotas) - len(own))
    spare = iter(sorted(set(range(len(old.partitions))).difference(*own)))
    return [
        Node(ranks=ranks, partitions=sorted([*held, *itertools.islice(spare, quota - len(held))]))
        for ranks, quota, held in zip(topology.ranks, quotas, own, strict=True)
    ]


def _recut(old: Manifest, topology: Topology, kept: list[int], group_starts: GroupStarts) -> list[Partition]:
    """Each survivor keeps what it has, up to its new quota. Only the rest changes hands."""
    nodes = planned_nodes(topology)
    partitions: list[Partition] = [[] for _ in range(topology.world_size)]
    for dataset in range(len(old.datasets)):
        starts = None if old.window else group_starts(dataset)
        held = [
            merged([r for p in node.partitions for r in old.partitions[p] if r[0] == dataset]) for node in old.nodes
        ]
        sizes = level(list(map(length, partitions)), sum(map(length, held)))
        quotas = [sum(sizes[partition] for partition in node.partitions) for node in nodes]
        own: list[Partition] = [[] for _ in nodes]
        for new, was in enumerate(kept):
            keep = min(quotas[new], length(held[was]))
            own[new], held[was] = cut(held[was], [keep, length(held[was]) - keep], starts)
        spare = merged([each for ranges in held for each in ranges])
        wanted = level([length(ranges) - quota for ranges, quota in zip(own, quotas, strict=True)], length(spare))
        for node, ranges, taken in zip(nodes, own, cut(spare, wanted, starts), strict=True):
            ranges = merged(ranges + taken)
            shares = level([length(partitions[partition]) for partition in node.partitions], length(ranges))
            for partition, part in zip(node.partitions, cut(ranges, shares, starts), strict=True):
                partitions[partition] += part
    return partitions


def with_carryover(new: Manifest, old: Manifest, state: State, name: str) -> Manifest:
    """Make `new` finish the epoch in which `state` was saved under `old`."""
    earlier = old.carryover
    same_partitions = new.plan_identity() == old.plan_identity()
    if earlier and state.identity == earlier.state:  # nothing has been trained since the last replan
        return _counted(new, earlier)
    if (state.data, state.plan) != (old.data_identity(), old.plan_identity()) or state.carryover not in (
        None,
        earlier and earlier.state,
    ):
        raise BadInput(f"{name} was not saved under the manifest given to --from. Name the one that the run was using.")
    if state.pace and state.pace.layout != layout_of(old):
        raise BadInput(
            f"{name} was saved on other nodes than the manifest given to --from has. Name the one it was saved under."
        )
    if same_partitions and state.pace is None:
        return new
    if old.weights or old.window or old.pins:
        raise BadInput(
            "--resume cannot finish an epoch that has weights, windows or pins on other partitions. Choose nodes that "
            f"share the {len(old.partitions)} old ones evenly, or replan without --resume and start the next epoch."
        )
    lengths = list(map(length, old.partitions))
    consumed = [0] * len(lengths)
    for node in old.nodes:
        turns = state.consumed * len(node.partitions) // len(lengths)
        for place, partition in enumerate(node.partitions):
            consumed[partition] = min(lengths[partition], -((place - turns) // len(node.partitions)))
    if earlier and state.carryover:
        if state.consumed < len(lengths) * max(earlier.remaining):
            raise BadInput(
                f"Epoch {state.epoch} has been recut once already. Resume from the state and manifest that it was "
                "first interrupted in, or replan without --resume and start the next epoch."
            )
        consumed = lengths
    carryover = Carryover(
        state=state.identity,
        epoch=state.epoch,
        seed=old.seed,
        shuffle=state.shuffle,
        partitions=old.partitions,
        consumed=consumed,
        remaining=[],
    )
    return _counted(new, carryover)


def _counted(manifest: Manifest, carryover: Carryover) -> Manifest:
    order = CarriedOrder(manifest, carryover)
    remaining = [int(order.scan(partition)[-1]) for partition in range(len(manifest.partitions))]
    return msgspec.structs.replace(manifest, carryover=msgspec.structs.replace(carryover, remaining=remaining))
