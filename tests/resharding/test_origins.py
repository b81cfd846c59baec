"""Each sample's source file and row, its token count, and the columns of --keep."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import shardtool
from shardtool.core.errors import BadInput, UsageError
from shardtool.documents import codec
from shardtool.documents.index import Index
from shardtool.formats import ranges
from shardtool.storage import Storage
from tests.support import command_line, tokenizers
from tests.support.cases import sampled
from tests.support.data import FORMATS, contents, id_of, make_source, write_table, write_tar
from tests.support.origins import with_beside
from tests.support.trees import put, zipped
from tests.support.workers import reshard_with_workers

SIZES = (30, 1, 19)
PLACES = [(f"part-{part}", row) for part, size in enumerate(SIZES) for row in range(size)]


@pytest.fixture
def made(tmp_path):
    """Reshards into a new folder, and gives the samples with all that lies beside them."""

    def run(*sources, **options):
        run.dataset = tmp_path / f"out-{len(list(tmp_path.glob('out-*')))}"
        result = shardtool.reshard(*sources, run.dataset, **{"world_size": 2, "jobs": 1} | options)
        if len(sources) == 1 and not isinstance(sources[0], list):
            assert shardtool.verify(run.dataset, against=sources[0]).problems == []
        return [each for part in (result.splits or {"": result}).values() for each in with_beside(part.dataset)]

    return run


def places(samples, key=id_of):
    return {key(each): (each["__file__"], each["__row__"]) for each in samples}


def true_places(format):
    return {number: (f"{stem}.{format}", row) for number, (stem, row) in enumerate(PLACES)}


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in FORMATS),
        ("jsonl", {"format": "parquet", "shuffle": False}),
        ("tar", {"align_by": "id"}),
        ("parquet", {"group_by": "id", "order_by": "txt"}),
        ("arrow", {"rank_by": "id"}),
        ("parquet", {"split": "a=0.5,b=0.5"}),
    ],
)
def test_every_sample_has_its_file_and_row(tmp_path, made, format, options):
    samples = made(make_source(tmp_path / "raw", SIZES, format), **options)
    assert places(samples) == true_places(format) and "__tokens__" not in samples[0]


def test_rows_count_the_samples_that_only_keys_leaves_out(tmp_path, made):
    put(tmp_path / "keys.txt", b"3\n30\n49\n")
    samples = made(make_source(tmp_path / "raw", SIZES), align_by="id", only_keys=tmp_path / "keys.txt")
    assert places(samples) == {number: true_places("parquet")[number] for number in (3, 30, 49)}


@pytest.mark.parametrize("split", [None, "a=0.5,b=0.5"])
def test_all_results_of_a_map_have_the_origin_and_kept_values_of_their_row(tmp_path, made, split):
    def several(sample):
        number = sample.pop("id")
        return [{"n": number, "copy": copy} for copy in range(number % 3)]

    samples = made(make_source(tmp_path / "raw", SIZES), map=several, keep="id,copy", split=split)
    assert len(samples) == sum(n % 3 for n in range(50)) and all(each["id"] == each["n"] for each in samples)
    assert places(samples) == {n: place for n, place in true_places("parquet").items() if n % 3}


@pytest.mark.slow
def test_the_bytes_depend_neither_on_where_the_sources_lie_nor_on_the_resources(tmp_path):
    raw = make_source(tmp_path / "raw", [3000, 10], width=100)  # The first is read in ranges.
    shutil.copytree(raw, tmp_path / "else/where")
    shardtool.reshard(raw, tmp_path / "a", world_size=1, shards=3, jobs=1)
    reshard_with_workers(tmp_path / "else/where", tmp_path / "b", world_size=1, shards=3, memory="400MB")
    shardtool.reshard(raw, tmp_path / "c", world_size=1, shards=3, jobs=1, memory="200kB")
    first, *others = (contents(tmp_path / name / "annotations") for name in "abc")
    assert len(first) == 3 and others == [first, first]
    assert all(each["__row__"] == each["id"] % 3000 for each in with_beside(tmp_path / "b"))


def test_text_that_is_read_in_ranges_has_the_numbers_of_its_lines(tmp_path, made, monkeypatch):
    monkeypatch.setattr(ranges, "PART_BYTES", 256)
    put(tmp_path / "a.txt", "".join(f"{n}\n" for n in range(900)).encode())
    assert all(each["__row__"] == int(each["text"]) for each in made(tmp_path / "a.txt", read_as="lines"))


BAD = (0, 7, 8, 390, 399)


@sampled("mapped", [True, False], one_in=2)
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "txt", "tar"])
def test_rows_count_the_bad_samples_that_were_left_out(tmp_path, made, suffix, mapped):
    path, options = tmp_path / f"a.{suffix}", {"map": lambda sample: sample} if mapped else {}
    if suffix == "tar":
        write_tar(path, [(f"{n}.id", b"%d" % n) for n in range(400) for _ in range(1 + (n in BAD))])
    else:
        head, good, bad = {
            "jsonl": (b"\n", b'{"id": %d}\n\n', b"{%d\n"),
            "csv": (b"id,name\n", b"%d,x\n,\n", b"%d,x,y,z\n"),
            "txt": (b"", b"%d\n", b"%d\xff\n"),
        }[suffix]
        put(path, head + b"".join((bad if n in BAD else good) % n for n in range(400)))
    samples = made(path, skip_bad=True, read_as="lines" if suffix == "txt" else None, **options)
    found = places(samples, lambda each: int(each.get("id", each.get("text"))))
    assert found == {n: (path.name, n) for n in range(400) if n not in BAD}


@sampled("archived", [False, True], one_in=2)
def test_a_loose_sample_names_its_own_file(tmp_path, made, archived):
    files = {f"pics/{n}.{field}": b"%d" % n for n in range(300) for field in ("id", "jpg")} | {"pics/7.JPG": b"7"}
    if archived:
        zipped(tmp_path / "raw/a.zip", files)
    else:
        for name, data in files.items():
            put(tmp_path / "raw" / name, data)
    samples = made(tmp_path / "raw", skip_bad=True, read_as="files")
    assert places(samples) == {n: (f"{'a.zip/' * archived}pics/{n}.jpg", 0) for n in range(300) if n != 7}


def test_embedded_media_have_the_rows_of_their_table(tmp_path, made):
    lines = [b"{\n" if n == 2 else b'{"id": %d, "image": "%d.jpg"}\n' % (n, n) for n in range(300)]
    put(tmp_path / "raw/table.jsonl", b"".join(lines))
    for number in set(range(300)) - {5, 290}:
        put(tmp_path / f"raw/{number}.jpg", b"%d" % number)
    samples = made(tmp_path / "raw/table.jsonl", embed="image", skip_bad=True)
    assert places(samples) == {n: ("table.jsonl", n) for n in range(300) if n not in (2, 5, 290)}


@pytest.mark.parametrize("options", [{}, {"map": lambda sample: {"n": sample["id"]}, "keep": "id"}, {"keep": "a.b"}])
def test_a_python_source_counts_its_samples(made, options):
    samples = made([{"id": n, "a": {"b": n}} for n in range(20)], **options)
    assert places(samples) == {n: ("the Python source", n) for n in range(20)}
    assert all(each[options.get("keep", "id")] == each["__row__"] for each in samples)


def documents(count):
    """No token comes twice, and each tells its document."""
    return [list(range(100 * n + 1, 100 * n + 1 + n % 40)) for n in range(count)]


def pieces_in(packs):
    for pack in packs:
        starts = np.cumsum([0, *pack["seq_lengths"]])
        for place, length in enumerate(pack["seq_lengths"]):
            own = {name: each[place] for name, each in pack.items() if name not in ("input_ids", "seq_lengths")}
            assert own["__tokens__"] == length and len(pack["__row__"]) == len(pack["seq_lengths"])
            yield pack["input_ids"][starts[place]] // 100, own


@pytest.mark.parametrize("options", [{}, {"rank_by": "lang"}, {"format": "jsonl", "split": "a=0.5,b=0.5"}])
def test_a_pack_lists_its_documents_and_a_long_one_is_in_each_of_its_packs(tmp_path, made, options):
    table = {"input_ids": documents(90), "meta": [{"url": f"u{n}"} for n in range(90)], "lang": [0, 1] * 45}
    source = write_table(tmp_path / "a.parquet", table | {"id": pa.array(range(90), pa.int16())})
    pieces = list(pieces_in(made(source, pack=16, keep=["id", "meta.url", "lang"], **options)))
    assert sorted(number for number, _ in pieces) == [n for n in range(90) for _ in range(0, n % 40, 16)]
    for n, own in pieces:
        expected = {"__file__": "a.parquet", "__row__": n, "id": n, "meta.url": f"u{n}", "lang": n % 2}
        assert own == expected | {"__tokens__": own["__tokens__"]}


@pytest.mark.slow
def test_a_tokenizer_counts_tokens_and_keep_saves_what_it_drops(tmp_path):
    pytest.importorskip("transformers")
    source = write_table(tmp_path / "a.jsonl", {"id": range(9), "text": ["a" * n for n in range(1, 10)]})
    tokenizers.bytewise(tokenizer := tmp_path / "tokenizer")
    command_line.invoke(
        "reshard", source, tmp_path / "even", "--tokenizer", tokenizer, "--keep", "id,text", "--world-size", 1
    )
    samples = with_beside(tmp_path / "even")
    assert len(samples) == 9 and all(each["text"] == "a" * (each["id"] + 1) for each in samples)
    assert all(each["__tokens__"] == len(each["input_ids"]) for each in samples)


@pytest.mark.parametrize("options", [{}, {"map": lambda sample: sample, "format": "jsonl"}])
def test_ids_that_arrive_are_counted_without_their_padding(tmp_path, made, options):
    table = {"id": range(3), "input_ids": [[5, 6, 0], [7], None], "attention_mask": [[1, 1, 0], None, None]}
    samples = made(write_table(tmp_path / "a.parquet", table), **options)
    assert {each["id"]: each["__tokens__"] for each in samples} == {0: 2, 1: 1, 2: None}


@pytest.mark.parametrize(("dtype", "tokens"), [("uint16", 6), ("uint8", None), ("float32", None)])
def test_the_rows_of_an_array_of_ids_are_counted(tmp_path, made, dtype, tokens):
    np.save(tmp_path / "a.npy", np.ones((4, 6), dtype))
    assert [each.get("__tokens__") for each in made(tmp_path / "a.npy", read_as="rows")] == [tokens] * 4


def test_tar_fields_and_their_json_keys_can_be_kept(tmp_path, made):
    fields = {"json": lambda n: json.dumps({"url": f"u{n}"} if n else {}), "cls": str, "txt": str}
    source = write_tar(
        tmp_path / "a.tar", [(f"k{n}.{name}", fields[name](n).encode()) for n in range(4) for name in fields]
    )
    samples = made(source, map=lambda sample: {"txt": sample["txt"]}, keep="json.url,cls")
    assert {each["cls"]: each["json.url"] for each in samples} == {0: None, 1: "u1", 2: "u2", 3: "u3"}
    assert {each["__key__"]: each["json.url"] for each in made(source, keep="json.url")}["k2"] == "u2"


@pytest.mark.parametrize("options", [{"pack": 8}, {"map": lambda sample: sample}])
def test_a_wrong_name_is_refused_with_the_right_ones(tmp_path, made, options):
    put(tmp_path / "a.jsonl", b'{"input_ids": [1], "meta": {"url": "u"}}\n{"input_ids": [2], "rare": 1}\n')
    with pytest.raises(UsageError, match=r"names 'url'.* from: input_ids, meta, meta\.url, rare\. .*--accept missing"):
        made(tmp_path / "a.jsonl", keep="rare,url", **options)
    assert not made.dataset.exists()
    assert "url" in made(tmp_path / "a.jsonl", keep="url", accept="missing", **options)[0]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (1, "one", r"'json\.id' has int64 and then string"),
        (2**60 + 1, 0.5, r"the column 'json\.id' cannot become double without loss"),
        ({"a": 2**63}, {"a": -1}, r"the column 'json\.id\.a' cannot become uint64 without loss"),
        ({}, {}, r"cannot hold the column 'json\.id'.* leave it out of --keep\.$"),
    ],
)
def test_kept_values_that_fit_no_column_are_refused_by_their_name(tmp_path, made, first, second, message):
    for name, value in ("a", first), ("b", second):
        write_tar(tmp_path / f"raw/{name}.tar", [(f"{name}.json", json.dumps({"id": value}).encode())])
    with pytest.raises(BadInput, match=message):
        made(tmp_path / "raw", keep="json.id")
    assert len(made(tmp_path / "raw")) == 2


def test_a_kept_column_cannot_be_half_in_the_shards(tmp_path, made):
    with pytest.raises(BadInput, match="'id' would be in the shards for some samples"):
        made(make_source(tmp_path / "raw", [9]), map=lambda each: each if each["id"] else {"txt": ""}, keep="id")


def annotated(tmp_path, format, shards=2):
    dataset = shardtool.reshard(
        make_source(tmp_path / "raw", SIZES, format), tmp_path / "first", world_size=1, shards=shards
    ).dataset
    shardtool.annotate(dataset, map=lambda sample: {"score": id_of(sample) / 2, "half": id_of(sample) // 25})
    shardtool.annotate(dataset, map=lambda sample: {"caption": "c" * id_of(sample)})
    return dataset


@sampled("format", ["tar", "parquet", "jsonl"], one_in=3)
@pytest.mark.parametrize("mapped", [False, True])
def test_origins_and_annotations_come_along(tmp_path, made, format, mapped):
    options = {"map": lambda sample: sample if sample["score"] != 3 else None} if mapped else {}
    samples = made(annotated(tmp_path, format, shards=1), **options)  # For a map, one file is divided among tasks.
    assert places(samples) == {n: place for n, place in true_places(format).items() if n != 6 or not mapped}
    assert all((each["score"], each["caption"]) == (id_of(each) / 2, "c" * id_of(each)) for each in samples)
    assert (made.dataset / f"shards/shard-00000.{format}").exists()


@sampled("pattern", ["", "/*"], one_in=2)
def test_they_also_come_from_a_folder_of_datasets(tmp_path, made, pattern):
    shutil.copytree(annotated(tmp_path, "parquet"), tmp_path / "all/one")
    samples = made(f"{tmp_path}/all{pattern}")
    assert places(samples) == true_places("parquet") and all(each["score"] == each["id"] / 2 for each in samples)


def test_a_table_that_gets_its_media_keeps_them_too(tmp_path, made):
    paths = [str(tmp_path / f"{n}.jpg") for n in range(5)]
    made(write_table(tmp_path / "a.parquet", {"id": range(5), "image": paths}), accept="paths")
    shardtool.annotate(made.dataset, map=lambda sample: {"twice": 2 * sample["id"]})
    for path in paths:
        put(Path(path), path.encode())
    found = {
        (each["id"], each["__file__"], each["__row__"], each["twice"]) for each in made(made.dataset, embed="image")
    }
    assert found == {(n, "a.parquet", n, 2 * n) for n in range(5)}


@pytest.mark.slow
def test_options_can_name_an_annotation(tmp_path, made):
    pytest.importorskip("transformers")
    source = annotated(tmp_path, "tar")
    put(tmp_path / "keys.txt", b"1.5\n20\n")
    assert sorted(map(id_of, made(source, align_by="score", only_keys=tmp_path / "keys.txt"))) == [3, 40]
    made(source, split="a=0.5,b=0.5", split_by="caption")
    made(source, rank_by="half")
    assert [each["half"] for each in with_beside(made.dataset)] == [0] * 25 + [1] * 25
    packs = made(source, tokenizer=tokenizers.bytewise(tmp_path / "t"), text_column="caption", pack=64, keep="score")
    found = {
        (file, row, score)
        for each in packs
        for file, row, score in zip(each["__file__"], each["__row__"], each["score"], strict=True)
    }
    assert found == {(*place, n / 2) for n, place in true_places("tar").items()}


def test_an_annotation_moves_no_sample_to_another_split(tmp_path, made):
    source = shardtool.reshard(make_source(tmp_path / "raw", SIZES, "jsonl"), tmp_path / "first", world_size=1).dataset
    made(source, split="a=0.5,b=0.5")
    before = contents(made.dataset / "a/shards")
    shardtool.annotate(source, map=lambda sample: {"score": 1})
    made(source, split="a=0.5,b=0.5")
    assert contents(made.dataset / "a/shards") == before


def test_kept_columns_last_through_packing_and_packs_through_resharding(tmp_path, made):
    source = write_table(tmp_path / "a.parquet", {"input_ids": documents(30), "id": range(30)})
    made(source, map=lambda sample: {"input_ids": sample["input_ids"]}, keep="id")
    packs = made(made.dataset, pack=32)
    packed = made.dataset
    assert all(own["id"] == own["__row__"] == n and own["__file__"] == "a.parquet" for n, own in pieces_in(packs))
    for options in {}, {"map": lambda sample: sample}:
        assert sorted(made(packed, shards=4, **options), key=str) == sorted(packs, key=str)
    assert {each["__row__"] for each in made(packed, map=lambda sample: {"n": 1})} == {None}
    unknown = write_table(tmp_path / "b.parquet", {"input_ids": [[1] * 32], "seq_lengths": [[32]]})
    assert [each["__row__"] for each in made(packed, unknown)].count(None) == 1


def test_the_annotations_of_a_source_are_part_of_the_job(tmp_path, made):
    made(source := annotated(tmp_path, "parquet"))
    shardtool.annotate(source, map=lambda sample: {"more": 1})
    with pytest.raises(BadInput, match="made from other inputs or options"):
        shardtool.reshard(source, made.dataset, world_size=2)
    (tmp_path / "first/annotations/origins/00001.annotation").unlink()
    with pytest.raises(BadInput, match=r"00001\.annotation is missing"):
        made(source, skip_bad=True)


@sampled("folder", ["origins", "inherited"], one_in=2)
@sampled("damage", ["flipped", "missing"], one_in=2)
def test_a_repair_makes_the_file_again_and_keeps_later_annotations(tmp_path, made, folder, damage):
    made(source := annotated(tmp_path, "jsonl"))
    shardtool.annotate(made.dataset, map=lambda sample: {"later": 1})
    before, path = contents(made.dataset), made.dataset / f"annotations/{folder}/00001.annotation"
    assert shardtool.reshard(source, made.dataset, world_size=2).rounds == 0
    path.write_bytes(path.read_bytes()[::-1]) if damage == "flipped" else path.unlink()
    (made.dataset / "manifest.json").unlink()
    assert shardtool.reshard(source, made.dataset, world_size=2).reused_shards == 1
    assert contents(made.dataset) == before


def test_a_dataset_without_origins_is_finished_and_is_repaired_without_them(tmp_path):
    raw, even = make_source(tmp_path / "raw", SIZES), tmp_path / "even"
    shardtool.reshard(raw, even, world_size=1, shards=2)
    index = codec.read(Storage(None), Storage(None).stat(str(even / "index.json")), Index)
    index.dataset.origins = None
    put(even / "index.json", codec.encode(index))
    shutil.rmtree(even / "annotations")
    before = contents(even)
    assert shardtool.reshard(raw, even, world_size=1, shards=2).rounds == 0
    (even / "shards/shard-00000.parquet").unlink()
    assert shardtool.reshard(raw, even, world_size=1, shards=2).reused_shards == 1 and contents(even) == before


def test_overwrite_removes_the_old_annotations_and_nothing_else(tmp_path):
    dataset = tmp_path / "first"
    annotated(tmp_path, "jsonl")
    strangers = {"annotations/instances.json": b"{}", "annotations/mine/00000.annotation": b"mine"}
    for name, data in strangers.items():
        put(dataset / name, data)
    result = shardtool.reshard(tmp_path / "raw", dataset, world_size=1, overwrite=True)
    assert result.dropped_annotations == ["caption", "half", "score"]
    assert {name for name in contents(dataset) if "annotations" in name} == {
        *strangers,
        "annotations/origins/00000.annotation",
    }
