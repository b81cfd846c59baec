"""Turning a batch of columns into tensors."""

from typing import Any

import numpy as np
import torch

from shardtool.core.errors import Error
from shardtool.reader.columns import Column, Columns, is_masked

_SHARED_BYTES = 2**18


def without_masks(batch: Columns) -> Columns:
    """torch would drop a mask in silence, and train on whatever lies under it."""
    if set(map(type, batch.values())) == {np.ndarray}:
        return batch
    return {name: _unmasked(name, column) for name, column in batch.items()}


def _unmasked(name: str, column: Column) -> Column:
    if isinstance(column, list):
        return [_unmasked(name, row) for row in column] if any(map(is_masked, column)) else column
    if not is_masked(column):
        return column
    if np.ma.is_masked(column):
        raise Error(
            f"The column {name!r} has nulls, which a tensor cannot hold. Fill them in the Reader's transform, as with "
            f"batch[{name!r}] = np.ma.filled(batch[{name!r}], 0), or leave the column out with `plan --columns`."
        )
    return column.data


def _tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value if value.flags.carray else value.copy())
    if isinstance(value, list) and np.ndarray in set(map(type, value)):
        return list(map(_tensor, value))
    return value


def to_tensors(batch: Columns) -> Columns:
    return dict(zip(batch, map(_tensor, batch.values()), strict=True))


class ForParent:
    """A worker's batch, which arrives in the training process as tensors.

    torch gives each tensor shared memory and a descriptor of its own, which is slow for small ones. Those travel as
    arrays instead.
    """

    def __init__(self, batch: Columns) -> None:
        self._batch = {
            name: _tensor(column) if getattr(column, "nbytes", 0) >= _SHARED_BYTES else column
            for name, column in batch.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return to_tensors, (self._batch,)
