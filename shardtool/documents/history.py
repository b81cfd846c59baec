"""What a manifest records of the plans before it, and of how far they had read."""

import itertools
import zlib
from typing import Any, NamedTuple

import numpy as np

from shardtool.core import limits
from shardtool.core.runs import Indices
from shardtool.documents.budget import Quotas
from shardtool.documents.codec import Count, Part, Positive, Record
from shardtool.documents.state import Pace, State


class EarlierPlan(Record, kw_only=True):
    """A manifest that `plan --from` replaced."""

    manifest: str
    copy: str = ""  # the name under which it was kept beside its successor
    omitted: Count = 0  # the entries just before this one that only earlier manifests have
    data: str  # `data`, `plan` and `carryover` are the values that its states hold.
    plan: str
    carryover: str | None = None
    nodes: Positive
    world_size: Positive
    datasets: Positive
    taken_in: Count = 0  # the shards that --refresh had added by then
    weights: list[Count] | None = None
    budget: str = ""  # its total and its unit
    phases: str = ""  # a hash of those and of the limits on passes
    cache: Positive | None = None
    selection: str = ""  # These two are its flags, shortened.
    buckets: str = ""
    exclusions: Count = 0  # how many expressions --exclude had been given
    lost: list[Count] = []
    state: str | None = None  # the fingerprint of the state that it stopped in, if that was given
    epoch: Count = 0
    read: list[Count] = []  # the samples that the whole run had taken from each dataset by then
    skipped: Count = 0  # steps

    def could_have_saved(self, state: State) -> bool:
        return (state.data, state.plan) == (self.data, self.plan) and state.carryover in (None, self.carryover)


def numbered(history: list[EarlierPlan]) -> dict[int, EarlierPlan]:
    """Each plan by the number of changes before it."""
    counts = itertools.accumulate(each.omitted + 1 for each in history)
    return {count - 1: each for count, each in zip(counts, history, strict=True)}


class Start(Record, kw_only=True):
    """The position in this plan that the state given to `plan --resume` stands for."""

    given: str  # the fingerprint of that state
    plan: Count  # the number of the earlier plan that it belonged to
    stopped_epoch: Count  # These two are the state's own.
    stopped_pace: Pace | None = None
    skipped: Count = 0  # steps between the two
    shuffle: bool
    epoch: Count
    consumed: Count = 0
    pace: Pace | None = None
    is_carried: bool = False  # It lies in the manifest's `rest`.
    rank_samples: Count = 0  # what each rank had read of the epoch. It tells the step if the state had no pace.


class LaneTable(NamedTuple):
    """Lanes, with an array for each of their fields."""

    partition: Indices
    stage: Indices  # A stream finishes one stage before it begins the next.
    start: Indices  # These two bound its ids.
    stop: Indices
    number: Indices  # of its pass
    size: Indices  # its samples, which are fewer than its ids if it has a bitmap
    first: Indices  # These two bound the turns that are left.
    last: Indices
    bitmap: Indices  # the number of that piece

    def take(self, rows: Any) -> "LaneTable":
        return LaneTable._make(column[rows] for column in self)

    def of(self, partitions: range) -> "LaneTable":
        return self.take(slice(*self.partition.searchsorted([partitions.start, partitions.stop])))

    def packed(self) -> bytes:
        """As JSON, the lanes of a large run would take seconds to load."""
        return zlib.compress(np.diff(np.stack(self), prepend=0).astype("<i8").tobytes(), 3)


class Rest(Record, kw_only=True):
    """What was left of each pass at the latest change of the order."""

    epoch: Count
    shuffle: bool
    lengths: list[Count]  # the positions that each partition has in the rest of that epoch
    turn: Count = 0  # where the weighted mix carries on within its period
    quotas: Quotas | None = None  # what the phases have left
    passes: list[Count]  # for each dataset, the number of its next whole pass
    read: list[Count]  # from each dataset, in the whole run
    visits: str = ""  # a hash of the shards that partitions need only for these lanes, if there are any
    lanes: bytes
    bitmaps: Part | None = None
    # For each dataset, how much more often its latest pass has each sample than the selection now wants.
    overread: list[Part | None] = []

    def table(self) -> LaneTable:
        differences = np.frombuffer(zlib.decompressobj().decompress(self.lanes, limits.DOCUMENT_BYTES), "<i8")
        return LaneTable._make(differences.reshape(len(LaneTable._fields), -1).cumsum(axis=1))

    def check(self, first_ids: Indices, partitions: int, is_weighted: bool) -> None:
        try:
            table = self.table()
        except zlib.error:
            raise ValueError("its lanes cannot be unpacked") from None
        if (len(self.lengths), len(self.passes) + 1, len(self.read) + 1) != (partitions, *[len(first_ids)] * 2):
            raise ValueError("the rest of the epoch does not fit the partitions")
        dataset_ends = first_ids[first_ids.searchsorted(table.start, side="right").clip(0, len(first_ids) - 1)]
        conditions = (
            np.stack(table) >= 0,
            np.diff(table.partition, append=partitions - 1) >= 0,
            (table.start < table.stop) & (table.stop <= dataset_ends),
            (table.first < table.last) & (table.last <= table.size) & (table.size <= table.stop - table.start),
            (table.size == table.stop - table.start) | (table.bitmap < len(self.bitmaps.sizes if self.bitmaps else ())),
        )
        if not all(each.all() for each in conditions):
            raise ValueError("a lane does not fit its dataset")
        left = np.zeros(partitions, np.int64)
        np.add.at(left, table.partition, table.last - table.first)
        if self.quotas:
            left = self.quotas.by_partition().sum(axis=1)
        if not is_weighted and left.tolist() != self.lengths:
            raise ValueError("the samples that are left do not add up")
