"""remainder="even", the default: equal steps, each sample once, and each on its own rank."""

import itertools

import pytest

import shardtool
from tests.support.cluster import Cluster, real
from tests.support.data import flat, id_of, ids_of, make_source, write_table
from tests.support.elastic import Run, saved, train, trained
from tests.support.guarantees import check_even_sizes


def grouped(folder, sizes, ranks):
    users = [user for user, size in enumerate(sizes) for _ in range(size)]
    source = write_table(folder / "users.parquet", {"id": range(len(users)), "user": users})
    return shardtool.reshard(source, folder / "grouped", ranks_per_node=ranks, group_by="user", jobs=1)


def users_of(batches_by_rank):
    return [{sample["user"] for sample in flat(batches)} for batches in batches_by_rank]


@pytest.mark.parametrize(("samples", "sizes"), [(100, [50, 50]), (64, [64]), (9, [9]), (193, [64, 64, 32, 33])])
def test_the_last_two_steps_share_what_is_left(tmp_path, samples, sizes):
    planned = shardtool.plan(make_source(tmp_path / "raw", [samples]), output=tmp_path / "plan.json", nodes=1)
    (reader,) = Cluster(planned.manifest, tmp_path).readers(64)
    batches = ids_of(reader)
    assert (list(map(len, batches)), len(reader)) == (sizes, len(sizes))
    assert sorted(flat(batches)) == list(range(samples))
    assert (reader.stats()["samples"], reader.stats()["padding"]) == (samples, 0)


@pytest.mark.parametrize("ranks", [[4], [2, 2], [1] * 4], ids=str)
def test_a_group_of_900_rows_in_1000_is_refused_and_the_other_remainders_do_as_it_says(tmp_path, ranks):
    cluster = Cluster(grouped(tmp_path, [900] + [1] * 100, ranks).manifest, tmp_path)
    for reader in cluster.readers(8):
        with pytest.raises(shardtool.Error, match=r'partitions of \d+ to 9\d\d samples.*"mask".*"pad".*"drop".*"keep"'):
            next(iter(reader))
    masked, kept = (train(cluster.readers(8, remainder=each)) for each in ("mask", "keep"))
    assert trained(masked) == trained(kept) == list(range(1000))
    assert len(set(map(len, masked))) == 1 < len(set(map(len, kept)))


def test_a_rank_with_fewer_samples_takes_smaller_batches_of_its_own_pinned_files(tmp_path):
    options = {"output": tmp_path / "plan.json", "world_size": 2, "pin": {"part-0*": 0, "part-1*": 1}}
    planned = shardtool.plan(make_source(tmp_path / "raw", [40, 30]), **options)
    readers = Cluster(planned.manifest, tmp_path).readers(8)
    first = readers[0].next_step()
    sizes = [readers[0].batch_sizes(readers[0].step_after(first, count)) for count in range(5)]
    batches = train(readers)
    assert [trained([own]) for own in batches] == [list(range(40)), list(range(40, 70))]
    assert [list(map(len, step)) for step in zip(*batches, strict=True)] == sizes == [[8, 6]] * 5


@pytest.mark.parametrize("ranks", [4, 2])
def test_each_group_stays_on_one_rank_of_a_node(tmp_path, ranks):
    cluster = Cluster(grouped(tmp_path, [40, 31, 36, 27], [4]).manifest, tmp_path)
    batches = train(cluster.readers(32 // ranks, [ranks]))
    check_even_sizes(batches, 32 // ranks)
    assert sorted(flat(users_of(batches))) == [0, 1, 2, 3] and trained(batches) == list(range(134))


def test_fewer_samples_than_ranks_are_refused_and_come_once_when_masked(tmp_path):
    planned = shardtool.plan(make_source(tmp_path / "raw", [5]), output=tmp_path / "plan.json", ranks_per_node=[4, 4])
    cluster = Cluster(planned.manifest, tmp_path)
    with pytest.raises(shardtool.Error, match=r'has only 5 samples for 8 ranks.*remainder="mask"'):
        len(cluster.readers(2)[0])
    batches = train(cluster.readers(2, remainder="mask"))
    assert [list(map(len, own)) for own in batches] == [[2]] * 8
    assert sorted(map(id_of, real(flat(batches)))) == list(range(5))


@pytest.mark.slow
def test_a_state_of_uneven_partitions_loads_exactly_or_is_refused_with_a_way_that_does(tmp_path):
    run = Run.start(tmp_path, [grouped(tmp_path, [24, 17, 20, 13], [2, 2]).dataset], [2, 2])
    paces = [(4, [2, 2]), (8, [1, 1]), (1, [8, 8]), (2, [4, 4]), (5, [2, 2]), (3, [3, 3])]
    outcomes = set()
    for (batch_size, ranks), steps in itertools.product(paces[:2], range(1, 6)):
        readers = run.readers(batch_size, ranks=ranks, remainder="even")
        done, state = trained(train(readers, steps)), saved(readers)
        for other_size, other_ranks in paces:
            try:
                rest = train(run.readers(other_size, state, other_ranks, remainder="even"))
            except shardtool.Error as error:
                outcomes.add("refused")
                assert (other_size, other_ranks) != (batch_size, ranks)
                assert "--resume state.json" in str(error) or 'remainder="mask"' in str(error)
            else:
                outcomes.add("loaded")
                assert sorted(done + trained(rest)) == list(range(74))
        rest = train(run.replan([2, 2], resume=state).readers(5, state, remainder="even"))
        assert sorted(done + trained(rest)) == list(range(74))
    assert outcomes == {"loaded", "refused"}
