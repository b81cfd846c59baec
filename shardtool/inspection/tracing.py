"""From a step to the sources of its samples, and from samples to their steps."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardtool.core.arrays import from_numpy, to_numpy
from shardtool.core.errors import BadInput, Error
from shardtool.core.runs import Indices, by_value, find_run, find_runs, numbers_in_runs, running_totals
from shardtool.core.samples import FILE, ROW, TOKENS
from shardtool.documents.dataset import Dataset
from shardtool.documents.groups import read_group_lengths
from shardtool.documents.holdings import Holdings
from shardtool.engines import in_threads
from shardtool.formats.base import Problem
from shardtool.inspection.results import FoundSample, Origin, StepSample
from shardtool.inspection.stretches import Stretch, Timeline
from shardtool.order.numbering import RowFinder
from shardtool.schedule.run import Run
from shardtool.sources.meaning import own_index
from shardtool.storage import Storage

if TYPE_CHECKING:
    from shardtool.expressions import Result

_ALL = -1  # in place of a document's number
_DRAWN_AT_ONCE = 2**17  # samples
_MOST_MATCHES = 1_000_000


class _Reading(NamedTuple):
    """One of the times that a rank reads a row."""

    step: int
    rank: int
    row: int  # numbered through all the shards
    padding: bool
    document: int  # the one that is of interest
    excluded: Sequence[int]  # the documents that it has lost


class Search(NamedTuple):
    found: list[FoundSample]
    matches: int
    unread: int
    warnings: list[str]


class Tracer:
    def __init__(self, timeline: Timeline, storage: Storage) -> None:
        self.problems: list[Problem] = []
        self._timeline, self._storage = timeline, storage
        self._datasets, self._finder = timeline.manifest.datasets, RowFinder(timeline.manifest)
        self._first_ids = functools.lru_cache(1)(lambda run: RowFinder(run.manifest).first_ids)
        self._root = functools.cache(lambda number: self._datasets[number].locate(storage, timeline.ancestry.url))
        self._index = functools.cache(lambda number: own_index(self._datasets[number], self._root(number), storage))

    def step(self, stretch: Stretch, enough: int | None = None) -> list[StepSample]:
        """The samples of a stretch's first step: those of all ranks, or of as many as have `enough`."""
        run, readings = stretch.run, list[_Reading]()
        for rank, place in enumerate(run.places()):
            if enough is not None and len(readings) >= enough:
                break
            draws = run.draws(place, stretch.first, 1)
            own = zip(
                self._rows(run, draws.ids)[:, 0].tolist(), draws.padding.tolist(), _lost(run, draws.ids), strict=True
            )
            readings += [_Reading(stretch.numbers.start, rank, row, pads, _ALL, lost) for row, pads, lost in own]
        return [StepSample(**fields) for fields in self._described(readings)]

    def find(self, sql: str, epoch: int, names: Sequence[str], **workers: Any) -> Search:
        from shardtool.expressions import Expression, Queried, Query

        stretches = list(self._timeline.stretches(epoch))
        datasets = [Queried(self._as_annotated_now(n), self._root(n), n, name) for n, name in enumerate(names)]
        query = Query([Expression("--find", sql, "condition")], datasets, self._storage, **workers)
        rows, documents = self._matches(query.results())
        readings = sorted(each for stretch in stretches for each in self._readings(stretch, rows, documents))
        described = zip(readings, self._described(readings), strict=True)
        found = [FoundSample(epoch=epoch, step=reading.step, **fields) for reading, fields in described]
        read = {(each.row, each.document) for each in readings}
        return Search(found, len(rows), len(rows) - len(read), query.warnings)

    def _as_annotated_now(self, number: int) -> Dataset:
        """Where an annotation was replaced, the new one counts, as it would for --exclude."""
        dataset, index = self._datasets[number], self._index(number)
        present = index.dataset.annotations if index else []
        return msgspec.structs.replace(dataset, annotations=[*dataset.annotations, *present])

    def _matches(self, results: Iterator["Result"]) -> tuple[Indices, Indices]:
        """The row and the document of each match, in order."""
        rows, documents, count = [], [], 0
        for first, result in zip(self._finder.first_rows, results, strict=False):
            found = np.flatnonzero(to_numpy(result.values[0]))
            numbers = np.full_like(found, _ALL)
            if result.document_counts is not None:
                found, numbers = find_runs(running_totals(result.document_counts), found)
            rows.append(first + found)
            documents.append(numbers)
            if (count := count + len(found)) > _MOST_MATCHES:
                raise BadInput(
                    f"--find has over {_MOST_MATCHES:,} matches, which are too many to list. Narrow it, as with "
                    "AND hash(__file__, __row__) % 1000 = 0."
                )
        return np.concatenate(rows), np.concatenate(documents)

    def _readings(self, stretch: Stretch, rows: Indices, documents: Indices) -> Iterator[_Reading]:
        """The order is evaluated forward, as the readers do it, but only for the ranks that can meet a match."""
        run, length = stretch.run, self._finder.window.length
        holders, at_once = self._holders(run, rows), max(1, _DRAWN_AT_ONCE // run.usual_batch_size // length)
        for rank, place in enumerate(run.places()):
            if not holders[run.partitions_of(place, stretch.first)].any():
                continue
            for done in range(0, len(stretch.numbers), at_once):
                numbers = stretch.numbers[done : done + at_once]
                draws = run.draws(place, run.after(stretch.first, done), len(numbers))
                drawn = self._rows(run, draws.ids).ravel()
                hits = np.flatnonzero(rows.take(rows.searchsorted(drawn), mode="clip") == drawn)
                firsts = rows.searchsorted(drawn[hits])
                counts = rows.searchsorted(drawn[hits], "right") - firsts
                matches, samples = numbers_in_runs(firsts, counts), hits.repeat(counts) // length
                steps = numbers.start + find_runs(draws.bounds, samples)[0]
                own = (each.tolist() for each in (steps, rows[matches], draws.padding[samples], documents[matches]))
                for step, row, pads, document, lost in zip(*own, _lost(run, draws.ids[samples]), strict=True):
                    if document not in lost:
                        yield _Reading(step, rank, row, pads, document, lost)

    def _holders(self, run: Run, rows: Indices) -> NDArray[np.bool_]:
        """For each partition, whether it may read one of the rows."""
        manifest, holdings = run.manifest, Holdings(run.manifest)
        partitions, starts, stops = holdings.ranges(range(len(manifest.partitions)))
        if manifest.window or any(dataset.selection for dataset in manifest.datasets):
            which, shards = holdings.shards_of(starts, stops)
            shards = _renumbered(shards, holdings.first_shards, self._finder.first_shards)
            partitions, starts, stops = partitions[which], *self._finder.first_rows[[shards, shards + 1]]
        else:
            starts, lasts = (_renumbered(n, holdings.first_ids, self._finder.first_ids) for n in (starts, stops - 1))
            stops = lasts + 1
        are_holders = np.zeros(len(manifest.partitions), np.bool_)
        are_holders[partitions[rows.searchsorted(starts) < rows.searchsorted(stops)]] = True
        return are_holders

    def _rows(self, run: Run, ids: Indices) -> Indices:
        """A line for each of a run's samples, with its rows, which are numbered through the latest plan's shards."""
        ids = _renumbered(ids, self._first_ids(run), self._finder.first_ids)
        if not self._timeline.manifest.window:
            return ids[:, None]
        shards, rows = self._finder.rows(ids, self._group_lengths)
        return (self._finder.first_rows[shards] + rows).reshape(-1, self._finder.window.length)

    def _group_lengths(self, shard: int) -> Indices:
        number, shard = find_run(self._finder.first_shards, shard)
        return read_group_lengths(self._storage, self._root(number), self._datasets[number].shards[shard])

    def _described(self, readings: Sequence[_Reading]) -> list[dict[str, Any]]:
        """The fields of a `StepSample` for each."""
        shards, rows = find_runs(self._finder.first_rows, np.array([each.row for each in readings], np.int64))
        groups = list(by_value(shards))
        origins = in_threads(lambda group: self._origins(group[0], rows[group[1]]), groups, threads=8)
        described = {}
        for (shard, places), own in zip(groups, origins, strict=True):
            number, shard = find_run(self._finder.first_shards, shard)
            for place, known in zip(places.tolist(), own, strict=True):
                _, rank, _, padding, document, excluded = readings[place]
                described[place] = {
                    "rank": rank,
                    "dataset": number,
                    "shard": self._datasets[number].shards[shard].path,
                    "row": int(rows[place]),
                    "padding": padding,
                    "origins": known
                    and [each for each in known if document in (_ALL, each.document) and each.document not in excluded],
                }
        return [described[place] for place in range(len(readings))]

    def _origins(self, shard: int, rows: Indices) -> Sequence[list[Origin] | None]:
        """Those of some rows of one shard."""
        number, shard = find_run(self._finder.first_shards, shard)
        dataset = self._datasets[number]
        if dataset.arrangement == "source":
            return [[Origin(file=dataset.shards[shard].path, row=row)] for row in rows.tolist()]
        if dataset.origins is None:
            return [None] * len(rows)
        from shardtool.expressions import Queried, read_columns

        try:
            # A kept column that the shards hold is not stored a second time.
            made = index.resharding if (index := self._index(number)) else None
            names = list(dict.fromkeys([*dataset.origins.columns, *(made.keep if made else ())]))
            table = read_columns(self._storage, Queried(dataset, self._root(number), number, ""), shard, names)
        except Error as error:  # The manifest alone tells the shards and rows.
            root = dataset.named_from(self._timeline.ancestry.url)
            self.problems.append(Problem(root, error.fault, "Its origins are not shown.", code="missing"))
            return [None] * len(rows)
        return list(map(_origins_in, table.take(from_numpy(rows)).to_pylist()))


def _renumbered(numbers: Indices, then: Indices, now: Indices) -> Indices:
    """From where each dataset began in an earlier plan, and where it begins since those before it have grown."""
    datasets, within = find_runs(then, numbers)
    renumbered: Indices = now[datasets] + within
    return renumbered


def _lost(run: Run, ids: Indices) -> list[list[int]]:
    """The documents that --exclude has taken out of each sample."""
    lost = run.exclusions.documents(ids) if run.exclusions else {}
    return [lost[place][0].tolist() if place in lost else [] for place in range(len(ids))]


def _origins_in(record: dict[str, Any]) -> list[Origin] | None:
    """Samples that came from a dataset without origins have nulls."""
    if record[ROW] in (None, [None]):
        return None
    if not isinstance(record[ROW], list):
        return [_origin(record, None)]
    lists = {name: values for name, values in record.items() if isinstance(values, list)}
    return [_origin({name: own[n] for name, own in lists.items()}, n) for n in range(len(record[ROW]))]


def _origin(record: dict[str, Any], document: int | None) -> Origin:
    file, row, tokens = record.pop(FILE), record.pop(ROW), record.pop(TOKENS, None)
    return Origin(file=file, row=row, document=document, tokens=tokens, kept=msgspec.to_builtins(record, enc_hook=str))
