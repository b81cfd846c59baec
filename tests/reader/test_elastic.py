"""The same partitions on other nodes, ranks and batch sizes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from tests.support.data import flat, id_of
from tests.support.elastic import SAMPLES, Run, make_datasets, saved, train, trained

# Each can share 12 partitions, and a global batch of 24.
topologies = st.sampled_from([[1], [8], [2, 2], [4, 4], [1, 1, 1], [2, 1], [3, 2, 1], [8, 8, 8], [1] * 6, [3, 9]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("elastic")


@pytest.fixture(scope="module")
def twelve(folder):
    """A run on 4 nodes of 3 ranks for each kind of data."""
    datasets = make_datasets(folder)
    runs = {kind: Run.start(folder, each, [3] * 4) for kind, each in datasets.items()}
    runs["weights"] = Run.start(folder, datasets["several"], [3] * 4, weights=[1, 2])
    return runs


def global_batches(batches_by_rank):
    return [sorted(map(id_of, flat(step))) for step in zip(*batches_by_rank, strict=True)]


@given(st.data(), topologies, st.integers(0, 8), st.booleans(), st.sampled_from(["pad", "mask", "drop"]))
def test_each_global_batch_is_the_same_on_any_nodes_that_share_the_partitions(
    twelve, data, ranks, stop, shuffle, remainder
):
    old = twelve[data.draw(st.sampled_from(sorted(twelve)))]
    options = {"shuffle": shuffle, "remainder": remainder}
    unbroken = global_batches(train(old.readers(2, **options)))
    readers, stop = old.readers(2, **options), stop % len(unbroken)
    train(readers, stop)
    new = old.replan(ranks, lost=data.draw(st.lists(st.integers(0, 3), max_size=2)))

    assert new.planned.kept_partitions
    assert global_batches(train(new.readers(24 // sum(ranks), **options))) == unbroken
    assert global_batches(train(new.readers(24 // sum(ranks), saved(readers), **options))) == unbroken[stop:]


def test_a_run_on_32_ranks_is_replayed_by_one(folder, twelve):
    old = Run.start(folder, [folder / "even"], [8] * 4)
    assert global_batches(train(old.replan([1]).readers(64))) == global_batches(train(old.readers(2)))


@pytest.mark.parametrize("ranks", [1, 2, 6])
def test_other_ranks_per_node_need_no_new_plan(twelve, ranks):
    run = twelve["raw"]
    assert global_batches(train(run.readers(6 // ranks, ranks=[ranks] * 4))) == global_batches(train(run.readers(2)))


@given(topologies, st.integers(1, 7), st.integers(0, 8), st.integers(0, 5))
def test_a_state_loads_under_any_batch_size_and_can_be_saved_again(twelve, ranks, batch_size, stop, second_stop):
    readers = twelve["even"].readers(2)
    first = trained(train(readers, stop))
    new = twelve["even"].replan(ranks)
    readers = new.readers(batch_size, saved(readers))
    second = trained(train(readers, second_stop))
    readers = new.readers(batch_size, saved(readers))
    for reader in readers:
        reader.set_epoch(0)
    assert sorted(first + second + trained(train(readers))) == list(range(SAMPLES))


class TestAGlobalBatchThatThePartitionsCannotShare:
    RANKS = [2] * 4

    def test_loads_only_under_the_same_batch_size_and_topology(self, twelve):
        run = twelve["even"]
        readers = run.readers(2, ranks=self.RANKS)
        train(readers, 2)
        refusal = r"global batch of 16, which 12 partitions cannot share evenly.*plan --from .* --resume state\.json"
        for other, batch_size, ranks in ((run, 3, self.RANKS), (run, 4, [1] * 4), (run.replan([4, 4]), 2, None)):
            with pytest.raises(shardtool.Error, match=refusal):
                other.readers(batch_size, saved(readers), ranks)

    def test_loads_after_a_node_is_replaced(self, twelve):
        run = twelve["even"]
        unbroken, readers = train(run.readers(2, ranks=self.RANKS)), run.readers(2, ranks=self.RANKS)
        train(readers, 2)
        rest = train(run.replan([3] * 4, lost=1).readers(2, saved(readers), self.RANKS))
        assert global_batches(rest) == global_batches(unbroken)[2:]

    def test_binds_nothing_once_the_epoch_is_over(self, twelve):
        readers = twelve["even"].readers(2, ranks=self.RANKS)
        train(readers)
        readers = twelve["even"].readers(5, saved(readers))
        for reader in readers:
            reader.set_epoch(0)
        assert flat(train(readers)) == []
        readers = twelve["even"].readers(5, saved(readers))
        assert (trained(train(readers)), readers[0].epoch) == (list(range(SAMPLES)), 1)
