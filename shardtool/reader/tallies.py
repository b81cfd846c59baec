"""Counting what each dataset has given, as it was stored."""

from typing import Any

import numpy as np

from shardtool.core.samples import ATTENTION_MASK, DATASET, INPUT_IDS, SEQ_LENGTHS, Batch
from shardtool.reader.statistics import Tally

_ROWS = list, np.ndarray


def tally(batch: Batch, size: int, padding: Any, is_mix: bool) -> Tally:
    """`padding` marks the samples that count for nothing. It is None if there are none."""
    tokens: list[int] = []
    if not isinstance(batch, dict):
        if is_mix or INPUT_IDS in batch[0]:
            tokens = [_tokens(each.get(INPUT_IDS), each.get(SEQ_LENGTHS), each.get(ATTENTION_MASK)) for each in batch]
    elif INPUT_IDS in batch and not batch.keys() & {SEQ_LENGTHS, ATTENTION_MASK} and _is_block(batch[INPUT_IDS]):
        tokens = [batch[INPUT_IDS].shape[1]] * size  # Row by row, counting would add a quarter to the reading.
    elif INPUT_IDS in batch:
        columns = (batch.get(name, [None] * size) for name in (INPUT_IDS, SEQ_LENGTHS, ATTENTION_MASK))
        tokens = list(map(_tokens, *columns))
    if not is_mix and padding is None:
        return ((0, size, sum(tokens)),)
    datasets = np.zeros(size, np.int64)
    if is_mix:
        datasets[:] = batch[DATASET] if isinstance(batch, dict) else [each[DATASET] for each in batch]
    real = slice(None) if padding is None else ~padding
    samples = np.bincount(datasets[real])
    totals = np.bincount(datasets[real], np.array(tokens)[real]) if tokens else np.zeros_like(samples)
    return [(number, int(samples[number]), int(totals[number])) for number in np.flatnonzero(samples).tolist()]


def _is_block(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.ndim > 1


def _tokens(ids: Any, lengths: Any, mask: Any) -> int:
    """As `__tokens__`. Columns of these names may hold anything, which must not stop the reading."""
    if not isinstance(ids, _ROWS):
        return 0
    try:
        if lengths is not None:
            return int(sum(lengths if isinstance(lengths, list) else lengths.tolist()))
        return len(ids) if mask is None else int(sum(mask) if isinstance(mask, list) else np.count_nonzero(mask))
    except (TypeError, ValueError, AttributeError, OverflowError):
        return 0
