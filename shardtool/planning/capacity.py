"""Whether a plan fits the nodes' disks, and how many nodes would."""

import bisect
from collections.abc import Iterator

from shardtool.core import limits
from shardtool.core.arguments import Topology, format_size
from shardtool.core.errors import BadInput
from shardtool.documents.manifest import Manifest
from shardtool.planning.drafts import Draft
from shardtool.planning.report import node_shares

_TRIED_ONE_BY_ONE = 64  # nodes; larger plans take too long to try them all


def check_disk(manifest: Manifest, draft: Draft, room: int) -> None:
    needed = _fullest(manifest)
    if min(needed, manifest.cache.bytes if manifest.cache else needed) <= room:
        return
    if manifest.cache:
        cache, disk = format_size(manifest.cache.bytes), format_size(room)
        raise BadInput(f"--cache is {cache}, but --disk is only {disk}. Lower --cache.")
    largest = max(shard.staged_bytes for dataset in manifest.datasets for shard in dataset.shards)
    if manifest.is_assigned:
        advice = "--rank-by fixes the ranks: put fewer of them on a node"
    elif largest <= room and (topology := _topology_that_fits(manifest, draft, room)):
        advice = f"{topology.nodes:,} nodes would fit: plan for {topology.flags}"
    elif manifest.pins and largest <= room:
        advice = "More nodes would not help: pin less to one node"
    else:
        advice = (
            f"No number of nodes was found to fit, since a node holds every shard that it reads from and they take up "
            f"to {format_size(largest)}: reshard with a smaller --shard-size"
        )
    sizes = [format_size(size) for size in (needed, room)]
    if sizes[0] == sizes[1]:
        sizes = [f"{size:,} bytes" for size in (needed, room)]
    raise BadInput(
        f"A node needs {sizes[0]} on disk, but --disk is {sizes[1]}. {advice}, or stage fewer --columns. To fetch the "
        "shards during training instead, pass --cache with that size."
    )


def _fullest(manifest: Manifest) -> int:
    return max(node.disk_bytes for node in node_shares(manifest)[0])


def _topology_that_fits(manifest: Manifest, draft: Draft, room: int) -> Topology | None:
    """A larger topology that fits. Each candidate is planned, because shared shards make any estimate too low."""
    ranks = max(manifest.topology.ranks)
    sizes = [shard.staged_bytes for dataset in manifest.datasets for shard in dataset.shards]
    first = max(manifest.topology.nodes, -(-sum(sizes) // room))
    most = limits.RANKS // ranks

    def fits(nodes: int) -> bool:
        larger = draft.build(Topology((ranks,) * nodes))
        return not draft.shortage(larger) and _fullest(larger) <= room

    # These node counts give every node whole shards, so they may fit even where the next larger count does not.
    counts = {len(dataset.shards) for dataset in manifest.datasets}
    divisors = [nodes for count in counts for nodes in range(first, min(count, most) + 1) if count % nodes == 0]
    too_few = first - 1
    for nodes in sorted({*_ever_wider(first, min(most, 3 * first + _TRIED_ONE_BY_ONE)), *divisors}):
        if fits(nodes):
            return Topology((ranks,) * bisect.bisect_left(range(nodes), True, lo=too_few + 1, key=fits))
        too_few = nodes
    return None


def _ever_wider(first: int, last: int) -> Iterator[int]:
    nodes = first
    while nodes <= last:
        yield nodes
        nodes += 1 if nodes < _TRIED_ONE_BY_ONE else nodes // 4
