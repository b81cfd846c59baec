"""Arithmetic on runs: ranges of numbers that lie end to end, such as the rows of a dataset's shards."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def running_totals(counts: Indices | list[int]) -> Indices:
    """Where each of several runs starts, and then where the last one ends."""
    totals = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=totals[1:])
    return totals


def find_runs(starts: Indices, numbers: Indices) -> tuple[Indices, Indices]:
    """For each number, the run that it lies in and its place within that run."""
    runs = np.searchsorted(starts, numbers, side="right") - 1
    return runs, numbers - starts[runs]


def spans(starts: Indices, counts: Indices) -> Indices:
    """The numbers in several ranges, one range after another."""
    totals = running_totals(counts)
    return np.repeat(starts - totals[:-1], counts) + np.arange(totals[-1])


def by_value(values: Indices) -> Iterator[tuple[int, Indices]]:
    """Each distinct value, with the places that hold it in rising order."""
    order = np.argsort(values, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(values[order])) + 1) if len(order) else ():
        yield int(values[places[0]]), places


def map_by_value(values: Indices, function: Callable[[int, Indices], Indices]) -> Indices:
    result = np.empty(len(values), np.int64)
    for value, places in by_value(values):
        result[places] = function(value, places)
    return result
