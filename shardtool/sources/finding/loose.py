"""Making samples of a tree of loose files, and bundling them so that they can be read like shards."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from shardtool.core import urls
from shardtool.core.arguments import counted
from shardtool.core.samples import printable
from shardtool.documents.codec import fingerprint
from shardtool.formats.base import LEAST_BUNDLED_BYTES, DataFile, LooseSample, batched
from shardtool.formats.labels import LABEL
from shardtool.formats.media import MEDIA
from shardtool.sources.finding import classes, grouping, skipping
from shardtool.sources.finding.grouping import Piece
from shardtool.sources.finding.recognition import ADVICE
from shardtool.sources.finding.search import Search
from shardtool.sources.finding.skipping import TEXT
from shardtool.sources.listing import ListedFile
from shardtool.sources.sniffing import without_compression
from shardtool.sources.source import LOOSE, Source
from shardtool.sources.split_names import split_word
from shardtool.storage import Entry

_PLURALS = {"image": "images", "audio": "audio files", "video": "videos", "pdf": "PDF files", "array": "arrays"}
_MOST_NOTES = 16
_SHARD_NAME = re.compile(r"(?i:(?<![a-z])(part|shard|chunk)[-_.]?\d)|\d-of-\d")
_LARGE_BYTES = 64 * 2**20
_FILES_OPENED = 8
_HEAD_BYTES = 2**16
_SHORT_DOCUMENT, _LONG_DOCUMENT = 8, 200  # lines
_PACKED_LINE_BYTES = 20


def source_of(search: Search, files: Sequence[ListedFile], root: str) -> Source:
    pieces = [Piece.of(file, root) for file in files]
    grouping.join_qualified(search, pieces)
    pieces = pieces if search.choices.read_as else _without_notes(search, pieces)
    parallel = grouping.join_parallel(search, pieces, root)
    has_labels = any(piece.field.lower() == LABEL for piece in pieces)
    names: list[str] = []
    labels: dict[str, int] = {}
    if not has_labels and not skipping.download_logs(search.listing.files):  # img2dataset's folders are only shards.
        names, labels = classes.of_folders(search, files, pieces, root, bool(parallel))
    by_key = _by_key(pieces)
    if is_renamed := _shares_names_across_folders(search, by_key.values()):
        by_key = _by_key(pieces, with_split_folder=True)
    samples = [
        LooseSample(key, tuple((piece.field, piece.file.entry) for piece in own), labels.get(own[0].folder))
        for key, own in by_key.items()
    ]
    if search.choices.read_as is None and not search.is_unsupported:
        _check_containers(search, pieces, len(samples), len(names))
        _check_namesakes(search, samples)
    _check_fields(search, samples)
    bundles = [
        DataFile(Entry(root, sum(map(_size, group))), LOOSE, loose=tuple(group))
        for group in batched(samples, lambda sample: max(LEAST_BUNDLED_BYTES, _size(sample)))
    ]
    summary = _summary(pieces, len(samples), len(names), parallel)
    source = Source(LOOSE, bundles, root, search.listing, search.findings, summary, list(map(printable, names)))
    # A job's hash covers the files' paths. That is enough if each folder is a class and each extension a field.
    folders = sorted({piece.folder for piece in pieces})
    by_folder = {folder: number for number, folder in enumerate(folders)} if any(folders) else {}
    is_regrouped = is_renamed or parallel or any("." in piece.field for piece in pieces)
    if is_regrouped or not (has_labels or labels == by_folder):
        source.grouping = fingerprint(
            [(os.fsencode("\0".join([each.key, *(field for field, _ in each.files)])), each.label) for each in samples]
        )
    return source


def _by_key(pieces: Sequence[Piece], with_split_folder: bool = False) -> dict[str, list[Piece]]:
    by_key = defaultdict(list)
    for piece in pieces:
        by_key[posixpath.join(piece.file.split_folder, piece.key) if with_split_folder else piece.key].append(piece)
    return by_key


def _shares_names_across_folders(search: Search, samples: Iterable[list[Piece]]) -> bool:
    """A split may have several folders, such as `train_0` and `train_1`, which each number their files from 0."""
    shared = [own for own in samples if len(own) > 1 and len({each.file.split_folder.lower() for each in own}) > 1]
    if shared and all(len({each.field for each in own}) == len(own) for own in shared):
        names = " and ".join(each.file.path for each in shared[0])
        message = f"{names} share a name, but lie in different folders. If they are one sample, move them together."
        search.doubt(shared[0][0].file.entry.url, message, "make a sample of each", "ambiguous")
    return bool(shared)


def _size(sample: LooseSample) -> int:
    return sum(entry.size for _, entry in sample.files)


def _without_notes(search: Search, pieces: list[Piece]) -> list[Piece]:
    """Drop a few files such as classes.txt, which lie above the media and share no name with any of them."""
    notes = [piece for piece in pieces if skipping.is_note(piece.file)]
    media = [piece for piece in pieces if piece.field.lower() in MEDIA] if notes else []
    stems, folders = {piece.stem for piece in media}, {piece.folder for piece in media}
    above = {
        folder
        for folder, count in Counter(piece.folder for piece in notes).items()
        if count < 2 * len(media)
        and (not folder or (folder not in folders and any(each.startswith(folder + "/") for each in folders)))
    }
    notes = [piece for piece in notes if piece.stem not in stems and piece.folder in above]
    if not 0 < len(notes) <= _MOST_NOTES:
        return pieces
    lists = {word: piece.file for piece in notes if piece.field == "txt" and (word := split_word(piece.stem))}
    if len(lists) > 1:
        message = (
            f"{' and '.join(file.name for file in lists.values())} seem to divide the files into splits. If each lists "
            "a path on a line, name one and pass --read-as lines --embed text."
        )
        search.doubt(next(iter(lists.values())).root, message, "merge them", "splits")
    else:
        skipping.check_notes(search, [piece.file for piece in notes], [piece.file for piece in pieces])
    skipping.count(search, len(notes))
    dropped = set(notes)
    return [piece for piece in pieces if piece not in dropped]


def _check_containers(search: Search, pieces: Sequence[Piece], samples: int, class_count: int) -> None:
    """Doubt files that may each hold many samples, as text and arrays do."""
    files = [piece.file for piece in pieces]
    kinds = {file.extension for file in files}
    if not kinds <= ADVICE.keys() and (samples > 1 or not kinds.isdisjoint(MEDIA)):
        return
    median = sorted(file.entry.size for file in files)[len(files) // 2]
    look_like_shards = samples == 1 or median > _LARGE_BYTES or all(_SHARD_NAME.search(file.name) for file in files)
    if not look_like_shards:
        has_partners = len(files) > samples
        if has_partners or (_are_documents(search, files) if kinds <= TEXT else class_count > 1):
            return
    advice = ADVICE.get(files[0].extension, ADVICE["txt"])
    message = f"It may hold many samples. {advice}. If it is one, pass --read-as files."
    search.doubt(files[0].entry.url, message, "make a sample of each file too", "ambiguous")


def _are_documents(search: Search, files: Sequence[ListedFile]) -> bool:
    """Documents are many and short, whereas a corpus has fewer files than each has lines."""

    def estimated_lines(file: ListedFile) -> int:
        if without_compression(file.name) != file.name:
            return file.entry.size // _PACKED_LINE_BYTES
        head = search.head(file, _HEAD_BYTES)
        return sum(bool(line.strip()) for line in head.splitlines()) * file.entry.size // max(1, len(head))

    opened = files[:: -(-len(files) // _FILES_OPENED)]
    return sum(map(estimated_lines, opened)) / len(opened) <= min(max(len(files), _SHORT_DOCUMENT), _LONG_DOCUMENT)


def _check_namesakes(search: Search, samples: Sequence[LooseSample]) -> None:
    """Where most samples are one .jpg or one .png, `1.jpg` and `1.png` may be two photos, and not one with its mask."""
    images = [[file for file in each.files if MEDIA.get(file[0].lower()) == "image"] for each in samples]
    alone = Counter(own[0][0].lower() for own in images if len(own) == 1)
    shared = [own for own in images if len(own) > 1 and all(field.lower() in alone for field, _ in own)]
    if 0 < len(shared) < alone.total():
        (_, first), (_, second), *_ = shared[0]
        message = (
            f"It shares its name with {urls.name(second.url)}, but most samples have one image. If they are two "
            f"samples, rename one. The folder has {counted(len(shared), 'such name')}."
        )
        search.doubt(first.url, message, "make one sample of them", "ambiguous")


def _check_fields(search: Search, samples: Sequence[LooseSample]) -> None:
    def fields(sample: LooseSample) -> frozenset[str]:
        return frozenset([*(field.lower() for field, _ in sample.files), *([] if sample.label is None else [LABEL])])

    shapes = Counter(map(fields, samples))
    if len(shapes) > 1:
        usual, count = shapes.most_common(1)[0]
        odd = next(sample for sample in samples if fields(sample) != usual)
        images = sorted({field for shape in shapes for field in shape if MEDIA.get(field) == "image"})
        differ_in_images = len({(shape.difference(images), len(shape)) for shape in shapes}) == 1
        is_one_image = differ_in_images and len(usual.intersection(images)) == 1
        way = f'the transform shardtool.decode("pilrgb", image="{";".join(images)}")' if is_one_image else "a transform"
        message = (
            f"Its sample has the fields {', '.join(sorted(fields(odd)))}, but {count:,} of the {len(samples):,} have "
            f"{', '.join(sorted(usual))}. A batch needs the same fields in each, so even them out in {way}."
        )
        search.note(odd.files[0][1].url, message, "reshard keeps them as they are.", "mixed")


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
