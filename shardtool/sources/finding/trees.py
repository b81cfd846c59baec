"""Reading a tree of loose files: which files make a sample, and which class each sample has."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence

from shardtool.core import urls
from shardtool.core.arguments import counted
from shardtool.core.samples import printable
from shardtool.documents.codec import fingerprint
from shardtool.formats.base import Findings, LooseSample, Problem
from shardtool.formats.files import LABEL
from shardtool.formats.media import MEDIA
from shardtool.sources.finding import classes, doubts, grouping, layout, side_files
from shardtool.sources.finding.grouping import Piece
from shardtool.sources.finding.pairing import pair
from shardtool.sources.listing import ListedFile, Listing
from shardtool.sources.source import Source, SourceChoices
from shardtool.sources.split_names import split_word
from shardtool.storage import Storage

_PLURALS = {"image": "images", "audio": "audio files", "video": "videos", "pdf": "PDF files", "array": "arrays"}


def read_tree(
    files: Sequence[ListedFile],
    root: str,
    listing: Listing,
    findings: Findings,
    choices: SourceChoices,
    storage: Storage,
) -> Source:
    problems = findings.problems
    pieces = [Piece.at(file.path_in_split(root), file.entry) for file in files]
    problems += grouping.join_qualified(pieces, is_settled=choices.read_as is not None)
    notes = set() if choices.read_as else _notes(files, pieces, findings, storage)
    kept = [number for number in range(len(files)) if number not in notes] if notes else range(len(files))
    pieces = [pieces[number] for number in kept]
    shared = layout.shared_depth({piece.folder for piece in pieces if piece.folder})
    parallel = pair(pieces, shared, root, choices.read_as, problems)
    grouped = grouping.samples_of(pieces)

    has_labels = any(piece.field.lower() == LABEL for piece in pieces)
    all_folders = {piece.folder for piece in pieces}
    folders = set() if has_labels or side_files.download_logs(listing.files) else all_folders
    depth = classes.class_depth(folders)
    class_of = {folder: folder.split("/")[depth] for folder in folders if folder}
    if parallel and len(set(class_of.values())) == 1:  # That one folder only wraps the parallel ones.
        class_of = {}
    trees = [] if parallel or not class_of else _named_trees(files, root, listing)
    in_trees = trees and classes.within_named_trees(Counter(piece.folder for piece in pieces), trees, root, problems)
    class_of = in_trees or class_of
    names = set(class_of.values())
    if names and not parallel and not in_trees:
        if not (choices.classes or choices.read_as or files[0].split_height):
            problems += classes.nested_class_problems(folders, depth, root)
        first = next(number for number, piece in zip(kept, pieces, strict=True) if piece.folder)
        holder = urls.join(files[first].location, *[".."] * (files[first].path_in_split(root).count("/") + 1 - depth))
        if empty := classes.empty_classes(holder, names, listing, storage):
            message = f"This class has no files ({len(empty):,} in all). Remove the folder if it is no class."
            problems.append(Problem.note(urls.join(holder, empty[0]), message, "It keeps its number.", "classes"))
            names.update(empty)
    numbers = {name: number for number, name in enumerate(sorted(names))}
    labels = {folder: numbers[name] for folder, name in class_of.items()}
    samples = [
        LooseSample(key, tuple((piece.field, piece.entry) for piece in members), labels.get(members[0].folder))
        for key, members in grouped.items()
    ]
    if choices.read_as is None and not any(problem.code == "unsupported" for problem in problems):
        problems += doubts.container_problems(samples, len(names), storage)
    problems += grouping.uneven_fields(samples)
    # Where each folder is a class and each extension a field, the job's hash covers only the files, as it did in
    # release 1. So a rerun still knows such a dataset, and does not take any other for finished.
    by_rank = {folder: rank for rank, folder in enumerate(sorted(all_folders))} if any(all_folders) else {}
    is_plain = (has_labels or labels == by_rank) and not parallel and not any("." in piece.field for piece in pieces)
    return Source(
        "files",
        grouping.bundles(samples, root),
        root,
        listing,
        findings,
        _summary(pieces, len(samples), len(names), parallel),
        list(map(printable, numbers)),
        grouping="" if is_plain else _hash_of(samples),
    )


def _named_trees(files: Sequence[ListedFile], root: str, listing: Listing) -> list[str]:
    """The folders that the user named, and those that the archives stand for, as paths from the root."""
    if files[0].split_height:
        return []
    archives: dict[str, set[str]] = defaultdict(set)
    for file in files:
        if file.entry.member:
            archives[file.entry.member.archive.url].add(file.name_path.rpartition("/")[0])
    named = {urls.common_folder(folders) or root for folders in archives.values()} if len(archives) > 1 else None
    named = named or {*listing.folders} or {file.root for file in files if not file.named}
    return [path for folder in named if (path := urls.relative(folder, root)) and root not in named]


def _notes(files: Sequence[ListedFile], pieces: Sequence[Piece], findings: Findings, storage: Storage) -> set[int]:
    """The numbers of files such as classes.txt, which lie among media but belong to none."""
    notes = [number for number, file in enumerate(files) if layout.is_note(file)]
    media = [piece for piece in pieces if piece.field.lower() in MEDIA] if notes else []
    stems, folders = {piece.stem for piece in media}, {piece.folder for piece in media}
    counts = Counter(pieces[number].folder for number in notes)
    alone = [
        number
        for number in notes
        if pieces[number].stem not in stems
        and counts[folder := pieces[number].folder] < 2 * len(media)
        and (not folder or (folder not in folders and any(each.startswith(folder + "/") for each in folders)))
    ]
    if not media or len(alone) > 16:
        return set()
    lists = {split_word(pieces[number].stem): files[number] for number in alone if pieces[number].field == "txt"}
    if len(lists.keys() - {""}) > 1:
        names = " and ".join(urls.name(file.entry.url) for word, file in lists.items() if word)
        example = next(file for word, file in lists.items() if word)
        message = (
            f"{names} seem to divide the files into splits. If each lists a path on a line, name one and pass "
            "--read-as lines --embed text."
        )
        findings.problems.append(Problem.doubt(example.root, message, "merge them", "splits"))
    else:
        findings.problems += doubts.text_problems([files[number] for number in alone], files, storage)
    if alone:
        findings.ignore(layout.NOT_DATA, len(alone))
    return set(alone)


def _summary(pieces: Sequence[Piece], samples: int, class_count: int, parallel: list[str]) -> str:
    fields = Counter(piece.field.lower() for piece in pieces)
    kinds = {MEDIA.get(field, "") for field in fields}
    if len(pieces) > samples:
        shown = [field for field, _ in fields.most_common(5)]
        what = f"files grouped by name ({', '.join(sorted(shown))}{', ...' if len(fields) > len(shown) else ''})"
    else:
        what = _PLURALS.get(kinds.pop(), "files") if len(kinds) == 1 else "files"
    if parallel:
        what += f" across the folders {' and '.join(parallel)}"
    if class_count:
        return f"{counted(class_count, 'class folder')} of {what}"
    return what if len(pieces) > samples else f"{what}, a sample a file"


def _hash_of(samples: Sequence[LooseSample]) -> str:
    return fingerprint(
        [(os.fsencode("\0".join([each.key, *(field for field, _ in each.files)])), each.label) for each in samples]
    )
