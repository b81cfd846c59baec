"""Samples that come from Python: any iterable of dicts, or a `datasets` dataset."""

import contextlib
import io
import itertools
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.documents.index import Index
from shardtool.engines import Report
from shardtool.formats import Kind
from shardtool.formats.base import BATCH_BYTES, Findings, batched
from shardtool.formats.conversion import to_lines, to_tar
from shardtool.formats.records import copied, without_arrays
from shardtool.formats.tables import schemas
from shardtool.formats.tables.casting import Categories, conform
from shardtool.formats.tables.shapes import Shape, to_batch
from shardtool.resharding.budget import Budget
from shardtool.resharding.inputs import OpenInput, Task
from shardtool.resharding.spill import Spill
from shardtool.resharding.work import Work
from shardtool.sources.samples import Samples, spare_keys
from shardtool.sources.stream import Stream
from shardtool.storage import Entry

NAME = "The Python source"
_ROWS_IN_A_TASK = 2048  # at most, where operations make them slow


class IterableInput:
    name = NAME
    source_format = "python"
    usual_format = "parquet"
    split = ""
    identity: str | None = None
    bytes = 0
    names: Sequence[str] = ("the Python source",)
    entries: Sequence[Entry] = ()
    classes_given = False
    locations: Sequence[str] = ()
    indexes: Sequence[Index] = ()

    def __init__(self, samples: Iterable[Any]) -> None:
        self._samples = samples
        self.classes: list[str] = []
        self.csv_options: dict[str, str] = {}

    @contextlib.contextmanager
    def opened(self, work: Work, target: Kind, spill: Spill) -> Iterator[OpenInput]:
        """The driver draws the samples. Any operations are left to the workers, a few batches at a time."""

        def waves(budget: Budget) -> Iterator[list[Task]]:
            if not work.recipe.operations:
                yield [[whole]]
                return
            drawn = whole.samples(None, Findings(), Categories(), lambda _: None)
            parts = (each.take(rows) for each in drawn for rows in _cut(len(each)))
            tasks: Iterator[Task] = ([_DrawnBatch(each, opened.content)] for each in parts)
            while wave := list(itertools.islice(tasks, budget.tasks)):
                yield wave

        opened = OpenInput(waves, is_bound_to_driver=not work.recipe.operations)
        whole = _WholeIterable(self._samples, None if work.recipe.operations else target, opened)
        yield opened

    def review(self, findings: Findings) -> None:
        """There are no files to doubt."""


def _cut(count: int) -> list[Any]:
    return np.split(np.arange(count), range(_ROWS_IN_A_TASK, count, _ROWS_IN_A_TASK))


@dataclass(frozen=True)
class _DrawnBatch:
    drawn: Samples
    content: str  # a hash of all samples up to the end of their batch
    size = 0

    @property
    def key(self) -> object:
        return self.content, int(self.drawn.rows[0])

    def samples(
        self, stream: Stream | None, found: Findings, categories: Categories, report: Report
    ) -> Iterator[Samples]:
        yield self.drawn


@dataclass(frozen=True)
class _WholeIterable:
    source: Iterable[Any]
    target: Kind | None  # None if operations are to get the samples as they are
    opened: OpenInput  # whose schema and content it fills in
    size = 0
    key = None

    def samples(
        self, stream: Stream | None, found: Findings, categories: Categories, report: Report
    ) -> Iterator[Samples]:
        digest, row, is_dataset = xxhash.xxh3_128(), 0, _is_dataset(self.source)
        self.opened.content = digest.hexdigest()
        for data, kind in _arrow_batches(self.source) if is_dataset else _record_batches(self.source, self.target):
            if isinstance(data, list):
                digest.update(_as_bytes(data))
            else:
                data = (
                    conform(data, schemas.plain(self._declare(data.schema)), NAME, categories) if is_dataset else data
                )
                digest.update(data.schema.serialize())
                digest.update(data.take(arrays.from_numpy(np.arange(len(data)))).serialize())
                report(data.nbytes)
            self.opened.content = digest.hexdigest()
            yield Samples.at(NAME, 0, row, data, kind)
            row += len(data)

    def _declare(self, schema: pa.Schema) -> pa.Schema:
        declared = self.opened.schema
        try:
            self.opened.schema = schema if declared is None else schemas.merge(declared, schema)
        except schemas.Conflict as error:
            raise BadInput(
                f"{NAME}: {error.column!r} has {error.first} and then {error.second}. Give it one type."
            ) from None
        return self.opened.schema


def _as_bytes(records: list[Any]) -> bytes:
    """Only to be hashed. Without a memo, equal values give equal bytes whether or not they are one object."""
    pickler = pickle.Pickler(buffer := io.BytesIO(), protocol=4)
    pickler.fast = True
    try:
        pickler.dump(records)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise BadInput(
            f"{NAME} yields something that cannot be sent to a worker ({error}). Convert it first."
        ) from None
    return buffer.getvalue()


def _is_dataset(samples: Any) -> bool:
    """One whose rows are its Arrow table's, with no transform applied on the way out."""
    datasets = sys.modules.get("datasets")
    if datasets is None or not hasattr(datasets, "Dataset"):
        return False
    if isinstance(samples, datasets.Dataset):
        return bool(samples.format["type"] != "custom")
    return isinstance(samples, datasets.IterableDataset) and samples.features is not None


def _arrow_batches(dataset: Any) -> Iterator[tuple[pa.RecordBatch, Kind]]:
    """Iterating would decode every image, and lose the features that say how."""
    shown = getattr(dataset, "format", None)
    if shown and not shown["output_all_columns"]:
        dataset = dataset.select_columns(shown["columns"])
    declared = dataset.features.arrow_schema
    tables = dataset.with_format("arrow").iter(batch_size=64)
    batches = (batch for table in tables for part in table.to_batches() for batch in _self_contained(part, declared))
    for group in batched(batches, lambda batch: batch.nbytes + BATCH_BYTES // 256):
        for batch in pa.Table.from_batches(group, declared).combine_chunks().to_batches():
            yield batch.replace_schema_metadata(declared.metadata), "table"


def _self_contained(batch: pa.RecordBatch, declared: pa.Schema) -> list[pa.RecordBatch]:
    """Images and audio may be held as paths alone, which would lead nowhere on another machine."""
    from datasets.table import embed_table_storage

    table = pa.Table.from_batches([conform(batch, declared, NAME)], declared)
    if any(map(_has_bare_paths, batch.columns)):
        table = embed_table_storage(table)
    return [conform(each, declared, NAME) for each in table.to_batches() if len(each)]


def _has_bare_paths(array: pa.Array) -> bool:
    if arrays.is_listlike(array.type):
        return _has_bare_paths(arrays.list_items(array)[1])
    if not pa.types.is_struct(array.type):
        return False
    if {field.name for field in array.type} == {"bytes", "path"}:
        return bool(array.field("bytes").null_count)
    return any(map(_has_bare_paths, array.flatten()))


def _record_batches(samples: Any, target: Kind | None) -> Iterator[tuple[Any, Kind]]:
    shape = Shape()
    if hasattr(samples, "__len__") and not hasattr(samples, "__iter__"):  # its __getitem__ may have no end
        samples = map(samples.__getitem__, range(len(samples)))

    def checked() -> Iterator[dict[str, Any]]:
        for number, sample in enumerate(samples):
            if not isinstance(sample, Mapping) or not sample:
                raise BadInput(f"{NAME}: sample {number} is {sample!r:.40}. Yield a dict with at least one field.")
            record = copied(sample)  # A generator may fill the same dict or array again for its next sample.
            if target == "table":
                shape.add_record(record, f"{NAME}, sample {number}")
            yield record if target in ("table", None) else without_arrays(record)

    row = 0
    for records in batched(checked(), _bytes_in_memory):
        if target is None:
            yield records, "table"
        elif target == "table":
            yield to_batch(records, shape.schema(), NAME), target
        elif target == "lines":
            yield to_lines(records, NAME), target
        else:
            yield to_tar(records, NAME, spare_keys(0, range(row, row + len(records)))), target
        row += len(records)


def _bytes_in_memory(value: Any) -> int:
    """It cuts the batches, and so enters the hash by which a rerun knows its samples. It may never change."""
    if isinstance(value, str | bytes):
        return len(value) + 50
    if isinstance(value, dict):
        return sum(map(_bytes_in_memory, value.values())) + 100
    if isinstance(value, list):
        return 50 + (32 * len(value) if set(map(type, value)) <= {int, float} else sum(map(_bytes_in_memory, value)))
    return value.nbytes + 100 if isinstance(value, np.ndarray) else 32
