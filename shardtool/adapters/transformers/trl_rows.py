"""Letting TRL prepare a Reader's rows, with its own code.

TRL takes only datasets, and prepares them by `map` and `filter`. So it is given a stand-in, which shows it one row and
notes those calls. What was noted then runs on each row as it is read.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from shardtool.adapters.frameworks import framework
from shardtool.adapters.masks import attention_of, is_tokenized, labels_of
from shardtool.adapters.transformers.arguments import preview
from shardtool.core.errors import Error, UsageError
from shardtool.core.samples import (
    COMPLETION_MASK,
    DATASET,
    INPUT_IDS,
    LABELS,
    LOSS_MASK,
    LOSS_MASKS,
    MASKS,
    PADDING,
    SEQ_LENGTHS,
    Sample,
)
from shardtool.documents.dataset import Dataset
from shardtool.documents.state import Remainder
from shardtool.formats.tables.json_values import holds_json, restore
from shardtool.formats.tables.schemas import decode_schema
from shardtool.reader.columns import as_samples
from shardtool.reader.reader import Reader

trl = framework("trl", "SFTTrainer")
datasets = framework("datasets")


Edit = Callable[[Sample], Sample | None]  # one thing that is done to a row, or None to drop it

_FORMS = "text", "messages", "conversations", "prompt", "completion", "chosen", "image", "images"
_OPTIONAL = *_FORMS, *MASKS, LABELS, INPUT_IDS, SEQ_LENGTHS, "chat_template_kwargs"
_CHAT_COLUMNS = "messages", "conversations", "prompt", "completion", "chosen", "rejected"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_ROLES = "system", "user", "assistant", "tool"


class Preparations:
    """What one trainer does to the rows of each of its Readers."""

    sft_collator = trl.trainer.sft_trainer.DataCollatorForLanguageModeling

    def __init__(self) -> None:
        self._stand_ins: dict[Reader, _StandIn] = {}

    def stand_ins(self, value: Any, args: Any, is_training: bool) -> Any:
        """`value` with a stand-in for each Reader. It may be a dict of them, or anything else."""
        if type(value) is dict:
            return {name: self.stand_ins(each, args, is_training) for name, each in value.items()}
        return _stand_in(value, args, is_training) if isinstance(value, Reader) else value

    def readers(self, value: Any) -> Any:
        """`value` with the Reader of each stand-in. What TRL has done to the stand-in is kept for `prepared`."""
        if type(value) is dict:
            return {name: self.readers(each) for name, each in value.items()}
        if not isinstance(value, _StandIn):
            return value
        self._stand_ins[value.reader] = value
        return value.reader

    def prepared(self, reader: Reader, args: Any, remainder: Remainder, is_training: bool) -> Reader:
        """A Reader that TRL has not seen, as with `predict`, is prepared like another whose rows have its form."""
        if (stand_in := self._stand_ins.get(reader)) is None:
            stand_in = _stand_in(reader, args, is_training)
            alike = (each.edits for each in self._stand_ins.values() if each.form == stand_in.form)
            stand_in.edits = next(alike, stand_in.edits)
        return stand_in.prepared(remainder, repeats=is_training and remainder not in ("mask", "keep"))


def _stand_in(reader: Reader, args: Any, is_training: bool) -> "_StandIn":
    batch = preview(reader, args, _AsWritten(reader)).batch(0, 0)
    first = _plain(as_samples(batch)[0])
    _check_options(reader, first, args, is_training)
    if SEQ_LENGTHS in first:
        return _Packs(reader, first)
    if is_tokenized(first):
        return _StandIn(reader, first).then(functools.partial(_labelled, getattr(args, "completion_only_loss", None)))
    stand_in = _StandIn(reader, first)
    if (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset"):
        return stand_in
    stand_in = stand_in.then(_with_usual_roles)
    if not isinstance(args, trl.SFTConfig):
        return stand_in
    if args.assistant_only_loss and "conversations" in first:  # TRL refuses the option before it converts them.
        stand_in = stand_in.then(trl.maybe_convert_to_chatml)
    return stand_in.then(functools.partial(_refuse_weights, args.completion_only_loss is False))


class _AsWritten:
    """The Reader's transform, given the JSON values of a table as `datasets` or a JSONL file would give them."""

    def __init__(self, reader: Reader) -> None:
        self._transform = reader.transform
        is_by_row = reader.batch_format == "samples" and not reader.manifest.window
        self._fields = [list(_json_fields(each)) if is_by_row else [] for each in reader.manifest.datasets]

    def __call__(self, sample: Any) -> Any:
        if any(self._fields):
            sample = restore(sample, self._fields[sample[DATASET] if len(self._fields) > 1 else 0])
        return sample if self._transform is None else self._transform(sample)


def _json_fields(dataset: Dataset) -> Iterator[Any]:
    for each in dataset.annotations:
        yield from (field for field in decode_schema(each.schema) if field.name in each.columns and holds_json(field))
    yield from filter(holds_json, decode_schema(dataset.schema) if dataset.schema else ())


class _StandIn(datasets.IterableDataset):  # type: ignore[name-defined, misc]
    def __init__(self, reader: Reader, first: Sample) -> None:
        self.reader = reader
        self._first = first  # after the edits so far
        self.form = _form_of(first)
        self.edits: tuple[Edit, ...] = ()

    def __iter__(self) -> Iterator[Sample]:
        yield copy.deepcopy(self._first)

    def __len__(self) -> int:
        return self.reader.total_samples

    @property
    def column_names(self) -> list[str]:
        return list(self._first)

    def map(self, function: Any, *, remove_columns: Any = None, **options: Any) -> "_StandIn":
        removed = [remove_columns] if isinstance(remove_columns, str) else remove_columns or []
        return self.then(functools.partial(_mapped, self._of_one_row(function, **options), removed))

    def filter(self, function: Any, **options: Any) -> "_StandIn":
        is_kept = self._of_one_row(function, **options)
        return self.then(lambda row: row if is_kept(row) else None)

    def shuffle(self, **_: Any) -> "_StandIn":
        return self  # The Reader shuffles.

    def then(self, edit: Edit) -> "_StandIn":
        other = _StandIn(self.reader, edit(next(iter(self))) or self._first)
        other.form, other.edits = self.form, (*self.edits, edit)
        return other

    def _of_one_row(self, function: Any, fn_kwargs: Any = None, **options: Any) -> Any:
        if any(options.get(name) for name in ("batched", "with_indices", "input_columns")):
            self._refuse()
        return functools.partial(function, **fn_kwargs or {})

    def _refuse(self) -> NoReturn:
        raise UsageError(
            "This trainer prepares its data by more than a map or a filter of single rows, which a Reader cannot do. "
            "Give it a datasets.Dataset."
        )

    _ex_iterable = _info = property(_refuse)  # Every other method of a dataset begins with one of these.

    def prepared(self, remainder: Remainder, repeats: bool) -> Reader:
        """A reader of rows as TRL would have prepared them, which shares the position of the one that was given.

        If it `repeats` a sample to fill a batch, a dropped row becomes padding, which is not trained on.
        """
        reader = self.reader
        transform = _Preparation(_AsWritten(reader), self.form, self.edits)
        rows = reader.variant(batch_size=reader.batch_size, remainder="pad", transform=lambda row: transform(row) or {})
        if not (kept := next(filter(None, itertools.chain.from_iterable(rows)), None)):
            raise Error(
                f"TRL drops every row of rank {reader.place.rank}, as it does those that have no token to train on "
                "within max_length. Raise max_length, or set it to None."
            )
        transform.dropped = {**kept, PADDING: True} if repeats else None
        return reader.variant(batch_size=reader.batch_size, remainder=remainder, transform=transform).at(reader.cursor)


class _Packs(_StandIn):
    """Packs are ready. TRL would cut them or pack them again."""

    _formatting = None

    def _unchanged(self, *_: Any, **__: Any) -> "_Packs":
        return self

    map = filter = select_columns = with_format = _unchanged

    def prepared(self, remainder: Remainder, repeats: bool) -> Reader:
        return self.reader


class _Preparation:
    def __init__(self, transform: _AsWritten, form: str, edits: tuple[Edit, ...]) -> None:
        self._transform, self._form, self._edits = transform, form, edits
        self.dropped: Sample | None = None  # what a row that TRL drops becomes

    def __call__(self, sample: Any) -> Sample | None:
        if (sample := self._transform(sample)) is None:
            return None
        row = _plain(sample)
        if (form := _form_of(row)) != self._form:
            raise Error(
                f"TRL prepares all rows as it does the first, which has {self._form}, but this one has {form}. "
                "Give them one form in the Reader's transform."
            )
        for edit in self._edits:
            if (edited := edit(row)) is None:
                return self.dropped
            row = edited
        # Labels hold every mask that TRL's options have chosen.
        return {name: value for name, value in row.items() if name not in LOSS_MASKS or LABELS not in row}

    def __getstate__(self) -> bytes:
        """TRL's functions are local ones, which pickle cannot send to a worker."""
        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        self.__dict__ = cloudpickle.loads(state)


def _plain(sample: Mapping[str, Any]) -> Sample:
    """As TRL expects a row: with lists, and without the columns that only other rows have."""
    row = {
        name: value.tolist() if isinstance(value, np.ndarray) and value.ndim == 1 else value
        for name, value in sample.items()
        if value is not None or name not in _OPTIONAL
    }
    return _without_foreign_fields(row)


def _form_of(row: Sample) -> str:
    if INPUT_IDS in row:
        return f"{INPUT_IDS} and {SEQ_LENGTHS}" if SEQ_LENGTHS in row else INPUT_IDS
    names = [f"{name} (a {type(row[name]).__name__})" for name in _FORMS if name in row]
    return " and ".join(names) or "none of TRL's usual columns"


def _mapped(function: Callable[[Sample], Sample | None], removed: list[str], row: Sample) -> Sample:
    added = function(row)
    for name in removed:
        row.pop(name, None)
    return {**row, **(added or {})}


def _labelled(completion_only: bool | None, row: Sample) -> Sample:
    """TRL knows no `loss_mask`, overlooks the other masks of some rows, and takes filler for text."""
    if completion_only is False:
        row.pop(COMPLETION_MASK, None)
    is_text = attention_of(row) != 0
    tokens = {INPUT_IDS: np.asarray(row[INPUT_IDS])[is_text].tolist(), LABELS: labels_of(row)[is_text].tolist()}
    return {name: value for name, value in row.items() if name not in MASKS} | tokens


def _check_options(reader: Reader, first: Sample, args: Any, is_training: bool) -> None:
    def option(name: str) -> Any:
        return getattr(args, name, None)

    is_pack, is_masked = SEQ_LENGTHS in first, any(name in first for name in (*LOSS_MASKS, LABELS))
    packing = "packing" if is_training or option("eval_packing") is None else "eval_packing"
    if option(packing) and not is_pack:
        raise UsageError(
            f"{packing}=True would change which samples there are, and a Reader's are fixed. Pack them with "
            f"`reshard --tokenizer NAME --pack {option('max_length') or 1024}`, or pass {packing}=False."
        )
    if option("precompute_ref_log_probs"):
        raise UsageError(
            "precompute_ref_log_probs=True adds columns to a whole dataset, which a Reader cannot take. Leave it out, "
            "and the reference model gives the same values at each step."
        )
    if option("shuffle_dataset") and is_training and not reader.shuffle:
        raise UsageError("shuffle_dataset=True, but the Reader decides the order. Leave out its shuffle=False.")
    if reader.batch_format == "numpy" and not is_pack:
        raise UsageError('TRL prepares one row at a time. Leave out the Reader\'s batch_format="numpy".')
    if not is_tokenized(first):
        return
    for name in "assistant_only_loss", "completion_only_loss":
        if option(name) and not is_masked:
            raise UsageError(
                f"{name}=True, but the rows are tokenized and have no mask. Give the Reader the raw rows, or have "
                "`reshard --tokenizer` tokenize the chats or the prompts and completions."
            )
    if option("assistant_only_loss") and "messages" not in first:
        raise UsageError("The rows are tokenized, and their mask decides the loss. Leave assistant_only_loss out.")
    if option("completion_only_loss") is False and (LOSS_MASK in first or (is_pack and COMPLETION_MASK in first)):
        raise UsageError(
            "completion_only_loss=False trains on every token, but the rows have a mask. Leave the option out, or drop "
            "the mask in the Reader's transform."
        )
    if is_pack:
        _check_pack_options(len(first[INPUT_IDS]), args)


def _check_pack_options(width: int, args: Any) -> None:
    if not isinstance(args, trl.SFTConfig):
        return
    # The default length is no choice of the user's, so the length of the packs wins over it.
    if args.max_length not in (None, trl.SFTConfig.max_length) and args.max_length < width:
        raise UsageError(
            f"max_length={args.max_length} would cut packs of {width:,} tokens. Leave it out, or run `reshard` with "
            f"--pack {args.max_length}."
        )
    if isinstance(args.pad_to_multiple_of, int) and width % args.pad_to_multiple_of:
        raise UsageError(
            f"Packs of {width:,} tokens are not filled up to a multiple of {args.pad_to_multiple_of}. Leave "
            "pad_to_multiple_of out, or give --pack such a multiple."
        )
    if args.packing_strategy == "wrapped":
        raise UsageError("The rows were packed by best fit. Leave packing_strategy out.")


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in value)


def _without_foreign_fields(row: Sample) -> Sample:
    """A table gives each message the fields of all others as nulls, which a template would take for present."""
    return row | {name: list(map(_message, row[name])) for name in _CHAT_COLUMNS if _is_chat(row.get(name))}


def _message(given: Sample) -> Sample:
    message = _without_nulls(given)
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        message["content"] = list(map(_without_nulls, content))
    return message


def _without_nulls(fields: Sample) -> Sample:
    return {name: value for name, value in fields.items() if value is not None}


def _with_usual_roles(row: Sample) -> Sample:
    """TRL keeps ShareGPT's names for the speakers, and most templates then leave out their messages."""
    for name in _CHAT_COLUMNS:
        for message in row[name] if _is_chat(row.get(name)) else ():
            key = "role" if "role" in message else "from"
            message[key] = _SHAREGPT_ROLES.get(message[key], message[key])
            if key == "from" and message[key] not in _ROLES:
                raise Error(
                    f"A message is from {message[key]!r}, which a chat template may leave out. In the Reader's "
                    f"transform, make 'messages' that each have a 'content' and a 'role': {', '.join(_ROLES)}."
                )
    return row


def _refuse_weights(is_prompt_trained: bool, row: Sample) -> Sample:
    for name in "messages", "conversations", "completion", *["prompt"] * is_prompt_trained:
        for message in row[name] if _is_chat(row.get(name)) else ():
            if message.get("role", message.get("from")) == "assistant" and message.get("weight", 1) != 1:
                columns = "prompt,completion" if "completion" in row else "messages"
                first = " Its --map must make 'messages' with a 'role' and a 'content'." if "from" in message else ""
                raise Error(
                    f"An answer has the weight {message['weight']!r}, but TRL would train on it in full. Give the "
                    f"Reader the output of `reshard --tokenizer NAME --text-column {columns}`, which masks those of "
                    f"weight 0.{first}"
                )
    return row
