"""One walker expands wildcards in every store."""

import glob
import os
import uuid
from urllib.parse import parse_qs

import fsspec
import pytest

from shardtool.storage import Storage
from tests.support.data import make_source
from tests.support.journeys import journeys  # noqa: F401

FILES = ["x.tar", ".x.tar", "a/x.tar", "a/y1.txt", "a/b/x.tar", "a/b/b/y2.tar", "a/.c/x.tar", "ab/x.tar", "[d]/x.tar"]
PATTERNS = ["*", "*.tar", ".*", "*/x.tar", "a*/*.tar", "a/*/x.*", "*/.c/*", "*/b/*", "*/b", "?/y[0-9].*", "[!a]*/*"]
PATTERNS += ["[[]d]/*", "*/nothing/*", "*/x.tar/*", "a/.*/*", "..*"]
DEEP_PATTERNS = ["**/*.tar", "**/x.tar", "a/**/y?.*", "**/b/*.tar", "*/**/.c/*", "**/b/**/*.tar"]


@pytest.fixture
def tree(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"x")
    return tmp_path


def matches(root, pattern):
    found = Storage().glob(f"{root}/{pattern}")
    return {(each if isinstance(each, str) else each.url).removeprefix(f"{root}/") for each in found}


@pytest.mark.parametrize("pattern", [*PATTERNS, *DEEP_PATTERNS, "**/b", "**/*"])
def test_a_local_pattern_matches_what_it_does_in_python(tree, pattern):
    (tree / "linked").symlink_to(tree / "a")
    (tree / "broken.tar").symlink_to(tree / "nothing")
    assert matches(tree, pattern) == set(glob.glob(pattern, root_dir=tree, recursive=True))


def test_a_bucket_matches_what_it_does_in_fsspec(tree, s3):
    bucket, memory = s3.new_bucket(), f"memory://{uuid.uuid4().hex}"
    s3.upload(tree, bucket)
    filesystem = fsspec.filesystem("memory")
    filesystem.pipe({f"{memory}/{name}": b"x" for name in FILES})
    for pattern in *PATTERNS, *DEEP_PATTERNS:
        expected = {path.split("/", 2)[2] for path in filesystem.glob(f"{memory}/{pattern}")}
        assert matches(bucket, pattern) == matches(memory, pattern) == expected, pattern
    assert matches(bucket, "**") == matches(memory, "**/*") == set(FILES)
    filesystem.rm(memory, recursive=True)


@pytest.mark.parametrize(("pattern", "prefixes"), [("a*/b/x*", ["a", "a/b/x", "ab/b/x"]), ("a/**/*.tar", ["a/"])])
def test_s3_lists_only_what_can_match(tree, s3, proxy, pattern, prefixes):
    bucket = s3.new_bucket()
    s3.upload(tree, bucket)
    assert "a/b/x.tar" in matches(bucket, pattern)
    assert [parse_qs(request.query)["prefix"][0] for request in proxy.requests] == prefixes


@pytest.mark.parametrize("pattern", ["*/*.parquet", "**/*.parquet"])
def test_a_local_folder_that_cannot_be_listed_is_not_left_out(tmp_path, go, monkeypatch, pattern):
    for name in "ab":
        make_source(tmp_path / name, [1])
    scandir = os.scandir

    def denying(path):  # since permissions do not stop root
        if path == str(tmp_path / "b"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", denying)
    message = go.refusal(f"{tmp_path}/{pattern}")
    assert f"{tmp_path}/b" in message and "Permission denied" in message


def test_a_pattern_does_not_follow_a_link_in_circles(tmp_path, go):
    (make_source(tmp_path, [1]) / "loop").symlink_to(tmp_path)
    assert "loop is a link to a folder that contains it" in go.refusal(f"{tmp_path}/**/*.parquet")


def test_a_pipe_is_no_file_to_a_wildcard_or_a_walk_but_a_broken_link_is(tmp_path):
    (tmp_path / "empty.jsonl").touch()
    os.mkfifo(tmp_path / "pipe.jsonl")
    (tmp_path / "to-pipe.jsonl").symlink_to("pipe.jsonl")
    (tmp_path / "broken.jsonl").symlink_to("gone")
    for found in Storage().glob(f"{tmp_path}/*.jsonl"), Storage().walk(str(tmp_path)):
        assert sorted(os.path.basename(entry.url) for entry in found) == ["broken.jsonl", "empty.jsonl"]
