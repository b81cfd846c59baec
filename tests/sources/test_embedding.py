"""Tables bring the media that they name."""

import functools
import http.server
import json
import threading

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import shardtool
from shardtool.core import limits
from tests.support.data import contents, read_shards, write_table
from tests.support.journeys import problems_of
from tests.support.trees import by_split, doubted, doubts, put, tree, verified, zipped

FORMATS = ["jsonl", "csv", "parquet"]


def write(path, columns):
    if path.suffix != ".csv":
        return write_table(path, columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    pa.csv.write_csv(pa.table(columns), path)
    return path


def held(path):
    """A file that `tree` wrote, once it is embedded."""
    return {"bytes": path.encode(), "path": path}


def imagefolder(folder, format="jsonl", names=("0.png", "1.png", "more/2.png")):
    write(tree(folder, *names) / f"metadata.{format}", {"file_name": names, "text": [f"of {each}" for each in names]})
    return folder


@pytest.mark.parametrize("format", FORMATS)
def test_an_imagefolder_just_works(tmp_path, go, format):
    assert verified(go, imagefolder(tmp_path, format)) == [
        {"image": held(name), "text": f"of {name}"} for name in ("0.png", "1.png", "more/2.png")
    ]
    found = shardtool.inspect(tmp_path)
    assert (found.problems, found.format, found.shards) == ([], format, 1)
    assert found.read_as.endswith("with the files of file_name as image")


def test_columns_are_named_as_datasets_names_them(tmp_path, go):
    row = {"file_name": "0.wav", "cover_file_name": "0.jpg", "takes_file_names": ["1.wav", None], "file_names": []}
    put(tree(tmp_path, "0.wav", "0.jpg", "1.wav") / "metadata.jsonl", json.dumps(row))
    assert verified(go, tmp_path) == [
        {"audio": held("0.wav"), "cover": held("0.jpg"), "takes": [held("1.wav"), None], "files": []}
    ]


def test_each_split_has_its_own_table_even_within_an_archive(tmp_path, go):
    imagefolder(tmp_path / "raw/train")
    imagefolder(tmp_path / "raw/test", "csv", ["3.png"])
    splits = by_split(go, tmp_path / "raw")
    assert (len(splits["train"]), splits["test"]) == (3, [{"image": held("3.png"), "text": "of 3.png"}])
    assert by_split(go, zipped(tmp_path / "all.zip", contents(tmp_path / "raw"))) == splits


def test_a_table_may_name_the_files_of_an_archive_beside_it(tmp_path, go):
    zipped(tmp_path / "images.zip", ["images/0.png"])
    write(tmp_path / "metadata.csv", {"file_name": ["images\\0.png"], "n": [7]})
    assert verified(go, tmp_path) == [{"image": {"bytes": b"images/0.png", "path": "images\\0.png"}, "n": 7}]


@pytest.mark.parametrize("format", [*FORMATS, "arrow"])
def test_a_table_of_paths_is_refused_and_its_advice_embeds_them(tmp_path, go, format):
    paths = ["clips/0.wav", "clips/1.wav"]
    table = write(tree(tmp_path, *paths) / f"list.{format}", {"sound": paths, "n": [0, 1]})
    assert "--embed sound" in doubted(go, table, "paths") and "pass --embed sound" in go.refused(tmp_path)
    kept = [{"sound": path, "n": n} for n, path in enumerate(paths)]
    assert go.both(table, accept="paths") == go.resharded(go.result.dataset) == go.resharded(table, map=dict) == kept
    for source in table, tmp_path:
        assert verified(go, source, embed="sound") == [{"sound": held(path), "n": n} for n, path in enumerate(paths)]
        assert doubts(source, embed=["sound"]) == []
    assert "--embed sound" in shardtool.inspect(table, embed="sound").next_command


def test_names_that_lead_to_no_file_get_no_warning(tmp_path):
    assert doubts(write(tmp_path / "0.jsonl", {"id": ["a.jpg"], "image_path": ["https://example.invalid/a.jpg"]})) == []


def test_types_and_nulls_survive(tmp_path, go):
    tree(tmp_path, "0.png")
    columns = {
        "picture": [{"bytes": None, "path": "0.png"}, {"bytes": b"own", "path": "gone.png"}, None],
        "mask": pa.array(["0.png", "", None]).dictionary_encode(),
        "kind": pa.DictionaryArray.from_arrays([1, 0, 1], ["b", "a"], ordered=True),
    }
    samples = verified(go, write(tmp_path / "0.parquet", columns), embed=["picture", "mask"])
    assert [each["picture"] for each in samples] == [held("0.png"), {"bytes": b"own", "path": "gone.png"}, None]
    assert [each["mask"] for each in samples] == [held("0.png"), None, None]
    assert pq.read_table(f"{go.result.dataset}/shards")["kind"].chunk(0).dictionary.to_pylist() == ["b", "a"]


def test_a_missing_file_and_a_broken_line_are_bad_samples(tmp_path, go):
    (imagefolder(tmp_path) / "1.png").unlink()
    assert "metadata.jsonl, row 2: the file '1.png' is missing" in go.refused(tmp_path)
    put(tmp_path / "metadata.jsonl", (tmp_path / "metadata.jsonl").read_text() + "{broken\n")
    assert "metadata.jsonl, line 4" in go.refused(tmp_path)
    assert [each["text"] for each in go.resharded(tmp_path, skip_bad=True)] == ["of 0.png", "of more/2.png"]
    assert [each.place for each in go.result.skipped] == ["line 4", "row 2"]
    assert shardtool.verify(go.result.dataset, against=tmp_path).digest


def test_media_that_no_row_names_are_not_dropped_unasked(tmp_path, go):
    assert "9.png: No row of metadata.jsonl names it" in doubted(go, tree(imagefolder(tmp_path), "9.png"), "left-out")
    assert len(go.resharded(tmp_path, accept="left-out")) == 3


def test_names_of_files_that_are_not_there_need_no_flag(tmp_path, go):
    assert go.both(write(tmp_path / "rows.jsonl", {"file": ["0.wav"]})) == [{"file": "0.wav"}]


def test_a_doubt_about_the_table_of_embedded_files_can_be_settled(tmp_path, go):
    put(tree(tmp_path, "0.png", "1.png") / "metadata.csv", "file_name,code\n0.png,1.1\n1.png,1.10\n")
    doubted(go, tmp_path, "ambiguous")
    assert [each["code"] for each in verified(go, tmp_path, accept="ambiguous")] == ["1.1", "1.10"]


def test_an_accepted_doubt_hides_no_fault_in_the_embedding(tmp_path, go):
    for number in 0, 2:
        write(tmp_path / f"part-{number}.jsonl", {"path": [f"file-{number}"]})
    assert "has no column 'other' to embed" in go.refusal(tmp_path, embed="other", accept="missing")


def test_an_underscore_does_not_hide_the_only_tables(tmp_path, go):
    for split in "train", "valid":
        put(tree(tmp_path / split, f"{split}.jpg") / "_classes.csv", f"filename,cat\n{split}.jpg,1\n")
    assert "pass --embed filename" in go.refused(tree(tmp_path, "README.dataset.txt"))
    assert by_split(go, tmp_path, embed="filename") == {
        split: [{"filename": held(f"{split}.jpg"), "cat": 1}] for split in ("train", "valid")
    }


def test_the_secrets_of_a_url_reach_no_shard_or_index(tmp_path, go):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tree(tmp_path / "web", "0.jpg"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        links = [f"http://user:hunter2@{host}/{name}.jpg?sig=hunter2" for name in ("0", "gone")]
        try:
            output = go.reshard(write(tmp_path / "rows.jsonl", {"url": links}), embed="url", skip_bad=True)
        finally:
            server.shutdown()
    table = pq.read_table(output / "shards")
    assert table.to_pylist() == [{"url": {"bytes": b"0.jpg", "path": f"http://{host}/0.jpg"}}]
    assert b"Image" in table.schema.metadata[b"huggingface"]
    assert "gone.jpg" in (index := (output / "index.json").read_text()) and "hunter2" not in index


@pytest.mark.parametrize("path", ["../outside.png", "{}/outside.png", "file://{}/outside.png", "a/../../outside.png"])
def test_only_an_explicit_embed_may_leave_the_folder(tmp_path, go, path):
    tree(tmp_path, "outside.png", "raw/0.png")
    write(tmp_path / "raw/metadata.jsonl", {"file_name": ["0.png", path.format(tmp_path)]})
    assert "pass --embed file_name" in go.refused(tmp_path / "raw")
    assert "pass --embed file_name" in go.refusal(tmp_path / "raw", skip_bad=True)
    assert verified(go, tmp_path / "raw", embed="file_name")[1]["file_name"]["bytes"] == b"outside.png"


def test_a_name_that_is_taken_is_refused(tmp_path, go):
    write(tree(tmp_path, "0.png") / "metadata.jsonl", {"file_name": ["0.png"], "image": [7]})
    assert "Pass --embed file_name to keep both" in go.refused(tmp_path)
    assert go.resharded(tmp_path, embed="file_name") == [{"file_name": held("0.png"), "image": 7}]


def test_what_cannot_be_embedded_is_refused(tmp_path, go, monkeypatch):
    table = write(tmp_path / "0.jsonl", {"n": [1], "where": ["dask://a/b.png"]})
    assert "has no column 'path' to embed. Choose from: n, where" in go.refusal(table, embed="path")
    assert "'n' holds int64, not paths" in go.refusal(table, embed="n")
    assert "not in a store that a table may name" in go.refusal(table, embed="where")
    assert "holds no table for --embed" in go.refusal(tree(tmp_path / "loose", "0.png"), embed="n")
    monkeypatch.setattr(limits, "EMBEDDING_TABLE_BYTES", 5)
    assert "over the limit of 5 bytes" in go.refusal(table, embed="where")


def test_a_changed_image_is_another_job_and_fails_verification(tmp_path, go):
    output = go.reshard(imagefolder(tmp_path))
    put(tmp_path / "0.png", "other bytes")
    assert "digests differ" in shardtool.verify(output, against=tmp_path).problems[0].message
    with pytest.raises(shardtool.Error, match="other inputs or options"):
        shardtool.reshard(tmp_path, output, world_size=1, shuffle=False)


def test_lists_of_paths_that_name_splits(tmp_path, go):
    tree(tmp_path, "images/0.jpg", "images/1.jpg")
    put(tmp_path / "train.txt", "images/1.jpg\n")
    put(tmp_path / "val.txt", "images/0.jpg\n")
    assert "pass --read-as lines --embed text" in go.refused(tmp_path)
    splits = by_split(go, tmp_path, read_as="lines", embed="text")
    assert splits == {"train": [{"text": held("images/1.jpg")}], "val": [{"text": held("images/0.jpg")}]}


@pytest.mark.slow
def test_one_large_table_is_shared_among_jobs_and_may_be_remote(tmp_path, go, s3):
    names = [f"{n}.png" for n in range(12)]
    imagefolder(tmp_path / "raw", names=names)
    for number, name in enumerate(names):
        put(tmp_path / "raw" / name, bytes([number]) * 2**20)
    local = go.reshard(tmp_path / "raw", shuffle=True, world_size=2)
    s3.upload(tmp_path / "raw", bucket := s3.new_bucket())
    remote = go.reshard(bucket, shuffle=True, world_size=2, jobs=2)
    assert contents(remote / "shards") == contents(local / "shards")
    rows = [row for shard in read_shards(remote) for row in shard]
    assert {row["text"]: row["image"]["bytes"][0] for row in rows} == {f"of {n}.png": n for n in range(12)}
    assert json.loads((go.reshard(tmp_path / "raw") / "index.json").read_text())["dataset"]["sequences"] == [12]
    assert problems_of(tmp_path / "raw") == ""


@pytest.mark.frameworks
@pytest.mark.parametrize("format", FORMATS)
def test_an_imagefolder_equals_what_datasets_loads(tmp_path, go, format):
    datasets, image = pytest.importorskip("datasets"), pytest.importorskip("PIL.Image")
    names = ["0.png", "b/1.jpg", "a/2.png"]
    imagefolder(tmp_path / "raw", format, names)
    for number, name in enumerate(names):
        image.new("RGB", (number + 1, 2), (number * 90, 0, 0)).save(tmp_path / "raw" / name)
    theirs = datasets.load_dataset(
        "imagefolder", data_dir=str(tmp_path / "raw"), split="train", cache_dir=tmp_path / "cache"
    )
    samples = go.resharded(tmp_path / "raw")
    ours = datasets.Dataset(pq.read_table(f"{go.result.dataset}/shards"))

    def pixels(rows):
        return [{**row, "image": (row["image"].size, row["image"].convert("RGB").tobytes())} for row in rows]

    assert list(ours.features) == list(theirs.features) and ours.features["image"] == theirs.features["image"]
    assert pixels(ours) == pixels(map(shardtool.decode("pil"), samples)) == pixels(theirs)
