"""`--tokenizer`: turning a column of text or of chats into `input_ids`."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardtool.core.errors import BadInput
from shardtool.core.samples import INPUT_IDS, LOSS_MASK
from shardtool.steps.base import Log, Row
from shardtool.steps.chats import BadChat, encode_chat
from shardtool.steps.tokenizer import Tokenizer

_CHARACTERS_AT_ONCE = 2**17  # While a text is tokenized, it takes about fifty times its size.
_TEXTS_AT_ONCE = 1024


@dataclass(frozen=True)
class Tokenize:
    tokenizer: Tokenizer
    text_column: str | Sequence[str]
    driver: int = field(default_factory=os.getpid)
    name = "tokenize"

    @property
    def columns(self) -> tuple[str, ...]:
        """The one with the text or the messages, or those with the prompt and the completion."""
        given = self.text_column
        return tuple(given.split(",") if isinstance(given, str) else given)

    @property
    def column(self) -> str:
        return ",".join(self.columns)

    @property
    def settings(self) -> dict[str, str]:
        tokenizer = self.tokenizer
        hashes = {"hash": tokenizer.identity, "vocabulary": tokenizer.vocabulary}
        return {"tokenizer": tokenizer.name, **hashes, "column": self.column}

    @property
    def identity(self) -> object:
        return self.tokenizer.identity, self.column

    def apply(self, rows: Iterator[Row], log: Log) -> Iterator[Row]:
        if os.getpid() != self.driver:  # There is a worker for each core already.
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        for group in _in_groups((row, value) for row in rows if (value := self._value(row, log)) is not None):
            texts = [value for _, value in group if isinstance(value, str)]
            encoded = iter(self.tokenizer.encode(texts) if texts else ())
            for (number, sample), value in group:
                tokens = {INPUT_IDS: next(encoded)} if isinstance(value, str) else self._chat((number, sample), log)
                if tokens:
                    log.counts["documents"] += 1
                    log.counts["tokens"] += len(tokens[INPUT_IDS])
                    yield number, {name: each for name, each in sample.items() if name != self.column} | tokens

    def _value(self, row: Row, log: Log) -> str | list[Any] | None:
        """The text or the messages, or None for a bad sample that is left out."""
        sample = row[1]
        value = sample.get(self.column)
        try:
            if isinstance(value, bytes):
                return value.decode()
            if isinstance(value, str) and not value.isascii():
                value.encode()
        except UnicodeError:
            log.bad_sample(row, f"its {self.column!r} is not valid Unicode")
            return None
        if isinstance(value, str | list):
            return value
        if self.column in sample:
            log.bad_sample(row, f"its {self.column!r} is {value!r:.40}, which is neither text nor a list of messages")
        else:
            log.bad_sample(row, f"it has no {self.column!r}, and --text-column can name one of {list(sample)!r:.200}")
        return None

    def _chat(self, row: Row, log: Log) -> dict[str, Any] | None:
        messages = row[1][self.column]
        if messages and isinstance(messages[0], dict) and not self.tokenizer.has_chat_template:
            raise BadInput(
                f"{log.file}: {self.column!r} holds chats, but the tokenizer {self.tokenizer.name} has no chat "
                "template. Use the tokenizer of a chat model, or turn the messages into text with --map."
            )
        try:
            ids, mask = encode_chat(self.tokenizer.whole, messages, row[1].get("tools"))
        except BadChat as fault:
            log.bad_sample(row, str(fault))
            return None
        return {INPUT_IDS: ids, LOSS_MASK: mask}


def _in_groups(pairs: Iterator[tuple[Row, Any]]) -> Iterator[list[tuple[Row, Any]]]:
    while True:
        group, size = [], 0
        for pair in itertools.islice(pairs, _TEXTS_AT_ONCE):
            group.append(pair)
            if (size := size + len(pair[1])) >= _CHARACTERS_AT_ONCE:
                break
        if not group:
            return
        yield group
