"""What a plan costs."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shardtool.core.arguments import counted
from shardtool.documents.dataset import dataset_names
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest, length
from shardtool.documents.shard_files import disk_sizes, fetched_sizes
from shardtool.partitioning import overview
from shardtool.partitioning.residency import Residencies, most_lanes
from shardtool.planning.datasets import LocatedDataset
from shardtool.planning.drafts import Draft
from shardtool.planning.growing import Growth
from shardtool.planning.replanning import survivors
from shardtool.schedule.advice import remainder_advice
from shardtool.schedule.first_shards import first_shards
from shardtool.schedule.orders import rest_of_epoch, start_of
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
class WideBlock:
    """How widely a cache mixes a dataset that was never shuffled."""

    name: str
    shards: int  # that a rank reads at a time
    rank_shards: int  # the most that a rank has


@dataclass(frozen=True)
class Planned:
    manifest: str
    samples: int
    shards: int
    unread_shards: int  # tars whose published counts are checked only when they are fetched
    world_size: int
    partitions: int
    nodes: list[NodeShare]
    shared_bytes: int  # fetched again by a second node
    padding: int  # what the smaller partitions lack of the largest. Only the remainders "pad" and "mask" fill it.
    remainder_advice: str | None  # where a Reader would refuse its default remainder
    short_groups: int  # too short for one window
    moved_bytes: int | None
    kept_partitions: bool | None
    remaining_samples: int | None  # of the interrupted epoch
    remaining_padding: int | None
    exclude_matches: int | None  # the samples or documents that this command's --exclude has matched
    replaced_annotations: list[str]  # that an expression names, and whose newer values the plan now delivers
    refreshed: list[Growth]  # for each dataset that --refresh has looked at
    warnings: list[str]
    cache_bytes: int | None
    block_shards: list[int] | None  # for each dataset
    wide_blocks: list[WideBlock]
    skipped_steps: int  # after the state that was given to --resume
    keeps_order: bool | None  # so that any state of the plan given to --from loads
    datasets: list[overview.DatasetShare]
    phases: list[overview.PhaseShares]
    buckets: overview.BucketShares | None
    history: list[overview.Change]
    key_digest: str | None  # for aligned parties to compare


def report(manifest: Manifest, draft: Draft, url: str) -> Planned:
    old, past, roots = draft.old, draft.past, [each.root for each in draft.located]
    nodes, shared = node_shares(manifest, old, survivors(old, manifest.topology, draft.lost) if old else None)
    lengths, start, stop = manifest.lengths, start_of(manifest), past and past.stop
    remaining = None
    # The run may have moved on since that epoch was carried over.
    if start and start.is_carried and not start.consumed and not (stop and stop.given.identity != start.given):
        remaining = rest_of_epoch(manifest).lengths.tolist()
    names = dataset_names(roots)
    return Planned(
        manifest=str(url),
        samples=sum(lengths),
        shards=sum(len(dataset.shards) for dataset in manifest.datasets),
        unread_shards=sum(bool(shard.version) for dataset in manifest.datasets for shard in dataset.shards),
        world_size=manifest.topology.world_size,
        partitions=len(lengths),
        nodes=list(_with_cache_use(manifest, nodes)) if manifest.cache else nodes,
        shared_bytes=shared,
        padding=_padding(lengths),
        remainder_advice=remainder_advice(manifest),
        short_groups=draft.short_groups,
        moved_bytes=sum(node.moved_bytes or 0 for node in nodes) if old else None,
        kept_partitions=_arrangement(old) == _arrangement(manifest) if old else None,
        remaining_samples=None if remaining is None else sum(remaining),
        remaining_padding=None if remaining is None else _padding(remaining),
        exclude_matches=draft.exclude_matches,
        replaced_annotations=sorted({name for each in draft.located for name in each.replaced}),
        refreshed=draft.refreshed.growth if draft.refreshed else [],
        # A run that is under way cannot change to other shards.
        warnings=[*dict.fromkeys(draft.warnings)] + (_sharing_warnings(manifest, roots) if shared and not old else []),
        cache_bytes=manifest.cache.bytes if manifest.cache else None,
        block_shards=manifest.cache.blocks if manifest.cache else None,
        wide_blocks=_wide_blocks(manifest, draft.located, names) if manifest.cache else [],
        skipped_steps=stop.skipped if stop else 0,
        keeps_order=past.keeps_order(manifest) if past else None,
        datasets=overview.dataset_shares(manifest, names, stop.read if stop else None),
        phases=overview.phase_shares(manifest, names),
        buckets=overview.bucket_shares(manifest),
        history=overview.changes_of(manifest, past.ancestry.plans if past else {}, names),
        key_digest=manifest.key_digest(),
    )


def is_unshuffled(located: LocatedDataset) -> bool:
    """The shards of a resharded dataset are shuffled even if they are named as plain files."""
    index = located.index if located.dataset.arrangement == "source" else None
    return (index or located).dataset.arrangement in ("source", "sequential")


def _wide_blocks(manifest: Manifest, located: list[LocatedDataset], names: list[str]) -> list[WideBlock]:
    rows = zip(located, names, manifest.block_lanes, most_lanes(manifest), strict=True)
    return [WideBlock(name, min(block, lanes), lanes) for each, name, block, lanes in rows if is_unshuffled(each)]


def _arrangement(manifest: Manifest) -> object:
    return manifest.partitions, manifest.block_lanes


def _with_cache_use(manifest: Manifest, nodes: list[NodeShare]) -> Iterator[NodeShare]:
    residencies, first_of = Residencies(manifest), first_shards(manifest, range(len(nodes)))
    fetched, on_disk = (list(map(sizes, manifest.datasets)) for sizes in (fetched_sizes, disk_sizes))
    by_number = [size for sizes in fetched for size in sizes]
    for node in nodes:
        residency = residencies.of_node(node.node)
        yield replace(
            node,
            first_step_bytes=sum(by_number[each] for each in first_of[node.node]),
            kept_bytes=sum(on_disk[d][s] for d, s in residency.kept),
            epoch_bytes=round(sum(fetched[d][s] * times for (d, s), times in residency.refetched.items())),
        )


def node_shares(
    manifest: Manifest, old: Manifest | None = None, kept: list[int] | None = None
) -> tuple[list[NodeShare], int]:
    """Also returns the bytes that are fetched more than once."""
    shares, old_shares = Holdings(manifest), Holdings(old) if old else None
    holders: Counter[tuple[int, int]] = Counter()
    fetched, on_disk = (list(map(sizes, manifest.datasets)) for sizes in (fetched_sizes, disk_sizes))
    nodes = []
    for number, node in enumerate(manifest.nodes):
        keys = shares.of_node(number)
        holders.update(keys)
        previous = kept[number] if kept and number < len(kept) else None
        held = set(old_shares.of_node(previous)) if old_shares and previous is not None else set()
        nodes.append(
            NodeShare(
                number,
                node.ranks,
                sum(length(manifest.partitions[partition]) for partition in node.partitions),
                len(keys),
                sum(fetched[d][s] for d, s in keys),
                sum(on_disk[d][s] for d, s in keys),
                previous,
                sum(fetched[d][s] for d, s in keys if (d, s) not in held) if old else None,
            )
        )
    return nodes, sum((count - 1) * fetched[d][s] for (d, s), count in holders.items())


def _sharing_warnings(manifest: Manifest, roots: Sequence[str]) -> list[str]:
    """A node holds every shard that it reads from, so a few large shards cost much more disk than the data takes."""
    shares, topology = Holdings(manifest), manifest.topology
    held = [0] * len(roots)
    for node in range(topology.nodes):
        for number, shard in shares.of_node(node):
            held[number] += manifest.datasets[number].shards[shard].bytes
    sizes = [sum(shard.bytes for shard in dataset.shards) for dataset in manifest.datasets]
    if sum(held) < _WASTEFUL * sum(sizes):
        return []
    warnings = []
    for dataset, root, size, fetched in zip(manifest.datasets, roots, sizes, held, strict=True):
        if fetched < _WASTEFUL * size or dataset.selection:  # No shards are even under every selection.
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


def _padding(lengths: list[int]) -> int:
    return max(lengths) * len(lengths) - sum(lengths)
