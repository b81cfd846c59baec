"""With Readers, TRL's trainers do what they do with datasets of the same rows."""

import copy
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardtool
from tests.support.tokenizers import TEMPLATES, bytewise

torch = pytest.importorskip("torch")
trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.frameworks

from shardtool.adapters import trl as adapter  # noqa: E402
from shardtool.adapters.transformers import Trainer  # noqa: E402
from tests.adapters.fork_server import HUGGING_FACE  # noqa: E402
from tests.adapters.job import Job  # noqa: E402
from tests.adapters.language import DOCUMENTS, arguments, documents, loss_alone, staged, tiny  # noqa: E402
from tests.adapters.programs.fine_tuning import PAIRS, as_chat, preference, trl_trainer, weights  # noqa: E402

ROWS = [preference(number) for number in range(1, PAIRS + 1)]


def as_text(row):
    return {name: row[name][0]["content"] for name in row}


FORMS = {
    "chat": as_chat,
    "sharegpt": lambda row: {
        "conversations": [{"from": each["role"], "value": each["content"]} for each in as_chat(row)["messages"]]
    },
    "text": lambda row: {"text": as_text(row)["rejected"]},
    "body": lambda row: {"body": as_text(row)["rejected"]},
    "completion": lambda row: {"prompt": as_text(row)["prompt"], "completion": as_text(row)["chosen"]},
    "answer": lambda row: {"prompt": row["prompt"], "completion": row["chosen"]},
    "pair": dict,
    "text pair": as_text,
    "whole pair": lambda row: {name: row["prompt"] + row[name] for name in ("chosen", "rejected")},
}


@pytest.fixture(scope="module")
def saved_tokenizer(tmp_path_factory):
    return bytewise(tmp_path_factory.mktemp("tokenizer"), "marked")


@pytest.fixture
def tokenizer(saved_tokenizer):
    return copy.deepcopy(saved_tokenizer)  # TRL changes it.


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    return staged(tmp_path_factory.mktemp("raw"), ROWS)


@pytest.fixture
def make(tmp_path, tokenizer):
    def trainer(method, data, library=adapter, **options):
        """All samples are in one step."""
        size = data.batch_size if isinstance(data, shardtool.Reader) else len(data)
        sizes = {"batch_size": size, "per_device_eval_batch_size": size}
        return trl_trainer(library, method, tmp_path, data, data, tokenizer, **sizes | options)

    return trainer


def whole(job, **options):
    return job.reader(job.reader().total_samples, **options)


def results(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith(("time", "second"))}


@pytest.mark.parametrize(
    ("method", "form", "options"),
    [
        ("SFT", "chat", {}),
        ("SFT", "chat", {"assistant_only_loss": True, "loss_type": "dft", "pad_to_multiple_of": 8}),
        ("SFT", "chat", {"padding_free": True, "max_length": None}),
        ("SFT", "chat", {"max_length": 20, "shuffle_dataset": True}),
        ("SFT", "sharegpt", {}),
        ("SFT", "text", {"eos_token": "<|start|>"}),
        ("SFT", "body", {"dataset_text_field": "body", "remove_unused_columns": False}),
        ("SFT", "body", {"keywords": {"formatting_func": lambda row: row["body"] * 2}}),
        ("SFT", "completion", {}),
        ("SFT", "completion", {"completion_only_loss": False}),
        ("SFT", "answer", {}),
        ("DPO", "pair", {}),
        ("DPO", "text pair", {"loss_type": ["ipo", "sft"], "beta": 0.3, "max_length": 9}),
        ("DPO", "whole pair", {"ld_alpha": 0.5, "sync_ref_model": True}),
    ],
)
def test_raw_rows_give_trls_own_metrics_and_weights(make, raw, method, form, options):
    reader = whole(raw, transform=FORMS[form])
    ours = make(method, reader, optim="sgd", **options)
    stock = make(method, datasets.Dataset.from_list(reader.batch(0, 0)), trl, optim="sgd", **options)
    assert ours.train_dataset is reader
    assert results(ours.evaluate()) == pytest.approx(results(stock.evaluate()), rel=1e-4, abs=1e-6)
    assert ours.train().training_loss == pytest.approx(stock.train().training_loss, rel=1e-5)
    assert weights(ours) == pytest.approx(weights(stock), abs=1e-6)
    assert reader.state_dict()["consumed"] == PAIRS


def test_a_template_from_the_config_is_used(make, raw, tmp_path):
    (tmp_path / "template.jinja").write_text(TEMPLATES["rewriting"])
    trainer = make("SFT", whole(raw, transform=as_chat), chat_template_path=str(tmp_path / "template.jinja"))
    (batch,) = trainer.get_train_dataloader()
    assert all("(last)" in trainer.processing_class.decode(row) for row in batch["input_ids"])


@pytest.mark.parametrize(("method", "form"), [("SFT", "answer"), ("DPO", "pair")])
@pytest.mark.parametrize("remainder", ["even", "pad", "mask", "drop"])
def test_nothing_counts_in_the_place_of_rows_that_trl_drops(make, raw, method, form, remainder):
    """A third have prompts that fill max_length."""
    reader = whole(raw, transform=FORMS[form], remainder=remainder)
    stock = make(method, datasets.Dataset.from_list(list(map(FORMS[form], ROWS))), trl, max_length=25)
    ours = make(method, reader, max_length=25)
    assert len(stock.train_dataset) == 6
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)
    assert ours.train().training_loss == pytest.approx(stock.train().training_loss, rel=1e-5)


@pytest.mark.parametrize(("method", "form"), [("SFT", "answer"), ("DPO", "pair")])
def test_a_step_of_dropped_rows_alone_leaves_the_weights_as_they_are(make, raw, method, form):
    options = {"max_length": 25, "optim": "sgd", "lr_scheduler_type": "constant"}
    reader = raw.reader(1, transform=FORMS[form])
    rows = datasets.Dataset.from_list([reader.batch(0, step)[0] for step in range(PAIRS)])
    stock = make(method, rows, trl, batch_size=1, train_sampling_strategy="sequential", **options)
    ours = make(method, reader, **options)
    ours.train()
    stock.train()
    assert weights(ours) == pytest.approx(weights(stock), abs=1e-6)


@pytest.mark.parametrize(("method", "form"), [("SFT", "answer"), ("DPO", "pair")])
def test_max_length_is_named_where_it_leaves_no_row(make, raw, method, form):
    trainer = make(method, whole(raw, transform=FORMS[form]), max_length=4)
    for action in trainer.train, trainer.evaluate:
        with pytest.raises(shardtool.Error, match=r"^TRL drops every row .* Raise max_length"):
            action()


def call(**given):
    calls = [{"type": "function", "function": {"name": "f", "arguments": given}}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


QUESTION, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "good"}
CALLS = [
    {"prompt": [QUESTION], "chosen": [first, ANSWER], "rejected": [ANSWER]}
    for first in (call(city="P"), call(n=1, sizes=[1, 2]), call(n=1.5))
]


def sources_of_calls(folder):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in CALLS))
    pq.write_table(pa.Table.from_pylist(CALLS), folder / "structs.parquet")
    features = datasets.Features({name: datasets.List(datasets.Json()) for name in CALLS[0]})
    with_json = datasets.Dataset.from_list(CALLS, features=features)
    with_json.to_parquet(folder / "json.parquet")
    with_json.save_to_disk(folder / "saved")
    files = [folder / name for name in ("rows.jsonl", "structs.parquet", "json.parquet", "saved")]
    exports = [(folder / name, "jsonl") for name in ("structs.parquet", "json.parquet")]
    return [(each, None) for each in (*files, with_json, iter(CALLS))] + exports


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """A mix of the same chats from every source."""
    job = Job(tmp_path_factory.mktemp("calls"))
    if not hasattr(datasets, "Json"):
        pytest.skip("this release of datasets has no Json")
    sources = sources_of_calls(job.folder)
    roots = [job.folder / str(number) for number in range(len(sources))]
    for root, (source, format) in zip(roots, sources, strict=True):
        shardtool.reshard(source, root, world_size=1, jobs=1, format=format)
    shardtool.plan(roots, output=job.manifest, world_size=1, accept=["repeated", "mixed"])
    shardtool.stage(job.manifest, to=job.local)
    return job


@pytest.mark.parametrize(
    ("method", "read"),
    [("SFT", {"transform": as_chat}), ("SFT", {"transform": FORMS["answer"], "lists": "numpy"}), ("DPO", {})],
)
def test_a_chat_gives_the_same_tokens_from_every_format(make, calls, tokenizer, method, read):
    tokenizer.chat_template = "{% for message in messages %}{{ message | tojson(sort_keys=true) }}{% endfor %}"
    (batch,) = make(method, whole(calls, **read)).get_train_dataloader()
    rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    texts = [tokenizer.decode(ids[mask == 1]) for ids, mask in rows]
    chats = [row["prompt"] + row[name] for row in CALLS for name in ["chosen", "rejected"][: 1 + (method == "DPO")]]
    expected = ["".join(json.dumps(message, sort_keys=True) for message in chat) for chat in chats]
    assert sorted(texts) == sorted(expected * len(calls.reader().manifest.datasets))


def trained_text(trainer):
    (batch,) = trainer.get_train_dataloader()
    return trainer.processing_class.decode(batch["labels"][batch["labels"] != -100])


def test_a_weight_of_zero_is_refused_with_advice_that_masks_it(make, tmp_path, tokenizer):
    rows = [{"messages": [QUESTION, {**ANSWER, "content": "bad", "weight": 0}, QUESTION, {**ANSWER, "weight": 1}]}]
    with pytest.raises(shardtool.Error, match=r"the weight 0, .* `reshard --tokenizer NAME --text-column messages`"):
        make("SFT", whole(staged(tmp_path / "raw", rows)), assistant_only_loss=True)
    ready = staged(tmp_path / "ready", rows, tokenizer=tokenizer, text_column="messages")
    assert trained_text(make("SFT", whole(ready))).strip() == "good<|end|>"


def test_a_weight_of_zero_is_taken_where_trl_masks_that_answer(make, tmp_path):
    job = staged(tmp_path, [{"prompt": [QUESTION, {**ANSWER, "weight": 0}, QUESTION], "completion": [ANSWER]}])
    assert trained_text(make("SFT", whole(job))) == "good<|end|>\n"
    with pytest.raises(shardtool.Error, match="--text-column prompt,completion"):
        make("SFT", whole(job), completion_only_loss=False)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "<|start|>user\nq<|end|>\n<|start|>assistant\ngood<|end|>\n"),
        ({"assistant_only_loss": True}, "good<|end|>\n"),
    ],
)
def test_sharegpts_speakers_get_the_roles_that_templates_know(make, tmp_path, options, expected):
    turns = [{"from": "human", "value": "q", "weight": 0}, {"from": "gpt", "value": "good"}]
    assert trained_text(make("SFT", whole(staged(tmp_path, [{"conversations": turns}])), **options)) == expected


def test_an_unknown_speaker_is_refused(make, tmp_path):
    def as_messages(row):
        return {"messages": [QUESTION, {"role": "assistant", "content": row["conversations"][1]["value"]}]}

    job = staged(tmp_path, [{"conversations": [{"from": "human", "value": "q"}, {"from": "bot", "value": "good"}]}])
    with pytest.raises(shardtool.Error, match=r"is from 'bot', .* transform, make 'messages'"):
        make("SFT", whole(job))
    assert trained_text(make("SFT", whole(job, transform=as_messages), assistant_only_loss=True)) == "good<|end|>\n"


def test_data_of_another_tokenizer_is_refused_but_added_tokens_are_not(make, tmp_path, tokenizer):
    other = bytewise(tmp_path / "other", special=("<|start|>", "<|end|>"))
    theirs, ours = (
        staged(tmp_path / name, [{"text": "good"}], tokenizer=each) for name, each in [("a", other), ("b", tokenizer)]
    )
    trainer = make("SFT", whole(theirs))
    for action in trainer.train, trainer.evaluate:
        with pytest.raises(shardtool.Error, match="processing_class has another vocabulary"):
            action()
    tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    tokenizer.add_tokens(["<think>"])
    assert trained_text(make("SFT", whole(ours))) == "good<|end|>"
    (theirs.folder / "even" / "index.json").unlink()
    assert make("SFT", whole(theirs)).train().global_step == 1


@pytest.mark.parametrize("data", ["loose", "packed"])
def test_ids_beyond_the_embeddings_are_refused(request, tmp_path, data):
    model = tiny(vocab_size=100)
    trainer = Trainer(model, arguments(tmp_path), train_dataset=request.getfixturevalue(data).reader())
    with pytest.raises(shardtool.Error, match=r"embeddings for only 100 ids\. .* model.resize_token_embeddings"):
        trainer.train()
    model.resize_token_embeddings(260, mean_resizing=False)
    assert trainer.train().training_loss > 0


def as_completion(sample):
    return {"input_ids": sample["input_ids"], "completion_mask": sample["loss_mask"]}


def padded_elsewhere(sample):
    padded = {name: [0, 0, *each] for name, each in sample.items()}
    return {**padded, "attention_mask": [0, 0] + [1] * len(sample["input_ids"])}


@pytest.mark.parametrize(
    ("data", "read", "options"),
    [
        ("loose", {}, {}),
        ("loose", {"lists": "numpy"}, {"dataset_kwargs": {"skip_prepare_dataset": True}}),
        ("loose", {"transform": as_completion}, {}),
        ("loose", {"transform": padded_elsewhere}, {"padding_free": True, "max_length": None}),
        ("packed", {}, {}),
        ("packed", {"batch_format": "numpy"}, {"packing": True, "max_length": 32}),
    ],
)
def test_tokenized_samples_and_packs_have_the_loss_of_their_masks(make, request, data, read, options):
    trainer = make("SFT", whole(request.getfixturevalue(data), **read), **options)
    losses = trainer.evaluate()["eval_loss"], trainer.train().training_loss
    assert losses == pytest.approx((loss_alone(tiny(), DOCUMENTS),) * 2, rel=1e-5)


def test_packs_longer_than_the_default_max_length_are_not_cut(make, tmp_path):
    long = list(documents(200))
    trainer = make("SFT", whole(staged(tmp_path, long, pack=1040)))
    (batch,) = trainer.get_train_dataloader()
    assert (batch["labels"] != -100).sum() == sum(sum(each["loss_mask"]) for each in long)


def test_a_model_that_would_mix_documents_is_refused(make, packed, loose):
    with pytest.raises(shardtool.Error, match="BloomForCausalLM cannot be trained on packs"):
        make("SFT", whole(packed), model=tiny("bloom")).train()
    with pytest.raises(shardtool.Error, match=r"does not keep documents apart.* padding_free"):
        make("SFT", whole(loose), model=tiny("bloom"), padding_free=True, max_length=None).train()


@pytest.mark.parametrize(("method", "form"), [("SFT", "answer"), ("DPO", "pair")])
@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
def test_readers_may_be_given_later_and_by_name(make, raw, tokenizer, tmp_path, method, form):
    first, second, third = (whole(raw, transform=FORMS[form]) for _ in range(3))
    trainer = make(method, first)
    loss = trainer.evaluate()["eval_loss"]
    metrics = trainer.evaluate({"a": first, "b": second})
    assert metrics["eval_a_loss"] == metrics["eval_b_loss"] == trainer.evaluate(second)["eval_loss"] == loss
    assert trainer.predict(third).metrics["test_loss"] == pytest.approx(loss)
    named = trl_trainer(adapter, method, tmp_path, first, {"c": third}, tokenizer, per_device_eval_batch_size=PAIRS)
    assert named.evaluate()["eval_c_loss"] == loss


def test_a_reference_model_that_follows_the_policy_is_resumed_too(make, raw, tmp_path):
    def trainer():
        options = {"sync_ref_model": True, "ref_model_sync_steps": 1, "save_strategy": "steps", "save_steps": 2}
        return make("DPO", raw.reader(3), **options)

    unbroken, resumed, checkpoint = trainer(), trainer(), tmp_path / "checkpoint-2"
    unbroken.train()
    resumed.train(str(checkpoint))
    assert weights(resumed) == weights(unbroken)
    (checkpoint / "shardtool_reference.pt").unlink()
    with pytest.raises(shardtool.Error, match="sync_ref_model has changed the reference model"):
        trainer().train(str(checkpoint))


def test_the_preparation_can_be_sent_to_a_spawned_worker(make, raw):
    reader = make("DPO", whole(raw)).get_train_dataloader().reader
    assert pickle.loads(pickle.dumps(reader)).batch(0, 0) == reader.batch(0, 0)


def unmasked(sample):
    return {"input_ids": sample["input_ids"]}


@pytest.mark.parametrize(
    ("data", "read", "options", "message"),
    [
        ("raw", {"transform": as_chat}, {"packing": True}, r"^packing=True .* `reshard --tokenizer NAME --pack 1024`"),
        ("loose", {}, {"eval_packing": True}, "or pass eval_packing=False"),
        ("loose", {"shuffle": False}, {"shuffle_dataset": True}, "Leave out its shuffle=False"),
        ("loose", {"batch_format": "numpy"}, {}, "Leave out the Reader's batch_format"),
        ("loose", {}, {"assistant_only_loss": True}, "Leave assistant_only_loss out"),
        ("loose", {}, {"completion_only_loss": False}, "Leave the option out, or drop the mask"),
        ("loose", {"transform": unmasked}, {"completion_only_loss": True}, "tokenized and have no mask"),
        ("packed", {}, {"max_length": 16}, "would cut packs of 32 tokens"),
        ("packed", {}, {"pad_to_multiple_of": 64}, "Leave pad_to_multiple_of out"),
        ("packed", {}, {"packing": True, "packing_strategy": "wrapped"}, "Leave packing_strategy out"),
        ("raw", {}, {"precompute_ref_log_probs": True}, "Leave it out, and the reference model gives the same"),
    ],
)
def test_an_option_that_a_reader_cannot_honour_is_refused(make, request, data, read, options, message):
    method = "DPO" if "precompute_ref_log_probs" in options else "SFT"
    with pytest.raises(shardtool.Error, match=message):
        make(method, whole(request.getfixturevalue(data), **read), **options)


def test_rows_of_two_forms_are_refused(make, raw):
    def mixed(row):
        return FORMS["answer" if len(row["chosen"][0]["content"]) % 2 else "chat"](row)

    with pytest.raises(shardtool.Error, match=r"prepares all rows as it does the first, .* Give them one form"):
        make("SFT", whole(raw, transform=mixed)).train()


class Shouting(trl.SFTTrainer):
    def _prepare_dataset(self, dataset, *others):
        return super()._prepare_dataset(dataset.map(lambda row: {"text": row["text"].upper()}), *others)


@pytest.mark.parametrize("base", [Trainer, adapter.SFTTrainer])
def test_a_subclass_of_trls_takes_readers_with_ours_put_first(raw, tokenizer, tmp_path, base):
    class Mine(base, Shouting): ...

    reader, args = whole(raw, transform=FORMS["text"]), arguments(tmp_path, trl.SFTConfig, PAIRS)
    ours = Mine(tiny(), args, None, reader, processing_class=tokenizer)
    stock = Shouting(tiny(), args, None, datasets.Dataset.from_list(reader.batch(0, 0)), processing_class=tokenizer)
    assert ours.train().training_loss == pytest.approx(stock.train().training_loss, rel=1e-5)


def test_a_preparation_of_the_whole_dataset_is_refused(raw, tokenizer, tmp_path):
    class Skipping(adapter.SFTTrainer):
        def _prepare_dataset(self, dataset, *others):
            return super()._prepare_dataset(dataset.skip(1), *others)

    with pytest.raises(shardtool.Error, match="more than a map or a filter of single rows"):
        Skipping(tiny(), arguments(tmp_path, trl.SFTConfig), None, raw.reader(), processing_class=tokenizer)


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_a_trainer_that_groups_its_prompts_is_refused_a_reader(raw, tokenizer, tmp_path, method):
    class Mine(Trainer, getattr(trl, f"{method}Trainer")): ...

    def reward(prompts, **_):
        groups.append(prompts)
        return list(range(len(prompts)))

    def trainer(data):
        args = arguments(
            tmp_path, getattr(trl, f"{method}Config"), beta=0, num_generations=2, max_completion_length=2, max_steps=1
        )
        return Mine(tiny(), reward, args, data, processing_class=tokenizer)

    groups, reader, message = [], raw.reader(), f"{method}Trainer chooses the samples of each batch itself"
    with pytest.raises(shardtool.Error, match=message):
        trainer(reader)
    with_dataset = trainer(datasets.Dataset.from_dict({"prompt": list("abcd")}))
    with_dataset.train()
    assert groups[0][::2] == groups[0][1::2]
    with_dataset.train_dataset = reader
    for action in with_dataset.train, lambda: with_dataset.evaluate(reader):
        with pytest.raises(shardtool.Error, match=message):
            action()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    staged(folder / "packs", DOCUMENTS, world_size=2, pack=32)
    return staged(folder, ROWS, world_size=2).launch("fine_tuning", imports=[*HUGGING_FACE, "shardtool.adapters.trl"])


@pytest.mark.parametrize("run", ["SFT", "DPO", "packs"])
def test_two_ranks_resume_to_the_same_weights(reports, run):
    """The unbroken run evaluates first, after which the stock Trainer would no longer average its gradients."""
    first, second = (report[run] for report in reports)
    assert first["weights"] == first["resumed"] == second["weights"] == second["resumed"] != first["whole"]
    assert results(first["evaluated"]) == results(second["evaluated"])


def test_two_ranks_evaluate_each_pair_once(make, reports):
    stock = make("DPO", datasets.Dataset.from_list(ROWS), trl)
    losses = [reports[0]["DPO"][f"{run}, evaluated"] for run in ("whole", "even", "singly")]
    assert losses == pytest.approx([stock.evaluate()["eval_loss"]] * 3, rel=1e-5)


def test_two_ranks_take_the_step_that_trl_takes_on_all_rows(make, reports):
    rows = datasets.Dataset.from_list(list(map(as_chat, ROWS)))
    stock = make("SFT", rows, trl, assistant_only_loss=True, optim="sgd", max_grad_norm=0)
    stock.train()
    for run in "whole", "even", "singly":
        assert reports[0]["SFT"][run] == pytest.approx(weights(stock), abs=1e-7)


def test_the_probe_leaves_a_sharded_model_as_it_was(reports):
    plain, probed = reports[0]["fsdp"]
    assert plain == probed and len(plain) > 1


def test_batches_are_not_split_among_the_ranks(reports):
    assert "Leave split_batches out" in reports[0]["split"]


def test_sigterm_to_one_rank_stops_both_at_one_step(reports):
    assert [report["sigterm"] for report in reports] == [[["checkpoint-2"], True]] * 2
