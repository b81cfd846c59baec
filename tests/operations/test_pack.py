"""`--pack`, on token ids that are there already."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from shardtool.operations.packing import best_fit
from shardtool.resharding import packs
from tests.support import command_line
from tests.support.data import contents, flat, read_shards, write_table
from tests.support.packs import documents_of


def numbered(lengths):
    """Documents in which no token comes twice."""
    return [ids.tolist() for ids in np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])]


def random_documents(count, most):
    return numbered(random.Random(0).choices(range(1, most), k=count))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_best_fit_is_what_the_plain_rule_gives(lengths):
    gaps = []
    for length in sorted(lengths, reverse=True):
        gap = min((each for each in gaps if each >= length), default=None)
        gaps.remove(gap) if gap else None
        gaps.append((gap or 20) - length)
    rows = best_fit(np.array(lengths), 20)
    assert sorted(flat(rows)) == list(range(len(lengths)))
    assert sorted(20 - sum(lengths[each] for each in row) for row in rows) == sorted(gaps)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl"])
def test_no_token_is_lost_and_only_long_documents_are_cut(tmp_path, go, suffix):
    documents = [*random_documents(600, 100), []]
    source = write_table(tmp_path / f"a.{suffix}", {"input_ids": documents, "id": range(601)})
    samples = go.resharded(source, pack=64, shuffle=True)
    pieces = [ids[first : first + 64] for ids in documents for first in range(0, len(ids), 64)]
    assert sorted(ids for ids, _ in documents_of(samples)) == sorted(pieces)
    assert {(len(each["input_ids"]), tuple(each)) for each in samples} == {(64, ("input_ids", "seq_lengths"))}
    assert all(not any(each["input_ids"][sum(each["seq_lengths"]) :]) for each in samples)
    result, tokens = go.result, sum(map(len, documents))
    assert (result.documents, result.tokens, result.fill) == (600, tokens, tokens / 64 / len(samples))
    assert result.fill > 0.99 and result.format == {"arrow": "arrow"}.get(suffix, "parquet")
    verified = shardtool.verify(result.dataset, against=source)
    assert (verified.problems, verified.digest) == ([], None) and "does not run --pack again" in verified.unchecked[0]


def test_verify_notices_a_source_of_another_length(tmp_path, go):
    dataset = go.reshard(write_table(tmp_path / "a.jsonl", {"input_ids": numbered([3] * 9)}), pack=8)
    other = write_table(tmp_path / "b.jsonl", {"input_ids": numbered([3] * 8)})
    assert "made from 9 samples, but the source has 8" in shardtool.verify(dataset, against=other).problems[0].message


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_bytes_depend_on_neither_jobs_nor_memory(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(packs, "_WINDOW_TOKENS", 0)  # so that there are many windows
    documents = sorted(random_documents(3000, 30), key=len)
    for part in range(3):
        write_table(tmp_path / f"raw/{part}.parquet", {"input_ids": documents[part * 1000 : (part + 1) * 1000]})
    for name, options in ("a", {}), ("b", {"memory": "200kB"}), ("c", {"memory": "1MB"}):
        shardtool.reshard(tmp_path / "raw", tmp_path / name, world_size=2, pack=32, shuffle=shuffle, jobs=1, **options)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(tmp_path / "c")
    assert sorted(ids for ids, _ in documents_of(flat(read_shards(tmp_path / "a")))) == sorted(documents)


def test_packs_show_neither_the_sources_order_nor_their_documents_lengths(tmp_path):
    documents = random_documents(2000, 60)
    shardtool.reshard(({"input_ids": each} for each in documents), tmp_path / "out", world_size=4, pack=64, jobs=1)
    middle, shards = documents[1000][0], read_shards(tmp_path / "out")
    longest = [np.mean([max(each["seq_lengths"]) for each in shard]) for shard in shards]
    halves = Counter(len({ids[0] < middle for ids, _ in documents_of([each])}) for each in flat(shards))
    assert max(longest) - min(longest) < 4 and halves[2] > 0.4 * halves.total()


@pytest.mark.parametrize("format", ["jsonl", "tar"])
def test_packs_can_be_stored_in_any_format(tmp_path, go, format):
    dataset = go.reshard(write_table(tmp_path / "a.parquet", {"input_ids": numbered([3, 5, 4])}), pack=8, format=format)
    assert (go.result.format, go.result.samples, shardtool.verify(dataset).problems) == (format, 2, [])


def test_a_mask_stays_with_its_tokens_and_a_long_chat_is_a_bad_sample(tmp_path, go):
    columns = {"input_ids": numbered([3, 9, 2, 9]), "loss_mask": [[0, 1, 1], [1] * 9, [0, 1], None]}
    source = write_table(tmp_path / "a.parquet", columns)
    assert "row 1: it is a chat of 9 tokens, longer than --pack 8" in go.refusal(source, pack=8)
    samples = go.resharded(source, pack=8, skip_bad=True)
    assert sorted(documents_of(samples)) == [
        ([1, 2, 3], [0, 1, 1]),
        ([13, 14], [0, 1]),
        (list(range(15, 23)), [1] * 8),
        ([23], [1]),
    ]
    assert not any(flat(each["loss_mask"][sum(each["seq_lengths"]) :] for each in samples))


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ({"text": "a"}, "so it needs --tokenizer"),
        ({"input_ids": [1.5]}, "not a list of token ids"),
        ({"input_ids": [1, None]}, "not a list of token ids"),
        ({"input_ids": [[1], [2]]}, "not a list of token ids"),
        ({"input_ids": [2**31]}, "not a list of token ids"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "a 0 or a 1 for each token"),
        ({"input_ids": [1, 0], "seq_lengths": [1]}, "for one document. Leave out --pack"),
    ],
)
def test_what_cannot_be_packed_is_named(go, sample, cause):
    assert cause in go.refusal([sample], pack=8)


def test_the_command_reports_the_fill(tmp_path):
    source = write_table(tmp_path / "a.jsonl", {"input_ids": [[1, 2, 3]] * 4})
    done = command_line.invoke("reshard", source, tmp_path / "out", "--world-size", 1, "--pack", 8)
    assert "Pack: 4 documents of 12 tokens in 2 rows of 8, 75.0% full" in done.stdout
    assert "Not checked: " in command_line.invoke("verify", tmp_path / "out", "--against", source).stdout


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("columns", "document"),
    [
        ({"labels": [-100, 6, 7, 8]}, ([5, 6, 7, 8], [0, 1, 1, 1])),
        ({"labels": [5, 6, 7, 8], "attention_mask": [1] * 4, "position_ids": [0, 1, 2, 3]}, ([5, 6, 7, 8], None)),
        ({"attention_mask": [1, 1, 0, 0]}, ([5, 6], None)),
        (
            {"attention_mask": [0, 1, 1, 1], "labels": [-100, -100, 7, 8], "position_ids": [1, 0, 1, 2]},
            ([6, 7, 8], [0, 1, 1]),
        ),
        ({"completion_mask": [0, 0, 1, 1]}, ([5, 6, 7, 8], [0, 0, 1, 1])),
        ({"assistant_masks": [0, 1, 0, 1], "loss_mask": [False, False, True, True]}, ([5, 6, 7, 8], [0, 0, 0, 1])),
        ({"label_mask": [0, 0, 1, 1], "special_tokens_mask": [1, 0, 0, 0]}, ([5, 6, 7, 8], [0, 0, 1, 1])),
        ({"loss_mask": [0.0, 1.0, 1.0, 0.0]}, ([5, 6, 7, 8], [0, 1, 1, 0])),
        ({"labels": 1}, ([5, 6, 7, 8], None)),
    ],
)
def test_what_other_columns_say_of_the_tokens_is_carried_into_the_pack(tmp_path, go, format, columns, document):
    table = {name: [value] for name, value in {"input_ids": [5, 6, 7, 8], **columns}.items()}
    assert documents_of(go.resharded(write_table(tmp_path / f"a.{format}", table), pack=8)) == [document]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"labels": [6, 7, 8, -100]}, "'labels' are not its own ids"),
        ({"labels": [1, 2]}, "'labels' are not its own ids"),
        ({"attention_mask": [1, 1, 2, 2]}, "'attention_mask' does not have a 0 or a 1"),
        ({"answer_mask": [0, 0, 1, 1]}, "would lose its 'answer_mask'"),
        ({"position_ids": [0, 1, 0, 1]}, "packed already"),
    ],
)
def test_columns_whose_meaning_a_pack_cannot_hold_are_refused(go, columns, cause):
    rows = [{"input_ids": [5, 6, 7, 8], **columns}]
    assert cause in go.refusal(rows, pack=8)
    mended = go.resharded(rows, pack=8, map=lambda each: {"input_ids": each["input_ids"]})
    assert documents_of(mended) == [([5, 6, 7, 8], None)]


def test_a_long_document_whose_labels_mask_nothing_is_cut_like_any_other(go):
    packs = go.resharded([{"input_ids": [*range(6)], "labels": [*range(6)]}], pack=4)
    assert sorted(documents_of(packs)) == [([0, 1, 2, 3], None), ([4, 5], None)]
