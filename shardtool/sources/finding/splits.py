"""Telling a source's splits apart by the names of its folders and files. Merged, they leak test data into training."""

import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from posixpath import basename, dirname
from typing import NamedTuple

from shardtool.formats.base import Problem
from shardtool.sources import split_names
from shardtool.sources.finding.layout import pattern_of, shared_depth
from shardtool.sources.listing import ListedFile
from shardtool.sources.sniffing import extension
from shardtool.sources.split_names import is_plain_split, split_word, training_first


@dataclass
class Split:
    files: list[ListedFile] = field(default_factory=list)
    pattern: str = ""  # the location that picks it alone


@dataclass
class Division:
    splits: dict[str, Split] = field(default_factory=dict)  # the one for training comes first
    rest: list[ListedFile] = field(default_factory=list)  # files of no split
    doubts: list[Problem] = field(default_factory=list)


class _Mark(NamedTuple):
    """The part of a path that names a split."""

    name: str
    depth: int


@dataclass(frozen=True)
class _Rule:
    """How each file is given its split."""

    folders: dict[str, _Mark]
    is_loose: bool
    by_file_name: bool = False  # for files that are in none of those folders
    by_any_name: bool = False  # even one without a word such as "train"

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
        """`train_en` and `train_de` alone are parts of one split, so it takes two different words."""
        names = {mark.name for mark in map(self.mark, paths) if mark}
        words = {split_word(name) or name for name in names}
        return len(words) > 1 and any(split_word(name) or name in declared for name in names)


def divide(
    files: Sequence[ListedFile], paths: Sequence[str], is_data: Sequence[bool], is_loose: bool, declared: Container[str]
) -> Division:
    """Divide files into splits, judging by the data files alone. `declared` has the splits that a side file names."""
    data = list(itertools.compress(paths, is_data))
    folders = {path.rpartition("/")[0] for path in data}
    marked, unsure = _split_folders(folders, declared)
    by_folder = _Rule(marked, is_loose)
    if by_folder.finds_splits([f"{folder}/" for folder in folders], declared):
        rule = _with_siblings(dataclasses.replace(by_folder, by_file_name=not is_loose), data, folders)
        return _divided(files, paths, is_data, rule)
    for rule in _rules_by_name(marked, data, is_loose):
        if rule.finds_splits(data, declared):
            return _divided(files, paths, is_data, _with_siblings(rule, data, folders))
    doubt = (
        f"The folders {' and '.join(unsure[:3])} could be splits." if unsure else _lone_split(by_folder, data, folders)
    )
    if not doubt:
        return Division()
    message = f"{doubt} If they are different splits, name each by itself, in a command of its own."
    return Division(doubts=[Problem.doubt(files[0].root, message, "make one dataset", "splits")])


def _rules_by_name(marked: dict[str, _Mark], data: Sequence[str], is_loose: bool) -> Iterator[_Rule]:
    if not is_loose:
        yield _Rule(marked, is_loose, by_file_name=True)
    # The name of one image among many may hold any word.
    if (marked or is_loose) and (not is_loose or all(split_word(basename(path)) for path in data)):
        yield _Rule({}, is_loose, by_file_name=True)


def _split_folders(folders: set[str], declared: Container[str]) -> tuple[dict[str, _Mark], list[str]]:
    """The folders that are splits if there are several, and those that only might be."""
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
    # `test_tube` and `bullet_train` are classes, but `train_sft` and `test_sft` differ in that word alone.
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
        siblings = _siblings(rule.folders, set(map(dirname, others)))
        return dataclasses.replace(rule, folders=rule.folders | siblings)
    names = {split_names.without_number(basename(path)) for path in others}
    return dataclasses.replace(rule, by_any_name=len(names) < len(data) - len(others))


def _lone_split(rule: _Rule, data: Sequence[str], folders: set[str]) -> str:
    """The doubt about a source in which only some files have the name of a split."""
    if rule.is_loose:  # `train` is also a class, but then it holds the files itself.
        parents = set(map(dirname, folders))
        rule = _Rule({path: mark for path, mark in rule.folders.items() if path in parents}, is_loose=True)
        if not rule.folders:
            return ""
    rule = dataclasses.replace(rule, by_file_name=not rule.is_loose)
    examples = {bool((mark := rule.mark(path)) and split_word(mark.name)): path for path in reversed(data)}
    return f"{examples[True]} seems to belong to a split, and {examples[False]} does not." if len(examples) > 1 else ""


def _divided(files: Sequence[ListedFile], paths: Sequence[str], is_data: Sequence[bool], rule: _Rule) -> Division:
    marks = list(map(rule.mark, paths))
    names = split_names.dataset_names({mark.name for mark in itertools.compress(marks, is_data) if mark})
    splits: dict[str, Split] = defaultdict(Split)
    starts: dict[str, set[str]] = defaultdict(set)
    rest = []
    for file, path, mark in zip(files, paths, marks, strict=True):
        if mark is None or mark.name not in names:
            rest.append(file)
            continue
        parts = path.split("/")
        height = len(parts) - 1 - mark.depth
        if not height:
            parts[-1] = parts[-1][: parts[-1].rindex(mark.name) + len(mark.name) + 1] + "*"
        starts[names[mark.name]].add("/".join(parts[: mark.depth + 1]))
        splits[names[mark.name]].files.append(dataclasses.replace(file, split_height=height))
    for name, split in splits.items():
        split.pattern = pattern_of(str(split.files[0].root), sorted(starts[name]))
    return Division({name: splits[name] for name in sorted(splits, key=training_first)}, rest)
