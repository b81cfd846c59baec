"""Real processes get the same batches only as peers, however they were started."""

import json
import sys
import time

import psutil
import pytest

import shardtool
from tests.adapters.fork_server import run_forked, starting_quickly
from tests.adapters.job import ROOT, SAMPLES, STEPS, Job, rendezvous
from tests.support.data import flat, make_source

pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks

from tests.adapters.programs.spawned import OUTER  # noqa: E402


class TestSpawnedByALaunchersTask:
    @pytest.fixture(scope="class")
    @classmethod
    def reports(cls, job):
        run_forked([(job.command("spawned"), None)])
        return job.reports()

    @pytest.mark.parametrize("case", [*OUTER, "used before"])
    def test_the_process_group_wins(self, job, reports, case):
        assert [report[case] for report in reports] == [job.expected(rank, epochs=1) for rank in range(2)]

    def test_a_spawned_worker_has_its_parents_rank(self, job, reports):
        assert [report["worker"] for report in reports] == [flat(job.expected(rank, epochs=1)) for rank in range(2)]

    @pytest.mark.parametrize(
        ("case", "cause"), [("no group", "every child of that task"), ("smaller group", "rank 0 of 4, but the process")]
    )
    def test_an_unclear_rank_is_refused(self, reports, case, cause):
        for report in reports:
            assert cause in report[case] and "rank= and world_size=" in report[case]


class TestPeers:
    @pytest.fixture(scope="class")
    @classmethod
    def reports(cls, solo):
        return solo.launch("pipeline_stages", ranks=3)

    @pytest.mark.parametrize(("case", "batch_size"), [("together", 4), ("in turn", 5)])
    def test_a_pipelines_middle_stage_need_not_read(self, solo, reports, case, batch_size):
        batches = solo.expected(epochs=1, batch_size=batch_size)
        assert [report[case] for report in reports] == [batches, None, batches]

    def test_they_are_still_compared(self, reports):
        for report in reports:
            assert "2 of them read as data rank 0 but 1 as data rank 1" in report["uneven peers"]
            assert "disagree on the batch size" in report["peers that disagree"]
        assert "Not every rank began" in reports[0]["half of the data"]

    def test_a_failed_check_does_not_spoil_the_next(self, reports):
        assert [report["after a failed check"] for report in reports] == [None] * 3


@pytest.mark.slow
def test_an_elastic_job_takes_a_new_agent_and_sees_each_sample_once(tmp_path):
    job = Job(tmp_path)
    shardtool.reshard(make_source(tmp_path / "raw", [SAMPLES], "parquet"), tmp_path / "even", nodes=2)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3", "--rdzv-id=job"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{rendezvous()['MASTER_PORT']}"]
    # Without this, a new agent waits forever for the address of a store that the survivor announces only once.
    agents, environment = [], starting_quickly() | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

    def start(name, hang_at=-1):
        settings = f"--rdzv-conf=is_host={not agents},keep_alive_interval=1,keep_alive_max_attempt=8"
        # The rendezvous sorts its members by address, and the first must be the one that survives.
        options = [settings, f"--local-addr=127.0.0.{len(agents) + 1}", "-m", "tests.adapters.programs.elastic"]
        with (tmp_path / f"{name}.log").open("w") as log:
            command = [*torchrun, *options, tmp_path, tmp_path / name, hang_at]
            agents.append(psutil.Popen(list(map(str, command)), cwd=ROOT, env=environment, stdout=log, stderr=log))
        return agents[-1]

    def logs():
        return "\n".join(path.read_text()[-3000:] for path in tmp_path.glob("*.log"))

    def kill(agent):
        for process in [agent, *agent.children(recursive=True)] if agent.poll() is None else []:
            process.kill()

    try:
        survivor, lost = start("survivor"), start("lost", hang_at=2)
        while not (tmp_path / "hanging").exists():
            assert survivor.poll() is None and lost.poll() is None, logs()
            time.sleep(0.1)
        kill(lost)
        replacement = start("replacement")
        assert (survivor.wait(), replacement.wait()) == (0, 0), logs()
    finally:
        for agent in agents:
            kill(agent)

    steps = json.loads((job.folder / "checkpoint.json").read_text())["steps"]
    assert len(steps) == STEPS
    assert sorted(flat(rank["ids"] for rank in flat(steps))) == list(range(SAMPLES))
    assert len({rank["restarts"] for rank in steps[-1]}) == 2  # each agent counts for itself
