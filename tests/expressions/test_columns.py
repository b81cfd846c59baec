"""Every column and field can be named, with one type in all shards, and at the cost that the manual gives."""

import dataclasses
import json
import random

import msgspec
import pyarrow as pa
import pytest

from shardtool.core.errors import BadInput, UsageError
from shardtool.expressions import Expression, Query, columns, read_columns
from shardtool.storage import Storage
from tests.expressions.queries import of_tables, queried, query, values, with_columns_beside
from tests.support.data import make_source, write_tar


def of_lines(folder, *shards, number=0):
    folder.mkdir()
    for part, records in enumerate(shards):
        (folder / f"{part}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return queried(folder, number)


@pytest.mark.parametrize("format", ["parquet", "arrow", "jsonl", "tar"])
def test_each_format_gives_its_columns_and_says_if_that_took_a_scan(tmp_path, format):
    source = queried(make_source(tmp_path / "web", (3, 250, 1), format))
    found = query("id + len(txt) * 0", source)
    assert [(each.shard, len(each.values[0])) for each in found.results()] == [(0, 3), (1, 250), (2, 1)]
    assert values("id", source) == list(range(254))
    assert found.names("--flag") == ["id", "txt"]
    assert len(found.warnings) == (format != "parquet")
    assert all("Reading id, txt took a scan" in each and "shardtool annotate" in each for each in found.warnings)


@pytest.mark.parametrize("format", ["parquet", "jsonl", "csv"])
def test_folder_names_are_columns(tmp_path, format):
    for first, lang in enumerate(["de", "en"]):
        make_source(tmp_path / f"web/lang={lang}", (2,), format, 2 * first)
        if format == "csv":
            (tmp_path / f"web/lang={lang}/part-0.csv").write_text(f"id,txt\n{2 * first},a\n{2 * first + 1},b\n")
    source = queried(tmp_path / "web")
    assert values("lang", source) == ["de", "de", "en", "en"]
    assert values("lang || id", source) == ["de0", "de1", "en2", "en3"]


@pytest.mark.parametrize("kept_bytes", [0, 2**20])
def test_a_json_key_has_one_type_whatever_a_shard_shows(tmp_path, monkeypatch, kept_bytes):
    monkeypatch.setattr(columns, "_MOST_KEPT", kept_bytes)
    source = of_lines(
        tmp_path / "web",
        [{"id": 2**60 + 1, "score": 1, "lang": None, "odd": 7, "meta": {}, "never": None}],
        [{"id": 2**64, "odd": "x\ud800", "meta": "none", "tags": []}],
        [{"id": 3, "score": 0.5, "lang": "en", "odd": [1], "meta": {"size": {"x": 4}}, "tags": [1, 2.5]}],
    )
    assert values("id::VARCHAR", source) == [str(2**60 + 1), str(2**64), "3"]
    assert values("score::VARCHAR", source) == ["1.0", None, "0.5"]
    assert values("lang = 'en' OR never = 'en'", source, kind="condition") == [False, False, True]
    assert values("odd", source) == ["7", "x\\ud800", "[1]"]
    assert values("meta.size.x", source) == [None, None, 4]
    assert values("tags", source) == [None, [], [1.0, 2.5]]
    with pytest.raises(UsageError, match=r"names meta.size.y, which no sample has. Choose from: meta.size.x\."):
        values("meta.size.y", source)
    with pytest.raises(UsageError, match=r"names scor, .* lang, meta, never, odd, score, tags\."):
        values("scor", source)


@pytest.mark.slow
def test_worker_processes_share_a_scan(tmp_path):
    source = queried(make_source(tmp_path / "web", (2,) * 9, "jsonl"))
    results = Query([Expression("--flag", "id", "value")], [source], Storage(), jobs=2).results()
    assert [each.values[0].to_pylist() for each in results] == [[n, n + 1] for n in range(0, 18, 2)]


def test_a_tars_fields_are_decoded_by_their_endings(tmp_path):
    members = {
        "a.cls": b"7\n",
        "a.json": b'{"width": 3}',
        "a.seg.png": b"\xff\0",
        "b.cls": b"12",
        "b.txt": "é".encode(),
    }
    write_tar(tmp_path / "web/0.tar.gz", members.items(), "w:gz")
    source = queried(tmp_path / "web")
    both = values("""[__key__, (cls + 1)::TEXT, txt, json.width::TEXT, hex("seg.png"), json->>'width']""", source)
    assert both == [["a", "8", None, "3", "FF00", "3"], ["b", "13", "é", None, None, None]]
    table = read_columns(Storage(), source, 0, ["__key__", "json.width", "seg.png", "absent"])
    assert table.to_pylist()[0] == {"__key__": "a", "json.width": 3, "seg.png": b"\xff\0", "absent": None}


def test_what_only_another_dataset_has_is_null(tmp_path):
    web = of_tables(tmp_path / "web", {"label": [1], "meta": [{"a": 1}]})
    code = of_lines(tmp_path / "code", [{"label": "x", "stars": 5, "meta": {"b": 2}}], number=3)
    assert values("coalesce(stars, 0) + coalesce(meta.a, meta.b)", web, code) == [1, 7]
    assert [query("stars + meta.a", web, code).lacks(n) for n in (0, 1)] == [["stars"], ["meta.a"]]
    assert values("label", web, code) == ["1", "x"]
    assert values("__dataset__", web, code) == [0, 3]
    for sql in "__dataset__ = 'code'", "__dataset__ IN (3)", "CASE __dataset__ WHEN 'web' THEN false ELSE true END":
        assert values(sql, web, code) == [False, True]
    for sql in (
        "(__row__, __dataset__) <> (0, 'web')",
        "(__row__, __dataset__) IN ((1, 'web'), (0, 'code'))",
        "[__dataset__] = ['code']",
        "{'d': __dataset__} = {'d': 'code'}",
        "__dataset__::TEXT = 'code'",
    ):
        assert values(sql, web, code) == [False, True]


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_tokens_are_counted_where_no_origin_has_them(tmp_path, format):
    plain = of_tables(tmp_path / "plain", {"input_ids": [[1, 2, 3], [4]]}, format=format)
    packs = of_tables(tmp_path / "packs", {"input_ids": [[1, 2, 3, 0]], "seq_lengths": [[2, 1]]}, format=format)
    assert values("__tokens__", plain, packs) == [3, 1, 3]
    assert values("__tokens__ + len(input_ids)", plain, packs) == [6, 2, 7]


def test_a_packs_origins_are_evaluated_for_each_document(tmp_path):
    packs = of_tables(tmp_path / "packs", {"pack": [10, 20]})
    origins = {"__file__": [["a", "b"], ["a"]], "__row__": [[5, 6], [7]], "__tokens__": [[2, 3], [4]]}
    packs = with_columns_beside(packs, tmp_path / "origins", [origins | {"id": [[1, 2], [3]]}], as_origins=True)
    packs = with_columns_beside(packs, tmp_path / "scores", [{"score": [100, 200]}])
    expressions = [Expression("--a", "id + pack + score + 1000 * __tokens__", "value")]
    found = Query([*expressions, Expression("--b", "__tokens__", "number")], [packs], Storage())
    (result,) = found.results()
    assert [each.to_pylist() for each in result.values] == [[2111, 3112, 4223], [5, 4]]
    assert result.document_counts.tolist() == [2, 1]
    assert [found.is_per_document(flag, 0) for flag in ("--a", "--b")] == [True, False]


def test_a_pack_without_origins_is_one_document_and_a_dotted_name_needs_no_quotes(tmp_path):
    packs = of_tables(tmp_path / "packs", {"seq_lengths": [[2, 3], [4, 5]], "json": [{"a": 1}, {"a": 2}]})
    origins = {"__row__": [[5, 6], None], "__tokens__": [[2, 3], None], "json.url": [["x", "y"], None]}
    packs = with_columns_beside(packs, tmp_path / "origins", [origins], as_origins=True)
    assert values("__tokens__", packs) == [5, 9]
    assert values("concat(json.url, json.a, __row__, __tokens__)", packs) == ["x152", "y163", "29"]
    assert values('"json.url"', packs) == ["x", "y", None]


def test_an_origin_that_was_never_recorded_is_refused(tmp_path):
    source = of_tables(tmp_path / "old", {"id": [1]})
    source = dataclasses.replace(source, dataset=msgspec.structs.replace(source.dataset, arrangement="shuffled"))
    with pytest.raises(BadInput, match="old was resharded by a release that did not record"):
        query("__row__", source)


@pytest.mark.parametrize("format", ["parquet", "arrow", "jsonl", "tar", "annotation"])
@pytest.mark.parametrize(("new", "what"), [(b"sample X", "checksum"), (b"sample 11", "size")])
def test_a_changed_file_gives_no_results(tmp_path, format, new, what):
    source = queried(make_source(tmp_path / "web", (3,), format.replace("annotation", "tar")))
    if format == "annotation":
        source = with_columns_beside(source, tmp_path / "beside", [{"txt": ["sample 0"] * 3}])
    (path,) = tmp_path.glob(f"*/*.{format}")
    path.write_bytes(path.read_bytes().replace(b"sample 0", new))
    with pytest.raises(BadInput, match=f"{path} has changed .* its {what} differs"):
        values("txt", source)


def test_damage_is_found_in_a_small_column_of_a_large_annotation(tmp_path):
    chance, source = random.Random(0), of_tables(tmp_path / "web", pa.table({"id": range(100)}))
    table = {
        "digest": [chance.randbytes(200) for _ in range(100)],
        "latent": [chance.randbytes(10**5) for _ in range(100)],
    }
    source = with_columns_beside(source, tmp_path / "beside", [table])
    assert values("digest", source) == table["digest"]
    (path,) = tmp_path.glob("beside/*")
    path.write_bytes(path.read_bytes().replace(table["digest"][50][:50], bytes(50)))
    with pytest.raises(BadInput, match=f"{path}.*checksum"):
        values("digest", source)


@pytest.mark.s3
def test_a_parquet_column_and_an_annotation_cost_only_their_own_bytes(tmp_path, s3, proxy):
    images = [{"bytes": random.randbytes(10_000), "path": f"{n}.jpg"} for n in range(200)]
    source = of_tables(tmp_path / "web", pa.table({"image": images, "id": range(200)}))
    source = with_columns_beside(source, tmp_path / "scores", [{"score": range(200)}])
    s3.upload(tmp_path, bucket := s3.new_bucket())
    source = dataclasses.replace(source, root=f"{bucket}/web")
    assert values("score", source) == list(range(200))
    assert not [each for each in proxy.requests if each.path.endswith(".parquet")]
    assert all(values("image.path = id || '.jpg' AND score = id", source))
    assert sum(each.response_bytes for each in proxy.requests) < 100_000
