"""A rank's samples one by one, for libraries that do their own batching."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from shardtool.adapters.worker_epochs import WorkerEpochs
from shardtool.core.errors import Error
from shardtool.reader.columns import samples_of
from shardtool.reader.cursor import Step
from shardtool.reader.reader import Reader
from shardtool.reader.statistics import Delivery
from shardtool.schedule.launchers import dataloader_worker, process_group


class Samples:
    """Each call is one iteration of the reader. With `share_steps`, DataLoader workers take the steps in turn."""

    def __init__(self, reader: Reader, share_steps: bool) -> None:
        self.reader = reader
        self._share_steps = share_steps
        self._epochs = reader.worker_epochs = reader.worker_epochs or WorkerEpochs()

    def catch_up(self) -> None:
        self._epochs.catch_up(self.reader.cursor)

    def __call__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.by_step())

    def by_step(self) -> Iterator[list[Any]]:
        self._refuse_accelerate()
        batches = self.reader.iterate(self._own_steps) if dataloader_worker() else self.reader
        return (samples_of(batch) if isinstance(batch, dict) else batch for batch in batches)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker sees neither accelerate nor the process group, so both are looked at here."""
        self._refuse_accelerate()
        if process_group():
            len(self.reader)  # which finds its rank
        return self.__dict__

    def _own_steps(self, first: Step, count: int) -> Iterator[Any]:
        worker = dataloader_worker()
        turn, workers = (worker.id, worker.num_workers) if self._share_steps else (0, 1)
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
