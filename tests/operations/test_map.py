"""`--map`."""

import datetime
import decimal
import functools
import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardtool
from shardtool.operations.function_hash import function_hash
from tests.support import command_line
from tests.support.cases import sampled
from tests.support.data import FORMATS, contents, flat, id_of, make_source, read_shards, write_table
from tests.support.trees import put, tree, zipped
from tests.support.workers import reshard_with_workers

WRITTEN = Path(__file__).parents[1] / "formats" / "written"
SAME_MAP = ("--accept", "same-map")


def none_one_or_three(sample):
    number = id_of(sample)
    return [None, sample, [{**sample, "txt": f"{number}/{part}"} for part in range(3)]][number % 3]


def text_of(sample):
    return sample["txt"].decode() if isinstance(sample["txt"], bytes) else sample["txt"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_sample_becomes_none_one_or_many_in_the_sources_format(tmp_path, go, format):
    samples = go.resharded(make_source(tmp_path / "raw", [4, 2], format), map=none_one_or_three)
    expected = ["sample 1", "2/0", "2/1", "2/2", "sample 4", "5/0", "5/1", "5/2"]
    assert (list(map(text_of, samples)), go.result.format) == (expected, format)
    (operation,) = go.result.steps
    assert (operation.name, operation.samples_in, operation.samples_out) == ("map", 6, 8)
    assert shardtool.inspect(go.result.dataset).made_by == [operation]


def saved_array(folder):
    np.save(folder / "a.npy", np.arange(12).reshape(4, 3))
    return folder / "a.npy"


OTHER_SOURCES = {
    "csv": lambda folder: put(folder / "a.csv", 'n,text\n1,"a, b"\n2,c\n3,\n'),
    "loose files": lambda folder: tree(folder, "0.jpg", "0.txt", "1.jpg", "1.txt"),
    "class folders": lambda folder: tree(folder, "ant/0.jpg", "bee/1.jpg", "bee/2.jpg"),
    "zip": lambda folder: zipped(folder / "a.zip", ["0.jpg", "0.txt", "1.jpg", "1.txt"]),
    "npy": saved_array,
    "megatron": lambda _: WRITTEN / "megatron" / "text.idx",
    "mds": lambda _: WRITTEN / "mds-merged",
}


@pytest.mark.parametrize("kind", OTHER_SOURCES)
def test_the_function_sees_the_samples_that_a_reader_would(tmp_path, go, kind):
    source, options = OTHER_SOURCES[kind](tmp_path), {"read_as": "rows"} if kind == "npy" else {}
    plain = go.resharded(source, **options)
    assert len(plain) > 1 and repr(go.resharded(source, map=lambda sample: sample, **options)) == repr(plain)


@sampled("format", FORMATS, one_in=3)
@pytest.mark.parametrize("sizes", [[900], [301, 7, 150, 4]], ids=["one file", "several"])
@pytest.mark.slow
def test_the_bytes_depend_on_neither_jobs_nor_memory(tmp_path, format, sizes):
    source = make_source(tmp_path / "raw", sizes, format, width=100)

    def widening(sample):
        if id_of(sample) == 77:
            raise ValueError("bad")
        extra = {} if format == "tar" else {"score": 0.5 if id_of(sample) == 400 else 1}
        return [{**each, **extra} for each in [sample] * (id_of(sample) % 3)]

    options = {"world_size": 2, "map": widening, "skip_bad": True, "shard_size": "20kB"}
    shardtool.reshard(source, tmp_path / "a", jobs=1, **options)
    reshard_with_workers(source, tmp_path / "b", memory="2GB", **options)
    shardtool.reshard(source, tmp_path / "c", jobs=1, memory="200kB", **options)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(tmp_path / "c")


def test_the_results_of_one_sample_are_shuffled_apart(tmp_path):
    source = make_source(tmp_path / "raw", [2])
    shardtool.reshard(
        source, tmp_path / "out", world_size=4, map=lambda each: [{"n": each["id"] * 200 + n} for n in range(200)]
    )
    assert all(25 < sum(each["n"] < 200 for each in shard) < 75 for shard in read_shards(tmp_path / "out"))


@pytest.mark.parametrize(
    ("format", "added", "expected"),
    [
        ("jsonl", {"tokens": np.arange(3)}, "jsonl"),
        ("jsonl", {"data": b"\xff"}, "parquet"),
        ("tar", {"cls": 3, "json": {"a": 1}, "caption.txt": "é"}, "tar"),
        ("tar", {"score": 0.5}, "parquet"),
        ("tar", {"Upper": b"x"}, "parquet"),
    ],
)
def test_samples_that_do_not_fit_the_sources_format_become_parquet(tmp_path, go, format, added, expected):
    source = make_source(tmp_path / "raw", [30, 30], format)
    samples = go.resharded(source, map=lambda each: {**each, **added} if id_of(each) == 50 else each)
    assert (go.result.format, list(map(id_of, samples))) == (expected, list(range(60)))
    assert expected != "parquet" or samples[50].items() >= added.items()


def test_also_if_a_worker_finds_that_they_do_not_fit(tmp_path):
    source, options = make_source(tmp_path / "raw", [30, 30], "jsonl"), {"world_size": 1, "shuffle": False}
    made = reshard_with_workers(
        source, tmp_path / "out", map=lambda each: each | {"data": b"\xff"} if each["id"] == 50 else each, **options
    )
    samples = flat(read_shards(made.dataset))
    assert (made.format, list(map(id_of, samples)), samples[50]["data"]) == ("parquet", list(range(60)), b"\xff")


def test_a_format_that_was_asked_for_is_not_changed(tmp_path, go):
    message = go.refusal(make_source(tmp_path / "raw", [3], "jsonl"), map=lambda _: {"data": b"x"}, format="jsonl")
    assert "the field 'data' holds b'x', which JSON cannot hold" in message


def test_columns_keep_their_types_for_as_long_as_their_values_fit(tmp_path, go):
    table = pa.table(
        {
            "small": pa.array([1, None], pa.int8()),
            "vector": pa.array([[0.5, float("nan")], [1.5, 2]], pa.list_(pa.float32(), 2)),
            "when": pa.array([datetime.datetime(2020, 1, 2)] * 2, pa.timestamp("ms", "UTC")),
            "price": pa.array([decimal.Decimal("1.50")] * 2, pa.decimal128(9, 2)),
            "tags": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int16())),
            "nested": pa.array([{"x": 1}, None], pa.struct({"x": pa.uint8()})),
            "absent": pa.array([None, None], pa.float32()),
            "grown": pa.array([1, 2], pa.int8()),
            "divided": pa.array([1, 2], pa.float32()),
            "whole": pa.array([2, 4], pa.int32()),
        }
    )

    def change(row):
        return {**row, "grown": row["grown"] * 100, "divided": row["divided"] / 3, "whole": row["whole"] / 2}

    (shard,) = (go.reshard(write_table(tmp_path / "a.arrow", table), map=change) / "shards").iterdir()
    found = pa.ipc.open_file(shard).read_all()
    assert found.schema.types == [*table.schema.types[:7], pa.int64(), pa.float64(), pa.float64()]
    assert repr(found.to_pylist()) == repr(list(map(change, table.to_pylist())))


def test_the_features_of_unchanged_columns_stay(tmp_path, go):
    features = {
        "label": {"names": ["ant", "bee"], "_type": "ClassLabel"},
        "text": {"dtype": "string", "_type": "Value"},
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    source = write_table(tmp_path / "a.parquet", pa.table({"label": [0, 1], "text": ["a", "b"]}, metadata=metadata))
    (shard,) = (go.reshard(source, map=lambda row: {"label": row["label"], "text": 1}) / "shards").iterdir()
    assert json.loads(pq.read_schema(shard).metadata[b"huggingface"])["info"]["features"] == {
        "label": features["label"]
    }


def test_a_python_source_is_mapped_by_workers_from_its_own_objects(tmp_path):
    def source():
        return ({"id": n, "odd": {n}} for n in range(5000))

    def mapped(sample):
        return {"id": min(sample["odd"]), "worker": os.getpid() != driver}

    driver = os.getpid()
    result = shardtool.reshard(source(), tmp_path / "out", world_size=2, map=mapped, jobs=2)
    samples = flat(read_shards(result.dataset))
    assert sorted(map(id_of, samples)) == list(range(5000)) and all(each["worker"] for each in samples)
    with pytest.raises(shardtool.Error, match="--accept same-map"):
        shardtool.reshard(source(), tmp_path / "out", world_size=2, map=mapped, jobs=1)
    assert (
        shardtool.reshard(source(), tmp_path / "out", world_size=2, map=mapped, jobs=1, accept="same-map").rounds == 0
    )


@pytest.mark.parametrize(("shift", "classes"), [(0, ["cat", "dog"]), (1, [])])
def test_class_names_stay_only_while_their_numbers_do(tmp_path, go, shift, classes):
    source = tree(tmp_path / "raw", "cat/a.jpg", "dog/b.jpg")
    made = go.reshard(source, map=lambda each: each | {"cls": (int(each["cls"]) + shift) % 2})
    assert shardtool.inspect(made).classes == classes and shardtool.verify(made, against=source).problems == []


def test_other_options_see_the_mapped_samples(tmp_path):
    def with_user(sample):
        return [{"id": sample["id"], "user": sample["id"] % 7, "time": -part} for part in range(2)]

    source = make_source(tmp_path / "raw", [70], "jsonl")
    shardtool.reshard(source, tmp_path / "out", world_size=2, map=with_user, group_by="user", order_by="time")
    for shard in read_shards(tmp_path / "out"):
        assert [each["time"] for each in shard] == ([-1] * 10 + [0] * 10) * (len(shard) // 20)


class TestFailures:
    @staticmethod
    def failing(sample):
        return {"share": 1 / (id_of(sample) - 12)}

    def test_an_exception_names_the_file_and_the_row(self, tmp_path):
        with pytest.raises(shardtool.Error) as refusal:
            reshard_with_workers(
                make_source(tmp_path / "raw", [10, 10]), tmp_path / "out", world_size=1, map=self.failing
            )
        message = str(refusal.value)
        assert not contents(tmp_path / "out")
        assert re.search(r"part-1.parquet, row 2: failing raised ZeroDivisionError at line \d+: division", message)
        assert "--skip-bad" in message

    def test_skip_bad_lists_it(self, tmp_path, go):
        source = make_source(tmp_path / "raw", [10, 10], "tar")
        assert len(go.resharded(source, map=self.failing, skip_bad=True)) == 19
        (skipped,) = go.result.skipped
        assert (skipped.file, skipped.place) == (str(source / "part-1.tar"), "row 2 (0000012)")
        assert not shardtool.verify(go.result.dataset, against=source).problems

    @pytest.mark.parametrize("result", [True, "text", [1], {}, [None]])
    def test_a_result_that_is_no_sample_is_refused_even_with_skip_bad(self, tmp_path, go, result):
        message = go.refusal(make_source(tmp_path / "raw", [3]), map=lambda _: result, skip_bad=True)
        assert "row 0: <lambda> returned" in message and "or None to leave the sample out" in message

    def test_a_function_that_leaves_nothing(self, tmp_path, go):
        assert "The operations leave nothing of the 3 samples" in go.refusal(
            make_source(tmp_path / "raw", [3]), map=lambda _: None
        )

    def test_types_that_clash_between_files(self, tmp_path, go):
        source = make_source(tmp_path / "raw", [50, 50])
        assert "'x' has int64 and then string" in go.refusal(
            source, map=lambda each: {"x": 1 if each["id"] < 50 else "a"}
        )

    def test_a_function_that_cannot_travel(self, tmp_path, go):
        lock, source = threading.Lock(), make_source(tmp_path / "raw", [5, 5])
        assert "Pass jobs=1" in go.refusal(source, map=lambda each: each if lock else None, jobs=2)
        assert len(go.resharded(source, map=lambda each: each if lock else None, jobs=1)) == 10

    @pytest.mark.parametrize(
        ("address", "cause"),
        [
            ("clean", "takes MODULE:FUNCTION"),
            ("absent:f", "cannot import absent"),
            ("json:absent", "has no function absent"),
        ],
    )
    def test_a_function_that_is_not_there(self, tmp_path, go, address, cause):
        assert cause in go.refusal(make_source(tmp_path / "raw", [3]), map=address)


CLEAN = """
import os, signal, threading
import helpers

LOCK = threading.Lock()  # so that the workers have to import this file

def keep(sample):
    with LOCK, open("calls", "a") as calls:
        calls.write(f"{sample['id']}\\n")
    if sample["id"] == 700 and os.path.exists("armed"):
        os.remove("armed")
        os.killpg(0, signal.SIGKILL)
    return sample if helpers.is_wanted(sample) else None
"""


class TestTheCommandLine:
    @pytest.fixture
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "clean.py").write_text(CLEAN)
        (tmp_path / "helpers.py").write_text("STEP = 2\ndef is_wanted(sample):\n    return sample['id'] % STEP == 0\n")
        make_source(tmp_path / "raw", [1000], "jsonl")
        yield tmp_path
        sys.modules.pop("helpers", None)

    def arguments(self, output, jobs=1):
        return ["reshard", "raw", output, "--world-size", "2", "--map", "clean:keep", "--jobs", str(jobs)]

    def test_a_changed_function_is_refused_and_no_code_is_stored(self, folder):
        assert "Map: clean:keep; 1,000 in, 500 out" in command_line.run(*self.arguments("out", 2), cwd=folder).stdout
        assert not [data for data in contents(folder / "out").values() if b"is_wanted" in data]
        (folder / "clean.py").write_text("# A comment changes nothing.\n" + CLEAN)
        assert "Already done" in command_line.invoke(*self.arguments("out"), *SAME_MAP).stdout
        (folder / "clean.py").write_text(CLEAN.replace("return sample if", "return sample if sample['id'] < 100 and"))
        assert "--overwrite" in command_line.invoke(*self.arguments("out"), *SAME_MAP, expect=1).stderr
        assert command_line.invoke_json(*self.arguments("out"), "--overwrite")["samples"] == 50

    @pytest.mark.parametrize("more", [[], ["--split", "train=0.8,val=0.2"]], ids=["plain", "split"])
    def test_a_killed_run_maps_nothing_again_that_it_had_finished_within_one_file(self, folder, more):
        (folder / "armed").touch()
        command = [*command_line.SHARDTOOL, *self.arguments("out"), *more]
        assert (
            subprocess.run(command, cwd=folder, start_new_session=True, capture_output=True).returncode
            == -signal.SIGKILL
        )
        (folder / "calls").unlink()
        command_line.invoke(*self.arguments("out"), *more, *SAME_MAP)
        assert min(map(int, (folder / "calls").read_text().split())) > 450
        command_line.invoke(*self.arguments("unbroken"), *more)
        assert contents(folder / "out") == contents(folder / "unbroken")


class TestWhatCountsAsAChange:
    def hash_of(self, code):
        exec(code, namespace := {"__name__": "theirs", "functools": functools})
        return function_hash(namespace["f"])

    @pytest.mark.parametrize(
        "code",
        [
            "def f(x): return x + {}",
            "def f(x, limit={}): return limit",
            "f = (lambda limit: lambda x: limit)({})",
            "f = functools.partial(max, {})",
            "def g(x): return g(x) + {}\nf = functools.partial(map, g)",
            "f = functools.partial(max, default={{'a': [{}]}})",
            "class F:\n def __init__(self, n): self.n = n\n def __call__(self, x): return self.n\nf = F({})",
            "class F:\n def run(self, x): return {}\nf = F().run",
        ],
    )
    def test_code_and_the_values_that_are_bound_to_it(self, code):
        assert self.hash_of(code.format(1)) == self.hash_of("\n\n" + code.format(1)) != self.hash_of(code.format(2))

    def test_but_not_its_own_state_or_the_rest_of_its_file(self):
        code = "OTHER = {0}\nmodel = {0}\ndef f(x):\n global model\n model = model or 5\n return model"
        assert self.hash_of(code.format(0)) == self.hash_of(code.format(5))

    def test_nor_the_process(self):
        code = (
            "from shardtool.operations.function_hash import function_hash; WORDS = set('abcdef'); thing = object()\n"
            "print(function_hash(lambda x, words=WORDS, thing=thing: x in words or x in {'a', 'b', 'c'}))"
        )
        runs = (
            subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": n}) for n in "12"
        )
        assert len(set(runs)) == 1
