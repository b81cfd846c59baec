"""Dealing datasets out to ranks."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from shardtool.core.arguments import Topology, counted
from shardtool.core.errors import BadInput
from shardtool.core.permutation import shuffled
from shardtool.core.runs import Indices
from shardtool.documents.dataset import Dataset
from shardtool.documents.manifest import Manifest, Node, Numbering, Partition, Window, entry_starts, length
from shardtool.partitioning.cuts import cut, even_cuts, even_shares, level, merged

# The rows at which a dataset's groups start, or None where it may be cut anywhere
GroupStarts = Callable[[int], Indices | None]


def planned_nodes(topology: Topology) -> list[Node]:
    """Rank r reads partition r."""
    firsts = itertools.accumulate(topology.ranks, initial=0)
    return [
        Node(ranks=ranks, partitions=list(range(first, first + ranks)))
        for ranks, first in zip(topology.ranks, firsts, strict=False)
    ]


def plain_manifest(dataset: Dataset, topology: Topology, seed: int) -> Manifest:
    """The manifest that `reshard` writes. A grouped dataset must have been resharded for so many ranks."""
    # A shard begins with a group, and with fewer shards than ranks it has no other.
    starts = Numbering(dataset, None).row_starts if dataset.arrangement == "grouped" else None
    partitions = deal([dataset], topology.world_size, seed, group_starts=lambda _: starts)
    return Manifest(
        order="lanes-1", seed=seed, nodes=planned_nodes(topology), partitions=partitions, datasets=[dataset]
    )


def check_assignment(dataset: Dataset, ranks: int) -> None:
    if dataset.rank_shards and len(dataset.rank_shards) != ranks:
        raise BadInput(
            f"--rank-by has assigned a dataset's samples to {counted(len(dataset.rank_shards), 'rank')}, so it cannot "
            f"be planned for {ranks:,}. Keep that number of ranks, or reshard it again."
        )


def deal(
    datasets: Sequence[Dataset],
    ranks: int,
    seed: int,
    window: Window | None = None,
    pins: Mapping[tuple[int, int], int] | None = None,
    group_starts: GroupStarts = lambda _: None,
    dealt: Sequence[Partition] = (),
) -> list[Partition]:
    """One partition for each rank, possibly empty. `pins` maps (dataset, shard) to a rank.

    The partitions in `dealt` hold the first datasets already, and only the others are added to them.
    """
    pins = pins or {}
    for dataset in datasets:
        check_assignment(dataset, ranks)
    usual = _usual_orders(datasets, ranks, seed, window) if any(each.selection for each in datasets) else {}
    starts = [
        (entry_starts(dataset, window) if usual else Numbering(dataset, window).segment_sample_starts).tolist()
        for dataset in datasets
    ]
    partitions: list[Partition] = [list(each) for each in dealt] or [[] for _ in range(ranks)]
    first = max((number + 1 for partition in dealt for number, _, _ in partition), default=0)
    for (number, shard), rank in sorted(pins.items()):
        if number >= first:
            partitions[rank].append((number, starts[number][shard], starts[number][shard + 1]))
    loads = list(map(length, partitions))
    for number, dataset in list(enumerate(datasets))[first:]:
        is_free = window or pins or (usual and dataset.arrangement != "aligned")
        runs = None if is_free else _runs(dataset, starts[number], loads, seed, number)
        if dataset.rank_shards:
            edges = [starts[number][shard] for shard in itertools.accumulate(dataset.rank_shards, initial=0)]
            parts = [[(number, start, stop)] for start, stop in itertools.pairwise(edges)]
        elif runs:
            parts = _longest_to_emptiest([[(number, *run)] for run in runs], loads)
        else:
            count = len(starts[number]) - 1
            # Sequences that share shards stay in order, or every node would fetch every shard.
            order = range(count) if window and dataset.sequences else shuffled(count, seed, "shards", number)
            order = usual.get(number, order)
            free = merged(
                [(number, starts[number][n], starts[number][n + 1]) for n in order if (number, n) not in pins]
            )
            # Without pins every rank gets its part of every dataset, so that all can draw the same mix.
            sizes = (level if pins else even_shares)(loads, length(free))
            parts = cut(free, sizes, None if window else group_starts(number))
        for partition, part in zip(partitions, parts, strict=True):
            partition += part
        loads = [load + length(part) for load, part in zip(loads, parts, strict=True)]
    return list(map(merged, partitions))


def _usual_orders(datasets: Sequence[Dataset], ranks: int, seed: int, window: Window | None) -> dict[int, list[int]]:
    """Each dataset's shards in the order of the ranks that would have them without a selection.

    Cut evenly in that order, any selection leaves a node its usual shards, apart from those at its two ends.
    """
    whole = [replace(dataset, selection=None) for dataset in datasets]
    edges = [entry_starts(dataset, window).tolist() for dataset in whole]
    orders: dict[int, list[int]] = {number: [] for number in range(len(datasets))}
    for number, start, stop in itertools.chain.from_iterable(deal(whole, ranks, seed, window)):
        orders[number] += range(bisect.bisect(edges[number], start) - 1, bisect.bisect_left(edges[number], stop))
    return {number: list(dict.fromkeys(order)) for number, order in orders.items()}


def _runs(
    dataset: Dataset, shard_starts: list[int], loads: list[int], seed: int, number: int
) -> list[tuple[int, int]] | None:
    """One run of a resharded dataset for each rank, if that suits it.

    Where runs begin inside shards, neighbours are dealt together, so that few shards serve two nodes.
    """
    ranks, shards = len(loads), len(dataset.shards)
    cuts = even_cuts(shard_starts[-1], ranks)
    if dataset.arrangement == "aligned":  # must not depend on the shard count, which the other party may not share
        order = [0]
        for depth, factor in enumerate(_prime_factors(ranks)):
            order = _within(order, shuffled(factor, seed, "aligned runs", number, depth))
    elif dataset.arrangement != "source" and shards % ranks == 0:
        cuts, order = shard_starts[:: shards // ranks], shuffled(ranks, seed, "runs", number)
    elif dataset.arrangement in ("shuffled", "sequential") and len(set(loads)) == 1 < math.gcd(shards, ranks):
        blocks = math.gcd(shards, ranks)  # each is whole shards and whole runs
        order = _within(shuffled(blocks, seed, "runs", number), range(ranks // blocks))
    else:
        return None
    return [(cuts[run], cuts[run + 1]) for run in order]


def _within(blocks: Sequence[int], places: Sequence[int]) -> list[int]:
    return [block * len(places) + place for block in blocks for place in places]


def _prime_factors(number: int) -> list[int]:
    """The prime factors, largest first, so that the smallest blocks of ranks have the sizes that nodes usually have."""
    factors = []
    for candidate in range(2, number + 1):
        while number % candidate == 0:
            factors.append(candidate)
            number //= candidate
    return factors[::-1]


def _longest_to_emptiest(runs: list[Partition], loads: list[int]) -> list[Partition]:
    if len(set(loads)) == 1:
        return runs
    takers = sorted(range(len(loads)), key=loads.__getitem__)
    given = dict(zip(takers, sorted(runs, key=length, reverse=True), strict=True))
    return [given[rank] for rank in range(len(loads))]
