"""PyTorch workers and collation around a Reader."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from shardtool.core.errors import Error, UsageError, require
from shardtool.core.permutation import derive_key
from shardtool.reader.cursor import Step
from shardtool.reader.reader import Reader, dataloader_worker, expect_reader

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

Collate = Callable[[list[Any]], Any]
_READERS_OWN = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "dataset", "in_order")


class Loader:
    """Yields collated batches, the same ones at any worker count.

    It is not a DataLoader, so no framework wraps it or splits it again. Other keyword arguments go to the
    DataLoader inside.
    """

    batch_sampler = None  # Lightning expects one of whatever has a sampler

    def __init__(
        self,
        reader: Reader,
        *,
        collate_fn: Collate | None = None,
        check_ranks: bool = True,
        process_group: Any = None,
        **dataloader_options: Any,
    ) -> None:
        for name in _READERS_OWN:
            if name in dataloader_options:
                raise UsageError(
                    f"Loader takes no {name}: the Reader decides that, by batch_size, shuffle and remainder."
                )
        self.reader = expect_reader(reader, "Loader")
        self.sampler = _Steps(reader)
        self._unchecked = check_ranks
        self._process_group = process_group
        # Its own generator, or starting an epoch would draw from the global one and shift dropout.
        options = {"generator": torch.Generator(), **dataloader_options}
        batches: Any = _Batches(reader, collate_fn or torch.utils.data.default_collate)
        self._inner = torch.utils.data.DataLoader(
            batches, batch_size=None, sampler=self.sampler, collate_fn=_unchanged, **options
        )

    @property
    def epoch(self) -> int:
        return self.reader.epoch

    def set_epoch(self, epoch: int) -> None:
        self.reader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.reader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reader.load_state_dict(state)

    def __len__(self) -> int:
        return len(self.reader)

    def __getitem__(self, index: object) -> NoReturn:
        raise Error(
            "A Loader is already split by rank and batched, so it is no dataset. Iterate over it, or give its Reader "
            "to shardtool.adapters.transformers.Trainer."
        )

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that nothing starts before the first `next`: Lightning calls `set_epoch` after `iter`.
        if dataloader_worker():
            raise Error("Every DataLoader worker would repeat this Loader's batches. Give num_workers to the Loader.")
        if self._unchecked:
            from shardtool.adapters.rank_check import check_ranks

            check_ranks(self.reader, self._process_group)
            self._unchecked = False
        for (batch,) in self.reader.iterate(self._fetch):
            yield batch

    def _fetch(self, first: Step, count: int) -> Iterator[Any]:
        self.sampler.span = first, count
        for outcome in self._inner:
            if isinstance(outcome, Error):
                raise outcome
            yield outcome


class _Steps:
    """Each index carries its epoch, which is how a new epoch reaches persistent workers."""

    def __init__(self, reader: Reader) -> None:
        self.span = Step(0, 0), 0
        self.set_epoch = reader.set_epoch  # Lightning looks for it here
        self._step_after = reader.step_after

    def __iter__(self) -> Iterator[Step]:
        first, count = self.span
        return (self._step_after(first, number) for number in range(count))


class _Batches:
    def __init__(self, reader: Reader, collate: Collate) -> None:
        self._reader = reader
        self._collate = collate

    def __getitem__(self, step: Step) -> list[Any] | Error | None:
        """The batch in a list, since a collator may return anything, even None."""
        reader = self._reader
        with _seeded(derive_key(reader.manifest.seed, "augment", step.epoch, step.consumed, reader.place.rank)):
            try:
                samples = reader.read(step)
                return [self._collate(samples)] if samples else None
            except Error as error:
                if dataloader_worker():
                    return error  # torch would bury the message in a traceback
                raise
            except StopIteration as error:  # torch would take it for the end of the epoch
                raise RuntimeError("StopIteration (in collate_fn)") from error


def _unchanged(batch: Any) -> Any:
    return batch


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Make augmentation a function of the step alone, and leave the model's random streams as they were."""
    states = random.getstate(), np.random.get_state(), torch.default_generator.get_state()
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])  # the extra word keeps it apart from Python's stream
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.default_generator.set_state(states[2])
