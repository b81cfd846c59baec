"""With no option, each sample counts once under Lightning and Fabric."""

import os

import pytest

from tests.adapters.job import SAMPLES, Job, rendezvous, run_all
from tests.support.data import flat

pytest.importorskip("lightning")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]

from tests.adapters.programs.lightning_metrics import measured  # noqa: E402


def mean_square(ids):
    return pytest.approx(sum(number**2 for number in ids) / len(ids))


def test_one_rank_counts_100_samples_in_batches_of_64(tmp_path):
    results = measured(Job.create(tmp_path, world_size=1, samples=100), 64)
    for stage in "fit", "validate", "test":
        assert [results[stage][name] for name in ("metric", "synced", "sized", "own")] == [mean_square(range(100))] * 4
    assert sorted(results["predict"]) == list(range(100))


@pytest.fixture(scope="module")
def reports(job):
    run_all([(job.command("lightning_metrics"), {**os.environ, **rendezvous()})])
    return job.reports()


@pytest.mark.parametrize("stage", ["fit", "validate", "test"])
@pytest.mark.parametrize("name", ["metric", "synced", "sized"])
def test_two_ranks_of_unequal_length_give_the_true_mean(reports, stage, name):
    assert [report[stage][name] for report in reports] == [mean_square(range(SAMPLES))] * 2


def test_so_does_a_training_epoch(reports):
    assert reports[0]["fit"]["trained"] == mean_square(range(SAMPLES))


def test_without_sync_dist_each_rank_has_the_mean_of_its_own_samples(job, reports):
    for rank, report in enumerate(reports):
        assert report["validate"]["own"] == mean_square(flat(job.expected(rank, epochs=1)))


def test_the_ranks_together_predict_each_sample_once(reports):
    assert sorted(flat(report["predict"] for report in reports)) == list(range(SAMPLES))


def test_all_gather_refuses_only_unequal_rows_and_its_advice_works(job, reports):
    for report in (each["fabric"] for each in reports):
        assert sorted(report["counts"]) == [20, 21]
        assert report["first"] == [flat(job.expected(rank))[:3] for rank in range(2)]
        assert "they have from 20 to 21" in report["all"] and "CatMetric" in report["all"]
        assert report["joined"] == list(range(SAMPLES))
