"""A group stays on one rank, on whichever ranks the run goes on."""

import pytest

import shardtool
from tests.support.data import write_table
from tests.support.elastic import GROUP_OF, SAMPLES, Run, saved, train, trained


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    write_table(folder / "users.parquet", {"id": range(SAMPLES), "user": GROUP_OF})
    shardtool.reshard(folder / "users.parquet", folder / "grouped", world_size=6, group_by="user", jobs=1)
    return Run.start(folder, [folder / "grouped"], [2, 2, 2])


@pytest.mark.parametrize(("ranks", "keeps"), [([2, 2], False), ([4, 4, 4], False), ([3], False), ([1, 1], True)])
def test_a_resumed_run_gets_new_partitions_where_its_ranks_would_share_groups(run, ranks, keeps):
    new = run.replan(ranks, resume=saved(run.readers(5)))
    groups = [{GROUP_OF[each] for each in trained([batches])} for batches in train(new.readers(5))]
    assert sum(map(len, groups)) == len(set(GROUP_OF))
    assert new.planned.kept_partitions == keeps
