"""Cutting runs of samples into parts."""

import bisect
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from shardtool.core.runs import Indices
from shardtool.documents.manifest import Partition, Range, length


def even_cuts(total: int, parts: int) -> list[int]:
    return [part * total // parts for part in range(parts + 1)]


def balanced_cuts(boundaries: Indices, shares: Sequence[int], least: int = 1) -> list[int]:
    """Which of `boundaries` cut them into parts near `shares`, each of at least `least` groups if there are enough.

    The fullest part sets the padding of every other, so it comes first: it is as small as consecutive parts allow.
    """
    last, wanted = len(boundaries) - 1, [share for share in shares if share]
    total, shares_left = int(boundaries[-1] - boundaries[0]), sum(wanted)
    sizes = [total * share // shares_left for share in wanted]

    def first_from(position: int) -> int:
        return int(boundaries.searchsorted(position))

    def last_up_to(position: int) -> int:
        return int(boundaries.searchsorted(position, "right")) - 1

    def cuts_from_the_end(slack: int, find: Callable[[int], int]) -> list[int]:
        cuts = [last]
        for size in reversed(sizes):
            cuts.append(-1 if cuts[-1] < 0 else find(int(boundaries[cuts[-1]]) - max(0, size + slack)))
        return cuts[::-1]

    slacks = range(int(np.diff(boundaries).max()) + 1)
    over = bisect.bisect_left(slacks, True, key=lambda slack: cuts_from_the_end(slack, first_from)[0] == 0)
    under = bisect.bisect_left(slacks, True, key=lambda slack: cuts_from_the_end(-slack, last_up_to)[0] >= 0)
    # Outside these, the parts that follow a cut would be too full or too empty.
    earliest, latest = cuts_from_the_end(over, first_from), cuts_from_the_end(-under, last_up_to)

    chosen = [0]
    for number, (share, size) in enumerate(zip(wanted, sizes, strict=True), 1):
        here, start = chosen[-1], int(boundaries[chosen[-1]])
        target = start + (int(boundaries[-1]) - start) * share // shares_left
        below, above = last_up_to(target), first_from(target)
        best = above if boundaries[above] - target <= target - boundaries[below] else below
        for low, high in (  # each range overrules those before it
            (first_from(start + size - under), latest[number]),
            (earliest[number], last_up_to(start + size + over)),
            (here + least, last - (len(wanted) - number) * least),
        ):
            best = min(max(best, low), high)
        chosen.append(max(here, best))
        shares_left -= share
    return [chosen[number] for number in itertools.accumulate(map(bool, shares), initial=0)]


def level(loads: Sequence[int], amount: int) -> list[int]:
    """Share `amount` out so that the totals are as equal as they can be."""
    order = sorted(range(len(loads)), key=loads.__getitem__)
    totals = list(itertools.accumulate(loads[number] for number in order))
    takers = max(n for n in range(1, len(loads) + 1) if loads[order[n - 1]] * n - totals[n - 1] <= amount)
    height, extra = divmod(totals[takers - 1] + amount, takers)
    shares = [0] * len(loads)
    # What is left over goes to those that take least, which keeps the shares even too.
    for place, number in enumerate(sorted(order[:takers], key=lambda number: -loads[number])):
        shares[number] = height - loads[number] + (place < extra)
    return shares


def even_shares(loads: Sequence[int], amount: int) -> list[int]:
    """Shares of `amount` that differ by at most one, the larger ones going where the load is least."""
    each, extra = divmod(amount, len(loads))
    spaced = np.diff(even_cuts(extra, len(loads))).tolist()  # breaks ties, so that no node gets all the larger ones
    emptiest = set(sorted(range(len(loads)), key=lambda number: (loads[number], -spaced[number]))[:extra])
    return [each + (number in emptiest) for number in range(len(loads))]


def merged(ranges: Sequence[Range]) -> Partition:
    """Without empty ranges, and with neighbours joined."""
    result: Partition = []
    for dataset, start, stop in ranges:
        if start < stop and result and (result[-1][0], result[-1][2]) == (dataset, start):
            result[-1] = (dataset, result[-1][1], stop)
        elif start < stop:
            result.append((dataset, start, stop))
    return result


def cut(ranges: Partition, sizes: Sequence[int], group_starts: Indices | None = None) -> list[Partition]:
    """Consecutive parts of these sizes, or as near as `group_starts` allow. The sizes add up to the ranges."""
    if group_starts is not None and ranges:
        boundaries, before = [], 0
        for _, start, stop in ranges:
            first, last = np.searchsorted(group_starts, [start, stop])
            boundaries.append(group_starts[first:last] - start + before)
            before += stop - start
        offsets = np.concatenate([*boundaries, [length(ranges)]])
        sizes = np.diff(offsets[balanced_cuts(offsets, sizes)]).tolist()
    pending = list(reversed(ranges))
    parts = []
    for size in sizes:
        part = []
        while size:
            dataset, start, stop = pending.pop()
            taken = min(size, stop - start)
            part.append((dataset, start, start + taken))
            size -= taken
            if start + taken < stop:
                pending.append((dataset, start + taken, stop))
        parts.append(merged(part))
    return parts
