"""What a plan costs."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardtool.core.arguments import counted
from shardtool.documents.manifest import Manifest, NodeShards, length
from shardtool.partitioning.overview import Change, DatasetShare
from shardtool.sources.destinations import folder_beside

_WASTEFUL = 1.3  # times a dataset's size, on all nodes together


@dataclass(frozen=True)
class NodeShare:
    node: int
    ranks: int
    samples: int
    shards: int
    fetch_bytes: int
    disk_bytes: int
    previous_node: int | None = None  # its number in the plan given to --from
    moved_bytes: int | None = None  # the part of `fetch_bytes` that it did not hold under that plan
    # With a cache, `fetch_bytes` and `disk_bytes` are those of the whole share, which the node never holds at once.
    first_step_bytes: int | None = None
    kept_bytes: int | None = None
    epoch_bytes: int | None = None  # fetched in each later epoch


@dataclass(frozen=True)
class Planned:
    manifest: str
    samples: int
    shards: int
    world_size: int
    partitions: int
    nodes: list[NodeShare]
    shared_bytes: int  # fetched again by a second node
    padding: int  # samples that each epoch repeats because partitions differ
    short_groups: int  # too short for one window
    moved_bytes: int | None
    kept_partitions: bool | None
    remaining_samples: int | None  # of the interrupted epoch
    remaining_padding: int | None
    warnings: list[str]
    cache_bytes: int | None = None
    block_shards: list[int] | None = None  # for each dataset
    keeps_order: bool | None = None  # so that any state of the plan given to --from loads
    datasets: list[DatasetShare] = field(default_factory=list)
    history: list[Change] = field(default_factory=list)
    key_digest: str | None = None  # for aligned parties to compare


def node_shares(
    manifest: Manifest, old: Manifest | None = None, kept: list[int] | None = None
) -> tuple[list[NodeShare], int]:
    """Also returns the bytes that are fetched more than once."""
    shares, old_shares = NodeShards(manifest), NodeShards(old) if old else None
    holders: Counter[tuple[int, int]] = Counter()
    nodes = []
    for number, node in enumerate(manifest.nodes):
        places = shares.of_node(number)
        holders.update(places)
        shards = {(d, s): manifest.datasets[d].shards[s] for d, s in places}
        previous = kept[number] if kept and number < len(kept) else None
        held = set(old_shares.of_node(previous)) if old_shares and previous is not None else set()
        nodes.append(
            NodeShare(
                number,
                node.ranks,
                sum(length(manifest.partitions[partition]) for partition in node.partitions),
                len(shards),
                sum(shard.bytes for shard in shards.values()),
                sum(shard.staged_bytes for shard in shards.values()),
                previous,
                sum(shard.bytes for place, shard in shards.items() if place not in held) if old else None,
            )
        )
    return nodes, sum((count - 1) * manifest.datasets[d].shards[s].bytes for (d, s), count in holders.items())


def sharing_warnings(manifest: Manifest, roots: Sequence[str]) -> list[str]:
    """A node holds every shard that it reads from, so a few large shards cost much more disk than the data takes."""
    shares, topology = NodeShards(manifest), manifest.topology
    held = [0] * len(roots)
    for node in range(topology.nodes):
        for number, shard in shares.of_node(node):
            held[number] += manifest.datasets[number].shards[shard].bytes
    sizes = [sum(shard.bytes for shard in dataset.shards) for dataset in manifest.datasets]
    if sum(held) < _WASTEFUL * sum(sizes):
        return []
    warnings = []
    for dataset, root, size, fetched in zip(manifest.datasets, roots, sizes, held, strict=True):
        if fetched < _WASTEFUL * size:
            continue
        # Only the first command knows the keys and the groups, which a plain reshard would shuffle apart.
        if dataset.arrangement == "shuffled" and not manifest.window:
            words = [str(root), folder_beside([str(root)], f"{topology.world_size}-ranks")]
            remedy = f"plan the result of: shardtool reshard {shlex.join(words)} {topology.flags}"
        elif dataset.arrangement == "source" and not manifest.window:  # Its root may hold other files too.
            remedy = f"reshard these files with {topology.flags}."
        else:
            remedy = f"reshard its source with the options that keep its order or groups, and {topology.flags}."
        warnings.append(
            f"{root} has {counted(len(dataset.shards), 'shard')} for {topology.nodes:,} nodes, so nodes share shards "
            f"and together fetch {fetched / size:.1f} times its size. To get a multiple of "
            f"{topology.world_size:,} even shards, which no nodes share, {remedy}"
        )
    return warnings


def padding_of(lengths: list[int]) -> int:
    return max(lengths) * len(lengths) - sum(lengths)
