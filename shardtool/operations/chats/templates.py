"""A tokenizer's chat template, and its habits, which are learnt by giving it small chats."""

import contextlib
import datetime
import functools
import json
import re
from dataclasses import dataclass, replace
from typing import Any

from shardtool.core.errors import BadInput
from shardtool.operations.chats.messages import REASONING_FIELDS, BadChat, Chat, Message, forms, is_answer, last_turn
from shardtool.operations.chats.tracing import Trace
from shardtool.operations.tokenizer import shared_length

_TAG = r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]"
_SANITIZE = "sanitize_control_tokens"
_TODAY = datetime.datetime(2024, 7, 26)  # the day that Llama's templates give when they have no clock
_DATE_CODES = [f"%{code}" for code in (*"aAbBdeFHIjmMpSTuwyYzZ", "-d", "-m")]

_USER, _SYSTEM, _ANSWER = ({"role": role, "content": "x"} for role in ("user", "system", "assistant"))
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "x"}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "x", "parameters": _PARAMETERS}}
_FUNCTION = {"name": "f", "arguments": {"a": "x"}}
_CALLS = [{"id": digit * 9, "type": "function", "function": _FUNCTION} for digit in "12"]
_CALL, _TWO_CALLS = (_ANSWER | {"content": "", "tool_calls": _CALLS[:count]} for count in (1, 2))
_RESPONSE = {"role": "tool", "content": "x", "name": "f", "tool_call_id": "1" * 9}


@dataclass(frozen=True)
class Habits:
    prompts: dict[str, str]  # for a role, what follows its words when the model is asked to answer
    header: str  # the part of the user's prompt that opens the answer
    stops: re.Pattern[str]  # the tokens that end a turn
    false_stop: str | None  # the one among them at which generation goes on
    after_answer: str  # the stop token to add to a chat whose last answer has none
    after_call: str


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    source: str | None  # Mistral's backend has code in its place.
    options: str  # as JSON
    has_tools: bool
    # The text is read back from the ids, because encoding it would not give the ids that the tokenizer means.
    is_decoded: bool
    # Some templates drop the reasoning for tool calls once an answer follows. The chat is then written in two pieces:
    # the prompt for the last message, and that message.
    is_in_pieces: bool = False

    @classmethod
    def of(cls, tokenizer: Any, chat: Chat) -> "Template":
        options, has_tools = json.dumps(chat.options), bool(chat.tools)
        if not tokenizer.chat_template:
            return cls(_taking_any_chat(tokenizer), None, options, has_tools, is_decoded=True)
        try:
            source = tokenizer.get_chat_template(tools=chat.tools)
        except ValueError:
            raise BadChat("the tokenizer has several chat templates, and none is named 'default'") from None
        return cls(tokenizer, source, options, has_tools, is_decoded=_is_sanitized(tokenizer, chat))

    def render(self, messages: list[Message], tools: Any, prompts: bool = False) -> str:
        if self.is_decoded:
            return self.decode(self.ids(messages, tools, prompts))
        return str(self._written(messages, tools, prompts, tokenize=False))

    def ids(self, messages: list[Message], tools: Any, prompts: bool = False) -> list[int]:
        return list(self._written(messages, tools, prompts, tokenize=True))

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def trace(self, messages: list[Message], avoided: str = "") -> Trace:
        return Trace(messages, _tags(self.source or ""), avoided)

    @property
    def controls(self) -> re.Pattern[str]:
        """What is a control token, or looks like one."""
        return _controls(self.tokenizer)

    @property
    def habits(self) -> Habits:
        return _habits(replace(self, is_in_pieces=False) if self.is_in_pieces else self)

    def _written(self, messages: list[Message], tools: Any, prompts: bool, tokenize: bool) -> Any:
        apply = functools.partial(self._applied, tools=tools, tokenize=tokenize)
        if prompts or not self.is_in_pieces:
            return apply(messages, prompts=prompts)
        *earlier, last = messages[(start := last_turn(messages)) :]
        bare = messages[:start] + [_without_words(each) if is_answer(each) else each for each in earlier]
        prompt, whole = apply(bare, prompts=True), apply([*bare, last], prompts=False)
        if whole[: len(prompt)] != prompt:
            raise BadChat("the chat template does not write its last answer after the prompt for that")
        return apply(messages[:-1], prompts=True) + whole[len(prompt) :]

    def _applied(self, messages: list[Message], tools: Any, prompts: bool, tokenize: bool) -> Any:
        source = {"chat_template": _without_clock(self.source)} if self.source else {}
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=prompts,
                tokenize=tokenize,
                return_dict=False,
                **source,
                **json.loads(self.options),
            )
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadChat(f"the chat template refuses it ({error!s:.200})") from None


def _without_words(answer: Message) -> Message:
    return {name: value for name, value in answer.items() if name not in REASONING_FIELDS} | {"content": ""}


def _is_sanitized(tokenizer: Any, chat: Chat) -> bool:
    """Whether the chat's own words hold control tokens that are to be encoded as text."""
    usual = getattr(tokenizer, _SANITIZE, tokenizer.init_kwargs.get(_SANITIZE))
    if not (chat.options.get(_SANITIZE, usual) and _added_tokens(tokenizer).search(chat.as_json.replace('\\"', '"'))):
        return False
    if not hasattr(tokenizer, _SANITIZE):
        raise BadInput(f"A chat needs {_SANITIZE}, which this transformers lacks. Run: pip install -U transformers")
    return True


@functools.lru_cache(1)
def _taking_any_chat(mistrals: Any) -> Any:
    """Mistral's tokenizer in the mode that takes both prompts and whole chats. Its usual modes take only one."""
    try:
        return type(mistrals)(mistrals.tokenizer.instruct_tokenizer.tokenizer.file_path, mode="agnostic")
    except ValueError:
        raise BadInput("Chats need a newer Mistral backend. Run: pip install -U transformers mistral-common") from None


@functools.lru_cache(1)
def _added_tokens(tokenizer: Any) -> re.Pattern[str]:
    tokens = tokenizer.get_added_vocab() if tokenizer.chat_template else tokenizer.all_special_tokens
    longest_first = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


@functools.lru_cache(1)
def _controls(tokenizer: Any) -> re.Pattern[str]:
    return re.compile(f"{_added_tokens(tokenizer).pattern}|{_TAG}")


@functools.lru_cache(8)
def _tags(source: str) -> re.Pattern[str]:
    """The tags that the template names, and switches such as /no_think."""
    tags = sorted(set(re.findall(rf"{_TAG}|(?<=['\"])/\w+(?=['\"])", source)), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, tags)) or '(?!)'})")


@functools.lru_cache(8)
def _without_clock(source: str) -> str:
    """transformers hands a template no function of ours, so a macro hides its clock."""
    if "strftime_now" not in source:
        return source
    filters = "".join(f"|replace('{code}', '{_TODAY.strftime(code)}')" for code in _DATE_CODES)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


@functools.lru_cache(64)
def _habits(template: Template) -> Habits:
    after = functools.partial(_after, template)
    prompts = {"user": after([_USER], 0, prompts=True), "tool": after([_USER, _CALL, _RESPONSE], 2, prompts=True)}
    header = prompts["user"][shared_length(prompts["user"], after([_USER], 0)) :]
    tokens, end = template.controls.findall, template.tokenizer.eos_token or ""
    last, earlier = after([_USER, _ANSWER], 1).rstrip(), after([_USER, _ANSWER, _USER, _ANSWER], 1)
    shared = tokens(last[: shared_length(last, earlier)])
    if end in shared:
        stops = [end]
    elif shared and (header or earlier.startswith(last)):
        stops = shared[-1:]
    else:  # The last turn has an ending of its own, or none, or is followed by a header unasked.
        stops = tokens(last)[:1] + tokens(earlier)[:1]
    after_answer = after_call = stops[0] if stops else end
    called, false_stop = tokens(after([_USER, _CALL], 1)), None
    if not tokens(last):  # A turn ends only with the token that opens the next.
        instructed = tokens(after([_USER, _ANSWER, _SYSTEM], 1))[:1]
        false_stop = next((token for token in instructed if token not in (*stops, end)), None)
        answered = tokens(after([_USER, _CALL, _RESPONSE, _ANSWER], 1))
        after_call = next(iter(answered[len(called) :]), after_answer)
    elif called and set(stops).isdisjoint(called + tokens(after([_USER, _TWO_CALLS], 1))):
        after_call = called[-1]
    endings = "|".join(re.escape(token) for token in (*stops, false_stop, after_call, end) if token)
    return Habits(prompts, header, re.compile(endings or "(?!)"), false_stop, after_answer, after_call)


def _after(template: Template, chat: list[Message], message: int, prompts: bool = False) -> str:
    """What the template writes between the words of that message and the next words, if it takes the chat."""
    tools = [_TOOL] if template.has_tools else None
    for form in forms(chat):
        with contextlib.suppress(BadChat):
            trace = template.trace(form)
            text, places = trace.checked(template.render(trace.messages, tools, prompts))
            start = max(place.stop for place in places if place.words.message == message)
            return text[start : next((place.start for place in places if place.start >= start), None)]
    return ""
