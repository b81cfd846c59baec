"""Turning packed samples into the keyword arguments of a causal language model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardtool.adapters.frameworks import framework
from shardtool.core.errors import Error
from shardtool.core.runs import running_totals
from shardtool.core.samples import INPUT_IDS, LOSS_MASK, PADDING, SEQ_LENGTHS

torch = framework("torch")

IGNORED = -100  # the label that the loss leaves out


class PackedBatch(dict[str, Any]):
    """Some of its values are no tensors, so it can move those that are."""

    def to(self, *arguments: Any, **options: Any) -> "PackedBatch":
        moved = {name: value.to(*arguments, **options) for name, value in self.items() if torch.is_tensor(value)}
        return PackedBatch({**self, **moved})


def collate_packed(batch: Sequence[Mapping[str, Any]] | Mapping[str, Any]) -> PackedBatch:
    """For `model(**batch)`, from a list of samples or a dict of columns. No document attends to another.

    transformers tells the documents apart by `position_ids`, but only with no `attention_mask` and no cache.
    FlashAttention goes by the `cu_seq_lens` and `max_length` arguments.
    """
    ids, lengths, masks, padding = (_column(batch, name) for name in (INPUT_IDS, SEQ_LENGTHS, LOSS_MASK, PADDING))
    if ids is None or lengths is None:
        raise Error(
            f"collate_packed needs {INPUT_IDS!r} and {SEQ_LENGTHS!r}, which `reshard --pack` writes. Keep both in any "
            "transform, and with the stock Trainer pass remove_unused_columns=False."
        )
    if len(widths := sorted(set(map(len, ids)))) > 1:
        raise Error(f"A batch has packs of {widths[0]:,} and of {widths[-1]:,} tokens. Use one --pack for a whole mix.")
    input_ids, width = np.array([np.asarray(row) for row in ids], np.int64), widths[0]
    filled = np.array([np.sum(row) for row in lengths])
    # A row's padding is one more document, which is not trained on.
    sizes = np.concatenate([np.append(row, width - total) for row, total in zip(lengths, filled, strict=True)])
    sizes = sizes[sizes > 0].astype(np.int64)
    starts = running_totals(sizes)
    positions = (np.arange(starts[-1]) - np.repeat(starts[:-1], sizes)).reshape(input_ids.shape)
    is_trained = (positions > 0) & (np.arange(width) < filled[:, None])
    for row, mask in enumerate(() if masks is None else masks):
        is_trained[row] &= True if mask is None else np.asarray(mask, np.bool_)
    if padding is not None:
        is_trained[np.array([bool(each) for each in padding])] = False
    bounds = torch.from_numpy(starts.astype(np.int32))
    return PackedBatch(
        input_ids=torch.from_numpy(input_ids),
        position_ids=torch.from_numpy(positions),
        labels=torch.from_numpy(np.where(is_trained, input_ids, IGNORED)),
        cu_seq_lens_q=bounds,
        cu_seq_lens_k=bounds,
        max_length_q=int(sizes.max()),
        max_length_k=int(sizes.max()),
        use_cache=False,
    )


def _column(batch: Any, name: str) -> Any:
    if isinstance(batch, Mapping):
        return batch.get(name)
    values = [_value(sample, name) for sample in batch]
    return None if all(value is None for value in values) else values


def _value(sample: Mapping[str, Any], name: str) -> Any:
    """Under Trainer, a sample lists only the model's own arguments, and gives the others when asked by name."""
    try:
        return sample[name]
    except KeyError:
        return None
