"""Class labels from folders, numbered as in torchvision's ImageFolder so that its checkpoints keep their meaning."""

import contextlib
import dataclasses
import json
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardtool.core import limits, urls
from shardtool.core.errors import BadInput, Error, UsageError
from shardtool.core.samples import printable
from shardtool.documents import codec
from shardtool.documents.index import INDEX_NAME, Index
from shardtool.formats import format_named
from shardtool.formats.base import Problem, ReadSettings
from shardtool.formats.opening import OpenFile
from shardtool.sources.finding import layout
from shardtool.sources.finding.pairing import is_part_name
from shardtool.sources.listing import Listing
from shardtool.sources.source import Source
from shardtool.sources.split_names import is_plain_split, split_word
from shardtool.storage import Storage


def class_depth(folders: Iterable[str]) -> int:
    """The depth of the class folders. Folders that only wrap the rest, as in an archive, are passed over."""
    paths = [folder.split("/") if folder else [] for folder in folders]
    depth = 0
    while paths and all(len(path) > depth + 1 for path in paths):
        names = {path[depth] for path in paths}
        if len(names) > 1 and not all(map(is_plain_split, names)):  # Splits are here if the user chose to merge them.
            break
        depth += 1
    return depth


def subfolders(folder: str, storage: Storage) -> list[str]:
    try:
        names = map(urls.name, storage.folders(folder))
    except (Error, OSError):  # A role may be allowed to list only the source itself.
        return []
    return [name for name in names if not layout.is_clutter_path(name + "/")]


def empty_classes(folder: str, occupied: set[str], listing: Listing, storage: Storage) -> list[str]:
    """The folders beside the classes that hold nothing. Each keeps its number."""
    archived = {urls.name(each) for each in listing.archived_folders if urls.parent(each) == folder}
    is_whole = any(urls.contains(each, folder) for each in listing.folders)
    stored = set(subfolders(folder, storage) if is_whole else ())
    present = archived | stored if stored >= occupied else archived  # Otherwise the splits lie below the classes.

    def is_empty(url: str) -> bool:
        held = [*storage.walk(url), *(file.entry for file in listing.files if file.unpacked.startswith(url + "/"))]
        return all(layout.is_clutter_path(urls.name(entry.url)) for entry in held)

    others = (name for name in present - occupied if not layout.is_clutter_path(name + "/"))
    return sorted(name for name in others if is_empty(urls.join(folder, name)))


def within_named_trees(
    folders: Counter[str], trees: Sequence[str], root: str, problems: list[Problem]
) -> dict[str, str] | None:
    """The class of each folder, if the user named several trees of classes, whose own names are then no classes.

    `folders` counts the files in each. They and `trees` are relative to `root`.
    """
    named, below = set(trees), defaultdict[str, Counter[str]](Counter)
    for folder, count in folders.items():
        names = folder.split("/")
        depth = next((depth for depth in range(len(names) + 1) if "/".join(names[:depth]) in named), 0)
        below["/".join(names[:depth])]["/".join(names[depth:])] += count
    class_of: dict[str, str] = {}
    lists = []
    for tree, inner in below.items():
        if 2 * inner[""] < inner.total():
            depth = class_depth(inner)
            own = {posixpath.join(tree, path): path.split("/")[depth] for path in inner if path}
            class_of |= own
            lists.append(set(own.values()))
    if len(below) < 2 or len(set(class_of.values())) < 2:
        return None
    if len(lists) < len(below) or sum(map(len, lists)) == len(set(class_of.values())):
        message = (
            f"The folders {' and '.join(list(below)[:3])} have no class in common, so they may be classes themselves. "
            "If they are, name the folder that holds them."
        )
        problems.append(Problem.doubt(root, message, "take the folders within them for the classes", "classes"))
    return class_of


def nested_class_problems(folders: Iterable[str], depth: int, root: str) -> Iterator[Problem]:
    """Folders that hold largely the same folders may be trees of classes, as with `photo/cat` and `sketch/cat`."""
    inner: dict[str, set[str]] = defaultdict(set)
    for names in (folder.split("/") for folder in folders if folder):
        inner["/".join(names[: depth + 1])].add("".join(names[depth + 1 : depth + 2]))
    counts = Counter(name for names in inner.values() for name in names)
    shared = [name for name, count in counts.items() if count == len(inner) and not name.isdigit()]
    if len(inner) > 1 and "" not in counts and 1 < min(map(len, inner.values())) <= 2 * len(shared):
        message = (
            f"Each of its folders holds {' and '.join(shared[:2])}. If those are the classes, name the outer folders: "
            f"'{root}/{'*/' * depth}*'."
        )
        yield Problem.doubt(root, message, "take the outer folders for the classes", "classes")


def given_classes(given: Any, storage: Storage) -> tuple[str, ...]:
    """From --classes: a dataset, a folder of class folders, a file of names, or in Python a list of names."""
    if given is None:
        return ()
    if not isinstance(given, str | os.PathLike | list | tuple):
        raise UsageError(f"--classes takes a dataset, a file of names or a list of names, not {given!r:.60}.")
    name = "--classes" if isinstance(given, list | tuple) else urls.normalize(given)
    names = given if isinstance(given, list | tuple) else _read_names(name, storage)
    if not names or not all(isinstance(each, str) and each for each in names):
        raise BadInput(
            f"{name} does not list classes. Name a dataset that was made from class folders, or a file with one name "
            "on each line and no empty line between them."
        )
    if len(set(names)) < len(names):
        repeated = next(each for number, each in enumerate(names) if each in names[:number])
        raise BadInput(f"{name} lists the class {repeated!r} twice. Remove one.")
    return tuple(names)


def _read_names(url: str, storage: Storage) -> list[Any]:
    entry = storage.stat(url) or storage.stat(urls.join(url, INDEX_NAME))
    if entry is None:
        if not (folders := sorted(subfolders(url, storage))):
            raise Error(f"--classes {url} does not exist. Name a dataset, or a file with one name on each line.")
        # The splits that `reshard` wrote share one list.
        first = storage.stat(urls.join(url, folders[0], INDEX_NAME))
        return codec.read(storage, first, Index).classes if first else list(map(printable, folders))
    if codec.kind_of(storage, entry):
        return codec.read(storage, entry, Index).classes
    if entry.size > limits.CLASS_LIST_BYTES:
        raise BadInput(f"{url} is over the limit of {limits.CLASS_LIST_BYTES:,} bytes for --classes. Check the path.")
    data = storage.read(entry)
    try:
        text = data.decode(json.detect_encoding(data))
        names = (
            json.loads(text)
            if urls.name(url).endswith(".json")
            else [line.strip() for line in text.rstrip().splitlines()]
        )
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{url} cannot be read ({error}). Save it as UTF-8, with one name on each line.") from None
    return names if isinstance(names, list) else []


def relabelled(source: Source, classes: Sequence[str]) -> Source:
    """The source with its labels numbered by `classes`, or without labels if that list is empty."""
    numbers = {name: number for number, name in enumerate(classes)}
    used = {sample.label for file in source.files for sample in file.loose if sample.label is not None}
    if unknown := [source.classes[label] for label in sorted(used) if classes and source.classes[label] not in numbers]:
        message = (
            f"{source.pattern or source.root} has the class {unknown[0]!r}, which --classes does not list "
            f"({len(unknown):,} in all). Add it to the list, or move its folder away."
        )
        source.findings.problems.append(Problem(source.root or "", message, code="classes"))
        return source
    labels: dict[int | None, int | None] = {label: numbers.get(source.classes[label]) for label in used}
    files = [
        dataclasses.replace(
            file, loose=tuple(dataclasses.replace(sample, label=labels.get(sample.label)) for sample in file.loose)
        )
        for file in source.files
    ]
    return dataclasses.replace(source, files=files, classes=list(classes), classes_given=True)


def with_one_class_list(splits: dict[str, Source]) -> dict[str, Source]:
    labelled = {name: each for name, each in splits.items() if each.format == "files" and each.classes}
    classes, unlabelled = shared_classes([each.classes for each in labelled.values()])
    return splits | {
        name: without_labels(each) if each.classes in unlabelled else relabelled(each, classes)
        for name, each in labelled.items()
    }


def shared_classes(lists: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """The classes of all splits, and the lists that name none."""
    largest = max(lists, key=len, default=[])
    # The one folder of `test/images/` or `test/unknown/` is no class, and would shift the labels of the others.
    unlabelled = [each for each in lists if len(each) == 1 < len(largest) and each[0] not in largest]
    return sorted({name for each in lists if each not in unlabelled for name in each}), unlabelled


def without_labels(split: Source) -> Source:
    (folder,), place = split.classes, split.pattern or split.root or ""
    if not (is_part_name(folder) or split_word(folder) or folder.lower() in ("unknown", "data", "all")):
        message = f"Its only folder, {folder!r}, is no class of the other splits. If it is one, list it in --classes."
        split.findings.problems.append(Problem.doubt(place, message, "give the split no labels", "classes"))
    return relabelled(split, [])


def label_problems(splits: Mapping[str, Source], reading: ReadSettings) -> Iterator[Problem]:
    """Splits whose tables give a number different class names. Within a split, the survey refuses that."""
    seen: dict[str, tuple[str, Any]] = {}
    for file in (split.files[0] for split in splits.values() if split.format in ("parquet", "arrow")):
        from shardtool.formats.tables.labels import features_of, label_lists

        features = {}
        with contextlib.suppress(BadInput), OpenFile(file, reading) as source:  # The survey reports any damage.
            features = features_of(format_named(file.format).schema_of(source))  # type: ignore[attr-defined]
        for column, names in label_lists(features):
            other, known = seen.setdefault(column, (file.name, names))
            if known != names:
                message = (
                    f"The column {column!r} has the labels {names!s:.80}, but {known!s:.80} in {other}, so one number "
                    "would mean two classes. Rewrite one of them to match."
                )
                yield Problem.doubt(file.name, message, "keep each split's own", "classes")
