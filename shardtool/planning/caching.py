"""Fitting a plan to a cache: the size of its blocks, and whether the cache is large enough."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from shardtool.core.arguments import format_size
from shardtool.core.errors import BadInput, UsageError
from shardtool.documents.manifest import Cache, Manifest
from shardtool.partitioning.residency import Residencies, passing_bytes, resting_bytes
from shardtool.planning.datasets import LocatedDataset
from shardtool.schedule.orders import first_shards

_BLOCKS_IN_A_CACHE = 10
_LARGEST_BLOCK_BYTES = 2**30


@dataclass(frozen=True)
class CacheUse:
    """What a node fetches, in the bytes of the store, and keeps, in those of its disk."""

    first_step_bytes: int
    kept_bytes: int
    epoch_bytes: int  # fetched in each later epoch


def _least(manifest: Manifest) -> int:
    """The smallest cache that every node can work with."""
    residencies = Residencies(manifest)
    return max(residencies.of_node(node).least for node in range(len(manifest.nodes)))


def with_cache(
    manifest: Manifest, size: int, located: list[LocatedDataset], finish: Callable[[Manifest], Manifest]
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
    partitions = max(len(node.partitions) for node in manifest.nodes)
    block_bytes = min(_LARGEST_BLOCK_BYTES, size // partitions // _BLOCKS_IN_A_CACHE) // len(manifest.datasets)
    largest = [max(shard.staged_bytes for shard in dataset.shards) for dataset in manifest.datasets]
    usual = [max(1, block_bytes // max(1, each)) for each in largest]
    old = manifest.cache.blocks if manifest.cache else []
    choices = [old + usual[len(old) :], usual, [1] * len(largest)]
    for blocks in dict.fromkeys(map(tuple, choices)):
        cached = manifest.with_cache(Cache(bytes=size, blocks=list(blocks)))
        are_smallest = max(blocks) == 1
        if not are_smallest and _least(msgspec.structs.replace(cached, progress=None)) > size:
            continue  # These blocks cannot fit, so the slow `finish` is skipped.
        if (least := _least(cached := finish(cached))) <= size:
            return cached
    # The advice is worked out for a larger cache, since that has a longer manifest and may have margins for its files.
    larger = msgspec.structs.replace(cached, cache=Cache(bytes=2 * least, blocks=list(blocks)))
    raise _too_small(cached, size, _least(larger), partitions)


def _rounded_up(size: int) -> str:
    digits = max(0, len(str(size)) - 3)
    return _as_option(-(-size // 10**digits) * 10**digits)


def _as_option(size: int) -> str:
    power = min(4, (len(str(size)) - 1) // 3)
    return f"{size / 1000**power:g}{('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _too_small(manifest: Manifest, size: int, least: int, partitions: int) -> BadInput:
    pairs = [(dataset, shard) for dataset in manifest.datasets for shard in dataset.shards]
    largest = max(shard.bytes for _, shard in pairs)
    # Half of what would just fit leaves room for the larger manifest, and for shards that come out a little large.
    unpacking = max((resting_bytes(*pair) + passing_bytes(*pair)) / max(1, pair[1].bytes) for pair in pairs)
    shard_size = min(largest, size / unpacking / (2 * partitions * len(manifest.datasets) + 1)) / 2
    manifest_bytes = 256 * sum(shard.bytes for _, shard in pairs) / max(1, shard_size)
    digits = 10 ** int(math.log10(max(1, shard_size)))
    smaller = f", or reshard with --shard-size {_as_option(int(shard_size) // digits * digits)}"
    return BadInput(
        f"--cache is {format_size(size)}, but a node needs room for two shards of each dataset for each of its ranks, "
        f"for any that its ranks share, and to unpack one. Pass --cache {_rounded_up(least)} or more"
        f"{smaller if manifest_bytes < size / 4 else ''}."
    )


def cache_use(manifest: Manifest) -> list[CacheUse]:
    """What each node fetches and keeps."""
    residencies, first_of = Residencies(manifest), first_shards(manifest)
    shards = [shard for dataset in manifest.datasets for shard in dataset.shards]
    uses = []
    for number in range(len(manifest.nodes)):
        residency = residencies.of_node(number)
        first = first_of(number)
        kept = (manifest.datasets[dataset].shards[shard] for dataset, shard in residency.kept)
        again = (manifest.datasets[d].shards[s].bytes * times for (d, s), times in residency.refetched.items())
        uses.append(
            CacheUse(
                sum(shards[each].bytes for each in first), sum(each.staged_bytes for each in kept), round(sum(again))
            )
        )
    return uses
