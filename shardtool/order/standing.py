"""How far a run has read each lane, which is all that a change of plan needs to know of its past."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardtool.core.runs import Indices, find_runs, running_totals
from shardtool.documents.history import LaneTable, Rest
from shardtool.order.epochs import LaneOrder
from shardtool.order.outlooks import UnderWay


class Remnant(NamedTuple):
    """One row of a LaneTable, with its own bitmap."""

    partition: int
    stage: int
    start: int
    stop: int
    number: int
    size: int
    first: int
    last: int
    bitmap: bytes = b""


def selected(partition: int, number: int, ids: Indices) -> Remnant:
    """A lane of just these samples, whose ids must rise."""
    start, stop = int(ids[0]), int(ids[-1]) + 1
    bits = np.zeros(stop - start, np.bool_)
    bits[ids - start] = True
    return Remnant(
        partition, 0, start, stop, number, len(ids), 0, len(ids), b"" if bits.all() else bytes(np.packbits(bits))
    )


def tabled(remnants: Sequence[Remnant]) -> tuple[LaneTable, list[bytes]]:
    """The remnants as a table, and the bitmaps of those that have one."""
    columns = np.array([each[:-1] for each in remnants], np.int64).reshape(-1, len(Remnant._fields) - 1).T
    numbers = running_totals([bool(each.bitmap) for each in remnants])[:-1]
    return LaneTable._make([*columns, numbers]), [each.bitmap for each in remnants if each.bitmap]


def remnants_in(table: LaneTable, bitmap: Callable[[int], bytes]) -> list[Remnant]:
    """The inverse of `tabled`."""
    rows = np.stack([*table, table.size < table.stop - table.start], axis=1).tolist()
    return [Remnant._make([*row[:-2], bitmap(row[-2]) if row[-1] else b""]) for row in rows]


class Resting(NamedTuple):
    """A partition's own lane, and the next pass that it would begin."""

    partition: int
    start: int
    stop: int
    next_pass: int


class Standing(NamedTuple):
    """How far a run has read."""

    read: list[int]  # from each dataset, in the whole run
    left_in_epoch: int
    turn: int  # where the weighted mix stands within its period
    unread: list[Remnant]  # of the passes that are under way
    resting: list[Resting]
    rest: Rest | None = None  # of the latest change, if this follows from it


def lanes_standing(order: LaneOrder, epoch: int, given: Indices) -> Standing:
    """How far the run has read, once each partition has given so many samples of the epoch."""
    (streams, firsts), rest = order.streams(range(len(given)), epoch), order.rest_behind(epoch)
    holdings, weights = order.holdings, order.holdings.manifest.weights
    draws = streams.timetable.draws_before(firsts + given)
    here = UnderWay(streams, np.arange(draws.size), draws.ravel())
    is_begun = (here.laps < 0) | (here.positions > here.blocks.merge.starts[here.firsts[:-1]])
    is_begun &= np.tile(~holdings.are_common, len(draws))
    unread = here.unread(here.firsts[:-1], np.where(is_begun, here.firsts[1:], here.firsts[:-1]))
    next_passes = streams.first_passes + (here.laps + is_begun).reshape(draws.shape)
    own = streams.own
    passes = next_passes[own.partition, find_runs(holdings.first_ids, own.start)[0]]
    return Standing(
        read=(draws.sum(axis=0) + (rest.read if rest else 0)).tolist(),
        left_in_epoch=int((order.lengths - given).sum()),
        turn=int(firsts[0] + given[0] + (rest.turn if rest else 0)) % sum(weights) if weights else 0,
        unread=remnants_in(unread, order.bitmap),
        resting=list(map(Resting._make, np.stack([own.partition, own.start, own.stop, passes], axis=1).tolist())),
        rest=rest,
    )
