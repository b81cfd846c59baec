"""Grouping a tar's members into samples, by WebDataset's rule: the key ends at the first dot of the base name."""

import dataclasses
import enum
import itertools
import operator
import posixpath
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardtool.core import limits
from shardtool.core.runs import Indices, numbers_in_runs, running_totals
from shardtool.core.samples import KEY, decode_name
from shardtool.formats.tar.headers import (
    BLOCK,
    BOUNDARY,
    FILE,
    HARD_LINK,
    SYMBOLIC_LINK,
    Member,
    PlainMembers,
    ReadAt,
    members,
    members_in_bulk,
    show,
)

BadSample = Callable[[str, str], None]  # takes the place and the reason

_METADATA = re.compile(rb"__[^/]*__(/|$)|(.*/)?__MACOSX/", re.DOTALL)
_NOTICE = re.compile(rb"(^|/)([A-Z_]+|(?i:readme|licen[cs]e))$|(^|/)\.[^./]")  # or a file of a hidden folder
_KEY_AND_FIELD = re.compile(rb"\0((?:[^\0]*/|)[^\0./]+)\.([^\0/]*)")  # of a name that follows a zero byte
_LONGEST_LINK_CHAIN = 40
_SKETCH_SIZE = 32
_PART_MEMBERS = 2**19  # about 50 MB while they are listed


class Oddity(enum.Enum):
    """Things that other readers get wrong, each with a message for its count and with what `reshard` does."""

    SCATTERED = (
        "A sample's files lie apart ({:,} times), and webdataset would take them for separate samples.",
        "reshard regroups them.",
    )
    JOINED = "It is several tars joined together, and webdataset would stop after the first.", "reshard reads all."
    HIDDEN = "It holds hidden files such as macOS adds ({:,} of them).", "reshard leaves them out."
    LINK = "It holds links ({:,} of them), which webdataset would skip.", "reshard gives each its target's bytes."
    NO_EXTENSION = (
        "It holds files without an extension ({:,} of them), which belong to no sample. If they are data, unpack the "
        "tar and reshard the folder.",
        "leave them out",
    )


@dataclasses.dataclass
class TarContents:
    """Where every sample lies. Arrays, not objects, since one tar may hold millions."""

    field_names: list[str]
    keys: NDArray[np.uint8]
    run_hashes: NDArray[np.uint64]  # of the key of each run of neighbours
    linked_names: dict[int, bytes]  # by header offset: members whose data is another member's
    key_starts: Indices  # by sample, and one more
    first_member: Indices  # by sample, and one more
    fields: Indices  # this and the rest by member
    headers: Indices
    offsets: Indices
    sizes: Indices
    _: dataclasses.KW_ONLY
    is_last: bool = False  # of the tar's parts
    ignored: int = 0
    gaps: list[int] = dataclasses.field(default_factory=list)  # the numbers that its bad samples had
    oddities: Counter[Oddity] = dataclasses.field(default_factory=Counter)
    key_sketch: list[int] = dataclasses.field(default_factory=list)  # the smallest hashes of keys

    def __len__(self) -> int:
        return len(self.first_member) - 1

    def key(self, sample: int) -> bytes:
        return self.keys[self.key_starts[sample] : self.key_starts[sample + 1]].tobytes()

    def owners(self) -> Indices:
        """The sample of each member."""
        return np.repeat(np.arange(len(self)), np.diff(self.first_member))

    def select(self, samples: Indices, chosen: Indices, counts: Indices) -> None:
        """Keep the keys of `samples`, giving each its next `counts` of the `chosen` members."""
        lengths = np.diff(self.key_starts)[samples]
        self.keys, self.key_starts = (
            self.keys[numbers_in_runs(self.key_starts[samples], lengths)],
            running_totals(lengths),
        )
        self.first_member = running_totals(counts)
        self.fields, self.headers = self.fields[chosen], self.headers[chosen]
        self.offsets, self.sizes = self.offsets[chosen], self.sizes[chosen]

    def keep(self, wanted: NDArray[np.bool_], *, even_if_empty: bool = False) -> None:
        """Keep the `wanted` members, and the samples that still have any."""
        counts = np.bincount(self.owners()[wanted], minlength=len(self))
        samples = np.arange(len(self)) if even_if_empty else np.flatnonzero(counts)
        self.select(samples, np.flatnonzero(wanted), counts[samples])

    def byte_ranges(self) -> tuple[Indices, Indices, NDArray[np.bool_]]:
        """Each sample's start and length, and whether that one range is all of it."""
        stops = self.offsets + self.sizes + -self.sizes % BLOCK
        follows = np.ones(len(stops), np.bool_)
        follows[1:] = self.headers[1:] == stops[:-1]
        firsts = self.first_member[:-1]
        follows[firsts] = True
        lengths = stops - self.headers
        if self.linked_names:
            linked = np.isin(self.headers, list(self.linked_names))
            follows &= ~linked
            lengths[linked] = self.sizes[linked] + 2 * BLOCK
        return self.headers[firsts], np.add.reduceat(lengths, firsts), np.logical_and.reduceat(follows, firsts)


def split_name(name: bytes) -> tuple[bytes, bytes] | None:
    """Key and field, or None for a file that belongs to no sample."""
    base = name.rfind(b"/") + 1
    dot = name.find(b".", base)
    if dot <= base or (b"__" in name and _METADATA.match(name)):
        return None
    return name[:dot], name[dot + 1 :]


def is_unclaimed(name: bytes, size: int) -> bool:
    """Whether a file may be data, although it belongs to no sample."""
    return bool(size) and not (split_name(name) or _METADATA.match(name) or _NOTICE.search(name))


def field_name(field: bytes) -> str:
    return decode_name(field).lower()


def list_samples(read_at: ReadAt, total: int, bad_sample: BadSample) -> TarContents:
    """Raises Damaged if the file is damaged. Tells `bad_sample` of each sample that it leaves out."""
    (listing,) = _list_runs(read_at, total, total)
    return _settled(listing, read_at, total, bad_sample)


def list_in_parts(read_at: ReadAt, total: int, bad_sample: BadSample) -> Iterator[TarContents]:
    """The same samples, in far less memory if there are millions. The whole file is checked before the first part."""
    parts = _list_runs(read_at, total, _PART_MEMBERS)
    first = next(parts)
    if first.is_last:
        yield _settled(first, read_at, total, bad_sample)
        return
    independent = _are_independent(itertools.chain([first], parts))
    del first, parts  # Otherwise they would stay in memory through the second scan.
    if independent:
        yield from _list_runs(read_at, total, _PART_MEMBERS)
    else:
        yield list_samples(read_at, total, bad_sample)


def _are_independent(parts: Iterator[TarContents]) -> bool:
    """Whether every run is a whole, sound sample, so that no part has to know of another."""
    hashes = array("Q")
    for part in parts:
        if part.linked_names or _faults(part, []):
            return False
        hashes.frombytes(part.run_hashes.tobytes())
    ascending = np.asarray(hashes)
    ascending.sort()
    return not (ascending[1:] == ascending[:-1]).any()


def _settled(listing: TarContents, read_at: ReadAt, total: int, bad_sample: BadSample) -> TarContents:
    ascending = np.sort(listing.run_hashes)
    listing.key_sketch = [*listing.run_hashes[:1].tolist(), *ascending[:_SKETCH_SIZE].tolist()]
    if repeats := int((ascending[1:] == ascending[:-1]).sum()):
        listing.oddities[Oddity.SCATTERED] = repeats
        _join_scattered(listing)
    dangling = _resolve_links(listing, read_at, total) if listing.linked_names else []
    if faults := _faults(listing, dangling):
        for sample, reason in sorted(faults.items()):
            bad_sample(f"sample {show(listing.key(sample))}", reason)
        listing.gaps = sorted(faults)
        listing.keep(~np.isin(listing.owners(), listing.gaps))
    return listing


def _list_runs(read_at: ReadAt, total: int, part_members: int) -> Iterator[TarContents]:
    """List the tar in parts, taking each run of neighbours with one key for a sample.

    The last part has the counts of ignored members and of oddities.
    """
    runs = _Runs(part_members)
    for each in members_in_bulk(read_at, total):
        if isinstance(each, PlainMembers) and runs.added_at_once(each):
            continue
        for member in each if isinstance(each, PlainMembers) else [each]:
            if full_part := runs.add(member):
                yield full_part
    yield dataclasses.replace(runs.part(), is_last=True, ignored=runs.ignored, oddities=runs.oddities)


class _FieldNumbers(dict[bytes, int]):
    """By a field's spelling in the tar. Spellings that differ only in case share a number."""

    def __init__(self) -> None:
        self.by_name: dict[str, int] = {}

    def __missing__(self, field: bytes) -> int:
        return self.setdefault(field, self.by_name.setdefault(field_name(field), len(self.by_name)))


class _Runs:
    """Collects members into a `TarContents`."""

    def __init__(self, part_members: int) -> None:
        self.ignored = 0
        self.oddities: Counter[Oddity] = Counter()
        self._part_members = part_members
        self._numbers = _FieldNumbers()
        self._linked_names: dict[int, bytes] = {}
        self._archive = 0
        self._last_key: bytes | None = None
        self._begin_part()

    def _begin_part(self) -> None:
        self._keys, self._hashes = bytearray(), array("Q")
        self._key_lengths, self._first_member = array("q"), array("q")
        self._fields, self._headers, self._offsets, self._sizes = array("q"), array("q"), array("q"), array("q")

    def part(self) -> TarContents:
        """What was added since the last part."""
        self._first_member.append(len(self._fields))
        columns = map(np.asarray, (self._first_member, self._fields, self._headers, self._offsets, self._sizes))
        keys, key_starts = np.frombuffer(self._keys, np.uint8), running_totals(np.asarray(self._key_lengths))
        names, hashes = list(self._numbers.by_name), np.asarray(self._hashes)
        self._begin_part()
        return TarContents(names, keys, hashes, self._linked_names, key_starts, *columns)

    def add(self, member: Member) -> TarContents | None:
        """Returns the part that was full, if this member begins another."""
        kind, name, _, header, offset, size = member
        if kind == BOUNDARY:
            self._archive, self._last_key = self._archive + 1, None
            self.oddities[Oddity.JOINED] += 1
            return None
        parts = split_name(name)
        if parts is None or (kind != FILE and kind not in (HARD_LINK, SYMBOLIC_LINK)):
            self.ignored += 1
            if kind == FILE and name.rpartition(b"/")[2].startswith(b"."):
                self.oddities[Oddity.HIDDEN] += 1
            elif kind == FILE and is_unclaimed(name, size):
                self.oddities[Oddity.NO_EXTENSION] += 1
            return None
        (key, field), full_part = parts, None
        if kind != FILE:
            self._linked_names[header] = name
        if key != self._last_key:
            full_part = self.part() if len(self._fields) >= self._part_members else None
            self._last_key = key
            self._keys += key
            self._key_lengths.append(len(key))
            self._first_member.append(len(self._fields))
            self._hashes.append(xxh3_64_intdigest(key, self._archive))
        self._fields.append(self._numbers[field])
        self._headers.append(header)
        self._offsets.append(offset)
        self._sizes.append(size)
        return full_part

    def added_at_once(self, plain: PlainMembers) -> bool:
        """Does what `add` would do for each, without a loop in Python, if all of them belong to samples."""
        names = b"\0".join(plain.names)
        if len(self._fields) + len(plain.names) > self._part_members:
            return False
        if b"__" in names and any(map(_METADATA.match, plain.names)):
            return False
        pieces = _KEY_AND_FIELD.split(b"\0" + names)
        keys, fields = pieces[1::3], pieces[2::3]
        if len(keys) != len(plain.names) or any(pieces[::3]):
            return False
        is_first = bytes(map(operator.ne, keys, [self._last_key, *keys]))
        new_keys = list(itertools.compress(keys, is_first))
        self._last_key = keys[-1]
        self._keys += b"".join(new_keys)
        self._key_lengths.fromlist(list(map(len, new_keys)))
        self._first_member.frombytes((np.flatnonzero(np.frombuffer(is_first, np.bool_)) + len(self._fields)).tobytes())
        self._hashes.fromlist(list(map(xxh3_64_intdigest, new_keys, itertools.repeat(self._archive))))
        self._fields.fromlist(list(map(self._numbers.__getitem__, fields)))
        self._headers.frombytes(plain.headers.tobytes())
        self._offsets.frombytes((plain.headers + BLOCK).tobytes())
        self._sizes.frombytes(plain.sizes.tobytes())
        return True


def _join_scattered(listing: TarContents) -> None:
    """Join runs that have the same key. Plain `tar cf` writes a sample's files wherever the folder lists them."""
    _, first_runs, distinct = np.unique(listing.run_hashes, return_index=True, return_inverse=True)
    leaders = first_runs[distinct]
    for run in np.flatnonzero(leaders != np.arange(len(leaders))).tolist():
        if listing.key(run) != listing.key(leaders[run]):  # equal hashes alone prove nothing
            leaders[run] = run
    owners = leaders[listing.owners()]
    samples, counts = np.unique(owners, return_counts=True)
    listing.select(samples, np.argsort(owners, kind="stable"), counts)


def _resolve_links(listing: TarContents, read_at: ReadAt, total: int) -> list[int]:
    """Point each link at its target's bytes, since the two may land in different shards. Returns dangling links."""
    targets: dict[tuple[int, bytes], tuple[int, bytes] | tuple[int, int]] = {}
    links = {}
    archive = 0
    for kind, name, link, header, offset, size in members(read_at, total):
        archive += kind == BOUNDARY
        path = archive, posixpath.normpath(name)
        if kind == FILE:
            targets[path] = offset, size
        elif kind in (HARD_LINK, SYMBOLIC_LINK):
            folder = posixpath.dirname(name) if kind == SYMBOLIC_LINK else b""
            target = archive, posixpath.normpath(posixpath.join(folder, link))
            links[header] = targets[path] = targets.get(target, target)
    dangling = []
    for member in np.flatnonzero(np.isin(listing.headers, list(listing.linked_names))).tolist():
        first, second = links[int(listing.headers[member])]
        for _ in range(_LONGEST_LINK_CHAIN):
            if isinstance(second, bytes):
                first, second = targets.get((first, second), (first, second))
        if isinstance(second, bytes):
            dangling.append(member)
        else:
            listing.oddities[Oddity.LINK] += 1
            listing.offsets[member], listing.sizes[member] = first, second
    return dangling


def _faults(listing: TarContents, dangling: list[int]) -> dict[int, str]:
    """Why each bad sample is bad."""
    if not len(listing):
        return {}
    owners, width = listing.owners(), len(listing.field_names)
    pairs = np.sort(owners * width + listing.fields)
    repeats = pairs[1:][pairs[1:] == pairs[:-1]].tolist()
    if KEY in listing.field_names:
        repeats += pairs[pairs % width == listing.field_names.index(KEY)].tolist()
    reasons = {}
    for member in dangling:
        link = show(listing.linked_names[int(listing.headers[member])])
        reasons[int(owners[member])] = f"{link} is a link to a file outside the tar (pack with `tar --dereference`)"
    for pair in repeats:
        name = listing.key(pair // width) + b"." + listing.field_names[pair % width].encode(errors="surrogateescape")
        reasons[pair // width] = f"{show(name)} is there twice (case is ignored)"
    for sample in np.flatnonzero(listing.byte_ranges()[1] > limits.SAMPLE_BYTES).tolist():
        reasons[sample] = f"it is over the limit of {limits.SAMPLE_BYTES:,} bytes"
    return reasons
