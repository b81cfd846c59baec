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
from shardtool.documents.index import INDEX_NAME, Index, Meaning
from shardtool.formats.base import Problem
from shardtool.sources.listing import Listing
from shardtool.sources.source import first_of_each_code
from shardtool.sources.split_names import split_word
from shardtool.storage import Storage
from shardtool.storage.backend import Denied


class Part(NamedTuple):
    """One of the datasets that are to be put together."""

    root: str
    meaning: Meaning
    classes: Mapping[str, Sequence[str]]  # the names of the numbers, by column

    @classmethod
    def of(cls, root: str, index: Index | None) -> "Part":
        return cls(root, meaning_of(index), {"cls": index.classes}) if index else cls(root, Meaning(), {})


def index_in(folder: str, storage: Storage) -> Index | None:
    entry = storage.stat(urls.join(folder, INDEX_NAME))
    return codec.read(storage, entry, Index) if entry and codec.kind_of(storage, entry) == "index" else None


def index_above(folder: str, storage: Storage) -> Index | None:
    """The dataset's index, if these plain files are really the shards that `reshard` wrote."""
    with contextlib.suppress(Denied):  # A role may be allowed to read the shards alone.
        return index_in(urls.parent(folder), storage) if urls.name(folder) == "shards" else None
    return None


def indexes_of(listing: Listing, storage: Storage) -> list[tuple[Index, str]]:
    """Each with its dataset's root, whether the dataset was named or only its shards."""
    folders = dict.fromkeys(file.root for file in listing.files if not file.shard)
    return listing.indexes + [(index, urls.parent(each)) for each in folders if (index := index_above(each, storage))]


def shared_classes(indexes: Sequence[Index]) -> list[str]:
    """The longest list, if all the others are its beginning."""
    longest = max((index.classes for index in indexes), key=len, default=[])
    return longest if all(index.classes == longest[: len(index.classes)] for index in indexes) else []


def meaning_of(index: Index) -> Meaning:
    """What its own steps say, or else what its sources did."""
    meaning, made = msgspec.structs.replace(index.inherited or Meaning()), index.resharding
    if made:
        meaning.split, meaning.key_column = made.split or meaning.split, made.key_column or meaning.key_column
    for step in made.steps if made else ():
        settings = step.settings
        if step.name == "tokenize":
            meaning.tokenizer, meaning.tokenizer_hash = settings["tokenizer"], settings["hash"]
            meaning.vocabulary = settings.get("vocabulary", "")
        elif step.name == "pack":
            meaning.pack = int(settings["length"])
        elif step.name == "split":
            meaning.split, meaning.key_column = settings["name"], settings.get("column", meaning.key_column)
    # A map or a pack may have removed the columns that these describe.
    if INPUT_IDS not in index.fields:
        meaning.tokenizer = meaning.tokenizer_hash = meaning.vocabulary = ""
    if SEQ_LENGTHS not in index.fields:
        meaning.pack = 0
    if meaning.key_column not in index.fields and (meaning.key_column, index.dataset.format) != (KEY, "tar"):
        meaning.key_column = ""
    return meaning


def inherited_from(indexes: Sequence[Index]) -> Meaning | None:
    """What those of the datasets that say anything agree on."""
    shared = {}
    for name in Meaning.__struct_fields__:
        if len(said := {value for index in indexes if (value := getattr(meaning_of(index), name))}) == 1:
            shared[name] = said.pop()
    return Meaning(**shared) if shared else None


def recorded_key(indexes: Sequence[Index]) -> str | None:
    """The column by which the datasets were grouped, aligned or split."""
    columns = sorted({column for index in indexes if (column := meaning_of(index).key_column)})
    if len(columns) > 1:
        raise UsageError(f"The sources are kept together by {' and by '.join(columns)}. Choose one with --split-by.")
    return columns[0] if columns else None


def meaning_problems(parts: Sequence[Part], settled: int = 0) -> list[Problem]:
    """The first `settled` parts are together already."""
    pairs = ((earlier, part) for number, part in enumerate(parts) if number >= settled for earlier in parts[:number])
    return first_of_each_code(problem for pair in pairs for problem in _differences(*pair))


def _differences(other: Part, part: Part) -> Iterator[Problem]:
    ours, theirs = part.meaning, other.meaning
    if len({split_word(each.split) or each.split for each in (ours, theirs) if each.split}) > 1:
        message = f"It is the split {ours.split}, and {other.root} is the split {theirs.split}. Name only one."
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


def _packing(meaning: Meaning) -> str:
    return f"packed to {meaning.pack:,} tokens" if meaning.pack else "not packed"


def _other_classes(other: Part, part: Part, column: str) -> Iterator[Problem]:
    """A list that merely goes on further gives no number a second meaning."""
    ours, theirs = part.classes[column], other.classes[column]
    for number, (name, rival) in enumerate(zip(ours, theirs, strict=False)):
        if name != rival:
            whole = [each.root for each in (other, part) if set(each.classes[column]) == {*ours, *theirs}]
            advice = f"Reshard their sources with --classes {whole[0] if whole else 'and one file of all the names'}."
            advice = advice if column == "cls" else "Give them one numbering with `reshard --map`."
            message = f"Its {column} {number} is {name!r}, but in {other.root} that is {rival!r}. {advice}"
            yield Problem.doubt(part.root, message, "mix them all the same", "classes")
