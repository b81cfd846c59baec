"""One expression with the types that one dataset gives it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shardtool.core import arrays
from shardtool.core.errors import BadInput, UsageError
from shardtool.core.runs import Indices
from shardtool.core.samples import DATASET, FILE, KEY, ROW, TOKENS
from shardtool.documents.dataset import Dataset
from shardtool.expressions.columns import Columns, list_sums, nested, value_at
from shardtool.expressions.database import Database, Rejected
from shardtool.expressions.syntax import Path, Syntax, advice_on_name, written
from shardtool.formats.tables.casting import conform
from shardtool.formats.tables.schemas import map_types
from shardtool.sources.keys import as_in_source

_PLACE = "__place__"


class _Leaf(NamedTuple):
    path: Path  # as DuckDB sees it
    type: pa.DataType
    source: Path | None  # where the dataset has its values


class Binding:
    def __init__(self, syntax: Syntax, columns: Columns, mix: Sequence[Columns], database: Database) -> None:
        self._syntax, self._columns, self._mix, self._database = syntax, columns, mix, database
        self._flag, self._kind, self._name = syntax.expression.flag, syntax.expression.kind, columns.queried.name
        self.lacks = [written(path) for path in syntax.paths if not columns.find(path)]
        self._leaves = list(map(self._leaf, syntax.paths))
        kinds = nested([(leaf.path, leaf.type) for leaf in self._leaves], pa.struct)
        self._schema, self.names = map_types(pa.schema(kinds), _readable), list(kinds)
        self._lists = columns.of_documents.intersection(leaf.source[0] for leaf in self._leaves if leaf.source)
        self.is_per_document = bool(self._lists - {TOKENS})
        if len({name.lower() for name in self.names}) < len(self.names):
            raise UsageError(f"{self._flag} names two columns that differ only in case, which SQL cannot tell apart.")
        if unknown := syntax.dataset_names - {each.queried.name for each in mix}:
            raise UsageError(f"{self._flag}: there is no dataset named {min(unknown)!r}. {self._legend()}")
        if KEY in self.names and (suffix := re.search(r"~dup\d+", syntax.expression.sql)):
            raise UsageError(
                f"{self._flag}: {KEY} is the key that the source had, without the {suffix[0]} that `reshard` added. "
                f"Leave that out, and tell samples with one key apart by {FILE}."
            )
        # The line break ends any SQL comment. The text has parsed as one expression, so it cannot close these brackets.
        self._select = f"({syntax.expression.sql}\n)"
        self.type = self._result_type()
        self._select = {
            "condition": f"coalesce(CAST({self._select} AS BOOLEAN), false)",
            "number": f"CAST({self._select} AS DOUBLE)",
            "value": self._select,
        }[self._kind]

    def _leaf(self, path: Path) -> _Leaf:
        """A name that this dataset lacks, or has only as null, takes its type from another."""
        if path[0] == DATASET and self._syntax.dataset_names:
            return _Leaf((DATASET,), pa.large_string(), (DATASET,))
        own = self._columns.find(path)
        if not own and path[0] in (FILE, ROW):
            raise BadInput(
                f"{self._flag} names {path[0]}, but {self._name} was resharded by a release that did not record where "
                "samples came from. Name one of its columns instead, or reshard its source again."
            )
        found = list(filter(None, [own, *(each.find(path) for each in self._mix)]))
        if not found:
            choices = dict.fromkeys(name for each in self._mix for name in each.choices(path))
            advice = "Only tokenized samples have it." if path == (TOKENS,) else advice_on_name(path)
            if any(_may_have_unseen_annotations(each.queried.dataset) for each in self._mix):
                advice += " If it is an annotation of a saved index, plan that index afresh, which makes it known."
            raise UsageError(
                f"{self._flag} names {written(path)}, which no sample has. Choose from: {', '.join(choices)}. {advice}"
            )
        (name, *keys), kind = found[0][0], next((kind for _, kind in found if not types.is_null(kind)), pa.null())
        seen_as = (*([name] if name.lower() == path[0].lower() else name.split(".")), *keys)
        return _Leaf(seen_as, kind, own[0] if own and not types.is_null(own[1]) else None)

    def _result_type(self) -> pa.DataType:
        try:
            kind = self.run([pa.RecordBatch.from_arrays([pa.nulls(0, f.type) for f in self._schema], self.names)]).type
        except Rejected as error:
            raise UsageError(self.failure(f"cannot be evaluated for {self._name}", error)) from None
        if self._kind == "condition" and not (types.is_boolean(kind) or types.is_null(kind)):
            raise UsageError(
                f"{self._flag} must be true or false for each sample, but it gives {kind}. Compare it with something, "
                'as in "score > 0.5", "lang = \'en\'" or "caption IS NOT NULL".'
            )
        if self._kind == "number" and not (arrays.is_number(kind) or types.is_decimal(kind) or types.is_null(kind)):
            raise UsageError(
                f"{self._flag} must give a number for each sample, but it gives {kind}. Make one of it, as with len(), "
                "CAST(... AS DOUBLE) or CASE."
            )
        return {"condition": pa.bool_(), "number": pa.float64(), "value": kind}[self._kind]

    def failure(self, what: str, error: Rejected) -> str:
        kinds = ", ".join(
            f"{written((each.name,))} is {str(each.type).replace('large_', ''):.200}" for each in self._schema
        )
        parts = [f"{self._flag} {what}: {error}", f"Here {kinds}." if kinds else ""]
        if re.search("convert|VARCHAR", str(error), re.IGNORECASE):
            parts.append("TRY_CAST(name AS DOUBLE) makes numbers of text, and gives null where a value does not fit.")
        return " ".join(filter(None, [*parts, self._legend() if DATASET in self.names else ""]))

    def _legend(self) -> str:
        known = ", ".join(f"{each.queried.number} or {each.queried.name!r}" for each in self._mix)
        return f"Compare {DATASET} with numbers or with names: {known}."

    def document_counts(self, batch: pa.RecordBatch) -> Indices:
        return np.diff(arrays.list_items(batch[min(self._lists)])[0])

    def rows_of(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """What the expression sees of some samples: a row for each, or for each of their documents."""
        count, owners = len(batch), None
        if self.is_per_document:
            owners = arrays.from_numpy(np.repeat(np.arange(count), self.document_counts(batch)))
            count = len(owners)

        def values_of(source: Path | None) -> pa.Array:
            if source is None:
                return pa.nulls(count)
            if source == (DATASET,) and self._syntax.dataset_names:
                return pa.repeat(self._name, count)
            if (name := source[0]) not in self._lists:
                return value_at(batch, source) if owners is None else value_at(batch, source).take(owners)
            if owners is None:
                return list_sums(batch[name])
            return value_at({name: arrays.list_items(batch[name])[1]}, source)

        if not self._leaves:
            return arrays.record_batch({"nothing": pa.nulls(count)})
        columns = nested([(leaf.path, values_of(leaf.source)) for leaf in self._leaves], _struct)
        columns |= {KEY: as_in_source(columns[KEY])} if KEY in columns else {}
        rows = conform(arrays.record_batch(columns), self._schema, self._name)
        if "isnan" in self._syntax.functions:
            return rows
        return pa.RecordBatch.from_arrays(list(map(_without_nan, rows.columns)), schema=self._schema)

    def run(self, rows: Sequence[pa.RecordBatch]) -> pa.Array:
        table, order = pa.Table.from_batches(rows), ""
        if self._syntax.has_subquery or not table.num_columns:  # DuckDB makes a join of it, which may move rows.
            places = arrays.from_numpy(np.arange(len(table)))
            table, order = table.append_column(_PLACE, places), f"ORDER BY {_PLACE}"
        return self._database.run(f"SELECT {self._select} AS value FROM samples {order}", table)[0].combine_chunks()


def _may_have_unseen_annotations(dataset: Dataset) -> bool:
    return dataset.arrangement == "source" and not dataset.annotations


def _struct(children: dict[str, pa.Array]) -> pa.Array:
    return pa.StructArray.from_arrays(list(children.values()), list(children))


def _readable(_: str, kind: pa.DataType) -> pa.DataType:
    """The nearest type that DuckDB reads."""
    if isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.JsonType | pa.UuidType):
        return map_types(pa.schema({"": kind.storage_type}), _readable).field(0).type
    return pa.float32() if types.is_float16(kind) else kind


def _without_nan(column: pa.Array) -> pa.Array:
    """NaN stands for a missing number, but in DuckDB it is above every threshold."""
    if types.is_struct(column.type):
        children = list(map(_without_nan, column.flatten()))
        return pa.StructArray.from_arrays(children, fields=list(column.type), mask=column.is_null())
    if types.is_floating(column.type) and (is_nan := pc.is_nan(column)).true_count:
        return pc.if_else(is_nan, pa.nulls(len(column), column.type), column)
    return column
