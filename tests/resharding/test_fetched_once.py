"""A remote source that must be surveyed before it is read is still downloaded only once."""

import json
import os
import shutil
import tempfile

import pyarrow as pa
import pyarrow.csv
import pytest

import shardtool
from tests.failures.stops import KILL, Forked
from tests.support.cases import sampled

ROWS = 2_000
SURVEYED = "csv", "arrow", "jsonl"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def upload(s3, tmp_path, format):
    """The folder's URL and its bytes."""
    (raw := tmp_path / "raw").mkdir()
    for part in range(2):
        path = raw / f"{part}.{format}"
        table = pa.table({"id": range(part * ROWS, (part + 1) * ROWS), "text": ["some words " * 10] * ROWS})
        if format == "arrow":
            with pa.ipc.new_file(path, table.schema) as file:
                file.write_table(table)
        elif format == "csv":
            pyarrow.csv.write_csv(table, path)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    s3.upload(raw, url := f"{s3.new_bucket()}/raw")
    return url, sum(path.stat().st_size for path in raw.iterdir())


def times_fetched(proxy, size):
    fetched = sum(each.response_bytes for each in proxy.requests if each.method == "GET" and "/raw/" in each.path)
    proxy.requests = []
    return round(fetched / size, 1)


LOCAL = [(format, False, 1) for format in SURVEYED]


@sampled(("format", "remote", "jobs"), [(format, True, 2) for format in SURVEYED] + LOCAL, one_in=3, always=LOCAL)
def test_reshard_and_verify_each_fetch_it_once(s3, proxy, tmp_path, temporary, format, remote, jobs):
    source, size = upload(s3, tmp_path, format)
    output = f"{s3.new_bucket()}/even" if remote else tmp_path / "even"

    assert shardtool.reshard(source, output, world_size=2, format="parquet", jobs=jobs).samples == 2 * ROWS
    assert times_fetched(proxy, size) == 1
    assert not shardtool.verify(output, against=source, jobs=jobs).problems
    assert times_fetched(proxy, size) == 1
    assert not list(tmp_path.rglob("shardtool-copies-*"))


def test_without_room_for_copies_it_is_fetched_again(s3, proxy, tmp_path, temporary, monkeypatch):
    source, size = upload(s3, tmp_path, "csv")
    usage = shutil.disk_usage(tmp_path)._replace(free=size // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    assert shardtool.reshard(source, tmp_path / "even", world_size=2).samples == 2 * ROWS
    assert times_fetched(proxy, size) == 2


@pytest.mark.parametrize("remote", [False, True])
def test_the_copies_of_a_killed_run_are_removed_by_the_next(s3, tmp_path, temporary, remote):
    source, _ = upload(s3, tmp_path, "csv")
    output = f"{s3.new_bucket()}/even" if remote else tmp_path / "even"

    def die_after_the_survey(progress):
        if progress.phase == "Reading":
            os.kill(os.getpid(), 9)

    killed = Forked(lambda: shardtool.reshard(source, output, world_size=2, progress=die_after_the_survey))
    assert killed.outcome() == KILL
    assert list(tmp_path.rglob("*.copy"))

    assert shardtool.reshard(source, output, world_size=2, seed=1, overwrite=True).samples == 2 * ROWS
    assert not list(tmp_path.rglob("shardtool-copies-*"))
