"""Samples that torch cannot collate, or would collate with a field missing."""

import collections
import datetime
import json
import re

import numpy as np
import pytest

import shardtool
from tests.support.cluster import Cluster

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def staged(folder, source):
    return Cluster(shardtool.reshard(source, folder / "even", world_size=1, shuffle=False, jobs=1).manifest, folder)


def from_json(folder, rows):
    (folder / "0.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return staged(folder, folder / "0.jsonl")


def batch_of(cluster, transform=None, **options):
    (reader,) = cluster.readers(2, shuffle=False, transform=transform)
    (batch,) = shardtool.Loader(reader, **options)
    return batch


def refusal(cluster, transform=None, **options):
    with pytest.raises(shardtool.Error) as caught:
        batch_of(cluster, transform, **options)
    assert "collate_fn=list" in str(caught.value) and "Traceback" not in str(caught.value)
    return str(caught.value)


def advised(message):
    """The transform that a message spells out."""
    (code,) = re.findall(r"as with `(.*?)`", message)

    def transform(sample):
        exec(code, {"sample": sample})
        return sample

    return transform


@pytest.mark.parametrize("workers", [0, 1])
def test_a_folder_of_jpg_and_png(tmp_path, workers):
    (tmp_path / "raw").mkdir()
    for name in "a.jpg", "b.png":
        (tmp_path / "raw" / name).write_text(name)
    cluster = staged(tmp_path, tmp_path / "raw")
    message = refusal(cluster, num_workers=workers)
    assert message.startswith("The field 'jpg' is in only 1 of a batch's 2 samples, and the rest have 'png'.")
    assert 'as with `shardtool.decode("torchrgb", image="jpg;png;jpeg;webp")`' in message
    assert list(batch_of(cluster, shardtool.decode(image="jpg;png;jpeg;webp"))["image"]) == [b"a.jpg", b"b.png"]


def test_other_fields_that_take_turns(tmp_path):
    cluster = from_json(tmp_path, [{"a": 1}, {"b": 2}])
    assert batch_of(cluster, advised(refusal(cluster)))["data"].tolist() == [1, 2]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "start"),
    [
        ({"a": 1}, {"a": 1, "b": 2}, "'b' is in only 1"),
        ({"a": {"b": 1}}, {"a": {"b": 1, "c": 2}}, "'a.c' is in only 1"),
        ({"a": {}}, {"a": {"c": 2}}, "'a.c' is in only 1"),
        ({"a": [[{"b": 1}]]}, {"a": [[{"b": 1, "c": 2}]]}, "'a[0][0].c' is in only 1"),
        ({"a": 1}, {"a": None}, "'a' has nulls"),
        ({"a": {"{b}": 0.5}}, {"a": {"{b}": None}}, "'a.{b}' has nulls"),
        ({"a": [1, 2]}, {"a": [1, None]}, "'a[1]' has nulls"),
        ({"a": {}}, {"a": None}, "'a' has nulls"),
        ({"a": 1}, {"a": 2**63}, "'a' holds an integer of 64 bits"),
        ({"a": {"b": 1}}, {"a": {"b": -(2**80)}}, "'a.b' holds an integer of 81 bits"),
        ({"a": [1]}, {"a": [1, 2]}, "'a' has lists of 1 and of 2 items"),
        ({"a": [1]}, {"a": 1}, "'a' has values of different types in one batch: int, list"),
    ],
)
def test_the_field_is_named_and_the_advice_works(tmp_path, first, second, start, reverse):
    rows = [second, first] if reverse else [first, second]
    cluster = from_json(tmp_path, rows)
    message = refusal(cluster)
    assert message.startswith(f"The field {start}")
    assert batch_of(cluster, collate_fn=list) == rows
    if "as with" in message:
        assert "a" in batch_of(cluster, advised(message))
    if "return None" in message:
        assert "a" in batch_of(cluster, lambda sample: None if sample == second else sample)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return from_json(tmp_path_factory.mktemp("two"), [{"n": 0}, {"n": 1}])


@pytest.mark.parametrize(
    ("values", "start", "mend"),
    [
        ([np.ones(1), np.ones(2)], "has arrays of the shapes (1,) and (2,)", lambda value: value[:1]),
        ([datetime.date.min] * 2, "holds values of the type date", str),
        ([[1], [1, 2]], "has lists of 1 and of 2 items", lambda value: value[:1]),
        ([1, "2"], "has values of different types", int),
        ([None, "b"], "has nulls", str),
    ],
)
def test_what_a_transform_returns_is_explained_too(two, values, start, mend):
    assert refusal(two, lambda sample: (0, {"x": values[sample["n"]]})).startswith(f"The field '[1].x' {start}")
    mended = [(0, {"x": mend(value)}) for value in values]
    assert repr(batch_of(two, lambda sample: mended[sample["n"]])) == repr(torch.utils.data.default_collate(mended))


def test_a_field_is_not_dropped_in_a_worker_or_by_torchs_own_function(two):
    for options in {"num_workers": 1}, {"collate_fn": torch.utils.data.default_collate}:
        assert "'n' is in only 1" in refusal(two, lambda sample: sample if sample["n"] else {}, **options)


Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    "samples",
    [
        [{"text": "a"}, {"text": None}],
        [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
        [Pair({"a": 1}, []), Pair({"a": 2}, [])],
        [collections.Counter(a=1), collections.Counter()],
        [{"a": "text"}, {"a": {"b": 1}}],
        [2**63 - 1, -(2**63)],
    ],
)
def test_what_torch_collates_whole_is_as_torch_makes_it(two, samples):
    assert repr(batch_of(two, lambda sample: samples[sample["n"]])) == repr(torch.utils.data.default_collate(samples))
