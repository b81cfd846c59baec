"""Parts: a plan's bulky results, beside its manifest. Each is made of pieces, so a node loads only its own."""

import itertools
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
import xxhash

from shardtool.core import urls
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices, running_totals
from shardtool.core.urls import Entry
from shardtool.documents.codec import Part, Readable, fingerprint
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest
from shardtool.documents.staged import StagedFolder

FOLDER = "plan-parts"
_INLINE_BYTES = 2**15
_CHECK_BYTES = 8
_REQUEST_BYTES = 2**24

Pieces = dict[tuple[str, int], bytes]  # as stored, by their part's hash and their number


def part_url(part: Part, manifest_url: str) -> str:
    """Another zlib may pack the same pieces otherwise, so the name depends on their sizes too."""
    return urls.join(urls.parent(manifest_url), FOLDER, f"{fingerprint([part.hash, part.sizes])}.part")


def _is_sound(stored: bytes) -> bool:
    return stored[:_CHECK_BYTES] == xxhash.xxh3_64_digest(stored[_CHECK_BYTES:])


class PartWriter:
    def __init__(self, pieces: Iterable[bytes] = ()) -> None:
        self.digest = xxhash.xxh3_128()
        self.stored: list[bytes] = []
        for piece in pieces:
            self.add(piece)

    def add(self, piece: bytes) -> None:
        self.digest.update(len(piece).to_bytes(8, "little") + piece)
        packed = zlib.compress(piece, 1)
        self.stored.append(xxhash.xxh3_64_digest(packed) + packed if piece else b"")


class Parts:
    """Finds pieces beside any of some manifests, and keeps them in memory."""

    def __init__(self, store: Readable | None = None, manifest_urls: Sequence[str] = ()) -> None:
        self._store, self._manifest_urls = store, manifest_urls
        self._pieces: Pieces = {}
        self._starts: dict[str, Indices] = {}

    def finish(self, writer: PartWriter) -> Part:
        """A small part goes into the manifest itself. Any other stays here until the manifest is written."""
        name, sizes = writer.digest.hexdigest(), list(map(len, writer.stored))
        self._pieces.update(((name, number), each) for number, each in enumerate(writer.stored))
        return Part(hash=name, sizes=sizes, data=b"".join(writer.stored) if sum(sizes) <= _INLINE_BYTES else b"")

    def piece(self, part: Part, number: int) -> bytes:
        return zlib.decompress(self.stored(part, number)[_CHECK_BYTES:]) if part.sizes[number] else b""

    def stored(self, part: Part, number: int) -> bytes:
        if part.sizes[number] and (part.hash, number) not in self._pieces:
            # Whoever has not said which pieces it needs goes on to the following ones.
            starts = self._starts_of(part)
            end = int(starts.searchsorted(starts[number] + _REQUEST_BYTES, side="right")) - 1
            self._load(part, range(number, max(number + 1, end)))
        return self._pieces.get((part.hash, number), b"")

    def load_share(self, manifest: Manifest, folder: StagedFolder, node: int) -> bytes:
        """Load a node's pieces, from the folder's copy where that has them. Returns such a copy."""
        copied = _copied(folder.parts_path(folder.identity(manifest), node))
        share: Pieces = {}
        for part, numbers in Holdings(manifest).pieces_of_node(node):
            names = [(part.hash, number) for number in numbers if part.sizes[number] and not part.data]
            self._pieces.update((name, copied[name]) for name in names if _is_sound(copied.get(name, b"")))
            missing = [name[1] for name in names if name not in self._pieces]
            for _, pairs in itertools.groupby(enumerate(missing), lambda pair: pair[1] - pair[0]):
                neighbours = [number for _, number in pairs]
                self._load(part, range(neighbours[0], neighbours[-1] + 1))
            share.update((name, self._pieces[name]) for name in names)
        return msgspec.msgpack.encode(share) if share else b""

    def _starts_of(self, part: Part) -> Indices:
        if part.hash not in self._starts:
            self._starts[part.hash] = running_totals(part.sizes)
        return self._starts[part.hash]

    def _load(self, part: Part, numbers: range) -> None:
        starts = self._starts_of(part)[numbers.start : numbers.stop + 1].tolist()
        if part.data:
            place, data = "The manifest", part.data[starts[0] : starts[-1]]
        else:
            store, entry = self._find(part)
            place, data = entry.url, store.read(entry, min(starts[0], entry.size), min(starts[-1], entry.size))
        for number, (start, stop) in zip(numbers, itertools.pairwise(starts), strict=True):
            stored = data[start - starts[0] : stop - starts[0]]
            if start < stop and not _is_sound(stored):
                raise BadInput(f"{place} is damaged. Restore it, or delete it and run the same `shardtool plan` again.")
            self._pieces[part.hash, number] = stored

    def _find(self, part: Part) -> tuple[Readable, Entry]:
        assert self._store
        places = dict.fromkeys(part_url(part, each) for each in self._manifest_urls)
        if entry := next(filter(None, map(self._store.stat, places)), None):
            return self._store, entry
        raise BadInput(
            f"{next(iter(places))} is missing, and {self._manifest_urls[0]} needs it. The folder {FOLDER} must be "
            "copied along with a manifest."
        )


def _copied(path: str) -> Pieces:
    try:
        return msgspec.msgpack.decode(Path(path).read_bytes(), type=Pieces)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return {}
