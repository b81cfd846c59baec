"""One rank's batches."""

import copy
import functools
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from shardtool.core import urls
from shardtool.core.arguments import Location, one_of, whole_number
from shardtool.core.errors import Error, UsageError, explaining_os_errors, redact
from shardtool.documents.loading import load_manifest
from shardtool.documents.staged import StagedFolder
from shardtool.documents.state import Pace
from shardtool.reader.batching import Batcher, Transform, all_skipped
from shardtool.reader.cursor import Cursor, Step, layout_of
from shardtool.reader.launchers import Place, find_place
from shardtool.reader.layouts.base import Form
from shardtool.reader.orders import Order, order_of
from shardtool.reader.source import StagedSource
from shardtool.reader.steps import Schedule, check_fit
from shardtool.reader.store import Batch, Store

T = TypeVar("T")


def dataloader_worker() -> Any:
    """torch's description of this process, if it is a DataLoader's worker."""
    torch_data = sys.modules.get("torch.utils.data")
    return torch_data.get_worker_info() if torch_data else None


class Reader:
    """Yields this rank's batches, each a list of samples or a dict of columns, from a folder that `stage` has filled.

    docs/reader.md describes every argument.
    """

    def __init__(
        self,
        manifest: Location,
        *,
        local: Location,
        batch_size: int,
        shuffle: bool = True,
        remainder: str = "pad",
        transform: Transform | None = None,
        batch_format: str = "samples",
        lists: str = "python",
        with_index: bool = False,
        node: int | str | None = None,
        local_rank: int | None = None,
        ranks_per_node: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        one_of("remainder", remainder, ("pad", "mask", "drop", "keep"))
        one_of("batch_format", batch_format, ("samples", "numpy"))
        one_of("lists", lists, ("python", "numpy"))
        if transform is not None and not callable(transform):
            unit = "batch" if batch_format == "numpy" else "sample"
            raise UsageError(f"transform must be a function of one {unit}, not {transform!r:.60}.")
        self.batch_size = whole_number("batch_size", batch_size)
        self.shuffle = bool(shuffle)
        self.remainder = remainder
        self.transform = transform
        self.batch_format = batch_format
        self._lists = lists
        self._with_index = bool(with_index)
        self._given = (
            node,
            None if local_rank is None else whole_number("local_rank", local_rank, least=0),
            None if ranks_per_node is None else whole_number("ranks_per_node", ranks_per_node),
        )
        self._folder = StagedFolder(local)
        self._name = shlex.quote(redact(os.fspath(manifest)))
        with explaining_os_errors():
            self.manifest, _ = load_manifest(urls.normalize(manifest), self._folder, storage_options)
        self._cursor = Cursor(self.manifest, self._name, self.shuffle)
        self._store: Store | None = None

    @property
    def epoch(self) -> int:
        return self._cursor.state.epoch

    def set_epoch(self, epoch: int) -> None:
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._cursor.state.to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.load(state)
        if self._cursor.state.pace:
            try:
                self._find_place()
            except Error:
                return  # the launcher may not have started yet, and the first iteration checks again
            self._check_pace()

    def __len__(self) -> int:
        return self._schedule.steps()

    def __iter__(self) -> Iterator[Any]:
        if dataloader_worker():
            raise Error("Every DataLoader worker would repeat this Reader's batches. Use shardtool.Loader(reader).")
        return self.iterate(self.read)

    def __getitem__(self, index: object) -> NoReturn:
        raise Error(
            "A Reader is already split by rank and batched, and a DataLoader or Trainer would split it again. Use "
            "shardtool.Loader(reader) or shardtool.adapters.transformers.Trainer; for one batch, "
            "reader.batch(epoch, step)."
        )

    def batch(self, epoch: int, step: int) -> Any:
        """Any batch, without moving the reader."""
        epoch, step = whole_number("The epoch", epoch, least=0), whole_number("The step", step, least=0)
        if step >= len(self):
            raise UsageError(f"There is no step {step}: an epoch has {len(self)} steps, counted from 0.")
        return next(self.read(Step(epoch, step * self._schedule.global_batch_size), 1)) or []

    # What follows, up to the private methods, serves Loader and the adapters.

    @functools.cached_property
    def place(self) -> Place:
        """Resolved on first use, because Lightning sets its variables late. The node's files are checked then."""
        place = self._find_place()
        self._store = self._open_store(place.node)
        return place

    @functools.cached_property
    def identity(self) -> str:
        return StagedFolder.identity(self.manifest)

    batch_sampler = None  # Lightning expects one of whatever has a sampler

    @property
    def sampler(self) -> "Reader":
        """Where Lightning looks for `set_epoch`."""
        return self

    def variant(self, *, batch_size: int, remainder: str, transform: Transform | None) -> "Reader":
        """A reader of the same samples, with a position of its own."""
        other = copy.copy(self)
        other.batch_size, other.remainder, other.transform = batch_size, remainder, transform
        other._cursor, other._store = Cursor(self.manifest, self._name, self.shuffle), self._store
        for name in ("_schedule", "_carried_schedule"):
            other.__dict__.pop(name, None)
        return other

    def steps_done(self) -> int:
        """Of this epoch, at today's batch size and topology, whichever the position was reached with."""
        return max(0, len(self) - self._steps_from(self._cursor.step))

    def next_step(self) -> Step:
        """Where an iteration would begin now."""
        return self._cursor.start(self._steps_from(self._cursor.step))

    def iterate(self, fetch: Callable[[Step, int], Iterable[T | None]]) -> Iterator[T]:
        """One iteration. `fetch(first, count)` gives the batches of that many steps, and None for an empty one."""
        cursor = self._cursor
        self._check_pace()
        iteration = cursor.begin(self.next_step())
        first, count, pace = cursor.step, self._steps_from(cursor.step), self._pace
        if not count:
            cursor.advance(iteration, first, pace, finished=True)
            return
        delivered = False
        for number, batch in enumerate(fetch(first, count), 1):
            cursor.advance(iteration, self.step_after(first, number), pace, finished=number == count)
            if batch is not None:
                delivered = True
                yield batch
        if not delivered and not first.consumed and not first.carried:
            raise all_skipped(self.place.rank)

    def step_after(self, step: Step, count: int) -> Step:
        return Step(step.epoch, step.consumed + count * self._schedule.global_batch_size, step.carried)

    def read(self, first: Step, count: int, stride: int = 1) -> Iterator[Batch | None]:
        """The batches of `count` steps that lie `stride` apart, and None for an empty one."""
        place, schedule = self.place, self._schedule_of(first)
        self._store = self._store or self._open_store(place.node)
        batcher = Batcher(self._store, schedule, self._order, self.transform, self.remainder, place.rank)
        return batcher.batches(first, count, stride)

    def __getstate__(self) -> dict[str, Any]:
        """Open files cannot be pickled, and a worker opens its own."""
        return {**self.__dict__, "_store": None}

    def _open_store(self, node: int) -> Store:
        form = Form.NUMPY if self.batch_format == "numpy" else Form.LISTS if self._lists == "numpy" else Form.PYTHON
        return Store(self.manifest, StagedSource(self.manifest, self._name, self._folder, node), form, self._with_index)

    def _steps_from(self, step: Step) -> int:
        return self._schedule_of(step).steps(step.consumed)

    def _schedule_of(self, step: Step) -> Schedule:
        return self._carried_schedule if step.carried else self._schedule

    def _find_place(self) -> Place:
        plan = self.manifest.topology
        place = find_place(plan, *self._given, lambda: self._folder.staged_nodes(self.identity), self._name)
        check_fit(self.manifest, self._name, place, self.batch_size, self.remainder)
        return place

    def _check_pace(self) -> None:
        if self._cursor.loaded and self._cursor.state.pace:
            carryover = self.manifest.carryover
            lengths = carryover.remaining if carryover and self._cursor.step.carried else self._order.lengths
            self._cursor.check_pace(self._pace, len(lengths) * int(max(lengths)))

    @property
    def _pace(self) -> Pace:
        place = self.__dict__.get("place") or self._find_place()
        return Pace(self.batch_size, place.world_size * self.batch_size, layout_of(self.manifest))

    @functools.cached_property
    def _order(self) -> Order:
        return order_of(self.manifest, self.shuffle)

    @functools.cached_property
    def _schedule(self) -> Schedule:
        return Schedule(self.manifest, self._order, self.place, self.batch_size, self.remainder)

    @functools.cached_property
    def _carried_schedule(self) -> Schedule:
        from shardtool.reader.orders.carried import CarriedOrder  # few runs ever need it

        assert self.manifest.carryover
        order = CarriedOrder(self.manifest, self.manifest.carryover)
        return Schedule(self.manifest, order, self.place, self.batch_size, self.remainder)


def expect_reader(value: object, taker: str) -> Reader:
    if not isinstance(value, Reader):
        raise UsageError(f"{taker} takes a shardtool.Reader, not a {type(value).__name__}.")
    return value
