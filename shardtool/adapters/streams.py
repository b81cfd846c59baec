"""A rank's samples one by one, for libraries that do their own batching."""

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtool.adapters.rebatching import Batching, dataloaders_batching, may_be_unequal, refuse_unequal_steps
from shardtool.core.errors import Error
from shardtool.reader.columns import as_samples
from shardtool.reader.cursor import Cursor
from shardtool.reader.reader import Reader
from shardtool.reader.statistics import Delivery
from shardtool.schedule.ranks import dataloader_worker, process_group
from shardtool.schedule.run import Step

_MOST_WORKERS = 1024
_ENDED = "has_ended"


class SampleStream:
    """Each call is one iteration of the reader. With `share_steps`, DataLoader workers take the steps in turn."""

    def __init__(self, reader: Reader, share_steps: bool) -> None:
        self.reader = reader
        self._share_steps = share_steps
        self._had_group = False  # in the process that has spawned this worker
        self._has_ended = self._is_restored_at_end = False  # of a worker's latest pass
        self._epochs = reader.worker_epochs = reader.worker_epochs or WorkerEpochs()

    def catch_up(self) -> None:
        self._epochs.catch_up(self.reader.cursor)

    def next_state(self, epoch: int | None = None) -> dict[str, Any]:
        """The reader's state from which its next pass would begin, after `set_epoch(epoch)` if that is given."""
        self.catch_up()
        cursor = self.reader.cursor.copy()
        if epoch is not None:
            cursor.set_epoch(epoch)
        return cursor.next_state()

    def check_batching(self, stages: Sequence[Batching]) -> None:
        """Of the next pass. Only the ranks of a process group wait for one another."""
        if (self._had_group or process_group()) and may_be_unequal(self.reader):
            batchings = [*stages, *dataloaders_batching()]
            if batchings and self.reader.place.world_size > 1:
                self._refuse_accelerate()
                refuse_unequal_steps(self.reader, batchings, workers=self._turn()[1])

    def ending(self) -> dict[str, bool]:
        """To add to a state. A short last batch ends a worker's pass, while its DataLoader's is still under way."""
        return {_ENDED: True} if self._has_ended else {}

    def restore_ending(self, state: Mapping[str, Any], reader_state: Mapping[str, Any] | None) -> dict[str, Any]:
        """Returns the rest of the state. torchdata asks every restored worker for more, which must not start a pass."""
        worker = dataloader_worker()
        self._has_ended = self._is_restored_at_end = bool(worker and reader_state and state.get(_ENDED))
        if reader_state and self._has_ended and (self._share_steps or not worker.id):
            self.catch_up()
            self.reader.load_state_dict(reader_state)
            self._epochs.note(self.reader.next_step().epoch, *self._turn())
        return {name: value for name, value in state.items() if name != _ENDED}

    def one_pass(self, items: Iterator[Any]) -> Iterator[Any]:
        """This is no generator, since torchdata takes a state between `iter` and the first `next`."""
        self._has_ended, self._is_restored_at_end = self._is_restored_at_end, False
        return iter(()) if self._has_ended else self._noting_the_end(items)

    def _noting_the_end(self, items: Iterator[Any]) -> Iterator[Any]:
        yield from items
        self._has_ended = dataloader_worker() is not None

    def _turn(self) -> tuple[int, int]:
        """This process's place among those that share the steps, and their number."""
        worker = dataloader_worker()
        return (worker.id, worker.num_workers) if worker and self._share_steps else (0, 1)

    def __call__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.by_step())

    def by_step(self) -> Iterator[list[Any]]:
        self._refuse_accelerate()
        batches = self.reader.iterate(self._own_steps) if dataloader_worker() else self.reader
        return (as_samples(batch) for batch in batches)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker sees neither accelerate nor the process group, so both are looked at here."""
        self._refuse_accelerate()
        if process_group():
            len(self.reader)  # which finds its rank
        return {**self.__dict__, "_had_group": self._had_group or process_group() is not None}

    def _own_steps(self, first: Step, count: int) -> Iterator[Any]:
        turn, workers = self._turn()
        own = range(turn, count, workers)
        batches = self.reader.read(self.reader.step_after(first, turn), len(own), workers)
        for number in range(count):
            if number in own or not own:
                # The end is noted before the last batch, since a loop that counts its steps never asks for more.
                self._epochs.note(first.epoch + (number + workers >= count), turn, workers)
            yield Delivery((next(batches).batch or []) if number in own else [])

    def _refuse_accelerate(self) -> None:
        """accelerate reads an iterable dataset on rank 0 alone, or keeps a part of each rank's.

        It registers the DataLoader that it is iterating. Whether that one reads these samples, perhaps through a
        wrapper of the user's, cannot be told, so any iterable dataset counts.
        """
        state = sys.modules.get("accelerate.state")
        if not (state and state.is_initialized() and state.PartialState().num_processes > 1):
            return
        loader = state.GradientState().active_dataloader
        is_iterable = isinstance(getattr(loader, "dataset", None), sys.modules["torch"].utils.data.IterableDataset)
        if is_iterable and self.reader.place.world_size > 1:
            loader.end()  # or it would stay registered after the error
            raise Error(
                "These samples are already split by rank, and accelerate or Trainer would split them again. "
                "Use shardtool.Loader(reader) or shardtool.adapters.transformers.Trainer."
            )


class WorkerEpochs:
    """Carries a Reader's epoch from one set of DataLoader workers to the next.

    Workers read copies of the Reader, and unless they persist they end with the epoch. So they leave notes in shared
    memory. A note holds only until the Reader itself is moved, as by `set_epoch`.
    """

    def __init__(self) -> None:
        # For each worker: the moves of the cursor that it copied, its next epoch, and how many workers share the epoch.
        notes = np.full((_MOST_WORKERS, 3), -1)
        torch = sys.modules.get("torch")  # Both libraries of streams import it, and without it there are no workers.
        self._shared: Any = torch.tensor(notes).share_memory_() if torch else notes
        self._copied_at: int | None = None  # in a worker, the moves of the cursor that it was given

    def _notes_on(self, cursor: Cursor) -> NDArray[np.int64]:
        notes = np.asarray(self._shared)
        own: NDArray[np.int64] = notes[notes[:, 0] == cursor.moves]
        return own

    def have_read_from(self, cursor: Cursor) -> bool:
        return not dataloader_worker() and len(self._notes_on(cursor)) > 0

    def catch_up(self, cursor: Cursor) -> None:
        """Move the cursor past the epochs that all workers have finished."""
        if self._copied_at is not None:
            return
        notes = self._notes_on(cursor)
        if dataloader_worker():
            self._copied_at = cursor.moves
        reached = [epoch for _, epoch, workers in notes.tolist() if (notes[:, 1] >= epoch).sum() >= workers]
        if max(reached, default=0) > cursor.epoch:
            cursor.set_epoch(max(reached))

    def note(self, next_epoch: int, worker: int, workers: int) -> None:
        np.asarray(self._shared)[worker] = self._copied_at, next_epoch, workers
