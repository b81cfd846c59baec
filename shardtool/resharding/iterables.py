"""Samples that come from Python: any iterable of dicts, or a `datasets` dataset."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.formats import Kind
from shardtool.formats.base import BATCH_BYTES, batched
from shardtool.formats.conversion import convert, to_lines, to_tar
from shardtool.formats.tables import schemas
from shardtool.formats.tables.casting import conform
from shardtool.formats.tables.shapes import Shape, to_batch
from shardtool.resharding.scatter import Scattered, Scatterer, Scattering
from shardtool.sources.stream import spare_keys

NAME = "The Python source"


def scatter_iterable(
    job: Scattering, samples: Iterable[Any], target: Kind, progress: ProgressCallback | None
) -> tuple[Scattered, pa.Schema | None, str]:
    """Also returns the declared schema, if there is one, and a hash of the samples."""
    scatterer, digest, meter = Scatterer(job, "0" * 32), xxhash.xxh3_128(), Meter(progress, "Reading", None)
    declared, row = None, 0
    for batch, kind in _arrow_batches(samples) if _is_dataset(samples) else _record_batches(samples, target):
        if kind == "table" and _is_dataset(samples):
            try:
                declared = batch.schema if declared is None else schemas.merge(declared, batch.schema)
            except schemas.Conflict as error:
                raise BadInput(
                    f"{NAME}: {error.column!r} has {error.first} and then {error.second}. Give it one type."
                ) from None
            batch = conform(batch, schemas.plain(declared), NAME, scatterer.categories)
        keys = spare_keys(0, row, len(batch)) if target == "tar" != kind else []
        converted = batch if kind == target else convert(batch, kind, target, None, NAME, keys)
        scatterer.add(batch, kind, converted, target, NAME, 0, row)
        digest.update(batch.schema.serialize())
        digest.update(batch.take(arrays.from_numpy(np.arange(len(batch)))).serialize())
        meter.advance(batch.nbytes)
        row += len(batch)
    meter.finish()
    return scatterer.finish(), declared, digest.hexdigest()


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


def _record_batches(samples: Any, target: Kind) -> Iterator[tuple[pa.RecordBatch, Kind]]:
    shape = Shape()
    if hasattr(samples, "__len__") and not hasattr(samples, "__iter__"):  # its __getitem__ may have no end
        samples = map(samples.__getitem__, range(len(samples)))

    def sized() -> Iterator[tuple[dict[str, Any], int]]:
        for number, sample in enumerate(samples):
            if not isinstance(sample, Mapping) or not sample:
                raise BadInput(f"{NAME}: sample {number} is {sample!r:.40}. Yield a dict with at least one field.")
            record, size = _snapshot(sample, target == "table")
            if target == "table":
                shape.add_record(record, f"{NAME}, sample {number}")
            yield record, size

    row = 0
    for group in batched(sized(), lambda pair: pair[1]):
        records = [record for record, _ in group]
        if target == "table":
            yield to_batch(records, shape.schema(), NAME), target
        elif target == "lines":
            yield to_lines(records, NAME), target
        else:
            yield to_tar(records, NAME, spare_keys(0, row, len(records))), target
        row += len(records)


def _snapshot(value: Any, keep_arrays: bool) -> tuple[Any, int]:
    """A copy and its rough size. A generator may fill the same dict or array again for its next sample."""
    if isinstance(value, str | bytes):
        return value, len(value) + 50
    if isinstance(value, Mapping):
        pairs = {name: _snapshot(item, keep_arrays) for name, item in value.items()}
        return {name: item for name, (item, _) in pairs.items()}, sum(size for _, size in pairs.values()) + 100
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        with contextlib.suppress(TypeError, RuntimeError):  # a tensor that NumPy cannot take is refused by its type
            value = np.asanyarray(value)[()]
    if isinstance(value, np.ndarray | np.generic) and not keep_arrays:
        value = value.tolist()
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind != "O":
        return value.copy(), value.nbytes + 100
    if isinstance(value, list | tuple) and set(map(type, value)) <= {int, float}:
        return list(value), 32 * len(value) + 50
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        items = [_snapshot(item, keep_arrays) for item in value]
        return [item for item, _ in items], sum(size for _, size in items) + 50
    return (bytes(value), len(value)) if isinstance(value, bytearray) else (value, 32)
