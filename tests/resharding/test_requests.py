"""Requests grow with files plus bytes, never with sources times outputs. Ray runs the same tasks."""

import pytest

import shardtool
from benchmarks.programs.cost_model import observed, predict, write_sources
from tests.support.cases import sampled


def reshard_within(s3, folder, files, samples, memory):
    size, bucket = write_sources(folder, files, samples, 2000), s3.new_bucket()
    s3.upload(folder, f"{bucket}/raw")
    made = shardtool.reshard(f"{bucket}/raw", f"{bucket}/even", nodes=4, shards=files, memory=memory, jobs=1)
    assert (made.samples, made.shards) == (files * samples, files)
    return made, predict(size, files, files, memory, jobs=1)


@sampled("files", [80, 1000], one_in=2)
@pytest.mark.slow
def test_many_sources_and_as_many_outputs(s3, proxy, tmp_path, files):
    made, model = reshard_within(s3, tmp_path, files, 3, 10**9)
    assert made.rounds == 1
    assert len(proxy.requests) <= 2 * files + (3 + 2) * files + 60  # A shard takes 3, and its origins 2.
    assert len(proxy.requests) == pytest.approx(model.requests, rel=0.02)


@pytest.mark.slow
def test_small_memory_adds_a_round_and_not_a_read_for_each_pair(s3, proxy, tmp_path):
    made, model = reshard_within(s3, tmp_path, 60, 40, 3_000_000)
    real = observed(made.rounds, proxy.requests)
    assert real.rounds == model.rounds == 2

    runs = made.bytes / 1_000_000
    spill_reads = [each for each in proxy.requests if each.method == "GET" and each.path.endswith(".run")]
    assert len(spill_reads) <= 1.5 * real.rounds * runs * 4, "four pieces to a run"
    assert real.requests == pytest.approx(model.requests, rel=0.1)
    assert real.moved_bytes == pytest.approx(model.moved_bytes, rel=0.15)
