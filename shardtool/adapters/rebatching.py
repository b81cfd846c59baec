"""Refusing to batch a stream where its ranks would end at different steps, and so hang.

A stream has no bounds between its steps. With remainder="even" the ranks may have different numbers of samples, such as
21 and 20, of which batches of 4 make 6 and 5.
"""

import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardtool.core.errors import Error
from shardtool.core.runs import Indices
from shardtool.reader.reader import Reader
from shardtool.schedule.run import Run, Step


class Batching(NamedTuple):
    size: int
    drops_last: bool


def dataloaders_batching() -> list[Batching]:
    """That of the DataLoader that is asking for a sample. It tells its dataset nothing, so only the stack shows it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if "possibly_batched_index" in frame.f_code.co_varnames and (fetcher := frame.f_locals["self"]).auto_collation:
            return [Batching(len(frame.f_locals["possibly_batched_index"]), fetcher.drop_last)]
    return []


def may_be_unequal(reader: Reader) -> bool:
    """Whether the ranks' batches of one step may differ in size. With "keep", the user has seen to that."""
    return reader.remainder == "even" or (reader.remainder != "keep" and not reader.run.knows_batch_sizes)


def refuse_unequal_steps(reader: Reader, batchings: Sequence[Batching], workers: int) -> None:
    """The batchings are applied in turn, by each of the workers that share the steps."""
    run = reader.run
    items = _samples(run, reader.next_step(), workers)
    if items is not None:
        for size, drops_last in batchings:
            items = items // size if drops_last else -(-items // size)
        if not np.ptp(items.sum(axis=0)):
            return
    equal = '"pad", "mask" or "drop"' if run.knows_batch_sizes else '"mask" and no batch_budget'
    raise Error(
        "The ranks may have different numbers of samples, so batching this stream would let some end before the "
        "others, and training would hang. Use shardtool.Loader(reader), which takes equal steps. Or give the "
        f'Reader remainder={equal}, or "keep" if the ranks never wait for one another.'
    )


def _samples(run: Run, first: Step, workers: int) -> Indices | None:
    """How many each worker of each rank has left, as a row for each worker. None if one rank cannot know that."""
    count = run.steps_left(first)
    if not run.knows_batch_sizes:
        # Buckets hide how the other ranks' samples fall into steps, but not how many an epoch has.
        is_whole = workers == 1 and not first.consumed and not run.exclusions and run.remainder == "even"
        return run.order(first).lengths[None] if is_whole else None
    full = max(0, count - 2)  # Only the last two steps are short, unless the partitions are uneven.
    if (run.given(run.after(first, full)) - run.given(first)).sum() != full * run.step_size:
        return None
    items = np.array([[len(range(turn, full, workers)) * run.batch_size] * run.world_size for turn in range(workers)])
    for number in range(full, count):
        items[number % workers] += run.batch_sizes(run.after(first, number))
    return items
