"""Tokenizing a chat, and finding the assistant's turns in it.

A turn runs from the end of the prompt that the model would be given for it, to the token that stops generation.
"""

import bisect
import contextlib
import difflib
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtool.operations.chats.messages import BadChat, Chat, Message, forms, is_media, last_turn, parts_of
from shardtool.operations.chats.templates import Template
from shardtool.operations.chats.tracing import FoundWords, Trace
from shardtool.operations.token_lists import Tokens
from shardtool.operations.tokenizer import shared_length

Span = tuple[int, int]


def encode_chat(tokenizer: Any, chat: Chat) -> tuple[Tokens, NDArray[np.bool_]]:
    """The ids that the chat template gives, and which of them the assistant wrote."""
    template, messages, text, spans, ending = _rendered(Template.of(tokenizer, chat), chat)
    _check_tools(template, chat, messages, text)
    if template.is_decoded:
        ids, mask = _by_decoding(template, template.ids(messages, chat.tools), ending, spans)
    else:
        ids, mask = _by_encoding(tokenizer, text + ending, spans)
    if not mask.any():
        raise BadChat("the chat template leaves out its answers, and so it has nothing to train on")
    return np.array(ids, np.int32), mask


def _rendered(usual: Template, chat: Chat) -> tuple[Template, list[Message], str, list[Span], str]:
    """The first way and form that keep the chat whole, its text, its turns, and any stop token to add."""
    faults, has_several_answers = [], last_turn(chat.messages) < chat.trained[-1]
    ways = [usual, replace(usual, is_in_pieces=True)] if has_several_answers else [usual]
    for messages, template in ((form, way) for form in forms(chat.messages) for way in ways):
        try:
            trace = template.trace(messages, chat.as_json)
            traced, places = trace.checked(template.render(trace.messages, chat.tools), chat.last_answer)
            text = template.render(messages, chat.tools)
            for what, others in _without_each_wordless(messages, places):
                if template.render(others, chat.tools) == text:
                    raise BadChat(f"the chat template loses {what}", progress=len(places))
            spans, ending = _Turns(template, chat, trace, traced, places).spans()
            if traced != text:
                spans = _moved(spans, places, traced + ending, text + ending)
            return template, messages, text, spans, ending
        except BadChat as fault:
            faults.append(fault)
    # The form that the template comes closest to taking tells best what is wrong.
    raise max(faults, key=lambda fault: fault.progress)


def _check_tools(template: Template, chat: Chat, messages: list[Message], text: str) -> None:
    """A model that is trained to call tools that it was not shown learns to make them up."""
    for tool in chat.unlisted_tools() if chat.tools else ():
        if tool.get("description") and str(tool["description"]) in text:
            continue
        without_tools = None
        with contextlib.suppress(BadChat):  # Some templates cannot do without them.
            without_tools = template.render(messages, None)
        if without_tools == text:
            raise BadChat(
                f"it calls the tool {tool['name']!r:.40}, but the chat template loses its 'tools'. Use a template "
                "that keeps them, or with --map list them in the system prompt or drop the column"
            )


def _without_each_wordless(messages: list[Message], places: list[FoundWords]) -> Iterator[tuple[str, list[Message]]]:
    """The chat without each image or number in turn. Those have no words to trace, so the text must then differ."""
    worded = {place.words.message for place in places}
    for number, message in enumerate(messages):
        parts = parts_of(message)
        lesser: list[tuple[str, Any]] = [
            (f"{part['type']!r:.30} part", [other for other in parts if other is not part])
            for part in filter(is_media, parts)
        ]
        if number not in worded and not parts and not isinstance(message.get("content") or "", str):
            lesser.append(("content", ""))
        for what, content in lesser:
            others = [*messages[:number], message | {"content": content}, *messages[number + 1 :]]
            yield f"the {what} of message {number}", others


@dataclass(frozen=True)
class _Turns:
    template: Template
    chat: Chat
    trace: Trace
    text: str
    places: list[FoundWords]

    def spans(self) -> tuple[list[Span], str]:
        """The turns in the text, and the stop token that must be added to it if the last one lacks that."""
        spans, ending = [], ""
        for turn in self.chat.trained:
            for first, beyond in self._runs(turn):
                start = self._start(turn, first)
                stop = self._stop(start, first, beyond)
                if stop is None:
                    ending = self._ending(turn)
                    stop = len(self.text) + len(ending)
                spans.append((start, stop))
        return spans, ending

    def _runs(self, turn: int) -> list[Span]:
        """The turn's ranges of `places`. A template may put a tool's response in the middle of a turn."""
        runs: list[Span] = []
        for number, place in enumerate(self.places):
            if place.words.message == turn and place.words.is_assistants:
                goes_on = runs and runs[-1][1] == number and not self._ends_call(self.places[number - 1], place)
                runs.append((runs.pop()[0] if goes_on else number, number + 1))
        if runs:
            return runs
        earlier = max((n + 1 for n, place in enumerate(self.places) if place.words.message < turn), default=0)
        return [(earlier, earlier)]

    def _ends_call(self, place: FoundWords, following: FoundWords) -> bool:
        """Whether a stop token parts a tool call from the text after it. The response between may have no words."""
        is_last_call = place.words.kind in ("tool call", "arguments") and following.words.kind in ("text", "reasoning")
        return is_last_call and bool(self.template.habits.stops.search(self.text, place.stop, following.start))

    def _start(self, turn: int, first: int) -> int:
        before = self.places[first - 1] if first else None
        floor, header = before.stop if before else 0, self.template.habits.header
        if before and before.words.message == turn:  # The turn goes on after a tool's response.
            return self._start_of(first)
        gap = self.text[floor : self._start_of(first)]
        try:
            start = _prompted(gap, self._prompt(turn, before, gap), self.template.controls)
        except BadChat:  # Few templates give a prompt for a chat in which the user has yet to speak.
            start = gap.rindex(header) if header in gap else len(gap)
        return floor + start + (len(header) if gap.startswith(header, start) else 0)

    def _prompt(self, turn: int, before: FoundWords | None, gap: str) -> str:
        """What would follow the words `before` if the model were asked for this turn."""
        if before and before.words.message == turn - 1 and not self.trace.has_switches:
            usual = self.template.habits.prompts.get(self.chat.messages[turn - 1]["role"])
            if usual and gap.startswith(usual):
                return usual
        known = self.trace.messages[: max(turn, before.words.message + 1 if before else 0)]
        text, places = self.trace.find(self.template.render(known, self.chat.tools, prompts=True))
        start = max((place.stop for place in places if before and place.number == before.number), default=0)
        return text[start : next((place.start for place in places if place.start >= start), None)]

    def _stop(self, start: int, first: int, beyond: int) -> int | None:
        if beyond > first:
            last = self.places[beyond - 1]
            start = last.stop + (len(last.words.rest) if self.text.startswith(last.words.rest, last.stop) else 0)
        if stop := self.template.habits.stops.search(self.text, start, self._start_of(beyond)):
            return None if stop[0] == self.template.habits.false_stop else stop.end()
        is_joined_to_next_answer = beyond < len(self.places) and self.places[beyond].words.is_assistants
        return start if is_joined_to_next_answer else None

    def _ending(self, turn: int) -> str:
        habits = self.template.habits
        ending = habits.after_call if "tool_calls" in self.chat.messages[turn] else habits.after_answer
        if turn + 1 < len(self.chat.messages) or not ending:
            raise BadChat(
                f"the chat template puts no token that stops generation after message {turn}, so it needs a template "
                "that ends each answer with the eos_token, or the weight 0 for that message",
                progress=len(self.places),
            )
        return ending

    def _start_of(self, place: int) -> int:
        return self.places[place].start if place < len(self.places) else len(self.text)


@functools.lru_cache(256)
def _prompted(gap: str, prompt: str, controls: re.Pattern[str]) -> int:
    """How much of the text before an answer's words is prompt. That may open a <think> which the answer lacks."""
    if gap.startswith(prompt):
        return len(prompt)
    match = difflib.SequenceMatcher(None, gap, prompt, autojunk=False).find_longest_match()
    end = match.a + match.size
    return next((token.start() for token in controls.finditer(gap) if token.start() < end < token.end()), end)


def _moved(spans: list[Span], places: list[FoundWords], traced: str, text: str) -> list[Span]:
    """Carry the spans over from the traced text to the real one.

    The two differ if the marks change what the template does, as when it parses a tool's response that is JSON.
    """
    old, new = (re.findall(r"\w+ ?|\W", each) for each in (traced, text))
    olds, news = ([0, *itertools.accumulate(map(len, pieces))] for pieces in (old, new))
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=len(old) > 1000).get_matching_blocks()
    alike = [(olds[a], olds[a + size], news[b] - olds[a]) for a, b, size in blocks if size]

    def shift(start: int, stop: int) -> int:
        for first, beyond, distance in alike:
            if first < stop and start < beyond:
                return distance
        raise BadChat(f"the chat template rewrites it near {traced[start : start + 40]!r}, which hides its turns")

    for place in places:
        shift(place.start, place.stop)
    return [(start + shift(start - 1, start), stop + shift(stop - 1, stop)) for start, stop in spans]


def _by_encoding(tokenizer: Any, text: str, spans: list[Span]) -> tuple[list[int], NDArray[np.bool_]]:
    def encode(part: str, **options: Any) -> Any:
        return tokenizer(part, add_special_tokens=False, verbose=False, **options)

    encoded = encode(text, return_offsets_mapping=tokenizer.is_fast)
    ids = encoded["input_ids"]
    mask = np.zeros(len(ids), np.bool_)
    for start, stop in spans:
        if tokenizer.is_fast:
            offsets = encoded["offset_mapping"]
            first = bisect.bisect_right(offsets, start, key=lambda pair: pair[1])
            begin, end = offsets[min(first, len(ids) - 1)]
            if text[begin:start].strip() and not text[start:end].strip():
                first += 1  # The prompt's last token has swallowed the whitespace after it.
            mask[first : bisect.bisect_left(offsets, stop, key=lambda pair: pair[0])] = True
        else:
            mask[shared_length(ids, encode(text[:start])["input_ids"]) : len(encode(text[:stop])["input_ids"])] = True
    return ids, mask


def _by_decoding(
    template: Template, ids: list[int], ending: str, spans: list[Span]
) -> tuple[list[int], NDArray[np.bool_]]:
    def length(count: int) -> int:
        return len(template.decode(ids[:count]))

    ids += template.tokenizer.encode(ending, add_special_tokens=False)
    mask, counts = np.zeros(len(ids), np.bool_), range(len(ids) + 1)
    for start, stop in spans:
        mask[bisect.bisect_right(counts, start, key=length) - 1 : bisect.bisect_left(counts, stop, key=length)] = True
    return ids, mask
