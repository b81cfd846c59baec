"""Applying the transform to a batch, and filling the places of the samples that it skips."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardtool.core.errors import Error
from shardtool.core.permutation import derive_key
from shardtool.formats.staged.rows import Sample
from shardtool.reader.cursor import Step
from shardtool.reader.orders import Order
from shardtool.reader.steps import Draws
from shardtool.reader.store import Store

PADDING = "__padding__"
Transform = Callable[[Any], Any]

_SPARES_AT_ONCE = 16
_SPARES_PER_GAP = 8  # tried before a batch repeats its own samples


@dataclass(frozen=True)
class Batcher:
    store: Store
    transform: Transform | None
    remainder: str
    rank: int

    def batches(self, draws: Draws, order: Order, steps: list[Step]) -> Iterator[list[Any]]:
        wanted = ~draws.padding if self.remainder == "keep" else np.ones_like(draws.padding)
        samples = self.store.read(draws.ids[wanted])
        for number, count in enumerate(wanted.sum(axis=1).tolist()):
            batch = list(itertools.islice(samples, count))
            if self.transform is None and self.remainder != "mask":
                yield batch
                continue
            padding = draws.padding[number].tolist()
            if self.transform is not None:
                ids = draws.ids[number][wanted[number]].tolist()
                batch = [self._transformed(sample, sample_id) for sample, sample_id in zip(batch, ids, strict=True)]
                gaps = [place for place, sample in enumerate(batch) if sample is None]
                if self.remainder == "keep":
                    batch = [sample for sample in batch if sample is not None]
                elif gaps:
                    spares = self._spares(order, steps[number], draws.partitions[number].tolist(), batch, len(gaps))
                    for place, spare in zip(gaps, spares, strict=False):
                        batch[place], padding[place] = spare, True
            yield list(map(_marked, batch, padding)) if self.remainder == "mask" else batch

    def _transformed(self, sample: Sample, sample_id: int) -> Any:
        assert self.transform
        try:
            return self.transform(sample)
        except Exception as error:
            shard, row = self.store.origin(sample_id)
            place = f"in transform, on row {row} of {shard}, rank {self.rank}"
            if isinstance(error, StopIteration):  # any loop above would take it for the end of the data
                raise RuntimeError(f"StopIteration ({place})") from error
            _annotate(error, place)
            raise

    def _spares(self, order: Order, step: Step, partitions: list[int], batch: list[Any], count: int) -> Iterator[Any]:
        """Samples from elsewhere in the batch's partitions. The step alone picks them, so a resume repeats them."""
        kept = [sample for sample in batch if sample is not None]
        for tried, spare in enumerate(self._candidates(order, step, partitions)):
            if spare is not None:
                kept.append(spare)
                yield spare
            if kept and tried >= _SPARES_PER_GAP * count:
                break
        if not kept:
            raise self.all_skipped()
        yield from map(copy.copy, itertools.cycle(kept))

    def _candidates(self, order: Order, step: Step, partitions: list[int]) -> Iterator[Any]:
        for partition in dict.fromkeys(partitions):
            size = int(order.lengths[partition])
            start = derive_key("spare", step.epoch, step.consumed, self.rank) % size
            for first in range(0, size, _SPARES_AT_ONCE):
                ids = order.ids(partition, step.epoch, start + np.arange(first, min(size, first + _SPARES_AT_ONCE)))
                yield from map(self._transformed, self.store.read(ids), ids.tolist())

    def all_skipped(self) -> Error:
        return Error(f"The transform returned None for every sample of rank {self.rank}. It must return those to keep.")


def _marked(sample: Any, padding: bool) -> dict[str, Any]:
    if not isinstance(sample, Mapping):
        raise Error(f'With remainder="mask" the transform must return a dict, not a {type(sample).__name__}.')
    return {**sample, PADDING: padding}


def _annotate(error: Exception, place: str) -> None:
    """Add to the message but keep the type, which callers may be catching."""
    if isinstance(error, OSError) and error.strerror:
        error.strerror += f" ({place})"
    elif isinstance(error, UnicodeDecodeError):
        error.reason += f" ({place})"
    elif len(error.args) <= 1:
        error.args = (f"{error.args[0]} ({place})" if error.args else place,)
    if place not in str(error):
        error.__dict__.setdefault("__notes__", []).append(place)
