"""Sets of whole numbers, each held as a sorted list of (start, stop) pairs."""

import bisect
from collections.abc import Iterable, Iterator, Sequence

from shardtool.documents.manifest import Partition

Span = tuple[int, int]


def spans_by_dataset(partition: Partition) -> dict[int, list[Span]]:
    """The datasets come in order, and the spans of each as they are listed."""
    found: dict[int, list[Span]] = {}
    for dataset, start, stop in sorted(partition, key=lambda each: each[0]):
        found.setdefault(dataset, []).append((start, stop))
    return found


def size_of(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def union(spans: Iterable[Span]) -> list[Span]:
    """Sorted, with neighbours joined."""
    result: list[Span] = []
    for start, stop in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return result


def without(spans: Iterable[Span], removed: Iterable[Span]) -> list[Span]:
    holes, result = union(removed), []
    for start, stop in union(spans):
        for hole in range(bisect.bisect_right(holes, start, key=lambda each: each[1]), len(holes)):
            if holes[hole][0] >= stop:
                break
            if start < holes[hole][0]:
                result.append((start, holes[hole][0]))
            start = holes[hole][1]
        if start < stop:
            result.append((start, stop))
    return result


def divided(spans: Iterable[Span], edges: Sequence[int]) -> Iterator[tuple[int, Span]]:
    """The spans cut at `edges`, each part with the number of the edge before it."""
    for start, stop in spans:
        for number in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
            if edges[number] < edges[number + 1]:
                yield number, (max(start, edges[number]), min(stop, edges[number + 1]))
