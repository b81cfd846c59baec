"""Telling a source's splits apart by the names of its folders and files. Merged, they leak test data into training."""

import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from posixpath import basename, dirname
from typing import NamedTuple

import msgspec

from shardtool.core import urls
from shardtool.sources import split_names
from shardtool.sources.finding import skipping
from shardtool.sources.finding.grouping import is_part_name
from shardtool.sources.finding.search import Search
from shardtool.sources.finding.skipping import is_hidden, is_note
from shardtool.sources.listing import ListedFile, pattern_of, shared_depth
from shardtool.sources.sniffing import extension
from shardtool.sources.source import LOOSE, Source, split_patterns
from shardtool.sources.split_names import is_plain_split, split_word, training_first


@dataclass
class Split:
    files: list[ListedFile] = field(default_factory=list)
    pattern: str = ""  # the location that picks it alone


@dataclass
class Division:
    splits: dict[str, Split] = field(default_factory=dict)  # The one for training comes first.
    rest: list[ListedFile] = field(default_factory=list)  # the files of no split
    doubt: str = ""  # why there may be splits, though none were found


class _SavedSplits(msgspec.Struct):
    splits: list[str]


def declared(search: Search) -> frozenset[str]:
    """The splits that `DatasetDict.save_to_disk` wrote."""
    saved = (search.parsed(file, _SavedSplits) for file in search.side_files("/dataset_dict.json"))
    return frozenset(name for each in saved if each and len(each.splits) > 1 for name in each.splits)


def of_source(search: Search, files: list[ListedFile]) -> Division:
    """Only whole folders are divided. Files that were named one by one make one dataset, but may raise a doubt."""
    folders = set(search.listing.folders)
    is_whole = all(file.entry.member or (file.root in folders and not file.named) for file in files)
    division = _divide(search, files, [file.path for file in files]) if is_whole else Division()
    if division.splits:
        return division
    by_root: dict[str, list[ListedFile]] = defaultdict(list)
    for file in files:
        by_root[file.root].append(file)
    divisions = {files[0].root: division}
    if not is_whole or len(by_root) > 1:
        divisions = {root: _divide(search, own, [file.path for file in own]) for root, own in by_root.items()}
    names = next((list(each.splits) for each in divisions.values() if each.splits), [])
    if not names and len(by_root) > 1:
        together = _divide(search, files, [f"{urls.name(file.root)}/{file.path}" for file in files])
        names = list(together.splits) or split_names.different_splits(list(by_root))
    if names:
        message = (
            f"The files that you named are of the splits {', '.join(names)}. Name their folder to get a dataset for "
            "each, or name each by itself, in a command of its own."
        )
        search.doubt(urls.common_folder(by_root) or files[0].root, message, "merge them", "splits")
    elif root := next((root for root, each in divisions.items() if each.doubt), None):
        message = f"{divisions[root].doubt} If they are different splits, name each by itself, in a command of its own."
        search.doubt(root, message, "make one dataset", "splits")
    return Division()


def check_nesting(search: Search, split: Split) -> None:
    if inner := _divide(search, split.files, [file.path_in_split(file.root) for file in split.files]).splits:
        message = f"It holds splits of its own: {', '.join(inner)}. Reshard that folder by itself."
        search.doubt(split.pattern, message, "merge them", "splits")


def check_rest(search: Search, division: Division, splits: Mapping[str, Source]) -> None:
    """Doubt data that lies beside the splits, and a split that may really hold their masks or labels."""
    data = [file for split in division.splits.values() for file in split.files]
    hidden = list(filter(is_hidden, division.rest))
    notes = dict.fromkeys([*hidden, *filter(is_note, division.rest)])
    skipping.count(search, len(division.rest))
    skipping.check_hidden(search, hidden, data)
    skipping.check_notes(search, list(notes), data)
    if strays := [file.entry.url for file in division.rest if file not in notes]:
        message = (
            f"It belongs to none of the splits {', '.join(splits)} ({len(strays):,} in all). Move it into one, or "
            f"reshard each split by itself: {split_patterns(splits)}."
        )
        search.doubt(strays[0], message, "leave it out", "splits")
    for name, split in splits.items():
        if split.format == LOOSE and is_part_name(name) and not split_word(name):
            message = (
                "It seems to hold parts of another split's samples. If so, name the two folders and pass "
                "--read-as pairs."
            )
            search.doubt(split.pattern, message, "make it a split", "ambiguous")


class _Mark(NamedTuple):
    """The part of a path that names a split."""

    name: str
    depth: int


@dataclass(frozen=True)
class _Rule:
    """How a path gets its split: from the folder that it lies in, or else perhaps from its file name."""

    folders: dict[str, _Mark]
    is_loose: bool
    by_file_name: bool = False
    by_any_name: bool = False  # even a name without a word such as "train"

    def mark(self, path: str) -> _Mark | None:
        folder, _, name = path.rpartition("/")
        while folder:
            if folder in self.folders:
                return self.folders[folder]
            folder = folder.rpartition("/")[0]
        if not self.by_file_name:
            return None
        split = split_names.of_file(name, with_qualifiers=not self.is_loose) or split_names.by_hub_convention(name)
        split = split or (split_names.without_number(name) if self.by_any_name else "")
        return _Mark(split, path.count("/")) if split else None

    def finds_splits(self, paths: Sequence[str], declared: Container[str]) -> bool:
        """It takes two different words, since `train_en` and `train_de` alone are parts of one split."""
        names = {mark.name for mark in map(self.mark, paths) if mark}
        words = {split_word(name) or name for name in names}
        return len(words) > 1 and any(split_word(name) or name in declared for name in names)


def _divide(search: Search, files: Sequence[ListedFile], paths: Sequence[str]) -> Division:
    """Try the folders' names, then those with the files' names, and then the files' names alone."""
    format, declared = search.choices.format, search.declared_splits
    shards = sum(bool(file.format_by_name) for file in files)
    others = sum(not file.format_by_name and not is_note(file) for file in files)
    is_loose = format == LOOSE or (format is None and others >= shards)
    takes_text = is_loose or format is not None
    is_data = [
        (takes_text and file.extension == "txt") or not (is_note(file) or (not is_loose and is_hidden(file)))
        for file in files
    ]
    data = list(itertools.compress(paths, is_data))  # A note such as train.py makes no split.
    folders = {path.rpartition("/")[0] for path in data}
    marked, unsure = _split_folders(folders, declared)
    rule, by_name = _Rule(marked, is_loose, by_file_name=not is_loose), _Rule({}, is_loose, by_file_name=True)
    is_divided = _Rule(marked, is_loose).finds_splits([f"{folder}/" for folder in folders], declared)
    if is_divided or (not is_loose and rule.finds_splits(data, declared)):
        return _divided(files, paths, is_data, _with_siblings(rule, data, folders))
    # The name of one image among many may hold any word, so the names of loose files count only if all have one.
    names_count = all(split_word(basename(path)) for path in data) if is_loose else bool(marked)
    if names_count and by_name.finds_splits(data, declared):
        return _divided(files, paths, is_data, _with_siblings(by_name, data, folders))
    if unsure:
        return Division(doubt=f"The folders {' and '.join(unsure[:3])} could be splits.")
    return Division(doubt=_lone_split(rule, data, folders))


def _split_folders(folders: set[str], declared: Container[str]) -> tuple[dict[str, _Mark], list[str]]:
    """The folders whose names mark a split, and those that may be either splits or classes."""
    names_split = functools.cache(lambda name: name in declared or bool(split_word(name)))
    shared = shared_depth(folders)
    marks = {}
    for names in (folder.split("/") for folder in folders):
        depth = next((depth for depth in range(shared, len(names)) if names_split(names[depth])), None)
        if depth is not None:
            marks["/".join(names[: depth + 1])] = _Mark(split_names.of_folder(names[depth]), depth)
    plain = {path: mark for path, mark in marks.items() if is_plain_split(mark.name) or mark.name in declared}
    if plain == marks or len({split_word(mark.name) for mark in plain.values()}) > 1:
        return marks, []
    # `train_sft` and `test_sft` are splits, since they differ in that word alone. `bullet_train` and `test_tube` are
    # classes if other folders lie beside them.
    spellings = {(split_names.without_word(mark.name), split_word(mark.name)) for mark in marks.values()}
    siblings = _siblings(marks, folders)
    if max(Counter(rest for rest, _ in spellings).values()) > 1 or not siblings:
        return marks, []
    could_be = len({word for _, word in spellings}) > 1 and len(marks) >= len(siblings)
    return plain, sorted(marks) if could_be else []


def _siblings(marks: dict[str, _Mark], folders: set[str]) -> dict[str, _Mark]:
    """The folders that lie beside the marked ones and are not marked themselves."""
    parents = {(dirname(path), mark.depth) for path, mark in marks.items()}
    taken = {"/".join(names[:end]) for path in marks for names in [path.split("/")] for end in range(len(names) + 1)}
    found = {}
    for names in (folder.split("/") for folder in folders if folder):
        for depth, name in enumerate(names):
            if ("/".join(names[:depth]), depth) in parents and (path := "/".join(names[: depth + 1])) not in taken:
                found[path] = _Mark(split_names.of_folder(name), depth)
    return found


def _with_siblings(rule: _Rule, data: Sequence[str], folders: set[str]) -> _Rule:
    """Beside `train` and `test`, `extra` is a split too, if it holds the same kind of files."""
    by_folder = dataclasses.replace(rule, by_file_name=False) if rule.folders else rule
    others = [path for path in data if not by_folder.mark(path)]
    if not others:
        return rule
    kinds = {extension(path) for path in data if by_folder.mark(path)}
    others = [path for path in others if extension(path) in kinds]
    if rule.folders:
        return dataclasses.replace(rule, folders=rule.folders | _siblings(rule.folders, set(map(dirname, others))))
    names = {split_names.without_number(basename(path)) for path in others}
    return dataclasses.replace(rule, by_any_name=len(names) < len(data) - len(others))


def _lone_split(rule: _Rule, data: Sequence[str], folders: set[str]) -> str:
    """The doubt about a source in which only some files have the name of a split."""
    if rule.is_loose:  # A folder `train` that holds the files themselves may be a class, so it raises no doubt.
        parents = set(map(dirname, folders))
        rule = _Rule({path: mark for path, mark in rule.folders.items() if path in parents}, is_loose=True)
        if not rule.folders:
            return ""
    examples = {bool((mark := rule.mark(path)) and split_word(mark.name)): path for path in reversed(data)}
    return f"{examples[True]} seems to belong to a split, and {examples[False]} does not." if len(examples) > 1 else ""


def _divided(files: Sequence[ListedFile], paths: Sequence[str], is_data: Sequence[bool], rule: _Rule) -> Division:
    marks = list(map(rule.mark, paths))
    names = split_names.dataset_names({mark.name for mark in itertools.compress(marks, is_data) if mark})
    splits: dict[str, Split] = defaultdict(Split)
    patterns: dict[str, set[str]] = defaultdict(set)
    rest = []
    for file, path, mark in zip(files, paths, marks, strict=True):
        if mark is None or mark.name not in names:
            rest.append(file)
            continue
        parts = path.split("/")
        height = len(parts) - 1 - mark.depth
        if not height:  # The file's own name tells its split, so the pattern ends just after that word.
            parts[-1] = parts[-1][: parts[-1].rindex(mark.name) + len(mark.name) + 1] + "*"
        patterns[names[mark.name]].add("/".join(parts[: mark.depth + 1]))
        splits[names[mark.name]].files.append(dataclasses.replace(file, split_height=height))
    for name, split in splits.items():
        split.pattern = pattern_of(str(split.files[0].root), sorted(patterns[name]))
    return Division({name: splits[name] for name in sorted(splits, key=training_first)}, rest)
