"""A rank's samples as a Hugging Face IterableDataset.

`datasets` tells a source nothing of a split by node or of epoch 0. Only the dataset knows those, so ours stands in
front of a plain one and hands the work on to it. The library's own functions never get hold of the plain one.
"""

import copy
import itertools
from collections.abc import Iterator
from functools import partialmethod
from typing import Any, NoReturn

from shardtool.adapters.frameworks import framework
from shardtool.adapters.rebatching import Batching
from shardtool.adapters.streams import SampleStream
from shardtool.core.errors import Error
from shardtool.reader.reader import Reader, expect_reader
from shardtool.schedule.ranks import dataloader_worker

datasets = framework("datasets", "iterable_dataset._BaseExamplesIterable._init_state_dict")
_BaseSource: Any = datasets.iterable_dataset._BaseExamplesIterable  # what an IterableDataset is made from

_NO_EPOCH = -1


def as_iterable_dataset(reader: Reader) -> Any:
    """Each iteration is one of the reader's. `set_epoch` works on the dataset and on the reader."""
    samples = SampleStream(expect_reader(reader, "as_iterable_dataset"), share_steps=False)
    return _Dataset(datasets.IterableDataset(_Source(samples)), samples, stages=())


class _Source(_BaseSource):  # type: ignore[misc]
    """One shard, which `datasets` gives to one worker."""

    num_shards = 1
    _sleep_on_threads_shutdown = False
    _state_dict: dict[str, Any] | None

    def __init__(self, samples: SampleStream) -> None:
        super().__init__()
        self._samples = samples

    def _init_state_dict(self) -> dict[str, Any]:
        """The position is a reader's state and a number of samples after it. `shard_idx` is 1 once all are read."""
        start = self._samples.next_state()
        self._state_dict = {"reader": start, "shard_example_idx": 0, "shard_idx": 0, "type": "_Source"}
        return self._state_dict

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        state, reader = self._state_dict or self._init_state_dict(), self._samples.reader
        if state["shard_idx"]:
            return
        if state["reader"] != self._samples.next_state():
            reader.load_state_dict(state["reader"])
        keys, skip = itertools.count(), state["shard_example_idx"]
        for samples in self._samples.by_step():
            after_step = reader.cursor.state.to_dict()  # Another iteration may move the reader while this one waits.
            for sample in samples[skip:]:
                state["shard_example_idx"] += 1
                yield next(keys), sample
            skip = max(0, skip - len(samples))
            state.update(reader=after_step, shard_example_idx=skip)
        state["shard_idx"] = 1

    def _same_shard(self, *_: Any, **__: Any) -> "_Source":
        return copy.copy(self)

    shuffle_data_sources = shard_data_sources = reshard_data_sources = _same_shard


class _Decoy(_BaseSource):  # type: ignore[misc]
    """The source that the library's functions find in our dataset. It refuses to become part of another."""

    num_shards = 1

    def _init_state_dict(self) -> dict[str, Any]:
        """Each dataset calls this as it is made. Ours is the first, so any later call comes from another."""
        if hasattr(self, "_is_taken"):
            self._refuse()
        self._is_taken = True
        return {}

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(
            "These samples are already split by rank, so they cannot be split again, or joined to another dataset that "
            "could be. Leave out `shard` and `split_dataset_by_node`. To concatenate or interleave datasets, mix them "
            "with `shardtool plan A B`, and read that manifest."
        )

    __iter__ = shard_data_sources = _refuse


class _Dataset(datasets.IterableDataset):  # type: ignore[name-defined, misc]
    """The methods that derive a dataset return one of these. Any that is not listed meets the decoy and is refused."""

    def __init__(self, plain: Any, samples: SampleStream, stages: tuple[str | Batching, ...]) -> None:
        super().__init__(_Decoy(), info=plain.info)
        self._plain = plain
        self._samples = samples
        self._stages = stages  # what has been applied to the samples
        self._loaded: dict[str, Any] = {}
        self._has_position = False  # whether the state of the plain dataset says where to go on
        self._is_begun = False
        self.set_epoch(_NO_EPOCH)  # Persistent workers share this number, but no attribute of ours.

    def _derive(self, method: str, /, *arguments: Any, **options: Any) -> "_Dataset":
        plain = getattr(self._plain, method)(*arguments, **options)
        return _Dataset(plain, self._samples, (*self._stages, method))

    def batch(self, batch_size: int | None = None, *arguments: Any, **options: Any) -> "_Dataset":
        batched = self._derive("batch", batch_size, *arguments, **options)
        if batch_size:
            batched._stages += (Batching(batch_size, options.get("drop_last_batch", False)),)
        return batched

    add_column = partialmethod(_derive, "add_column")
    cast = partialmethod(_derive, "cast")
    cast_column = partialmethod(_derive, "cast_column")
    decode = partialmethod(_derive, "decode")
    filter = partialmethod(_derive, "filter")
    map = partialmethod(_derive, "map")
    remove_columns = partialmethod(_derive, "remove_columns")
    rename_column = partialmethod(_derive, "rename_column")
    rename_columns = partialmethod(_derive, "rename_columns")
    repeat = partialmethod(_derive, "repeat")
    reshard = partialmethod(_derive, "reshard")
    select_columns = partialmethod(_derive, "select_columns")
    shuffle = partialmethod(_derive, "shuffle")
    skip = partialmethod(_derive, "skip")
    take = partialmethod(_derive, "take")
    with_format = partialmethod(_derive, "with_format")

    @property
    def epoch(self) -> int:
        return self._chosen_epoch or 0

    @property
    def _chosen_epoch(self) -> int | None:
        return None if super().epoch == _NO_EPOCH else int(super().epoch)

    def set_epoch(self, epoch: int) -> None:
        """`datasets` adds the difference to a number that workers share, so no two processes may do this at once."""
        super().set_epoch(epoch)
        self._plain.set_epoch(self.epoch)

    def state_dict(self) -> dict[str, Any]:
        """`datasets` keeps no state of a source that it has not begun or has finished, so this adds the reader's."""
        if self._has_position:
            return {**self._plain.state_dict(), "readers": [self._samples.next_state()], "is_begun": self._is_begun}
        start = self._samples.next_state(self._chosen_epoch)
        return {
            **(self._loaded or {"epoch": self.epoch, "readers": [start], "is_begun": False}),
            **self._samples.ending(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "shuffle" in self._stages and state_dict.get("is_begun", True):
            raise Error(
                "A shuffled dataset cannot resume within an epoch, because `datasets` does not save its shuffle buffer "
                "and those samples would be lost. Leave out `shuffle`: the Reader shuffles each epoch in full."
            )
        worker = dataloader_worker()
        if self._chosen_epoch is None and state_dict["epoch"] and not (worker and worker.id):  # Only the first reads.
            self.set_epoch(state_dict["epoch"])  # A state counts only in its own epoch.
        self._loaded = self._samples.restore_ending(state_dict, next(iter(state_dict.get("readers", [])), None))
        self._has_position = False

    def __iter__(self) -> Iterator[Any]:
        return self._samples.one_pass(self._one_pass(iter(self._plain)))

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        return self._one_pass(self._plain.iter(batch_size, drop_last_batch), Batching(batch_size, drop_last_batch))

    def _one_pass(self, examples: Iterator[Any], *batching: Batching) -> Iterator[Any]:
        reader, epoch = self._samples.reader, self._chosen_epoch
        resumed = self._loaded if self._loaded.get("epoch") == self.epoch else {}
        self._samples.catch_up()
        for state in resumed.get("readers", []):
            reader.load_state_dict(state)
        if epoch is not None:
            reader.set_epoch(epoch)
        if not {"repeat", "take"}.intersection(self._stages):  # They set a length of their own.
            self._samples.check_batching([*(each for each in self._stages if isinstance(each, Batching)), *batching])
        self._plain.load_state_dict(resumed if "examples_iterable" in resumed else {})
        self._has_position = self._is_begun = True
        yield from examples
        # Without a chosen epoch, a state from now on must start the next pass.
        self._has_position, self._is_begun, self._loaded = epoch is not None, False, {}
