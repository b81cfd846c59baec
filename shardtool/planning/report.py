"""What a plan costs."""

from collections import Counter
from dataclasses import dataclass, field

from shardtool.documents.manifest import Manifest, Shares, length
from shardtool.partitioning.overview import Change, DatasetShare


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


def node_shares(
    manifest: Manifest, old: Manifest | None = None, kept: list[int] | None = None
) -> tuple[list[NodeShare], int]:
    """Also returns the bytes that are fetched more than once."""
    shares, old_shares = Shares(manifest), Shares(old) if old else None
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


def padding_of(lengths: list[int]) -> int:
    return max(lengths) * len(lengths) - sum(lengths)
