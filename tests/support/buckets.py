"""Utterances to put in buckets."""

import numpy as np

import shardtool
from tests.support.data import write_table

LANGUAGES = ["en"] * 150 + ["de"] * 40 + ["fr"] * 9 + [None]


def utterances(folder, samples, shards=8, first=0, **options):
    """Their durations are log-normal, from 1 to 30 s. One has a language to itself."""
    durations = np.random.default_rng(first).lognormal(2, 0.7, samples).clip(1, 30)
    languages = ["eu", *(LANGUAGES[n * 7 % len(LANGUAGES)] for n in range(1, samples))]
    write_table(
        folder / "raw/a.parquet", {"id": range(first, first + samples), "duration": durations, "lang": languages}
    )
    return shardtool.reshard(folder / "raw", folder / "speech", world_size=1, shards=shards, jobs=1, **options).dataset


def padded(batch):
    return len(batch) * max(sample["duration"] for sample in batch)


def check_batches(ranks, budget=None, batch_size=None, has_one_language=False):
    assert len(set(map(len, ranks))) == 1
    for batch in (batch for own in ranks for batch in own):
        assert 0 < len(batch) <= (batch_size or len(batch)) and padded(batch) <= (budget or np.inf)
        assert not has_one_language or len({sample["lang"] for sample in batch}) == 1
