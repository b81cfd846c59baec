"""Where the sorted samples are cut into shards."""

import heapq
import itertools
from collections.abc import Sequence

from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.operations.ranking import Ranker
from shardtool.partitioning.cuts import balanced_cuts, even_cuts


def cuts_between_groups(boundaries: Indices, shards: int, world_size: int) -> list[int]:
    """Partitions are balanced first, because the fullest one sets the steps of every rank."""
    per_rank = shards // world_size
    ranks = balanced_cuts(boundaries, [1] * world_size, least=per_rank)
    cuts = [0]
    for first, last in itertools.pairwise(ranks):
        own = boundaries[first : last + 1]
        cuts += own[balanced_cuts(own, [1] * per_rank)[1:]].tolist()
    return cuts


def refuse_empty_ranks(rank_rows: Sequence[int], ranker: Ranker, name: str, is_split: bool) -> None:
    """Other datasets may have empty ranks, which read padding. Here that would be the data of another client."""
    if empty := [rank for rank, count in enumerate(rank_rows) if not count]:
        ranks = ", ".join(map(str, empty[:8])) + (f" and {len(empty) - 8:,} more" if len(empty) > 8 else "")
        advice = (
            "Raise --dirichlet, try another --seed, or use fewer ranks."
            if ranker.alpha
            else f"Use fewer ranks, or make a column of the numbers 0 to {len(rank_rows) - 1} with --map."
        )
        larger = " A larger fraction for this split may also do." if is_split else ""
        raise BadInput(f"{name}: --rank-by {ranker.column} leaves rank {ranks} empty. {advice}{larger}")


def shards_by_rank(rank_rows: Sequence[int], shards: int) -> list[int]:
    """Each rank gets one shard, and each further one goes to the rank whose shards are then the fullest."""
    counts = [1] * len(rank_rows)
    fullest = [(-float(rows), rank) for rank, rows in enumerate(rank_rows)]
    heapq.heapify(fullest)
    for _ in range(shards - len(rank_rows)):
        rank = fullest[0][1]
        counts[rank] += 1
        heapq.heapreplace(fullest, (-rank_rows[rank] / counts[rank], rank))
    return counts


def cuts_within_ranks(rank_rows: Sequence[int], counts: Sequence[int]) -> list[int]:
    cuts = [0]
    for rows, count in zip(rank_rows, counts, strict=True):
        cuts += [cuts[-1] + cut for cut in even_cuts(rows, count)[1:]]
    return cuts
