"""A rank's samples as a Hugging Face IterableDataset.

`datasets` tells a source nothing of a split by node, of epoch 0 or of a peek at its features. Only the dataset knows
those, and every function of the library returns a plain IterableDataset. So importing this module makes each dataset
that holds a Reader's samples a `_Dataset`. Other datasets stay as they are.
"""

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from shardtool.adapters.frameworks import framework
from shardtool.adapters.samples import Samples
from shardtool.core.errors import Error
from shardtool.reader.cursor import Cursor
from shardtool.reader.reader import Reader, expect_reader
from shardtool.schedule.launchers import dataloader_worker

datasets = framework(
    "datasets",
    "IterableDataset._head",
    "IterableDataset._prepare_ex_iterable_for_iteration",
    "iterable_dataset.BufferShuffledExamplesIterable",
    "iterable_dataset._BaseExamplesIterable._init_state_dict",
)
_iterables = datasets.iterable_dataset

_NO_EPOCH = -1
_SPLIT_AGAIN = "These samples are already split by rank. Use the dataset without `shard` or `split_dataset_by_node`."


def as_iterable_dataset(reader: Reader, features: Any = None) -> Any:
    """Each iteration is one of the reader's. `set_epoch` works on the dataset and on the reader."""
    source = _Source(Samples(expect_reader(reader, "as_iterable_dataset"), share_steps=False))
    return datasets.IterableDataset(source, info=datasets.DatasetInfo(features=features))


class _Source(_iterables._BaseExamplesIterable):  # type: ignore[name-defined, misc]
    """One shard, which `datasets` gives to one worker.

    A dataset may hold one reader several times, so each source reads with a cursor of its own, and the reader follows.
    """

    num_shards = 1
    _state_dict: dict[str, Any] | None
    _sleep_on_threads_shutdown = False

    def __init__(self, samples: Samples) -> None:
        super().__init__()
        self.samples = samples
        self.epoch: int | None = None  # the dataset's, if it has been set
        self._start = self.next_cursor()

    def __deepcopy__(self, memo: Any) -> "_Source":
        """Concatenating and interleaving copy their sources, which must still follow the user's reader."""
        return copy.copy(self)

    def next_cursor(self) -> Cursor:
        self.samples.catch_up()
        cursor = self.samples.reader.cursor.copy()
        if self.epoch is not None:
            cursor.set_epoch(self.epoch)
        return cursor

    def _init_state_dict(self) -> dict[str, Any]:
        """The position is a reader's state and a number of samples after it. `shard_idx` is 1 once all are read."""
        self._start = self.next_cursor()
        self._state_dict = {
            "reader": self._start.next_state(),
            "shard_example_idx": 0,
            "shard_idx": 0,
            "type": "_Source",
        }
        return self._state_dict

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        state, followed = self._state_dict or self._init_state_dict(), self.samples.reader
        if state["shard_idx"]:
            return
        reader, keys = followed.at(self._start.copy()), itertools.count()
        if state["reader"] != reader.cursor.next_state():
            reader.load_state_dict(state["reader"])
        skip = state["shard_example_idx"]
        for samples in Samples(reader, share_steps=False).by_step():
            followed.cursor = reader.cursor.copy()
            for sample in samples[skip:]:
                state["shard_example_idx"] += 1
                yield next(keys), sample
            skip = max(0, skip - len(samples))
            state.update(reader=reader.state_dict(), shard_example_idx=skip)
        followed.cursor, state["shard_idx"] = reader.cursor, 1

    def shuffle_data_sources(self, generator: Any) -> "_Source":
        return copy.copy(self)

    def reshard_data_sources(self) -> "_Source":
        return copy.copy(self)

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "_Source":
        if index:
            raise Error(_SPLIT_AGAIN)
        return copy.copy(self)


def _find(kind: type, iterable: Any) -> list[Any]:
    """Those of a kind among a dataset's steps, which form a tree."""
    inputs = [iterable.ex_iterable] if hasattr(iterable, "ex_iterable") else getattr(iterable, "ex_iterables", [])
    own = [iterable] if isinstance(iterable, kind) else []
    return own + [found for each in inputs for found in _find(kind, each)]


class _Dataset(datasets.IterableDataset):  # type: ignore[name-defined, misc]
    _starting_state_dict: dict[str, Any] | None
    _pass_starts: list[dict[str, Any]] | None = None  # of each source's reader, while a pass is under way
    _is_begun = False

    @property
    def epoch(self) -> int:
        return max(0, int(self._epoch))

    def shard(self, num_shards: int, index: int, contiguous: bool = True) -> Any:
        if num_shards > 1:
            raise Error(_SPLIT_AGAIN)
        return super().shard(num_shards, index, contiguous)

    def state_dict(self) -> dict[str, Any]:
        """`datasets` keeps no state of a source that a shuffle or an interleave has not begun, so this adds it."""
        readers = [source.samples.reader.cursor for source in self._sources()]
        starts = self._pass_starts or [source.next_cursor().next_state() for source in self._sources()]
        states = [now.next_state() if now.finished else start for now, start in zip(readers, starts, strict=True)]
        return {**super().state_dict(), "readers": states, "is_begun": self._is_begun}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("is_begun", True) and _find(_iterables.BufferShuffledExamplesIterable, self._ex_iterable):
            raise Error(
                "A shuffled dataset cannot resume within an epoch, because `datasets` does not save its shuffle buffer "
                "and those samples would be lost. Leave out `shuffle`: the Reader shuffles each epoch in full."
            )
        if self._epoch == _NO_EPOCH and state_dict["epoch"]:
            self.set_epoch(state_dict["epoch"])  # or `datasets` would ignore the state
        super().load_state_dict(state_dict)

    def __iter__(self) -> Iterator[Any]:
        return self._one_pass(super().__iter__())

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        return self._one_pass(super().iter(batch_size, drop_last_batch))

    def _one_pass(self, examples: Iterator[Any]) -> Iterator[Any]:
        for example in examples:
            self._is_begun = True
            yield example
        self._is_begun = False
        if self._resumed_state():
            self._starting_state_dict = None  # or every pass would begin there
        if self._epoch == _NO_EPOCH:
            self._prepare_ex_iterable_for_iteration()  # so that a state from now on starts the next pass

    def _prepare_ex_iterable_for_iteration(self, *args: Any, **kwargs: Any) -> Any:
        if self._distributed and self._distributed.world_size > 1:
            raise Error(_SPLIT_AGAIN)
        sources, resumed = self._sources(), self._resumed_state()
        for source, state in zip(sources, resumed.get("readers", []), strict=False):
            source.samples.reader.load_state_dict(state)
        for source in sources:
            source.epoch = None if self._epoch == _NO_EPOCH else self.epoch
        self._pass_starts = [source.next_cursor().next_state() for source in sources]
        self._is_begun = resumed.get("is_begun", False)
        # A worker's state describes only its own sources. `datasets` loads it once more when it has picked those.
        loaded = self._starting_state_dict
        self._starting_state_dict = None if dataloader_worker() else loaded
        try:
            return super()._prepare_ex_iterable_for_iteration(*args, **kwargs)
        finally:
            self._starting_state_dict = loaded

    def _head(self, n: int = 5) -> Any:
        """The peek at the features must not move the readers."""
        before = [(source.samples.reader, source.samples.reader.cursor.copy()) for source in self._sources()]
        try:
            return super()._head(n)
        finally:
            for reader, cursor in before:
                reader.cursor = cursor

    def _sources(self) -> list[_Source]:
        return _find(_Source, self._ex_iterable)

    def _resumed_state(self) -> dict[str, Any]:
        state = self._starting_state_dict
        return state if state and state["epoch"] == self.epoch else {}


_plain_init = datasets.IterableDataset.__init__


@functools.wraps(_plain_init)
def _init(self: Any, *args: Any, **kwargs: Any) -> None:
    _plain_init(self, *args, **kwargs)
    if type(self) is datasets.IterableDataset and _find(_Source, self._ex_iterable):
        self.__class__ = _Dataset
        self.set_epoch(_NO_EPOCH)  # in place, since persistent workers share the number


datasets.IterableDataset.__init__ = _init
