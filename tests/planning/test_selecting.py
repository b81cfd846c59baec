"""plan --where, --repeat and --balance-by"""

import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest

import shardtool
from tests.support.cluster import Cluster, epoch_of
from tests.support.command_line import invoke
from tests.support.data import flat, id_of, ids_of, make_source, write_table
from tests.support.guarantees import check_reading, spread
from tests.support.selections import SAMPLES, ids_read, scored


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return scored(tmp_path_factory.mktemp("scored"))


def plan(folder, *datasets, **options):
    return shardtool.plan(*datasets, output=folder / "run.json", **{"nodes": 2, "ranks_per_node": 2, **options})


def epochs(planned, folder, count, batch_size=8):
    readers = Cluster(planned.manifest, folder).readers(batch_size)
    return [Counter(flat(flat(ids_of(epoch_of(reader, epoch)) for reader in readers))) for epoch in range(count)]


def test_where_keeps_the_matching_samples_and_every_guarantee(data, tmp_path):
    planned = plan(tmp_path, data, where="score > 0.62 and cls <> 1")
    expected = [n for n in range(SAMPLES) if n % 100 > 62 and n % 7 != 1]
    assert spread(map(len, check_reading(planned, tmp_path, 8, expected))) <= 1
    assert (planned.datasets[0].kept_samples, planned.datasets[0].stored_samples) == (len(expected), SAMPLES)


def test_null_selects_nothing(data, tmp_path):
    (read,) = epochs(plan(tmp_path, data, where="nullif(id % 2, 0) = 1", repeat="nullif(id % 3, 2) + 1"), tmp_path, 1)
    assert read == {n: n % 3 + 1 for n in range(SAMPLES) if n % 2 and n % 3 < 2}


def test_fractions_take_turns_and_average_out(data, tmp_path):
    wanted = np.array([0.1, 0.5, 1, 2.25, 0])[np.arange(SAMPLES) % 5]
    planned = plan(tmp_path, data, repeat="[0.1, 0.5, 1, 2.25, 0][id % 5 + 1]")
    counts = np.array([[read[n] for n in range(SAMPLES)] for read in epochs(planned, tmp_path, 40, 64)])
    assert set(counts.sum(axis=1)) == {round(wanted.sum())}
    assert ((counts == np.floor(wanted)) | (counts == np.ceil(wanted))).all()
    assert abs(counts.mean(axis=0) - wanted).max() < 0.08
    assert planned.datasets[0].repeats == (0.1, 2.25)


def test_equal_fractions_leave_no_sample_out(tmp_path):
    planned = plan(tmp_path, make_source(tmp_path / "raw", [7] * 9), repeat="0.5", nodes=1)
    read = sum(epochs(planned, tmp_path, 8), Counter())
    assert len(read) == 63 and 2 <= min(read.values()) <= max(read.values()) <= 6


def test_quarters_read_each_sample_once_in_four_passes(tmp_path):
    planned = plan(tmp_path, make_source(tmp_path / "raw", [40] * 3), repeat="0.25", nodes=1)
    assert sum(epochs(planned, tmp_path, 4), Counter()) == Counter(range(120))


def test_rows_that_alternate_are_not_read_by_kind(tmp_path):
    raw = make_source(tmp_path / "raw", [400])
    for read in epochs(plan(tmp_path, raw, repeat="0.5", nodes=1, ranks_per_node=1), tmp_path, 3):
        assert read.total() == 200 and 70 < sum(n % 2 for n in read) < 130


def test_a_thousand_classes_are_balanced_although_some_have_one_sample(tmp_path):
    classes = np.repeat(np.arange(1000), 3000 // np.arange(1, 1001) - 2)
    write_table(tmp_path / "raw/a.parquet", {"id": np.arange(len(classes)), "cls": classes})
    shardtool.reshard(tmp_path / "raw", tmp_path / "even", world_size=4, shards=16, jobs=1)
    for read in epochs(plan(tmp_path, tmp_path / "even", balance_by="cls"), tmp_path, 3, 256):
        counts = np.bincount(classes[list(read.elements())])
        assert counts.sum() == len(classes)
        # A class is within one of its due in each shard. Drawing at random would give a deviation of 4.5.
        assert counts.std() < 1.2 and (abs(counts - 20) <= np.bincount(classes).clip(max=7)).all()


def test_balance_spans_a_mix_unless_weights_have_settled_the_shares(data, tmp_path):
    other = scored(tmp_path / "other", 200, first=5000)
    (read,) = epochs(plan(tmp_path, data, other, balance_by="__dataset__"), tmp_path, 1)
    assert Counter(n >= 5000 for n in read.elements()) == {False: 600, True: 600}
    (read,) = epochs(plan(tmp_path, data, other, balance_by="id % 10 = 0", weights=[3, 1], overwrite=True), tmp_path, 1)
    counts = Counter((n >= 5000, n % 10 == 0) for n in read.elements())
    assert counts[True, True] + counts[True, False] == 300 and abs(counts[True, True] - 150) < 15


def test_balance_comes_after_where_and_repeat(data, tmp_path):
    (read,) = epochs(plan(tmp_path, data, where="id < 400", repeat="1 + id % 2", balance_by="id < 100"), tmp_path, 1)
    assert read == {n: (1 + n % 2) * 2 for n in range(100)} | {n: read[n] for n in range(100, 400) if read[n]}
    assert read.total() == 600


@pytest.mark.slow
def test_a_new_threshold_leaves_a_node_its_shards(tmp_path):
    data = scored(tmp_path, 6400, shards=64)
    fetched = []
    for where in None, "score > 0.3", "score > 0.8":
        path = plan(tmp_path, data, where=where, nodes=4, overwrite=True).manifest
        fetched.append([shardtool.stage(path, to=tmp_path / str(n), node=n).fetched_shards for n in range(4)])
    assert fetched[0] == [16] * 4 and max(fetched[1] + fetched[2]) <= 2


def test_a_shard_with_no_match_is_not_fetched(tmp_path):
    raw = make_source(tmp_path / "raw", [10] * 6)
    planned = plan(tmp_path, raw, where="id // 10 in (1, 4)", nodes=1)
    assert shardtool.stage(planned.manifest, to=tmp_path / "local").shards == 2


def test_a_window_is_kept_if_all_its_rows_are(tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw", [30, 20]), tmp_path / "d", world_size=1, shards=7, shuffle=False)
    planned = plan(tmp_path, tmp_path / "d", window=4, where="id not in (9, 40)", repeat="1 + (id = 0)::int")
    firsts = [n for n in [*range(27), *range(30, 47)] if not {9, 40} & set(range(n, n + 4))]
    check_reading(planned, tmp_path, 3, [0, *firsts], lambda window: int(window["id"][0]))


def test_groups_stay_on_one_rank(tmp_path):
    write_table(tmp_path / "raw/a.parquet", {"id": range(400), "user": [n // 5 for n in range(400)]})
    shardtool.reshard(tmp_path / "raw", tmp_path / "d", world_size=3, group_by="user", jobs=1)
    planned = plan(tmp_path, tmp_path / "d", repeat="id % 3")
    held = check_reading(planned, tmp_path, 4, [n for n in range(400) for _ in range(n % 3)])
    assert sum(len({sample["user"] for sample in own}) for own in held) == 80
    with pytest.raises(shardtool.Error, match=r"grouped, which only whole numbers.*round"):
        plan(tmp_path, tmp_path / "d", repeat="0.5")


def test_aligned_parties_that_choose_the_same_keys_stay_aligned_through_a_change(tmp_path):
    raw, parties = make_source(tmp_path / "raw", [900]), []
    for shards in 4, 14:
        data, path = tmp_path / f"data-{shards}", tmp_path / f"{shards}.json"
        shardtool.reshard(raw, data, world_size=2, shards=shards, align_by="id", jobs=1)
        with pytest.raises(shardtool.Error, match=r"aligned.*--accept unaligned"):
            shardtool.plan(data, output=path, nodes=2, where="id % 3 > 0")
        shardtool.plan(data, output=path, nodes=2, where="id % 3 > 0", accept="unaligned")
        read, state = ids_read(path, tmp_path, steps=20)
        digest = shardtool.plan(previous=path, output=path, resume=state, nodes=3, where="id % 4 > 0").key_digest
        parties.append((read, ids_read(path, tmp_path, state)[0], digest))
    assert parties[0] == parties[1]
    assert shardtool.plan(previous=path, output=path, resume=state, nodes=3, where="id % 4 > 1").key_digest != digest


def test_an_added_dataset_gets_the_same_expressions(data, tmp_path):
    path = plan(tmp_path, data, where="score < 0.5", exclude="id % 10 = 3").manifest
    planned = shardtool.plan(previous=path, output=path, add=scored(tmp_path / "other", 200, first=5000))
    (read,) = epochs(planned, tmp_path, 1)
    assert read == {n: 1 for n in [*range(SAMPLES), *range(5000, 5200)] if n % 100 < 50 and n % 10 != 3}


def test_a_selection_can_be_ended(data, tmp_path):
    path = plan(tmp_path, data, where="id < 100", repeat="2").manifest
    assert shardtool.plan(previous=path, output=path, where="true").samples == 2 * SAMPLES
    planned = shardtool.plan(previous=path, output=path, where="", repeat="")
    assert planned.samples == SAMPLES and planned.history[-1].changes == ["selection ended"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "score > 7"}, "No sample is left after --where 'score > 7'"),
        ({"repeat": "0.00001"}, "No sample is left"),
        ({"where": "scroe > 0"}, "scroe.*score"),
        ({"repeat": "score - 0.5"}, "--repeat gives -0.* 0 or more"),
        ({"repeat": "'inf'::double"}, "--repeat gives inf"),
        ({"repeat": "1e9"}, "over the limit"),
        ({"balance_by": "'cls'"}, "one value for all samples"),
        ({"where": 3}, "--where takes one SQL expression"),
    ],
)
def test_a_wrong_selection_is_refused_and_writes_nothing(data, tmp_path, options, message):
    with pytest.raises(shardtool.Error, match=message):
        plan(tmp_path, data, **options)
    assert not list(tmp_path.iterdir())


def test_a_dataset_of_a_mix_is_emptied_only_on_purpose(data, tmp_path):
    plain = make_source(tmp_path / "plain", [50], first=5000)
    with pytest.raises(shardtool.Error, match=r"plain has no 'score'.*coalesce"):
        plan(tmp_path, data, plain, where="score > 0.5")
    with pytest.raises(shardtool.Error, match=r"leaves nothing of .*plain, which --weights"):
        plan(tmp_path, data, plain, where="id < 300", weights=[1, 1])
    check_reading(plan(tmp_path, plain, data, where="id < 300"), tmp_path, 8, range(300))


def test_the_command_says_what_was_kept_and_how_often(data, tmp_path):
    arguments = "--where", "id < 500", "--repeat", "0.5 + id % 2 * 2", "--exclude", "id = 3"
    printed = " ".join(invoke("plan", data, "-o", tmp_path / "a.json", "--nodes", 1, *arguments).stdout.split())
    assert "Kept 500 of 1,000 samples (50.0%). Each is read 0.5 to 2.5 times in a pass, 1.5 on average." in printed
    assert "Excluded 1 sample. The bytes remain in the shards" in printed


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    return plan(folder / "plans", scored(folder, 12_000), repeat="0.1 + hash(id) % 1000 / 5000")


@pytest.fixture
def path(planned, tmp_path):
    """A copy of the plan, which finds its data by the absolute path."""
    return shutil.copytree(planned.manifest.removesuffix("run.json"), tmp_path / "plans") / "run.json"


def test_a_node_keeps_only_its_own_pieces_and_then_needs_no_other(path, tmp_path):
    (part,), expected = (path.parent / "plan-parts").iterdir(), ids_read(path, tmp_path)[0]
    assert path.stat().st_size < part.stat().st_size / 10
    copies = list(tmp_path.glob("local/manifests/*.parts-*"))
    assert len(copies) == 2 and all(each.stat().st_size < 0.7 * part.stat().st_size for each in copies)
    part.unlink()
    assert ids_read(path, tmp_path)[0] == expected
    assert not shardtool.stage(path, to=tmp_path / "local", node=0, prune=True).pruned_files


def test_a_damaged_copy_is_passed_over_and_a_damaged_part_refused(path, tmp_path):
    def damage(file):
        content = bytearray(file.read_bytes())
        content[500] ^= 1
        file.write_bytes(content)

    def first_batch():
        return next(iter(shardtool.Reader(path, local=tmp_path / "local", batch_size=8, rank=0, world_size=4)))

    expected = ids_read(path, tmp_path)[0][0][0]
    damage(next(tmp_path.glob("local/manifests/*.parts-0")))
    assert list(map(id_of, first_batch())) == expected
    (part,) = (path.parent / "plan-parts").iterdir()
    part.write_bytes(part.read_bytes()[::-1])
    with pytest.raises(shardtool.Error, match=r"\.part is damaged"):
        first_batch()
    part.unlink()
    with pytest.raises(shardtool.Error, match="plan-parts must be copied along"):
        first_batch()


def test_a_later_plan_elsewhere_takes_them_along(path, tmp_path):
    read, state = ids_read(path, tmp_path, steps=3)
    moved = tmp_path / "elsewhere/next.json"
    shardtool.plan(previous=path, output=moved, resume=state, nodes=3, ranks_per_node=1, where="id % 2 = 0")
    shutil.rmtree(path.parent)
    assert all(n % 2 == 0 for n in flat(flat(ids_read(moved, tmp_path, state)[0])))
    assert len(shardtool.inspect(moved, step=2, batch_size=8).step_samples) == 32
    assert json.loads(moved.read_text())["sql"]["where"] == "id % 2 = 0" and len(read[0]) == 3


@pytest.mark.frameworks
def test_workers_read_the_same(path, tmp_path):
    expected = ids_read(path, tmp_path)[0][1][:5]
    reader = shardtool.Reader(path, local=tmp_path / "local", batch_size=8, rank=1, world_size=4)
    assert ids_of(itertools.islice(shardtool.Loader(reader, num_workers=2, collate_fn=list), 5)) == expected
