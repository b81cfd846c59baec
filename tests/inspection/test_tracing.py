"""From a step to its sources and from a sample to its steps, compared with what Readers deliver."""

import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

import shardtool
from tests.history.simulation import Simulation, as_released, manifest_at
from tests.support.cases import sampled
from tests.support.command_line import invoke, invoke_json
from tests.support.data import make_source, write_table
from tests.support.tokenizers import bytewise

BATCH_SIZE = 3


def delivered(manifest, epoch=0, **options):
    """Each sample with its step and rank, on nodes of one rank."""
    nodes, found = len(manifest_at(manifest).nodes), []
    for rank in range(nodes):
        local = Path(manifest).parent / f"node-{rank}"
        shardtool.stage(manifest, to=local, node=rank)
        place = {"rank": rank, "world_size": nodes}
        reader = shardtool.Reader(manifest, local=local, batch_size=BATCH_SIZE, with_origin=True, **place, **options)
        reader.set_epoch(epoch)
        found += [(step, rank, sample) for step, batch in enumerate(reader) for sample in batch]
    return sorted(found, key=lambda each: each[:2])


def traced(manifest, **options):
    return shardtool.inspect(manifest, batch_size=BATCH_SIZE, **options)


def places(result):
    return sorted((each.step, each.rank, own.file, own.row) for each in result.found for own in each.origins)


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracing")
    source = make_source(folder / "raw", (20, 3, 18))
    return shardtool.reshard(source, folder / "even", nodes=2, shards=4, keep="id", jobs=1).manifest


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("packs")
    write_table(folder / "raw/a.jsonl", {"id": range(60), "text": [f"<{n}>" + "x" * (n % 9) for n in range(60)]})
    bytewise(folder / "bytes")
    options = {"tokenizer": folder / "bytes", "pack": 40, "keep": "id", "jobs": 1}
    return shardtool.reshard(folder / "raw", folder / "packs", nodes=2, **options).manifest


def test_a_step_leads_to_source_rows_and_kept_columns(even):
    samples = [sample for step, _, sample in delivered(even, epoch=1) if step == 2]
    flags = "inspect", even, "--batch-size", BATCH_SIZE, "--epoch", 1, "--step", 2
    listed = [each["origins"][0] for each in invoke_json(*flags)["step_samples"]]
    expected = [(each["__file__"], each["__row__"], {"id": each["id"]}) for each in samples]
    assert [(each["file"], each["row"], each["kept"]) for each in listed] == expected
    assert "    from {} row {}, id={id}\n".format(*expected[0][:2], **expected[0][2]) in invoke(*flags).stdout


@pytest.mark.parametrize("options", [{}, {"repeat": "id % 3"}, {"where": "id > 9"}], ids=str)
def test_find_lists_each_reading_and_counts_what_is_never_read(even, tmp_path, options):
    manifest = shardtool.plan(Path(even).parent, output=tmp_path / "run.json", nodes=2, **options).manifest
    read = [(step, rank, each) for step, rank, each in delivered(manifest, epoch=1) if each["id"] % 4 == 0]
    result = traced(manifest, epoch=1, find="id % 4 = 0")
    assert places(result) == sorted((step, rank, each["__file__"], each["__row__"]) for step, rank, each in read)
    assert (result.matches, result.unread) == (11, 11 - len({each["id"] for _, _, each in read}))


def test_the_page_shows_the_selection_and_the_origins(even, tmp_path):
    manifest = shardtool.plan(Path(even).parent, output=tmp_path / "run.json", nodes=2, where="id > 9").manifest
    traced(manifest, find="id = 21", html=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Kept 31 of 41 samples" in page and "from part-1.parquet row 1, id=21" in page


def test_find_reports_on_the_screen_and_as_json(even):
    ((step, rank),) = [(step, rank) for step, rank, each in delivered(even) if each["id"] == 21]
    flags = "inspect", even, "--batch-size", BATCH_SIZE, "--find"
    (found,) = invoke_json(*flags, "__file__ = 'part-1.parquet' AND __row__ = 1")["found"]
    assert (found["epoch"], found["step"], found["rank"]) == (0, step, rank)
    screen = invoke(*flags, "id = 21", "--show", 1).stdout
    assert f"step {step}, rank {rank}: " in screen and "1 match, read 1 time" in screen and "sample 21" in screen
    assert "Nothing matches." in invoke(*flags, "id < 0").stdout
    assert "needs the run's --batch-size" in invoke("inspect", even, "--find", "true", expect=2).output


def test_find_sees_an_annotation_that_came_after_the_plan_and_every_window_of_a_row(tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw", (9, 8)), tmp_path / "kept", nodes=1, shards=3, shuffle=False)
    manifest = shardtool.plan(tmp_path / "kept", output=tmp_path / "run.json", nodes=2, window=3, stride=1).manifest
    shardtool.annotate(tmp_path / "kept", map=lambda sample: {"odd": sample["id"] in (0, 6)}, jobs=1)
    read = [(step, rank, row) for step, rank, each in delivered(manifest) for row in each["id"] if row in (0, 6)]
    assert len(read) == 4
    assert places(traced(manifest, find="odd")) == sorted((n, rank, "part-0.parquet", row) for n, rank, row in read)


def test_an_earlier_order_is_traced_with_its_padding_into_todays(tmp_path):
    path = tmp_path / "manifest.json"
    shardtool.plan(make_source(tmp_path / "raw", (41,)), output=path, ranks_per_node=[2, 1])
    run = Simulation.of(as_released(path), remainder="pad")
    run.train(BATCH_SIZE, 1)
    run.train(BATCH_SIZE, steps=2)
    run.change(nodes=2)
    run.train(BATCH_SIZE, 1)
    for epoch in 0, 1:
        found = traced(path, epoch=epoch, find="true").found
        steps = [(number, step) for (each, number), step in run.log.items() if each == epoch]
        read = [(number, rank, each) for number, step in steps for rank, batch in enumerate(step) for each in batch]
        assert Counter((each.step, each.rank, each.row ^ -each.padding) for each in found) == Counter(read)
        assert any(each.padding for each in found)


@sampled("seed", range(12), one_in=12)
def test_find_follows_selections_and_exclusions_through_changes(tmp_path, seed):
    chance, source = random.Random(seed), make_source(tmp_path / "raw", (300,))
    run = Simulation(tmp_path, True, source, remainder="even", ranks_per_node=[2, 1], where="id % 5 > 0")
    changes = [{"exclude": "id % 3 = 0"}, {"where": "id % 7 > 0"}, {"repeat": "0.5 + id % 2"}, {"nodes": 2, "lost": 0}]
    for change in chance.sample([*changes, {"exclude": "id < 40"}, {"skip_steps": 2}], 6):
        run.train(BATCH_SIZE, steps=chance.randint(1, 3))
        run.change(**change)
    run.train(BATCH_SIZE, 1)
    steps = [(number, step) for (epoch, number), step in run.log.items() if epoch == 0]
    read = [(number, rank, each) for number, step in steps for rank, batch in enumerate(step) for each in batch]
    found = traced(run.path, find="true").found
    assert Counter((each.step, each.rank, each.row ^ -each.padding) for each in found) == Counter(read)


def test_a_step_is_still_listed_where_its_origins_are_gone(even, tmp_path):
    shutil.copytree(Path(even).parent, tmp_path / "copy", ignore=shutil.ignore_patterns("annotations"))
    result = traced(tmp_path / "copy/manifest.json", step=0)
    assert [each.origins for each in result.step_samples] == [None] * 2 * BATCH_SIZE
    assert ".annotation" in result.problems[0].message


@pytest.mark.slow
@pytest.mark.frameworks
class TestPacks:
    def test_each_document_is_found_and_shown_as_text(self, packs):
        read = delivered(packs)
        expected = [(step, rank, "a.jsonl", row) for step, rank, pack in read for row in pack["__row__"] if row < 9]
        assert places(traced(packs, find="id < 9")) == sorted(expected)
        shown = traced(packs, step=1, show=6).shown
        rows = [list(pack["__row__"]) for step, _, pack in read if step == 1]
        assert [[own.kept["id"] for own in each.origins] for each in shown] == rows
        assert [each.texts for each in shown] == [[f"<{n}>{'x' * (n % 9)}<|end|>" for n in own] for own in rows]
        screen = invoke("inspect", packs, "--batch-size", BATCH_SIZE, "--find", "id = 10", "--show", 1).stdout
        assert "from a.jsonl row 10, 6 tokens, id=10" in screen and screen.count("<|end|>") == 1 and "<10>x<" in screen

    def test_an_excluded_document_is_neither_listed_nor_shown(self, packs, tmp_path):
        manifest = shardtool.plan(previous=packs, output=tmp_path / "run.json", exclude="id % 3 = 0").manifest
        read = delivered(manifest)
        result = traced(manifest, find="id < 30")
        expected = [(step, rank, "a.jsonl", row) for step, rank, pack in read for row in pack["__row__"] if row < 30]
        assert places(result) == sorted(expected) and result.unread == 10
        shown, first = traced(manifest, step=0, show=6).shown, [pack for step, _, pack in read if step == 0]
        assert [[own.row for own in each.origins] for each in shown] == [list(pack["__row__"]) for pack in first]
        assert [list(map(len, each.texts)) for each in shown] == [[n + 6 for n in p["seq_lengths"]] for p in first]

    @pytest.mark.parametrize("fault", ["cannot be loaded here", "is no longer the one"])
    def test_tokens_stay_numbers_without_their_tokenizer(self, tmp_path, fault):
        bytewise(tmp_path / "bytes")
        source = write_table(tmp_path / "a.jsonl", {"text": ["words"]})
        shardtool.reshard(source, tmp_path / "tokens", nodes=1, tokenizer=tmp_path / "bytes", jobs=1)
        assert shardtool.inspect(tmp_path / "tokens", show=1).shown[0].texts == ["words<|end|>"]
        shutil.rmtree(tmp_path / "bytes")
        if fault == "is no longer the one":
            bytewise(tmp_path / "bytes", special=("<|start|>", "<|end|>"))
        result = shardtool.inspect(tmp_path / "tokens", show=1)
        assert not result.shown[0].texts and fault in result.problems[0].message
