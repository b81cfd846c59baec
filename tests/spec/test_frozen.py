"""What a released format stored keeps opening, and keeps its order."""

import functools
import json
import shutil
from pathlib import Path

import pytest

import shardtool
from shardtool.documents import staged_shards, state
from shardtool.documents.index import Index
from shardtool.documents.manifest import Manifest
from tests.spec.freeze import ORIGIN, as_text, epochs, readers
from tests.spec.independent_reader import Order
from tests.support.data import contents, flat, read_shards

EXPECTED = {path.parent: json.loads(path.read_text()) for path in Path(__file__).parent.glob("format-*/expected.json")}


def each(name, cases):
    pairs = [(frozen, case) for frozen in sorted(EXPECTED) for case in cases(frozen)]
    return pytest.mark.parametrize(("frozen", name), pairs, ids=lambda value: getattr(value, "name", None))


each_manifest = each("manifest", lambda frozen: EXPECTED[frozen]["epochs"])
stored_contents = functools.cache(contents)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    return functools.cache(lambda frozen, test: shutil.copytree(frozen, tmp_path_factory.mktemp("frozen") / "copy"))


@pytest.fixture
def copy(frozen, copies, request):
    """One for all the cases of a test, so that no test finds what another has written."""
    return copies(frozen, request.node.originalname)


@pytest.fixture
def original(frozen, copies):
    """One copy for all the tests that write only elsewhere."""
    return copies(frozen, None)


def test_every_format_version_is_frozen():
    def stored(pattern):
        return flat(folder.glob(pattern) for folder in EXPECTED)

    states = [resume["state"] for each in EXPECTED.values() for resume in each["resumes"]]
    frozen = {
        "index": {json.loads(path.read_text())["version"] for path in stored("*/index.json")},
        "manifest": {
            json.loads(path.read_text())["version"] for path in stored("*/manifest.json") + stored("blocks.json")
        },
        "state": {each["version"] for each in states},
        "offsets file": {int(path.read_bytes()[7:8]) for path in stored("staged/shards/*.idx")},
    }
    newest = {
        "index": Index.VERSION,
        "manifest": Manifest.VERSION,
        "state": state.VERSION,
        "offsets file": staged_shards.VERSION,
    }
    assert frozen == {kind: set(range(1, version + 1)) for kind, version in newest.items()}


def test_the_samples_of_lanes_cover_their_rare_parts():
    folder = Path(__file__).with_name("format-4")
    orders = {path.stem: Order(path) for path in folder.glob("*.json") if path.stem not in ("expected", "csv-index")}
    assert orders["cut-groups"].rest["bitmaps"] and orders["skipped"].manifest["start"]["skipped"]
    assert orders["common"].is_common(1) and orders["common-grown"].is_common(1) and orders["common-grown"].rest
    assert orders["selected"].excluded and orders["selected"].manifest["datasets"][0]["selection"]["has_fractions"]
    assert orders["trimmed"].manifest["datasets"][0]["excluded"]["documents"] and orders["reselected"].rest["overread"]
    buckets = {name: order.manifest.get("buckets") for name, order in orders.items()}
    assert buckets["lengths-grown"]["rest"] and buckets["lengths-mix"]["epoch"]["varies"]
    assert buckets["values-cache"]["epoch"]["pools"] > 1
    assert orders["refreshed"].rest and len(orders["refreshed"].manifest["datasets"][0]["shards"]) == 3
    assert [] in orders["empty"].partitions
    assert orders["aligned-grown"].is_aligned(0) and {"cache", "rest"} <= orders["aligned-grown"].manifest.keys()
    last = next(each for each in EXPECTED[folder]["resumes"] if each["manifest"] == "jsonl/manifest.json")
    assert "remainder=even" in last["state"]["pace"] and list(map(len, last["batches"])) == [1, 1]


@each_manifest
def test_a_staged_folder_is_read_as_it_is(frozen, copy, manifest):
    assert epochs(copy / manifest, copy / "staged") == EXPECTED[frozen]["epochs"][manifest]


@each("manifest", lambda frozen: ["unread.json"] if "unread" in EXPECTED[frozen] else [])
def test_tars_that_were_planned_unread_are_read_as_they_were_staged(frozen, copy, manifest):
    assert all(shard["version"] for shard in json.loads((copy / manifest).read_text())["datasets"][0]["shards"])
    assert epochs(copy / manifest, copy / "staged") == EXPECTED[frozen]["unread"]


@each_manifest
def test_a_staged_folder_needs_no_original(frozen, copy, manifest):
    assert epochs(f"{ORIGIN}/{manifest}", copy / "staged", accept="local-copy") == EXPECTED[frozen]["epochs"][manifest]


@each_manifest
def test_a_staged_folder_verifies_and_nothing_is_fetched_again(frozen, copy, manifest):
    for node in range(len(EXPECTED[frozen]["epochs"][manifest])):
        assert shardtool.verify(copy / manifest, local=copy / "staged", node=node).problems == []
        assert shardtool.stage(copy / manifest, to=copy / "staged", node=node, verify=True).fetched_bytes == 0
    now, stored = contents(copy / "staged/shards"), stored_contents(frozen / "staged/shards")
    assert now.keys() == stored.keys()
    # Only offsets files of earlier versions may change, since they get checks.
    assert all(name.endswith(".idx") and stored[name][7] < now[name][7] for name in now if now[name] != stored[name])
    assert epochs(copy / manifest, copy / "staged") == EXPECTED[frozen]["epochs"][manifest]


@each_manifest
def test_a_manifest_staged_afresh_keeps_its_order(frozen, copy, manifest):
    expected = EXPECTED[frozen]["epochs"][manifest]
    for node in range(len(expected)):
        shardtool.stage(copy / manifest, to=copy / "fresh", node=node)
    assert epochs(copy / manifest, copy / "fresh") == expected


@each("number", lambda frozen: range(len(EXPECTED[frozen]["resumes"])))
def test_a_state_resumes_where_it_stopped(frozen, copy, number):
    resume = EXPECTED[frozen]["resumes"][number]
    ranks = readers(copy / resume["manifest"], copy / "staged")
    for reader in ranks:
        reader.load_state_dict(resume["state"])
    assert list(map(as_text, ranks)) == resume["batches"]


@each("dataset", lambda frozen: sorted(index.parent.name for index in frozen.glob("*/index.json")))
def test_a_dataset_verifies_and_can_be_planned_and_resharded_again(original, dataset, tmp_path):
    samples = len(flat(read_shards(original / dataset)))
    verified = shardtool.verify(original / dataset)
    assert (verified.samples, verified.problems) == (samples, [])
    assert shardtool.plan(original / dataset, output=tmp_path / "plan.json", nodes=2).samples == samples
    shardtool.reshard(original / dataset, tmp_path / "again", world_size=min(3, samples))
    assert shardtool.verify(tmp_path / "again", against=[original / dataset]).problems == []


@each("index", lambda frozen: ["csv-index.json"])
def test_a_saved_index_is_a_source(original, index):
    assert shardtool.inspect(original / index).samples == 9
