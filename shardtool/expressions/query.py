"""Evaluating expressions for every sample of some datasets, shard by shard."""

import contextlib
import dataclasses
import functools
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from shardtool.core import arrays, urls
from shardtool.core.arguments import format_size
from shardtool.core.errors import BadInput, UsageError
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.core.runs import Indices, running_totals
from shardtool.core.samples import DATASET, FILE
from shardtool.core.threads import ahead_in_threads
from shardtool.engines import open_engine
from shardtool.engines.machine import cores
from shardtool.expressions.binding import Binding
from shardtool.expressions.columns import Columns, Queried
from shardtool.expressions.database import Database, Rejected
from shardtool.expressions.syntax import Expression, Parser, written
from shardtool.formats.base import batched
from shardtool.formats.tables.casting import conform
from shardtool.formats.tables.schemas import Conflict, widen
from shardtool.sources.survey import default_jobs, in_batches
from shardtool.storage import Storage

_TASK_ROWS = 2**18  # Smaller shards are evaluated together, since DuckDB plans each query anew.
_ROWS_PER_CHARACTER = 8  # Planning a long list of values takes as long as evaluating this many rows.
_ROWS_AHEAD = 2**23
_MOST_THREADS = 16
_HELD_BYTES = 2**24  # of columns, in each thread


@dataclass(frozen=True)
class Result:
    dataset: int  # its place in the query's list
    shard: int
    values: list[pa.Array]  # for each expression, an item for each sample or for each document
    document_counts: Indices | None  # of each sample, if some expression is evaluated for each document


class Query:
    """A condition gives booleans without nulls, a number float64, and a value one type for all datasets.

    Whatever is wrong with the expressions is refused at once. Only the names and types in tars and JSONL wait for the
    first use, since finding those takes a scan.
    """

    def __init__(
        self,
        expressions: Sequence[Expression],
        datasets: Sequence[Queried],
        storage: Storage,
        progress: ProgressCallback | None = None,
        engine: str = "local",
        jobs: int | None = None,
    ) -> None:
        self._database, self._progress, self._engine, self._jobs = Database(), progress, engine, jobs
        parser = Parser(self._database)
        self._syntaxes = [parser.parse(expression) for expression in expressions]
        self._flags = [expression.flag for expression in expressions]
        self._planning_rows = _ROWS_PER_CHARACTER * sum(len(expression.sql) for expression in expressions)
        paths = list({path: None for syntax in self._syntaxes for path in syntax.paths})
        self._columns = [Columns(queried, paths, storage) for queried in datasets]
        if not any(columns.needs_survey for columns in self._columns):
            self._bind()

    def _bind(self) -> None:
        """Makes any scan that is due, and refuses expressions that do not fit the data. It does so only once."""
        self._types  # noqa: B018

    def names(self, flag: str) -> list[str]:
        """The columns that an expression names."""
        return list(dict.fromkeys(path[0] for path in self._syntaxes[self._flags.index(flag)].paths))

    def is_per_document(self, flag: str, dataset: int) -> bool:
        return self._bindings[dataset][self._flags.index(flag)].is_per_document

    def lacks(self, dataset: int) -> list[str]:
        """The names that only other datasets have. They are null in this one."""
        return list(dict.fromkeys(name for binding in self._bindings[dataset] for name in binding.lacks))

    @property
    def warnings(self) -> list[str]:
        self._bind()
        found = []
        for columns in self._columns:
            if names := columns.scanned:
                queried = columns.queried
                size = format_size(sum(queried.opened.values()))
                target, proviso = shlex.quote(str(queried.root)), ""
                if queried.dataset.arrangement == "source":
                    target, proviso = "INDEX", " INDEX is what `inspect --save-index` writes. Plan that afresh."
                found.append(
                    f"Reading {', '.join(map(written, names))} took a scan of all {size} of {queried.name}. To save it "
                    f"next time, run `shardtool annotate {target} --map MODULE:FUNCTION` with "
                    f"a function that returns the values under new names, and use those.{proviso}"
                )
        return found

    @functools.cached_property
    def _bindings(self) -> list[list[Binding]]:
        """By dataset, and then by expression."""
        if unknown := [columns for columns in self._columns if columns.needs_survey]:
            size = sum(sum(columns.queried.opened.values()) for columns in unknown)
            meter = Meter(self._progress, "Scanning", size)
            jobs = default_jobs(self._jobs, size, [columns.queried.root for columns in unknown])
            with open_engine(self._engine, jobs) as engine:
                for columns in unknown:
                    columns.survey(engine, meter.advance)
        return [
            [Binding(syntax, columns, self._columns, self._database) for syntax in self._syntaxes]
            for columns in self._columns
        ]

    @functools.cached_property
    def _types(self) -> list[pa.DataType]:
        return list(map(_common_type, self._flags, zip(*self._bindings, strict=True)))

    def results(self) -> Iterator[Result]:
        """One for each shard, in order."""
        self._bind()
        enough, tasks, total, largest = max(_TASK_ROWS, self._planning_rows), [], 0, 1
        for dataset, columns in enumerate(self._columns):
            rows = [shard.rows for shard in columns.queried.dataset.shards]
            costs = list(map(columns.cost, range(len(rows))))
            # Each file takes requests and its bytes take time, so those too are shared among the threads.
            sizes = [max(count, cost // 256, _TASK_ROWS // 16) for count, cost in zip(rows, costs, strict=True)]
            tasks += [(dataset, shards) for shards in in_batches(range(len(rows)), sizes, enough)]
            total, largest = total + sum(costs), max(largest, enough, *rows)
        is_local = all(urls.is_local(columns.queried.root) for columns in self._columns)
        threads = max(1, min(self._jobs or (cores() if is_local else _MOST_THREADS), _ROWS_AHEAD // largest))
        meter = Meter(self._progress if total else None, "Evaluating", total)
        for results in ahead_in_threads(lambda task: self._evaluate(*task, meter), tasks, threads):
            yield from results

    def _evaluate(self, dataset: int, shards: list[int], meter: Meter) -> list[Result]:
        columns, bindings = self._columns[dataset], self._bindings[dataset]
        by_document = next((binding for binding in bindings if binding.is_per_document), None)
        counts: dict[int, list[Indices]] = {shard: [] for shard in shards}
        values: dict[int, list[list[pa.Array]]] = {shard: [[] for _ in bindings] for shard in shards}
        batches = ((shard, batch) for shard in shards for batch in columns.batches(shard))
        for held in batched(batches, lambda pair: pair[1].nbytes, _HELD_BYTES + 8 * self._planning_rows):
            for place, (binding, kind) in enumerate(zip(bindings, self._types, strict=True)):
                for (shard, _), own in zip(held, _run(binding, kind, held, columns.queried), strict=True):
                    values[shard][place].append(own)
            for shard, batch in held:
                counts[shard] += [by_document.document_counts(batch)] if by_document else []
        meter.advance(sum(map(columns.cost, shards)))
        return [
            Result(dataset, n, list(map(pa.concat_arrays, values[n])), np.concatenate(counts[n]) if counts[n] else None)
            for n in shards
        ]


def narrowed(datasets: Sequence[Queried], where: Expression, storage: Storage) -> list[Queried]:
    """Tars that were planned unread stay so if `where` rules them out by name, so a run can leave a faulty one."""
    ruled_out: list[set[int]] = [set() for _ in datasets]
    if FILE in where.sql and any(shard.version for each in datasets for shard in each.dataset.shards):
        with contextlib.suppress(Rejected, BadInput, UsageError):  # The whole condition reports its own faults.
            for result in _by_names(datasets, where, storage):
                if datasets[result.dataset].dataset.shards[result.shard].version and not result.values[0].true_count:
                    ruled_out[result.dataset].add(result.shard)
    # Without any shard to look at, the names and types of a dataset's fields would be unknown.
    return [
        dataclasses.replace(each, unopened=frozenset(own)) if len(own) < len(each.dataset.shards) else each
        for each, own in zip(datasets, ruled_out, strict=True)
    ]


def _by_names(datasets: Sequence[Queried], where: Expression, storage: Storage) -> Iterator[Result]:
    """Whether each shard meets the terms that name only its file and its dataset."""

    def with_one_row_each(queried: Queried) -> Queried:
        shards = [replace(shard, rows=1) for shard in queried.dataset.shards]
        dataset = replace(queried.dataset, arrangement="source", shards=shards, origins=None, annotations=[])
        return dataclasses.replace(queried, dataset=dataset)

    terms = (each for each in Parser(Database()).terms(where) if each.paths.keys() <= {(FILE,), (DATASET,)})
    if sql := " AND ".join(f"({each.expression.sql})" for each in terms):
        yield from Query([dataclasses.replace(where, sql=sql)], [*map(with_one_row_each, datasets)], storage).results()


def _run(
    binding: Binding, kind: pa.DataType, held: list[tuple[int, pa.RecordBatch]], queried: Queried
) -> list[pa.Array]:
    """The values for each batch."""
    rows = [binding.rows_of(batch) for _, batch in held]
    try:
        values = binding.run(rows)
    except Rejected as error:
        if len(held) > 1:  # One of the halves will name the shard.
            halves = held[: len(held) // 2], held[len(held) // 2 :]
            return [each for half in halves for each in _run(binding, kind, half, queried)]
        url = urls.join(queried.root, queried.dataset.shards[held[0][0]].path)
        raise BadInput(binding.failure(f"failed on a sample of {url}", error)) from None
    values = conform(arrays.record_batch({"value": values}), pa.schema({"value": kind}), queried.name)[0]
    return [values.slice(start, len(own)) for start, own in zip(running_totals([*map(len, rows)]), rows, strict=False)]


def _common_type(flag: str, bindings: Sequence[Binding]) -> pa.DataType:
    kinds = [binding.type for binding in bindings]
    try:
        return functools.reduce(functools.partial(widen, ""), kinds)
    except Conflict as conflict:
        if any(kind.num_fields or "binary" in str(kind) for kind in kinds):
            raise UsageError(
                f"{flag} gives {conflict.first} in one dataset and {conflict.second} in another. CAST it to one type."
            ) from None
        return pa.large_string()
