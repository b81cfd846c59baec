"""One rank's batches."""

import copy
import functools
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from shardtool.core import urls
from shardtool.core.arguments import Location, Topology, one_of, whole_number
from shardtool.core.errors import Error, UsageError, explaining_os_errors, redact
from shardtool.documents.manifest import Shares
from shardtool.documents.staged import StagedFolder
from shardtool.documents.state import Pace
from shardtool.reader.batching import Batcher, Transform
from shardtool.reader.cursor import Cursor, Step, layout_of
from shardtool.reader.launchers import Place, find_place
from shardtool.reader.orders import Order, order_of
from shardtool.reader.orders.carried import CarriedOrder
from shardtool.reader.steps import Draws, Schedule
from shardtool.reader.store import Store

T = TypeVar("T")
_SAMPLES_AHEAD = 8192  # the order is cheap only when computed for thousands of positions at once


def dataloader_worker() -> Any:
    """torch's description of this process, if it is a DataLoader's worker."""
    torch_data = sys.modules.get("torch.utils.data")
    return torch_data.get_worker_info() if torch_data else None


class Reader:
    """Yields this rank's batches, each a list of samples, from a folder that `stage` has filled.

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
        lists: str = "python",
        node: int | str | None = None,
        local_rank: int | None = None,
        ranks_per_node: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        one_of("remainder", remainder, ("pad", "mask", "drop", "keep"))
        one_of("lists", lists, ("python", "numpy"))
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be a function of one sample, not {transform!r:.60}.")
        self.batch_size = whole_number("batch_size", batch_size)
        self.shuffle = bool(shuffle)
        self.remainder = remainder
        self.transform = transform
        self._lists = lists
        self._given = (
            node,
            None if local_rank is None else whole_number("local_rank", local_rank, least=0),
            None if ranks_per_node is None else whole_number("ranks_per_node", ranks_per_node),
        )
        self._folder = StagedFolder(local)
        self._name = shlex.quote(redact(os.fspath(manifest)))
        with explaining_os_errors():
            self.manifest, _ = self._folder.load_manifest(urls.normalize(manifest), storage_options)
        self._cursor = Cursor(self.manifest, self._name, self.shuffle)
        self._drawn: tuple[Step, Draws] | None = None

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

    def __iter__(self) -> Iterator[list[Any]]:
        if dataloader_worker():
            raise Error("Every DataLoader worker would repeat this Reader's batches. Use shardtool.Loader(reader).")
        return self.iterate(self._read_in_order)

    def __getitem__(self, index: object) -> NoReturn:
        raise Error(
            "A Reader is already split by rank and batched, and a DataLoader or Trainer would split it again. Use "
            "shardtool.Loader(reader) or shardtool.adapters.transformers.Trainer; for one batch, "
            "reader.batch(epoch, step)."
        )

    def batch(self, epoch: int, step: int) -> list[Any]:
        """Any batch, without moving the reader."""
        epoch, step = whole_number("The epoch", epoch, least=0), whole_number("The step", step, least=0)
        if step >= len(self):
            raise UsageError(f"There is no step {step}: an epoch has {len(self)} steps, counted from 0.")
        return self.read(Step(epoch, step * self._schedule.global_batch_size))

    # What follows, up to the private methods, serves Loader and the adapters.

    @functools.cached_property
    def place(self) -> Place:
        """Resolved on first use, because Lightning sets its variables late."""
        place = self._find_place()
        command = f"Run: {self._stage_command(place.node)}"
        if not os.path.exists(self._folder.marker_path(self.identity, place.node)):
            raise Error(f"Node {place.node} of {self._name} is not staged in {self._folder.path}. {command}")
        for dataset, shard in Shares(self.manifest).of_node(place.node):
            listed = self.manifest.datasets[dataset].shards[shard]
            if fault := self._folder.shard(self.manifest.datasets[dataset], listed).fault():
                raise Error(f"{fault}. It holds {listed.path}. {command}")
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
        other._cursor, other._drawn = Cursor(self.manifest, self._name, self.shuffle), None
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
            raise self._batcher().all_skipped()

    def step_after(self, step: Step, count: int) -> Step:
        return Step(step.epoch, step.consumed + count * self._schedule.global_batch_size, step.carried)

    def read(self, step: Step) -> list[Any]:
        """The batch of one step. The order of the steps that follow is kept, since a worker asks for those next."""
        first, draws = self._drawn or (step, None)
        number, off_beat = divmod(step.consumed - first.consumed, self._schedule.global_batch_size)
        if draws is None or off_beat or self.step_after(first, number) != step or not 0 <= number < len(draws.ids):
            number, draws = 0, self._draw(step, self._steps_from(step))
            self._drawn = step, draws
        one = Draws._make(array[number : number + 1] for array in draws)
        return next(self._batcher().batches(one, self._schedule.order, [step]))

    def __getstate__(self) -> dict[str, Any]:
        """Memory maps cannot be pickled, and a worker makes its own."""
        return {name: value for name, value in self.__dict__.items() if name != "_store"}

    def _read_in_order(self, first: Step, count: int) -> Iterator[list[Any] | None]:
        while count:
            draws = self._draw(first, count)
            steps = [self.step_after(first, number) for number in range(len(draws.ids))]
            for batch in self._batcher().batches(draws, self._schedule.order, steps):
                yield batch or None
            first, count = self.step_after(first, len(steps)), count - len(steps)

    def _draw(self, first: Step, most_steps: int) -> Draws:
        steps = max(1, min(most_steps, _SAMPLES_AHEAD // self.batch_size))
        return self._schedule_of(first).draws(first.epoch, first.consumed, steps)

    def _steps_from(self, step: Step) -> int:
        return self._schedule_of(step).steps(step.consumed)

    def _schedule_of(self, step: Step) -> Schedule:
        return self._carried_schedule if step.carried else self._schedule

    def _batcher(self) -> Batcher:
        return Batcher(self._store, self.transform, self.remainder, self.place.rank)

    def _stage_command(self, node: int) -> str:
        return f"shardtool stage {self._name} --to {shlex.quote(self._folder.path)} --node {node}"

    def _find_place(self) -> Place:
        plan, partitions = self.manifest.topology, len(self.manifest.partitions)
        place = find_place(plan, *self._given, lambda: self._folder.staged_nodes(self.identity), self._name)
        actual = Topology(tuple(ranks * place.world_size // plan.world_size for ranks in plan.ranks))
        if actual != plan and (self.manifest.pins or self.remainder == "keep"):
            cause = "its pins" if self.manifest.pins else 'remainder="keep"'
            raise Error(
                f"{self._name} was planned for {plan.flags}, and {cause} ties data to those ranks. Launch as planned, "
                f"or run: shardtool plan --from {self._name} -o new-manifest.json {actual.flags}"
            )
        if self.remainder == "keep" and place.world_size * self.batch_size % partitions:
            raise UsageError(
                f'remainder="keep" needs a global batch size that is a multiple of the {partitions} partitions of '
                f"{self._name}. Change batch_size, or plan the dataset afresh for {actual.flags}."
            )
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
        assert self.manifest.carryover
        order = CarriedOrder(self.manifest, self.manifest.carryover)
        return Schedule(self.manifest, order, self.place, self.batch_size, self.remainder)

    @functools.cached_property
    def _store(self) -> Store:
        return Store(self.manifest, self._folder, self._lists == "numpy", self._stage_command(self.place.node))


def expect_reader(value: object, taker: str) -> Reader:
    if not isinstance(value, Reader):
        raise UsageError(f"{taker} takes a shardtool.Reader, not a {type(value).__name__}.")
    return value
