"""Cutting runs of samples into parts."""

import itertools
from collections.abc import Sequence

import numpy as np

from shardtool.documents.manifest import Partition, Range, length
from shardtool.permutation import Indices


def even_cuts(total: int, parts: int) -> list[int]:
    return [part * total // parts for part in range(parts + 1)]


def balanced_cuts(boundaries: Indices, shares: Sequence[int], least: int = 1) -> list[int]:
    """Which of `boundaries` cut them into parts near `shares`, each of at least `least` groups if there are enough.

    Each part aims at its share of what is left, so one giant group does not starve the parts after it.
    """
    last = len(boundaries) - 1
    chosen = [0]
    shares_left, parts_left = sum(shares), sum(share > 0 for share in shares)
    for share in shares:
        here = best = chosen[-1]
        if share:
            parts_left -= 1
            target = int(boundaries[here]) + int(boundaries[-1] - boundaries[here]) * share // shares_left
            above = min(last, max(1, int(np.searchsorted(boundaries, target))))
            best = above if boundaries[above] - target <= target - boundaries[above - 1] else above - 1
            best = max(here, min(max(best, here + least), last - parts_left * least))
        shares_left -= share
        chosen.append(best)
    return chosen


def level(loads: Sequence[int], amount: int) -> list[int]:
    """Share `amount` out so that the totals are as equal as they can be."""
    order = sorted(range(len(loads)), key=loads.__getitem__)
    totals = list(itertools.accumulate(loads[number] for number in order))
    takers = max(n for n in range(1, len(loads) + 1) if loads[order[n - 1]] * n - totals[n - 1] <= amount)
    height, extra = divmod(totals[takers - 1] + amount, takers)
    shares = [0] * len(loads)
    for place, number in enumerate(order[:takers]):
        shares[number] = height - loads[number] + (place < extra)
    return shares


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
