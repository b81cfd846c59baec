"""Sources that come from Python."""

import datetime
import decimal
import io
import multiprocessing
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardtool
from tests.support.data import FORMATS, contents, flat, id_of, read_shards, text_of
from tests.support.journeys import journeys  # noqa: F401


def numbered(count):
    for number in range(count):
        yield {"id": number, "txt": text_of(number)}


@pytest.mark.parametrize("format", FORMATS)
def test_a_generator_becomes_even_shuffled_shards_whatever_the_memory(go, format):
    options = {"world_size": 4, "format": format, "shuffle": True}
    dataset = go.reshard(numbered(1003), **options)
    shards = read_shards(dataset)
    assert sorted(map(len, shards)) == [250, 251, 251, 251]
    ids = list(map(id_of, flat(shards)))
    assert ids != sorted(ids) == list(range(1003))
    assert contents(go.reshard(list(numbered(1003)), memory="100KB", **options)) == contents(dataset)


def test_a_small_source_is_spilled_in_one_piece_and_starts_no_workers(tmp_path):
    spilled, children = [], set(multiprocessing.active_children())

    def watch(progress):
        assert set(multiprocessing.active_children()) <= children
        spilled.extend(path.read_bytes() for path in tmp_path.rglob("*.run"))

    shardtool.reshard(({"id": number} for number in range(500)), tmp_path, world_size=4, progress=watch)
    assert pa.ipc.open_stream(spilled[-1]).read_all().num_rows == 500


def test_python_values_keep_their_types(go):
    sample = {
        "bytes": b"\xff",
        "flag": True,
        "large": 2**64 - 1,
        "when": datetime.datetime(2024, 1, 2, 3, 4, 5, 6),
        "price": decimal.Decimal("1.50"),
        "nested": {"boxes": [{"x": 0.5}], "none": None},
    }
    assert repr(go.resharded([sample])) == repr([sample])


def test_arrays_keep_their_type_and_a_reused_buffer_is_copied(go):
    def refilled():
        sample = {"x": np.zeros((2, 3), np.float32), "y": np.zeros(2, np.uint16)}
        for number in range(3):
            sample["x"][:] = sample["y"][:] = number
            yield sample

    table = pq.read_table(go.reshard(refilled()) / "shards")
    assert table.schema.types == [pa.list_(pa.list_(pa.float32())), pa.list_(pa.uint16())]
    assert table.to_pylist() == [{"x": [[n] * 3] * 2, "y": [n] * 2} for n in range(3)]


def test_a_field_may_appear_or_widen_long_after_the_first_batch(go):
    early = ({"a": 1, "b": None, "c": [], "hash": 1} for _ in range(17_000))
    late = {"a": 0.5, "b": "x", "c": [{"d": 1}], "hash": 2**63, "e": b""}
    rows = pq.read_table(go.reshard([*early, late], memory="1MB") / "shards").to_pylist()
    assert rows == [{"a": 1.0, "b": None, "c": [], "hash": 1, "e": None}] * 17_000 + [late]


def test_a_map_style_dataset_is_read_to_its_length(go):
    class Endless:
        def __len__(self):
            return 3

        def __getitem__(self, number):
            assert number < 3
            return {"id": number}

    assert go.resharded(Endless()) == [{"id": 0}, {"id": 1}, {"id": 2}]


@pytest.mark.parametrize(
    ("samples", "format", "cause"),
    [
        ([], "parquet", "has no samples"),
        ([{"a": 1}, (1, 2)], "parquet", "sample 1 is (1, 2). Yield a dict"),
        ([{"a": 1}, {"a": "1"}], "parquet", "sample 1: the field 'a' holds string here but int64 earlier"),
        ([{"a": True}, {"a": 1}], "arrow", "sample 1: the field 'a'"),
        ([{"a": 2**53 + 1}, {"a": 0.5}], "arrow", "too large for a float"),
        ([{"a": {1, 2}}], "parquet", "holds a set"),
        ([{"a": np.array([1j])}], "parquet", "the field 'a'"),
        ([{"a": datetime.date(2024, 1, 2)}, {"a": datetime.datetime(2024, 1, 2, 3)}], "parquet", "sample 1"),
        ([{"a": datetime.time(1, tzinfo=datetime.timezone.utc)}], "parquet", "with a zone"),
        ([{1: "x"}], "parquet", "has the key 1"),
        ([{1: "x"}], "jsonl", "JSON cannot hold"),
        ([{"a": b"x"}], "jsonl", "JSON cannot hold"),
        ([{"a": object()}], "tar", "the field 'a'"),
    ],
)
def test_samples_that_cannot_be_kept_are_refused(go, samples, format, cause):
    assert cause in go.refusal(iter(samples), format=format)


def test_the_generators_own_exception_comes_through_and_nothing_is_published(tmp_path):
    def failing():
        yield from numbered(5)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        shardtool.reshard(failing(), tmp_path, world_size=1)
    assert contents(tmp_path) == {}


def test_other_samples_do_not_pass_for_a_finished_run(tmp_path):
    for _ in range(2):
        result = shardtool.reshard(numbered(5), tmp_path, world_size=1, jobs=1)
    assert result.reused_shards == 1
    with pytest.raises(shardtool.Error, match="--overwrite"):
        shardtool.reshard(numbered(6), tmp_path, world_size=1, jobs=1)


LONG_GENERATOR = """
import re, sys, shardtool
samples = ({"id": number, "data": bytes(100_000)} for number in range(4000))
assert shardtool.reshard(samples, sys.argv[1], world_size=2, memory="32MB", jobs=1).samples == 4000
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_generator_far_larger_than_the_memory_fits_in_it(tmp_path):
    peak_kb = int(subprocess.check_output([sys.executable, "-c", LONG_GENERATOR, tmp_path]))
    assert peak_kb * 1024 < 32e6 + 300e6


@pytest.mark.frameworks
def test_tensors_are_taken_as_arrays(go):
    torch = pytest.importorskip("torch")
    sample = {"x": torch.tensor([[1, 2]], dtype=torch.int16), "y": torch.tensor(0.5)}
    assert go.resharded([sample]) == go.resharded([sample], format="jsonl") == [{"x": [[1, 2]], "y": 0.5}]


@pytest.mark.frameworks
class TestDatasets:
    @pytest.fixture
    def datasets(self, tmp_path, monkeypatch):
        datasets = pytest.importorskip("datasets")
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
        return datasets

    @pytest.fixture
    def pictures(self, datasets, tmp_path):
        """Images known only by their paths, as `imagefolder` gives them."""
        image = pytest.importorskip("PIL.Image")
        for number in range(6):
            image.new("L", (2, 2), number).save(tmp_path / f"{number}.png")
        features = {
            "id": datasets.Value("int32"),
            "image": datasets.Image(),
            "label": datasets.ClassLabel(names=["a", "b"]),
        }
        columns = {"id": range(6), "image": [str(tmp_path / f"{n}.png") for n in range(6)], "label": [0, 1] * 3}
        return datasets.Dataset.from_dict(columns, datasets.Features(features))

    @pytest.mark.parametrize("way", ["itself", "streaming", "parquet", "save_to_disk"])
    def test_features_and_images_survive(self, datasets, pictures, tmp_path, go, way):
        source = pictures.to_iterable_dataset(2) if way == "streaming" else pictures
        if way in ("parquet", "save_to_disk"):
            pictures.save_to_disk(source := tmp_path / "saved", num_shards=2)
            saved = datasets.load_from_disk(source)
            saved.map(lambda row: {"id": -1})  # leaves a cache file among the data
            if way == "parquet":
                saved.to_parquet(source := tmp_path / "x.parquet")
        shards = go.reshard(source, format="parquet", shards=2, shuffle=True) / "shards"
        for path in tmp_path.glob("*.png"):
            path.unlink()
        loaded = datasets.load_dataset("parquet", data_files=f"{shards}/*", split="train", cache_dir=tmp_path / "cache")
        assert loaded.features == pictures.features
        rows = sorted((row["id"], row["image"].getpixel((0, 0)), row["label"]) for row in loaded)
        assert rows == [(number, number, number % 2) for number in range(6)]

    def test_a_selection_gives_the_rows_and_columns_that_it_shows(self, pictures, go):
        chosen = pictures.select([4, 1]).with_format("numpy", columns=["id"])
        assert go.resharded(chosen) == [{"id": 4}, {"id": 1}]

    def test_a_transform_is_applied(self, pictures, go):
        doubled = pictures.with_transform(lambda batch: {"id": [2 * number for number in batch["id"]]})
        assert go.resharded(doubled) == [{"id": 2 * number} for number in range(6)]

    def test_a_streams_map_gets_and_gives_single_decoded_rows(self, datasets, pictures, go):
        def shrink(row):
            return {"image": row["image"].resize((1, 1)), "id": row["id"] + 10}

        assert "give `features=` to its `map`" in go.refusal(pictures.to_iterable_dataset().map(shrink))
        stream = pictures.to_iterable_dataset().map(shrink, features=pictures.features)
        samples = go.resharded(stream.filter(lambda row: row["label"] == 1))
        image = pytest.importorskip("PIL.Image")
        found = [(row["id"], image.open(io.BytesIO(row["image"]["bytes"])).tobytes()) for row in samples]
        assert found == [(11, b"\1"), (13, b"\3"), (15, b"\5")]

    def test_a_stream_without_features_is_read(self, datasets, go):
        assert go.resharded(datasets.IterableDataset.from_generator(lambda: numbered(5))) == list(numbered(5))

    def test_arrays_of_fixed_shape_survive(self, datasets, go):
        features = datasets.Features({"x": datasets.Array2D((1, 2), "int8")})
        source = datasets.Dataset.from_dict({"x": [[[1, 2]], [[3, 4]]]}, features)
        assert go.resharded(source) == [{"x": [[1, 2]]}, {"x": [[3, 4]]}]
        assert datasets.Dataset.from_parquet(f"{go.result.dataset}/shards/*").features == features

    def test_splits_are_not_merged(self, datasets, pictures, tmp_path, go):
        splits = datasets.DatasetDict(train=pictures, test=pictures.select(range(4)))
        assert "such as one split" in go.refusal(splits)
        splits.save_to_disk(tmp_path / "saved")
        output = go.reshard(tmp_path / "saved")
        assert [shardtool.inspect(output / name).samples for name in ("train", "test")] == [6, 4]
        assert len(go.both(tmp_path / "saved/train")) == 6
