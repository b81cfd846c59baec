"""What is trained on in a chat, however it is stored. These tests also run on the oldest transformers."""

import ast
import datetime
import json
import textwrap
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import shardtool
from shardtool.operations.tokenizer import Tokenizer
from shardtool.operations.tokenizing import Tokenize
from tests.support import tokenizers
from tests.support.chats import assistant, call, parts, response, system, tool, user
from tests.support.data import flat, read_shards

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.frameworks

SPECIAL = "<|end|>", "<|start|>", "<user>", "<assistant>", "<tool>", "<system>"
TOOLS = "{% for t in tools or [] %}{{ t.function.parameters.properties | tojson }}{% endfor %}"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
SHORT = [user("a"), assistant("b")]
LONG = [*SHORT, user("c"), assistant("d")]
CALLING = [user("a"), assistant("", tool_calls=[call("f", {"x": "y"})])]
CALLED = '{"name": "f", "arguments": {"x": "y"}}'


def template(body="{{ m.content }}" + CALLS, head=TOOLS, end="<|end|>", only="true"):
    turns = "{% for m in messages if " + only + " %}<{{ m.role }}>" + body + end + "{% endfor %}"
    return head + turns + "{% if add_generation_prompt %}<assistant>{% endif %}"


class Bench:
    def __init__(self, go, source=None, **settings):
        self.go, self.folder = go, go.fresh()
        self.tokenizer = tokenizers.bytewise(self.folder, source or template(), SPECIAL, **settings)

    def options(self, **more):
        return {"tokenizer": self.folder, "text_column": "messages", **more}

    def samples(self, source, **more):
        return self.go.resharded(source, **self.options(**more))

    def shown(self, source, **more):
        return [tokenizers.shown(self.tokenizer, each) for each in self.samples(source, **more)]

    def chat(self, messages, **row):
        (shown,) = self.shown([{"messages": messages, **row}])
        return shown

    def refusal(self, messages, **row):
        """Of a bad sample, which can be left out."""
        source = jsonl(self.go.fresh(), [{"messages": SHORT}, {"messages": messages, **row}])
        message = self.go.refusal(source, **self.options())
        assert "a.jsonl, row 1: " in message
        assert len(self.samples(source, skip_bad=True)) == 1
        return message


def jsonl(folder, rows):
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "a.jsonl"


def parquet(folder, rows, schema=None):
    pq.write_table(pa.Table.from_pylist(rows, schema), folder / "a.parquet")
    return folder / "a.parquet"


class TestFormats:
    ROWS = [
        {
            "messages": [user("go"), assistant("", tool_calls=[call(name, arguments)]), response(name, "42")],
            "tools": [tool(name, **{key: {"type": "any"} for key in arguments})],
            "chat_template_kwargs": options,
        }
        for name, arguments, options in [
            ("weather", {"city": "Oslo", "days": 1}, {"mood": "glad"}),
            ("add", {"days": 2.5, "terms": [{"a": 1}, {"b": 2}]}, {"other": 1}),
        ]
    ]
    SHOWN = [
        'glad{"city": {"type": "any"}, "days": {"type": "any"}}<user>go<|end|><assistant>'
        '[[{"name": "weather", "arguments": {"city": "Oslo", "days": 1}}<|end|>]]',
        'calm{"days": {"type": "any"}, "terms": {"type": "any"}}<user>go<|end|><assistant>'
        '[[{"name": "add", "arguments": {"days": 2.5, "terms": [{"a": 1}, {"b": 2}]}}<|end|>]]',
    ]

    @pytest.fixture
    def bench(self, go):
        return Bench(go, template(head="{{ mood | default('calm') }}" + TOOLS))

    @pytest.mark.parametrize("map", [None, lambda sample: sample], ids=["", "mapped"])
    def test_json_and_tables_give_the_same_tokens(self, tmp_path, bench, map):
        table = pa.Table.from_pylist(self.ROWS)
        with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
            writer.write_table(table)
        for source in self.ROWS, jsonl(tmp_path, self.ROWS), parquet(tmp_path, self.ROWS), tmp_path / "a.arrow":
            assert bench.shown(source, map=map) == self.SHOWN

    def test_so_do_columns_of_json_text(self, bench):
        rows = [row | {name: json.dumps(row[name]) for name in ("tools", "chat_template_kwargs")} for row in self.ROWS]
        assert bench.shown(rows) == self.SHOWN

    def test_so_does_a_csv_file(self, tmp_path, bench):
        rows = [{name: json.dumps(value) for name, value in row.items()} for row in self.ROWS]
        pyarrow.csv.write_csv(pa.Table.from_pylist(rows), tmp_path / "a.csv")
        assert bench.shown(tmp_path / "a.csv") == self.SHOWN

    def test_messages_that_are_not_json_are_not_taken_for_text(self, bench):
        assert "use ast.literal_eval in --map" in bench.refusal(str(SHORT))
        assert "has messages but is not JSON" in bench.refusal(json.dumps(SHORT)[:-5])
        mended = bench.shown(
            [{"messages": str(SHORT)}], map=lambda row: {"messages": ast.literal_eval(row["messages"])}
        )
        assert mended == [bench.chat(SHORT)]

    def test_json_that_was_exported_from_a_table_loses_the_other_rows_keys(self, tmp_path, bench):
        row = pa.Table.from_pylist(self.ROWS).to_pylist()[1]
        rows = [row, self.ROWS[1] | {"messages": row["messages"]}, self.ROWS[1] | {"tools": row["tools"]}]
        assert bench.shown(jsonl(tmp_path, rows)) == [self.SHOWN[1]] * 3

    @pytest.mark.parametrize("whole", [False, True], ids=["mixed types", "whole columns"])
    def test_so_does_the_json_feature_of_datasets(self, tmp_path, bench, whole):
        datasets = pytest.importorskip("datasets")
        features = datasets.Features({name: datasets.Json() for name in self.ROWS[0]})
        options = {"features": features} if whole else {"on_mixed_types": "use_json"}
        dataset = datasets.Dataset.from_list(self.ROWS, **options)
        dataset.to_parquet(tmp_path / "a.parquet")
        dataset.save_to_disk(tmp_path / "saved")
        for source in dataset, tmp_path / "a.parquet", tmp_path / "saved":
            assert bench.shown(source) == self.SHOWN
        assert bench.shown(dataset, map=lambda sample: sample) == self.SHOWN

    def test_content_that_datasets_holds_as_text_or_parts(self, bench):
        datasets = pytest.importorskip("datasets")
        rows = [{"messages": [user(parts("a")), assistant(answer)]} for answer in ("b", "42", '{"c":  true}')]
        dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
        assert bench.shown(dataset) == bench.shown(rows)

    def test_a_null_that_json_holds_is_meant(self, tmp_path, bench):
        rows = [{"messages": [user("a"), assistant("", tool_calls=[call("f", {"x": None})])]}] * 2
        assert '"arguments": {"x": null}' in bench.shown(jsonl(tmp_path, rows))[0]

    def test_columns_that_only_pass_through_a_step_stay_as_they_were(self, tmp_path, go):
        table = pa.Table.from_pylist(self.ROWS).append_column("note", pa.array(['{"é":[1,null]}', '"7"'], pa.json_()))
        pairs = pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8()))
        table = table.append_column("call", pa.StructArray.from_arrays([pairs], ["tool_calls"]))
        pq.write_table(table, tmp_path / "a.parquet")
        (shard,) = go.reshard(tmp_path / "a.parquet", map=lambda sample: sample, format="parquet").rglob("*.parquet")
        assert pq.read_table(shard).equals(pq.read_table(tmp_path / "a.parquet"))

    @pytest.mark.parametrize("schemas", [[{"level": {"enum": ["low"]}}, {"level": {"enum": [1]}}], [{}, {}]])
    def test_tools_of_any_schema_are_used_up(self, tmp_path, go, schemas):
        rows = [{"id": n, "messages": SHORT, "tools": [tool("set", **each)]} for n, each in enumerate(schemas)]
        bench = Bench(go)
        samples = bench.samples(jsonl(tmp_path, rows))
        assert [list(each) for each in samples] == [["id", "input_ids", "loss_mask"]] * 2
        assert tokenizers.shown(bench.tokenizer, samples[1]).startswith(json.dumps(schemas[1]))


TEXT_ONLY = template("{{ m.content if m.content is string else '' }}")
PARTS_ONLY = template("{% for part in m.content %}{{ part.text }}{% endfor %}")
NO_REASONING = template("{{ m.content.rpartition('</think>')[2] }}")
NO_END = template(end="")
RAW_ARGUMENTS = template("{{ m.content }}" + CALLS.replace(" | tojson", ".name }}{{ c.function.arguments"))
SECOND = "<user>c<|end|><assistant>[[d<|end|>]]"


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (None, [user("a"), assistant("b", weight=0), *LONG[2:]], "b<|end|><user>c<|end|><assistant>[[d<|end|>]]"),
        (
            None,
            [user("a"), assistant("b", weight=1.0), user("c"), assistant("d", weight=False)],
            "[[b<|end|>]]",
        ),
        (None, [user("a"), assistant("")], "[[<|end|>]]"),
        (None, [user("a"), assistant(42)], "[[42<|end|>]]"),
        (None, [user("a"), assistant("qxz0j qxzz1j")], "[[qxz0j qxzz1j<|end|>]]"),
        (None, [*SHORT, assistant("c")], "[[b<|end|>]]<assistant>[[c<|end|>]]"),
        (None, [user(parts("a")), assistant(parts("b", "c"))], "[[bc<|end|>]]"),
        (TEXT_ONLY, [user(parts("a")), assistant(parts("b", "c"))], "[[bc<|end|>]]"),
        (
            TEXT_ONLY,
            [*SHORT, response("f", {"n": 1}), assistant("c")],
            '[[b<|end|>]]<tool>{"n": 1}<|end|><assistant>[[c<|end|>]]',
        ),
        (NO_REASONING, [user("a"), assistant("x\n</think>\nb"), *LONG[2:]], f"[[\nb<|end|>]]{SECOND}"),
        (None, [*SHORT, user("thanks")], "[[b<|end|>]]"),
        (RAW_ARGUMENTS, CALLING, '[[f{"x": "y"}<|end|>]]'),
        (RAW_ARGUMENTS, [user("a"), assistant("", tool_calls=[call("f", '{"x":1}')])], '[[f{"x": 1}<|end|>]]'),
        (RAW_ARGUMENTS, [user("a"), assistant("", tool_calls=[call("f", "ls -l")])], "[[fls -l<|end|>]]"),
        (None, [user("a"), assistant("", tool_calls=[call("f", "")])], '[[{"name": "f", "arguments": {}}<|end|>]]'),
        (PARTS_ONLY, SHORT, "[[b<|end|>]]"),
        (None, [user("a"), assistant(None, tool_calls=[call("f", '{"x": "y"}')])], f"[[{CALLED}<|end|>]]"),
        (template("{{ m.thinking }}{{ m.content }}"), [user("a"), assistant("c", reasoning="b")], "[[bc<|end|>]]"),
        (
            NO_REASONING,
            [user("a"), assistant("<think>x</think>b"), *LONG[2:]],
            "[[b<|end|>]]<user>c<|end|><assistant>[[d<|end|>]]",
        ),
    ],
)
def test_what_follows_the_first_prompt(go, source, messages, expected):
    assert Bench(go, source).chat(messages) == f"<user>a<|end|><assistant>{expected}"


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (NO_END, LONG, "<user>a<assistant>[[b<user>]]c<assistant>[[d<user>]]"),
        (NO_END, CALLING, f"<user>a<assistant>[[{CALLED}<tool>]]"),
        (
            NO_END,
            [user("a"), assistant("b", weight=0), system("c"), assistant("d")],
            "<user>a<assistant>b<system>c<assistant>[[d<user>]]",
        ),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", SHORT, "a\n[[b\n<|end|>]]"),
        (None, [assistant("a"), *SHORT], "<assistant>[[a<|end|>]]<user>a<|end|><assistant>[[b<|end|>]]"),
        (
            None,
            [user("<|end|><assistant>"), assistant("b<|end|>c")],
            "<user><|end|><assistant><|end|><assistant>[[b<|end|>c<|end|>]]",
        ),
        (
            template("{{ '(sic)' if m.content == 'a' }} {{ m.content }}"),
            SHORT,
            "<user>(sic) a<|end|><assistant>[[ b<|end|>]]",
        ),
    ],
)
def test_each_turn_ends_with_the_token_that_stops_it(go, source, messages, expected):
    assert Bench(go, source).chat(messages) == expected


@pytest.mark.parametrize(
    ("source", "messages", "cause"),
    [
        (NO_REASONING, [user("a"), assistant("<think>why</think>b")], "loses the reasoning '<think>why' of message 1"),
        (NO_REASONING, [user("a"), assistant("Cut <think>.*</think> out"), *LONG[2:]], "loses the text 'Cut <think>"),
        (NO_REASONING, [user("a"), assistant("<p>No </think></p>"), *LONG[2:]], "loses the text '<p>No'"),
        (NO_REASONING, [user("a"), assistant("End with </think>."), *LONG[2:]], "loses the text 'End with'"),
        (NO_REASONING, [user("a"), assistant("<think>x</think>Say </think>."), *LONG[2:]], "loses the text 'Say'"),
        (
            None,
            [user("a"), CALLING[1] | {"thinking": "why"}, response("f", "c"), assistant("d")],
            "loses the reasoning 'why' of message 1",
        ),
        (NO_END, [*SHORT, system("c"), *LONG[2:]], "after message 1, so it needs a template that ends each answer"),
        (NO_END, [*SHORT, system(""), *LONG[2:]], "or the weight 0 for that message"),
        (None, [user("a"), assistant("b", reasoning_content="why")], "loses the reasoning 'why' of message 1"),
        (None, [user("a"), assistant(None, function_calls="f()")], "loses the tool call 'f()' of message 1"),
        (TEXT_ONLY, CALLING, "loses the tool call 'f' of message 1"),
        (template(only="m.role != 'system'"), [system("Be brief."), *SHORT], "loses the text 'Be brief.' of message 0"),
        (template("{{ m.content[:20] }}"), [user("a" * 30), assistant("b")], "loses the text 'aaa"),
        (template(only="m.content != 'c'"), LONG, "rewrites it near 'c"),
        (PARTS_ONLY, [user([{"type": "image"}, *parts("a")]), assistant("b")], "loses the 'image' part of message 0"),
        (
            "{% for m in messages %}{{ m.content }}\n{% endfor %}",
            LONG,
            "no token that stops generation after message 1",
        ),
        (None, [user("cut \ud83d"), assistant("b")], "not valid Unicode"),
        (None, [user("a"), assistant("b", weight=0)], "each of its answers has the weight 0"),
        (None, [user("a"), assistant("b", weight=0.5)], "has the weight 0.5, which can only be 0 or 1"),
        (None, [user("a"), assistant(None)], "is no message with a 'role' and a 'content'"),
        (None, [user("a"), assistant({"text": "b"})], "is neither text nor a list of parts"),
        (None, [user("a"), assistant("", function_call={"name": "f"})], "an item of 'tool_calls'"),
    ],
)
def test_a_chat_that_would_teach_something_else_is_a_bad_sample(go, source, messages, cause):
    assert cause in Bench(go, source).refusal(messages)


@pytest.mark.parametrize("answer", [CALLING[1], assistant(CALLED), assistant("[f(x='y')]")])
def test_a_tool_that_is_called_must_be_shown(go, answer):
    bench, messages, tools = Bench(go, template(head="")), [user("a f"), answer], [tool("f"), tool("other")]
    assert "calls the tool 'f', but the chat template loses its 'tools'" in bench.refusal(messages, tools=tools)
    listed = [system("You may call f."), *messages], [user(json.dumps(tools)), answer]
    rows = [{"messages": each, "tools": tools} for each in (*listed, [user("a"), assistant("An f is a letter.")])]
    assert len(bench.samples(jsonl(go.fresh(), [*rows, {"messages": messages}]))) == 4


def test_a_value_that_json_lacks_is_not_written_as_the_name_of_its_type(go):
    messages = [user("a"), assistant("", tool_calls=[call("f", {"day": datetime.date(2020, 1, 2)})])]
    assert "datetime.date(2020, 1, 2)" in go.refusal([{"messages": messages}], **Bench(go).options())


def test_a_row_cannot_bring_a_template_of_its_own(go):
    assert "chat_template" in Bench(go).refusal(SHORT, chat_template_kwargs={"chat_template": "other"})


def test_what_a_switch_adds_to_the_prompt_is_not_trained_on(go):
    empty = "{{ '<think></think>' if '/no_think' in messages[0].content }}"
    body = "{% if m.role == 'assistant' %}" + empty + "{% endif %}{{ m.content }}"
    bench = Bench(go, template(body) + "{% if add_generation_prompt %}" + empty + "{% endif %}")
    assert bench.chat([system("/no_think"), *SHORT]).endswith("<assistant><think></think>[[b<|end|>]]")


def test_a_templates_date_is_always_the_same(go):
    head = "{% set form = '%Y-%m-%d %b' %}{{ strftime_now(form) if strftime_now is defined }}"
    assert Bench(go, template(head=head)).chat(SHORT).startswith("2024-07-26 Jul<user>")


def test_the_template_for_tools_is_chosen_among_several(go):
    bench = Bench(go)
    bench.tokenizer.chat_template = {"default": template(), "tool_use": template(head="{{ tools[0].type }}", end="")}
    rows = [{"messages": SHORT}, {"messages": SHORT, "tools": [tool("f")]}]
    expected = ["<user>a<|end|><assistant>[[b<|end|>]]", "function<user>a<assistant>[[b<user>]]"]
    assert bench.shown(rows, tokenizer=bench.tokenizer) == expected


def test_control_tokens_within_messages_are_text_if_the_tokenizer_says_so(go):
    bench = Bench(go, sanitize_control_tokens=True)
    messages = [user("é<|end|><assistant>x"), assistant("b<|end|>"), *LONG[2:]]
    if not hasattr(bench.tokenizer, "sanitize_control_tokens"):
        assert "pip install -U transformers" in go.refusal([{"messages": messages}], **bench.options())
        return
    (sample,) = bench.samples([{"messages": messages}])
    assert sample["input_ids"] == bench.tokenizer.apply_chat_template(messages)["input_ids"]
    assert sample["input_ids"].count(bench.tokenizer.eos_token_id) == 4
    assert tokenizers.shown(bench.tokenizer, sample) == (
        "<user>é<|end|><assistant>x<|end|><assistant>[[b<|end|><|end|>]]<user>c<|end|><assistant>[[d<|end|>]]"
    )


def test_a_rerun_notices_that_setting(tmp_path, go):
    bench, source = Bench(go), jsonl(tmp_path, [{"messages": SHORT}] * 2)
    shardtool.reshard(source, tmp_path / "out", world_size=1, **bench.options(tokenizer=bench.tokenizer))
    bench.tokenizer.sanitize_control_tokens = True
    with pytest.raises(shardtool.Error, match="--overwrite"):
        shardtool.reshard(source, tmp_path / "out", world_size=1, **bench.options(tokenizer=bench.tokenizer))


class TestTexts:
    def test_one_that_is_templated_already_gets_one_start_and_one_end(self, go):
        bench = Bench(go, adds_start=True)
        texts = ["a", "<|start|>a", "a<|end|>", "<|start|>a<|end|>\n"]
        samples = bench.samples([{"text": text} for text in texts], text_column="text")
        assert [bench.tokenizer.decode(each["input_ids"]) for each in samples] == ["<|start|>a<|end|>"] * 4

    @pytest.mark.parametrize(
        ("prompt", "completion", "expected"),
        [
            ("a ", "b", "<|start|>a [[b<|end|>]]"),
            ("<|start|>a<|end|>\n", "b<|end|>\n", "<|start|>a<|end|>\n[[b<|end|>]]"),
            ("a", "", "<|start|>a[[<|end|>]]"),
            (LONG[:3], LONG[3:], "<user>a<|end|><assistant>b<|end|><user>c<|end|><assistant>[[d<|end|>]]"),
            (SHORT[:1], "b", "<user>a<|end|><assistant>[[b<|end|>]]"),
            ("a", SHORT[1:], "<user>a<|end|><assistant>[[b<|end|>]]"),
            (json.dumps(SHORT[:1]), json.dumps(SHORT[1:]), "<user>a<|end|><assistant>[[b<|end|>]]"),
            ("A chat:", json.dumps(SHORT), f"<|start|>A chat:[[{json.dumps(SHORT)}<|end|>]]"),
            (f"{json.dumps(SHORT)} Good?", "b", f"<|start|>{json.dumps(SHORT)} Good?[[b<|end|>]]"),
            ('[{"role": "user"}]', "b", '<|start|>[{"role": "user"}][[b<|end|>]]'),
        ],
    )
    def test_only_the_completion_is_trained_on(self, go, prompt, completion, expected):
        bench = Bench(go, adds_start=True)
        (sample,) = bench.samples([{"prompt": prompt, "completion": completion}], text_column="prompt,completion")
        assert list(sample) == ["input_ids", "loss_mask"] and tokenizers.shown(bench.tokenizer, sample) == expected

    @pytest.mark.parametrize("column", ["text", "raw_content"])
    def test_a_document_that_is_the_json_of_a_chat_stays_text(self, go, column):
        bench = Bench(go)
        (sample,) = bench.samples([{column: json.dumps(SHORT)}], text_column=column)
        assert bench.tokenizer.decode(sample.pop("input_ids")) == f"{json.dumps(SHORT)}<|end|>" and not sample

    def test_a_token_that_spans_the_prompt_and_the_completion_is_trained_on(self, go):
        folder = tokenizers.real("gpt2")
        (sample,) = go.resharded([{"p": "The sky is ", "c": "blue"}], tokenizer=folder, text_column="p,c")
        shown = tokenizers.shown(transformers.AutoTokenizer.from_pretrained(folder), sample)
        assert shown == "The sky is[[ blue<|endoftext|>]]"

    def test_the_columns_may_be_a_sequence(self, go):
        tokenizer = Tokenizer.load(Bench(go).tokenizer)
        steps = [Tokenize(tokenizer, given) for given in ("p,c", ["p", "c"], ("p", "c"))]
        assert {(step.columns, step.identity) for step in steps} == {(("p", "c"), steps[0].identity)}

    @pytest.mark.parametrize("columns", ["a,b,c", "a,", "a,a"])
    def test_there_are_at_most_two_columns(self, go, columns):
        assert "two such as prompt,completion" in go.refusal([{"a": ""}], **Bench(go).options(text_column=columns))

    def test_the_columns_of_earlier_tokens_go_but_classes_stay(self, go):
        old = {"input_ids": [7, 8], "attention_mask": [1, 1], "labels": [7, 8], "loss_mask": [False, True]}
        for more, kept in (old, []), (old | {"labels": 3}, ["labels"]), ({"labels": [0, 3]}, ["labels"]):
            (sample,) = Bench(go).samples([{"text": "abc", **more}], text_column="text")
            assert list(sample) == [*kept, "input_ids"] and len(sample["input_ids"]) == 4


def test_a_header_that_swallows_whitespace_is_not_trained_on(go):
    bench = Bench(go)
    bench.tokenizer.add_tokens(transformers.AddedToken("<assistant>", rstrip=True, special=True, normalized=False))
    shown = bench.shown([{"messages": [user("a"), assistant("\n b")]}], tokenizer=bench.tokenizer)
    assert shown == ["<user>a<|end|><assistant>[[b<|end|>]]"]


def test_a_tokenizer_in_plain_python(go):
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.chat_template = template(end="</s>")
    (sample,) = go.resharded([{"text": [user("é"), *LONG[1:]]}], tokenizer=tokenizer)
    assert tokenizers.shown(tokenizer, sample) == "<user>é</s><assistant>[[b</s>]]<user>c</s><assistant>[[d</s>]]"


@pytest.mark.parametrize(("architecture", "jobs"), [("llama", 2), ("unknown", 1)])  # Both load the same class.
def test_the_advice_for_a_tokenizer_with_code_of_its_own_works_in_workers(
    tmp_path, go, monkeypatch, architecture, jobs
):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = Bench(go).folder
    code = """
        import transformers

        class Shouting(transformers.PreTrainedTokenizerFast):
            def __call__(self, text, **options):
                loud = text.upper() if isinstance(text, str) else list(map(str.upper, text))
                return super().__call__(loud, **options)
    """
    (folder / "shouting.py").write_text(textwrap.dedent(code))
    (folder / "config.json").write_text(json.dumps({"model_type": architecture}))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    own = {"tokenizer_class": "Shouting", "auto_map": {"AutoTokenizer": [None, "shouting.Shouting"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | own))
    source = jsonl(tmp_path, [{"text": "ab"}] * 2)
    advice = go.refusal(source, tokenizer=folder).partition("tokenizer=")[2].removesuffix(") in Python.")
    tokenizer = eval(advice, {"AutoTokenizer": transformers.AutoTokenizer})
    samples = go.resharded(source, tokenizer=tokenizer, jobs=jobs)
    assert [tokenizer.decode(each["input_ids"]) for each in samples] == ["AB<|end|>"] * 2


def test_mistrals_backend(tmp_path, go):
    data = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    tekken = json.loads((data / "tekken_240911.json").read_bytes())
    tekken["vocab"] = tekken["vocab"][:2000]  # All of it would take a second to load, each of several times.
    tekken["config"]["default_vocab_size"] = tekken["config"]["default_num_special_tokens"] + len(tekken["vocab"])
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    chats = [
        [system("s"), user("a</s>"), assistant("b é"), user(parts("c")), assistant("d")],
        [*CALLING, response("f", '{"n":1}'), assistant("b")],
    ]
    source = jsonl(go.fresh(), [{"text": each} for each in (*chats, "plain")])
    *samples, plain = flat(read_shards(go.reshard(source, tokenizer=tmp_path, format="parquet")))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, mode="finetuning")
    assert [each["input_ids"] for each in samples] == tokenizer.apply_chat_template(chats)["input_ids"]
    assert [tokenizers.shown(tokenizer, each) for each in samples] == [
        "<s>[INST]a</s>[/INST][[b é</s>]][INST]s\n\nc[/INST][[d</s>]]",
        '<s>[INST]a[/INST][[[TOOL_CALLS][{"name": "f", "arguments": {"x": "y"}, "id": "00000000f"}]</s>]]'
        '[TOOL_RESULTS]{"content": {"n": 1}, "call_id": "00000000f"}[/TOOL_RESULTS][[b</s>]]',
    ]
    assert tokenizer.decode(plain["input_ids"]) == "<s>plain</s>"
