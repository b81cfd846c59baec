"""gigatoken may only make tokenizing faster: the ids are those of transformers, whatever it does."""

import json
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardtool
from shardtool.operations import fast_encoding
from shardtool.operations.token_lists import TokenLists
from shardtool.operations.tokenizing import Tokenize
from tests.failures.stops import KILL, Forked, signal_before_publishing
from tests.support import command_line, tokenizers
from tests.support.data import contents, flat, read_shards, write_table

transformers = pytest.importorskip("transformers")
core = pytest.importorskip("tokenizers")
pytest.importorskip("gigatoken")
pytestmark = pytest.mark.frameworks

ROOT = Path(__file__).parents[2]
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")


def hard_texts(special):
    choose = random.Random(1).choices
    marks = [chr(code) for code in (*range(0x300, 0x370), *range(0x1AB0, 0x1AEC), *range(0x1DC0, 0x1E00), 0x93C, 0x897)]
    unicode = [chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    glue = ["a", "e", " ", "  ", "\n", "'s", "'", "1", "."]
    texts = [*(ROOT / "LICENSE").read_text().split("\n\n"), *Path(json.decoder.__file__).read_text().split("\n\n")]
    for pieces in special, marks, unicode:
        texts += ["".join(choose(choose(pieces, k=4) + glue, k=1 + n % 12)) + "." for n in range(400)]
    # Unicode 17 made letters of these. Where `tokenizers` does not know that yet, the two split them differently.
    return [*texts, "a\u088f's", "\ua7ce's", "\U000323b0's", "", " ", "-" * 3000]


def libraries(result):
    return dict(sum((Counter({each.library: each.documents}) for each in result.tokenized), Counter()))


def assert_ids_of_transformers(go, tokenizer, texts):
    found = [each["input_ids"] for each in go.resharded([{"text": each} for each in texts], tokenizer=tokenizer)]
    end = [tokenizer.eos_token_id]
    expected = [ids if ids[-1:] == end else ids + end for ids in tokenizer(texts, verbose=False)["input_ids"]]
    start = tokenizer.bos_token_id
    assert found == [ids[1:] if start in tokenizer("a")["input_ids"] and ids[1] == start else ids for ids in expected]
    assert not any("done again" in each.reason for each in go.result.tokenized)


@pytest.mark.slow
@pytest.mark.parametrize("name", tokenizers.REAL)
def test_real_tokenizers_give_their_own_ids(go, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizers.real(name))
    texts = hard_texts(tokenizer.all_special_tokens)
    assert_ids_of_transformers(go, tokenizer, texts)
    used = libraries(go.result)
    assert used["gigatoken"] > len(texts) * 0.8 if name in ("gpt2", "roberta") else used == {"tokenizers": len(texts)}


def trained(pattern=None, normalizer=None, added=(), prefix_space=False):
    """Its merges join the hard characters with their neighbours, so the ids show where it splits a text."""
    tokenizer, splitters = core.Tokenizer(core.models.BPE()), core.pre_tokenizers
    tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = splitters.ByteLevel.alphabet()
    trainer = core.trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["the"] * 99 + [each for each in hard_texts(["<a>"]) if len(each) < 60], trainer)
    as_bytes = splitters.ByteLevel(add_prefix_space=prefix_space, use_regex=not pattern)
    split = pattern and splitters.Split(core.Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = splitters.Sequence([split, as_bytes]) if pattern else as_bytes
    tokenizer.normalizer = normalizer and getattr(core.normalizers, normalizer)()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.add_tokens([core.AddedToken(text, **rules) for text, rules in added])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")


RULES = [("<a>", {"lstrip": True}), ("<b>", {"rstrip": True}), ("ae", {"single_word": True}), ("<|", {})]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "is_fast"),
    [
        ({"pattern": LLAMA3}, True),
        ({"pattern": QWEN2, "normalizer": "NFC"}, True),
        ({"added": RULES}, True),
        ({"pattern": r"\w+|\W"}, False),
        ({"normalizer": "Lowercase"}, False),
        ({"prefix_space": True}, False),
    ],
)
def test_so_do_tokenizers_with_other_settings(go, settings, is_fast):
    assert_ids_of_transformers(go, trained(**settings), hard_texts(["<|end|>", "<a>", "<b>", "ae"]))
    assert ("gigatoken" in libraries(go.result)) == is_fast


@pytest.fixture(scope="module")
def tokenizer():
    return trained()


@pytest.fixture(autouse=True)
def fresh_encoder():
    fast_encoding.encoder_for.cache_clear()
    yield
    fast_encoding.encoder_for.cache_clear()


@pytest.fixture
def spoil(monkeypatch):
    """Makes gigatoken encode the texts with a word letter by letter, which spells them, or drop their last letter."""

    def spoil(word, spells=True):
        def encoded(library, texts):
            def ids_of(text):
                parts = [text] if word not in text else text if spells else [text[:-1]]
                return [token for part in parts for token in library.encode(part).tolist()]

            return TokenLists.of(list(map(ids_of, texts.to_pylist())))

        monkeypatch.setattr(fast_encoding, "_encoded", encoded)

    return spoil


def source_with(folder, is_sampled):
    """Two files. The second has a zebra in one row that is sampled, and in one that is not, or only in the latter."""
    sampled = fast_encoding.are_sampled(1, np.arange(1000))
    zebras = {np.flatnonzero(~sampled)[0], *np.flatnonzero(sampled)[-1:].tolist() * is_sampled}
    write_table(folder / "a.parquet", {"text": [f"the text {n}" for n in range(1000)]})
    write_table(folder / "b.parquet", {"text": [f"the {'zebra' * (n in zebras)} {n}" for n in range(1000)]})
    return folder


@pytest.mark.parametrize("spells", [True, False])
@pytest.mark.parametrize("options", [{"pack": 32, "skip_bad": True}, {"split": "a=0.5,b=0.5", "keep": "text"}])
def test_after_a_difference_all_is_encoded_again(tmp_path, go, tokenizer, spoil, spells, options):
    source = source_with(tmp_path, is_sampled=spells)
    expected = contents(go.reshard(source, tokenizer=tokenizer, **options))
    assert libraries(go.result) == {"gigatoken": 2000}
    spoil("zebra", spells)
    assert contents(go.reshard(source, tokenizer=tokenizer, **options)) == expected
    (way,) = go.result.tokenized
    assert (way.library, way.documents) == ("tokenizers", 2000)
    assert ("the text 'the zebra" if spells else "do not spell") in way.reason


@pytest.mark.parametrize("before", ["shard-00001", "index.json"])
def test_a_resumed_job_keeps_nothing_from_before_the_difference(tmp_path, tokenizer, spoil, before):
    source = source_with(tmp_path / "raw", is_sampled=True)

    def reshard(name, **options):
        return shardtool.reshard(source, tmp_path / name, world_size=2, tokenizer=tokenizer, pack=32, **options)

    def killed():
        signal_before_publishing(before)
        reshard("out", jobs=1)

    reshard("right", jobs=1)
    spoil("zebra")
    assert Forked(killed).outcome() == KILL
    result = reshard("out", jobs=1, memory="20MB")
    assert result.reused_shards and libraries(result) == {"tokenizers": 2000}
    assert contents(tmp_path / "out") == contents(tmp_path / "right")


def test_a_python_source_is_refused_and_the_advice_works(go, tokenizer, spoil, monkeypatch):
    spoil("zebra")
    message = go.refusal([{"text": "the zebra"}], tokenizer=tokenizer, skip_bad=True)
    assert "'the zebra'" in message and "SHARDTOOL_NO_GIGATOKEN=1" in message
    monkeypatch.setenv("SHARDTOOL_NO_GIGATOKEN", "1")
    assert_ids_of_transformers(go, tokenizer, ["the zebra"])


def test_switching_it_off_makes_another_job(tmp_path, tokenizer, monkeypatch):
    source = write_table(tmp_path / "a.jsonl", {"text": ["a"]})
    shardtool.reshard(source, tmp_path / "out", world_size=1, tokenizer=tokenizer)
    monkeypatch.setenv("SHARDTOOL_NO_GIGATOKEN", "1")
    result = shardtool.reshard(source, tmp_path / "out", world_size=1, tokenizer=tokenizer, overwrite=True)
    assert libraries(result) == {"tokenizers": 1} and not result.reused_shards


@pytest.mark.parametrize("cause", ["probe", "not installed"])
def test_the_usual_library_steps_in(go, tokenizer, spoil, monkeypatch, cause):
    spoil("  ") if cause == "probe" else monkeypatch.setitem(sys.modules, "gigatoken", None)
    assert_ids_of_transformers(go, tokenizer, ["the  text"])
    (way,) = go.result.tokenized
    assert way.library == "tokenizers" and cause in way.reason


def test_emptying_the_cache_changes_nothing(go, tokenizer, monkeypatch):
    monkeypatch.setattr(fast_encoding, "_CACHE_BYTES", -(2**40))
    monkeypatch.setattr(fast_encoding, "_STEP_BYTES", 100)
    assert_ids_of_transformers(go, tokenizer, [f"the text {n}" for n in range(50)])
    assert libraries(go.result) == {"gigatoken": 50}


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize("options", [{}, {"format": "arrow"}, {"pack": 8}, {"pack": 8, "keep": "id,url"}])
def test_columns_and_dicts_give_the_same_bytes(tmp_path, go, tokenizer, monkeypatch, suffix, options):
    texts = ["", "é " * 20, "ended<|end|> \n", "<|end|>", *(f"the text {n}" for n in range(60))]
    columns = {"id": pa.array(range(64), pa.int16()), "text": texts, "url": [None, "ü"] * 32, "input_ids": [[1]] * 64}
    source = write_table(tmp_path / f"a.{suffix}", columns if suffix == "parquet" else pa.table(columns).to_pydict())
    options |= {"tokenizer": tokenizer, "shuffle": True, "shard_size": 500}
    with monkeypatch.context() as patch:
        if "pack" in options or suffix == "parquet":
            patch.delattr(Tokenize, "apply")
        in_columns = contents(go.reshard(source, **options))
    monkeypatch.setattr(Tokenize, "plain_texts", lambda *_: None)
    assert contents(go.reshard(source, **options)) == in_columns


@pytest.mark.slow
def test_the_command_says_which_library_ran(tmp_path):
    pq.write_table(pa.table({"text": ["Hello.", "Fill <mask> in."]}), tmp_path / "a.parquet")
    flags = "--world-size", 1, "--no-shuffle", "--tokenizer", tokenizers.real("roberta")
    said = " ".join(command_line.run("reshard", "a.parquet", "out", *flags, cwd=tmp_path).stdout.split())
    assert "Encoded 1 document with gigatoken" in said and "Encoded 1 document with tokenizers" in said
    assert flat(read_shards(tmp_path / "out"))[0]["input_ids"] == [0, 31414, 4, 2]


def test_ids_that_need_more_than_two_bytes_are_packed_whole(tmp_path, go):
    vocabulary = {f"w{number}": number for number in range(2**16 + 1)}
    words = core.Tokenizer(core.models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = core.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1")
    (pack,) = go.resharded([{"text": "w65535 w65536"}], tokenizer=tokenizer, pack=3)
    assert pack["input_ids"] == [65535, 65536, 1]
