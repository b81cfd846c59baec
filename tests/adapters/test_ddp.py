import pytest

from tests.adapters.job import SAMPLES, STARTS, STEPS, Job

pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def reports(job):
    Job.create(job.folder / "other", seed=1)
    return job.launch("ddp")


@pytest.mark.parametrize("run", ["unbroken", "mid-epoch", "epoch end"])
def test_the_model_sees_the_readers_batches(job, reports, run):
    assert [report[run] for report in reports] == [job.expected(rank)[STARTS[run] :] for rank in range(2)]


def test_the_ranks_seek_together(job, reports):
    assert [report["sought"] for report in reports] == [job.expected(rank)[STEPS + 2 :] for rank in range(2)]


def test_every_rank_has_the_same_state(reports):
    assert reports[0]["states"] == reports[1]["states"]


def test_tensor_parallel_peers_get_identical_batches_and_augmentations(job, reports):
    assert reports[0]["peers"] == reports[1]["peers"]
    assert [batch["id"] for batch in reports[0]["peers"]] == job.expected(epochs=1, ranks_per_node=1)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("manifest", "Ranks disagree on the manifest"),
        ("batch size", "disagree on the batch size: rank 0 has 4 and rank 1 has 5"),
        ("remainder", "rank 0 has pad and rank 1 has drop"),
        ("position", "rank 0 has epoch 0, sample 0 and rank 1 has epoch 0, sample 8"),
        ("sought apart", "rank 0 has epoch 1, sample 0 and rank 1 has epoch 1, sample 8"),
        ("same place", "2 of them read as data rank 0 but 0 as data rank 1"),
        ("unstaged", "Rank 1 cannot read: Node 0 of"),
        ("partial group", "do not cover the manifest evenly"),
        ("foreign group", "is not in the process_group"),
    ],
)
def test_every_rank_hears_what_is_wrong(reports, case, message):
    for report in reports:
        assert message in report[case]


@pytest.mark.parametrize("case", ["opted out", "own group"])
def test_ranks_outside_the_check_may_differ(reports, case):
    assert [report[case] for report in reports] == [None, None]


def test_a_rank_that_iterates_alone_is_told_how_to_opt_out(reports):
    assert "Not every rank began" in reports[0]["alone"]
    assert "check_ranks=False" in reports[0]["alone"]


@pytest.mark.slow
def test_a_masked_validation_mean_is_the_same_on_one_two_and_three_ranks(tmp_path):
    mean = sum(number**2 for number in range(SAMPLES)) / SAMPLES
    assert Job.create(tmp_path).launch("validation", ranks=3)[0] == {"1": mean, "2": mean, "3": mean}
