"""Where each dataset stands in a reader's state: which passes are under way, and what is left of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardtool.core.errors import BadInput
from shardtool.core.spans import Span, size_of, without
from shardtool.documents.history import Carryover, PassProgress, Queue, Shuffle
from shardtool.documents.manifest import Manifest, length
from shardtool.documents.state import State
from shardtool.order.continued import first_moment, turns_after
from shardtool.order.passes import PassFactory
from shardtool.order.timeline import DatasetTurns
from shardtool.schedule.states import carried_into, layout_of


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


def misfit(state: State, manifest: Manifest) -> str | None:
    """How the manifest that the state was saved with differs from this one."""
    state, interrupted = carried_into(manifest, state), manifest.interrupted
    pace = state.binding_pace(len(manifest.partitions))
    checks = (
        (state.data == manifest.data_identity(), "other data, weights or windows"),
        (state.plan == manifest.plan_identity(), "other partitions or another seed"),
        (state.carryover in (None, interrupted and interrupted.name), "another interrupted epoch"),
        (pace is None or pace.layout == layout_of(manifest), "other nodes"),
    )
    return next((difference for fits, difference in checks if not fits), None)


def checked_state(state: State, name: str, old: Manifest, old_name: str) -> State:
    """The state as a reader of the old manifest would hold it."""
    if difference := misfit(state, old):
        earlier = [each.manifest for each in old.history if each.could_have_saved(state)]
        if earlier:
            raise BadInput(f"{name} belongs to {earlier[-1]}, an earlier plan of {old_name} that is gone. Restore it.")
        raise BadInput(
            f"{name} was saved with {difference} than the manifest given to --from has. Name the manifest that the "
            "run was using."
        )
    state = carried_into(old, state)
    if state.pace is None and state.consumed % len(old.partitions):
        raise BadInput(f"{name} is damaged: its position fits no step. Pass what state_dict() returned.")
    return state


def standing_of(manifest: Manifest, state: State) -> Standing:
    """Work out how far a state has read. This needs only counts."""
    passes, progress = PassFactory(manifest), _progress_behind(manifest, state)
    interrupted = manifest.interrupted if state.carryover else None
    lengths = interrupted.remaining if interrupted else list(map(length, manifest.partitions))
    consumed = _consumed_by_partition(state, manifest, lengths)
    left_in_epoch = sum(lengths) - sum(consumed)
    if isinstance(interrupted, Carryover):
        from shardtool.legacy.carryover import as_progress

        progress, consumed = as_progress(manifest, consumed), [0] * len(consumed)
    read = list(progress.read) if progress else _read_before_ordinary_epochs(manifest, state, passes)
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


def _progress_behind(manifest: Manifest, state: State) -> PassProgress | None:
    """The manifest's progress, or None if the state is in an epoch whose order does not depend on it."""
    progress = manifest.progress
    is_later = progress and manifest.weights and state.epoch > progress.epoch and state.shuffle == progress.shuffle
    return progress if state.carryover or is_later else None


def _read_before_ordinary_epochs(manifest: Manifest, state: State, passes: PassFactory) -> list[int]:
    """The correction to each dataset's count of samples read.

    Ordinary epochs count their draws as if the manifest had been in use since epoch 0, but a dataset may have been
    added later.
    """
    progress, sizes = manifest.progress, np.diff(passes.first_ids).tolist()
    if not progress or manifest.weights or state.epoch <= progress.epoch:
        return [0] * len(sizes)
    return [
        read + sum(queues[dataset].samples for queues in progress.queues) - (progress.epoch + 1) * size
        for dataset, (read, size) in enumerate(zip(progress.read, sizes, strict=True))
    ]


def _consumed_by_partition(state: State, manifest: Manifest, lengths: list[int]) -> list[int]:
    consumed = [0] * len(lengths)
    for node in manifest.nodes:
        turns = state.consumed * len(node.partitions) // len(lengths)
        for place, partition in enumerate(node.partitions):
            consumed[partition] = min(lengths[partition], -((place - turns) // len(node.partitions)))
    return consumed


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
