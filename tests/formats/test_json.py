import bz2
import codecs
import gzip
import json
import lzma
import tracemalloc

import pyarrow as pa
import pytest

from shardtool.core import limits
from shardtool.formats.jsonl import splitting
from shardtool.formats.tables.shapes import MOST_LEVELS
from tests.support.data import write_table
from tests.support.journeys import problems_of
from tests.support.trees import doubted

RECORDS = [{"id": 1, "txt": 'é ] , \\" {'}, {"id": 2, "txt": "two\nlines"}, {"id": 3, "txt": ""}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
ARRAY = json.dumps(RECORDS, ensure_ascii=False)
SAVED = {
    "x.jsonl": LINES.encode(),
    "bom.JSONL": LINES.encode("utf-8-sig"),
    "crlf.jsonl": LINES.replace("\n", "\r\n").encode(),
    "blank-lines.ndjson": ("\n" + LINES.replace("\n", "\n \n")).encode(),
    "no-final-newline.jsonl": LINES.rstrip().encode(),
    "joined-marks.jsonl": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(True)),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "utf-16-be.json": codecs.BOM_UTF16_BE + ARRAY.encode("utf-16-be"),
    "unmarked-utf-16.jsonl": LINES.encode("utf-16-le"),
    "lines.json": LINES.encode(),
    "array.json": ARRAY.encode(),
    "array.jsonl": json.dumps(RECORDS, indent=2).encode(),
    "from-jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "x.json.gz": gzip.compress(ARRAY.encode()),
    "x.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "padded.jsonl.xz": bytes(4).join(map(lzma.compress, LINES.encode().splitlines(True))),
    "from-pbzip2.jsonl.bz2": b"".join(map(bz2.compress, LINES.encode().splitlines(True))),
    "part-00000": LINES.encode(),
    "misnamed.csv": LINES.encode(),
}


def saved(folder, text, name="x.jsonl"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize("name", SAVED)
def test_json_is_read_however_it_was_saved(tmp_path, go, monkeypatch, name):
    saved(tmp_path, SAVED[name], name)
    assert go.both(tmp_path) == RECORDS
    monkeypatch.setattr(splitting, "BATCH_BYTES", 7)
    assert go.planned(tmp_path) == RECORDS  # Both the survey and the staging split the file.


def test_records_are_split_at_line_feeds_only_and_kept_as_bytes(tmp_path, go):
    text = '{"a":  1.10, "b": "x\u2028y\x85z"}\n{"a": NaN, "b": "\\ud800"}\n{"b": "' + "x" * 2_000_000 + '"}\n'
    assert (go.reshard(saved(tmp_path, text)) / "shards/shard-00000.jsonl").read_bytes() == text.encode()
    assert repr(go.both(tmp_path)) == repr([json.loads(line) for line in text.split("\n")[:-1]])


@pytest.mark.parametrize(
    ("first", "second"),
    [(1, "1"), (True, 1), ([1], 1), ({"x": 1}, [1]), ([[1]], [["a"]]), (0.5, 2**53 + 1), (1, 2**70)],
)
def test_a_field_whose_type_varies_stays_json_or_is_refused_by_line(tmp_path, go, first, second):
    records = [{"v": first}, {"v": None}, {"v": second}]
    source = saved(tmp_path, "\n".join(map(json.dumps, records)))
    assert go.resharded(source) == records
    assert "x.jsonl, line 3: the field 'v'" in go.refusal(source, format="parquet")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": 9, "txt": "cut', "not valid JSON"),
        (b"[1, 2]", "must be a JSON object"),
        (b'{"txt": "\xe9"}', "not UTF-8"),
        (b'{"id": 8}\r{"id": 9}', "CR alone"),
        (b'{"a":' * 5000 + b"1" + b"}" * 5000, "nested deeper"),
    ],
    ids=["cut", "list", "latin-1", "cr", "deep"],
)
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_broken_line_is_refused_or_skipped_by_its_number(tmp_path, go, line, cause, format):
    source = saved(tmp_path, LINES.encode() + b"\n" + line + b"\n" + LINES.encode())
    message = go.refusal(source, format=format)
    assert "x.jsonl, line 5: " in message and cause in message and "--skip-bad" in message
    assert "x.jsonl, line 5: " in problems_of(source)
    assert go.resharded(source, skip_bad=True, format=format) == 2 * RECORDS
    assert [(each.file, each.place) for each in go.result.skipped] == [(str(source), "line 5")]


def test_a_broken_first_line_costs_only_that_line(tmp_path, go):
    for number, first in enumerate(["[INFO] started", "[1, 2]", "{", '{"id": ']):
        assert go.resharded(saved(tmp_path, f"{first}\n{LINES}", f"{number}.jsonl"), skip_bad=True) == RECORDS
        assert [each.place for each in go.result.skipped] == ["line 1"]


@pytest.mark.parametrize("text", [ARRAY[:-1], ARRAY[:-9], ARRAY + ARRAY, ARRAY[:-1] + ","])
def test_a_damaged_array_is_refused(tmp_path, go, text):
    assert "x.json cannot be read" in go.refused(saved(tmp_path, text, "x.json"))


@pytest.mark.parametrize(
    "document",
    [
        {"data": RECORDS},
        {"v": 1, "data": RECORDS},
        {"v": 1, "all": 3 * RECORDS},
        {"id": {"0": 1, "1": 2}, "txt": {"0": "a", "1": "b"}},
    ],
)
@pytest.mark.parametrize(("name", "pack"), [("x.json", bytes), ("x.json.gz", gzip.compress)])
def test_a_table_wrapped_in_one_object_is_not_taken_for_one_sample(tmp_path, go, document, name, pack):
    assert 'orient="records"' in go.refused(saved(tmp_path, pack(json.dumps(document).encode()), name))


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, lambda data: pa.compress(data, "zstd")])
@pytest.mark.parametrize("place", [0, 15])
def test_a_damaged_later_stream_is_not_taken_for_the_end(tmp_path, go, pack, place):
    packed = bytes(pack(LINES.encode()))
    damaged = packed[:place] + b"\xfe" * 8 + packed[place + 8 :] if place == 0 else packed[:place]
    assert "x.jsonl cannot be read" in go.refused(saved(tmp_path, packed + damaged))


def test_hive_folders_become_fields(tmp_path, go):
    saved(tmp_path, '{"id": 1}\n{}\n', "lang=de/part-0.json")
    saved(tmp_path, '{"id": 2, "lang": "own"}\n', "lang=en/part-0.json")
    assert go.both(tmp_path) == [{"id": 1, "lang": "de"}, {"lang": "de"}, {"id": 2, "lang": "own"}]


def test_each_of_several_wrapped_tables_is_refused(tmp_path, go):
    for name in "a.json", "b.jsonl":
        saved(tmp_path, json.dumps({"data": RECORDS[name == "a.json" :]}), name)
    doubted(go, tmp_path, "one-object")
    assert problems_of(tmp_path).count("whole table") == len(go.both(tmp_path, accept="one-object")) == 2


CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    ("name", "document"),
    [
        ("x.json", [{"chosen": CHAT, "rejected": CHAT}]),
        ("x.json", [{"data": RECORDS}]),
        ("x.json", {"messages": CHAT}),
        ("x.json", {"id": 1, "boxes": [{"left": 1, "top": 2}, {"left": 3, "top": 4}]}),
        ("x.jsonl", {"messages": CHAT}),
        ("x.jsonl", {"input_ids": [1, 2], "labels": [1, 2]}),
    ],
)
def test_one_record_is_one_sample(tmp_path, go, name, document):
    source = saved(tmp_path, json.dumps(document), name)
    assert go.both(source) == (document if isinstance(document, list) else [document])
    assert problems_of(source) == ""


@pytest.mark.parametrize("name", ["x.jsonl.zst", "RC_2020-01.zst"])
def test_zstd_may_have_its_widest_window(tmp_path, go, name):
    text = LINES.encode()
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([31 - 10 << 3]) + (len(text) << 3 | 1).to_bytes(3, "little") + text
    assert go.both(saved(tmp_path, frame, name)) == RECORDS


def test_brackets_within_text_cost_no_memory():
    record = json.dumps({"code": 'if (a) { b["c"]; }\n' * 100_000}).encode()
    tracemalloc.start()
    try:
        splitting.parse_record(record)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(record)
    finally:
        tracemalloc.stop()


def test_no_line_is_written_that_is_too_long_to_stage(tmp_path, go, monkeypatch):
    record = {"txt": "é" * 100}
    line = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    array, table = saved(tmp_path, f"[{line}]", "x.json"), write_table(tmp_path / "x.parquet", {"txt": [record["txt"]]})
    monkeypatch.setattr(limits, "TEXT_RECORD_BYTES", len(line.encode()))
    assert go.resharded(array) == go.resharded(table, format="jsonl") == [record]
    monkeypatch.setattr(limits, "TEXT_RECORD_BYTES", len(line.encode()) - 1)
    assert "line 1 is over the limit" in go.refused(array)
    assert "Use --format parquet" in go.refusal(table, format="jsonl")


@pytest.mark.parametrize(("opening", "closing"), [('{"a":', "}"), ("[", "]")])
@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_a_record_too_deep_for_a_table_is_refused(tmp_path, go, opening, closing, format):
    def nested(depth):
        return saved(tmp_path, '{"id": 0, "a":' + opening * (depth - 1) + "1" + closing * (depth - 1) + "}")

    source = nested(MOST_LEVELS)
    assert go.resharded(go.reshard(source, format=format)) == [json.loads(source.read_text())]
    assert "keep the data as JSONL" in go.refusal(nested(MOST_LEVELS + 1), format=format)
    assert go.resharded(nested(70)) == [json.loads(source.read_text())]
