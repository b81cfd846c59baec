"""Tokenizing a conversation, and finding the assistant's turns in it."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtool.steps.tokenizer import Tokens

Message = dict[str, Any]
Render = Callable[..., str]

_GENERATION_MARK = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_IN = "\ue000"  # a character that no template holds


class BadChat(Exception):
    """The message is the reason why the sample is bad."""


def encode_chat(tokenizer: Any, given: list[Any], tools: Any) -> tuple[Tokens, NDArray[np.bool_]]:
    """The ids that the chat template gives, and which of them the assistant wrote."""
    messages = list(map(_message, given))
    turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    if not turns:
        raise BadChat("it has no message with the role 'assistant', and so nothing to train on")

    def templated(messages: list[Message], **options: Any) -> Any:
        try:
            return tokenizer.apply_chat_template(messages, tools=tools or None, **options)
        except ImportError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadChat(f"the chat template refuses it ({error!s:.200})") from None

    def render(messages: list[Message], prompts: bool = False) -> str:
        return str(templated(messages, tokenize=False, add_generation_prompt=prompts))

    if tokenizer.is_fast and _GENERATION_MARK.search(tokenizer.get_chat_template(tools=tools or None)):
        marked = templated(messages, return_dict=True, return_assistant_tokens_mask=True)
        return np.array(marked["input_ids"], np.int32), np.array(marked["assistant_masks"], np.bool_)
    text = render(messages)
    spans = [_appended(text, messages, n, render) or _replaced(text, messages, n, render, tokenizer) for n in turns]
    return _masked(tokenizer, text, spans)


def _message(given: Any) -> Message:
    """A table gives each message the fields of all others as nulls, which a template would take for present."""
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise BadChat(f"{given!r:.60} is no message with a 'role' and a 'content', which --map could make of it")
    return {name: value for name, value in given.items() if value is not None}


def _appended(text: str, messages: list[Message], turn: int, render: Render) -> tuple[int, int] | None:
    """What the turn adds to the prompt for it, if the template writes each turn the same way whatever follows."""
    try:
        before, after = render(messages[:turn], prompts=True), render(messages[: turn + 1])
    except BadChat:
        return None
    return (len(before), len(after)) if text.startswith(after) and after.startswith(before) else None


def _replaced(text: str, messages: list[Message], turn: int, render: Render, tokenizer: Any) -> tuple[int, int]:
    """What changes when the turn says something else, and the special token that ends it."""
    other = render([*messages[:turn], {"role": "assistant", "content": _STAND_IN}, *messages[turn + 1 :]])
    if other == text:
        raise BadChat(f"the chat template leaves out message {turn}, which is the assistant's")
    start = _shared_start(text, other)
    stop = len(text) - _shared_start(text[start:][::-1], other[start:][::-1])
    endings = "|".join(map(re.escape, sorted(tokenizer.get_added_vocab(), key=len, reverse=True)))
    ending = re.compile(rf"\s*(?:{endings})").match(text, stop)
    return start, ending.end() if ending else stop


def _shared_start(one: str, other: str) -> int:
    differences = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _masked(tokenizer: Any, text: str, spans: list[tuple[int, int]]) -> tuple[Tokens, NDArray[np.bool_]]:
    def encode(part: str, **options: Any) -> Any:
        return tokenizer(part, add_special_tokens=False, verbose=False, **options)

    encoded = encode(text, return_offsets_mapping=tokenizer.is_fast)
    ids = np.array(encoded["input_ids"], np.int32)
    mask = np.zeros(len(ids), np.bool_)
    for start, stop in spans:
        if tokenizer.is_fast:
            firsts, lasts = np.array(encoded["offset_mapping"]).T
            mask |= (lasts > start) & ((firsts < stop) | (lasts <= stop))
        else:
            mask[len(encode(text[:start])["input_ids"]) : len(encode(text[:stop])["input_ids"])] = True
    return ids, mask
