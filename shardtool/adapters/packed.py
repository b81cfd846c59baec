"""Turning packed samples into the keyword arguments of a causal language model."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardtool.adapters.frameworks import framework, is_older
from shardtool.adapters.masks import labels_of, padded
from shardtool.core.errors import Error
from shardtool.core.runs import running_totals
from shardtool.core.samples import IGNORED, INPUT_IDS, SEQ_LENGTHS
from shardtool.reader.columns import samples_of

torch = framework("torch")

Packs = Sequence[Mapping[str, Any]] | Mapping[str, Any]  # a list of samples, or a dict of columns
UNPACKED = "run `reshard` without --pack"
_KEEPS_APART = "5.27"  # Before it, even plain attention ignores the bounds in some models, such as OPT.


class PackedBatch(dict[str, Any]):
    """Some of its values are no tensors, so it can move those that are."""

    def to(self, *arguments: Any, **options: Any) -> "PackedBatch":
        moved = {name: value.to(*arguments, **options) for name, value in self.items() if torch.is_tensor(value)}
        return type(self)({**self, **moved})


class _Unprobed(PackedBatch):
    """Checks what can be known without the model. It does so again on arrival from a worker, which knows less."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        refuse_split_sequences()
        if "transformers.modeling_utils" in sys.modules and is_older(sys.modules["transformers"], _KEEPS_APART):
            raise Error(
                f"Under transformers {sys.modules['transformers'].__version__}, some models let packed documents see "
                "each other. Use shardtool.packed_collator(model) in place of collate_packed, or run: "
                f'pip install --upgrade "transformers>={_KEEPS_APART}"'
            )
        super().__init__(arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def collate_packed(batch: Packs) -> PackedBatch:
    """For `model(**batch)`, where the model is known to keep documents apart. `packed_collator` makes sure of that."""
    return _Unprobed(model_arguments(batch))


def model_arguments(batch: Packs) -> PackedBatch:
    """A row for each pack, with the bounds of the documents in each form that transformers knows.

    Attention goes by `position_ids`, but only with no `attention_mask` and no cache. FlashAttention and linear
    attention go by the `cu_seq_lens` and `max_length` arguments, and convolutions and state spaces by `seq_idx`.
    """
    packs = samples_of(batch) if isinstance(batch, Mapping) else batch
    if any(pack.get(name) is None for pack in packs for name in (INPUT_IDS, SEQ_LENGTHS)):
        raise Error(
            f"collate_packed needs {INPUT_IDS!r} and {SEQ_LENGTHS!r}, which `reshard --pack` writes. Keep both in any "
            "transform, and with the stock Trainer pass remove_unused_columns=False."
        )
    input_ids = padded([pack[INPUT_IDS] for pack in packs], 0)
    shape, sizes = input_ids.shape, np.concatenate([_sizes(pack, input_ids.shape[1]) for pack in packs])
    starts = running_totals(sizes)
    documents = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    positions = (np.arange(starts[-1]) - starts[documents]).reshape(shape)
    labels = np.where(positions > 0, padded(list(map(labels_of, packs)), IGNORED), IGNORED)
    bounds = torch.from_numpy(starts.astype(np.int32))
    return PackedBatch(
        input_ids=torch.from_numpy(input_ids),
        position_ids=torch.from_numpy(positions),
        labels=torch.from_numpy(labels),
        seq_idx=torch.from_numpy(documents.reshape(shape)),
        cu_seq_lens_q=bounds,
        cu_seq_lens_k=bounds,
        max_length_q=int(sizes.max()),
        max_length_k=int(sizes.max()),
        use_cache=False,
    )


def _sizes(pack: Mapping[str, Any], width: int) -> Any:
    """A row's padding is one more document."""
    lengths = np.asarray(pack[SEQ_LENGTHS], np.int64)
    if lengths.sum() > len(pack[INPUT_IDS]):
        raise Error(
            f"A pack has {len(pack[INPUT_IDS]):,} {INPUT_IDS}, but its {SEQ_LENGTHS} add up to {lengths.sum():,}. "
            "Do not cut packs in a transform. For shorter ones, run `reshard` with a smaller --pack."
        )
    sizes = np.append(lengths, width - lengths.sum())
    return sizes[sizes > 0]


def refuse_split_sequences(parts: int = 1) -> None:
    """`parts` is the number of ranks that share a sequence, as far as the caller knows. accelerate may know more."""
    state = sys.modules.get("accelerate.state")
    config = state and state.is_initialized() and getattr(state.AcceleratorState(), "parallelism_config", None)
    if parts > 1 or (config and config.cp_size * config.sp_size > 1):
        raise Error(
            "Context and sequence parallelism drop the bounds between packed documents, which would then see each "
            f"other. Turn them off, or {UNPACKED}."
        )
