"""How --memory sets run size, fan-out and rounds, and the cost model that follows from them."""

import pickle
import tracemalloc
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardtool
from benchmarks.programs import cost_model
from benchmarks.programs.cost_model import GB, MB, TB
from shardtool.engines.budget import Budget, jobs_that_fit
from shardtool.resharding.scatter import ScatterJob
from shardtool.resharding.spill import Piece, into_buckets
from tests.support.data import contents, make_source, write_table

sizes = st.integers(20, 50).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))


@settings(max_examples=200)
@given(st.integers(200 * MB, 64 * GB), st.integers(1, 128), st.booleans(), sizes)
def test_the_jobs_together_stay_within_memory(memory, wanted, remote, size):
    jobs = jobs_that_fit(memory, wanted, remote)
    budget = Budget.of(memory, jobs, jobs, remote, size)
    assert 1 <= jobs <= wanted
    assert jobs * (3 * budget.run_bytes + 150 * MB) <= memory + 150 * MB
    assert budget.run_bytes < 2**31
    if remote:
        assert budget.run_bytes / budget.fan_out(size) >= 8 * MB


@settings(max_examples=200)
@given(st.integers(200 * MB, 16 * GB), sizes)
def test_requests_stay_near_files_plus_rounds_times_bytes_over_8_mb(memory, size):
    files = max(1, size // (2 * GB))
    cost = cost_model.predict(size, files, files, memory, jobs=1)
    # A round writes and reads every byte, and so do the sources and the shards together.
    assert cost.requests <= 40 + 8 * files + 2.5 * (cost.rounds + 1) * size / (8 * MB)


@pytest.mark.parametrize(
    ("size", "memory", "rounds"), [(10 * GB, GB, 1), (TB, 4 * GB, 2), (100 * TB, 4 * GB, 3), (1000 * TB, 4 * GB, 3)]
)
def test_few_rounds_suffice_on_s3(size, memory, rounds):
    assert cost_model.predict(size, 1000, 1000, memory, jobs=8).rounds == rounds


def test_a_local_spill_takes_100_gb_in_one_round():
    budget = Budget.of(GB, 2, 2, False, 100 * GB)
    assert budget.fan_out(100 * GB) * budget.run_bytes > 100 * GB


def test_a_rerun_with_other_jobs_takes_no_pieces_of_other_ranges():
    """The whole source gets the same ranges with any jobs here, but a small split does not."""

    def jobs_for(share):
        options, spill = SimpleNamespace(shuffle=True), None
        return [ScatterJob(options, spill, "table", Budget(jobs, 48 * MB, False), 10 * GB, share) for jobs in (2, 3)]

    for share, is_same in (Fraction(1), True), (Fraction(1, 100), False):
        one, other = jobs_for(share)
        assert (one.fan_out() == other.fan_out()) == (one.name_of("task") == other.name_of("task")) == is_same


def test_more_rounds_write_the_same_bytes(tmp_path):
    source = make_source(tmp_path / "raw", (3000, 10, 2000), "jsonl", width=300)
    rounds = [
        shardtool.reshard(source, tmp_path / memory, world_size=3, memory=memory, jobs=1).rounds
        for memory in ("1GB", "1KB")
    ]
    assert rounds[0] == 1 < rounds[1]
    assert contents(tmp_path / "1KB") == contents(tmp_path / "1GB")


def test_a_group_larger_than_memory_is_still_put_in_order(tmp_path):
    rows = 20_000
    table = {"user": [int(n % 1000 == 0) for n in range(rows)], "time": [n * 7919 % 50 for n in range(rows)]}
    source = write_table(tmp_path / "raw.parquet", {**table, "id": range(rows)})
    for memory in ("1GB", "1KB"):
        shardtool.reshard(source, tmp_path / memory, nodes=1, group_by="user", order_by="time", memory=memory, jobs=1)
    assert contents(tmp_path / "1KB") == contents(tmp_path / "1GB")


def test_the_model_knows_what_a_piece_costs_the_driver():
    runs = [
        pickle.dumps([Piece(name, n * 2**23, 2**23 + n, 2**63 + n, 999 + n, n, 2**63, 2**63 + n) for n in range(100)])
        for name in (f"{run:032x}.run" for run in range(100))
    ]
    tracemalloc.start()
    try:
        buckets = into_buckets(piece for run in runs for piece in pickle.loads(run))
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held / sum(map(len, buckets)) == pytest.approx(cost_model.PIECE_RECORD_BYTES, rel=0.15)


def test_the_docs_show_what_the_model_says():
    assert cost_model.large_jobs() in (Path(__file__).parents[2] / "benchmarks" / "README.md").read_text()
