"""What a dataset's annotations hold."""

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.documents.dataset import Annotation, Dataset
from shardtool.engines import in_threads
from shardtool.expressions import Queried, read_columns
from shardtool.formats.base import Problem
from shardtool.formats.tables.schemas import decode_schema
from shardtool.inspection.results import AnnotationColumn, ValueSpread
from shardtool.storage import Storage
from shardtool.storage.backend import Missing

_BINS = 12
# Beyond any of these, the spread is that of shards from all over the dataset.
_MOST_SHARDS, _MOST_BYTES, _MOST_VALUES = 256, 2**28, 2**23


def columns_of(dataset: Dataset, root: str, storage: Storage, problems: list[Problem]) -> dict[str, AnnotationColumn]:
    found: dict[str, AnnotationColumn] = {}
    for annotation in dataset.annotations:
        types = {name: decode_schema(annotation.schema).field(name).type for name in annotation.columns}
        numeric, spreads = [name for name, kind in types.items() if arrays.is_number(kind)], {}
        try:
            spreads = _spreads(annotation, numeric, Queried(dataset, root, 0, str(root)), storage) if numeric else {}
        except (BadInput, Missing) as error:
            problems.append(Problem(annotation.located(root), str(error), "", code="damaged"))
        found |= {name: AnnotationColumn(str(kind), spreads.get(name)) for name, kind in types.items()}
    return found


def _spreads(annotation: Annotation, names: list[str], queried: Queried, storage: Storage) -> dict[str, ValueSpread]:
    shards, rows = len(annotation.sizes), queried.dataset.rows
    share = min(1, _MOST_SHARDS / shards, _MOST_BYTES / sum(annotation.sizes), _MOST_VALUES / (rows * len(names)))
    chosen = np.linspace(0, shards - 1, max(1, int(share * shards))).round().astype(int).tolist()
    table = pa.concat_tables(in_threads(lambda shard: read_columns(storage, queried, shard, names), chosen))
    return {name: spread for name in names if (spread := _spread(table[name]))}


def _spread(column: pa.ChunkedArray) -> ValueSpread | None:
    values = column.drop_null().to_numpy()
    if not len(values := np.sort(values[np.isfinite(values)])):
        return None
    least, median, most = (values[place].item() for place in (0, len(values) // 2, -1))
    if isinstance(least, int):  # Each bin gets as many whole numbers as the others.
        width = (most - least) // _BINS + 1
        starts = list(range(least, most + 1, width))
    else:
        starts = (
            sorted({least * (1 - n / _BINS) + most * (n / _BINS) for n in range(_BINS)}) if least < most else [least]
        )
    firsts = np.searchsorted(values, np.array(starts[1:], np.float64 if isinstance(least, float) else values.dtype))
    counts = np.diff([0, *firsts.tolist(), len(values)]).tolist()
    return ValueSpread(len(column), len(column) - len(values), least, median, most, starts, counts)
