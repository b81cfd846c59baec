"""The examples of alignment, windows, weights and operations."""

import re
import runpy
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest

import shardtool
from tests.adapters.fork_server import starting_quickly
from tests.support import tokenizers

EXAMPLES = Path(__file__).parents[2] / "examples"


def printed_by(example, folder, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=starting_quickly())
    assert done.returncode == 0, done.stderr
    assert not list(folder.iterdir())
    return done.stdout


def figures(text):
    """The numbers of each `label: 1 2 3` line."""
    return {label: list(map(float, rest.split())) for label, rest in re.findall(r"(.*): (.*)", text)}


@pytest.mark.slow
def test_two_parties_learn_only_when_their_rows_are_aligned(tmp_path):
    losses = figures(printed_by("vertical_federated.py", tmp_path))
    aligned, unaligned = losses["aligned loss by epoch"], losses["unaligned loss by epoch"]
    assert aligned == sorted(aligned, reverse=True) and aligned[-1] < 0.02 * aligned[0]
    assert min(unaligned) > 0.9 * max(unaligned) > aligned[0]


def test_a_forecast_from_windows_beats_repeating_the_last_value(tmp_path):
    found = figures(printed_by("forecast_windows.py", tmp_path))
    assert found["windows by node"] == [1120, 1120] and found["sensors too short for a window"] == [1]
    assert found["epoch 3 loss"][0] < 0.005  # the noise alone accounts for 0.0025
    assert found["loss of repeating the last value"][0] > 0.2


@pytest.mark.slow
@pytest.mark.frameworks
def test_a_mix_is_annealed_and_loses_two_nodes_without_a_repeat(tmp_path):
    text = printed_by("anneal_mix.py", tmp_path)
    assert re.findall(r"lost node (\d)", text) == ["1", "2"]
    # The 26,240 tokens are 1,640 samples: 15 steps on four nodes, 15 on three and 50 on two.
    counts = [int(count) for count in re.findall(r"\w+: (\d+) samples, \1 different", text)]
    assert counts == pytest.approx([1230 * 0.75, 410, 410 * 0.75], abs=1) and sum(counts) == 1640
    losses = list(map(float, re.findall(r"loss (\S+)", text)))
    assert len(losses) == 16 and losses[-1] < losses[0] / 2


@pytest.mark.slow
@pytest.mark.frameworks
def test_jax_learns_from_packs_and_compiles_once(tmp_path):
    pytest.importorskip("jax")
    text = printed_by("train_jax.py", tmp_path)
    losses = list(map(float, re.findall(r"loss (\S+)", text)))
    assert re.findall("compiling for (.*)", text) == ["(8, 63)"] and min(losses) < losses[0] / 4
    assert 60_000 <= int(re.search(r"'tokens': (\d+)", text)[1]) < 60_600


@pytest.mark.frameworks
def test_the_functions_for_torchtitan_and_megatron_give_shifted_rows_and_resume(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    shardtool.reshard([{"input_ids": list(range(n, n + 5))} for n in range(1, 40)], "web", world_size=1, pack=16)
    shardtool.stage(shardtool.plan("web", output="run.json", world_size=1, tokens=300).manifest, to="run-disk")
    example = runpy.run_path(str(EXAMPLES / "titan_and_megatron.py"))
    steps = list(example["build_dataloader"](1, 0, None, Namespace(training=Namespace(local_batch_size=3))))
    later = example["micro_batches"](Namespace(micro_batch_size=3, consumed_train_samples=6), 0, 1)
    for (inputs, labels), batch in zip(steps[2:], later, strict=True):
        assert inputs["input"].shape == (3, 15) and inputs["input"].equal(batch["tokens"])
        assert (labels == inputs["input"] + 1).equal(batch["loss_mask"] > 0) and batch["loss_mask"].any()


@pytest.mark.slow
def test_averaging_beats_a_client_whose_labels_are_skewed(tmp_path):
    found = figures(printed_by("federated_averaging.py", tmp_path))
    by_class = list(zip(*(found[f"client {n}'s labels"] for n in range(5)), strict=True))
    assert sum(map(max, by_class)) > 0.5 * sum(map(sum, by_class))
    # The classes overlap, so the same model reaches only 0.86 with all the data in one place.
    assert found["averaged"][0] > max(0.82, found["client 0 alone"][0] + 0.1)


@pytest.mark.slow
@pytest.mark.frameworks
@pytest.mark.parametrize("example", ["pretrain_packed.py", "finetune_chats.py"])
def test_a_model_learns_from_packs(tmp_path_factory, tmp_path, example):
    tokenizers.bytewise(folder := tmp_path_factory.mktemp("tokenizer"), "unmarked")
    losses = list(map(float, re.findall(r"loss (\d+\.\d+)", printed_by(example, tmp_path, folder))))
    assert losses[-1] < min(1, losses[0])


@pytest.mark.slow
@pytest.mark.frameworks
def test_a_model_learns_from_chats_and_then_from_preferences(tmp_path_factory, tmp_path):
    pytest.importorskip("trl")
    tokenizers.bytewise(folder := tmp_path_factory.mktemp("tokenizer"), "unmarked")
    text = printed_by("finetune_trl.py", tmp_path, folder)
    found = re.findall(r"(SFT|DPO): loss ([\d.]+) before, and loss ([\d.]+) after", text)
    assert [(name, float(after) < float(before) / 2) for name, before, after in found] == [("SFT", True), ("DPO", True)]


def test_a_mix_follows_its_weights_and_new_ones_fetch_nothing(tmp_path):
    text = printed_by("weighted_mix.py", tmp_path)
    first, second = map(int, re.findall(r"fetched (\d+) bytes", text))
    assert first > second == 0
    counts = [tuple(map(int, pair)) for pair in re.findall(r"(\d+) drawn, (\d+) different", text)]
    assert counts[:4] == [(700, 700), (300, 100), (700, 900), (300, 100)]
    assert counts[4:] == [(250, 250), (750, 100), (250, 500), (750, 100)]
