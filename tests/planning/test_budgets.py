"""--tokens, --phase and --max-passes, on real data."""

import itertools
import json
import re
from collections import Counter

import numpy as np
import pytest

import shardtool
from shardtool.documents.holdings import Holdings
from shardtool.schedule.first_shards import first_shards
from tests.history.simulation import Simulation, write_index
from tests.support.data import flat
from tests.support.selections import readers_of

NAMES = "web", "code", "math"
PHASES = ["0:web=0.8,code=0.2", "60%:web=0.3,code=0.3,math=0.4"]
SHARES = np.array([[0.8, 0.2, 0], [0.3, 0.3, 0.4]])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Heavy-tailed documents, unpacked and packed, and the tokens of each."""
    folder, chance, tokens = tmp_path_factory.mktemp("corpus"), np.random.default_rng(0), []
    for name, count, scale in zip(NAMES, (3000, 1500, 400), (1.5, 2.5, 2), strict=True):
        lengths = (1 + chance.lognormal(scale, 1.2, count)).astype(int).clip(max=250).tolist()
        rows = [{"id": number, "input_ids": [7] * length} for number, length in enumerate(lengths)]
        shardtool.reshard(rows, folder / name, world_size=1, shards=4, format="parquet", shuffle=False)
        shardtool.reshard(folder / name, folder / "packed" / name, world_size=1, shards=4, pack=256, keep="id")
        tokens.append(lengths)
    return folder, np.array(flat(tokens))


def simulation(corpus, folder, **options):
    options = {"nodes": 4, "tokens": "120k", "phase": PHASES, **options}
    return Simulation(folder, True, *(corpus[0] / name for name in NAMES), remainder="even", **options)


def tokens_read(run, tokens):
    ids = np.array(flat(map(flat, run.log.values())))
    return np.bincount([run.dataset_of(each) for each in ids], tokens[ids], 3)


def reported(planned):
    return np.array([[each.tokens for each in phase.datasets] for phase in planned.phases])


@pytest.mark.parametrize("nodes", [1, 4, 48])
def test_small_phases_of_uneven_samples_meet_their_shares(corpus, tmp_path, nodes):
    run = simulation(corpus, tmp_path, nodes=nodes)
    order, found = run.run(4).ordinary, np.zeros((2, 3))
    for partition in range(nodes):
        ends = order.phase_ends(partition, 0)
        for phase, ids in enumerate(np.split(order.ids(partition, 0, np.arange(ends[-1])), ends[:-1])):
            found[phase] += np.bincount([run.dataset_of(each) for each in ids], corpus[1][ids], 3)
    assert (found == reported(run.planned)).all() and np.ptp(order.lengths) <= 1
    assert abs(found / [[72_000], [48_000]] - SHARES).max() < 0.01
    assert 120_000 <= found.sum() < 121_200


def test_a_lost_node_disturbs_neither_the_tokens_nor_the_phases(corpus, tmp_path):
    run = simulation(corpus, tmp_path, max_passes="math=4")
    for part, nodes in (0.3, 3), (0.6, 2):
        run.train(8, part)
        run.change(nodes=nodes, lost=0)
    run.train(8, 1)
    assert [phase.start for phase in run.planned.phases] == [0, 72_000]
    assert abs(reported(run.planned) / [[72_000], [48_000]] - SHARES).max() < 0.01
    assert abs(tokens_read(run, corpus[1]) - reported(run.planned).sum(axis=0)).max() <= 1
    assert 120_000 <= tokens_read(run, corpus[1]).sum() < 121_200


def test_a_change_keeps_the_past_and_may_be_repeated(corpus, tmp_path):
    run = simulation(corpus, tmp_path)
    run.train(8, 0.3)
    read, change = tokens_read(run, corpus[1]), {"tokens": "200k", "phase": ["0:web=1,code=1", "75%:math=1"]}
    run.change(**change)
    assert [phase.start for phase in run.planned.phases] == [0, read.sum(), 150_000]
    assert (reported(run.planned)[0] == read).all()
    assert run.planned.history[-1].changes == ["budget 120,000 tokens to 200,000 tokens", "other phases or limits"]
    written = run.path.read_bytes()
    for part in 0, 0.9:
        run.train(8, part)
        run.change(**change)
        assert run.path.read_bytes() == written
    with pytest.raises(shardtool.Error, match="--phase 0 is over, and it had other weights"):
        run.change(phase=["0:web=1", "75%:math=1"])
    with pytest.raises(shardtool.Error, match=r"the run has read 1\d\d,\d\d\d already"):
        run.change(tokens="100k")
    run.train(8, 1)
    run.change(tokens="220k")
    run.train(8, 1)
    half = (150_000 - read.sum()) / 2
    assert {epoch for epoch, _ in run.log} == {0}
    assert abs(tokens_read(run, corpus[1]) - read - [half, half, 70_000]).max() < 1000


def test_the_first_command_may_be_given_again_in_any_phase_and_an_exclusion_moves_nothing(corpus, tmp_path):
    options = {"tokens": "120k", "weights": "web=4,code=1", "phase": PHASES[1], "max_passes": "math=4"}
    run = simulation(corpus, tmp_path, **options)
    planned = run.manifest
    for part in 0.2, 0.8:
        run.train(8, part)
        run.change(**options)
        assert run.manifest == planned
    run.change(exclude="id < 9")
    assert run.planned.keeps_order and run.manifest.quotas.samples == planned.quotas.samples
    run.change(where="id % 2 = 0", max_passes="math=inf")
    run.train(8, 1)
    assert abs(reported(run.planned) / [[72_000], [48_000]] - SHARES).max() < 0.01


def test_a_run_without_a_budget_can_be_given_one_and_a_dataset(corpus, tmp_path):
    run = Simulation(tmp_path, True, corpus[0] / "web", corpus[0] / "code", nodes=2, weights="code=1,web=3")
    assert run.manifest.weights == [3, 1]
    run.remainder = "even"
    run.train(8, 0.5)
    run.change(tokens="80k", add=corpus[0] / "math", phase="90%:math=1", max_passes="math=2")
    run.train(8, 1)
    read = tokens_read(run, corpus[1])
    assert abs(read.sum() - 80_000) < 800 and abs(read[2] - 8000) < 200  # Its past is known only by the means.


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_reader_delivers_and_counts_the_real_tokens_that_were_planned(corpus, tmp_path, is_packed):
    folder = corpus[0] / "packed" if is_packed else corpus[0]
    options = {"where": "__tokens__ > 2", "exclude": "id % 5 = 0", "weights": {"web": 2, "code": 1, "math": 1}}
    path = tmp_path / "run.json"
    planned = shardtool.plan(*(folder / name for name in NAMES), output=path, world_size=1, tokens=6e4, **options)
    shardtool.stage(path, to=tmp_path / "local")
    for batch_format in "samples", "numpy":
        reader = shardtool.Reader(path, local=tmp_path / "local", batch_size=32, batch_format=batch_format)
        batches, stats = list(reader), reader.stats()
        assert len(batches) == len(reader)
        assert [stats[f"tokens/{name}"] for name in NAMES] == reported(planned)[0].tolist()
        assert sum(stats[f"samples/{name}"] for name in NAMES) == stats["samples"] - stats["padding"]
    rows = flat(batch["seq_lengths" if is_packed else "input_ids"] for batch in batches)
    assert sum(map(sum if is_packed else len, rows)) == stats["tokens"] >= 60_000
    assert abs(reported(planned)[0] / 60_000 - [0.5, 0.25, 0.25]).max() < 0.01


def test_the_weight_that_a_refusal_names_fits(corpus, tmp_path):
    with pytest.raises(shardtool.Error, match=r"passes over math, but --max-passes allows 2\. ") as refusal:
        simulation(corpus, tmp_path, max_passes={"math": 2})
    assert not list(tmp_path.iterdir())
    weight = re.search(r"(math=\S+) in the phase from 72,000 would fit", str(refusal.value))[1]
    run = simulation(corpus, tmp_path, max_passes="math=2", phase=[PHASES[0], f"60%:web=0.3,code=0.3,{weight}"])
    run.train(8, 1)
    times = Counter(each for each in flat(map(flat, run.log.values())) if run.dataset_of(each) == 2)
    assert max(times.values()) == 2 and times.total() > 780


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": "many"}, "--tokens takes a count such as"),
        ({"tokens": 0}, "--tokens takes a count such as"),
        ({"samples": 5}, "both set the length"),
        ({"tokens": None}, "need the length of the run"),
        ({"tokens": None, "samples": 3}, "leaves some of its 4 partitions none"),
        ({"phase": "0:wbe=1"}, "'wbe', which names no dataset.*web, code, math"),
        ({"phase": "0:web=1,web=2"}, "names web twice"),
        ({"phase": "web=1"}, "--phase takes AT:NAME=W"),
        ({"phase": "0:web=1,code=1"}, "No phase draws on math"),
        ({"phase": "0:web=-1,code=2"}, "must be positive"),
        ({"phase": "100%:math=1"}, "the run has only 120,000"),
        ({"phase": ["50%:math=1", "60k:web=1"]}, "begin at the same place"),
        ({"weights": "1,1,1"}, "both set the mix"),
        ({"max_passes": "math=0"}, "--max-passes takes positive numbers"),
        ({"where": "__dataset__ < 2"}, "math has no tokens left to give"),
        ({"window": 2}, "--tokens cannot count them"),
    ],
)
def test_bad_budgets_are_refused(corpus, tmp_path, options, message):
    with pytest.raises(shardtool.Error, match=message):
        simulation(corpus, tmp_path, **options)


def test_data_without_tokens_is_refused(tmp_path):
    shardtool.reshard([{"text": "a"}] * 9, tmp_path / "texts", world_size=1)
    with pytest.raises(shardtool.Error, match="texts has no token ids for --tokens to count"):
        shardtool.plan(tmp_path / "texts", output=tmp_path / "run.json", world_size=1, tokens=5)


def test_a_tiny_weight_is_not_rounded_away_and_a_second_epoch_carries_the_passes_on(tmp_path):
    datasets = write_index(tmp_path, 0, [10**9] * 8), write_index(tmp_path, 1, [100])
    run = Simulation(tmp_path, True, *datasets, nodes=3, samples="3B", weights=[1, 1e-8])
    assert [each.samples for each in run.planned.phases[0].datasets] == [3 * 10**9 - 30, 30]
    assert run.run(1).ordinary.phases(range(3)).tolist() == [[[10**9 - 10, 10]]] * 3
    run = Simulation(tmp_path / "data-1", True, datasets[1], nodes=2, samples=50)
    run.train(5, 1)
    run.train(5, 1)
    assert sorted(flat(map(flat, run.log.values()))) == list(range(100))


def test_a_cache_holds_a_dataset_only_around_its_phase(tmp_path):
    datasets = [write_index(tmp_path, number, [50] * 20) for number in range(2)] + [write_index(tmp_path, 2, [1])]
    run = Simulation(tmp_path, True, *datasets, nodes=2, samples=2000, phase=["0:1,0,0", "80%:0,9,1"], cache="3MB")
    order, keys = run.run(4).ordinary, Holdings(run.manifest).keys

    def wanted(position):
        now, following, _ = order.outlook(1, 0, position)
        return {keys[shard][0] for shard in now + following}

    assert [wanted(position) for position in (0, 690, 710, 799, 800)] == [{0}, {0}, {0, 1, 2}, {0, 1, 2}, {1, 2}]
    assert {keys[shard][0] for shard in flat(first_shards(run.manifest, range(2)))} == {0}
    run.check_outlooks(4)


def test_neither_stage_nor_a_reader_fetches_a_dataset_long_before_its_phase(tmp_path):
    for name in "early", "late":
        shardtool.reshard([{"name": name, "n": n} for n in range(400)], tmp_path / name, world_size=1, shards=8)
    path, options = tmp_path / "run.json", {"samples": 800, "phase": ["0:early=1", "50%:late=1"], "cache": "10MB"}
    shardtool.plan(tmp_path / "early", tmp_path / "late", output=path, world_size=1, **options)
    (tmp_path / "late").rename(tmp_path / "away")
    shardtool.stage(path, to=tmp_path / "local")
    batches = iter(reader := shardtool.Reader(path, local=tmp_path / "local", batch_size=10))
    assert {sample["name"] for _ in range(30) for sample in next(batches)} == {"early"}
    assert not reader.stats()["fetched_bytes"]
    (tmp_path / "away").rename(tmp_path / "late")
    assert [sample["name"] for sample in flat(batches)] == ["early"] * 100 + ["late"] * 400


def test_inspect_and_its_page_show_the_phases(corpus, tmp_path):
    run = simulation(corpus, tmp_path)
    result = shardtool.inspect(run.path, batch_size=8, html=tmp_path / "page.html")
    run.train(8, 1)
    assert result.phases == run.planned.phases and result.steps.per_rank == [len(run.log)] * 4
    page = (tmp_path / "page.html").read_text()
    assert page.count('<rect class="mix') == 5 and "<title>math 40%</title>" in page and "<td>72,000</td>" in page
    assert json.loads(run.path.read_text())["budget"]["total"] == 120_000


@pytest.mark.parametrize("cache", [None, "2MB"])
def test_batches_by_length_keep_to_their_phases_through_a_change(corpus, tmp_path, cache):
    options = {"tokens": "40k", "phase": PHASES, "max_passes": "web=1", "length": "__tokens__"}
    path, datasets = tmp_path / "run.json", [corpus[0] / name for name in NAMES]
    shardtool.plan(*datasets, output=path, nodes=3, cache=cache, accept="skewed", **options)
    state, read, pace = None, [], {"batch_size": None, "batch_budget": 500}
    for steps, nodes in (12, 2), (None, 2):
        readers = readers_of(path, tmp_path, state, **pace)
        ranks = [list(itertools.islice(reader, steps)) for reader in readers]
        read.append([(each["__dataset__"], each["id"], len(each["input_ids"])) for each in flat(flat(ranks))])
        state = readers[0].state_dict()
        planned = shardtool.plan(previous=path, output=path, resume=state, nodes=nodes)
    numbers, _, tokens = np.array(flat(read)).T
    assert max(Counter(each for each in flat(read) if each[0] == 0).values()) == 1
    assert 2 not in {number for number, *_ in read[0]}
    assert abs(np.bincount(numbers, tokens) - reported(planned).sum(axis=0)).max() <= 1
    assert abs(reported(planned) / [[24_000], [16_000]] - SHARES).max() < 0.01 and 40_000 <= tokens.sum() < 40_400


class Job:
    """Real Readers, which count each dataset's tokens."""

    def __init__(self, corpus, folder, kind="", **options):
        self.path, self.state, self.tokens, self.steps = folder / "run.json", None, np.zeros(3), 0
        options = {"nodes": 2, "tokens": "40k", "phase": PHASES, **options}
        self.planned = shardtool.plan(*(corpus[0] / kind / name for name in NAMES), output=self.path, **options)

    def readers(self):
        return readers_of(self.path, self.path.parent, self.state)

    def train(self, steps=None):
        for reader in self.readers():
            taken = len(list(itertools.islice(reader, steps)))
            self.tokens = self.tokens + [reader.stats()[f"tokens/{name}"] for name in NAMES]
        self.state, self.steps = reader.state_dict(), self.steps + taken

    def change(self, **options):
        self.planned = shardtool.plan(previous=self.path, output=self.path, resume=self.state, **options)


@pytest.mark.parametrize(("kind", "steps"), [pytest.param("", 40, marks=pytest.mark.slow), ("packed", 3)])
@pytest.mark.parametrize("then", ["nothing", "at once", "later", "back"])
def test_the_table_holds_through_an_exclusion_and_the_next_change_makes_up_for_it(corpus, tmp_path, kind, steps, then):
    job = Job(corpus, tmp_path, kind)
    job.train(steps // 2)
    checkpoint = job.state, job.tokens
    job.train(steps // 2)
    job.change(exclude="id % 3 = 0", nodes=3 if then == "at once" else 2)
    job.train(steps)
    if then == "back":
        job.state, job.tokens = checkpoint
    if then in ("later", "back"):
        job.change(nodes=3)
    job.train()
    assert abs(job.tokens - reported(job.planned).sum(axis=0)).max() <= 1
    assert job.tokens.sum() < 35_000 if then == "nothing" else 40_000 <= job.tokens.sum() < 40_600


def test_a_limit_that_leaves_no_room_after_an_exclusion_does_not_block_a_lost_node(corpus, tmp_path):
    total = int(corpus[1][-400:].sum() * 2.8)
    job = Job(corpus, tmp_path, tokens=total, phase="0:1,1,1", max_passes="math=1", nodes=3)
    job.train(5)
    job.change(exclude="id % 2 = 0")
    job.change(nodes=2, lost=0)
    assert re.match(r"--max-passes leaves math [\d,]+ tokens short", job.planned.warnings[0])
    job.train()
    assert abs(job.tokens - reported(job.planned).sum(axis=0)).max() <= 1 and total <= job.tokens.sum() < total * 1.02


def test_what_a_fresh_plan_excludes_has_no_place_and_so_no_stand_in(corpus, tmp_path):
    options = {"exclude": "id % 2 = 0", "max_passes": 1, "samples": 500, "phase": "0:3,1,1"}
    job = Job(corpus, tmp_path, tokens=None, **options)
    job.train(4)
    job.change(where="", **options)
    assert job.planned.keeps_order
    readers = readers_of(job.path, tmp_path, batch_size=1)
    read = [(each["__dataset__"], each["id"]) for each in flat(flat(readers))]
    assert len(read) == len(set(read)) == 500 and all(number % 2 for _, number in read)
    job.change(exclude="id % 3 = 0", where="")
    assert job.planned.keeps_order


@pytest.mark.parametrize("again", [{}, {"weights": "web=0.8,code=0.2"}])
@pytest.mark.parametrize("bad", [{"weights": "code=1"}, {"phase": ["0:code=1", PHASES[1]]}])
def test_a_rollback_drops_the_mix_that_it_abandons(corpus, tmp_path, bad, again):
    run = simulation(corpus, tmp_path)
    run.train(8, 0.1)
    planned, checkpoint = run.manifest.budget, run.state
    run.train(8, 0.1)
    run.change(**bad)
    run.change(state=checkpoint, **again)
    assert run.manifest.budget == planned


@pytest.mark.parametrize("nodes", [1, 4])
def test_the_length_is_the_steps_taken_plus_those_to_come(corpus, tmp_path, nodes):
    job = Job(corpus, tmp_path)
    job.train(30)
    job.change(nodes=nodes)
    lengths = [len(job.readers()[0]), len(readers_of(job.path, tmp_path)[0])]
    job.train()
    lengths += [len(job.readers()[0]), *shardtool.inspect(job.path, batch_size=8).steps.per_rank]
    assert set(lengths) == {job.steps}


@pytest.mark.parametrize("is_skipped", [False, True])
def test_a_finished_run_does_not_start_again(corpus, tmp_path, is_skipped):
    job = Job(corpus, tmp_path, max_passes="math=4")
    job.train(3 if is_skipped else None)
    job.change(skip_steps=10_000 if is_skipped else None)
    reader = job.readers()[0]
    assert (list(reader), reader.epoch) == ([], 0)
    with pytest.raises(shardtool.Error, match=r"Epoch 1 would exceed its --max-passes.*--resume STATE --tokens N"):
        list(reader)


def test_a_run_is_lengthened_in_its_last_phase_with_the_same_percentages(corpus, tmp_path):
    phases = ["0:web=1", "50%:code=1", "80%:math=1"]
    run = simulation(corpus, tmp_path, tokens="20k", phase=phases)
    run.train(8, 0.95)
    run.change(tokens="30k", phase=phases)
    assert [phase.weights.index(1) for phase in run.manifest.budget.phases] == [0, 1, 2, 1, 2]


def test_limits_that_no_weights_can_meet_are_refused_as_such(corpus, tmp_path):
    with pytest.raises(shardtool.Error, match=f"No weights fit more than {corpus[1].sum():,} tokens"):
        simulation(corpus, tmp_path, tokens="1M", max_passes=1)
    run = simulation(corpus, tmp_path)
    run.train(8, 0.9)
    with pytest.raises(shardtool.Error, match="passes over math already, so --max-passes cannot be 1"):
        run.change(max_passes="math=1", weights="web=1")
