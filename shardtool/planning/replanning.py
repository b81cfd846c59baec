"""Fitting an existing plan to other nodes while moving as little as possible."""

import bisect
import itertools
from collections.abc import Sequence

import msgspec

from shardtool.core.arguments import Topology
from shardtool.core.errors import UsageError
from shardtool.core.runs import Indices
from shardtool.documents.dataset import Dataset
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest, Node, Partition, Range, dataset_sizes, entry_starts, length
from shardtool.partitioning.cuts import cut, even_shares, level, merged
from shardtool.partitioning.dealing import GroupStarts, check_assignment, deal, planned_nodes
from shardtool.planning.carrying import is_reselected
from shardtool.planning.choices import pinned_shards
from shardtool.planning.claims import claimed
from shardtool.planning.renumbering import has_grown

_MOST_SLIVERS = 16  # of other nodes' shards that one node takes. Beyond that, survivors fetch a shard each instead.


def survivors(old: Manifest, topology: Topology, lost: Sequence[int]) -> list[int]:
    """The old number of each new node that has one. Added nodes come after these."""
    for node in lost:
        if node >= len(old.nodes):
            raise UsageError(f"--lost {node} names no node. Choose from the old manifest's 0 to {len(old.nodes) - 1}.")
    return [node for node in range(len(old.nodes)) if node not in lost][: topology.nodes]


def replan(
    old: Manifest,
    datasets: list[Dataset],
    topology: Topology,
    kept: list[int],
    group_starts: GroupStarts,
    *,
    must_recut: bool = False,
) -> Manifest:
    """`datasets` are the old ones, perhaps with other selections or further shards."""
    count, world = len(old.partitions), topology.world_size
    before, old = old, msgspec.structs.replace(old, datasets=datasets)
    must_recut |= is_reselected(before, old) or has_grown(before, old)
    if old.is_assigned:  # Each partition stays with its rank's number, on whichever node that now is.
        for dataset in datasets:
            check_assignment(dataset, world)
        partitions = deal(datasets, world, old.seed, old.window, {}, group_starts) if must_recut else old.partitions
        return msgspec.structs.replace(old, nodes=planned_nodes(topology), partitions=partitions)
    pins = pinned_shards(old.pins, old.datasets, world)
    if pins and not must_recut and topology == old.topology and kept == list(range(topology.nodes)):
        return old
    # A pin names a rank, so its partition can neither be shared nor follow a node that is renumbered.
    if not (pins or must_recut) and all(count * ranks % world == 0 for ranks in topology.ranks):
        return msgspec.structs.replace(old, nodes=_share_partitions(old, topology, kept))
    nodes = planned_nodes(topology)
    partitions = _recut(before, datasets, nodes, kept, pins, group_starts)
    sizes = dataset_sizes(old)
    needed = {dataset for dataset, size in enumerate(sizes) if size >= world and old.weights}
    # A few large groups can leave a node with fewer groups than ranks.
    if not all(needed <= {each[0] for each in own} and (own or sum(sizes) < world) for own in partitions):
        partitions = deal(old.datasets, world, old.seed, old.window, pins, group_starts)
    return msgspec.structs.replace(old, nodes=nodes, partitions=partitions)


def shares_badly(manifest: Manifest) -> bool:
    """Whether ranks that share its partitions would split groups, or a node needs more shards than a recut gives it."""
    topology = manifest.topology
    is_shared = len(manifest.partitions) != topology.world_size
    if not manifest.window and any(each.arrangement == "grouped" for each in manifest.datasets):
        return is_shared and max(topology.ranks) > 1
    if manifest.is_aligned:  # The parties' shards differ, and they must decide alike.
        return False
    holdings, sizes = Holdings(manifest), [[shard.bytes for shard in each.shards] for each in manifest.datasets]
    total, cut_shards = sum(map(sum, sizes)), 2 * sum(map(max, sizes))
    return any(
        sum(sizes[d][s] for d, s in holdings.of_node(number)) > total * node.ranks / topology.world_size + cut_shards
        for number, node in enumerate(manifest.nodes)
    )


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
    old: Manifest,
    datasets: list[Dataset],
    nodes: list[Node],
    kept: list[int],
    pins: dict[tuple[int, int], int],
    group_starts: GroupStarts,
) -> list[Partition]:
    """Each dataset is shared out by itself, so that every partition keeps the same mix."""
    partitions: list[Partition] = [[] for node in nodes for _ in node.partitions]
    share = level if pins else even_shares
    edges = [entry_starts(dataset, old.window).tolist() for dataset in datasets]
    for (dataset, shard), rank in sorted(pins.items()):
        partitions[rank].append((dataset, edges[dataset][shard], edges[dataset][shard + 1]))
    held: list[list[Partition]] = [[[] for _ in old.nodes] for _ in old.datasets]
    for number, node in enumerate(old.nodes):
        for each in itertools.chain.from_iterable(old.partitions[partition] for partition in node.partitions):
            held[each[0]][number].append(each)
    loads = list(map(length, partitions))
    for dataset, own in enumerate(held):
        groups = None if old.window else group_starts(dataset)
        old_edges = entry_starts(old.datasets[dataset], old.window).tolist()
        if datasets[dataset].arrangement == "aligned":
            had, has = max(1, old_edges[-1]), edges[dataset][-1]
            scaled = [[(dataset, start * has // had, stop * has // had) for _, start, stop in each] for each in own]
            pieces, claims = _runs(scaled, [2 * node.ranks for node in old.nodes])
        else:
            pieces, claims = _shards(dataset, own, old_edges, edges[dataset], pins)
        sizes = share(loads, length(pieces))
        quotas = [sum(sizes[partition] for partition in node.partitions) for node in nodes]
        claims = [claims[node] for node in kept] + [[]] * (len(nodes) - len(kept))
        for node, ranges in zip(nodes, _exchange(pieces, claims, quotas, groups), strict=True):
            shares = share([loads[partition] for partition in node.partitions], length(ranges))
            for partition, part in zip(node.partitions, cut(ranges, shares, groups), strict=True):
                partitions[partition] += part
                loads[partition] += length(part)
    return list(map(merged, partitions))


def _shards(
    dataset: int, held: list[Partition], old_edges: list[int], edges: list[int], pins: dict[tuple[int, int], int]
) -> tuple[Partition, list[list[int]]]:
    """The shards that may move, and those that each old node has. A part of a shard means the whole file."""
    free = [
        shard for shard in range(len(edges) - 1) if edges[shard] < edges[shard + 1] and (dataset, shard) not in pins
    ]
    had = {shard for shard, (start, stop) in enumerate(itertools.pairwise(old_edges)) if start < stop}
    numbers = {shard: number for number, shard in enumerate(free) if shard in had}

    def shards(start: int, stop: int) -> range:
        return range(bisect.bisect(old_edges, start) - 1, bisect.bisect_left(old_edges, stop))

    claims = [sorted({numbers[n] for _, *ends in own for n in shards(*ends) if n in numbers}) for own in held]
    return [(dataset, edges[shard], edges[shard + 1]) for shard in free], claims


def _runs(held: list[Partition], most: list[int]) -> tuple[Partition, list[list[int]]]:
    """As `_shards`, for parties that must be cut alike whatever their shards. A node keeps only its longest runs."""
    runs = [sorted(merged(sorted(own)), key=lambda each: -_size(each)) for own in held]
    pieces = sorted(itertools.chain.from_iterable(runs))
    return pieces, [
        [bisect.bisect_left(pieces, each) for each in own[:count]] for own, count in zip(runs, most, strict=True)
    ]


def _size(piece: Range) -> int:
    return piece[2] - piece[1]


def _exchange(pieces: Partition, claims: list[list[int]], quotas: list[int], groups: Indices | None) -> list[Partition]:
    """Each new node's samples: first from the pieces that it has, and then from those that must move."""

    def split(piece: Range, size: int) -> tuple[Range | None, Range | None]:
        head, tail = cut([piece], [size, _size(piece) - size], groups)
        return head[0] if head else None, tail[0] if tail else None

    for cut_piece in split, lambda piece, _: (None, piece):
        own, spare = claimed(pieces, claims, quotas, _size, cut_piece)
        moving = merged(sorted(spare.values()))
        wanted = level([length(ranges) - quota for ranges, quota in zip(own, quotas, strict=True)], length(moving))
        taken = cut(moving, wanted, groups)
        usual = max(quotas) * len(pieces) // max(1, length(pieces))
        if max(map(len, taken)) <= 2 * usual + _MOST_SLIVERS:
            break
    return [merged(sorted(ranges + more)) for ranges, more in zip(own, taken, strict=True)]
