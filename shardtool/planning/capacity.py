"""Whether a plan fits the nodes' disks, and how many nodes would."""

from collections.abc import Iterator

from shardtool import limits
from shardtool.arguments import Topology, format_size
from shardtool.documents.manifest import Manifest
from shardtool.errors import BadInput
from shardtool.planning.drafts import Draft
from shardtool.planning.report import node_shares

_NODES_PER_SHARD = 4  # by then nearly every node holds a single shard, and more nodes cannot help
_STEPS_PER_DOUBLING = 16


def check_disk(manifest: Manifest, draft: Draft, room: int) -> None:
    needed = _fullest(manifest)
    if needed <= room:
        return
    # A node holds whole shards, and at least one of each dataset.
    largest = [max(shard.staged_bytes for shard in dataset.shards) for dataset in manifest.datasets]
    if max(largest) <= room and (topology := _topology_that_fits(manifest, draft, room)):
        advice = f"{topology.nodes:,} nodes would fit: plan for {topology.flags}"
    elif manifest.pins and max(largest) <= room:
        advice = "More nodes would not help: pin less to one node"
    else:
        advice = (
            f"More nodes would not help, since a node holds whole shards, of up to {format_size(max(largest))}: "
            "reshard with a smaller --shard-size"
        )
    sizes = [format_size(size) for size in (needed, room)]
    if sizes[0] == sizes[1]:
        sizes = [f"{size:,} bytes" for size in (needed, room)]
    raise BadInput(f"A node needs {sizes[0]} on disk, but --disk is {sizes[1]}. {advice}, or stage fewer --columns.")


def _fullest(manifest: Manifest) -> int:
    return max(node.disk_bytes for node in node_shares(manifest)[0])


def _topology_that_fits(manifest: Manifest, draft: Draft, room: int) -> Topology | None:
    """Found by planning it, since shards that two nodes share make any estimate too low."""
    ranks = max(manifest.topology.ranks)
    sizes = [shard.staged_bytes for dataset in manifest.datasets for shard in dataset.shards]
    first = max(manifest.topology.nodes, -(-sum(sizes) // room))
    last = min(limits.RANKS // ranks, _NODES_PER_SHARD * len(sizes))
    # These give every node whole shards, which can fit where the counts around them do not.
    divisors = (
        nodes
        for count in {len(dataset.shards) for dataset in manifest.datasets}
        for nodes in range(first, min(count, last) + 1)
        if count % nodes == 0
    )
    for nodes in sorted({*_ever_wider(first, last), *divisors}):
        larger = draft.build(Topology((ranks,) * nodes))
        if not draft.shortage(larger) and _fullest(larger) <= room:
            return larger.topology
    return None


def _ever_wider(first: int, last: int) -> Iterator[int]:
    nodes = first
    while nodes <= last:
        yield nodes
        nodes += 1 + (nodes - first) // _STEPS_PER_DOUBLING
