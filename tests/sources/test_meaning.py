"""Datasets are put together only if their numbers mean the same, and they are not different splits."""

import json
import shutil

import pyarrow as pa
import pytest

import shardtool
from tests.support import tokenizers
from tests.support.cluster import read_back
from tests.support.data import make_source, write_table
from tests.support.guarantees import fresh_folder
from tests.support.journeys import accept_flags
from tests.support.trees import put


def plan(first, second, folder, **options):
    return shardtool.plan(first, second, output=folder / "plan.json", nodes=1, **options)


def add(first, second, folder, **options):
    shardtool.plan(first, output=folder / "old.json", nodes=1)
    return shardtool.plan(previous=folder / "old.json", add=second, output=folder / "plan.json", **options)


def reshard(first, second, folder, **options):
    return shardtool.reshard(first, second, folder / "both", nodes=1, **options)


each_way = pytest.mark.parametrize("join", [plan, add, reshard])


def refusal(join, first, second, code):
    """Its message, having checked that the flag which it names is needed only once."""
    with fresh_folder() as folder:
        with pytest.raises(shardtool.Error) as caught:
            join(first, second, folder)
        assert accept_flags(caught.value) == [code] and {path.name for path in folder.iterdir()} <= {"old.json"}
        joined = join(first, second, folder, accept=[code])
        assert joined.samples == sum(shardtool.inspect(each).samples for each in (first, second))
        assert shardtool.plan(previous=joined.manifest, output=folder / "later.json", nodes=2).world_size == 2
    return str(caught.value)


def classes(folder, *names, **options):
    raw = folder.with_name(f"raw-{folder.name}")
    for name in names:
        put(raw / f"{name}/{folder.name}.jpg", name)
    return shardtool.reshard(raw, folder, nodes=1, **options).dataset


@each_way
def test_class_lists(tmp_path, join):
    pets, animals = classes(tmp_path / "pets", "cat", "dog"), classes(tmp_path / "animals", "ant", "cat", "dog")
    assert f"cls 0 is 'ant', but in {pets} that is 'cat'" in (message := refusal(join, pets, animals, "classes"))
    assert [each.code for each in shardtool.inspect(pets, animals).problems if each.fatal] == ["classes"]
    assert f"--classes {animals}." in message
    pets = classes(tmp_path / "pets", "cat", "dog", classes=animals, overwrite=True)
    samples = read_back(join(pets, animals, tmp_path).manifest, tmp_path)
    assert {each["jpg"]: each["cls"] for each in samples} == {b"ant": b"0", b"cat": b"1", b"dog": b"2"}


def test_a_class_list_that_only_goes_on_further_fits_and_is_kept(tmp_path):
    both = reshard(classes(tmp_path / "a", "cat", "dog"), classes(tmp_path / "b", "cat", "dog", "emu"), tmp_path)
    assert shardtool.inspect(both.dataset).classes == ["cat", "dog", "emu"]


@pytest.mark.parametrize("join", [plan, add])
def test_the_label_names_of_plain_tables(tmp_path, join):
    for name, names in ("a", ["neg", "pos"]), ("b", ["pos", "neg"]):
        features = {"info": {"features": {"mood": {"_type": "ClassLabel", "names": names}}}}
        write_table(
            tmp_path / name / "0.parquet", pa.table({"mood": [0, 1]}, metadata={"huggingface": json.dumps(features)})
        )
    assert "Its mood 0 is 'pos'" in refusal(join, tmp_path / "a", tmp_path / "b", "classes")


@pytest.mark.frameworks
class TestTokens:
    @pytest.fixture(scope="class")
    @classmethod
    def made(cls, tmp_path_factory):
        pytest.importorskip("transformers")
        folder = tmp_path_factory.mktemp("tokens")
        plain, chatty = tokenizers.bytewise(folder / "plain"), tokenizers.bytewise(folder / "chatty", "unmarked")
        other = tokenizers.bytewise(folder / "other")
        other.add_tokens(["text"])
        recipes = {"a": (plain, 16), "b": (chatty, 16), "c": (other, 16), "longer": (plain, 32), "loose": (plain, None)}
        for name, (tokenizer, pack) in recipes.items():
            rows = [{"text": f"text {name} {n}"} for n in range(9)]
            shardtool.reshard(rows, folder / name, nodes=1, tokenizer=tokenizer, pack=pack)
        shardtool.reshard(folder / "c", folder / "c-again", nodes=2)
        return folder

    @each_way
    @pytest.mark.parametrize(
        ("name", "cause"),
        [
            ("c", "Its tokenizer"),
            ("c-again", "Its tokenizer"),
            ("longer", "packed to 32"),
            ("loose", "It is not packed"),
        ],
    )
    def test_other_vocabularies_and_pack_lengths(self, made, join, name, cause):
        assert cause in refusal(join, made / "a", made / name, "tokens")

    @each_way
    def test_another_chat_template_is_no_obstacle(self, made, join, tmp_path):
        assert join(made / "a", made / "b", tmp_path).samples == 18

    def test_shards_that_are_named_as_plain_files(self, made):
        assert "Its tokenizer" in refusal(plan, made / "a/shards", made / "c/shards", "tokens")


@each_way
def test_splits_are_not_merged_under_any_name(tmp_path, join):
    for name, first in ("x", 0), ("y", 100):
        source = make_source(tmp_path / f"raw-{name}", [40], first=first)
        shardtool.reshard(source, tmp_path / name, nodes=1, split="train=0.5,test=0.5")
    shardtool.reshard(tmp_path / "x/test", tmp_path / "renamed", nodes=1)
    for other in "x/test", "y/test", "renamed":
        refusal(join, tmp_path / "x/train", tmp_path / other, "splits")
    assert join(tmp_path / "x/train", tmp_path / "y/train", tmp_path).samples > 20


@pytest.mark.parametrize("join", [plan, add])
@pytest.mark.parametrize("pattern", ["{}", "{}-*.jsonl"])
def test_plain_files_of_different_splits(tmp_path, join, pattern):
    for number, name in enumerate(["train", "test"]):
        write_table(tmp_path / (f"{name}/a.jsonl" if pattern == "{}" else f"{name}-0.jsonl"), {"id": [number, 9]})
    refusal(join, tmp_path / pattern.format("train"), tmp_path / pattern.format("test"), "splits")


def test_a_copy_of_a_dataset_is_not_read_twice(tmp_path):
    shardtool.reshard(make_source(tmp_path / "raw", [9]), tmp_path / "even", nodes=1)
    assert "is a copy" in refusal(
        plan, tmp_path / "even", shutil.copytree(tmp_path / "even", tmp_path / "copy"), "repeated"
    )


@each_way
@pytest.mark.parametrize("pattern", ["{}/a.jsonl", "c4-{}.jsonl"])
def test_splits_that_were_resharded_one_by_one_or_a_split_beside_its_whole(tmp_path, join, pattern):
    for number, name in enumerate(["train", "test", "all"]):
        source = write_table(tmp_path / "raw" / pattern.format(name), {"id": [number, 9]})
        shardtool.reshard(source.parent if "/" in pattern else source, tmp_path / f"out-{number}", nodes=1)
    train, test, whole = (tmp_path / f"out-{number}" for number in range(3))
    assert "It is the split test" in refusal(join, train, test, "splits")
    assert "is not held out" in refusal(join, whole, test, "splits")
    assert join(train, whole, tmp_path).samples == 4
