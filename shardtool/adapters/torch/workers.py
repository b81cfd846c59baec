"""Making a Loader's batches, in the training process or in the workers of a DataLoader."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, default_collate

from shardtool.adapters.torch.collation import collate_samples, to_tensors, without_masks
from shardtool.adapters.torch.parcels import Mailbox, Parcel, Receipt
from shardtool.adapters.torch.seeding import random_states_kept, seed_all
from shardtool.core.allocator import keep_freed_memory
from shardtool.core.errors import Error
from shardtool.core.hashing import derive_key
from shardtool.reader.reader import Reader
from shardtool.reader.statistics import Delivery
from shardtool.schedule.ranks import dataloader_worker
from shardtool.schedule.run import Step

Collate = Callable[[Any], Any]

# A worker sends its parcel once it has reached any of these. So a slow or large batch travels alone.
_PARCEL_SECONDS, _PARCEL_BYTES, _PARCEL_STEPS = 0.02, 2**22, 256
_PARCELS_WAITING = 2  # A worker rests while so many of its own lie undelivered.


@dataclass(frozen=True)
class _Batches:
    reader: Reader
    collate: Collate | None

    @property
    def runs_user_code(self) -> bool:
        return self.reader.transform is not None or self.collate not in (None, list, default_collate)

    def read(self, first: Step, count: int, stride: int = 1) -> Iterator[Delivery]:
        """Each batch comes in a list, since a collator may return None."""
        reader, may_draw = self.reader, self.runs_user_code
        deliveries, run, rank = reader.read(first, count, stride), reader.run, reader.place.rank
        # In the training process, the model's random streams must stay as they were.
        guard = random_states_kept if may_draw and not dataloader_worker() else contextlib.nullcontext
        for number in range(count):
            with guard():
                if may_draw:  # Augmentation is a function of the step alone.
                    step = run.after(first, number * stride)
                    seed_all(derive_key(reader.manifest.seed, "augment", step.epoch, step.consumed, rank))
                delivery = next(deliveries)
                batch = None if delivery.batch is None else [self._collated(delivery.batch)]
            yield Delivery(batch, *delivery[1:])

    def _collated(self, batch: Any) -> Any:
        if isinstance(batch, dict):
            batch = without_masks(batch, self.reader.origin_columns)
            if self.collate is None:
                return to_tensors(batch)
        if self.collate is None or self.collate is default_collate:
            return collate_samples(batch, self.reader.origin_columns)
        try:
            return self.collate(batch)
        except StopIteration as error:  # torch would take it for the end of the epoch
            raise RuntimeError("StopIteration (in collate_fn)") from error


class _Request(NamedTuple):
    slot: int
    most_steps: int
    share: tuple[Step, int, int] | None  # In a worker's first request, all that it is to read in this iteration.


class _Worker:
    """The DataLoader's dataset. It answers each request with the next batches of its share."""

    def __init__(self, batches: _Batches, is_pinned: bool) -> None:
        self._batches, self._is_pinned, self.mailbox = batches, is_pinned, Mailbox()

    def __getitem__(self, request: _Request) -> Parcel:
        if request.share:
            self._deliveries = self._batches.read(*request.share)
        # The first batch leaves at once, since the loop is waiting for it.
        deadline = time.perf_counter() + (0 if request.share else _PARCEL_SECONDS)
        parcel = Parcel(self.mailbox, request.slot, self._is_pinned)
        try:
            for delivery in itertools.islice(self._deliveries, request.most_steps):
                parcel.add(delivery)
                if parcel.weight >= _PARCEL_BYTES or time.perf_counter() >= deadline:
                    break
        except Error as error:  # torch would bury the message in a traceback
            parcel.add(error)
        except Exception:  # It must not be raised before the batches that precede it have been delivered.
            where = f"in DataLoader worker process {dataloader_worker().id}"
            parcel.add(ExceptionWrapper(where=where))  # type: ignore[no-untyped-call]
        return parcel


class _Inboxes:
    """What has come from each worker in one iteration. A DataLoader asks them in turn, and answers in that order."""

    def __init__(self, mailbox: Mailbox, shares: list[tuple[Step, int, int]], most_steps: int) -> None:
        self._mailbox, self._shares, self._most_steps = mailbox, shares, most_steps
        self.parcels: list[deque[tuple[int, deque[Any]]]] = [deque() for _ in shares]  # each with its slot
        self._asked: deque[tuple[int, int]] = deque()  # workers, each with the slot that it was given
        self._free_slots: list[int] = []

    def requests(self) -> Iterator[_Request]:
        new_slots = itertools.count()
        for turn in itertools.count():
            for worker, share in enumerate(self._shares):
                slot = self._free_slots.pop() if self._free_slots else next(new_slots)
                self._asked.append((worker, slot))
                most_steps = self._most_steps if len(self.parcels[worker]) < _PARCELS_WAITING else 0
                yield _Request(slot, most_steps, None if turn else share)

    def receive(self, parcel: list[Any]) -> None:
        worker, slot = self._asked.popleft()
        if parcel:
            self.parcels[worker].append((slot, deque(parcel)))
        else:
            self._free_slots.append(slot)

    def take(self, worker: int) -> Delivery:
        slot, parcel = self.parcels[worker][0]
        found = parcel.popleft()
        outcome = self._mailbox.take(found) if isinstance(found, Receipt) else found
        if not parcel:
            self.parcels[worker].popleft()
            self._free_slots.append(slot)
        if isinstance(outcome, ExceptionWrapper):
            outcome.reraise()  # type: ignore[no-untyped-call]
        if isinstance(outcome, Error):
            raise outcome
        return cast(Delivery, outcome)


class _Sampler:
    """A DataLoader keeps its sampler for life, so this one is told what to give in each iteration."""

    inboxes: _Inboxes

    def __iter__(self) -> Iterator[_Request]:
        return self.inboxes.requests()


class _Identity:
    def __getitem__(self, delivery: Delivery) -> Delivery:
        return delivery


class Workers:
    """Of n workers, each makes every nth batch. With none, the training process makes them all."""

    def __init__(self, reader: Reader, collate: Collate | None, options: Mapping[str, Any]) -> None:
        self._reader, self._batches, self._options = reader, _Batches(reader, collate), options
        self._is_pinned = bool(options.get("pin_memory"))
        self._persistent: DataLoader[Any] | None = None

    def fetch(self, first: Step, count: int) -> Iterable[Delivery]:
        if self._options.get("num_workers"):
            return self._from_workers(first, count)
        deliveries = self._batches.read(first, count)
        return self._dataloader(_Identity(), deliveries) if self._is_pinned else deliveries

    def _dataloader(self, dataset: Any, sampler: Iterable[Any]) -> DataLoader[Any]:
        return DataLoader(dataset, batch_size=None, sampler=sampler, collate_fn=_unchanged, **self._options)

    def _from_workers(self, first: Step, count: int) -> Iterator[Delivery]:
        if (loader := self._persistent) is None:
            loader = self._dataloader(_Worker(self._batches, self._is_pinned), _Sampler())
        if loader.persistent_workers:
            self._persistent = loader
        workers, sampler = loader.num_workers, cast(_Sampler, loader.sampler)
        starts = [self._reader.step_after(first, min(number, count - 1)) for number in range(workers)]
        shares = [(start, len(range(number, count, workers)), workers) for number, start in enumerate(starts)]
        inboxes = sampler.inboxes = _Inboxes(cast(_Worker, loader.dataset).mailbox, shares, self._most_steps(loader))
        arrivals = iter(loader)
        keep_freed_memory()
        try:
            for worker in itertools.islice(itertools.cycle(range(workers)), count):
                if sampler.inboxes is not inboxes:
                    raise Error("A later iteration of this Loader has taken its persistent workers. Use two Loaders.")
                while not inboxes.parcels[worker]:
                    inboxes.receive(next(arrivals))
                yield inboxes.take(worker)
        finally:
            del arrivals  # This ends the workers, which an error's traceback would otherwise keep alive.

    def _most_steps(self, loader: DataLoader[Any]) -> int:
        """With a cache, the workers must stay well within a block of the loop, or shards would be fetched twice."""
        reader = self._reader
        if not (cache := reader.manifest.cache):
            return _PARCEL_STEPS
        shards = sum(len(dataset.shards) for dataset in reader.manifest.datasets)
        block_samples = min(cache.blocks) * reader.total_samples // shards
        step_samples = reader.run.usual_batch_size * reader.place.world_size / len(reader.manifest.partitions)
        parcels_ahead = loader.num_workers * ((loader.prefetch_factor or 0) + _PARCELS_WAITING)
        return max(1, min(_PARCEL_STEPS, int(block_samples / step_samples / parcels_ahead / 4)))


def _unchanged(batch: Any) -> Any:
    return batch
