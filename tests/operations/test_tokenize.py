"""`--tokenizer`, and what a model makes of the packs."""

import json

import pytest

import shardtool
from tests.failures.stops import KILL, Forked, signal_before_publishing
from tests.support import command_line, tokenizers
from tests.support.cluster import Cluster
from tests.support.data import contents, flat, read_shards, write_table, write_tar
from tests.support.packs import documents_of

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.frameworks

TEXTS = ["Hello, world.", "", " naïve  café\n漢字 🙂", "word " * 40]
CHATS = [
    [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "2+2?"},
        {"role": "assistant", "content": "4 é"},
        {"role": "user", "content": "assistant"},
        {"role": "assistant", "content": "Yes."},
    ],
]


@pytest.fixture
def bytewise(tmp_path):
    tokenizers.bytewise(tmp_path / "tokenizer", "unmarked")
    return tmp_path / "tokenizer"


def trained_text(tokenizer, sample):
    return tokenizer.decode(
        [token for token, counts in zip(sample["input_ids"], sample["loss_mask"], strict=True) if counts]
    )


@pytest.mark.slow
def test_the_real_gpt2_from_the_command_line(tmp_path):
    (tmp_path / "clean.py").write_text("def keep(sample):\n    return sample if sample['id'] % 2 else None\n")
    texts = [f"{TEXTS[n % 4]} {n}" for n in range(400)]
    write_table(tmp_path / "raw/a.jsonl", {"id": range(400), "text": texts})
    flags = "--map", "clean:keep", "--split", "train=0.8,val=0.2", "--tokenizer", tokenizers.real("gpt2"), "--pack", 64
    result = command_line.run_json("reshard", "raw", "ready", "--world-size", 2, "--jobs", 2, *flags, cwd=tmp_path)
    found = [ids for name in ("train", "val") for ids, _ in documents_of(flat(read_shards(tmp_path / "ready" / name)))]
    gpt2 = transformers.AutoTokenizer.from_pretrained(tokenizers.real("gpt2"))
    assert sorted(found) == sorted([*gpt2(text)["input_ids"], 50256] for text in texts[1::2])
    assert (result["documents"], result["tokens"]) == (200, sum(map(len, found)))
    assert [(operation["name"], operation["samples_in"]) for operation in result["steps"]] == [
        ("map", 400),
        ("split", 200),
        ("tokenize", 200),
        ("pack", 200),
    ]
    assert not shardtool.verify(tmp_path / "ready", against=tmp_path / "raw").problems


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.tar", "a.txt"])
def test_the_text_becomes_ids_and_the_other_columns_stay(tmp_path, go, bytewise, name):
    texts, options = TEXTS, {}
    if name == "a.tar":
        write_tar(tmp_path / name, [(f"{n}.txt", text.encode()) for n, text in enumerate(texts)])
        options = {"text_column": "txt"}
    elif name == "a.txt":
        texts, options = TEXTS[::3], {"read_as": "lines"}
        (tmp_path / name).write_text("\n".join(texts))
    else:
        write_table(tmp_path / name, {"id": range(4), "text": texts})
    samples = go.resharded(tmp_path / name, tokenizer=bytewise, **options)
    decode = transformers.AutoTokenizer.from_pretrained(bytewise).decode
    assert [decode(each.pop("input_ids")) for each in samples] == [text + "<|end|>" for text in texts]
    assert samples[-1] == {"a.tar": {"__key__": "3"}, "a.txt": {}}.get(name, {"id": 3})
    assert (go.result.format, go.result.documents) == ("parquet", len(texts))


@pytest.mark.parametrize(("is_text", "expected"), [(False, "a<|end|>"), (True, "a<|end|> \n<|end|>")])
def test_white_space_is_dropped_only_after_a_real_end_token(tmp_path, go, is_text, expected):
    tokenizer = tokenizers.bytewise(tmp_path / "tokenizer", split_special_tokens=is_text)
    (sample,) = go.resharded([{"text": "a<|end|> \n"}], tokenizer=tokenizer)
    assert tokenizer.decode(sample["input_ids"]) == expected
    assert sample["input_ids"].count(tokenizer.eos_token_id) == 1


def test_a_text_inside_a_column_is_sent_to_map(go, bytewise):
    message = go.refusal([{"meta": {"body": "a"}}], tokenizer=bytewise, text_column="meta.body")
    assert "make a column of 'meta.body' with --map" in message


def test_a_tokenizer_in_plain_python_that_ends_each_text_itself(go):
    tokenizer = transformers.ByT5Tokenizer()
    samples = go.resharded([{"text": text} for text in TEXTS], tokenizer=tokenizer)
    assert [each["input_ids"] for each in samples] == tokenizer(TEXTS)["input_ids"]


@pytest.mark.slow
def test_the_bytes_depend_on_neither_the_jobs_nor_the_tokenizers_cores(tmp_path, bytewise):
    source = write_table(tmp_path / "a.jsonl", {"text": [f"{n} " * (n % 30) for n in range(2000)]})
    for jobs in 1, 2:
        shardtool.reshard(source, tmp_path / str(jobs), world_size=2, tokenizer=bytewise, pack=128, jobs=jobs)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
    tokenizers.bytewise(bytewise, "marked")
    with pytest.raises(shardtool.Error, match="--overwrite"):
        shardtool.reshard(source, tmp_path / "1", world_size=2, tokenizer=bytewise, pack=128)


@pytest.mark.parametrize("before", ["shard-00001", "index.json"])
def test_a_killed_run_ends_with_the_bytes_of_an_unbroken_one(tmp_path, bytewise, before):
    source = write_table(tmp_path / "a.jsonl", {"text": [f"{n} " * (n % 30) for n in range(200)]})

    def reshard(name):
        return shardtool.reshard(source, tmp_path / name, world_size=2, tokenizer=bytewise, pack=128, jobs=1)

    def killed():
        signal_before_publishing(before)
        reshard("out")

    assert Forked(killed).outcome() == KILL
    assert reshard("out").reused_shards >= 1
    reshard("unbroken")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("template", [*tokenizers.TEMPLATES, "smollm2"])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_only_the_assistants_turns_are_trained_on(tmp_path, go, template, suffix):
    folder = tokenizers.real(template) if template == "smollm2" else tmp_path / "tokenizer"
    tokenizer = (
        transformers.AutoTokenizer.from_pretrained(folder) if folder.exists() else tokenizers.bytewise(folder, template)
    )
    source = write_table(tmp_path / f"a.{suffix}", {"messages": CHATS})
    samples = go.resharded(source, tokenizer=folder, text_column="messages")
    assert [each["input_ids"] for each in samples] == [
        tokenizer.apply_chat_template(each, return_dict=False) for each in CHATS
    ]
    end, last = tokenizer.eos_token, "(last)" if template == "rewriting" else ""  # No prompt supplies that.
    assert [trained_text(tokenizer, each) for each in samples] == [f"{last}Hi{end}", f"4 é{end}{last}Yes.{end}"]


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ({"body": "a"}, "it has no 'text', and --text-column can name one of ['body']"),
        ({"text": None}, "neither text nor a list of messages"),
        ({"text": "\ud800"}, "not valid Unicode"),
        ({"text": [{"from": "human", "value": "Hi"}]}, "is no message with a 'role' and a 'content'"),
        ({"text": CHATS[0][:1]}, "no message with the role 'assistant'"),
        ({"text": CHATS[1]}, "longer than --pack 32, and a chat is never cut"),
    ],
)
def test_a_bad_sample_is_named_or_listed(tmp_path, go, bytewise, sample, cause):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [{"text": "fine"}, sample])))
    message = go.refusal(tmp_path / "a.jsonl", tokenizer=bytewise, pack=32)
    assert "a.jsonl, row 1: " in message and cause in message
    go.reshard(tmp_path / "a.jsonl", tokenizer=bytewise, pack=32, skip_bad=True)
    assert (go.result.documents, len(go.result.skipped)) == (1, 1)


def test_a_tokenizer_that_cannot_do_the_job_is_refused(tmp_path, go):
    tokenizers.bytewise(tmp_path / "plain")
    assert "has no chat template" in go.refusal([{"text": CHATS[0]}], tokenizer=tmp_path / "plain", skip_bad=True)
    assert "Cannot load the tokenizer no/such" in go.refusal([{"text": "a"}], tokenizer="no/such")


class TestAModelOnPacks:
    def model(self, attention="sdpa"):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(vocab_size=258, initializer_range=0.5, attn_implementation=attention, **sizes)
        return transformers.LlamaForCausalLM(config).eval()

    def data(self, go, bytewise, kind):
        """The documents alone, and a manifest of their packs."""
        source = [{"text": each} for each in ([f"{n} é" * n for n in range(1, 12)] if kind == "text" else CHATS * 3)]
        documents = go.resharded(source, tokenizer=bytewise)
        return documents, Cluster(go.reshard(source, tokenizer=bytewise, pack=128) / "manifest.json", go.fresh())

    def loss_alone(self, model, documents):
        total = count = 0
        for document in documents:
            ids = torch.tensor([document["input_ids"]])
            labels = ids.masked_fill(~torch.tensor([document.get("loss_mask", [True])]), -100)
            own = int((labels[:, 1:] != -100).sum())
            total, count = total + own * model(input_ids=ids, labels=labels).loss.item(), count + own
        return total / count

    @pytest.mark.parametrize("kind", ["text", "chats"])
    @pytest.mark.parametrize(("attention", "batch_format"), [("sdpa", "numpy"), ("eager", "samples")])
    def test_has_the_loss_of_the_documents_alone(self, go, bytewise, kind, attention, batch_format):
        model, (documents, cluster) = self.model(attention), self.data(go, bytewise, kind)
        (reader,) = cluster.readers(8, remainder="mask", batch_format=batch_format)
        (batch,) = shardtool.Loader(reader, collate_fn=shardtool.collate_packed)
        assert go.result.samples < len(documents) and batch["input_ids"].shape == (8, 128)
        assert model(**batch.to("cpu")).loss.item() == pytest.approx(self.loss_alone(model, documents), rel=1e-5)
        merged = model(input_ids=batch["input_ids"], labels=batch["labels"]).loss.item()
        assert merged != pytest.approx(self.loss_alone(model, documents), rel=1e-3), "or the test could not fail"

    @pytest.mark.parametrize("kind", ["text", "chats"])
    def test_under_trainer_too(self, go, bytewise, kind):
        from shardtool.adapters.transformers import Trainer

        model, (documents, cluster) = self.model(), self.data(go, bytewise, kind)
        expected, size = self.loss_alone(model, documents), go.result.samples
        options = {"per_device_train_batch_size": size, "max_steps": 1, "save_strategy": "no", "use_cpu": True}
        arguments = transformers.TrainingArguments(go.fresh(), disable_tqdm=True, **options)
        (reader,) = cluster.readers(size)
        trainer = Trainer(model, arguments, shardtool.collate_packed, train_dataset=reader, eval_dataset=reader)
        assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
        assert 0 < trainer.evaluate()["eval_loss"] < expected
