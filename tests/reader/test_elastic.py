"""The same partitions on other nodes, ranks and batch sizes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from tests.support.cases import sampled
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


@sampled("remainder", ["even", "pad", "mask", "drop"], one_in=2)
@given(st.data(), topologies, st.integers(0, 8), st.booleans())
def test_each_global_batch_is_the_same_on_any_nodes_that_share_the_partitions(
    twelve, remainder, data, ranks, stop, shuffle
):
    old = twelve[data.draw(st.sampled_from(sorted(twelve)))]
    options = {"shuffle": shuffle, "remainder": remainder}
    size = 48 if remainder == "even" else 24  # Batches of one sample cannot be made smaller.
    unbroken = global_batches(train(old.readers(size // 12, **options)))
    readers, stop = old.readers(size // 12, **options), stop % len(unbroken)
    train(readers, stop)
    new = old.replan(ranks, lost=data.draw(st.lists(st.integers(0, 3), max_size=2)))

    assert new.planned.kept_partitions
    assert global_batches(train(new.readers(size // sum(ranks), **options))) == unbroken
    assert global_batches(train(new.readers(size // sum(ranks), saved(readers), **options))) == unbroken[stop:]


@pytest.mark.parametrize("remainder", ["even", "mask"])
def test_a_run_on_32_ranks_is_replayed_by_one(folder, twelve, remainder):
    old = Run.start(folder, [folder / "even"], [8] * 4)
    one, many = old.replan([1]).readers(64, remainder=remainder), old.readers(2, remainder=remainder)
    assert global_batches(train(one)) == global_batches(train(many))


@pytest.mark.parametrize(("remainder", "node_batch"), [("even", 12), ("mask", 6)])
@pytest.mark.parametrize("ranks", [1, 2, 6])
def test_other_ranks_per_node_need_no_new_plan(twelve, ranks, remainder, node_batch):
    planned, other = (
        twelve["raw"].readers(node_batch // each, ranks=[each] * 4, remainder=remainder) for each in (3, ranks)
    )
    assert global_batches(train(other)) == global_batches(train(planned))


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


@given(topologies, st.integers(2, 7), st.integers(0, 6), st.integers(0, 5))
def test_so_does_one_without_padding(twelve, ranks, batch_size, stop, second_stop):
    readers = twelve["even"].readers(2, remainder="even")
    first = trained(train(readers, stop))
    new = twelve["even"].replan(ranks)
    readers = new.readers(batch_size, saved(readers), remainder="even")
    second = trained(train(readers, second_stop))
    readers = new.readers(batch_size, saved(readers), remainder="even")
    for reader in readers:
        reader.set_epoch(0)
    rest = train(readers)
    assert sorted(first + second + trained(rest)) == list(range(SAMPLES))
    assert len(set(map(len, rest))) == 1


@pytest.mark.parametrize("remainder", ["even", "mask"])
class TestAGlobalBatchThatThePartitionsCannotShare:
    RANKS = [2] * 4

    def test_loads_only_under_the_same_batch_size_and_topology(self, twelve, remainder):
        run = twelve["even"]
        readers = run.readers(2, ranks=self.RANKS, remainder=remainder)
        train(readers, 2)
        refusal = r"global batch of 16 .* 12 partitions had not given equal parts.*plan --from .* --resume state\.json"
        for other, batch_size, ranks in ((run, 3, self.RANKS), (run, 4, [1] * 4), (run.replan([4, 4]), 2, None)):
            with pytest.raises(shardtool.Error, match=refusal):
                other.readers(batch_size, saved(readers), ranks, remainder=remainder)

    def test_loads_after_a_node_is_replaced(self, twelve, remainder):
        run = twelve["even"]
        unbroken, readers = (
            train(run.readers(2, ranks=self.RANKS, remainder=remainder)),
            run.readers(2, ranks=self.RANKS, remainder=remainder),
        )
        train(readers, 2)
        rest = train(run.replan([3] * 4, lost=1).readers(2, saved(readers), self.RANKS, remainder=remainder))
        assert global_batches(rest) == global_batches(unbroken)[2:]

    def test_binds_nothing_once_the_epoch_is_over(self, twelve, remainder):
        readers = twelve["even"].readers(2, ranks=self.RANKS, remainder=remainder)
        train(readers)
        readers = twelve["even"].readers(5, saved(readers), remainder=remainder)
        for reader in readers:
            reader.set_epoch(0)
        assert flat(train(readers)) == []
        readers = twelve["even"].readers(5, saved(readers), remainder=remainder)
        assert (trained(train(readers)), readers[0].epoch) == (list(range(SAMPLES)), 1)
