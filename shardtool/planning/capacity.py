"""Fitting a plan to the nodes' disks: checking --disk, sizing the blocks of a --cache, and advising what would fit."""

import bisect
import math
from collections.abc import Callable, Iterator

import msgspec

from shardtool.core import limits
from shardtool.core.arguments import Topology, format_size
from shardtool.core.errors import BadInput, UsageError
from shardtool.documents.dataset import Dataset
from shardtool.documents.manifest import Cache, Manifest
from shardtool.documents.shard_files import disk_sizes, files_of
from shardtool.partitioning.residency import Residencies, most_lanes, passing_bytes, resting_bytes
from shardtool.planning.changing import PreviousPlan
from shardtool.planning.datasets import LocatedDataset
from shardtool.planning.drafts import Draft
from shardtool.planning.report import is_unshuffled, node_shares

_TRIED_ONE_BY_ONE = 64  # nodes; larger plans take too long to try them all
_BLOCKS_IN_A_CACHE = 10
_LARGEST_BLOCK_BYTES = 2**30
_HEADROOM = 100  # Wide blocks leave this part of a cache, so that they still fit once a change has added its history.
_WIDENINGS = 2  # The second knows the size of the finished manifest.


def check_disk(manifest: Manifest, draft: Draft, room: int) -> None:
    needed = _fullest(manifest)
    if min(needed, manifest.cache.bytes if manifest.cache else needed) <= room:
        return
    if manifest.cache:
        cache, disk = format_size(manifest.cache.bytes), format_size(room)
        raise BadInput(f"--cache is {cache}, but --disk is only {disk}. Lower --cache.")
    largest = max(max(disk_sizes(dataset)) for dataset in manifest.datasets)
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
    sizes = [size for dataset in manifest.datasets for size in disk_sizes(dataset)]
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


def with_cache(
    manifest: Manifest,
    size: int,
    located: list[LocatedDataset],
    past: PreviousPlan | None,
    finish: Callable[[Manifest], Manifest],
) -> Manifest:
    """Add a cache of `size` bytes. Existing blocks are kept if they fit, so that old states still load.

    `finish` adds whatever depends on the blocks. That takes room too, since the cache holds a copy of the manifest.
    """
    for each in located:
        if manifest.window and each.dataset.sequences:
            raise UsageError(
                f"The windows of {each.root} span its shards, so --cache would fetch each shard twice. Plan the source "
                "files, or reshard them with --group-by."
            )

    def cached(blocks: list[int], size: int = size) -> Manifest:
        return msgspec.structs.replace(manifest, cache=Cache(bytes=size, blocks=blocks))

    partitions = max(len(node.partitions) for node in manifest.nodes)
    block_bytes = min(_LARGEST_BLOCK_BYTES, size // partitions // _BLOCKS_IN_A_CACHE) // len(manifest.datasets)
    usual = [max(1, block_bytes // _largest_for_blocks(each)) for each in manifest.datasets]
    old, smallest = manifest.cache.blocks if manifest.cache else [], [1] * len(usual)
    bare = Residencies(msgspec.structs.replace(cached(usual), rest=None))
    unshuffled = [number for number, each in enumerate(located) if is_unshuffled(each)]
    tried: list[list[int]] = []
    latest = bare  # Only a finished manifest tells what its past takes.

    def choices() -> Iterator[list[int]]:
        if old and past and past.should_keep_blocks(manifest, size):
            yield old
        for narrow in old + usual[len(old) :], usual, smallest:
            for _ in range(_WIDENINGS):
                yield _widened(narrow, unshuffled, manifest, latest, size - size // _HEADROOM)
        yield smallest

    for blocks in choices():
        if blocks in tried or (blocks != smallest and bare.least(blocks) > size):
            continue  # These blocks cannot fit, so the slow `finish` is skipped.
        tried.append(blocks)
        latest = Residencies(finished := finish(cached(blocks)))
        if latest.least(blocks) <= size:
            return finished
    # The advice is tried, since a larger cache has a longer manifest and may have margins for its files.
    advised, least = size, max(size + 1, latest.least(smallest))
    while least > advised:
        advised = _rounded_up(least)
        least = Residencies(finish(cached(smallest, advised))).least(smallest)
    raise _too_small(manifest, size, advised, partitions)


def _widened(
    blocks: list[int], unshuffled: list[int], manifest: Manifest, residencies: Residencies, size: int
) -> list[int]:
    """The same blocks, but those of the `unshuffled` datasets take equal parts of all the room that is left."""
    if not unshuffled:
        return blocks
    lanes = most_lanes(manifest)
    largest = {number: max(1, *disk_sizes(manifest.datasets[number])) for number in unshuffled}

    def of_width(width: int) -> list[int]:
        wide = {number: min(lanes[number], max(1, width // shard)) for number, shard in largest.items()}
        # A pass is cut into equal blocks. What those leave of the room keeps shards for good.
        counts = {number: -(-lanes[number] // most) for number, most in wide.items()}
        return [-(-lanes[number] // counts[number]) if number in wide else most for number, most in enumerate(blocks)]

    widths = sorted({shard * -(-lanes[n] // (k + 1)) for n, shard in largest.items() for k in range(lanes[n])})
    fitting = bisect.bisect_left(widths, True, key=lambda width: residencies.least(of_width(width)) > size)
    return of_width(widths[max(0, fitting - 1)])


def _largest_for_blocks(dataset: Dataset) -> int:
    """Blocks decide the order, so only fat annotations count. States then load into a plan with a new thin one."""
    own, whole = max(shard.disk_bytes for shard in dataset.shards), max(disk_sizes(dataset))
    return max(1, own if own <= whole <= 2 * own else whole)


def _rounded_up(size: int) -> int:
    digits = max(0, len(str(size)) - 3)
    unit: int = 10**digits
    return -(-size // unit) * unit


def _as_option(size: int) -> str:
    power = min(4, (len(str(size)) - 1) // 3)
    return f"{size / 1000**power:g}{('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _too_small(manifest: Manifest, size: int, least: int, partitions: int) -> BadInput:
    pairs = [(shard, files_of(each, number)) for each in manifest.datasets for number, shard in enumerate(each.shards)]
    largest = max(shard.bytes for shard, _ in pairs)
    # Half of what would just fit leaves room for the larger manifest, and for shards that come out a little large.
    unpacking = max(
        sum(resting_bytes(each) + passing_bytes(each.dataset, each.shard) for each in files) / max(1, shard.bytes)
        for shard, files in pairs
    )
    shard_size = min(largest, size / unpacking / (2 * partitions * len(manifest.datasets) + 1)) / 2
    manifest_bytes = 256 * sum(shard.bytes for shard, _ in pairs) / max(1, shard_size)
    digits = 10 ** int(math.log10(max(1, shard_size)))
    smaller = f", or reshard with --shard-size {_as_option(int(shard_size) // digits * digits)}"
    return BadInput(
        f"--cache is {format_size(size)}, but a node needs room for two shards of each dataset for each of its ranks, "
        f"for any that its ranks share, and to unpack one. Pass --cache {_as_option(least)} or more"
        f"{smaller if manifest_bytes < size / 4 else ''}."
    )
