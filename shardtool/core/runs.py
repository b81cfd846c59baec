"""Arithmetic on runs: ranges of numbers that lie end to end, such as the rows of a dataset's shards."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_WORTH_GUESSING = 1024


def running_totals(counts: Indices | NDArray[np.bool_] | list[int]) -> Indices:
    """Where each of several runs starts, and then where the last one ends."""
    totals = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=totals[1:])
    return totals


def find_runs(starts: Indices, numbers: Indices) -> tuple[Indices, Indices]:
    """For each number, the run that it lies in and its place within that run."""
    if len(numbers) < _WORTH_GUESSING or starts[-1] <= 0 or len(starts) < 3:
        runs = np.searchsorted(starts, numbers, side="right") - 1
    else:
        # Runs are mostly of one length, as shards are, and then arithmetic finds them faster than a search.
        runs = (numbers * ((len(starts) - 1) / starts[-1])).astype(np.int64).clip(0, len(starts) - 2)
        missed = np.flatnonzero((numbers < starts.take(runs)) | (numbers >= starts[1:].take(runs)))
        runs[missed] = np.searchsorted(starts, numbers[missed], side="right") - 1
    return runs, numbers - starts.take(runs)


def find_run(starts: Indices, number: int) -> tuple[int, int]:
    """As `find_runs`, for one number. From a shard's number through all datasets, it gives its dataset and place."""
    run = int(starts.searchsorted(number, side="right")) - 1
    return run, int(number - starts[run])


def numbers_in_runs(starts: Indices, counts: Indices) -> Indices:
    """All the numbers of each run, one run after another."""
    totals = running_totals(counts)
    numbers: Indices = np.repeat(starts - totals[:-1], counts) + np.arange(totals[-1])
    return numbers


def distinct(values: Indices) -> Indices:
    """The distinct values, in no set order. If they lie close together, counting them beats `np.unique`."""
    if not len(values) or values.max() - (least := values.min()) > 16 * len(values):
        return np.array(list(set(values.tolist())), np.int64)
    found: Indices = np.flatnonzero(np.bincount(values - least)) + least
    return found


def by_value(values: Indices) -> Iterator[tuple[int, Indices]]:
    """Each distinct value, with the places that hold it in rising order."""
    order = np.argsort(values, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(values[order])) + 1) if len(order) else ():
        yield int(values[places[0]]), places


def map_by_value(values: Indices, function: Callable[[int, Indices], Indices]) -> Indices:
    """Call `function(value, places)` once for each distinct value, and put its results at those places."""
    if len(values) and (values == values[0]).all():
        return function(int(values[0]), np.arange(len(values)))
    result = np.empty(len(values), np.int64)
    for value, places in by_value(values):
        result[places] = function(value, places)
    return result


def widened(numbers: Indices, largest_factor: int) -> Indices:
    """The numbers as Python's integers, if a product of two factors could overflow."""
    return numbers.astype(object) if largest_factor >= 2**31 else numbers
