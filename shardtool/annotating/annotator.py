"""What the three ways of making columns have in common."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from shardtool.annotating.spill import PLACE, Dealt
from shardtool.annotating.target import Target
from shardtool.annotating.work import Work
from shardtool.core import arrays
from shardtool.core.arguments import comma_list
from shardtool.core.errors import BadInput, UsageError
from shardtool.core.samples import Sample
from shardtool.engines import Report
from shardtool.formats.base import batched
from shardtool.formats.conversion import from_records
from shardtool.formats.records import rough_size

Pairs = list[tuple[str, str]]
_NAMES_SHOWN = 60


class Annotator(Protocol):
    def identity(self, target: Target) -> Any:
        """What tells this job from others on the same shards."""

    def rows(self, target: Target, work: Work) -> Dealt:
        """Spills one row of the new columns for each sample."""


def name_pairs(flag: str, given: object) -> Pairs:
    """From `a,b=c`, the pairs (a, a) and (b, c)."""
    pairs: Pairs = []
    for text in [] if given is None else comma_list(given):
        ours, mark, theirs = map(str.strip, str(text).partition("="))
        if not ours or (mark and not theirs) or ours in dict(pairs):
            raise UsageError(f"{flag} takes different names or NAME=THEIR_NAME, with commas between, not {given!r}.")
        pairs.append((ours, theirs or ours))
    return pairs


def check_chosen(chosen: Iterable[str], present: Sequence[str], holder: str) -> None:
    for name in chosen:
        if name not in present:
            raise BadInput(f"{holder} has no column {name!r}. Choose from: {', '.join(present):.500}.")


def names_in(records: Iterable[Sample | None]) -> list[str]:
    """Some of them, for a message."""
    return list(map(str, dict.fromkeys(name for each in records for name in each or ())))[:_NAMES_SHOWN]


def column_of(key: str, names: Collection[str]) -> str:
    """The column that holds a key such as `json.id`."""
    return key if key in names else key.partition(".")[0]


def as_spelled(pairs: Pairs, names: Collection[str]) -> Pairs:
    """With the table's own spelling, since a header may have capitals or spaces around its names."""

    def spelled(given: str) -> str:
        alike = [name for name in names if name.strip().lower() == given.lower()]
        return alike[0] if len(alike) == 1 else given

    return [(ours, spelled(theirs)) for ours, theirs in pairs]


def with_places(batch: pa.RecordBatch, first: int) -> pa.RecordBatch:
    return batch.append_column(PLACE, arrays.from_numpy(np.arange(first, first + len(batch))))


@dataclass(frozen=True)
class ShardByShard:
    """Columns that follow from each sample alone."""

    phase: str
    results: Callable[[Target, int, Report], Iterator[Sample | None]]  # None stands for a missing one.
    columns: Pairs

    def rows(self, target: Target, work: Work) -> Dealt:
        spill = work.spill

        def deal(shard: int, report: Report) -> Dealt:
            name, missing, offered = str(target.entries[shard].url), 0, list[str]()

            def batches() -> Iterator[pa.RecordBatch]:
                nonlocal missing
                row = 0
                for group in batched(self.results(target, shard, report), rough_size):
                    missing += group.count(None)
                    offered[:] = offered or names_in(group)
                    records = [self._chosen(each or {}) for each in group]
                    yield with_places(_as_batch(records, name, row, target), target.starts[shard] + row)
                    row += len(group)

            dealt = spill.deal(batches(), None, name)
            dealt.missing, dealt.offered = missing, offered
            return dealt

        seen = [(each.folder, each.columns) for each in target.dataset.annotations]
        return work.deal(self.phase, target.bytes, deal, range(len(target.entries)), seen)

    def _chosen(self, result: Sample) -> Sample:
        return {new: result[old] for new, old in self.columns if old in result} if self.columns else result


def _as_batch(records: list[Sample], name: str, row: int, target: Target) -> pa.RecordBatch:
    target.check_free([name for name in dict.fromkeys(itertools.chain(*records)) if isinstance(name, str)])
    if not any(records):
        return arrays.record_batch({PLACE: pa.nulls(len(records))}).select([])
    try:
        return from_records(records, "table", None, name, [], np.arange(row, row + len(records)))
    except BadInput as error:
        raise BadInput(error.fault.replace(", or keep the data as JSONL", "")) from None
