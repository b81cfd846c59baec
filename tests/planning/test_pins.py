"""--pin GLOB=RANK"""

import itertools

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import shardtool
from tests.support.cluster import Cluster
from tests.support.data import flat, id_of, make_source, read_shards
from tests.support.elastic import Run, saved, train, trained
from tests.support.guarantees import batch_sizes, check_reading, formats, fresh_folder, node_lists, seeds


@given(formats, st.lists(st.integers(1, 30), min_size=2, max_size=5), node_lists, batch_sizes, seeds, st.data())
def test_pinned_files_go_to_their_ranks_and_the_rest_even_things_out(format, sizes, ranks, batch_size, seed, data):
    pins = data.draw(st.dictionaries(st.integers(1, len(sizes) - 1), st.integers(0, sum(ranks) - 1), min_size=1))
    assume(sizes[0] >= sum(ranks))
    files = [set(range(*ends)) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
    with fresh_folder() as folder:
        planned = shardtool.plan(
            make_source(folder / "raw", sizes, format),
            output=folder / "plan.json",
            ranks_per_node=ranks,
            seed=seed,
            pin={f"part-{part}.*": rank for part, rank in pins.items()},
        )
        held = [set(map(id_of, own)) for own in check_reading(planned, folder, batch_size, range(sum(sizes)))]
    for rank, ids in enumerate(held):
        pinned = set(flat(files[part] for part in pins if pins[part] == rank))
        assert ids == pinned or (ids > pinned and len(ids) <= min(map(len, held)) + 1)


@pytest.fixture
def regions(tmp_path):
    make_source(tmp_path / "raw/eu/north", [5, 5])
    make_source(tmp_path / "raw/eu/south", [5], first=10)
    make_source(tmp_path / "raw/us[1]", [9], first=15)
    return tmp_path / "raw"


def ids_by_rank(dataset, folder, **options):
    shardtool.plan(dataset, output=folder / "plan.json", **options)
    readers = Cluster(folder / "plan.json", folder).readers(4, remainder="keep")
    return [sorted(map(id_of, flat(reader))) for reader in readers]


@pytest.mark.parametrize(
    "pin", [{"eu/*": 1}, "eu*=1", ["*north*=1", "eu/*=1"], {"us[1]/part-0.parquet": 0, "*th/part-?.parquet": "1"}]
)
def test_a_star_crosses_folders_and_a_whole_path_matches_itself(regions, tmp_path, pin):
    assert ids_by_rank(regions, tmp_path, nodes=2, pin=pin) == [list(range(15, 24)), list(range(15))]


def test_groups_stay_whole_around_a_pinned_shard(tmp_path):
    rows = [{"id": n, "user": n % 23 % 17} for n in range(200)]
    made = shardtool.reshard(rows, tmp_path / "even", world_size=4, group_by="user", jobs=1)
    held = ids_by_rank(made.dataset, tmp_path, nodes=3, pin={"shards/shard-00001.*": 2})
    assert set(map(id_of, read_shards(made.dataset)[1])) <= set(held[2])
    assert sorted(flat({rows[n]["user"] for n in ids} for ids in held)) == list(range(17))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pin": {"asia/*": 0}}, r"--pin asia/\* matches no shard. .* such as eu/north/part-0.parquet"),
        ({"pin": {"eu/*": 0, "*south*": 1}}, "conflict over eu/south/part-0.parquet"),
        ({"pin": ["eu/*=0", "eu/*=1"]}, r"--pin eu/\*=0 and --pin eu/\*=1 conflict"),
        ({"pin": {"eu/*": 2}}, "names no rank. Choose from 0 to 1"),
        ({"pin": {"eu/*": -1}}, "must be at least 0, not -1"),
        ({"pin": ["eu/*=first"]}, "must be a whole number, not 'first'"),
        ({"pin": ["eu/*"]}, "--pin takes GLOB=RANK"),
        ({"pin": {"*": 0}}, "rank 1 would be empty: the pins leave it nothing"),
        ({"pin": {"eu/*": 0}, "weights": [1]}, "which --pin would undo"),
    ],
)
def test_a_pin_that_cannot_be_kept_is_refused(regions, tmp_path, options, message):
    with pytest.raises(shardtool.Error, match=message):
        shardtool.plan(regions, output=tmp_path / "plan.json", nodes=2, **options)
    assert not (tmp_path / "plan.json").exists()


@pytest.mark.parametrize(
    ("resharding", "window", "message"),
    [({"align_by": "id"}, None, "even is aligned"), ({"shuffle": False}, 2, "windows of .*even span its shards")],
)
def test_pins_may_not_break_alignment_or_windows(regions, tmp_path, resharding, window, message):
    made = shardtool.reshard(regions, tmp_path / "even", nodes=2, **resharding)
    with pytest.raises(shardtool.Error, match=message):
        shardtool.plan(made.dataset, output=tmp_path / "plan.json", nodes=2, window=window, pin={"*0.*": 0})


def test_pins_can_be_given_again_when_their_rank_is_gone(regions, tmp_path):
    old = Run.start(tmp_path, [regions], [1, 1, 1], pin={"eu/south/*": 2})
    readers = old.readers(2)
    done, state = trained(train(readers, 1)), saved(readers)
    with pytest.raises(shardtool.Error, match="Choose from 0 to 1, and give every pin"):
        old.replan([1, 1], lost=0, resume=state)
    rest = train(old.replan([1, 1], lost=0, resume=state, pin={"eu/south/*": 1}).readers(2, state))
    assert sorted(done + trained(rest)) == list(range(24))
    assert not set(trained(rest[:1])) & set(range(10, 15))
