"""Dealing datasets out to ranks."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from shardtool.arguments import Topology
from shardtool.documents.dataset import Dataset
from shardtool.documents.manifest import Node, Numbering, Partition, Window, length
from shardtool.partitioning.cuts import cut, even_cuts, level, merged
from shardtool.permutation import Indices, shuffled

# The rows at which a dataset's groups start, or None where it may be cut anywhere
GroupStarts = Callable[[int], Indices | None]


def planned_nodes(topology: Topology) -> list[Node]:
    """Rank r reads partition r."""
    firsts = itertools.accumulate(topology.ranks, initial=0)
    return [
        Node(ranks=ranks, partitions=list(range(first, first + ranks)))
        for ranks, first in zip(topology.ranks, firsts, strict=False)
    ]


def deal(
    datasets: Sequence[Dataset],
    ranks: int,
    seed: int,
    window: Window | None = None,
    pins: Mapping[tuple[int, int], int] | None = None,
    group_starts: GroupStarts = lambda _: None,
) -> list[Partition]:
    """One partition for each rank, possibly empty. `pins` maps (dataset, shard) to a rank."""
    pins = pins or {}
    starts = [Numbering(dataset, window).stretch_samples.tolist() for dataset in datasets]
    partitions: list[Partition] = [[] for _ in range(ranks)]
    for (number, shard), rank in sorted(pins.items()):
        partitions[rank].append((number, starts[number][shard], starts[number][shard + 1]))
    for number, dataset in enumerate(datasets):
        loads = list(map(length, partitions))
        cuts = None if window or pins else _run_cuts(dataset, starts[number], ranks)
        if cuts:
            parts = _deal_runs(number, cuts, loads, seed)
        else:
            count = len(starts[number]) - 1
            # Sequences that share shards stay in order, or every node would fetch every shard.
            order = range(count) if window and dataset.sequences else shuffled(count, seed, "shards", number)
            free = merged(
                [(number, starts[number][n], starts[number][n + 1]) for n in order if (number, n) not in pins]
            )
            parts = cut(free, level(loads, length(free)), None if window else group_starts(number))
        for partition, part in zip(partitions, parts, strict=True):
            partition += part
    return list(map(merged, partitions))


def _run_cuts(dataset: Dataset, shard_starts: list[int], ranks: int) -> list[int] | None:
    """Where to cut a resharded dataset into one run for each rank, if that suits it."""
    if dataset.arrangement == "aligned":  # must not depend on the shard count, which the other party may not share
        return even_cuts(shard_starts[-1], ranks)
    if dataset.arrangement != "source" and len(dataset.shards) % ranks == 0:
        return shard_starts[:: len(dataset.shards) // ranks]
    return None


def _deal_runs(number: int, cuts: list[int], loads: list[int], seed: int) -> list[Partition]:
    runs = [[(number, cuts[run], cuts[run + 1])] for run in shuffled(len(loads), seed, "runs", number)]
    if not any(loads):
        return runs
    # The longer runs go to the ranks that have least.
    takers = sorted(range(len(loads)), key=loads.__getitem__)
    given = dict(zip(takers, sorted(runs, key=length, reverse=True), strict=True))
    return [given[rank] for rank in range(len(loads))]
