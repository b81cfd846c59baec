"""A chat as a row holds it, and the other forms in which a template may want the same chat."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shardtool.operations.log import BadSample

Message = dict[str, Any]

TOOLS, OPTIONS = "tools", "chat_template_kwargs"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_SAYING_FIELDS = ("content", "tool_calls", "function_calls", "tool_responses", *REASONING_FIELDS)
_PART_TYPES = "text|image|audio|video"
_OPENING_ROLES = ("system", "developer", "user", "human")
_ANSWERING_ROLES = ("assistant", "gpt")
_FIRST_MESSAGE = re.compile(r"""\[\s*\{\s*(["']content["'].*?)?["']role["']:\s*["'](system|user|assistant)\b""")


class BadChat(BadSample):
    def __init__(self, reason: str, progress: int = 0) -> None:
        super().__init__(reason)
        self.progress = progress  # how many stretches of words the template kept


@dataclass(frozen=True)
class Chat:
    messages: list[Message]  # up to the last trained answer, because later ones teach nothing
    trained: list[int]  # the numbers of the messages to train on
    tools: list[Any] | None
    options: dict[str, Any]  # for the template
    as_json: str  # all of it, to search in

    @classmethod
    def of(cls, prompt: list[Any], completion: list[Any], row: Mapping[str, Any]) -> "Chat":
        messages = list(map(_message, prompt + completion))
        weights = {number: each.pop("weight", 1) for number, each in enumerate(messages) if is_answer(each)}
        for number, weight in weights.items():
            if weight not in (0, 1):
                raise BadChat(f"message {number} has the weight {weight!r:.20}, which can only be 0 or 1")
        answers = [number for number in weights if number >= len(prompt)]
        if not answers:
            whose = "its completion" if prompt else "it"
            raise BadChat(f"{whose} has no message with the role 'assistant', and so nothing to train on")
        if not (trained := [number for number in answers if weights[number]]):
            raise BadChat("each of its answers has the weight 0, and so it has nothing to train on")
        options = dict(_column(row, OPTIONS, dict))
        tools = list(map(_parsed, _column(options, TOOLS, list) or _column(row, TOOLS, list)))
        options.pop(TOOLS, None)
        if _has_foreign_nulls(prompt + completion, tools):
            messages, tools, options = _without_nulls([messages, tools, options])
        messages = [with_functions(each, _with_parsed_arguments) for each in messages[: trained[-1] + 1]]
        return cls(messages, trained, tools or None, options, _as_json([messages, tools, options]))

    @property
    def last_answer(self) -> list[int]:
        """The trained messages since the user last spoke. There are several if it calls tools on its way."""
        start = last_turn(self.messages)
        return [number for number in self.trained if number >= start]

    def unlisted_tools(self) -> Iterator[dict[str, Any]]:
        """The tools that the assistant calls, even if only in its text, although no prompt tells it of them."""

        def said(*roles: str) -> str:
            return " ".join(
                str(each.get(name, "")) for each in self.messages if each["role"] in roles for name in fields
            )

        fields = "content", "tool_calls", "function_calls"
        answers, instructions, questions = said("assistant"), said("system", "developer"), said("user")
        for tool in (function_of(each) for each in self.tools or () if isinstance(each, dict)):
            if isinstance(name := tool.get("name"), str) and name in answers:
                word = re.escape(name)
                as_code = rf"""["'=>]{word}["'<>]|\b{word}\("""  # A name such as `search` is also a plain word.
                is_listed = re.search(rf"\b{word}\b", instructions) or re.search(as_code, questions)
                if re.search(as_code, answers) and not is_listed:
                    yield tool


def messages_in(text: str, column: str, is_completion: bool) -> list[Any] | None:
    """None unless the text is the JSON of a chat. A prompt may quote a chat, and an answer may be the JSON of one."""
    try:
        messages, end = json.JSONDecoder().raw_decode(text := text.strip())
    except (ValueError, RecursionError):
        if _FIRST_MESSAGE.match(text):
            advice = "If Python printed it, use ast.literal_eval in --map"
            raise BadChat(f"its {column!r} has messages but is not JSON. {advice}") from None
        return None
    first = _parsed(messages[0])
    if end < len(text) or not isinstance(first, dict) or first.keys().isdisjoint((*_SAYING_FIELDS, "value")):
        return None
    roles = _ANSWERING_ROLES if is_completion else _OPENING_ROLES + _ANSWERING_ROLES
    return list(messages) if first.get("role", first.get("from")) in roles else None


def last_turn(messages: list[Message]) -> int:
    """The number of the message after the user's last."""
    return max((number + 1 for number, each in enumerate(messages) if each["role"] == "user"), default=0)


def is_answer(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def parts_of(message: Message) -> list[dict[str, Any]]:
    """Empty unless the content is a list of parts. A tool may also respond with a list of any records."""
    content = message.get("content")
    kinds = _PART_TYPES if message["role"] == "tool" else ""
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        return content if all(re.search(kinds, str(part["type"])) for part in content) else []
    return []


def is_media(part: dict[str, Any]) -> bool:
    return not isinstance(part.get("text", part.get("thinking")), str | list)


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call of one may be wrapped, as OpenAI's are."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def with_functions(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    calls = [
        change(call) if function_of(call) is call else call | {"function": change(call["function"])}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def forms(messages: list[Message]) -> Iterator[list[Message]]:
    """The messages as given, and then the same words in each other form that a template may want."""
    yield messages
    seen = [messages]
    for with_content in dict, _with_text, _with_one_part, _without_empty_content:
        for with_arguments in dict, _with_arguments_as_text:
            form = [with_functions(with_content(message), with_arguments) for message in messages]
            if form not in seen:
                seen.append(form)
                yield form


def _message(given: Any) -> Message:
    """A table gives each message the fields of all others as nulls, which a template would take for present."""
    given = _parsed(given)
    fields = given.items() if isinstance(given, dict) else ()
    message = {name: value for name, value in fields if value is not None}
    if "function_call" in message:
        raise BadChat("it has a 'function_call', which --map must make an item of 'tool_calls'")
    if calls := _parsed(message.pop("tool_calls", None)):
        message["tool_calls"] = calls = list(map(_parsed, calls if isinstance(calls, list) else [calls]))
        if not all(isinstance(call, dict) and isinstance(function_of(call).get("name"), str) for call in calls):
            raise BadChat(f"the tool calls {calls!r:.60} do not each have a 'name'")
    if not isinstance(message.get("role"), str) or message.keys().isdisjoint(_SAYING_FIELDS):
        raise BadChat(f"{given!r:.60} is no message with a 'role' and a 'content', which --map could make of it")
    content = message.get("content", "")
    if parts_of(message):
        message["content"] = _without_nulls(content)
    elif message["role"] != "tool" and not isinstance(content, str):
        pieces = content if isinstance(content, list) else [content]
        if not all(isinstance(piece, str | int | float) for piece in pieces):
            raise BadChat(f"the content {content!r:.60} is neither text nor a list of parts that each have a 'type'")
        message["content"] = "".join(map(str, pieces))
    return _with_reasoning(message, next((message[name] for name in REASONING_FIELDS if message.get(name)), None))


def _with_reasoning(message: Message, reasoning: Any) -> Message:
    """The reasoning goes under all of its names, since each template reads only one."""
    return message | dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else message


def _with_text(message: Message) -> Message:
    content = message.get("content", "")
    if not (parts := parts_of(message)):
        return message | {"content": content if isinstance(content, str) else _as_json(content)}
    said, thought = "", ""
    for part in parts:
        if not isinstance(text := part.get("text", part.get("thinking")), str):
            return message
        if part["type"] in REASONING_FIELDS:
            thought += text
        else:
            said += text
    return _with_reasoning(message | {"content": said}, f"{message.get('reasoning', '')}{thought}")


def _with_one_part(message: Message) -> Message:
    message = _with_text(message)
    return message if parts_of(message) else message | {"content": [{"type": "text", "text": message["content"]}]}


def _without_empty_content(message: Message) -> Message:
    message = _with_text(message)
    return message | {"content": None} if "tool_calls" in message and not message["content"] else message


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    """Many templates take JSON text too, but write it as no model would. Some exports encode that text twice."""
    return function | {"arguments": _parsed(_parsed(function.get("arguments"))) or {}}


def _with_arguments_as_text(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function["arguments"]
    return function | {"arguments": arguments if isinstance(arguments, str) else _as_json(arguments)}


def _column(row: Mapping[str, Any], name: str, kind: type) -> Any:
    value = _parsed(row.get(name)) or kind()
    if not isinstance(value, kind):
        raise BadChat(f"its {name!r} is {value!r:.60}, which is neither a {kind.__name__} nor the JSON of one")
    return value


def _parsed(value: Any) -> Any:
    """Many datasets keep as JSON text whatever has no fixed type."""
    if isinstance(value, str | bytes):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _has_foreign_nulls(given: list[Any], tools: list[Any]) -> bool:
    """Whether the JSON came from a table, which gives each row the keys of all others as nulls.

    The sign of that is a null where nobody would write one.
    """
    if any(isinstance(each, dict) and each.get("tool_calls", []) is None and not is_answer(each) for each in given):
        return True
    functions = [function_of(tool) for tool in tools if isinstance(tool, dict)]
    schemas = [function.get("parameters") for function in functions]
    parameters = [schema.get("properties") for schema in schemas if isinstance(schema, dict)]
    return any(isinstance(each, dict) and None in each.values() for each in parameters)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _as_json(value: Any) -> str:
    def refuse(item: Any) -> None:
        raise BadChat(f"it holds {item!r:.60}, which --map must turn into text or a number")

    try:
        text = json.dumps(value, ensure_ascii=False, default=refuse)
        text.encode()
    except UnicodeError:
        raise BadChat("it is not valid Unicode") from None
    except TypeError as error:
        raise BadChat(f"JSON cannot hold it ({error})") from None
    return text
