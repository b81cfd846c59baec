"""Grouping loose files into samples."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardtool.formats.base import LEAST_BUNDLED_BYTES, DataFile, LooseSample, Problem, batched
from shardtool.storage import Entry

_NO_EXTENSION = "bin"
_MOST_QUALIFIED_FIELDS = 32
_QUALIFIERS = re.compile(r"(?:\.[A-Za-z][\w-]*){1,2}$")


@dataclass(slots=True)
class Piece:
    """One file of a sample. Files with the same folder and stem make one."""

    folder: str
    stem: str
    field: str
    entry: Entry

    @classmethod
    def at(cls, path: str, entry: Entry) -> "Piece":
        folder, _, name = path.rpartition("/")
        stem, dot, field = name.rpartition(".")
        if not (stem and dot and field):
            stem, field = name, _NO_EXTENSION
        return cls(sys.intern(folder), stem, sys.intern(field), entry)

    @property
    def key(self) -> str:
        """A key ends at the first dot, so dots are percent-encoded, and `unquote` recovers the name."""
        key = self.stem.replace("%", "%25").replace(".", "%2E")
        key = f"{self.folder.replace('%', '%25')}/{key}" if self.folder else key
        return "%5F" + key[1:] if key.startswith("__") else key  # webdataset skips names that begin like `__meta__`


def _cuts(piece: Piece) -> Iterator[tuple[str, str]]:
    """The stems and fields that its name may also stand for, the longer field first."""
    qualifiers = _QUALIFIERS.search(piece.stem, 1) if "." in piece.stem else None
    for dot in re.finditer(r"\.", qualifiers[0]) if qualifiers else ():
        cut = len(piece.stem) - len(dot.string) + dot.start()
        yield piece.stem[:cut], f"{piece.stem[cut + 1 :]}.{piece.field}"


def join_qualified(pieces: Sequence[Piece], *, is_settled: bool) -> Iterator[Problem]:
    """Makes `a.normalized.txt` a field of the sample `a.wav`, and `a.left.png` one with `a.right.png`.

    Other dots, as in `22.05.jpg` or `J.Smith.jpg`, belong to the key: such an ending does not recur beside other files.
    """
    candidates = [(piece, cuts) for piece in pieces if (cuts := list(_cuts(piece)))]
    if not candidates:
        return
    plain: dict[tuple[str, str], set[str]] = defaultdict(set)
    for piece in pieces:
        plain[piece.folder, piece.stem].add(piece.field)
    counts = Counter(field for _, cuts in candidates for _, field in cuts)
    qualified: dict[tuple[str, str], set[str]] = defaultdict(set)  # by the last word, so that twins count once
    for piece, cuts in candidates:
        for stem, field in cuts:
            if counts[field] > 1:
                qualified[piece.folder, stem].add(piece.stem)
    accompanied: Counter[str] = Counter()
    for piece, cuts in candidates:
        for stem, field in cuts:
            beside = plain.get((piece.folder, stem), set())
            recurs = counts[field] > 1
            accompanied[field] += bool(
                beside - {piece.field} or (recurs and (beside or len(qualified[piece.folder, stem]) > 1))
            )
    fields = {field for field, count in counts.items() if accompanied[field] >= 0.9 * count}
    if len(fields) > _MOST_QUALIFIED_FIELDS:
        return
    copy = None
    for piece, cuts in candidates:
        if cut := next((cut for cut in cuts if cut[1] in fields), None):
            if copy is None and piece.field in plain.get((piece.folder, cut[0]), ()):
                copy = piece, f"{cut[0]}.{piece.field}"
            piece.stem, piece.field = cut
    if copy and not is_settled:
        message = (
            f"It may belong to {copy[1]}, or be a sample of its own. If it is one, replace the first dot of such names "
            "with an underscore. If not, pass --read-as files."
        )
        yield Problem.doubt(copy[0].entry.url, message, "make one sample of them too", "ambiguous")


def samples_of(pieces: Sequence[Piece]) -> dict[str, list[Piece]]:
    samples: dict[str, list[Piece]] = {}
    for piece in pieces:
        samples.setdefault(piece.key, []).append(piece)
    return samples


def uneven_fields(samples: Sequence[LooseSample]) -> Iterator[Problem]:
    def fields(sample: LooseSample) -> frozenset[str]:
        return frozenset([*(field.lower() for field, _ in sample.files), *([] if sample.label is None else ["cls"])])

    shapes = Counter(map(fields, samples))
    if len(shapes) > 1:
        usual, count = shapes.most_common(1)[0]
        odd = next(sample for sample in samples if fields(sample) != usual)
        message = (
            f"Its sample has the fields {', '.join(sorted(fields(odd)))}, but {count:,} of the {len(samples):,} have "
            f"{', '.join(sorted(usual))}. A batch needs the same fields in each, so even them out in a transform."
        )
        yield Problem.note(odd.files[0][1].url, message, "reshard keeps them as they are.", "mixed")


def bundles(samples: Sequence[LooseSample], root: str) -> list[DataFile]:
    return [
        DataFile(Entry(root, sum(map(_size, group))), "files", loose=tuple(group))
        for group in batched(samples, lambda sample: max(LEAST_BUNDLED_BYTES, _size(sample)))
    ]


def _size(sample: LooseSample) -> int:
    return sum(entry.size for _, entry in sample.files)
