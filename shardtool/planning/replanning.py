"""Fitting an existing plan to other nodes while moving as little as possible."""

import bisect
import itertools
from collections.abc import Collection, Sequence

import msgspec

from shardtool.core.arguments import Topology
from shardtool.core.errors import UsageError
from shardtool.core.runs import Indices
from shardtool.core.spans import union, without
from shardtool.documents.manifest import Manifest, Node, Numbering, Partition, length, spans_by_dataset
from shardtool.partitioning.cuts import cut, even_shares, level, merged
from shardtool.partitioning.dealing import GroupStarts, check_assignment, deal, planned_nodes
from shardtool.planning.choices import pinned_shards

Holding = dict[int, Partition]  # samples of one dataset, by the shard that they lie in


def survivors(old: Manifest, topology: Topology, lost: Sequence[int]) -> list[int]:
    """The old number of each new node that has one. Added nodes come after these."""
    for node in lost:
        if node >= len(old.nodes):
            raise UsageError(f"--lost {node} names no node. Choose from the old manifest's 0 to {len(old.nodes) - 1}.")
    return [node for node in range(len(old.nodes)) if node not in lost][: topology.nodes]


def replan(old: Manifest, topology: Topology, kept: list[int], group_starts: GroupStarts) -> Manifest:
    count, world = len(old.partitions), topology.world_size
    if old.is_assigned:  # Each partition stays with its rank's number, on whichever node that now is.
        for dataset in old.datasets:
            check_assignment(dataset, world)
        return msgspec.structs.replace(old, nodes=planned_nodes(topology))
    pins = pinned_shards(old.pins, old.datasets, world)
    if pins and topology == old.topology and kept == list(range(topology.nodes)):
        return old
    # A pin names a rank, so its partition can neither be shared nor follow a node that is renumbered.
    if not pins and all(count * ranks % world == 0 for ranks in topology.ranks):
        return msgspec.structs.replace(old, nodes=_share_partitions(old, topology, kept))
    nodes = planned_nodes(topology)
    partitions = _recut(old, nodes, kept, pins, group_starts)
    needed = len(old.datasets) if old.weights else 1
    # A few large groups can leave a node with fewer groups than ranks.
    if any(len({dataset for dataset, _, _ in partition}) < needed for partition in partitions):
        partitions = deal(old.datasets, world, old.seed, old.window, pins, group_starts)
    return msgspec.structs.replace(old, nodes=nodes, partitions=partitions)


def _share_partitions(old: Manifest, topology: Topology, kept: list[int]) -> list[Node]:
    quotas = [len(old.partitions) * ranks // topology.world_size for ranks in topology.ranks]
    own = [old.nodes[node].partitions[:quota] for node, quota in zip(kept, quotas, strict=False)]
    own += [[]] * (len(quotas) - len(own))
    spare = iter(sorted(set(range(len(old.partitions))).difference(*own)))
    return [
        Node(ranks=ranks, partitions=sorted([*held, *itertools.islice(spare, quota - len(held))]))
        for ranks, quota, held in zip(topology.ranks, quotas, own, strict=True)
    ]


def _recut(
    old: Manifest, nodes: list[Node], kept: list[int], pins: dict[tuple[int, int], int], group_starts: GroupStarts
) -> list[Partition]:
    """Each dataset is shared out by itself, so that every partition keeps the same mix."""
    partitions: list[Partition] = [[] for node in nodes for _ in node.partitions]
    share = level if pins else even_shares
    edges = [_shard_edges(old, dataset) for dataset in range(len(old.datasets))]
    for (dataset, shard), rank in sorted(pins.items()):
        partitions[rank].append((dataset, edges[dataset][shard], edges[dataset][shard + 1]))
    for dataset in range(len(old.datasets)):
        groups = None if old.window else group_starts(dataset)
        held = [_holding(old, node, dataset, edges[dataset], pins) for node in old.nodes]
        loads = list(map(length, partitions))
        sizes = share(loads, sum(length(_ranges(holding)) for holding in held))
        quotas = [sum(sizes[partition] for partition in node.partitions) for node in nodes]
        for number, (node, ranges) in enumerate(zip(nodes, _exchange(held, kept, quotas, groups), strict=True)):
            shares = share([loads[partition] for partition in node.partitions], length(ranges))
            earlier = old.nodes[kept[number]].partitions if number < len(kept) else []
            # Groups are cut afresh, since that balances them best.
            parts = (
                _within_node(dataset, ranges, shares, [old.partitions[each] for each in earlier])
                if groups is None
                else cut(ranges, shares, groups)
            )
            for partition, part in zip(node.partitions, parts, strict=True):
                partitions[partition] += part
    return list(map(merged, partitions))


def _within_node(dataset: int, ranges: Partition, shares: list[int], earlier: list[Partition]) -> list[Partition]:
    """Share a node's samples among its partitions.

    Samples stay in their old partition where they can, because resuming in mid-epoch has to count every one that moves.
    """
    spare = union((start, stop) for _, start, stop in ranges)
    parts: list[Partition] = [[] for _ in shares]
    for number, (share, partition) in enumerate(zip(shares, earlier, strict=False)):
        own = spans_by_dataset(partition).get(dataset, [])
        present = [(dataset, *span) for span in without(own, without(own, spare))]
        (parts[number],) = cut(present, [min(share, length(present))])
        spare = without(spare, (each[1:] for each in parts[number]))
    lacking = [share - length(part) for share, part in zip(shares, parts, strict=True)]
    return [part + more for part, more in zip(parts, cut([(dataset, *span) for span in spare], lacking), strict=True)]


def _shard_edges(manifest: Manifest, dataset: int) -> list[int]:
    edges: list[int] = Numbering(manifest.datasets[dataset], manifest.window).segment_sample_starts.tolist()
    # Aligned datasets must be cut alike, though their shard counts may differ.
    return [0, edges[-1]] if manifest.datasets[dataset].arrangement == "aligned" else edges


def _holding(old: Manifest, node: Node, dataset: int, edges: list[int], pins: Collection[tuple[int, int]]) -> Holding:
    """A node's samples by shard. Partial shards come first, to be kept: moving one costs a whole shard's fetch."""
    holding: Holding = {}
    for partition in node.partitions:
        for _, start, stop in (each for each in old.partitions[partition] if each[0] == dataset):
            for shard in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
                if (dataset, shard) not in pins:
                    holding.setdefault(shard, []).append(
                        (dataset, max(start, edges[shard]), min(stop, edges[shard + 1]))
                    )
    return dict(sorted(holding.items(), key=lambda item: length(item[1]) == edges[item[0] + 1] - edges[item[0]]))


def _ranges(holding: Holding) -> Partition:
    return merged([each for ranges in holding.values() for each in ranges])


def _exchange(held: list[Holding], kept: list[int], quotas: list[int], groups: Indices | None) -> list[Partition]:
    """Each new node's samples: what it had, then what is spare in shards that it has, then what must move."""
    own: list[Partition] = [[] for _ in quotas]

    def fill(node: int, source: Holding, shards: list[int]) -> None:
        room = quotas[node] - length(own[node])
        for shard in shards:
            size = length(source.get(shard, []))
            if size and room > 0:
                taken, source[shard] = cut(source[shard], [min(room, size), max(0, size - room)], groups)
                own[node] += taken
                room -= size

    for node, was in enumerate(kept):
        fill(node, held[was], list(held[was]))
    spare: Holding = {}
    for shard, ranges in itertools.chain.from_iterable(holding.items() for holding in held):
        spare.setdefault(shard, []).extend(ranges)
    for node, was in enumerate(kept):
        fill(node, spare, list(held[was]))
    moving = _ranges(spare)
    wanted = level([length(ranges) - quota for ranges, quota in zip(own, quotas, strict=True)], length(moving))
    return [merged(ranges + taken) for ranges, taken in zip(own, cut(moving, wanted, groups), strict=True)]
