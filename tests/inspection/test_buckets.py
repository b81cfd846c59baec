"""Buckets in the reports of plan and inspect, and tracing a run that has them."""

import itertools
import json
import re
import shlex

import numpy as np
import pytest

import shardtool
from tests.support import caches
from tests.support.buckets import check_batches, padded, utterances
from tests.support.command_line import invoke
from tests.support.data import flat, ids_of, read_shards
from tests.support.selections import readers_of


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return utterances(tmp_path_factory.mktemp("speech"), 1200)


def test_plan_and_inspect_report_the_buckets_and_advise_a_budget_that_works(data, tmp_path):
    path, flags = tmp_path / "run.json", ("--length", "duration", "--bucket-by", "lang")
    text = invoke("plan", data, "-o", path, "--nodes", 1, *flags).stdout
    buckets = json.loads(invoke("inspect", path, "--json").stdout)["buckets"]
    lengths, values, samples = buckets["lengths"], buckets["values"], flat(read_shards(data))
    places = np.searchsorted(lengths["edges"], [sample["duration"] for sample in samples])
    assert lengths["samples"] == np.bincount(places).tolist()
    assert (values["values"][0], values["samples"][0]) == ("'en'", sum(each["lang"] == "en" for each in samples))
    for shown in text, invoke("inspect", path).stdout:
        assert f"{lengths['filler']:.1%} is filler, and without buckets {lengths['filler_without']:.1%}." in shown
        assert f"one value of lang: 'en' ({values['samples'][0]})" in shown

    budget = float(re.search(r"Then, in Python: .*local='DIR', batch_budget=(\d+)\)", text)[1])
    ranks = list(map(list, readers_of(path, tmp_path, batch_size=None, batch_budget=budget)))
    check_batches(ranks, budget)
    steps = invoke("inspect", path, "--batch-budget", budget).stdout
    assert f"Steps at a budget of {budget:g}" in steps and f"every rank takes {len(ranks[0])} steps." in steps


@pytest.mark.parametrize("has_cache", [False, True])
def test_the_reported_filler_is_what_a_reader_gets(data, tmp_path, has_cache):
    def measured(**options):
        options |= {"output": tmp_path / f"{len(options)}.json", "nodes": 1}
        planned = shardtool.plan(data, cache=caches.least_cache(data, **options) if has_cache else None, **options)
        batches = list(*readers_of(planned.manifest, tmp_path, batch_size=32))
        return planned, 1 - sum(sample["duration"] for sample in flat(batches)) / sum(map(padded, batches))

    planned, padding = measured(length="duration", bucket_by="lang")
    # With several windows a reader has some steps to spare, and the batches that it cuts for them pad less.
    assert -0.003 < planned.buckets.lengths.filler - padding < (0.06 if has_cache else 0.003)
    assert planned.buckets.lengths.filler_without == pytest.approx(measured()[1], abs=0.01)


def test_the_page_draws_the_buckets_and_values_stay_text(data, tmp_path):
    sql = {"length": "duration", "bucket_by": "'<b>' || id % 20"}
    planned = shardtool.plan(data, output=tmp_path / "run.json", nodes=2, **sql)
    shardtool.inspect(planned.manifest, html=tmp_path / "page.html", batch_budget=100, show=5)
    page = (tmp_path / "page.html").read_text()
    assert page.count("<title>up to ") == len(planned.buckets.lengths.edges) and "at a budget of 100" in page
    assert len(re.findall(r"&lt;b&gt;\d+&#x27;</text>", page)) == 9
    assert "'<b>" not in page and "&#x27;<b>" not in page and "and 14 more, of which the rarest has 60 samples" in page


def test_the_padding_of_a_budget_is_that_of_the_reader(tmp_path):
    path = shardtool.plan(utterances(tmp_path, 3, 1), output=tmp_path / "run.json", nodes=4, length="duration").manifest
    steps = shardtool.inspect(path, batch_budget=40).steps
    ranks = list(map(list, readers_of(path, tmp_path, batch_size=None, batch_budget=40, remainder="mask")))
    assert steps.needs_remainder and steps.per_rank == list(map(len, ranks))
    assert steps.padding == sum(sample["__padding__"] for sample in flat(flat(ranks))) == 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("run.json", {"step": 1}, "give both --step and --batch-size or --batch-budget"),
        ("run.json", {"batch_budget": 5}, "cannot fit batch_budget=5"),
        ("run.json", {"batch_budget": 0}, "--batch-budget must be a positive number"),
        ("plain.json", {"batch_budget": 90}, "needs the samples' lengths"),
        (None, {"batch_budget": 90}, "needs a manifest that was planned with --length"),
    ],
)
def test_a_budget_that_cannot_work_is_refused(data, tmp_path, name, options, message):
    shardtool.plan(data, output=tmp_path / (name or "x.json"), nodes=1, length="duration" * (name == "run.json"))
    with pytest.raises(shardtool.Error, match=message):
        shardtool.inspect(tmp_path / name if name else data, **options)


def test_a_run_is_traced_exactly_through_changes_of_its_buckets_and_budgets(data, tmp_path):
    path, state, log = tmp_path / "run.json", None, []
    shardtool.plan(data, output=path, nodes=2)
    for pace, change in [
        ({"batch_size": 8}, {"length": "duration"}),
        ({"batch_budget": 90}, {"skip_steps": 2}),
        ({"batch_budget": 90}, {"nodes": 3, "bucket_by": "lang", "cache": "400kB"}),
        ({"batch_budget": 150, "batch_size": 9}, {"where": "duration <= 20", "exclude": "id % 50 = 0"}),
        ({"batch_budget": 25.5}, None),
    ]:
        readers = readers_of(path, tmp_path, state, **{"batch_size": None, **pace})
        log += zip(*(ids_of(itertools.islice(reader, change and 3)) for reader in readers), strict=True)
        if change:
            state = readers[0].state_dict()
            history = shardtool.plan(previous=path, output=path, resume=state, **change).history
    assert history[0].changes == ["buckets --length 'duration'"]
    assert history[-1].changes == ["selection --where 'duration <= 20'", "excluded samples"]

    for step in *range(0, 14, 2), 11, len(log) - 1:
        listed = shardtool.inspect(path, step=step, **pace).step_samples
        assert [(each.rank, each.origins[0].row) for each in listed] == [
            (rank, sample) for rank, batch in enumerate(log[step]) for sample in batch
        ]
    found = shardtool.inspect(path, find="id >= 0", **pace).found
    assert sorted((each.step, each.rank, each.origins[0].row) for each in found) == sorted(
        (step, rank, sample) for step, ranks in enumerate(log) for rank, batch in enumerate(ranks) for sample in batch
    )

    with pytest.raises(shardtool.Error, match=r"--step 4 --batch-budget 25.5$") as refusal:
        readers[0].batch(0, 4)
    advised = shlex.split(str(refusal.value).partition("run: shardtool ")[2])
    assert "before a change, when the run had a budget of 90." in invoke(*advised).stdout
