"""Parallel folders, such as images/ and labels/, which hold the parts of the same samples and are not classes."""

import itertools
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardtool.core.errors import BadInput
from shardtool.formats.base import Problem
from shardtool.formats.media import MEDIA
from shardtool.sources.finding.grouping import Piece
from shardtool.sources.source import PAIRS

_PART = re.compile(
    r"(?:jpeg|png|seg|segmentation|instance|semantic|gt)?[-_ ]?"
    r"(?:image|img|rgb|color|frame|mask|label|lbl|annotation|ann|gt|ground[-_ ]?truth|depth|trimap|seg|segmentation"
    r"|class|object|caption|text|txt|transcript|wav|audio|xml|json|input|target)s?",
    re.IGNORECASE,
)
# Such folders hold versions of one picture more often than classes, though that is less sure.
_VERSION = re.compile(
    r"(?i)(?<![a-z])(clean|nois[ey]|[lh][rq]|low|high|blur|sharp|left|right|before|after|source|original)(?![a-z])"
)
_COUNTER = re.compile(r"[A-Za-z]*[-_ ]?\d+")
_ENDING = re.compile(r"(?:[-_][A-Za-z][A-Za-z0-9]*)+$")
_MOST_PARTS = 8
_ENOUGH_SIZES = 32


def is_part_name(folder: str) -> bool:
    return bool(_PART.fullmatch(folder))


@dataclass
class _Part:
    """The files that have one name at some depth of their paths."""

    sizes: dict[tuple[str, str], int] = field(default_factory=dict)  # by their folders without that name, and stems
    fields: set[str] = field(default_factory=set)
    endings: set[str] = field(default_factory=set)  # of its stems, such as `_mask`, where those are cut off

    @property
    def kinds(self) -> set[str]:
        return {MEDIA.get(each.rpartition(".")[2], each) for each in self.fields}

    def cut(self, stem: str) -> tuple[str, str]:
        ending = max(filter(stem.endswith, self.endings), key=len, default="") if self.endings else ""
        return stem.removesuffix(ending), ending


def _without(folder: str, depth: int) -> tuple[str, str] | None:
    """The name at a depth, which may count from the end, and the rest of the folder."""
    names = folder.split("/") if folder else []
    return (names.pop(depth), "/".join(names)) if -len(names) <= depth < len(names) else None


def _parts_at(depth: int, by_folder: dict[str, list[Piece]], *, cut_endings: bool) -> dict[str, _Part]:
    places = {folder: place for folder in by_folder if (place := _without(folder, depth))}
    names = sorted({name for name, _ in places.values()})
    parts = {name: _Part() for name in names} if 1 < len(names) <= _MOST_PARTS else {}
    for name, part in parts.items() if cut_endings else ():
        stems = [piece.stem for folder, (at, _) in places.items() if at == name for piece in by_folder[folder]]
        endings = Counter(match[0] for stem in stems if (match := _ENDING.search(stem, 1)))
        part.endings = {ending for ending, count in endings.items() if count * _MOST_PARTS >= len(stems)}
    if not parts or (cut_endings and not any(part.endings for part in parts.values())):
        return {}
    for folder, (name, rest) in places.items():
        part = parts[name]
        part.sizes |= {(rest, part.cut(piece.stem)[0]): piece.entry.size for piece in by_folder[folder]}
        part.fields.update(piece.field.lower() for piece in by_folder[folder])
    return parts


def pair(pieces: Sequence[Piece], shared: int, root: str, read_as: str | None, problems: list[Problem]) -> list[str]:
    """Moves the files of parallel folders together, and returns those folders. All paths share their first names."""
    by_folder: dict[str, list[Piece]] = defaultdict(list)
    for piece in pieces:
        by_folder[piece.folder].append(piece)
    doubt = unmatched = ""
    for depth, cut_endings in itertools.product((shared, -1, shared + 1), (False, True)):
        if not (parts := _parts_at(depth, by_folder, cut_endings=cut_endings)):
            continue
        holders = Counter(sample for part in parts.values() for sample in part.sizes)
        matched = {name: statistics.fmean(holders[each] > 1 for each in part.sizes) for name, part in parts.items()}
        names, are_named_so = " and ".join(parts), all(map(is_part_name, parts))
        # Among classes, some kind of file is in every folder.
        is_plain = (are_named_so and not read_as) or not set.intersection(*(part.kinds for part in parts.values()))
        # Only some samples may have a mask, but then every mask has a sample.
        has_masks = any(share >= 0.9 and is_part_name(name) for name, share in matched.items())
        are_matched = min(matched.values()) >= 0.5
        if (are_matched or has_masks) if read_as == PAIRS else (are_matched and is_plain and not cut_endings):
            _join(by_folder, depth, parts)
            return list(parts)
        in_all = [sample for sample, count in holders.items() if count == len(parts)]
        are_alike = len(in_all) >= max(2, 0.9 * len(holders)) and not _are_numbered_classes(parts, in_all)
        if are_alike or has_masks or (are_matched and is_plain):
            doubt = doubt or (
                f"The folders {names} hold files of the same names. Pass --read-as pairs if they are parts of the same "
                "samples, or --read-as files if they are not."
            )
        elif are_named_so:
            unmatched = (
                f"The folders {names} look like parts of the same samples, but the names of their files do not match. "
                "Give the files of a sample one name, or pass --read-as files if the folders are classes."
            )
    if read_as == PAIRS:
        raise BadInput(
            f"{root} has no parallel folders whose files share their names, as images/1.jpg and masks/1.png do. Rename "
            "the files so, or leave out --read-as pairs."
        )
    if (doubt or unmatched) and not read_as:
        problems.append(Problem.doubt(root, doubt or unmatched, "make a sample of each file too", "ambiguous"))
    return []


def _are_numbered_classes(parts: dict[str, _Part], samples: list[tuple[str, str]]) -> bool:
    """Classes of images are often numbered alike. Unlike versions of one picture, their sizes are then unrelated."""
    if any(part.kinds != {"image"} or _VERSION.search(name) for name, part in parts.items()):
        return False
    if not all(_COUNTER.fullmatch(stem) for _, stem in samples):
        return False
    first, second, *_ = ([part.sizes[each] for each in samples] for part in parts.values())
    if min(len(set(first)), len(set(second))) < _ENOUGH_SIZES:
        return True
    return statistics.correlation(first, second) < 3 / math.sqrt(len(samples))


def _join(by_folder: dict[str, list[Piece]], depth: int, parts: dict[str, _Part]) -> None:
    """If two folders have files of one extension, every field takes its folder's name, as in `masks.png`."""
    clash = max(Counter(each for part in parts.values() for each in part.fields).values()) > 1
    for folder, pieces in by_folder.items():
        if place := _without(folder, depth):
            name, part = place[0].lower(), parts[place[0]]
            for piece in pieces:
                piece.folder, (piece.stem, ending) = place[1], part.cut(piece.stem)
                if ending and len(part.endings) > 1:
                    piece.field = f"{ending[1:].lower()}.{piece.field}"
                piece.field = f"{name}.{piece.field}" if clash else piece.field
