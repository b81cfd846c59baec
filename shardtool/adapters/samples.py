"""A rank's samples one by one, for libraries that do their own batching."""

import inspect
import itertools
import traceback
from collections.abc import Iterator
from typing import Any

from shardtool.core.errors import Error
from shardtool.reader.columns import samples_of
from shardtool.reader.cursor import Step
from shardtool.reader.reader import Reader, dataloader_worker


def callers(package: str) -> list[Any]:
    """The `self`, or None, of each call on the stack that is in `package`."""
    modules = ((frame, frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [frame.f_locals.get("self") for frame, module in modules if f"{module}.".startswith(f"{package}.")]


class Samples:
    """Each call is one iteration of the reader. With `share_steps`, DataLoader workers take the steps in turn."""

    def __init__(self, reader: Reader, share_steps: bool) -> None:
        self.reader = reader
        self._share_steps = share_steps

    def __call__(self) -> Iterator[Any]:
        self._refuse_accelerate()
        batches = self.reader.iterate(self._own_steps) if dataloader_worker() else self.reader
        return itertools.chain.from_iterable(samples_of(each) if isinstance(each, dict) else each for each in batches)

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_accelerate()  # a spawned worker cannot see who started it
        return self.__dict__

    def _own_steps(self, first: Step, count: int) -> Iterator[Any]:
        worker = dataloader_worker()
        own = range(count)[worker.id :: worker.num_workers] if self._share_steps else range(count)
        batches = self.reader.read(self.reader.step_after(first, own.start), len(own), own.step)
        return ((next(batches) or []) if number in own else [] for number in range(count))

    def _refuse_accelerate(self) -> None:
        """accelerate reads an iterable dataset on rank 0 alone, or keeps a part of each rank's. It has no hook."""
        if callers("accelerate.data_loader") and self.reader.place.world_size > 1:
            raise Error(
                "These samples are already split by rank, and accelerate or Trainer would split them again. "
                "Use shardtool.Loader(reader) or shardtool.adapters.transformers.Trainer."
            )
