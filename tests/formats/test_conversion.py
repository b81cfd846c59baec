import datetime
import itertools
import json

import pyarrow as pa
import pytest

import shardtool
from tests.support.data import FORMATS, make_source, text_of, write_table, write_tar


def expected(number, source, target):
    """The mapping that docs/inputs.md gives."""
    record, key = {"id": number, "txt": text_of(number)}, f"{number:07d}"
    if source == "tar":
        return {"__key__": key} | {k: str(v) if target == "jsonl" else str(v).encode() for k, v in record.items()}
    if target != "tar":
        return record
    members = {"json": json.dumps(record)} if source == "jsonl" else record
    return {"__key__": f"{number // 3:05d}-{number % 3:09d}"} | {k: str(v).encode() for k, v in members.items()}


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FORMATS, repeat=2)))
def test_every_pair_follows_the_mapping_and_the_same_order(tmp_path, go, source, target):
    make_source(tmp_path, (3, 3, 3), source)
    order = [int(sample["id"]) for sample in go.resharded(tmp_path, shuffle=True)]
    assert sorted(order) == list(range(9))
    assert go.resharded(tmp_path, shuffle=True, format=target) == [expected(n, source, target) for n in order]
    assert not shardtool.verify(go.result.dataset, against=tmp_path).problems


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_a_tar_comes_back_from_a_table_as_it_was(tmp_path, go, format):
    write_tar(tmp_path / "0.tar", [("d/a.jpg", b"\xff\0"), ("d/a.seg.png", b""), ("b.jpg", b"b")])
    write_tar(tmp_path / "1.tar", [("c.jpg", b"c"), ("c.late", b"c")])
    assert go.resharded(go.reshard(tmp_path, format=format), format="tar") == go.resharded(tmp_path)


def test_json_becomes_nested_columns_and_absent_fields_become_null(tmp_path, go):
    (tmp_path / "0.jsonl").write_text('{"a": 1, "s": {"x": []}}\n{}\n')
    (tmp_path / "1.jsonl").write_text('{}\n{"a": 0.5, "s": {"x": ["é"], "y": true}}\n')
    (tmp_path / "2.jsonl").write_text("{}\n")
    blank = {"a": None, "s": None}
    assert go.resharded(tmp_path, format="parquet") == [
        {"a": 1.0, "s": {"x": [], "y": None}},
        blank,
        blank,
        {"a": 0.5, "s": {"x": ["é"], "y": True}},
        blank,
    ]


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_records_without_any_field_are_not_lost_to_a_table(tmp_path, go, format):
    (tmp_path / "x.jsonl").write_text("{}\n{}\n")
    assert "no fields" in go.refusal(tmp_path, format=format)


@pytest.mark.parametrize(
    ("columns", "format", "cause"),
    [
        ({"v": [b"\xff"]}, "jsonl", "'v' has the type binary"),
        ({"v": [datetime.date(2024, 1, 2)]}, "jsonl", "'v' has the type date32"),
        ({"v": [[{"b": b"x"}]]}, "tar", "'v' has the type list"),
        ({"v": [float("nan")]}, "jsonl", "'v' holds nan"),
        ({"v": [[float("inf")]]}, "tar", "'v' holds inf"),
        ({"v": pa.StructArray.from_arrays([[1], [2]], ["a", "a"])}, "jsonl", "'v' has the type struct"),
        ({"v": [None, 1]}, "tar", "only nulls"),
        ({"Name": ["x"]}, "tar", "no capitals"),
        ({"a/b": ["x"]}, "tar", "no capitals or slash"),
        ({"__key__": ["a.b"], "v": [1]}, "tar", "Keys take no dot"),
        ({"__key__": [""], "v": [1]}, "tar", "would not be read back"),
        ({"v": pa.array([{}], pa.struct([]))}, "parquet", "Use --format arrow"),
    ],
)
def test_a_table_that_would_lose_something_is_refused(tmp_path, go, columns, format, cause):
    assert cause in go.refusal(write_table(tmp_path / "x.arrow", columns), format=format)


def test_a_tar_with_binary_fields_cannot_become_json(tmp_path, go):
    source = write_tar(tmp_path / "x.tar", [("a.jpg", b"\xff\xd8")])
    assert "the field 'jpg' of sample a is not text" in go.refusal(source, format="jsonl")


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
@pytest.mark.parametrize("name", ["caf\udce9.txt", "a.caf\udce9"])
def test_names_that_are_not_utf8_stay_in_a_tar_or_are_refused(tmp_path, go, format, name):
    source = write_tar(tmp_path / "x.tar", [(name, b"x")])
    key, field = name.split(".")
    assert go.resharded(source) == [{"__key__": key, field: b"x"}]
    if format == "jsonl":
        assert go.resharded(source, format=format) == [{"__key__": key, field: "x"}]
    else:
        assert "x.tar" in go.refusal(source, format=format)


def test_a_json_name_that_arrow_cannot_hold_is_refused(tmp_path, go):
    (tmp_path / "x.jsonl").write_text('{"s": {"\\ud800": 1}}\n')
    assert "x.jsonl, line 1" in go.refusal(tmp_path, format="parquet")
