"""--length and --bucket-by: choosing the buckets, and recording each sample's kind."""

import itertools
import shlex
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash
from msgspec.structs import replace
from numpy.typing import NDArray

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.documents.buckets import Buckets
from shardtool.documents.manifest import Expressions
from shardtool.documents.parts import PartWriter
from shardtool.documents.state import LARGEST_BATCH
from shardtool.expressions import Result
from shardtool.order.buckets import GRADES, grades_of
from shardtool.order.selection import Amounts
from shardtool.planning.amounts import Wishes
from shardtool.planning.selecting import Selector, Values

_MOST_BUCKETS = 64


class _Histogram:
    """The lengths by their grades, and the samples of each value."""

    def __init__(self) -> None:
        self.samples, self.longest = np.zeros(GRADES, np.int64), np.zeros(GRADES)
        self.of_values = np.zeros(GRADES, np.int64)

    def add(self, lengths: NDArray[np.float64], grades: Indices, values: Indices) -> None:
        np.add.at(self.samples, grades, 1)
        np.maximum.at(self.longest, grades, lengths)
        np.add.at(self.of_values, values, 1)

    def buckets(self, ranks: int, names: list[str]) -> Buckets:
        grades = np.flatnonzero(self.samples)
        samples, longest = self.samples[grades], self.longest[grades]
        # More buckets pad less, but make batches more alike. So their number follows a value's samples in a pool.
        choice = min(LARGEST_BATCH, samples.sum() / ranks) * ((self.of_values / samples.sum()) ** 2).sum()
        count = int(np.clip(choice**0.5 / 1.5, 2, _MOST_BUCKETS))
        # Padding is least where the edges are as dense as the square root of the samples' density.
        along = np.sqrt(samples * np.diff(longest, prepend=longest[0])).cumsum()
        lasts = along.searchsorted(along[-1] * np.arange(1, count) / count, side="right") - 1
        ends = np.arange(len(samples)) + 1 if len(samples) <= count else np.unique([*lasts + 1, len(samples)])
        return Buckets(
            edges=longest[ends - 1].tolist(),
            samples=np.diff(samples.cumsum()[ends - 1], prepend=0).tolist(),
            values=list(zip(names, self.of_values.tolist(), strict=False)),
        )


def chosen_buckets(selector: Selector, sql: Expressions, ranks: int, old: Buckets | None) -> Buckets | None:
    """Those of the selected samples. Each dataset gets the `kinds` of its own."""
    kinds = [each.dataset.kinds for each in selector.located]
    if not sql.buckets:
        for each in selector.located:
            each.dataset = replace(each.dataset, kinds=None)
        return None
    values = Values("--bucket-by", GRADES)
    histogram, digest = _record_kinds(selector, sql, range(len(selector.located)), values)
    is_aligned = any(each.dataset.arrangement == "aligned" for each in selector.located)
    new = replace(histogram.buckets(ranks, values.names or [""]), digest=digest if is_aligned else "")
    # Repeating the flags with other nodes is no reason for other buckets.
    is_same = old and old.values == new.values and np.isin(old.edges, histogram.longest).all()
    return old if is_same and kinds == [each.dataset.kinds for each in selector.located] else new


def extended_buckets(selector: Selector, sql: Expressions, numbers: Sequence[int], old: Buckets) -> Buckets:
    """The same buckets, with the samples of these datasets too. An edge rises where one of those is longer."""
    values = Values("--bucket-by", GRADES, [name for name, _ in old.values])
    histogram, _ = _record_kinds(selector, sql, numbers, values)
    edges, samples, grades = np.array(old.edges), np.array(old.samples), np.flatnonzero(histogram.samples)
    places = grades_of(edges).searchsorted(grades).clip(max=len(edges) - 1)
    np.maximum.at(edges, places, histogram.longest[grades])
    np.add.at(samples, places, histogram.samples[grades])
    histogram.of_values[: len(old.values)] += [count for _, count in old.values]
    counts = list(zip(values.names, histogram.of_values.tolist(), strict=False))
    return replace(old, edges=edges.tolist(), samples=samples.tolist(), values=counts)


def _record_kinds(
    selector: Selector, sql: Expressions, numbers: Sequence[int], values: Values
) -> tuple[_Histogram, str]:
    """Also returns a hash of the kinds that does not depend on the shards."""
    given, histogram = sql.buckets, _Histogram()
    query, digest = selector.query_of_samples(given, numbers), xxhash.xxh3_128()

    def of_rows(result: Result) -> Wishes:
        own, count = dict(zip(given, result.values, strict=True)), len(result.values[0])
        lengths = np.zeros(count)
        if sql.length:
            lengths = np.where(arrays.to_numpy(own["--length"].is_valid()), arrays.to_numpy(own["--length"]), np.nan)
        classes = values.numbers(own["--bucket-by"]) if sql.bucket_by else np.zeros(count, np.int64)
        return Wishes(np.ones(count, np.bool_), lengths, classes)

    def pieces(number: int, results: Iterator[Result]) -> Iterator[bytes]:
        dataset = selector.located[number].dataset
        for shard, (_, lengths, classes) in enumerate(selector.of_samples(number, map(of_rows, results))):
            assert lengths is not None and classes is not None
            kept = np.full(len(lengths), not dataset.selection)
            if dataset.selection and dataset.selection.entries[shard]:
                kept = Amounts.decode(selector.parts.piece(dataset.selection.part, shard), len(lengths)).are_kept
            _check_lengths(lengths[kept], sql, dataset.shards[shard].path)
            grades = grades_of(abs(np.where(kept, lengths, 0)))  # The sign of -0.0 would make it the longest.
            histogram.add(lengths[kept], grades[kept], classes[kept])
            piece = (kept * classes * GRADES + grades).astype("<u4").tobytes()
            digest.update(piece)
            yield piece if kept.any() else b""

    for place, results in itertools.groupby(query.results(), lambda result: result.dataset):
        located, kinds = selector.located[numbers[place]], PartWriter(pieces(numbers[place], results))
        located.dataset = replace(located.dataset, kinds=selector.parts.finish(kinds))
        located.take_up_annotations({name for flag in given for name in query.names(flag)})
    selector.warnings += query.warnings
    return histogram, digest.hexdigest()


def _check_lengths(lengths: NDArray[np.float64], sql: Expressions, shard: str) -> None:
    if len(wrong := lengths[~((lengths >= 0) & (lengths < 2**100))]):
        where = f"({sql.where}) and " * bool(sql.where) + f"({sql.length}) between 0 and 1e30"
        raise BadInput(
            f"--length is {'null' if np.isnan(wrong[0]) else wrong[0]} for a sample of {shard}. To leave such samples "
            f"out, pass --where {shlex.quote(where)}"
        )
