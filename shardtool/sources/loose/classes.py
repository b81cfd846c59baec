"""Class labels from folders, numbered as in torchvision's ImageFolder so that its checkpoints keep their meaning."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardtool.core import limits, urls
from shardtool.core.errors import BadInput, Error, UsageError
from shardtool.core.samples import printable
from shardtool.documents import codec
from shardtool.documents.index import INDEX_NAME, Index
from shardtool.formats.base import Problem
from shardtool.sources import layout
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


def _subfolders(folder: str, storage: Storage) -> list[str]:
    try:
        names = map(urls.name, storage.folders(folder))
    except (Error, OSError):  # A role may be allowed to list only the source itself.
        return []
    return [name for name in names if not layout.is_clutter_path(name + "/")]


def empty_classes(folder: str, occupied: set[str], listing: Listing, storage: Storage) -> list[str]:
    """The folders beside the classes that hold nothing. Each keeps its number."""
    archived = {urls.name(each) for each in listing.archived_folders if urls.parent(each) == folder}
    is_whole = any(urls.contains(each, folder) for each in listing.folders)
    stored = set(_subfolders(folder, storage) if is_whole else ())
    present = archived | stored if stored >= occupied else archived  # Otherwise the splits lie below the classes.

    def is_empty(url: str) -> bool:
        held = [*storage.walk(url), *(file.entry for file in listing.files if file.unpacked.startswith(url + "/"))]
        return all(layout.is_clutter_path(urls.name(entry.url)) for entry in held)

    others = (name for name in present - occupied if not layout.is_clutter_path(name + "/"))
    return sorted(name for name in others if is_empty(urls.join(folder, name)))


def sibling_problems(source: Source, storage: Storage) -> Iterator[Problem]:
    """One split that is resharded alone numbers its classes without regard to the others."""
    root = source.root
    if not (root and source.format == "files" and source.classes and split_word(urls.name(root))):
        return
    parent = urls.parent(root)
    for name in sorted(_subfolders(parent, storage)):
        if split_word(name) not in ("", split_word(urls.name(root))):
            theirs = set(map(printable, _subfolders(urls.join(parent, name), storage)))
            if not theirs.isdisjoint(source.classes) and (different := theirs ^ set(source.classes)):
                message = (
                    f"Its classes differ from those of {urls.join(parent, name)}, such as in {min(different)!r}, so "
                    f"the same label could mean two classes. Reshard {parent} to get every split with one class list, "
                    "or pass --classes with the dataset or a file of names."
                )
                yield Problem.note(root, message, "reshard numbers its own classes.", "classes")
                return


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
        if not (folders := sorted(_subfolders(url, storage))):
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
    largest = max((each.classes for each in labelled.values()), key=len, default=[])
    # The one folder of `test/images/` or `test/unknown/` is no class, and would shift the labels of the others.
    unlabelled = [
        name
        for name, each in labelled.items()
        if len(each.classes) == 1 < len(largest) and each.classes[0] not in largest
    ]
    classes = sorted({each for name, split in labelled.items() if name not in unlabelled for each in split.classes})
    for name in unlabelled:
        split = labelled[name]
        message = (
            f"Its only folder, {split.classes[0]!r}, is no class of the other splits. --classes can list it as one."
        )
        split.findings.problems.append(Problem.note(split.pattern, message, "reshard gives it no labels.", "classes"))
    return splits | {name: relabelled(each, [] if name in unlabelled else classes) for name, each in labelled.items()}
