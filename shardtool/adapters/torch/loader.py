"""A Reader in the shape of a DataLoader."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch.utils.data import Dataset, DistributedSampler

from shardtool.adapters.torch.gathers import keeping_gathered_rows, prepare_gathers
from shardtool.adapters.torch.rank_check import check_ranks, refuse_unnamed_peers
from shardtool.adapters.torch.workers import Collate, Workers
from shardtool.core.errors import Error, UsageError
from shardtool.reader.reader import Reader, expect_reader
from shardtool.schedule.ranks import dataloader_worker

_READERS_OWN = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "dataset", "in_order")
_FABRIC_MODULES = "lightning.fabric", "lightning_fabric"


class Loader(torch.utils.data.DataLoader[Any]):
    """Yields collated batches, the same ones at any worker count.

    Frameworks take it for a DataLoader that is distributed already, and so do not split it again. The work is done
    by a DataLoader inside, which gets the other keyword arguments.
    """

    _is_accelerate_prepared = True  # accelerate hands such a DataLoader back unchanged
    sampler: "_EpochSampler"

    def __init__(
        self,
        reader: Reader,
        *,
        collate_fn: Collate | None = None,
        check_ranks: bool = True,
        process_group: Any = None,
        **dataloader_options: Any,
    ) -> None:
        refused = [name for name in _READERS_OWN if name in dataloader_options]
        batch_sampler = dataloader_options.get("batch_sampler")
        is_lightnings_copy = isinstance(getattr(batch_sampler, "_batch_sampler", batch_sampler), _BatchSampler)
        if refused and not is_lightnings_copy:
            raise UsageError(
                f"Loader takes no {refused[0]}: the Reader decides that, by batch_size, shuffle and remainder."
            )
        self.reader = expect_reader(reader, "Loader")
        self.check_ranks = check_ranks
        self.process_group = process_group
        self._is_checked = False
        # Without a generator of its own, a DataLoader draws from the global one at each epoch, which shifts dropout.
        options = {"generator": torch.Generator(), **dataloader_options}
        options = {name: value for name, value in options.items() if name not in refused}
        self._workers = Workers(reader, collate_fn, options)
        self._look_like_a_dataloader(collate_fn, options)

    def _look_like_a_dataloader(self, collate_fn: Collate | None, options: dict[str, Any]) -> None:
        reader = self.reader
        sampler, drop_last = _EpochSampler(reader), reader.remainder == "drop"
        batch_sampler = _BatchSampler(sampler, sampler.batch_size, drop_last)
        super().__init__(_AllSamples(reader), batch_sampler=batch_sampler, **options)
        # A DataLoader forbids setting these in the usual way.
        vars(self).update(sampler=sampler, batch_size=sampler.batch_size, drop_last=drop_last, collate_fn=collate_fn)
        # Fabric's wrapper copies a loader's attributes, but not the methods of its class.
        for name in "set_epoch", "seek", "state_dict", "load_state_dict", "stats":
            if getattr(type(self), name) is getattr(Loader, name):
                vars(self)[name] = getattr(reader, name)

    @property
    def epoch(self) -> int:
        return self.reader.epoch

    def set_epoch(self, epoch: int) -> None:
        self.reader.set_epoch(epoch)

    def seek(self, epoch: int, step: int) -> None:
        self.reader.seek(epoch, step)

    def state_dict(self) -> dict[str, Any]:
        return self.reader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reader.load_state_dict(state)

    def stats(self) -> dict[str, Any]:
        return self.reader.stats()

    def __len__(self) -> int:
        return len(self.reader)

    def __getitem__(self, index: object) -> NoReturn:
        raise Error(
            "A Loader is already split by rank and batched, so it is no dataset. Iterate over it, or give its Reader "
            "to shardtool.adapters.transformers.Trainer."
        )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so that nothing starts before the first `next`: Lightning calls `set_epoch` after `iter`.
        if dataloader_worker():
            raise Error("Every DataLoader worker would repeat this Loader's batches. Give num_workers to the Loader.")
        refuse_unnamed_peers(self.reader)
        if self.check_ranks and (self.reader.cursor.loaded or not self._is_checked):
            self._is_checked = check_ranks(self.reader, self.process_group)
        _refuse_false_length(self.reader)
        prepare_gathers(self.reader)
        with keeping_gathered_rows():
            for (batch,) in self.reader.iterate(self._workers.fetch):
                yield batch


def _refuse_false_length(reader: Reader) -> None:
    """Frameworks stop at `len`, which for a run with a budget counts the steps before a change as they were taken."""
    if reader.manifest.budget and not reader.cursor.state.pace and not reader.cursor.loaded and reader.steps_done():
        raise UsageError(f"{reader.name} carries on a run that is under way. Load that run's state, or plan afresh.")


# What follows is what frameworks look for on a DataLoader. It tells them that a Loader is distributed and batched.


def _refuse_rebuilding() -> NoReturn:
    raise Error(
        "A Loader is already split by rank and batched, so no other DataLoader can be built from its parts. Iterate "
        "over the Loader itself. To skip batches, use its load_state_dict."
    )


class _AllSamples(Dataset[object]):
    """Has the length of the whole dataset, and nothing else."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __len__(self) -> int:
        return self._reader.total_samples

    def __getitem__(self, index: object) -> NoReturn:
        _refuse_rebuilding()


class _EpochSampler(DistributedSampler[int]):
    """Frameworks add no DistributedSampler where they find one, and they tell it the epoch."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.batch_size = reader.batch_size or 1  # DeepSpeed wants a number even under a budget, for its bookkeeping.
        self.may_serve_fabric = True
        self._last_number = -1

    def __len__(self) -> int:
        return len(self.reader) * self.batch_size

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


class _BatchSampler(torch.utils.data.BatchSampler):
    """DeepSpeed takes the batch size from it. Lightning passes a copy of it to a new Loader in order to predict."""
