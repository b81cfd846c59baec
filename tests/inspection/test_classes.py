"""The samples of each class."""

import json

import pyarrow as pa
import pytest

import shardtool
from tests.inspection.screens import screen_of
from tests.support.data import read_shard, write_table, write_tar

LABELS = [1] * 6 + [0] * 3 + [None]


@pytest.mark.parametrize("format", ["parquet", "arrow", "csv", "jsonl", "tar"])
def test_raw_files_their_index_and_their_dataset_have_the_same_counts(tmp_path, format):
    raw, column = tmp_path / f"raw.{format}", "cls" if format == "tar" else "label"
    if format == "tar":
        write_tar(raw, [(f"{n}.txt", b"a") if c is None else (f"{n}.cls", b"%d\n" % c) for n, c in enumerate(LABELS)])
    else:
        write_table(raw, {"id": range(10), "label": LABELS})
    shardtool.inspect(raw, save_index=tmp_path / "i.json")
    shardtool.reshard(raw, tmp_path / "ds", world_size=2, jobs=1)
    for shard in (tmp_path / "ds/shards").iterdir():  # The index alone must tell.
        shard.write_bytes(bytes(shard.stat().st_size))
    for each in raw, tmp_path / "i.json", tmp_path / "ds":
        assert shardtool.inspect(each).class_samples == {column: {"1": 6, "0": 3, "null": 1}}


def test_class_folders_are_counted_by_name_in_each_split(tmp_path):
    for name, count in {"ant": 4, "b<e": 20, "cat": 0}.items():
        (tmp_path / "raw" / name).mkdir(parents=True)
        for n in range(count):
            (tmp_path / f"raw/{name}/{name[0]}_{n}.jpg").write_bytes(f"{name}{n}".encode())
    shardtool.reshard(tmp_path / "raw", tmp_path / "ds", world_size=1, jobs=1)
    for each in "raw", "ds":
        result = shardtool.inspect(tmp_path / each, html=tmp_path / "page.html")
        assert "Samples by cls: b<e (20), ant (4), cat (0)" in screen_of(result)
        assert "b&lt;e (20), ant (4), cat (0)" in (tmp_path / "page.html").read_text()
    shardtool.reshard(tmp_path / "raw", tmp_path / "parts", world_size=1, jobs=1, split="a=0.5,b=0.5")
    for name, split in shardtool.inspect(tmp_path / "parts").splits.items():
        labels = [int(each["cls"]) for shard in tmp_path.glob(f"parts/{name}/shards/*") for each in read_shard(shard)]
        assert split.class_samples == {"cls": {"ant": labels.count(0), "b<e": labels.count(1), "cat": 0}}


def test_a_class_label_has_names_and_free_text_is_no_class(tmp_path):
    features = {"kind": {"_type": "ClassLabel", "names": [f"c{n}" for n in range(50)]}}
    kinds = [n for n in range(50) for _ in range(n + 1)]
    table = pa.table({"kind": kinds, "label": [f"word {n}" for n in range(len(kinds))]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    raw = write_table(tmp_path / "raw.parquet", table.replace_schema_metadata(metadata))
    shardtool.reshard(raw, tmp_path / "ds", world_size=2, jobs=1)
    for result in map(shardtool.inspect, (raw, tmp_path / "ds")):
        assert result.class_samples == {"kind": {f"c{n}": n + 1 for n in range(50)}}
        assert "c45 (46), 40 others, c4 (5)" in " ".join(screen_of(result).split())
