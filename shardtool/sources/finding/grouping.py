"""Which loose files make one sample: those that share a name, in one folder or in parallel folders."""

import dataclasses
import itertools
import math
import re
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from shardtool.core.errors import BadInput
from shardtool.formats.media import MEDIA
from shardtool.sources.finding.search import Search
from shardtool.sources.listing import ListedFile, shared_depth
from shardtool.sources.source import PAIRS

_NO_EXTENSION = "bin"
_MOST_QUALIFIED_FIELDS = 32
_QUALIFIERS = re.compile(r"(?:\.[A-Za-z][\w-]*){1,2}$")
_PART = re.compile(
    r"(?:jpeg|png|seg|segmentation|instance|semantic|gt)?[-_ ]?"
    r"(?:image|img|rgb|color|frame|mask|label|lbl|annotation|ann|gt|ground[-_ ]?truth|depth|trimap|seg|segmentation"
    r"|class|object|caption|text|txt|transcript|wav|audio|xml|json|input|target)s?",
    re.IGNORECASE,
)
# Folders with these words more often hold versions of the same pictures than classes.
_VERSION = re.compile(
    r"(?i)(?<![a-z])(clean|nois[ey]|[lh][rq]|low|high|blur|sharp|left|right|before|after|source|original)(?![a-z])"
)
_COUNTER = re.compile(r"[A-Za-z]*[-_ ]?\d+")
_ENDING = re.compile(r"(?:[-_][A-Za-z][A-Za-z0-9]*)+$")
_MOST_PARTS = 8
_ENOUGH_SIZES = 32


@dataclasses.dataclass(eq=False, slots=True)
class Piece:
    """One file of a sample. Pieces with the same folder and stem make one, so joining them means changing those."""

    folder: str
    stem: str
    field: str
    file: ListedFile

    @classmethod
    def of(cls, file: ListedFile, root: str) -> "Piece":
        folder, _, name = file.path_in_split(root).rpartition("/")
        stem, dot, field = name.rpartition(".")
        if not (stem and dot and field):
            stem, field = name, _NO_EXTENSION
        return cls(sys.intern(folder), stem, sys.intern(field), file)

    @property
    def key(self) -> str:
        """A key ends at the first dot, so dots are percent-encoded, and `unquote` recovers the name."""
        key = self.stem.replace("%", "%25").replace(".", "%2E")
        key = f"{self.folder.replace('%', '%25')}/{key}" if self.folder else key
        return "%5F" + key[1:] if key.startswith("__") else key  # webdataset skips names that begin like `__meta__`.


def _cuts(piece: Piece) -> Iterator[tuple[str, str]]:
    """The other ways to cut its name into a stem and a field, with the longer field first."""
    qualifiers = _QUALIFIERS.search(piece.stem, 1) if "." in piece.stem else None
    for dot in re.finditer(r"\.", qualifiers[0]) if qualifiers else ():
        cut = len(piece.stem) - len(dot.string) + dot.start()
        yield piece.stem[:cut], f"{piece.stem[cut + 1 :]}.{piece.field}"


def join_qualified(search: Search, pieces: Sequence[Piece]) -> None:
    """Join `a.normalized.txt` to `a.wav`, and `a.left.png` to `a.right.png`.

    An ending is a field if nine in ten of the files that have it get a partner that way. Other dots, as in `22.05.jpg`
    or `J.Smith.jpg`, belong to the key.
    """
    candidates = [(piece, cuts) for piece in pieces if (cuts := list(_cuts(piece)))]
    if not candidates:
        return
    plain: dict[tuple[str, str], set[str]] = defaultdict(set)  # the fields of each stem before any cut
    for piece in pieces:
        plain[piece.folder, piece.stem].add(piece.field)
    options = [(piece, stem, field) for piece, cuts in candidates for stem, field in cuts]
    counts = Counter(field for _, _, field in options)
    longer: dict[tuple[str, str], set[str]] = defaultdict(set)  # the stems that would be cut to each stem
    for piece, stem, field in options:
        if counts[field] > 1:
            longer[piece.folder, stem].add(piece.stem)
    partnered: Counter[str] = Counter()
    for piece, stem, field in options:
        beside = plain.get((piece.folder, stem), set())
        # A partner with the same extension, or with an ending of its own, counts only if the ending recurs.
        recurs = counts[field] > 1 and (beside or len(longer[piece.folder, stem]) > 1)
        partnered[field] += bool(beside - {piece.field} or recurs)
    fields = {field for field, count in counts.items() if partnered[field] >= 0.9 * count}
    if len(fields) > _MOST_QUALIFIED_FIELDS:
        return
    may_doubt = search.choices.read_as is None
    for piece, cuts in candidates:
        if cut := next((cut for cut in cuts if cut[1] in fields), None):
            if may_doubt and piece.field in plain.get((piece.folder, cut[0]), ()):
                message = (
                    f"It may belong to {cut[0]}.{piece.field}, or be a sample of its own. If it is one, replace the "
                    "first dot of such names with an underscore. If not, pass --read-as files."
                )
                search.doubt(piece.file.entry.url, message, "make one sample of them too", "ambiguous")
                may_doubt = False
            piece.stem, piece.field = cut


def is_part_name(folder: str) -> bool:
    """Whether it is a usual name for one of several parallel folders, such as `images` or `masks`."""
    return bool(_PART.fullmatch(folder))


@dataclasses.dataclass
class _Part:
    """The files in what may be one of several parallel folders."""

    sizes: dict[tuple[str, str], int] = dataclasses.field(default_factory=dict)  # by folder and stem, once joined
    fields: set[str] = dataclasses.field(default_factory=set)
    endings: set[str] = dataclasses.field(default_factory=set)  # such as `_mask`, which are cut off its stems

    @property
    def kinds(self) -> set[str]:
        return {MEDIA.get(each.rpartition(".")[2], each) for each in self.fields}

    def cut(self, stem: str) -> tuple[str, str]:
        ending = max(filter(stem.endswith, self.endings), key=len, default="") if self.endings else ""
        return stem.removesuffix(ending), ending


def join_parallel(search: Search, pieces: Sequence[Piece], root: str) -> list[str]:
    """Join the files of parallel folders, such as images/ and labels/, and return the names of those folders."""
    read_as = search.choices.read_as
    by_folder: dict[str, list[Piece]] = defaultdict(list)
    for piece in pieces:
        by_folder[piece.folder].append(piece)
    top = shared_depth(filter(None, by_folder))
    doubt = unmatched = ""
    for depth, cut_endings in itertools.product((top, -1, top + 1), (False, True)):
        if not (parts := _parts_at(depth, by_folder, cut_endings)):
            continue
        holders = Counter(sample for part in parts.values() for sample in part.sizes)
        matched = {name: statistics.fmean(holders[each] > 1 for each in part.sizes) for name, part in parts.items()}
        names, are_named_so = " and ".join(parts), all(map(is_part_name, parts))
        # Folders that have no kind of file in common cannot be classes.
        is_plain = (are_named_so and not read_as) or not set.intersection(*(part.kinds for part in parts.values()))
        # Only some samples may have a mask, but then nearly every mask has a sample.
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
        search.doubt(root, doubt or unmatched, "make a sample of each file too", "ambiguous")
    return []


def _without(folder: str, depth: int) -> tuple[str, str] | None:
    """The name at a depth of the path, which may count from the end, and the path without that name."""
    names = folder.split("/") if folder else []
    return (names.pop(depth), "/".join(names)) if -len(names) <= depth < len(names) else None


def _parts_at(depth: int, by_folder: dict[str, list[Piece]], cut_endings: bool) -> dict[str, _Part]:
    """The folders at a depth, or nothing if they are too few or too many, or have no endings to be cut."""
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
        part.sizes |= {(rest, part.cut(piece.stem)[0]): piece.file.entry.size for piece in by_folder[folder]}
        part.fields.update(piece.field.lower() for piece in by_folder[folder])
    return parts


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
