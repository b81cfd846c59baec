"""Taking excluded documents out of their packs."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardtool.core.runs import Indices, running_totals
from shardtool.core.samples import IGNORED, INPUT_IDS, LABELS, SEQ_LENGTHS, Batch, Sample
from shardtool.documents.dataset import Dataset
from shardtool.reader.columns import settled
from shardtool.schedule.exclusions import LostDocuments


def without_documents(batches: Iterator[Batch], sizes: Indices, gone: dict[int, LostDocuments]) -> Iterator[Batch]:
    """`gone` has those of each pack, by its place in all the batches together."""
    for (start, stop), batch in zip(itertools.pairwise(running_totals(sizes).tolist()), batches, strict=True):
        for place in filter(gone.__contains__, range(start, stop)):
            _trim(batch, place - start, *gone[place])
        yield batch


def _trim(batch: Batch, place: int, gone: Indices, dataset: Dataset) -> None:
    if isinstance(batch, list):
        batch[place].update(_changes(batch[place], gone, dataset))
        return
    for name, value in _changes({name: column[place] for name, column in batch.items()}, gone, dataset).items():
        rows = list(batch[name])
        rows[place] = value
        batch[name] = settled(rows)


def _changes(pack: Sample, gone: Indices, dataset: Dataset) -> Sample:
    """The other documents move up, and filler takes the end."""
    assert dataset.excluded and dataset.origins
    lengths = np.asarray(pack[SEQ_LENGTHS])
    bounds, kept = running_totals(lengths), np.delete(np.arange(len(lengths)), gone)
    tokens = np.concatenate([np.arange(bounds[each], bounds[each + 1]) for each in kept])
    changes = {name: _taken(pack[name], kept) for name in (SEQ_LENGTHS, *dataset.origins.columns) if name in pack}
    for name, value in pack.items():
        is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
        if name not in changes and is_list and len(value) == len(pack[INPUT_IDS]):  # It has a value for each token.
            old = np.asarray(value)
            new = np.zeros_like(old)
            if name in (INPUT_IDS, LABELS):
                new[:] = dataset.excluded.padding_id if name == INPUT_IDS else IGNORED
            new[: len(tokens)] = old[tokens]
            changes[name] = new.tolist() if isinstance(value, list) else new
    return changes


def _taken(items: Any, numbers: Indices) -> Any:
    return [items[each] for each in numbers] if isinstance(items, list) else items[numbers]
