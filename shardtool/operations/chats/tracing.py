"""Finding where a template puts the words of each message.

A template is a program, and may move, escape or drop what it is given. So each stretch of words is put between two
numbered marks, and the marks are looked for in the result. They are letters and digits, which no escaping changes.
"""

import functools
import re
from collections.abc import Container
from typing import Any, Literal, NamedTuple

from shardtool.operations.chats.messages import REASONING_FIELDS, BadChat, Message, is_answer, parts_of, with_functions

Kind = Literal["text", "reasoning", "tool call", "arguments", "tool's response"]

# Reasoning within an answer's text comes first. Anywhere else its tags are only being spoken of.
_THOUGHT = re.compile(
    r"""
    \s* [<\[] \|? ([\w:]*(?:think|thought|reason|channel)\w*) [>\]]  # <think>, [THINK] or <|channel>
    .*? [<\[] (/\1 | \1\|) [>\]]  # </think>, [/THINK] or <channel|>
    | ((?!<think>).)*? \n</think>\n  # The prompt had the opening tag.
    """,
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)


class Words(NamedTuple):
    message: int
    kind: Kind
    is_assistants: bool
    text: str
    rest: str  # the tags with which the whole text ends, if these are its last words


class FoundWords(NamedTuple):
    start: int
    stop: int
    number: int
    words: Words


class Trace:
    def __init__(self, messages: list[Message], tags: re.Pattern[str], avoided: str = "") -> None:
        """Templates cut a text at their `tags`, such as </think>, so those stay outside the marks."""
        self._tags, self._sign, self._avoided = tags, "qxz", avoided
        while self._sign in avoided:
            self._sign += "z"
        self._words: list[Words] = []
        self._objects: list[str] = []  # each call's arguments, as Python prints them
        self.has_switches = False  # whether a prompt holds one of the tags, which may change the template's habits
        self.messages = [self._marked_message(number, message) for number, message in enumerate(messages)]

    def find(self, marked: str) -> tuple[str, list[FoundWords]]:
        """The text without the marks, and the words in it in order."""
        pieces = re.split(rf"{self._sign}(\d+)j", marked)
        places, starts, seen, length = [], {}, set(), 0
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
            length += len(piece)
            number, is_closing = divmod(int(mark), 2)
            if not is_closing:
                starts[number] = length
            elif number in starts and number not in seen:
                words = self._words[number]
                places.append(FoundWords(starts[number], length, number, words))
                if words.is_assistants:  # A tool's response may repeat the name that the assistant called.
                    seen.add(number)
        return "".join(pieces[::2]), places

    def checked(self, marked: str, last_answer: Container[int] = ()) -> tuple[str, list[FoundWords]]:
        """As `find`, if nothing is lost. Models never see their earlier reasoning, so that may go."""
        if self._decoy in marked:
            raise BadChat("the chat template writes out a list of parts as it is, brackets and all")
        if any(each in marked and each not in self._avoided for each in self._objects):
            raise BadChat("the chat template writes out a tool call's arguments as Python, and not as JSON")
        text, places = self.find(marked)
        kept = {
            place.number
            for place in places
            if place.words.kind != "arguments" or text[place.start : place.stop] == place.words.text
        }
        for number, words in enumerate(self._words):
            if number not in kept and (words.kind != "reasoning" or words.message in last_answer):
                raise BadChat(
                    f"the chat template loses the {words.kind} {words.text[:40]!r} of message {words.message}, which "
                    "another template may keep",
                    progress=len(kept),
                )
        return text, places

    @property
    def _decoy(self) -> str:
        return f"{self._sign}j"

    def _marked_message(self, number: int, message: Message) -> Message:
        mark = functools.partial(self._marked, number, is_answer(message))

        def marked_part(part: dict[str, Any]) -> dict[str, Any]:
            kind: Kind = "reasoning" if part["type"] in REASONING_FIELDS else "text"
            texts = {name: mark(kind, part[name]) for name in ("text", "thinking") if name in part}
            return part | texts | {"id": self._decoy}

        def marked_function(function: dict[str, Any]) -> dict[str, Any]:
            name, arguments = mark("tool call", function["name"]), function["arguments"]
            kind: Kind = "arguments" if isinstance(arguments, str) else "tool call"
            arguments = mark(kind, arguments)
            if arguments and isinstance(arguments, dict):
                self._objects.append(str(arguments))
            return function | {"name": name, "arguments": arguments}

        marked = dict(with_functions(message, marked_function))
        if reasoning := message.get("reasoning"):
            marked |= dict.fromkeys(REASONING_FIELDS, mark("reasoning", reasoning))
        if "content" in message:
            marked["content"] = list(map(marked_part, parts_of(message))) or mark("text", message["content"])
        if "function_calls" in message:  # OLMo's are one text.
            marked["function_calls"] = mark("tool call", message["function_calls"])
        if "tool_responses" in message:  # Gemma keeps them in the assistant's message.
            marked["tool_responses"] = self._marked(number, False, "tool's response", message["tool_responses"])
        return marked

    def _marked(self, message: int, is_assistants: bool, kind: Kind, value: Any) -> Any:
        if isinstance(value, list):
            return [self._marked(message, is_assistants, kind, item) for item in value]
        if isinstance(value, dict):
            return {
                name: item if name in ("type", "name") else self._marked(message, is_assistants, kind, item)
                for name, item in value.items()
            }
        if not isinstance(value, str):
            return value
        pieces = self._tags.split(value) if kind in ("text", "reasoning") else [value]
        self.has_switches |= len(pieces) > 1 and not is_assistants
        worded = [place for place in range(0, len(pieces), 2) if pieces[place].strip()]
        thought = _THOUGHT.match(value) if is_assistants and len(pieces) > 1 else None
        thought_pieces = len(self._tags.split(thought[0])) - 1 if thought else 0
        for place in worded:
            before, text, after = pieces[place].partition(pieces[place].strip())
            rest = (after + "".join(pieces[place + 1 :])).rstrip() if place == worded[-1] else ""
            opening = 2 * len(self._words)
            own_kind = "reasoning" if place < thought_pieces else kind
            self._words.append(Words(message, own_kind, is_assistants, text, rest))
            pieces[place] = f"{before}{self._sign}{opening}j{text}{self._sign}{opening + 1}j{after}"
        return "".join(pieces)
