"""Samples that come from Python: any iterable of dicts, or a `datasets` dataset."""

import contextlib
import functools
import io
import itertools
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.formats import Kind
from shardtool.formats.base import BATCH_BYTES, Findings, batched
from shardtool.formats.conversion import to_lines, to_tar
from shardtool.formats.records import copied, without_arrays
from shardtool.formats.tables import schemas
from shardtool.formats.tables.casting import Categories, conform
from shardtool.formats.tables.shapes import Shape, to_batch
from shardtool.resharding.inputs import Input, OpenInput, Portion, Reading, Wave
from shardtool.resharding.options import Options
from shardtool.resharding.spill import Spill, merged
from shardtool.resharding.work import Work
from shardtool.sources.samples import Samples, spare_keys

NAME = "The Python source"
_ROWS_IN_A_TASK = 2048  # at most, where operations make them slow


class IterableInput(Input):
    name = NAME
    source_format = "python"
    usual_format = "parquet"
    names = paths = ("the Python source",)

    def __init__(self, samples: Iterable[Any]) -> None:
        self._samples = samples

    @contextlib.contextmanager
    def opened(self, work: Work, options: Options, target: Kind, spill: Spill) -> Iterator[OpenInput]:
        """The driver draws the samples. Any operations are left to the workers, a few batches at a time."""
        budget = work.budget(spill, None)
        if work.recipe.operations or work.recipe.keep:
            # These tasks are too small to fill many ranges. If the samples outgrow a few, `respill` makes more.
            opened = OpenInput(budget, spill_bytes=budget.run_bytes)
            opened.waves = _waves(self._samples, opened)
        else:
            opened = OpenInput(budget, spill_bytes=None, stays_in_driver=True)
            opened.waves = [[[Portion(None, 0, functools.partial(_drawn, self._samples, target, opened))]]]
        yield opened

    def review(self, findings: Findings) -> None:
        """There are no files to doubt."""


def _drawn(source: Iterable[Any], target: Kind | None, opened: OpenInput, reading: Reading) -> Iterator[Samples]:
    """Fills in the schema and the content of `opened`. Without a `target`, dicts stay as they are, for operations."""
    digest, row, is_dataset = xxhash.xxh3_128(), 0, _is_dataset(source)
    opened.content = digest.hexdigest()
    for data, kind in _arrow_batches(source) if is_dataset else _record_batches(source, target):
        if is_dataset:
            opened.schema = merged(opened.schema, data.schema, NAME)
            data = conform(data, schemas.plain(opened.schema), NAME, reading.categories)
        if isinstance(data, list):
            digest.update(_as_bytes(data))
        else:
            digest.update(data.schema.serialize())
            digest.update(data.take(arrays.from_numpy(np.arange(len(data)))).serialize())
            reading.report(data.nbytes)
        opened.content = digest.hexdigest()
        yield Samples.at(NAME, 0, row, data, kind)
        row += len(data)


def _waves(source: Iterable[Any], opened: OpenInput) -> Iterator[Wave]:
    def task_of(samples: Samples) -> list[Portion]:
        """A rerun knows it by the hash of all samples up to the end of its batch."""
        return [Portion((opened.content, int(samples.rows[0])), 0, lambda _: iter([samples]))]

    tasks = (
        task_of(batch.take(rows))
        for batch in _drawn(source, None, opened, Reading(None, Findings(), Categories(), lambda _: None))
        for rows in np.split(np.arange(len(batch)), range(_ROWS_IN_A_TASK, len(batch), _ROWS_IN_A_TASK))
    )
    while wave := list(itertools.islice(tasks, opened.budget.tasks)):
        yield wave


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
