"""The origins and annotations of the samples, from the columns that travel with them to the files beside the shards."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices, running_totals
from shardtool.core.samples import ATTENTION_MASK, FILE, INPUT_IDS, ROW, SEQ_LENGTHS, TOKENS, Sample
from shardtool.formats.tables import schemas
from shardtool.resharding import ordering
from shardtool.resharding.publication import INHERITED_FOLDER, ORIGINS_FOLDER
from shardtool.sources.samples import ANNOTATIONS, ORIGINS, Samples

_COUNTED = (SEQ_LENGTHS, ATTENTION_MASK)  # Where a sample has one of these, its sum leaves the padding out.
_RECORDED = {FILE, ROW, TOKENS}
_ARRAY = "array"  # the column of a NumPy file


def token_counts(samples: Samples, stored: pa.RecordBatch | None) -> pa.Array | None:
    """`stored` is the table that the samples become, if they do. Lines and tars are not parsed just for this."""
    if samples.are_packs:
        return None
    if stored is None and isinstance(samples.data, list):
        counts = list(map(_tokens_of, samples.data))
        return pa.array(counts, pa.int64()) if any(each is not None for each in counts) else None
    own = samples.table_columns() if stored is None else arrays.columns_of(stored)
    return _tokens_in(samples.side(ANNOTATIONS) | own)


def _tokens_of(sample: Sample) -> int | None:
    lists = {name: sample[name] for name in (*_COUNTED, INPUT_IDS) if isinstance(sample.get(name), list | np.ndarray)}
    if INPUT_IDS not in lists:
        return None
    sums = (np.asarray(lists[name]) for name in _COUNTED if name in lists)
    return next((int(each.sum()) for each in sums if each.dtype.kind in "biuf"), len(lists[INPUT_IDS]))


def _tokens_in(columns: dict[str, pa.Array]) -> pa.Array | None:
    ids = columns.get(INPUT_IDS, columns.get(_ARRAY))
    if ids is None or not arrays.is_listlike(ids.type) or pa.types.is_map(ids.type):
        return None
    items = ids.type.value_type
    if INPUT_IDS not in columns and not (pa.types.is_integer(items) and items.bit_width > 8):
        return None
    counts = [_sums(columns[name]) for name in _COUNTED if name in columns and _holds_numbers(columns[name].type)]
    return pc.coalesce(*counts, pc.list_value_length(ids).cast(pa.int64()))


def _holds_numbers(kind: Any) -> bool:
    return arrays.is_listlike(kind) and arrays.is_number(kind.field(0).type)


def _sums(lists: pa.Array) -> pa.Array:
    offsets, items = arrays.list_items(lists)
    numbers = arrays.to_numpy(items).astype(np.int64)
    totals = running_totals(numbers * arrays.to_numpy(items.is_valid()) if items.null_count else numbers)
    return pc.if_else(lists.is_valid(), arrays.from_numpy(np.diff(totals[offsets])), pa.nulls(len(lists), pa.int64()))


def origins_of(batch: pa.RecordBatch, paths: pa.Array) -> dict[str, pa.Array]:
    """Most samples are spilled without a file and a row, since the number that orders them tells both."""
    columns = _side(batch, ORIGINS)
    if ROW in columns and arrays.is_listlike(columns[ROW].type):  # Packs have all that is known of them.
        return columns
    numbers = arrays.to_numpy(batch[ordering.ORIGIN])
    files, rows = (arrays.from_numpy(each(numbers)) for each in (ordering.source_of, ordering.row_of))
    usual = {FILE: paths.take(files), ROW: rows}
    usual |= {TOKENS: batch[ordering.TOKENS]} if ordering.TOKENS in batch.schema.names else {}
    return columns | {
        name: pc.coalesce(columns[name], each) if name in columns else each for name, each in usual.items()
    }


def of_packs(documents: dict[str, pa.Array], members: Indices, bounds: Indices) -> dict[str, pa.Array]:
    """From the origins of documents, those of packs. Each has the `members` between two `bounds`."""
    places, offsets = arrays.from_numpy(members), arrays.from_numpy(bounds.astype(np.int32))
    return {name: pa.ListArray.from_arrays(offsets, each.take(places)) for name, each in documents.items()}


def _side(batch: pa.RecordBatch, group: str) -> dict[str, pa.Array]:
    return arrays.columns_of(batch[group]) if group in batch.schema.names else {}


def side_columns(batch: pa.RecordBatch, paths: pa.Array) -> dict[str, pa.Array]:
    return origins_of(batch, paths) | _side(batch, ANNOTATIONS)


def side_schemas(
    spilled: pa.Schema, own: Collection[str], filled: Collection[tuple[str, str]], name: str
) -> dict[str, pa.Schema]:
    """By folder. The shards have the columns `own`, and only the columns `filled` have any value beside them."""
    origins, annotations = (
        {field.name: field for field in spilled.field(group).type} if group in spilled.names else {}
        for group in (ORIGINS, ANNOTATIONS)
    )
    usual = {FILE: pa.field(FILE, pa.string()), ROW: pa.field(ROW, pa.int64())}
    usual |= {TOKENS: pa.field(TOKENS, pa.int64())} if ordering.TOKENS in spilled.names else {}
    # The order in which the columns first appeared depends on the batches.
    origins = dict(sorted((usual | origins).items(), key=lambda each: (each[0] not in _RECORDED, each[0])))
    taken, found = set(own), {}
    for folder, group, fields in (INHERITED_FOLDER, ANNOTATIONS, annotations), (ORIGINS_FOLDER, ORIGINS, origins):
        for column in sorted(each for each in taken - _RECORDED if each in fields and (group, each) in filled):
            raise BadInput(
                f"{name}: {column!r} would be in the shards for some samples, and beside them for others. Rename one, "
                "or have --map return it for every sample."
            )
        if kept := [each for column, each in fields.items() if column not in taken or column in _RECORDED]:
            found[folder] = schemas.with_known_types(pa.schema(kept), None)
        taken.update(fields)
    return found
