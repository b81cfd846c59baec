"""What frameworks look for on a DataLoader. These tell them that a Loader is distributed and batched already."""

import sys
from collections.abc import Iterator
from typing import NoReturn

from torch.utils.data import Dataset, DistributedSampler

from shardtool.core.errors import Error
from shardtool.reader.reader import Reader

_FABRIC_MODULES = "lightning.fabric", "lightning_fabric"


def _refuse_rebuilding() -> NoReturn:
    raise Error(
        "A Loader is already split by rank and batched, so no other DataLoader can be built from its parts. Iterate "
        "over the Loader itself. To skip batches, use its load_state_dict."
    )


class AllSamples(Dataset[object]):
    """Has the length of the whole dataset, and nothing else."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __len__(self) -> int:
        return self._reader.total_samples

    def __getitem__(self, index: object) -> NoReturn:
        _refuse_rebuilding()


class EpochSampler(DistributedSampler[int]):
    """Frameworks add no DistributedSampler where they find one, and they tell it the epoch."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.may_serve_fabric = True
        self._last_number = -1

    def __len__(self) -> int:
        return len(self.reader) * self.reader.batch_size

    def __iter__(self) -> Iterator[int]:
        _refuse_rebuilding()

    def set_epoch(self, epoch: int) -> None:
        """Fabric numbers the passes of every run from 0, which must not undo a resume or the user's own epoch."""
        counts_passes = epoch in (0, self._last_number + 1)
        self._last_number = epoch
        if not (counts_passes and self.may_serve_fabric and any(name in sys.modules for name in _FABRIC_MODULES)):
            self.reader.set_epoch(epoch)
        elif not self.reader.cursor.was_positioned:
            self.reader.set_epoch(self.reader.epoch + 1 if epoch else 0)


class BatchSampler:
    """DeepSpeed takes the batch size from it. Lightning builds a copy of it in order to predict."""

    def __init__(self, sampler: object, batch_size: int, drop_last: bool) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[int]]:
        _refuse_rebuilding()


def is_rebuilt(batch_sampler: object) -> bool:
    """Whether Lightning has taken this from a Loader. For predicting, it wraps it first."""
    return isinstance(getattr(batch_sampler, "_batch_sampler", batch_sampler), BatchSampler)
