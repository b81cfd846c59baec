"""Where each dataset stands in a reader's state: which passes are under way, and what is left of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardtool.core.runs import Indices
from shardtool.documents.manifest import Manifest, length, range_table
from shardtool.documents.state import State
from shardtool.legacy.orders.carryover import Unread, as_progress
from shardtool.legacy.orders.continued import first_moment, turns_after
from shardtool.legacy.orders.passes import PassFactory
from shardtool.legacy.orders.progress import Carryover, PassProgress, Queue, Shuffle, interrupted_epoch
from shardtool.legacy.orders.spans import Span, divided, size_of, without
from shardtool.legacy.orders.strands import StrandRun
from shardtool.legacy.orders.timeline import DatasetTurns
from shardtool.order.standing import Resting, selected
from shardtool.order.standing import Standing as LaneStanding

_AT_ONCE = 2**16


class BegunPass(NamedTuple):
    """Samples whose pass is under way. The last `left` of them, in the order of `shuffle`, are unread."""

    shuffle: Shuffle
    spans: list[Span]
    left: int


class WaitingPass(NamedTuple):
    """Samples of which none has been read in the pass `number`."""

    dataset: int
    number: int
    spans: list[Span]


@dataclass
class Standing:
    """How far a run has read each dataset. Every sample is in exactly one entry of `begun` or `waiting`."""

    epoch: int
    shuffle: bool
    read: list[int]  # from each dataset, in the whole run
    left_in_epoch: int = 0
    turn: int = 0  # where the weighted mix stands within its period
    begun: list[BegunPass] = field(default_factory=list)
    waiting: list[WaitingPass] = field(default_factory=list)
    carryover: Carryover | None = None  # Shuffles with `is_carried` refer to this.


def standing_of(manifest: Manifest, state: State, consumed: list[int]) -> Standing:
    """Work out how far a state has read, from what each partition has `consumed` of its epoch."""
    passes, recorded = PassFactory(manifest), interrupted_epoch(manifest)
    changed = recorded if isinstance(recorded, PassProgress) else None
    progress, interrupted = _progress_behind(manifest, changed, state), recorded if state.carryover else None
    lengths = interrupted.remaining if interrupted else list(map(length, manifest.partitions))
    left_in_epoch = sum(lengths) - sum(consumed)
    if isinstance(interrupted, Carryover):
        progress, consumed = as_progress(manifest, interrupted, consumed), [0] * len(consumed)
    read = list(progress.read) if progress else _read_before_ordinary_epochs(changed, state, passes)
    standing = Standing(state.epoch, state.shuffle, read, left_in_epoch)
    standing.carryover = progress.carryover if progress else None
    for partition, held in enumerate(passes.held):
        if progress:
            turns = turns_after(manifest, progress, partition)
            moment = first_moment(progress, partition, state.epoch, lengths[partition]) + consumed[partition]
        else:
            turns = DatasetTurns(list(map(size_of, held.values())), manifest.weights)
            moment = state.epoch * lengths[partition] + consumed[partition]
        if manifest.weights and not partition:
            standing.turn = (moment + (progress.turn if progress else 0)) % sum(manifest.weights)
        for dataset, draws in zip(held, turns.draws_before(moment), strict=True):
            standing.read[dataset] += draws
            _add_stream(standing, passes, progress, partition, dataset, draws)
    return standing


def as_lanes(manifest: Manifest, standing: Standing, edges: Indices) -> LaneStanding:
    """The same standing in lanes that end at `edges`. It works out every unread sample of the passes under way."""
    passes, cells = PassFactory(manifest), edges.tolist()
    unread = Unread(manifest, standing.carryover) if standing.carryover else None
    ranges = range_table(manifest, range(len(manifest.partitions)))
    owners, firsts, _ = ranges[:, np.argsort(ranges[1])]
    result = LaneStanding(standing.read, standing.left_in_epoch, standing.turn, [], [])

    def lanes(dataset: int, spans: list[Span]) -> Iterator[tuple[int, int, int]]:
        first = int(passes.first_ids[dataset])
        for _, (start, stop) in divided([(first + start, first + stop) for start, stop in spans], cells):
            yield int(owners[firsts.searchsorted(start, side="right") - 1]), start, stop

    for dataset, number, spans in standing.waiting:
        result.resting.extend(Resting(*lane, number) for lane in lanes(dataset, spans))
    for shuffle, spans, left in standing.begun:
        run, places = StrandRun(passes, shuffle, spans, left, unread), passes.places(shuffle.dataset, spans)
        are_unread = np.zeros(places.samples, np.bool_)
        for first in range(0, left, _AT_ONCE):
            are_unread[places.places(run.ids(np.arange(first, min(left, first + _AT_ONCE))))] = True
        place = 0
        for partition, start, stop in lanes(shuffle.dataset, spans):
            own, place = are_unread[place : place + stop - start], place + stop - start
            result.resting.append(Resting(partition, start, stop, shuffle.number + 1))
            if own.any():
                result.unread.append(selected(partition, shuffle.number, start + np.flatnonzero(own)))
    return result


def _progress_behind(manifest: Manifest, progress: PassProgress | None, state: State) -> PassProgress | None:
    """The manifest's progress, or None if the state is in an epoch whose order does not depend on it."""
    is_later = progress and manifest.weights and state.epoch > progress.epoch and state.shuffle == progress.shuffle
    return progress if state.carryover or is_later else None


def _read_before_ordinary_epochs(progress: PassProgress | None, state: State, passes: PassFactory) -> list[int]:
    """The correction to each dataset's count of samples read.

    Ordinary epochs count their draws as if the manifest had been in use since epoch 0, but a dataset may have been
    added later.
    """
    sizes = np.diff(passes.first_ids).tolist()
    if not progress or passes.manifest.weights or state.epoch <= progress.epoch:
        return [0] * len(sizes)
    return [
        read + sum(queues[dataset].samples for queues in progress.queues) - (progress.epoch + 1) * size
        for dataset, (read, size) in enumerate(zip(progress.read, sizes, strict=True))
    ]


def _add_stream(
    standing: Standing, passes: PassFactory, progress: PassProgress | None, partition: int, dataset: int, draws: int
) -> None:
    """What is left of one partition's stream of one dataset after so many draws."""
    queue = progress.queues[partition][dataset] if progress else Queue()
    held = passes.held[partition][dataset]
    pending: list[BegunPass] = []
    for stage in queue.stages:
        assert progress
        sizes = [strand.left for strand in stage]
        taken = DatasetTurns(sizes, None).draws_before(min(draws, sum(sizes)))
        draws -= sum(taken)
        pending += [
            BegunPass(progress.shuffles[strand.shuffle], strand.spans, strand.left - count)
            for strand, count in zip(stage, taken, strict=True)
            if count < strand.left
        ]
    whole, drawn = divmod(draws, size_of(held))
    current = passes.ordinary(partition, dataset, queue.next_pass + whole, standing.shuffle)
    pending.append(BegunPass(current, held, size_of(held) - drawn))
    # A sample may be queued for several passes, and stands at the first of them.
    seen: list[Span] = []
    for each in pending:
        if each.left < size_of(each.spans):
            standing.begun.append(each)
        elif spans := without(each.spans, seen):
            standing.waiting.append(WaitingPass(dataset, each.shuffle.number, spans))
        seen += each.spans
