"""batch_format="numpy" and with_index."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import shardtool
from shardtool.formats.tables import schemas
from shardtool.formats.tables.casting import conform
from shardtool.reader.files import Files
from shardtool.reader.layouts import records, tables
from tests.support.cases import sampled
from tests.support.cluster import Cluster, read_back
from tests.support.columns import as_columns, check_columns_equal_samples, forms, plain
from tests.support.data import FORMATS, flat, id_of, make_source, read_shards, write_table
from tests.support.schemas import random_source
from tests.support.series import write_series


def planned(folder, *sources, link=False, **options):
    manifest = shardtool.plan(*sources, output=folder / "plan.json", **{"nodes": 1, **options}).manifest
    return Cluster(manifest, folder, link=link)


def only_batch(cluster, **options):
    (reader,) = cluster.readers(1000, batch_format="numpy", shuffle=False, remainder="keep", **options)
    (batch,) = reader
    return batch


def with_flat_tensors(schema):
    """A transform. The random schemas' tensors have the shape (1, 2) as arrays, and are flat as Python's lists."""

    def flattened(value):
        if isinstance(value, np.ndarray):
            assert value.shape[-2:] == (1, 2)
            return value[..., 0, :]
        return list(map(flattened, value)) if isinstance(value, list) else value

    names = [field.name for field in schema if "fixed_shape_tensor" in str(field.type)]
    return lambda batch: batch | {name: flattened(batch[name]) for name in names}


@sampled("seed", range(40), one_in=14)
def test_columns_equal_samples_for_random_schemas_in_both_layouts(tmp_path, seed):
    (tmp_path / "raw").mkdir()
    schema, rows = random_source(seed, tmp_path / "raw")
    copied = planned(tmp_path, tmp_path / "raw")
    (reader,) = copied.readers(300, remainder="keep")
    assert list(map(repr, sorted(flat(reader), key=id_of))) == list(map(repr, rows))
    check_columns_equal_samples(
        copied, 1 + seed % 9, remainder="mask", with_index=True, transform=with_flat_tensors(schema)
    )

    # Only a file without dictionaries or views is used in place, so write the rows again as `stage` would see them.
    for path in (tmp_path / "raw").iterdir():
        batches = [conform(batch, schemas.plain(schema), "") for batch in pa.ipc.open_stream(path.read_bytes())]
        write_table(tmp_path / "linked" / "raw" / path.name, pa.Table.from_batches(batches))
    linked = planned(tmp_path / "linked", tmp_path / "linked" / "raw", link=True)
    assert linked.staged[0].linked_shards == 3
    for options in {}, {"lists": "numpy"}, {"batch_format": "numpy"}:
        for size in 7, 300:
            ours, theirs = (list(cluster.readers(size, **options)[0]) for cluster in (linked, copied))
            assert (repr(plain(ours)), forms(ours)) == (repr(plain(theirs)), forms(theirs))


@pytest.mark.parametrize("link", [False, True])
def test_each_kind_of_column_has_its_documented_form(tmp_path, link):
    table = {
        "small": pa.array([1, -2, 3], pa.int8()),
        "half": pa.array(np.array([0.5, 1, 2], np.float16)),
        "flag": [True, False, True],
        "holed": pa.array([1.5, None, 3], pa.float32()),
        "tokens": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.uint16())),
        "ragged": pa.array([[1], [], [2, 3]], pa.list_(pa.int32())),
        "gappy": [[1, None], [3, 4], [5, 6]],
        "absent": [[1], None, [2]],
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(3, 2, 2)),
        "bit": pa.ExtensionArray.from_storage(pa.bool8(), pa.array([1, None, 0], pa.int8())),
        "text": ["a", None, "é"],
        "data": [b"\xff", b"", b"c"],
        "nested": [{"a": 1}, {"a": 2}, None],
    }
    batch = only_batch(planned(tmp_path, write_table(tmp_path / "raw.arrow", table), link=link))
    assert plain(batch) == pa.table(table).to_pydict() | {"tensor": np.arange(12).reshape(3, 2, 2).tolist()}
    arrays = {"small": "i1", "half": "f2", "flag": "?", "tokens": "u2", "tensor": "i8"}
    assert {name: (type(batch[name]), batch[name].dtype) for name in arrays} == {
        name: (np.ndarray, np.dtype(code)) for name, code in arrays.items()
    }
    assert all(batch[name].flags.writeable and batch[name].flags.c_contiguous for name in arrays)
    assert forms(batch["holed"]) == (np.ma.MaskedArray, np.float32, (3,))
    assert forms(batch["gappy"]) == (np.ma.MaskedArray, np.int64, (3, 2))
    assert forms(batch["ragged"]) == [(np.ndarray, np.int32, (length,)) for length in (1, 0, 2)]
    assert list(map(type, batch["absent"])) == [np.ndarray, type(None), np.ndarray]
    assert {type(batch[name]) for name in ("text", "data", "nested")} == {list}


def test_a_column_is_masked_or_ragged_only_in_the_batches_where_its_values_are(tmp_path):
    table = {"n": [None if n == 57 else n for n in range(90)], "tokens": [[n] * (2 + (n == 80)) for n in range(90)]}
    cluster = planned(tmp_path, write_table(tmp_path / "raw.parquet", table))
    batches = list(cluster.readers(3, batch_format="numpy", shuffle=False)[0])
    assert [step for step, batch in enumerate(batches) if type(batch["n"]) is not np.ndarray] == [19]
    assert [step for step, batch in enumerate(batches) if type(batch["tokens"]) is not np.ndarray] == [26]


def test_json_gives_arrays_only_where_no_value_changes(tmp_path):
    first = {"int": 1, "float": 1, "flag": True, "huge": 2**63, "exact": 2**53 + 1, "mixed": 1, "grid": [[1], [2]]}
    second = {"int": 2, "float": 0.5, "flag": False, "huge": -1, "exact": 0.5, "mixed": True, "grid": [[3], [4]]}
    lines = [first | {"rare": 7, "tokens": [], "words": ["a"]}, second | {"tokens": [1, 2], "words": []}]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    batch = only_batch(planned(tmp_path, tmp_path / "a.jsonl"))
    assert plain(batch) == as_columns(lines)
    assert [batch[name].dtype for name in ("int", "float", "flag")] == [np.int64, np.float64, np.bool_]
    assert {type(batch[name]) for name in ("huge", "exact", "mixed", "words")} == {list}
    assert (batch["grid"].shape, type(batch["rare"])) == ((2, 2, 1), np.ma.MaskedArray)
    assert forms(batch["tokens"]) == [(np.ndarray, np.int64, (0,)), (np.ndarray, np.int64, (2,))]


@pytest.mark.parametrize("link", [False, True])
def test_unions_are_read_as_arrow_reads_them(tmp_path, link):
    kinds, children = pa.array([0, 1, 1, 0], pa.int8()), [pa.array([5, 6, 7, None]), pa.array(list("abcd"))]
    dense = pa.UnionArray.from_dense(kinds, pa.array([0, 0, 1, 3], pa.int32()), children)
    table = pa.table({"dense": dense, "in list": pa.ListArray.from_arrays([0, 1, 1, 3, 4], dense), "id": range(4)})
    table = table.append_column("sparse", pa.UnionArray.from_sparse(kinds, children))
    cluster = planned(tmp_path, write_table(tmp_path / "raw.arrow", table), link=link)
    assert plain(only_batch(cluster)) == table.to_pydict()
    check_columns_equal_samples(cluster, 3)


@pytest.mark.parametrize("weights", [None, [3, 1, 2, 2]])
def test_a_mix_of_formats_has_the_columns_of_all_its_samples(tmp_path, weights):
    sources = [make_source(tmp_path / each, [20, 11], each, first=100 * n) for n, each in enumerate(FORMATS)]
    check_columns_equal_samples(
        planned(tmp_path, *sources, nodes=2, weights=weights), 3, remainder="mask", with_index=True
    )


def test_a_mix_widens_numbers_only_without_loss_and_masks_what_a_dataset_lacks(tmp_path):
    one = {"n": pa.array([1], pa.int8()), "big": [2**60 + 1], "v": [[1.5]], "own": [1], "bit": [True]}
    other = {"n": pa.array([300], pa.int32()), "big": [0.5], "v": pa.array([[2]], pa.list_(pa.int8())), "bit": [2]}
    sources = [write_table(tmp_path / name, table) for name, table in (("a.parquet", one), ("b.arrow", other))]
    batch = only_batch(planned(tmp_path, *sources))
    expected = {"n": [1, 300], "big": [2**60 + 1, 0.5], "v": [[1.5], [2.0]], "own": [1, None], "bit": [True, 2]}
    assert repr(plain(batch)) == repr(expected | {"__dataset__": [0, 1]})
    assert (batch["n"].dtype, batch["v"].shape, type(batch["own"])) == (np.int32, (2, 1), np.ma.MaskedArray)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("options", [{"shuffle": False}, {"group_by": "user", "order_by": "time"}], ids=str)
def test_windows_are_rows_of_a_column(tmp_path, format, options):
    raw = write_series(tmp_path / "raw", [9, 2, 14, 7], format, mixed="group_by" in options)
    dataset = shardtool.reshard(raw, tmp_path / "even", nodes=1, shards=3, **options).dataset
    cluster = planned(tmp_path, dataset, window=4, stride=2, nodes=2)
    check_columns_equal_samples(cluster, 2, remainder="mask", with_index=True)
    if format != "tar":
        assert cluster.readers(2, batch_format="numpy")[0].batch(0, 0)["time"].shape == (2, 4)
    assert sorted(
        sample["__index__"] for sample in flat(flat(cluster.readers(1, remainder="keep", with_index=True)))
    ) == list(range(11))


def test_windows_of_vectors_and_nulls(tmp_path):
    table = {"point": [[n, -n] for n in range(5)], "n": [0, 1, None, 3, 4], "name": list("abcde")}
    cluster = planned(tmp_path, write_table(tmp_path / "raw.parquet", table), window=2)
    batch = only_batch(cluster)
    assert (batch["point"].shape, batch["n"].tolist()) == ((4, 2, 2), [[0, 1], [1, None], [None, 3], [3, 4]])
    first, second, *_ = read_back(cluster.manifest, tmp_path, lists="numpy")
    assert (type(first["n"]), second["n"], second["name"]) == (np.ndarray, [1, None], ["b", "c"])


@pytest.mark.parametrize("format", FORMATS)
def test_the_index_is_a_samples_number_in_its_own_dataset(tmp_path, format):
    datasets = [
        shardtool.reshard(
            make_source(tmp_path / f"raw-{n}", [size], format), tmp_path / f"{n}", nodes=2, shards=4
        ).dataset
        for n, size in enumerate([30, 13])
    ]
    stored = [flat(read_shards(dataset)) for dataset in datasets]
    samples = flat(flat(planned(tmp_path, *datasets, nodes=2).readers(4, with_index=True)))
    assert all(id_of(sample) == id_of(stored[sample["__dataset__"]][sample["__index__"]]) for sample in samples)
    assert len({(sample["__dataset__"], sample["__index__"]) for sample in samples}) == 43


def test_a_folder_of_release_1_that_has_gained_shards_reads_as_one(tmp_path):
    frozen = shutil.copytree(Path(__file__).parents[1] / "spec" / "format-1", tmp_path / "frozen")
    manifest = shardtool.plan(frozen / "arrow", output=tmp_path / "plan.json", nodes=1, window=5).manifest
    fresh = Cluster(manifest, tmp_path / "fresh")
    mixed = shutil.copytree(frozen / "staged", tmp_path / "node-0")
    (mixed / "shards" / min((fresh.folders[0] / "shards").glob("*.idx")).name).unlink()
    cluster = Cluster(manifest, tmp_path)
    assert cluster.staged[0].fetched_shards == 1
    for options in {}, {"lists": "numpy"}, {"batch_format": "numpy"}:
        ours, theirs = (list(each.readers(3, **options)[0]) for each in (cluster, fresh))
        assert (plain(ours), forms(ours)) == (plain(theirs), forms(theirs))


@pytest.mark.parametrize("options", [{}, {"lists": "numpy"}, {"batch_format": "numpy"}], ids=str)
def test_a_batch_too_large_for_one_arrow_array_is_the_same(tmp_path, monkeypatch, options):
    table = {"n": [None, *range(8)], "v": [[n] * 2 for n in range(9)], "r": [[1] * (n // 5) for n in range(9)]}
    cluster = planned(tmp_path, write_table(tmp_path / "raw.parquet", table | {"s": [{"a": "x"}] * 9}))
    whole = cluster.readers(9, **options)[0].batch(0, 0)
    monkeypatch.setattr(tables, "_MOST_BYTES", 100)
    halved = cluster.readers(9, **options)[0].batch(0, 0)
    assert (plain(halved), forms(halved)) == (plain(whole), forms(whole))


@sampled("only_numbers", [True, False], one_in=2)
def test_a_wide_table_is_the_same_whether_or_not_a_helper_thread_collects_it(tmp_path, monkeypatch, only_numbers):
    rows, chance = 30_000, np.random.default_rng(0)
    table = pa.table({f"c{n}": chance.integers(100, size=rows).astype(["f4", "i8", "?"][n % 3]) for n in range(100)})
    if not only_numbers:
        table = table.append_column("holed", pa.array(np.arange(rows), mask=np.arange(rows) % 7 == 0))
        table = table.append_column("text", pa.array(["x" * (n % 5) for n in range(rows)]))
    monkeypatch.setattr("shardtool.reader.files._pages_from_disk", lambda: 0)
    helped, collect = [], Files._collect
    monkeypatch.setattr(Files, "_collect", lambda *given: helped.append(threading.current_thread()) or collect(*given))
    cluster = planned(tmp_path, write_table(tmp_path / "raw.arrow", table, batch_rows=10_000))
    for batch in cluster.readers(3000, batch_format="numpy", with_index=True)[0]:
        expected = table.take(batch.pop("__index__"))
        assert pa.table(batch).equals(expected)
    assert bool(set(helped) - {threading.current_thread()}) == only_numbers


@pytest.mark.parametrize(("link", "through_arrow"), [(False, True), (False, False), (True, False)])
def test_many_texts_are_decoded_whatever_lies_between_them(tmp_path, monkeypatch, link, through_arrow):
    monkeypatch.setattr(records, "_ARROW_LISTS_QUICKLY", through_arrow)
    texts = [None if n % 7 == 0 else "aé€😀\0"[n % 5 :] * (n % 300) for n in range(700)]
    stored = pa.array([b"\xff" if text is None else text.encode() for text in texts])
    covering = pa.Array.from_buffers(pa.string(), 700, [pa.array(texts).buffers()[0], *stored.buffers()[1:]])
    table = pa.table({"a": covering, "raw": [b"\xfe" * (n % 3) for n in range(700)], "b": texts[::-1]})
    cluster = planned(tmp_path, write_table(tmp_path / "raw.arrow", table), link=link)
    (batch,) = cluster.readers(700, with_index=True)[0]
    assert table.take([sample.pop("__index__") for sample in batch]).to_pylist() == batch


def test_rows_and_batches_of_whole_pages_are_the_same(tmp_path):
    numbers = np.arange(512 * 512).reshape(512, 512)  # 4,096 bytes each way
    table = pa.table({f"c{n}": column for n, column in enumerate(numbers)})
    cluster = planned(tmp_path, write_table(tmp_path / "raw.arrow", table))
    (batch,) = cluster.readers(512, batch_format="numpy", shuffle=False)[0]
    assert np.array_equal(list(batch.values()), numbers)


class TestTransform:
    @pytest.fixture
    def reader_with(self, tmp_path):
        cluster = planned(tmp_path, make_source(tmp_path / "raw", [10]))
        return lambda transform: cluster.readers(4, batch_format="numpy", remainder="mask", transform=transform)[0]

    def test_it_takes_the_whole_batch_and_the_mask_is_added_afterwards(self, reader_with):
        batches = list(reader_with(lambda batch: {"twice": 2 * batch["id"]}))
        assert sorted(flat(batch["twice"][~batch["__padding__"]] for batch in batches)) == list(range(0, 20, 2))
        assert {tuple(batch) for batch in batches} == {("twice", "__padding__")}

    def test_it_may_change_its_arrays_in_place(self, reader_with):
        def wipe(batch):
            before = batch["id"].copy()
            batch["id"][:] = -1
            return {"id": before}

        assert plain([batch["id"] for batch in reader_with(wipe)]) == plain(
            [batch["id"] for batch in reader_with(None)]
        )

    @pytest.mark.parametrize(
        ("transform", "message"),
        [
            (lambda batch: {"id": batch["id"][1:]}, "3 rows as the column 'id' of a batch of 4. It cannot change"),
            (lambda batch: batch | {"txt": batch["txt"] * 2}, "8 rows as the column 'txt'"),
            (lambda batch: {"sum": batch["id"].sum()}, "a single int64 as the column 'sum'"),
            (lambda batch: None, "must return a dict of columns, not a NoneType"),
        ],
    )
    def test_it_cannot_change_the_length(self, reader_with, transform, message):
        with pytest.raises(shardtool.Error, match=message):
            next(iter(reader_with(transform)))

    def test_an_exception_gains_the_step(self, reader_with):
        with pytest.raises(KeyError, match="in transform, on step 2 of epoch 5, rank 0"):
            reader_with(lambda batch: batch["absent"]).batch(5, 2)
