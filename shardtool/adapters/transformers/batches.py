"""From a Reader's samples to the batches of a Hugging Face Trainer, with no mask and no document's bounds dropped."""

import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from shardtool.adapters import masks
from shardtool.adapters.masks import Tokenized, is_pack, padded
from shardtool.adapters.torch import packs
from shardtool.adapters.torch.packs import UNPACKED, PackedBatch, model_arguments, refuse_split_sequences
from shardtool.core.errors import UsageError
from shardtool.core.samples import (
    ATTENTION_MASK,
    DATASET,
    IGNORED,
    INDEX,
    INPUT_IDS,
    KEY,
    LABELS,
    LOSS_MASKS,
    MASKS,
    PADDING,
    SEQ_LENGTHS,
    Batch,
)
from shardtool.reader.columns import as_samples

_BOOKKEEPING = (KEY, PADDING, DATASET, INDEX)


class Marked(PackedBatch):
    """A batch with notes for the training process. They are attributes, since its items go to the model."""

    is_own_layout = False  # it holds packs as `model_arguments` lays them out
    joined_sample: Tokenized | None = None  # one of the samples, if the user's collator has put documents in one row
    is_padding = False


@dataclass(frozen=True)
class Collation:
    """The collate function of a Trainer's Loader. It runs in workers, so it holds nothing of the model."""

    collator: Callable[[list[Any]], Any]
    columns: list[str] | None  # that the model takes, or None if all are kept
    origins: tuple[str, ...]  # columns that are never for the model
    handed_on: frozenset[str]  # masks that the model or a loss of the user's can apply by itself
    is_causal: bool | None  # None for a model that is not from transformers
    collates_tokens: bool  # in place of the collator
    collates_packs: bool
    pad_id: int
    known_ids: int | None  # how many the model has embeddings for

    def __call__(self, batch: Batch) -> Any:
        samples = as_samples(batch)
        inputs = [self.inputs(each) if hasattr(each, "keys") else each for each in samples]
        if not all(map(masks.is_tokenized, samples)):
            return self.collator(inputs)
        self._check_ids(samples)
        has_packs = any(map(is_pack, samples)) and not self._hands_on(SEQ_LENGTHS, inputs[0])
        if has_packs and self.collates_packs:
            marked = Marked(model_arguments(samples))
            marked.is_own_layout = True
            return marked
        if self.collates_tokens and self._predicts_tokens(samples, inputs[0]):
            return self._padded(inputs)
        collated = self.collator(inputs)
        if not isinstance(collated, Mapping):
            return collated
        self._check_masks(samples, inputs, collated)
        if has_packs or (self.is_causal and len(collated.get(INPUT_IDS, samples)) < len(samples)):
            collated = Marked(collated)
            collated.joined_sample = samples[0]
        return collated

    def for_training(self, batch: Batch) -> Any:
        """Leaves out what is marked as padding. If that is all, one sample stays, as each rank must step."""
        samples = as_samples(batch)
        if real := [each for each in samples if not (isinstance(each, Mapping) and each.get(PADDING))]:
            return self(real)
        collated = self([{**samples[0], PADDING: False}])
        marked = collated if isinstance(collated, Marked) else Marked(collated)
        marked.is_padding = True
        return marked

    def inputs(self, sample: Mapping[str, Any]) -> "_ModelInputs":
        return _ModelInputs(sample, self.columns, (*_BOOKKEEPING, *self.origins))

    def _check_ids(self, samples: list[Tokenized]) -> None:
        if self.known_ids is None:
            return
        if (highest := max(np.asarray(each[INPUT_IDS]).max(initial=0) for each in samples)) >= self.known_ids:
            raise UsageError(
                f"A sample has the token id {highest}, but the model has embeddings for only {self.known_ids:,} ids. "
                "Tokenize the data with the model's own tokenizer, or if you have added tokens to that, call "
                "model.resize_token_embeddings(len(tokenizer))."
            )

    def _hands_on(self, name: str, arguments: Mapping[str, Any]) -> bool:
        return name in self.handed_on and name in arguments

    def _predicts_tokens(self, samples: list[Tokenized], listed: Mapping[str, Any]) -> bool:
        """An unknown model is assumed to, if it takes labels and the samples have a mask that it does not take."""
        if self.is_causal is not None:
            return self.is_causal
        dropped = [name for name in LOSS_MASKS if not self._hands_on(name, listed)]
        has_mask = any(each.get(name) is not None for each in samples for name in dropped)
        return has_mask and (self.columns is None or LABELS in self.columns)

    def _padded(self, inputs: list["_ModelInputs"]) -> dict[str, Any]:
        arrays = {
            INPUT_IDS: padded([each[INPUT_IDS] for each in inputs], self.pad_id),
            LABELS: padded(list(map(masks.labels_of, inputs)), IGNORED),
        }
        if self.is_causal or ATTENTION_MASK in (self.columns or ()):
            arrays[ATTENTION_MASK] = padded(list(map(masks.attention_of, inputs)), 0)
        others = [name for name in inputs[0] if name not in arrays and (name not in MASKS or name in self.handed_on)]
        for name in others:  # Some have a value for each token, as token_type_ids does.
            if all(masks.is_row(each[name]) and len(each[name]) == len(each[INPUT_IDS]) for each in inputs):
                arrays[name] = padded([each[name] for each in inputs], 0)
        rest = [{name: each[name] for name in others if name not in arrays} for each in inputs]
        tensors = {name: torch.from_numpy(each) for name, each in arrays.items()}
        return {**transformers.default_data_collator(rest), **tensors}

    def _check_masks(self, samples: list[Tokenized], inputs: list["_ModelInputs"], collated: Mapping[str, Any]) -> None:
        labels = collated.get("shift_labels", collated.get(LABELS))
        # For other models than causal ones, filler has no bearing on what the labels mean.
        for name in (*LOSS_MASKS, LABELS, *((ATTENTION_MASK, SEQ_LENGTHS) if self.is_causal else ())):
            if self._hands_on(name, collated) or not any(masks.hidden_by(name, each).any() for each in samples):
                continue
            if labels is not None:
                ids = collated.get(INPUT_IDS, ())
                is_ignored = np.ndim(labels) > 1 and masks.trains_on_hidden(name, samples, ids, labels)
            else:  # The targets take an unknown form, so all that shows is whether the collator has read the mask.
                is_unread = name in LOSS_MASKS and (name in collated or not any(name in each.asked for each in inputs))
                is_ignored = is_unread and self.is_causal is not False
            if is_ignored:
                way_out = "Pass one that reads" if self.collates_tokens else "Leave it out, or have it read"
                raise UsageError(
                    f"The data_collator, {_name(self.collator)}, ignores the samples' {name!r}, so tokens that are "
                    f"masked would be trained on. {way_out} sample[{name!r}], so as to give those the label {IGNORED}. "
                    f"To train on every token, drop {name!r} in the Reader's transform."
                )


def _name(collator: Any) -> str:
    return str(getattr(collator, "__name__", type(collator).__name__))


class _ModelInputs(dict[str, Any]):
    """Lists only the columns meant for the model, but a collator that asks for another by name gets it."""

    def __init__(self, sample: Any, columns: list[str] | None, hidden: tuple[str, ...]) -> None:
        names = [name for name in sample if name not in hidden and (columns is None or name in columns)]
        super().__init__((name, sample[name]) for name in names)
        self._sample = sample
        self.asked: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.asked.add(name)
        return super().__getitem__(name) if name in self else self._sample[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self or name in self._sample else default

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Separation:
    """Keeps the documents of a row apart. The probe waits for the first such batch, when the model is in place."""

    def __init__(self, trainer: Any, collation: Collation) -> None:
        self._trainer = weakref.proxy(trainer)  # A cycle would keep the model and the workers alive after their use.
        self._collation = collation
        self._layout: packs.Layout | None = None
        self._is_collator_sound = False

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, Marked) or not (batch.is_own_layout or batch.joined_sample):
            return batch
        trainer = self._trainer
        refuse_split_sequences(trainer.get_cp_size() * trainer.get_sp_size())
        if batch.is_own_layout:
            self._layout = self._layout or packs.layout_for(trainer.model, trainer.args.device)
            arranged = Marked(self._layout(batch))
            arranged.is_padding = batch.is_padding
            return arranged
        if not self._is_collator_sound:
            self._check_collator(batch.joined_sample)
            self._is_collator_sound = True
        return batch

    def _check_collator(self, sample: Any) -> None:
        model = self._trainer.model
        if cause := packs.flaw(model, self._trainer.args.device, functools.partial(self._joined, sample)):
            way_out = (
                f"Leave data_collator out, or {UNPACKED}. To let documents see each other, drop {SEQ_LENGTHS!r} in the "
                "Reader's transform."
                if is_pack(sample)
                else "Leave out data_collator and padding_free, and each sample gets a row of its own."
            )
            raise UsageError(
                f"With the collator {_name(self._collation.collator)}, {type(model).__name__} does not keep documents "
                f"apart: {cause}. {way_out}"
            )

    def _joined(self, sample: Tokenized, rows: list[list[packs.Document]]) -> Any:
        """Collates the probe's documents as samples like this one."""
        rows = rows if is_pack(sample) else [[document] for row in rows for document in row]
        return self._collation.collator([self._collation.inputs(_refilled(sample, row)) for row in rows])


def _refilled(sample: Tokenized, documents: list[packs.Document]) -> dict[str, Any]:
    pack, refilled = packs.pack_of(documents), dict(sample)
    ids = pack[INPUT_IDS]
    for name, value in {**pack, LABELS: ids, **{name: [True] * len(ids) for name in MASKS}}.items():
        if sample.get(name) is not None:
            refilled[name] = np.array(value) if isinstance(sample[name], np.ndarray) else value
    return refilled
