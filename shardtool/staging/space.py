"""Fitting a node's shards, and the room it takes to unpack them, on its disk."""

import contextlib
import heapq
import itertools
import os
import shutil
from collections.abc import Sequence

from shardtool.core.arguments import format_size
from shardtool.core.errors import Error
from shardtool.documents.staged import StagedFolder
from shardtool.folder.fetching import SHARDS_AT_ONCE, NeededShard
from shardtool.partitioning.residency import is_rewritten, passing_bytes
from shardtool.storage.local import PARTIAL_SUFFIX


def shards_at_once(folder: StagedFolder, missing: Sequence[NeededShard], freed: int = 0) -> int:
    """How many shards there is room to unpack at once. Raises if there is not room for one."""
    copied = [
        each for each in missing if not each.is_read_in_place or is_rewritten(each.dataset, each.shard, in_place=True)
    ]
    if not copied:
        return SHARDS_AT_ONCE
    staged = sum(each.stored.disk_bytes for each in copied)
    passing = heapq.nlargest(
        SHARDS_AT_ONCE, (passing_bytes(each.dataset, each.shard, in_place=each.is_read_in_place) for each in copied)
    )
    place = folder.path
    while not os.path.exists(place):
        place = os.path.dirname(place)
    free = shutil.disk_usage(place).free + freed
    if staged + sum(passing) <= free:
        return SHARDS_AT_ONCE
    room = free + _reclaimable(folder, copied) - staged
    if fitting := sum(total <= room for total in itertools.accumulate(passing)):
        return fitting
    raise Error(
        f"{folder.path} has {format_size(free)} of free space, but this node needs "
        f"{format_size(staged + passing[0])}. Make room, pass --prune, or plan for more nodes, fewer --columns "
        "or a smaller --cache."
    )


def _reclaimable(folder: StagedFolder, missing: Sequence[NeededShard]) -> int:
    """Space that is taken by damaged copies of these shards, or by another process that is fetching them."""
    names = os.listdir(folder.shards) if os.path.isdir(folder.shards) else []
    unfinished = [os.path.join(folder.shards, name) for name in names if name.endswith(PARTIAL_SUFFIX)]
    total = 0
    for path in [*unfinished, *(path for each in missing for path in (*each.files.data_paths, each.files.offsets))]:
        with contextlib.suppress(FileNotFoundError):
            total += 512 * os.lstat(path).st_blocks
    return total
