"""`--tokenizer`: turning a column of text or of chats into `input_ids`."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardtool.core import arrays
from shardtool.core.arguments import comma_list
from shardtool.core.errors import BadInput, UsageError
from shardtool.core.runs import Indices
from shardtool.core.samples import IGNORED, INPUT_IDS, LABELS, LOSS_MASK, MASKS, SEQ_LENGTHS, Sample
from shardtool.formats.base import batched
from shardtool.operations.chats.messages import OPTIONS, TOOLS, BadChat, Chat, messages_in
from shardtool.operations.chats.turns import encode_chat
from shardtool.operations.fast_encoding import SWITCHED_OFF, are_sampled
from shardtool.operations.log import BadSample, Log, Row
from shardtool.operations.token_lists import TokenLists
from shardtool.operations.tokenizer import Tokenizer, shared_length

Values = list[Any]  # a text or a list of messages for each column

_RULES = 4  # It must rise whenever a sample would get other tokens, so that no rerun keeps the old ones.
_TEXT_BYTES, _CHARACTER_BYTES = 2048, 4  # about what a sample takes in memory, with its ids
# A column with such a name holds documents, even if one of them is the JSON of a chat.
_DOCUMENTS = re.compile(r"(.*[_.])?(text|txt|content|code|body|document)", re.IGNORECASE)
_LIST = re.compile(r"""\s*\[\s*["{]""")
_MAYBE_LIST = r"^[\x00-\x20\x85\pZ]*\["  # for Arrow, whose \s is only ASCII
_PER_TOKEN = (
    *(INPUT_IDS, SEQ_LENGTHS, *MASKS),
    *("position_ids", "token_type_ids", "special_tokens_mask", "offset_mapping"),
)


@dataclass(frozen=True)
class Tokenize:
    tokenizer: Tokenizer
    text_column: str | Sequence[str]
    driver: int = field(default_factory=os.getpid)
    name = "tokenize"

    def __post_init__(self) -> None:
        names = self.columns
        if not all(isinstance(name, str) and name for name in names) or not 0 < len(set(names)) == len(names) <= 2:
            raise UsageError(
                f"--text-column takes one column, or two such as prompt,completion, not {self.text_column!r}."
            )

    @property
    def columns(self) -> tuple[str, ...]:
        """The column of the text or the messages, or the columns of the prompt and the completion."""
        return tuple(comma_list(self.text_column))

    @property
    def settings(self) -> dict[str, str]:
        tokenizer = self.tokenizer
        hashes = {"hash": tokenizer.identity, "vocabulary": tokenizer.vocabulary}
        return {"tokenizer": tokenizer.name, **hashes, "column": ",".join(self.columns)}

    @property
    def identity(self) -> object:
        # Whoever switches gigatoken off must not be given what an earlier run made with it.
        switch = [SWITCHED_OFF] if self.tokenizer.obstacle == SWITCHED_OFF else []
        return _RULES, self.tokenizer.identity, self.tokenizer.sanitizing, self.columns, *switch

    def apply(self, rows: Iterator[Row], log: Log) -> Iterator[Row]:
        self._keep_to_one_core()
        columns = self.columns
        pairs = ((row, values) for row in rows if (values := _values(row, columns, log)))
        for group in batched(pairs, lambda pair: _TEXT_BYTES + _CHARACTER_BYTES * sum(map(len, pair[1]))):
            texts = self._texts([(row[0], values) for row, values in group if _are_texts(values)], log)
            for (number, sample), values in group:
                if _are_texts(values):
                    tokens, used = next(texts), columns
                else:
                    tokens, used = self._chat((number, sample), values, log), (*columns, TOOLS, OPTIONS)
                if tokens:
                    log.counts["tokenize documents"] += 1
                    log.counts["tokenize tokens"] += len(tokens[INPUT_IDS])
                    gone = {*used, *_stale_columns(sample)}
                    yield number, {name: each for name, each in sample.items() if name not in gone} | tokens

    def plain_texts(self, data: pa.RecordBatch | list[Sample]) -> pa.Array | None:
        """The texts of these samples, unless any of them may need the care that `apply` takes over each sample."""
        column, names = self.columns[0], set().union(*data) if isinstance(data, list) else set(data.schema.names)
        has_targets = LABELS in names or any(name.endswith(("mask", "masks")) for name in self.others(names))
        if len(self.columns) > 1 or column not in names or has_targets:
            return None
        with contextlib.suppress(TypeError, UnicodeError, pa.ArrowInvalid):
            if isinstance(data, list):
                values: list[Any] = [each.get(column) for each in data]
                texts = arrays.from_bytes([each if type(each) is bytes else str.encode(each) for each in values])
            elif not arrays.is_byteslike((texts := data[column]).type) or texts.null_count:
                return None
            texts = texts.cast(pa.large_binary()).cast(pa.large_string())  # This checks that it is UTF-8.
            if _DOCUMENTS.fullmatch(column) or not pc.match_substring_regex(texts, _MAYBE_LIST).true_count:
                return texts
        return None

    def others(self, names: Iterable[str]) -> list[str]:
        """The columns that stay beside the ids of plain texts."""
        return [name for name in names if name not in (*self.columns, *_PER_TOKEN)]

    def of_plain_texts(self, texts: pa.Array, rows: Indices, log: Log) -> TokenLists:
        self._keep_to_one_core()
        lists = self.tokenizer.encode(texts, are_sampled(log.source, rows), log.tokenized)
        log.counts.update({f"tokenize {what}": len(texts) for what in ("in", "out", "documents")})
        log.counts["tokenize tokens"] += len(lists.ids)
        return lists

    def _keep_to_one_core(self) -> None:
        if os.getpid() != self.driver:  # There is a worker for each core already.
            os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def _texts(self, rows: list[tuple[int, Values]], log: Log) -> Iterator[Sample]:
        texts, sampled = [each for _, each in rows], are_sampled(log.source, np.array([row for row, _ in rows]))
        encoded = self.tokenizer.encode(arrays.from_texts(list(map("".join, texts))), sampled, log.tokenized)
        if len(self.columns) == 1:
            yield from ({INPUT_IDS: ids} for ids in encoded)
            return
        # A token may span the prompt's end and the completion's start. The model has to write it, so it is trained on.
        prompts = self.tokenizer.beginnings(arrays.from_texts([each[0] for each in texts]), sampled, lambda *_: None)
        for ids, prompt in zip(encoded, prompts, strict=True):
            yield {INPUT_IDS: ids, LOSS_MASK: np.arange(len(ids)) >= shared_length(prompt.tolist(), ids[:-1].tolist())}

    def _chat(self, row: Row, values: Values, log: Log) -> Sample:
        """The chat's ids and mask, or nothing if it is a bad sample that is left out."""
        prompt = _as_messages(values[0], "user") if len(values) == 2 else []
        completion = _as_messages(values[-1], "assistant")
        try:
            chat = Chat.of(prompt, completion, row[1])
            if not self.tokenizer.has_chat_template:
                raise BadInput(
                    f"{log.file}: {self.columns[-1]!r} holds chats, but the tokenizer {self.tokenizer.name} has no "
                    "chat template. Use the tokenizer of a chat model, or turn the messages into text with --map."
                )
            ids, mask = encode_chat(self.tokenizer.whole, chat)
        except BadChat as fault:
            log.bad_sample(row, str(fault))
            return {}
        log.tokenized("transformers", "they are chats", 1)
        return {INPUT_IDS: ids, LOSS_MASK: mask}


def _values(row: Row, columns: Sequence[str], log: Log) -> Values:
    """What the sample has in these columns, or nothing if it is a bad sample that is left out."""
    try:
        return [_value(row[1], column, columns) for column in columns]
    except BadSample as fault:
        log.bad_sample(row, str(fault))
        return []


def _value(sample: Sample, column: str, columns: Sequence[str]) -> str | list[Any]:
    if column not in sample:
        if (outer := column.partition(".")[0]) in sample:
            raise BadSample(f"--text-column cannot look inside {outer!r}, so make a column of {column!r} with --map")
        raise BadSample(f"it has no {column!r}, and --text-column can name one of {list(sample)!r:.200}")
    value = sample[column]
    try:
        if isinstance(value, bytes):
            value = value.decode()
        elif isinstance(value, str) and not value.isascii():
            value.encode()
    except UnicodeError:
        raise BadSample(f"its {column!r} is not valid Unicode") from None
    if not isinstance(value, str | list):
        raise BadSample(f"its {column!r} is {value!r:.40}, which is neither text nor a list of messages")
    if isinstance(value, str) and _LIST.match(value) and (len(columns) == 2 or not _DOCUMENTS.fullmatch(column)):
        return messages_in(value, column, is_completion=column != columns[0]) or value
    return value


def _are_texts(values: Values) -> bool:
    return isinstance(values[0], str) and isinstance(values[-1], str)


def _as_messages(value: str | list[Any], role: str) -> list[Any]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _stale_columns(sample: Sample) -> list[str]:
    """The columns about the tokens of an earlier tokenizer. `labels` stays if it holds the classes of the text."""
    stale = [name for name in _PER_TOKEN if name in sample]
    labels = sample.get(LABELS)
    if isinstance(labels, list | np.ndarray):
        lengths = [len(sample[name]) for name in stale if isinstance(sample[name], list | np.ndarray)]
        if len(labels) in lengths or IGNORED in labels:
            stale.append(LABELS)
    return stale
