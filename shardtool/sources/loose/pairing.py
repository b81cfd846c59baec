"""Parallel folders, such as images/ and labels/, which hold the parts of the same samples and are not classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shardtool.core.errors import BadInput
from shardtool.formats.base import Problem
from shardtool.formats.media import MEDIA
from shardtool.sources.loose.grouping import Piece
from shardtool.sources.source import PAIRS

_PART = re.compile(
    r"(?:jpeg|png|seg|segmentation|instance|semantic|gt)?[-_ ]?"
    r"(?:image|img|rgb|color|frame|mask|label|lbl|annotation|ann|gt|ground[-_ ]?truth|depth|trimap|seg|segmentation"
    r"|class|object|caption|text|txt|transcript|wav|audio|xml|json|input|target)s?",
    re.IGNORECASE,
)
_MOST_PARTS = 8


@dataclass
class _Part:
    """The files that have one name at some depth of their paths."""

    samples: set[tuple[str, str]] = field(default_factory=set)  # their folders without that name, and their stems
    fields: set[str] = field(default_factory=set)

    @property
    def kinds(self) -> set[str]:
        return {MEDIA.get(each.rpartition(".")[2], each) for each in self.fields}


def _without(folder: str, depth: int) -> tuple[str, str] | None:
    """The name at a depth, which may count from the end, and the rest of the folder."""
    names = folder.split("/") if folder else []
    return (names.pop(depth), "/".join(names)) if -len(names) <= depth < len(names) else None


def _parts_at(depth: int, by_folder: dict[str, list[Piece]]) -> dict[str, _Part]:
    places = {folder: place for folder in by_folder if (place := _without(folder, depth))}
    if not 1 < len({name for name, _ in places.values()}) <= _MOST_PARTS:
        return {}
    parts: dict[str, _Part] = defaultdict(_Part)
    for folder, (name, rest) in places.items():
        parts[name].samples.update((rest, piece.stem) for piece in by_folder[folder])
        parts[name].fields.update(piece.field.lower() for piece in by_folder[folder])
    return dict(sorted(parts.items()))


def pair(pieces: Sequence[Piece], shared: int, root: str, read_as: str | None, problems: list[Problem]) -> list[str]:
    """Moves the files of parallel folders together, and returns those folders. All paths share their first names."""
    by_folder: dict[str, list[Piece]] = defaultdict(list)
    for piece in pieces:
        by_folder[piece.folder].append(piece)
    doubts: list[Problem] = []
    for depth in (shared, -1, shared + 1):
        parts = _parts_at(depth, by_folder)
        if parts and _are_parts(parts, root, read_as, doubts):
            problems += _pairing_doubt(parts, root, read_as)
            _join(by_folder, depth, parts)
            return list(parts)
    if read_as == PAIRS:
        raise BadInput(
            f"{root} has no parallel folders whose files share their names, as images/1.jpg and masks/1.png do. Rename "
            "the files so, or leave out --read-as pairs."
        )
    problems += doubts[:1] if read_as is None else []
    return []


def _have_own_kinds(parts: dict[str, _Part]) -> bool:
    """Whether no kind of file is in every folder, as it would be among classes."""
    return not set.intersection(*(part.kinds for part in parts.values()))


def _are_parts(parts: dict[str, _Part], root: str, read_as: str | None, doubts: list[Problem]) -> bool:
    holders = Counter(sample for part in parts.values() for sample in part.samples)
    matched = min(sum(holders[each] > 1 for each in part.samples) / len(part.samples) for part in parts.values())
    names, are_named_so = " and ".join(parts), all(map(_PART.fullmatch, parts))
    if matched >= 0.5 and (read_as == PAIRS or _have_own_kinds(parts) or (are_named_so and read_as is None)):
        return True
    if are_named_so:
        message = (
            f"{root}: the folders {names} look like parts of the same samples, but the names of their files do not "
            "match. Give the files of a sample one name, or pass --read-as files if the folders are classes."
        )
        doubts.append(Problem(root, message, code="ambiguous"))
    elif len(holders) > 1 and sum(count == len(parts) for count in holders.values()) >= 0.9 * len(holders):
        message = (
            f"The folders {names} hold files of the same names. Pass --read-as pairs if they are parts of the same "
            "samples, or --read-as files if they are not."
        )
        doubts.append(Problem.note(root, message, "reshard makes a sample of each file.", "ambiguous"))
    return False


def _pairing_doubt(parts: dict[str, _Part], root: str, read_as: str | None) -> Iterator[Problem]:
    if read_as is None and not _have_own_kinds(parts):
        message = (
            f"Only their names say that the folders {' and '.join(parts)} hold parts of the same samples. Pass "
            "--read-as pairs if they do, or --read-as files if they are classes."
        )
        yield Problem.note(root, message, "reshard pairs their files.", "ambiguous")


def _join(by_folder: dict[str, list[Piece]], depth: int, parts: dict[str, _Part]) -> None:
    """If two folders have files of one extension, every field takes its folder's name, as in `masks.png`."""
    clash = max(Counter(each for part in parts.values() for each in part.fields).values()) > 1
    for folder, pieces in by_folder.items():
        if place := _without(folder, depth):
            for piece in pieces:
                piece.folder = place[1]
                piece.field = f"{place[0].lower()}.{piece.field}" if clash else piece.field
