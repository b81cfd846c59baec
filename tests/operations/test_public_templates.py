"""Every chat template that the trl package ships, on chats of every kind.

In these chats the assistant's words are OWN1, OWN2 and so on, its reasoning is THOUGHT1, and all others' are OTHER1.
"""

import datetime
import importlib.util
import itertools
import json
import re
import types
from pathlib import Path

import pytest

from shardtool.operations.chats.messages import BadChat, Chat
from shardtool.operations.chats.turns import encode_chat
from tests.support import tokenizers
from tests.support.cases import sampled
from tests.support.chats import assistant, call, parts, response, system, tool, user

transformers = pytest.importorskip("transformers")
if not (TRL := importlib.util.find_spec("trl")):
    pytest.skip("trl is not installed", allow_module_level=True)
pytestmark = pytest.mark.frameworks

SOURCES = {path.stem: path.read_text() for path in sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja"))}
TWINS = [name for name in SOURCES if name.endswith("_training")]
TWINS_THAT_MARK_NO_REASONING = ["laguna_training", "laguna_v2_training"]
EOS = "<|eos|>"
STOPS = [
    *(EOS, "</s>", "<|im_end|>", "<|eot_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>", "</assistant>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<|END_OF_TURN_TOKEN|>"),
    *("<｜end▁of▁sentence｜>", "<|content_model_end_sampling|>", "<|user|>", "<|observation|>"),  # noqa: RUF001
]
TOOLS = [tool(name, city={"type": "string", "description": "OTHER9"}) for name in ("OWN1", "OWN3")]
CALLS = call("OWN1", {"city": "OWN2", "days": 2}), call("OWN3", {"city": 'é "OWN4"'})
CHATS = {
    "plain": [user("OTHER1"), assistant("OWN1")],
    "turns": [user(" OTHER1 assistant\n"), assistant("\n OWN1 é "), user("OTHER2"), assistant("OWN2\n\n- OWN3\n")],
    "system": [system("OTHER1"), user("OTHER2"), assistant("OWN1"), user(""), assistant("OWN2")],
    "parts": [user(parts("OTHER1", "OTHER2")), assistant(parts("OWN1", "OWN2"))],
    "reasoning": [
        *(user("OTHER1"), assistant("OWN1", reasoning_content="THOUGHT1")),
        *(user("OTHER2"), assistant("OWN2", reasoning_content="THOUGHT2")),
    ],
    "reasoning in the text": [
        *(user("OTHER1"), assistant("<think>\nTHOUGHT1\n</think>\n\nOWN1")),
        *(user("OTHER2"), assistant("<think>\nTHOUGHT2\n</think>\n\nOWN2")),
    ],
    "call": [user("OTHER1"), assistant(None, tool_calls=[CALLS[0]])],
    "call as text": [user("OTHER1"), assistant("", tool_calls=[call("OWN1", '{"city": "OWN2"}')])],
    "tools": [
        *(user("OTHER1"), assistant("", tool_calls=[CALLS[0]]), response("OWN1", '{"sky":"OTHER2"}')),
        *(assistant("", tool_calls=[CALLS[1]]), response("OWN3", ""), assistant("OWN5")),
        *(user("OTHER3"), assistant("OWN6")),
    ],
    "reasoning for a call": [
        *(user("OTHER1"), assistant("", tool_calls=[CALLS[0]], reasoning_content="THOUGHT1")),
        *(response("OWN1", "OTHER2"), assistant("OWN5", reasoning_content="THOUGHT2")),
    ],
    "two calls": [
        *(user("OTHER1"), assistant("", tool_calls=list(CALLS))),
        *(response("OWN1", {"sky": "OTHER2"}), response("OWN3", parts("OTHER3")), assistant("OWN5")),
    ],
}


@pytest.fixture(scope="module")
def shared_tokenizer(tmp_path_factory):
    tags = set(re.findall(r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]", "".join(SOURCES.values())))
    special = [EOS, "<|bos|>", *sorted(tags)]
    return tokenizers.bytewise(tmp_path_factory.mktemp("all"), None, special, eos_token=EOS, bos_token="<|bos|>")


@pytest.fixture
def tokenizer(shared_tokenizer, name, monkeypatch):
    clock = types.SimpleNamespace(now=lambda: datetime.datetime(2024, 7, 26))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    shared_tokenizer.chat_template = SOURCES[name]
    return shared_tokenizer


def tools_of(tokenizer, chat):
    return TOOLS if "tool_calls" in chat[1] and re.search(r"\btools\b", tokenizer.chat_template) else None


def stretches(tokenizer, chat):
    return tokenizers.runs(tokenizer, *encode_chat(tokenizer, Chat.of([], chat, {"tools": tools_of(tokenizer, chat)})))


def words(value, kinds="OWN|OTHER|THOUGHT"):
    return set(re.findall(rf"(?:{kinds})\d", str(value)))


def whole_renderings(tokenizer, chat, **options):
    """What transformers itself makes of the chat without losing a word, with content and arguments in either form."""

    def as_text(content):
        if isinstance(content, list):
            return "".join(part["text"] for part in content)
        return json.dumps(content) if isinstance(content, dict) else content or ""

    def changed(message, content, arguments):
        calls = [each["function"] for each in message.get("tool_calls", ())]
        calls = [call(each["name"], arguments(each["arguments"])) for each in calls]
        message = message | {"content": content(message["content"])} | ({"tool_calls": calls} if calls else {})
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning"] = message["reasoning_content"]
        return {name: value for name, value in message.items() if value is not None}

    def parsed(arguments):
        return json.loads(arguments) if isinstance(arguments, str) else arguments

    needed = words(chat, "OWN|OTHER") | words(
        list(itertools.takewhile(lambda each: each["role"] != "user", chat[::-1]))
    )
    for content in (
        lambda given: given,
        as_text,
        lambda given: as_text(given) or None,
        lambda given: parts(as_text(given)),
    ):
        for arguments in parsed, lambda given: json.dumps(parsed(given), ensure_ascii=False):
            form = [changed(message, content, arguments) for message in chat]
            try:
                text = tokenizer.apply_chat_template(form, tools=tools_of(tokenizer, chat), tokenize=False, **options)
            except Exception:
                continue
            if needed <= words(text) and not re.search(r"type.{1,6}text|\\\"city", text):
                yield text


def stops_lacking_in(text):
    return [] if text.rstrip().endswith(tuple(STOPS)) else STOPS


def test_the_templates_are_found():
    assert len(SOURCES) - len(TWINS) > 90 and len(TWINS) > 70


@sampled("name", SOURCES, one_in=5)
def test_a_chat_is_trained_on_its_answers_and_their_stop_tokens_or_the_template_cannot_hold_it(tokenizer, name):
    for kind, chat in CHATS.items():
        try:
            found = stretches(tokenizer, chat)
        except BadChat:
            assert kind not in ("plain", "turns", "parts")
            # Some of DeepSeek's templates write no stop token after a single call.
            assert all(re.search("call▁end.><.tool▁outputs", text) for text in whole_renderings(tokenizer, chat)), kind
            continue
        text, turns = "".join(each for _, each in found), [each for is_trained, each in found if is_trained]
        renderings = whole_renderings(tokenizer, chat)
        if first := next(renderings, None):
            renderings = itertools.chain([first], renderings)
            assert any(text == each or text.removeprefix(each) in stops_lacking_in(each) for each in renderings), kind
        else:  # The template drops the call's reasoning once the answer has come.
            assert kind == "reasoning for a call" and words(text, "THOUGHT") == words(chat, "THOUGHT")
            assert text.startswith(tuple(whole_renderings(tokenizer, chat[:-1], add_generation_prompt=True)))
        answers = [message for message in chat if message["role"] == "assistant"]
        assert [words(turn) for turn in turns] == [words(answer) & words(text) for answer in answers], kind
        for turn in turns:
            (stop,) = filter(turn.endswith, STOPS)
            assert turn.count(stop) == 1, kind
            assert not re.search(r"(?<!to=)user(?!\|>$)|system|^\W*(assistant|Assistant)", turn), kind


@sampled("name", TWINS, one_in=5)
def test_the_turns_are_those_that_a_training_twin_marks(tokenizer, name):
    def essence(stretches):
        """Twins differ among themselves on whitespace, on the tags around reasoning, and on an EOS after a stop."""
        trained = "".join(text for is_trained, text in stretches if is_trained)
        if name in TWINS_THAT_MARK_NO_REASONING:
            trained = re.sub(r"THOUGHT\d", "", trained)
        return re.sub(r"\s|</?think>|<\|channel>thought", "", trained).replace(f"<|end|>{EOS}", "<|end|>")

    compared = 0
    for kind, chat in CHATS.items():
        try:
            own = stretches(tokenizer, chat)
        except BadChat:
            continue
        form = [each | {"content": parts(each["content"])} for each in chat] if kind == "plain" else None
        options, theirs = {"tools": tools_of(tokenizer, chat), "return_assistant_tokens_mask": True}, set()
        # Some twins mark the reasoning only when they are told to think.
        for given, mode in itertools.product(filter(None, (chat, form)), ({}, {"enable_thinking": True})):
            try:
                marked = tokenizer.apply_chat_template(given, **options, **mode)
            except Exception:
                continue
            if tokenizer.decode(marked["input_ids"]) == "".join(text for _, text in own):
                theirs.add(essence(tokenizers.runs(tokenizer, marked["input_ids"], marked["assistant_masks"])))
        if theirs:
            assert essence(own) == max(theirs, key=len), kind
            compared += 1
    assert compared


@sampled("name", SOURCES, one_in=5, always=["gemma4", "deepseekv4_1_flash"])
def test_arguments_give_the_same_tokens_as_an_object_and_as_json_text(tokenizer):
    def outcome(arguments):
        try:
            return stretches(tokenizer, [user("OTHER1"), assistant("", tool_calls=[call("OWN1", arguments)])])
        except BadChat as fault:
            return str(fault)

    for arguments in {"city": "é", "days": [1, None]}, {}:
        assert outcome(json.dumps(arguments, separators=",:")) == outcome(arguments)


@pytest.mark.parametrize("name", ["gptoss"])
@pytest.mark.parametrize("field", ["thinking", "content"])
def test_the_last_answer_is_trained_on_as_the_model_would_write_it(tokenizer, field):
    calling = assistant("", tool_calls=[CALLS[0]]) | {field: "THOUGHT1"}
    chat = [user("OTHER1"), calling, response("OWN1", "OTHER2"), assistant("OWN5", thinking="THOUGHT2"), user("OTHER3")]
    *prompt, last = (text for _, text in stretches(tokenizer, chat))
    assert "".join(prompt) == tokenizer.apply_chat_template(chat[:3], TOOLS, add_generation_prompt=True, tokenize=False)
    assert prompt[1].startswith("<|channel|>analysis<|message|>THOUGHT1<|end|>") and prompt[1].endswith("<|call|>")
    assert (
        last
        == "<|channel|>analysis<|message|>THOUGHT2<|end|><|start|>assistant<|channel|>final<|message|>OWN5<|return|>"
    )


@pytest.mark.parametrize("name", ["gemma4"])
@pytest.mark.parametrize("result", ["OTHER2", "", 17])
def test_a_response_in_the_middle_of_a_turn_is_not_trained_on(tokenizer, result):
    calling = assistant("OWN5", tool_calls=[CALLS[0]])
    within = calling | {"tool_responses": [{"name": "OWN1", "response": result}]}
    for turn in [calling, response("OWN1", result), user("OTHER3"), assistant("OWN6")], [within]:
        chat = [user("OTHER1"), *turn]
        asking, answering, *_ = (text for is_trained, text in stretches(tokenizer, chat) if is_trained)
        assert asking.endswith("days:2}<tool_call|><|tool_response>") and answering == "OWN5<turn|>"


@pytest.mark.parametrize("name", ["olmo3_instruct"])
def test_calls_in_a_templates_own_field_are_trained_on(tokenizer):
    found = stretches(tokenizer, [user("OTHER1"), assistant(None, function_calls="OWN1()")])
    assert found[-1] == (True, f"<function_calls>OWN1()</function_calls>{EOS}")
