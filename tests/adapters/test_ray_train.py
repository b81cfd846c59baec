import pytest

from tests.adapters.job import ROOT, STARTS, Job, run_all
from tests.support.ray import loopback_environment

pytest.importorskip("torch")
pytest.importorskip("ray")
pytestmark = pytest.mark.frameworks


@pytest.mark.slow
def test_workers_that_stage_first_see_the_readers_batches(tmp_path):
    job = Job.create(tmp_path, stage=False)
    run_all([(job.command("ray_train"), loopback_environment(tmp_path) | {"PYTHONPATH": str(ROOT)})])
    for rank, report in enumerate(job.reports()):
        for run in "unbroken", "mid-epoch", "epoch end":
            assert report[run] == job.expected(rank)[STARTS[run] :]
