"""Grouping a tar's members into samples, by WebDataset's rule: the key ends at the first dot of the base name."""

import dataclasses
import enum
import itertools
import posixpath
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardtool.core import limits
from shardtool.core.runs import Indices, running_totals, spans
from shardtool.core.samples import KEY, decode_name
from shardtool.formats.parsing.tar_headers import BLOCK, BOUNDARY, FILE, HARD_LINK, SYMBOLIC_LINK, ReadAt, members, show

BadSample = Callable[[str, str], None]  # takes the place and the reason

_METADATA = re.compile(rb"__[^/]*__(/|$)|(.*/)?__MACOSX/", re.DOTALL)
_LONGEST_LINK_CHAIN = 40
_SKETCH_SIZE = 32
_PART_MEMBERS = 2**19  # about 50 MB while they are listed


class Oddity(enum.Enum):
    """Things that other readers get wrong."""

    SCATTERED = enum.auto()
    JOINED = enum.auto()
    HIDDEN = enum.auto()
    LINK = enum.auto()


def split_name(name: bytes) -> tuple[bytes, bytes] | None:
    """Key and field, or None for a file that belongs to no sample."""
    base = name.rfind(b"/") + 1
    dot = name.find(b".", base)
    if dot <= base or (b"__" in name and _METADATA.match(name)):
        return None
    return name[:dot], name[dot + 1 :]


def field_name(field: bytes) -> str:
    return decode_name(field).lower()


@dataclasses.dataclass
class Listing:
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
        self.keys, self.key_starts = self.keys[spans(self.key_starts[samples], lengths)], running_totals(lengths)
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


def list_samples(read_at: ReadAt, total: int, bad_sample: BadSample) -> Listing:
    """Raises BrokenTar if the file is damaged. Tells `bad_sample` of each sample that it leaves out."""
    (listing,) = _list_runs(read_at, total, total)
    return _settled(listing, read_at, total, bad_sample)


def list_in_parts(read_at: ReadAt, total: int, bad_sample: BadSample) -> Iterator[Listing]:
    """The same samples, in far less memory if there are millions. The whole file is checked before the first part."""
    parts = _list_runs(read_at, total, _PART_MEMBERS)
    first = next(parts)
    if first.is_last:
        yield _settled(first, read_at, total, bad_sample)
        return
    independent = _are_independent(itertools.chain([first], parts))
    del first, parts  # or they would stay in memory through the second scan
    if independent:
        yield from _list_runs(read_at, total, _PART_MEMBERS)
    else:
        yield list_samples(read_at, total, bad_sample)


def _are_independent(parts: Iterator[Listing]) -> bool:
    """Whether every run is a whole, sound sample, so that no part has to know of another."""
    hashes = array("Q")
    for part in parts:
        if part.linked_names or _faults(part, []):
            return False
        hashes.frombytes(part.run_hashes.tobytes())
    ascending = np.asarray(hashes)
    ascending.sort()
    return not (ascending[1:] == ascending[:-1]).any()


def _settled(listing: Listing, read_at: ReadAt, total: int, bad_sample: BadSample) -> Listing:
    ascending = np.sort(listing.run_hashes)
    listing.key_sketch = [*listing.run_hashes[:1].tolist(), *ascending[:_SKETCH_SIZE].tolist()]
    if repeats := int((ascending[1:] == ascending[:-1]).sum()):
        listing.oddities[Oddity.SCATTERED] = repeats
        _join_scattered(listing)
    dangling = _resolve_links(listing, read_at, total) if listing.linked_names else []
    if faults := _faults(listing, dangling):
        for sample, reason in sorted(faults.items()):
            bad_sample(f"sample {show(listing.key(sample))}", reason)
        listing.keep(~np.isin(listing.owners(), list(faults)))
    return listing


def _list_runs(read_at: ReadAt, total: int, part_members: int) -> Iterator[Listing]:
    """Treats each run of neighbours with one key as a sample. The last part counts what is not a sample."""
    keys, key_starts, first_member, hashes = bytearray(), array("q", [0]), array("q"), array("Q")
    fields, headers, offsets, sizes = array("q"), array("q"), array("q"), array("q")
    numbers: dict[bytes, int] = {}
    names: dict[str, int] = {}
    linked_names: dict[int, bytes] = {}
    ignored = 0
    oddities: Counter[Oddity] = Counter()

    def part() -> Listing:
        first_member.append(len(fields))
        columns = map(np.asarray, (key_starts, first_member, fields, headers, offsets, sizes))
        return Listing(list(names), np.frombuffer(keys, np.uint8), np.asarray(hashes), linked_names, *columns)

    archive, last_key = 0, None
    for kind, name, _, header, offset, size in members(read_at, total):
        if kind == BOUNDARY:
            archive, last_key = archive + 1, None
            oddities[Oddity.JOINED] += 1
            continue
        parts = split_name(name)
        if parts is None or (kind != FILE and kind not in (HARD_LINK, SYMBOLIC_LINK)):
            ignored += 1
            if kind == FILE and name.rpartition(b"/")[2].startswith(b"."):
                oddities[Oddity.HIDDEN] += 1
            continue
        key, field = parts
        if kind != FILE:
            linked_names[header] = name
        if key != last_key:
            if len(fields) >= part_members:
                yield part()
                keys, key_starts, first_member, hashes = bytearray(), array("q", [0]), array("q"), array("Q")
                fields, headers, offsets, sizes = array("q"), array("q"), array("q"), array("q")
            last_key = key
            keys += key
            key_starts.append(len(keys))
            first_member.append(len(fields))
            hashes.append(xxh3_64_intdigest(key, archive))
        if field not in numbers:
            numbers[field] = names.setdefault(field_name(field), len(names))
        fields.append(numbers[field])
        headers.append(header)
        offsets.append(offset)
        sizes.append(size)
    yield dataclasses.replace(part(), is_last=True, ignored=ignored, oddities=oddities)


def _join_scattered(listing: Listing) -> None:
    """Plain `tar cf` writes a sample's files wherever the folder lists them."""
    _, first_runs, distinct = np.unique(listing.run_hashes, return_index=True, return_inverse=True)
    leaders = first_runs[distinct]
    for run in np.flatnonzero(leaders != np.arange(len(leaders))).tolist():
        if listing.key(run) != listing.key(leaders[run]):  # equal hashes alone prove nothing
            leaders[run] = run
    owners = leaders[listing.owners()]
    samples, counts = np.unique(owners, return_counts=True)
    listing.select(samples, np.argsort(owners, kind="stable"), counts)


def _resolve_links(listing: Listing, read_at: ReadAt, total: int) -> list[int]:
    """A link and its target may land in different shards, so each gets the bytes. Returns those with no target."""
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


def _faults(listing: Listing, dangling: list[int]) -> dict[int, str]:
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
