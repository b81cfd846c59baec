"""Class labels from folders, numbered as in torchvision's ImageFolder so that its checkpoints keep their meaning."""

import contextlib
import dataclasses
import glob
import json
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardtool.core import limits, urls
from shardtool.core.errors import BadInput, Error, UsageError
from shardtool.core.samples import printable
from shardtool.documents import codec
from shardtool.documents.index import INDEX_NAME, Index
from shardtool.formats import format_named
from shardtool.formats.base import Problem
from shardtool.formats.opening import OpenFile
from shardtool.sources.finding.grouping import Piece, is_part_name
from shardtool.sources.finding.search import Search
from shardtool.sources.finding.skipping import is_clutter_path
from shardtool.sources.listing import ListedFile
from shardtool.sources.source import LOOSE, Source
from shardtool.sources.split_names import is_plain_split, split_word, without_word
from shardtool.storage import Entry, Storage, zips


def of_folders(
    search: Search, files: Sequence[ListedFile], pieces: Sequence[Piece], root: str, are_paired: bool
) -> tuple[list[str], dict[str, int]]:
    """The names of a tree's classes, and the label of each folder that has one."""
    folders = Counter(piece.folder for piece in pieces)
    depth = _class_depth(folders)
    class_of = {folder: folder.split("/")[depth] for folder in folders if folder}
    empty = []
    if are_paired:  # A single folder only wraps the parallel ones.
        class_of = class_of if len(set(class_of.values())) > 1 else {}
    elif class_of and (in_trees := _within_trees(search, folders, _named_trees(search, files, root), root)):
        class_of = in_trees
    elif class_of:
        if not (search.choices.classes or search.choices.read_as or files[0].split_height):
            _check_nested(search, folders, depth, root)
        first = next(piece.file for piece in pieces if piece.folder)
        holder = urls.join(first.location, *[".."] * (first.path_in_split(root).count("/") + 1 - depth))
        empty = _empty_classes(search, holder, set(class_of.values()))
    numbers = {name: number for number, name in enumerate(sorted({*class_of.values(), *empty}))}
    return list(numbers), {folder: numbers[name] for folder, name in class_of.items()}


def _class_depth(folders: Iterable[str]) -> int:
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
    return [name for name in names if not is_clutter_path(name + "/")]


def _empty_classes(search: Search, folder: str, occupied: set[str]) -> list[str]:
    """The folders beside the classes that hold nothing. Each keeps its number."""
    listing, storage = search.listing, search.storage
    archived = {urls.name(each) for each in listing.archived_folders if urls.parent(each) == folder}
    is_whole = any(urls.contains(each, folder) for each in listing.folders)
    stored = set(_subfolders(folder, storage) if is_whole else ())
    present = archived | stored if stored >= occupied else archived  # Otherwise `folder` is a class that holds splits.

    def is_empty(url: str) -> bool:
        held = [*storage.walk(url), *(file.entry for file in listing.files if file.unpacked.startswith(url + "/"))]
        return all(is_clutter_path(urls.name(entry.url)) for entry in held)

    others = (name for name in present - occupied if not is_clutter_path(name + "/"))
    if empty := sorted(name for name in others if is_empty(urls.join(folder, name))):
        message = f"This class has no files ({len(empty):,} in all). Remove the folder if it is no class."
        search.note(urls.join(folder, empty[0]), message, "It keeps its number.", "classes")
    return empty


def _named_trees(search: Search, files: Sequence[ListedFile], root: str) -> set[str]:
    """The folders below the root that the user named, or that several archives stand for, relative to the root."""
    if files[0].split_height:
        return set()
    archives: dict[str, set[str]] = defaultdict(set)
    for file in files:
        if file.entry.member:
            archives[file.entry.member.archive.url].add(file.folder)
    named = {urls.common_folder(folders) or root for folders in archives.values()} if len(archives) > 1 else None
    named = named or {*search.listing.folders} or {file.root for file in files if not file.named}
    return {path for folder in named if (path := urls.relative(folder, root)) and root not in named}


def _within_trees(search: Search, folders: Counter[str], trees: set[str], root: str) -> dict[str, str] | None:
    """The class of each folder, if the named `trees` each hold classes. `folders` counts the files in each."""
    below = defaultdict[str, Counter[str]](Counter)
    for folder, count in folders.items() if trees else ():
        names = folder.split("/")
        depth = next((depth for depth in range(len(names) + 1) if "/".join(names[:depth]) in trees), 0)
        below["/".join(names[:depth])]["/".join(names[depth:])] += count
    class_of: dict[str, str] = {}
    lists = []
    for tree, inner in below.items():
        if 2 * inner[""] < inner.total():  # Most of its files lie in subfolders.
            depth = _class_depth(inner)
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
        search.doubt(root, message, "take the folders within them for the classes", "classes")
    return class_of


def _check_nested(search: Search, folders: Iterable[str], depth: int, root: str) -> None:
    """Folders that hold largely the same folders may be trees of classes, as with `photo/cat` and `sketch/cat`."""
    inner: dict[str, set[str]] = defaultdict(set)
    for names in (folder.split("/") for folder in folders if folder):
        inner["/".join(names[: depth + 1])].add("".join(names[depth + 1 : depth + 2]))
    counts = Counter(name for names in inner.values() for name in names)
    shared = [name for name, count in counts.items() if count == len(inner) and not name.isdigit()]
    if len(inner) > 1 and "" not in counts and 1 < min(map(len, inner.values())) <= 2 * len(shared):
        message = (
            f"Each of its folders holds {' and '.join(sorted(shared)[:2])}. If those are the classes, name the outer "
            f"folders: '{root}/{'*/' * depth}*'."
        )
        search.doubt(root, message, "take the outer folders for the classes", "classes")


def with_one_list(search: Search, splits: dict[str, Source]) -> dict[str, Source]:
    """Number the classes of all splits alike. A source without splits is given under the name ""."""
    labelled = {name: each for name, each in splits.items() if each.format == LOOSE and each.classes}
    if given := search.choices.classes:
        if not labelled:
            first = next(iter(splits.values()))
            raise UsageError(
                f"--classes numbers class folders, but {first.root} is read as {first.summary}. Leave it out."
            )
        return splits | {name: relabelled(each, given) for name, each in labelled.items()}
    lists = [each.classes for each in labelled.values()]
    if "" in labelled:  # It may be one split of several, which must get the labels that it would get with them.
        lists += _lists_of_other_splits(search, labelled[""])
    longest = max(lists, key=len, default=[])
    # The one folder in `test/images/` or `test/unknown/` is no class, and would shift the labels of the others.
    unlabelled = [each for each in lists if len(each) == 1 < len(longest) and each[0] not in longest]
    shared = sorted({name for each in lists if each not in unlabelled for name in each})
    for name, each in labelled.items():
        if each.classes in unlabelled:
            labelled[name] = _without_labels(each)
        elif name or each.classes != shared:
            labelled[name] = relabelled(each, shared)
    return splits | labelled


def _without_labels(split: Source) -> Source:
    (folder,), place = split.classes, split.pattern or split.root or ""
    if not (is_part_name(folder) or split_word(folder) or folder.lower() in ("unknown", "data", "all")):
        message = f"Its only folder, {folder!r}, is no class of the other splits. If it is one, list it in --classes."
        split.findings.problems.append(Problem.doubt(place, message, "give the split no labels", "classes"))
    return relabelled(split, [])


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


def _lists_of_other_splits(search: Search, source: Source) -> list[list[str]]:
    """Only the names of folders are listed, since another split may hold millions of files."""
    root, named, storage = source.root or "", search.listing.folders, search.storage
    parents = sorted(printable(urls.name(urls.parent(folder))) for folder in named)
    if source.classes == parents and all(is_plain_split(urls.name(each)) for each in named):  # as in cat/val, dog/val
        inner = {name: _subfolders(urls.join(root, name), storage) for name in _subfolders(root, storage)}
        return [[printable(name) for name, folders in inner.items() if any(map(is_plain_split, folders))]]
    archives = {file.entry.member.archive.url for file in search.listing.files if file.entry.member}
    places = sorted(archives or {root, *named})
    return [each for place in places for each in _lists_beside(place, source.classes, storage)]


def _family(name: str) -> str | None:
    """What the names of one dataset's splits have in common, such as `pets` for `pets_train` and `pets_val`."""
    return without_word(name).strip("-_ 0123456789") if split_word(name) else None


def _lists_beside(place: str, own: list[str], storage: Storage) -> list[list[str]]:
    """The classes of each split that lies beside a folder or archive, if that is named like a split itself."""
    if urls.name(urls.parent(place)) == urls.name(place):  # An archive was unpacked into a folder of its own name.
        place = urls.parent(place)
    name, parent = urls.name(place).removesuffix(".zip"), urls.parent(place)
    if not split_word(name):
        return []
    siblings: dict[str, Entry | str] = {each: urls.join(parent, each) for each in _subfolders(parent, storage)}
    if place.endswith(".zip") and not urls.is_web(place):
        archives = (each for each in storage.glob(urls.join(glob.escape(parent), "*.zip")) if isinstance(each, Entry))
        siblings |= {urls.name(each.url).removesuffix(".zip"): each for each in archives}
    siblings.pop(name, None)
    family = {other for other in siblings if _family(other) == _family(name)}
    if all(split_word(other) == split_word(name) for other in family):
        return []
    wrappers = set(_subfolders(place, storage)) - set(own)
    candidates = family if _family(name) else siblings
    lists = {other: _classes_in(siblings[other], wrappers, storage) for other in candidates}
    # Beside `train` and `val`, a folder such as `extra` is a split too if it has their classes.
    return [each for other, each in lists.items() if each and (other in family or not set(own).isdisjoint(each))]


def _classes_in(place: Entry | str, wrappers: set[str], storage: Storage) -> list[str]:
    """`wrappers` are folders that hold the classes and are none themselves, as `images` and `masks` may be."""
    if isinstance(place, Entry):
        paths = zips.contents(storage.read, place)[0]
        folders = {path.rpartition("/")[0] for path in paths if not is_clutter_path(path)}
        depth = _class_depth(folders)
        return sorted({printable(folder.split("/")[depth]) for folder in folders if folder} - wrappers)
    if storage.stat(urls.join(place, INDEX_NAME)):  # It is a result of `reshard`.
        return []
    names = _subfolders(place, storage)
    if names and (len(names) == 1 or wrappers.issuperset(names)):
        inner = _classes_in(urls.join(place, min(names)), wrappers, storage)
        return inner or sorted(set(map(printable, names)) - wrappers)
    return sorted(map(printable, names))


def check_label_names(search: Search, splits: Mapping[str, Source]) -> None:
    """Doubt splits whose tables give one number different class names. Within a split, the survey refuses that."""
    seen: dict[str, tuple[str, Any]] = {}
    for file in (split.files[0] for split in splits.values() if split.format in ("parquet", "arrow")):
        from shardtool.formats.tables.labels import features_of, label_lists

        features = {}
        with contextlib.suppress(BadInput), OpenFile(file, search.reading) as source:  # The survey reports any damage.
            features = features_of(format_named(file.format).schema_of(source))  # type: ignore[attr-defined]
        for column, names in label_lists(features):
            other, known = seen.setdefault(column, (file.name, names))
            if known != names:
                message = (
                    f"The column {column!r} has the labels {names!s:.80}, but {known!s:.80} in {other}, so one number "
                    "would mean two classes. Rewrite one of them to match."
                )
                search.doubt(file.name, message, "keep each split's own", "classes")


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
        is_json = urls.name(url).endswith(".json")
        names = json.loads(text) if is_json else [line.strip() for line in text.rstrip().splitlines()]
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{url} cannot be read ({error}). Save it as UTF-8, with one name on each line.") from None
    return names if isinstance(names, list) else []
