"""Turning packs into the keyword arguments of a causal language model, so that no document sees another.

Models differ in which arguments do that. The probe finds out by running the model on a few short packs.
"""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shardtool.adapters.arrays import Packs, packed_arrays
from shardtool.adapters.frameworks import is_older, parallelism_config
from shardtool.adapters.torch.seeding import random_states_kept
from shardtool.core.errors import Error
from shardtool.core.samples import INPUT_IDS, SEQ_LENGTHS

Layout = Callable[["PackedBatch"], "PackedBatch"]
Document = list[int]
Join = Callable[[list[list[Document]]], Mapping[str, Any]]  # from rows of documents to a model's arguments

UNPACKED = "run `reshard` without --pack"
_KEEPS_APART = "5.27"  # Before it, even plain attention ignores the bounds in some models, such as OPT.

_LENGTHS = 5, 11  # odd, so that a bound falls within any block of tokens that a model treats as one
_ROUNDING = 1e-6  # as a share of the logits' size
# Other shapes round differently, by some percent in a deep model of 16 bits.
_MISREAD_16_BITS, _MISREAD_32_BITS = 0.1, 0.005


class PackedBatch(dict[str, Any]):
    """A model's keyword arguments. `to` moves those that are tensors."""

    def to(self, *arguments: Any, **options: Any) -> "PackedBatch":
        moved = {name: value.to(*arguments, **options) for name, value in self.items() if torch.is_tensor(value)}
        return type(self)({**self, **moved})


class _Unprobed(PackedBatch):
    """Checks what can be known without the model, and again when unpickled, as a worker may lack the frameworks."""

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
    arrays = packed_arrays(batch)
    are_first = arrays["position_ids"] == 0  # A row's padding is one more document.
    starts = np.append(np.flatnonzero(are_first), are_first.size)
    sizes, bounds = np.diff(starts), torch.from_numpy(starts.astype(np.int32))
    return PackedBatch(
        {name: torch.from_numpy(arrays[name]) for name in (INPUT_IDS, "position_ids", "labels")},
        seq_idx=torch.from_numpy(are_first.cumsum(dtype=np.int32).reshape(are_first.shape) - 1),
        cu_seq_lens_q=bounds,
        cu_seq_lens_k=bounds,
        max_length_q=int(sizes.max()),
        max_length_k=int(sizes.max()),
        use_cache=False,
    )


def refuse_split_sequences(parts: int = 1) -> None:
    """`parts` is the number of ranks that share a sequence, as far as the caller knows. accelerate may know more."""
    config = parallelism_config()
    if parts > 1 or (config and config.cp_size * config.sp_size > 1):
        raise Error(
            "Context and sequence parallelism drop the bounds between packed documents, which would then see each "
            f"other. Turn them off, or {UNPACKED}."
        )


def packed_collator(model: Any) -> Callable[[Packs], PackedBatch]:
    """A `collate_fn` under which `model(**batch)` reads each packed document as if it were alone, or else an error.

    It runs the model on a few short packs, so call it once the model is on its device, and on every rank. Weights,
    gradients, modes and random states stay as they are.
    """
    return functools.partial(_collate, layout_for(model, _first_weight(model).device))


def _collate(layout: Layout, batch: Packs) -> PackedBatch:
    return layout(model_arguments(batch))


def layout_for(model: Any, device: Any) -> Layout:
    """The cheapest layout in which the model keeps documents apart."""
    refuse_split_sequences()
    model = _unwrapped(model)
    layouts: list[Layout] = [PackedBatch, _flattened, _by_positions]
    if not _has_windows(model):  # A mask that is given replaces the model's own, and the probe is too short to tell.
        layouts.append(functools.partial(_masked, _first_weight(model).dtype))
    flaws = []
    for layout in layouts:
        flaws.append(flaw(model, device, functools.partial(_joined, layout)))
        if flaws[-1] is None:
            return layout
    raise Error(
        f"{type(model).__name__} cannot be trained on packs: {flaws[0]}. For this model, {UNPACKED}. One with "
        "convolutions or recurrent layers may take packs on a GPU, once its kernels are installed."
    )


def pack_of(documents: list[Document]) -> dict[str, Any]:
    return {INPUT_IDS: [token for each in documents for token in each], SEQ_LENGTHS: list(map(len, documents))}


def _joined(layout: Layout, rows: list[list[Document]]) -> PackedBatch:
    return _collate(layout, list(map(pack_of, rows)))


def _flattened(batch: PackedBatch) -> PackedBatch:
    """The kernels of linear attention take bounds only for a single row."""
    rows = {name: batch[name].reshape(1, -1) for name in (INPUT_IDS, "position_ids", "labels", "seq_idx")}
    return PackedBatch({**batch, **rows})


def _by_positions(batch: PackedBatch) -> PackedBatch:
    """For a model that rejects arguments that it does not know."""
    return PackedBatch({name: batch[name] for name in (INPUT_IDS, "position_ids", "labels", "use_cache")})


def _masked(dtype: Any, batch: PackedBatch) -> PackedBatch:
    """For a model that builds no mask from the positions. This one is added to the scores of its attention."""
    documents = batch["seq_idx"]
    is_seen = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
    mask = torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, torch.finfo(dtype).min)
    return PackedBatch(_by_positions(batch), attention_mask=mask)


def flaw(model: Any, device: Any, join: Join) -> str | None:
    """Why the model does not read the documents that `join` gives it as if each were alone, if it does not."""
    first, second, other_first, other_second = _documents(model)
    later = [second, other_second]
    rows, changed_rows = [[first, second], [other_first, other_second]], [[other_first, second], [first, other_second]]
    # Given the same shapes, a sound model repeats its result to the bit. Each expert's shapes depend on the tokens, so
    # with experts the first documents only swap rows. Otherwise they are reversed.
    if not any("expert" in name for name, _ in model.named_modules()):
        changed_rows = [[first[::-1], second], [other_first[::-1], other_second]]
    try:
        with _evaluating(model):
            batches = list(map(join, (rows, rows, changed_rows)))
            ids, no_cache = torch.tensor(later), {"use_cache": False} if "use_cache" in batches[0] else {}
            batches.append({INPUT_IDS: ids, "labels": ids, **no_cache})
            packed, again, changed, alone = (_logits(model, device, each, later) for each in batches)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # Models reject what they do not know in all sorts of ways.
        return f"a trial on short documents failed with {type(error).__name__}: {str(error).strip().rstrip('.'):.300}"
    if not packed.isfinite().all():
        return "a trial on short documents gave logits that are not finite"
    if _distances(packed, changed).max() > _ROUNDING + 4 * _distances(packed, again).max():
        return "documents in one row see each other"
    is_16_bits = _first_weight(model).element_size() < 4 or any(
        torch.equal(alone, alone.to(kind).float()) for kind in (torch.bfloat16, torch.float16)
    )  # Under autocast, only the values show it.
    if _distances(packed, alone).median() > (_MISREAD_16_BITS if is_16_bits else _MISREAD_32_BITS):
        return "a document is read differently when it follows another"
    return None


def _documents(model: Any) -> list[Document]:
    """Their tokens come from the middle of the vocabulary, since special ones lie at either end."""
    sizes = (each.num_embeddings for each in model.modules() if isinstance(each, torch.nn.Embedding))
    size = getattr(_config(model), "vocab_size", None) or next(sizes, 16)
    chance = random.Random(0)
    return [chance.choices(range(size // 4, 3 * size // 4), k=length) for length in 2 * _LENGTHS]


def _logits(model: Any, device: Any, batch: Mapping[str, Any], documents: list[Document]) -> Any:
    """A row for each token of `documents`, wherever in the batch they lie."""
    with random_states_kept(), torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        output = model(**PackedBatch(batch).to(device))
    values = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
    logits = next((each for each in values if getattr(each, "ndim", 0) == 3), None)
    if logits is None:
        raise TypeError("the model returned no logits")
    ids = batch[INPUT_IDS].flatten().tolist()
    logits = logits[:, -batch[INPUT_IDS].shape[1] :].flatten(0, 1)  # Prompt tuning puts tokens of its own in front.
    starts = [[ids[at : at + len(each)] for at in range(len(ids))].index(each) for each in documents]
    return torch.cat([logits[at : at + len(each)] for at, each in zip(starts, documents, strict=True)]).float()


def _distances(logits: Any, others: Any) -> Any:
    """For each token, as a share of its logits' size."""
    return (logits - others).norm(dim=1) / logits.norm(dim=1).clamp(min=1e-30)


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[0][1])
        for module, mode in modes:
            module.training = mode
            if hasattr(module, "reshard"):  # FSDP leaves some weights gathered, and an optimizer must not get those.
                module.reshard()


def _unwrapped(model: Any) -> Any:
    """DDP would take the probe for a step of its own, and torch.compile would compile it."""
    while isinstance(model, torch.nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = getattr(model, "_orig_mod", None) or model.module
    return model


def _first_weight(model: Any) -> Any:
    return next(each for each in model.parameters() if each.is_floating_point())


def _config(model: Any) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def _has_windows(model: Any) -> bool:
    config = _config(model)
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return any(windows) and getattr(config, "use_sliding_window", True)
