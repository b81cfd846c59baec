"""Packs as NumPy arrays, for any framework."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardtool.adapters.masks import labels_of, padded
from shardtool.core.errors import Error
from shardtool.core.runs import Indices, numbers_in_runs
from shardtool.core.samples import IGNORED, INPUT_IDS, SEQ_LENGTHS
from shardtool.reader.columns import as_samples

Packs = Sequence[Mapping[str, Any]] | Mapping[str, Any]  # a list of samples, or a dict of columns


def packed_arrays(batch: Packs, shift: bool = False) -> dict[str, Indices]:
    """`input_ids`, `labels`, `position_ids` and `segment_ids`, with a row for each pack.

    A row's documents are the segments 1, 2 and so on, and its filler is 0. A label is -100 where nothing is to be
    learnt, as on a document's first token. With `shift`, the labels are the next tokens', and rows are one shorter.
    """
    packs = as_samples(batch)
    if any(pack.get(name) is None for pack in packs for name in (INPUT_IDS, SEQ_LENGTHS)):
        raise Error(
            f"A pack needs {INPUT_IDS!r} and {SEQ_LENGTHS!r}, which `reshard --pack` writes. Keep both in any "
            "transform, and with the stock Trainer pass remove_unused_columns=False."
        )
    input_ids = padded([pack[INPUT_IDS] for pack in packs], 0)
    rows = [_sizes(pack, input_ids.shape[1]) for pack in packs]
    sizes, numbers = np.concatenate(rows), np.concatenate([np.arange(1, len(row) + 1) % len(row) for row in rows])
    positions = numbers_in_runs(np.zeros_like(sizes), sizes).reshape(input_ids.shape)
    labels = np.where(positions > 0, padded(list(map(labels_of, packs)), IGNORED), IGNORED)
    inputs, targets = (slice(-1), slice(1, None)) if shift else (slice(None), slice(None))
    arrays = {
        INPUT_IDS: input_ids[:, inputs],
        "labels": labels[:, targets],
        "position_ids": positions[:, inputs],
        "segment_ids": numbers.repeat(sizes).reshape(input_ids.shape)[:, inputs],
    }
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def _sizes(pack: Mapping[str, Any], width: int) -> Indices:
    """Those of its documents, and then that of its filler."""
    lengths = np.asarray(pack[SEQ_LENGTHS], np.int64)
    if lengths.sum() > len(pack[INPUT_IDS]):
        raise Error(
            f"A pack has {len(pack[INPUT_IDS]):,} {INPUT_IDS}, but its {SEQ_LENGTHS} add up to {lengths.sum():,}. "
            "Do not cut packs in a transform. For shorter ones, run `reshard` with a smaller --pack."
        )
    return np.append(lengths[lengths > 0], width - lengths.sum())
