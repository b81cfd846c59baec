"""Finding the counts that other tools publish."""

import gzip
import json

import pytest

import shardtool
from shardtool.sources.counts import CountFinder
from shardtool.sources.listing import list_files
from shardtool.storage import Storage
from tests.support.data import make_source

SIZES = {"part-0.tar": 3, "part-1.tar": 5}
YAML = "shard_counts:\n  part-0.tar: 3\n  part-1.tar: 5\n"


def put(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = (document if isinstance(document, str) else json.dumps(document)).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def wids(prefix="", **more):
    shards = [{"url": prefix + name, "nsamples": count} for name, count in SIZES.items()]
    return {"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": shards, **more}


def found(location, named=None):
    storage = Storage()
    return CountFinder(named, storage).of(list_files([str(location)], storage))


def numbers(location, named=None):
    return [count.samples for _, count in sorted(found(location, named).of_tars.items())]


@pytest.fixture
def tars(tmp_path):
    return make_source(tmp_path / "data", SIZES.values(), "tar")


@pytest.mark.parametrize(
    "files",
    [
        {"sizes.json": SIZES, "__len__": "8"},
        {"sizes.json": {name: str(count) for name, count in SIZES.items()}},
        {f"part-{n}_stats.json": {"count": 10, "successes": count} for n, count in enumerate(SIZES.values())},
        {"train.json": wids()},
        {"train.json.gz": wids("./")},
        {"train.json": wids("data/")},
        {"train.json": wids("https://origin.invalid/v1/")},
        {"train.json": wids(base="https://origin.invalid/v1")},
        {"train.json": {"wids_version": 1, "datasets": [wids()]}},
        {".nv-meta/.info.yaml": YAML},
        {".nv-meta/.info.json": {"energon_version": "7.0.0", "shard_counts": SIZES}},
    ],
)
def test_each_tools_counts_are_found_and_are_no_data(tars, files):
    for name, document in files.items():
        put(tars / name, document)
    for location in tars, tars / "*.tar", tars / "part-{0..1}.tar":
        assert numbers(location) == [3, 5]
    assert numbers(tars / "part-1.tar") == [5]
    assert numbers(tars, "none") == []
    assert shardtool.inspect(tars).samples == 8


def test_namesakes_in_other_folders_keep_their_own_counts(tmp_path):
    for folder, sizes in ("a", [1, 2]), ("b", [3, 4]), ("c", [5, 6]):
        make_source(tmp_path / "all" / folder, sizes, "tar")
    put(tmp_path / "all/a/sizes.json", {"part-0.tar": 1, "part-1.tar": 2})
    put(tmp_path / "all/.nv-meta/.info.json", {"shard_counts": {"b/part-0.tar": 3, "b/part-1.tar": 4}})
    assert numbers(tmp_path / "all") == numbers(tmp_path / "all/*/*.tar") == [1, 2, 3, 4]
    assert numbers(tmp_path / "all/b") == [3, 4]
    assert numbers(tmp_path / "all", put(tmp_path / "mine.json", {"c/part-1.tar": 6})) == [1, 2, 3, 4, 6]
    with pytest.raises(shardtool.Error, match=r"count for part-1.tar, which may be .*a/part-1.tar or .*b/part-1.tar"):
        found(tmp_path / "all", put(tmp_path / "mine.json", {"part-1.tar": 6}))


def test_named_counts_overrule_those_beside_the_tars(tars, tmp_path):
    put(tars / "sizes.json", SIZES | {"part-1.tar": 4})
    assert numbers(tars, put(tmp_path / "mine.json", {"part-1.tar": 5})) == [3, 5]


def test_counts_that_are_zero_or_disagree_are_not_used(tars):
    put(tars / "sizes.json", {"part-0.tar": 0, "part-1.tar": 5})
    assert numbers(tars) == [5]
    put(tars / "sizes.json", SIZES | {"part-1.tar": 4})
    put(tars / "train.json", wids())
    assert numbers(tars) == [3]
    assert "disagree about" in found(tars).set_aside[0]


@pytest.mark.parametrize(
    "text", ["", "[1]", '{"part-0.tar": -1}', '{"part-0.tar": 1.5}', '{"shardlist": [{}]}', "<html>"]
)
def test_malformed_counts_are_refused_if_named_and_else_set_aside(tars, text):
    path = put(tars / "sizes.json", text)
    assert numbers(tars) == []
    assert "sizes.json cannot be read as counts" in found(tars).set_aside[0]
    with pytest.raises(shardtool.Error, match=r"sizes.json cannot be read as counts"):
        found(tars, path)


@pytest.mark.parametrize(
    ("name", "document"), [("sizes.json", SIZES | {"part-2.tar": 7}), ("part-2_stats.json", {"successes": 7})]
)
def test_a_counted_tar_that_is_gone_is_a_doubt(tars, name, document):
    put(tars / name, document)
    (problem,) = found(tars).problems
    assert (problem.file, problem.code, problem.acceptable) == (str(tars / "part-2.tar"), "missing", True)
    assert not found(tars / "part-{0..1}.tar").problems


def test_a_tar_of_another_size_than_its_index_says_is_refused(tars):
    put(tars / "train.json", {"shardlist": [{"url": "part-0.tar", "nsamples": 3, "filesize": 512}]})
    (problem,) = found(tars).problems
    assert problem.fatal
    assert "part-0.tar has changed since" in problem.message
