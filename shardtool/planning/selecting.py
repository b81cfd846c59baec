"""Evaluating --where, --repeat, --balance-by and --exclude, once, into what a manifest stores of each dataset."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from msgspec.structs import replace

from shardtool.core import arrays
from shardtool.core.errors import BadInput, UsageError
from shardtool.core.runs import Indices, find_runs, numbers_in_runs, running_totals
from shardtool.core.samples import ATTENTION_MASK, INPUT_IDS, SEQ_LENGTHS, TOKENS
from shardtool.documents.dataset import Dataset, Excluded, dataset_names
from shardtool.documents.manifest import Expressions, Numbering, Window
from shardtool.documents.parts import Parts, PartWriter
from shardtool.expressions import Expression, Queried, Query, Result, narrowed
from shardtool.formats.base import Problem
from shardtool.formats.tables.schemas import decode_schema
from shardtool.order.selection import Amounts
from shardtool.planning.amounts import Rounder, Wishes, balanced
from shardtool.planning.datasets import Inputs, LocatedDataset
from shardtool.schedule.exclusions import WHOLE, decode_pairs, encode_pairs
from shardtool.sources.source import refuse_fatal, settled

_KINDS = {"--where": "condition", "--exclude": "condition", "--repeat": "number", "--balance-by": "value"}
_KINDS |= {"--length": "number", "--bucket-by": "value"}
_MOST_CLASSES = 1_000_000
_NAME_LENGTH = 60


@dataclass
class Selector:
    """It replaces the `dataset` of those that it is asked about."""

    located: list[LocatedDataset]
    window: Window | None
    seed: int
    parts: Parts
    inputs: Inputs
    where: str
    warnings: list[str] = field(default_factory=list)

    def _query(self, given: dict[str, str], numbers: Sequence[int]) -> Query:
        """It sees the annotations that the datasets have now."""
        names, located = dataset_names([each.root for each in self.located]), self.located
        datasets = [Queried(located[n].with_present_annotations(), located[n].root, n, names[n]) for n in numbers]
        kinds: Any = _KINDS
        expressions = [Expression(flag, sql, kinds[flag]) for flag, sql in given.items()]
        inputs = self.inputs
        if "--exclude" not in given:  # An exclusion must still hold if a later --where takes a file in again.
            datasets = narrowed(datasets, Expression("--where", self.where, "condition"), inputs.storage)
        return Query(expressions, datasets, inputs.storage, inputs.progress, inputs.engine, inputs.jobs)

    def query_of_samples(self, given: dict[str, str], numbers: Sequence[int]) -> Query:
        query = self._query(given, numbers)
        for flag in given.keys() & {"--balance-by", "--bucket-by"}:
            if not query.names(flag):
                raise UsageError(f"{flag} {given[flag]} is one value for all samples. Name a column, without quotes.")
        for flag, (place, number) in itertools.product(given, enumerate(numbers)):
            if query.is_per_document(flag, place):
                raise UsageError(
                    f"{flag} chooses among the packs of {self.located[number].root}, but it names what each of their "
                    "documents has. Take documents out with --exclude, or filter them before --pack with --map."
                )
        return query

    def refuse_padded_rows(self) -> None:
        """A batch of them would take more room than their tokens say. Each dataset's first shard is enough to tell."""
        problems = []
        for each in self.located:
            names = set(decode_schema(each.dataset.schema).names if each.dataset.schema else ())
            if INPUT_IDS in names and names & {ATTENTION_MASK, SEQ_LENGTHS}:
                queried = Queried(each.with_present_annotations(), each.root, 0, each.root)
                padded = Expression("--length", f"len({INPUT_IDS}) > {TOKENS}", "condition")
                first = next(Query([padded], [queried], self.inputs.storage, None).results())
                if first.values[0].true_count:
                    message = f"Its rows hold filler beyond their {TOKENS}. Use --length 'len({INPUT_IDS})'."
                    problems.append(Problem.doubt(each.root, message, "trim the filler yourself", "ambiguous"))
        refuse_fatal(settled(problems, self.inputs.reading.accept))

    def select(
        self, sql: Expressions, numbers: Sequence[int], placed: list[Dataset] | None, *, is_weighted: bool
    ) -> None:
        """Unless `placed` is None, an excluded sample gets a place in the order only if it has one in those."""
        given, rounder = sql.selection, Rounder(self.seed, self.parts)
        if not given and (placed is None or not sql.exclude):
            for number in numbers:
                self.located[number].dataset = replace(self.located[number].dataset, selection=None)
            return
        query, classes = self.query_of_samples(given, numbers) if given else None, Values("--balance-by", _MOST_CLASSES)
        by_dataset: Iterable[Iterable[Wishes]] = map(self._everything, numbers)
        if query:
            by_dataset = (
                self.of_samples(
                    numbers[place], (_wishes(dict(zip(given, each.values, strict=True)), classes) for each in own)
                )
                for place, own in itertools.groupby(query.results(), lambda result: result.dataset)
            )
        if placed is not None:
            by_dataset = map(self._without_excluded, numbers, by_dataset, itertools.repeat(placed))
        if sql.balance_by and is_weighted:  # The weights have settled each dataset's share.
            by_dataset = map(balanced, by_dataset)
        elif sql.balance_by:
            together = balanced(itertools.chain.from_iterable(by_dataset))
            by_dataset = (itertools.islice(together, len(self.located[n].dataset.shards)) for n in numbers)
        for place, (number, wishes) in enumerate(zip(numbers, by_dataset, strict=True)):
            each = self.located[number]
            each.dataset = replace(
                each.dataset, selection=rounder.selected(wishes, each.dataset.arrangement == "aligned")
            )
            if query:
                self._check_selection(each, given, query.lacks(place))
                each.take_up_annotations({name for flag in given for name in query.names(flag)})
        self.warnings += query.warnings if query else []

    def _everything(self, number: int) -> Iterator[Wishes]:
        counts = np.diff(Numbering(self.located[number].dataset, self.window).shard_starts())
        return (Wishes(np.ones(count, np.bool_), None, None) for count in counts)

    def _without_excluded(self, number: int, shards: Iterable[Wishes], placed: list[Dataset]) -> Iterator[Wishes]:
        excluded = self.located[number].dataset.excluded
        for shard, (are_kept, repeats, classes) in enumerate(shards):
            is_new = number >= len(placed) or shard >= len(placed[number].shards)
            old = None if is_new else placed[number].selection
            pairs = decode_pairs(self.parts.piece(excluded.part, shard) if excluded and (is_new or old) else b"")
            stay = np.ones(len(are_kept), np.bool_)
            stay[pairs[pairs[:, 1] == WHOLE, 0]] = False
            if old and old.entries[shard] and len(pairs):
                stay |= Amounts.decode(self.parts.piece(old.part, shard), len(stay)).are_kept
            others: list[Any] = [None if each is None else each[stay[are_kept]] for each in (repeats, classes)]
            yield Wishes(are_kept & stay, *others)

    def _check_selection(self, located: LocatedDataset, given: dict[str, str], lacking: list[str]) -> None:
        dataset, selection = located.dataset, located.dataset.selection
        if selection and lacking and not selection.samples:
            raise BadInput(
                f"{located.root} has no {' or '.join(map(repr, lacking))}, so {_shown(given)} leaves nothing of it. "
                f"Annotate it too, or say what it should get, as in coalesce({lacking[0]}, 1)."
            )
        is_tied = dataset.arrangement == "aligned" or (dataset.arrangement == "grouped" and not self.window)
        if selection and selection.has_fractions and is_tied:
            raise UsageError(
                f"{located.root} is {dataset.arrangement}, which only whole numbers of repeats can keep, and "
                f"{_shown(given)} gives fractions. Use --repeat with round(...)."
            )

    def of_samples(self, number: int, shards: Iterable[Wishes]) -> Iterable[Wishes]:
        """A window is kept if all its rows are, and counts as its first row."""
        if not self.window:
            return shards
        are_kept, repeats, classes = (
            None if own[0] is None else np.concatenate(own) for own in zip(*shards, strict=True)
        )
        assert are_kept is not None
        located, before, length = self.located[number], running_totals(are_kept), self.window.length
        firsts = np.split(
            _first_rows(located, self.window), Numbering(located.dataset, self.window).shard_starts()[1:-1]
        )

        def of_windows(rows: Indices) -> Wishes:
            are_whole = before[rows + length] - before[rows] == length
            places = before[rows[are_whole]]
            return Wishes(are_whole, *(None if each is None else each[places] for each in (repeats, classes)))

        return map(of_windows, firsts)

    def exclude(self, sql: str, numbers: Sequence[int]) -> int:
        """It adds to what is excluded already, and returns the number of matches."""
        query, matches = self._query({"--exclude": sql}, numbers), 0
        for place, results in itertools.groupby(query.results(), lambda result: result.dataset):
            located = self.located[numbers[place]]
            matches += self._record(located, self._matches(numbers[place], results))
            located.take_up_annotations(set(query.names("--exclude")))
        self.warnings += query.warnings
        return matches

    def _matches(self, number: int, results: Iterable[Result]) -> Iterator[tuple[Indices, Indices | None]]:
        """For each shard, the pairs of `exclusions`, and how many documents each of its packs has."""
        if self.window:
            rows = (_rows_without_match(each) for each in results)
            for each in self.of_samples(number, (Wishes(are_kept, None, None) for are_kept in rows)):
                yield _whole(np.flatnonzero(~each.are_kept)), None
            return
        for result in results:
            found, counts = np.flatnonzero(arrays.to_numpy(result.values[0])), result.document_counts
            yield _whole(found) if counts is None else np.stack(find_runs(running_totals(counts), found), 1), counts

    def _record(self, located: LocatedDataset, matches: Iterable[tuple[Indices, Indices | None]]) -> int:
        dataset, pieces, digest = located.dataset, PartWriter(), xxhash.xxh3_128()
        samples = documents = found = 0
        firsts = Numbering(dataset, self.window).shard_starts()
        for shard, (pairs, counts) in enumerate(matches):
            found += len(pairs)
            if dataset.excluded and shard < len(dataset.excluded.part.sizes):  # It may have grown since.
                pairs = np.concatenate([pairs, decode_pairs(self.parts.piece(dataset.excluded.part, shard))])
            pairs = np.unique(pairs, axis=0)
            touched, lost = np.unique(pairs[:, 0], return_counts=True)
            gone = np.union1d(
                pairs[pairs[:, 1] == WHOLE, 0], touched[:0] if counts is None else touched[lost == counts[touched]]
            )
            pairs = pairs[~np.isin(pairs[:, 0], gone)]
            pieces.add(encode_pairs(np.concatenate([_whole(gone), pairs])))
            digest.update((firsts[shard] + gone).astype("<i8").tobytes())
            samples, documents = samples + len(gone), documents + len(pairs)
        if documents and SEQ_LENGTHS not in (dataset.columns or [SEQ_LENGTHS]):
            raise UsageError(f"--columns has left out {SEQ_LENGTHS}, which tells where the documents lie. Plan afresh.")
        excluded = Excluded(
            samples=samples,
            documents=documents,
            padding_id=located.padding_id if documents else 0,
            digest=digest.hexdigest() if dataset.arrangement == "aligned" else "",
            part=self.parts.finish(pieces),
        )
        located.dataset = replace(dataset, excluded=excluded if samples or documents else None)
        return found


class Values:
    """Numbers the values of an expression, null among them, in the order in which they first appear."""

    def __init__(self, flag: str, most: int, known: Sequence[str] = ()) -> None:
        self._flag, self._most = flag, most
        self._numbers = {name: number for number, name in enumerate(known)}

    @staticmethod
    def are_whole(names: Sequence[str]) -> bool:
        """Whether none of these `names` was shortened, so that the numbering can go on from them."""
        return all(len(name) < _NAME_LENGTH for name in names)

    @property
    def names(self) -> list[str]:
        return [name[:_NAME_LENGTH] for name in self._numbers]

    def numbers(self, values: pa.Array) -> Indices:
        if pa.types.is_nested(values.type):
            values = pa.array(list(map(str, values.to_pylist())), pa.string())
        encoded = values.dictionary_encode(null_encoding="encode")
        names = (
            "null" if each is None else repr(each) if isinstance(each, str) else str(each)
            for each in encoded.dictionary.to_pylist()
        )
        own = [self._numbers.setdefault(name, len(self._numbers)) for name in names]
        if len(self._numbers) > self._most:
            raise BadInput(f"{self._flag} has over {self._most:,} values. Group them, as in floor(score * 10).")
        numbers: Indices = np.array(own, np.int64)[arrays.to_numpy(encoded.indices)]
        return numbers


def _wishes(values: dict[str, pa.Array], classes: Values) -> Wishes:
    where, repeat, value = map(values.get, ("--where", "--repeat", "--balance-by"))
    are_kept = np.ones(len(next(iter(values.values()))), np.bool_) if where is None else arrays.to_numpy(where)
    for each in repeat, value:
        if each is not None and each.null_count:
            are_kept = are_kept & arrays.to_numpy(each.is_valid())
    repeats = None
    if repeat is not None:
        repeats = np.where(are_kept, arrays.to_numpy(repeat), 0)
        if len(wrong := repeats[~(np.isfinite(repeats) & (repeats >= 0))]):
            raise BadInput(f"--repeat gives {wrong[0]} for a sample, and a count is 0 or more. Use --where to skip it.")
        are_kept = repeats > 0
        repeats = repeats[are_kept]
    return Wishes(
        are_kept, repeats, None if value is None else classes.numbers(value.filter(arrays.from_numpy(are_kept)))
    )


def _first_rows(located: LocatedDataset, window: Window) -> Indices:
    """Of each window."""
    numbering = Numbering(located.dataset, window)
    starts = running_totals(np.concatenate(located.group_lengths)) if numbering.windows_need_groups else None
    starts = numbering.segment_row_starts if starts is None else starts
    counts = window.counts(np.diff(starts))
    rows: Indices = starts[:-1].repeat(counts) + window.stride * numbers_in_runs(np.zeros_like(counts), counts)
    return rows


def _rows_without_match(result: Result) -> Any:
    matches, counts = arrays.to_numpy(result.values[0]), result.document_counts
    return ~matches if counts is None else np.diff(running_totals(matches)[running_totals(counts)]) == 0


def _whole(samples: Indices) -> Indices:
    return np.stack([samples, np.full_like(samples, WHOLE)], axis=1)


def _shown(given: dict[str, str]) -> str:
    return " and ".join(f"{flag} {sql!r:.200}" for flag, sql in given.items())
