"""The examples that start from media files."""

import re

import pytest

from tests.examples.test_placement import printed_by

pytest.importorskip("torch")
pytestmark = [pytest.mark.slow, pytest.mark.frameworks]


def test_two_ranks_learn_from_every_clip_with_little_filler(tmp_path):
    pytest.importorskip("av")
    text = printed_by("speech_budget.py", tmp_path)
    epochs = re.findall(r"(\d+) clips in (\d+) steps, (\d+)% filler, loss (\S+)", text)
    clips, steps, filler, losses = (list(map(float, each)) for each in zip(*epochs, strict=True))
    assert clips == [300] * 3 and max(filler) < 25 and losses[-1] < 0.2
    assert max(steps) < 30  # Batches that had room for the longest clip would take 50.


def test_every_photo_comes_in_a_batch_of_its_own_shape(tmp_path):
    text = printed_by("aspect_buckets.py", tmp_path)
    counts = {size: int(count) for size, count in re.findall(r"(\d+ x \d+): (\d+) of", text)}
    assert list(counts) == ["23 x 45", "27 x 38", "32 x 32", "38 x 27", "45 x 23", "64 x 16"]
    assert sum(counts.values()) == 300 and counts["64 x 16"] == 1
    assert float(re.findall(r"loss (\S+)", text)[-1]) < 0.1
