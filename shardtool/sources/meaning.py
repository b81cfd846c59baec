"""What a dataset's numbers stand for and which split it is, and so whether datasets may be put together."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from shardtool.core import urls
from shardtool.core.errors import UsageError
from shardtool.core.samples import INPUT_IDS, KEY, SEQ_LENGTHS
from shardtool.documents import codec
from shardtool.documents.dataset import Dataset
from shardtool.documents.index import INDEX_NAME, Index, Meaning
from shardtool.formats.base import Problem
from shardtool.sources.listing import Listing
from shardtool.sources.source import first_of_each_code
from shardtool.sources.split_names import split_named_by, split_word
from shardtool.storage import Storage
from shardtool.storage.backend import Denied


class Part(NamedTuple):
    """One of the datasets that are to be put together."""

    root: str
    meaning: Meaning
    classes: Mapping[str, Sequence[str]]  # the names of the numbers, by column

    @classmethod
    def of(cls, root: str, index: Index | None, location: str) -> "Part":
        """If the index records no split, the name of `location` may tell it."""
        meaning = meaning_of(index) if index else Meaning()
        meaning.split = meaning.split or split_named_by(location)
        return cls(root, meaning, {"cls": index.classes} if index else {})


def index_in(folder: str, storage: Storage) -> Index | None:
    return _index_at(urls.join(folder, INDEX_NAME), storage)


def _index_at(url: str, storage: Storage) -> Index | None:
    entry = storage.stat(url)
    return codec.read(storage, entry, Index) if entry and codec.kind_of(storage, entry) == "index" else None


def own_index(dataset: Dataset, root: str, storage: Storage) -> Index | None:
    """The index that a manifest's dataset was planned from, unless it has come to describe other shards."""
    path = dataset.saved_index or INDEX_NAME
    index = _index_at(urls.location(path) if urls.scheme(path) or path[0] == "/" else urls.join(root, path), storage)
    return index if index and index.has_shards_of(dataset) else None


def index_above(folder: str, storage: Storage) -> Index | None:
    """The dataset's index, if `folder` is the folder of shards that `reshard` wrote."""
    with contextlib.suppress(Denied):  # A role may be allowed to read the shards alone.
        return index_in(urls.parent(folder), storage) if urls.name(folder) == "shards" else None
    return None


def indexes_of(listing: Listing, storage: Storage) -> list[tuple[Index, str]]:
    """The index and root of each dataset that was named, or whose shards were."""
    folders = dict.fromkeys(file.root for file in listing.files if not file.shard)
    return listing.indexes + [(index, urls.parent(each)) for each in folders if (index := index_above(each, storage))]


def meaning_of(index: Index) -> Meaning:
    """What the dataset inherited from its sources, updated by the operations that made it."""
    meaning, made = msgspec.structs.replace(index.inherited or Meaning()), index.resharding
    if made:
        meaning.split, meaning.key_column = made.split or meaning.split, made.key_column or meaning.key_column
    for operation in made.steps if made else ():
        settings = operation.settings
        if operation.name == "tokenize":
            meaning.tokenizer, meaning.tokenizer_hash = settings["tokenizer"], settings["hash"]
            meaning.vocabulary = settings.get("vocabulary", "")
        elif operation.name == "pack":
            meaning.pack = int(settings["length"])
        elif operation.name == "split":
            meaning.split, meaning.key_column = settings["name"], settings.get("column", meaning.key_column)
            meaning.split_depth += 1

    def lacks(column: str) -> bool:
        """Whether a map or a pack has removed the column. An index that lists no fields does not tell."""
        is_there = column in index.fields or any(column in each.columns for each in index.dataset.annotations)
        return bool(index.fields) and not is_there and (column, index.dataset.format) != (KEY, "tar")

    if lacks(INPUT_IDS):
        meaning.tokenizer = meaning.tokenizer_hash = meaning.vocabulary = ""
    if lacks(SEQ_LENGTHS):
        meaning.pack = 0
    if lacks(meaning.key_column):
        meaning.key_column = ""
    return meaning


def inherited_from(indexes: Sequence[Index], locations: Sequence[str]) -> Meaning | None:
    """Each value on which all the datasets that have one agree. Of plain files, only the split can be known."""
    meanings = list(map(meaning_of, indexes)) or [Meaning(split=split_named_by(each)) for each in locations]
    meaning = Meaning()
    for name in Meaning.__struct_fields__:
        if len(said := {value for each in meanings if (value := getattr(each, name))}) == 1:
            setattr(meaning, name, said.pop())
    meaning.split_depth = split_depth(indexes)
    return None if meaning == Meaning() else meaning


def split_depth(indexes: Sequence[Index]) -> int:
    return max((meaning_of(index).split_depth for index in indexes), default=0)


def recorded_key(indexes: Sequence[Index]) -> str | None:
    """The column by which the datasets were grouped, aligned or split."""
    columns = sorted({column for index in indexes if (column := meaning_of(index).key_column)})
    if len(columns) > 1:
        raise UsageError(f"The sources are kept together by {' and by '.join(columns)}. Choose one with --split-by.")
    return columns[0] if columns else None


def meaning_problems(parts: Sequence[Part], settled: int = 0) -> list[Problem]:
    """The doubts about putting the parts together. The first `settled` are not compared with each other."""
    pairs = ((earlier, part) for number, part in enumerate(parts) if number >= settled for earlier in parts[:number])
    return first_of_each_code(problem for pair in pairs for problem in _differences(*pair))


def _differences(other: Part, part: Part) -> Iterator[Problem]:
    ours, theirs = part.meaning, other.meaning
    if _are_other_splits(ours.split, theirs.split):
        splits = [f"the split {each.split}" if each.split else "not held out" for each in (ours, theirs)]
        message = f"It is {splits[0]}, and {other.root} is {splits[1]}. Name only one."
        yield Problem.doubt(part.root, message, "merge them", "splits")
    # Earlier releases recorded only a hash of the whole tokenizer, with its chat template.
    compared = "vocabulary" if ours.vocabulary and theirs.vocabulary else "tokenizer_hash"
    if ours.tokenizer and theirs.tokenizer and getattr(ours, compared) != getattr(theirs, compared):
        message = (
            f"Its tokenizer, {ours.tokenizer}, differs from that of {other.root}, {theirs.tokenizer}, so one id would "
            "stand for two tokens. Reshard their sources with one --tokenizer."
        )
        yield Problem.doubt(part.root, message, "mix them all the same", "tokens")
    if ours.pack != theirs.pack and all(each.pack or each.tokenizer for each in (ours, theirs)):
        message = f"It is {_packing(ours)}, and {other.root} is {_packing(theirs)}. Reshard them with one --pack."
        yield Problem.doubt(part.root, message, "mix them all the same", "tokens")
    for column in sorted(part.classes.keys() & other.classes.keys()):
        yield from itertools.islice(_other_classes(other, part, column), 1)


def _are_other_splits(first: str, second: str) -> bool:
    """Data that is no split is taken to be for training."""
    if first and second:
        return (split_word(first) or first) != (split_word(second) or second)
    return split_word(first or second) not in ("", "train", "trainval", "unlabeled", "unlabelled", "unsupervised")


def _packing(meaning: Meaning) -> str:
    return f"packed to {meaning.pack:,} tokens" if meaning.pack else "not packed"


def _other_classes(other: Part, part: Part, column: str) -> Iterator[Problem]:
    """Doubt each number that has two names. A list that only adds classes at its end causes none."""
    ours, theirs = part.classes[column], other.classes[column]
    for number, (name, rival) in enumerate(zip(ours, theirs, strict=False)):
        if name != rival:
            whole = [each.root for each in (other, part) if set(each.classes[column]) == {*ours, *theirs}]
            advice = f"Reshard their sources with --classes {whole[0] if whole else 'and one file of all the names'}."
            advice = advice if column == "cls" else "Give them one numbering with `reshard --map`."
            message = f"Its {column} {number} is {name!r}, but in {other.root} that is {rival!r}. {advice}"
            yield Problem.doubt(part.root, message, "mix them all the same", "classes")
