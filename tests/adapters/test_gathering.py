"""With no option, each sample counts once under accelerate and Trainer."""

import pytest

import shardtool
from tests.adapters.fork_server import HUGGING_FACE
from tests.adapters.job import SAMPLES, Job
from tests.support.data import make_source

for name in "accelerate", "datasets", "transformers":
    pytest.importorskip(name)
pytestmark = pytest.mark.frameworks

from tests.adapters.language import loss_alone, tiny  # noqa: E402
from tests.adapters.programs.gathering import gathered, language_model, ragged, with_trainer  # noqa: E402


def counted_once(samples):
    ids = list(range(samples))
    return {"loss": pytest.approx(sum(number**2 for number in ids) / samples), "labels": ids, "predicted": ids}


def test_one_rank_gives_100_rows_in_batches_of_64(tmp_path):
    job = Job.create(tmp_path, world_size=1, samples=100)
    results = gathered(job, 64)
    assert results == {key: list(range(100)) for key in results}
    assert with_trainer(job, 64) == counted_once(100)


@pytest.fixture(scope="module")
def reports(job):
    one = Job(job.folder / "tiny")
    shardtool.plan(make_source(one.folder / "raw", [1]), output=one.manifest, world_size=2)
    shardtool.stage(one.manifest, to=one.local)
    return job.launch("gathering", imports=HUGGING_FACE)


def test_every_gather_of_accelerate_joins_batches_of_unequal_size(reports):
    for results in (report["gathered"] for report in reports):
        assert results == {key: list(range(SAMPLES)) for key in results}


@pytest.mark.parametrize(("case", "samples"), [("4", SAMPLES), ("1", SAMPLES), ("tiny", 1)])
def test_trainer_evaluates_at_any_batch_size_and_with_fewer_samples_than_ranks(reports, case, samples):
    assert [report["trainer"][case] for report in reports] == [counted_once(samples)] * 2


def test_a_loader_refuses_those_and_names_the_way(reports):
    for report in reports:
        assert ['remainder="mask"' in message for message in report["refused"]] == [True, True]


def test_trainer_weighs_the_ranks_by_their_tokens(reports, tmp_path):
    alone = language_model(Job.create(tmp_path, world_size=1), SAMPLES)
    loss = loss_alone(tiny(), [ragged({"id": number}) for number in range(SAMPLES)])
    for batch_size in "4", "1":
        results = reports[0]["language model"][batch_size]
        assert results["loss"] == pytest.approx(loss, rel=1e-6)
        assert results["weights"] == pytest.approx(alone["weights"], abs=1e-7)


def test_a_stream_is_refused_where_its_batching_would_hang(reports):
    for streams in (report["streams"] for report in reports):
        assert all("training would hang. Use shardtool.Loader" in str(message) for message in streams["unequal"])
        assert streams["equal"] == [7, 5, 7, 6, 2, 6, 9]
