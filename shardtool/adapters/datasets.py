"""A rank's samples as a Hugging Face IterableDataset."""

import copy
from collections.abc import Iterator
from typing import Any

from shardtool.adapters.samples import Samples, callers
from shardtool.core.errors import Error, require
from shardtool.reader.reader import Reader, dataloader_worker, expect_reader

datasets = require("datasets", "datasets")

_SPLIT_AGAIN = "These samples are already split by rank. Use the dataset without `shard` or `split_dataset_by_node`."


def as_iterable_dataset(reader: Reader, features: Any = None) -> Any:
    """Each iteration is one of the reader's. `set_epoch` works on the dataset and on the reader."""
    source = _Source(Samples(expect_reader(reader, "as_iterable_dataset"), share_steps=False))
    return datasets.IterableDataset(source, info=datasets.DatasetInfo(features=features))


def _numbered(samples: Samples) -> Iterator[tuple[int, Any]]:
    return enumerate(samples())


class _Source(datasets.iterable_dataset.ExamplesIterable):  # type: ignore[name-defined, misc]
    """One shard, which `datasets` gives to one worker. Unlike `from_generator`, it hears of `set_epoch`."""

    def __init__(self, samples: Samples) -> None:
        super().__init__(_numbered, {"samples": samples})
        self._reader = samples.reader
        self._epoch = 0

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        # `split_dataset_by_node` wraps a source of one shard in this class, and tells the source nothing.
        if any(type(caller).__name__ == "StepExamplesIterable" and caller.step > 1 for caller in callers("datasets")):
            raise Error(_SPLIT_AGAIN)
        if self._epoch:
            self._reader.set_epoch(self._epoch)
        yield from super().__iter__()

    def shift_rngs(self, value: int) -> "_Source":
        """`datasets` shifts by the epoch, if that is not 0, and by the worker's number, which is 0."""
        shifted = copy.copy(self)
        shifted._epoch += value
        return shifted

    def shuffle_data_sources(self, generator: Any) -> "_Source":
        return copy.copy(self)

    def reshard_data_sources(self) -> "_Source":
        return copy.copy(self)

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "_Source":
        if index or (num_shards > 1 and not dataloader_worker()):
            raise Error(_SPLIT_AGAIN)
        return copy.copy(self)
