"""From the tokens that each phase should take of each dataset to whole numbers of samples."""

import math
import zlib
from typing import Any

import numpy as np

from shardtool.core.runs import Indices, numbers_in_runs
from shardtool.documents.budget import Quotas, SampleSizes
from shardtool.order.epochs import LaneOrder
from shardtool.order.phases import phase_table
from shardtool.partitioning.quotas import Supply
from shardtool.planning.measuring import Measurer

Table = np.ndarray[Any, Any]  # a row for each phase, and a column for each dataset

_TOLERANCE = 0.002  # of a phase's tokens. It is a fifth of the promise, so the means may do if it is their deviation.
_FEW_SAMPLES = 2**17  # Counting so few costs nothing, and makes sure of the total.
_MOST_ROUNDS, _MOST_WORK = 60, 2**24  # The work is the samples and the streams of all rounds.


def small_phases(samples: Table, sizes: SampleSizes) -> Indices:
    """Those whose tokens are counted sample by sample."""
    spread, counts = np.sqrt(samples @ np.square(sizes.deviations)), samples.sum(axis=1)
    return np.flatnonzero((spread > _TOLERANCE * (samples @ sizes.means)) | ((spread > 0) & (counts <= _FEW_SAMPLES)))


def spans(order: LaneOrder, epoch: int, quotas: Quotas) -> tuple[Indices, Indices]:
    """The draws at which each phase begins and ends, by partition, phase and dataset."""
    everyone = range(len(order.lengths))
    (streams, firsts), table = order.streams(everyone, epoch), phase_table(quotas, everyone)
    stops = streams.timetable.draws_before(firsts)[:, None] + table.cumsum(axis=1)
    return stops - table, stops


def counted(order: LaneOrder, epoch: int, starts: Indices, stops: Indices, measurer: Measurer) -> Table:
    """The real amounts of some spans. One phase at a time is held in memory."""
    everyone, width, rows = range(len(starts)), starts.shape[2], []
    for first, stop in zip(starts.swapaxes(0, 1), stops.swapaxes(0, 1), strict=True):
        counts = (stop - first).ravel()
        streams = np.repeat(np.arange(len(counts)), counts)
        ids = order.drawn(everyone, epoch, streams, numbers_in_runs(first.ravel(), counts))
        rows.append(np.bincount(streams % width, measurer.of(ids), width))
    return np.array(rows, float)


def fitted(
    targets: Table, order: LaneOrder, epoch: int, supply: Supply, room: Indices, sizes: SampleSizes, measurer: Measurer
) -> Quotas:
    """Other counts deal other samples, so small phases are corrected in rounds, and the best round is kept."""
    means = np.where(np.array(sizes.means) > 0, sizes.means, 1)
    wanted, rounds, work = targets / means, list[tuple[tuple[bool, float], Quotas]](), 0
    small = small_phases(wanted, sizes)
    while len(rounds) < _MOST_ROUNDS and work < _MOST_WORK:
        samples = _rounded(wanted, means, room)
        dealt = zlib.compress(supply.dealt(samples.sum(axis=0)).astype("<i8").tobytes(), 3)
        quotas, amounts = Quotas(samples=samples.tolist(), amounts=[], dealt=dealt), samples * means
        if len(small):
            starts, stops = spans(order, epoch, quotas)
            amounts[small] = counted(order, epoch, starts[:, small], stops[:, small], measurer)
        quotas.amounts, errors = amounts.tolist(), (amounts - targets)[small]
        excess = amounts.sum() - targets.sum()
        worst = (abs(np.column_stack([errors, errors.sum(axis=1)])).T / targets[small].sum(axis=1)).max(initial=0)
        rounds.append(((excess < -0.5, worst), quotas))
        if not len(small) or rounds[-1][0] < (False, _TOLERANCE):
            break
        # A long sample may overshoot both ways. Half steps settle, and an aim a little higher keeps the total up.
        aim = targets[small] * _TOLERANCE / 4 * (1 + sum(is_short for (is_short, _), _ in rounds) / 4)
        wanted[small] = (wanted[small] + (aim - errors) / means / min(2, len(rounds))).clip(1e-9 * targets[small])
        work += int(samples[small].sum()) + 16 * len(order.lengths) * len(means)
    return min(rounds, key=lambda each: each[0])[1]


def _rounded(wanted: Table, means: Table, room: Indices) -> Indices:
    """What a phase gets too much or too little, the next makes up for. None ends before its time."""
    samples, owed = np.zeros(wanted.shape, np.int64), np.zeros(len(means))
    for number in np.flatnonzero(wanted.any(axis=1)):
        row, own = wanted[number], samples[number]
        owed += row
        own[:] = np.where(row > 0, owed.round(), 0).clip(0, room)
        filler = np.where(row > 0, np.minimum(row, room - wanted[number:].sum(axis=0)), -np.inf).argmax()
        lacking = math.ceil((owed - own) @ means / means[filler] - 1e-3)
        own[filler] = np.clip(own[filler] + lacking, 0, room[filler])
        owed, room = owed - own, room - own
    return samples
