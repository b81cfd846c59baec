"""WebDataset tars. A sample is held as the raw bytes of its members, headers included."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh3_64_intdigest

from shardtool.core import arrays
from shardtool.core.runs import Indices, running_totals
from shardtool.core.samples import printable
from shardtool.formats.base import BATCH_BYTES, RECEIPT_BYTES, Description, Findings, Seekable, ShardSchema, Write
from shardtool.formats.labels import LABEL, add_labels
from shardtool.formats.opening import OpenFile
from shardtool.formats.tar.building import rebuilt_member, unique_variant, with_key
from shardtool.formats.tar.headers import BLOCK, END_OF_ARCHIVE, ReadAt, members
from shardtool.formats.tar.samples import Oddity, TarContents, list_in_parts, list_samples
from shardtool.storage.backend import PIECE_BYTES

if TYPE_CHECKING:
    import pyarrow as pa

INLINE = -1  # the offset of a sample whose bytes are in the batch
_REFERENCE_BYTES = 64
_RECENT_KEYS = 200_000


def offsets_bytes(samples: int, member_count: int, key_bytes: int) -> int:
    return RECEIPT_BYTES + 16 * samples + 24 * member_count + key_bytes


def batch_of(
    keys: pa.Array, data: pa.Array, counts: Indices, offsets: Indices | None = None, lengths: Indices | None = None
) -> pa.RecordBatch:
    """Samples with a real offset have no data here: they are that range of their source."""
    return arrays.record_batch(
        {
            "key": keys,
            "data": data,
            "members": arrays.from_numpy(counts),
            "offset": arrays.from_numpy(np.full(len(keys), INLINE) if offsets is None else offsets),
            "length": arrays.from_numpy(np.diff(arrays.value_offsets(data)) if lengths is None else lengths),
        }
    )


def _reader(source: OpenFile) -> ReadAt:
    return functools.partial(os.pread, source.seekable().fileno())


def _listings(source: OpenFile, findings: Findings, *, in_parts: bool = False) -> Iterator[TarContents]:
    read_at, total = _reader(source), source.size()

    def reporting_read(count: int, offset: int) -> bytes:
        source.reached(offset / total)
        return read_at(count, offset)

    arguments = reporting_read, total, functools.partial(findings.bad_sample, source.file)
    for listing in list_in_parts(*arguments) if in_parts else [list_samples(*arguments)]:
        _note(listing, source, findings)
        yield listing


def _note(listing: TarContents, source: OpenFile, findings: Findings) -> None:
    findings.gaps += listing.gaps
    if listing.ignored:
        findings.ignore("tar members that are not samples", listing.ignored)
    for oddity, count in listing.oddities.items():
        message, outcome = oddity.value
        if oddity is Oddity.NO_EXTENSION:
            findings.doubt(source.file, message.format(count), outcome, "left-out")
        else:
            findings.note(source.file, message.format(count), outcome)
    counts = np.bincount(listing.fields, minlength=len(listing.field_names)).tolist()
    sizes = np.bincount(listing.fields, listing.sizes, len(listing.field_names)).tolist()
    for name, count, size in zip(listing.field_names, counts, sizes, strict=True):
        if count:
            findings.count_field(printable(name), count, int(size))


def _count_labels(listing: TarContents, source: OpenFile, findings: Findings) -> None:
    if LABEL in listing.field_names:
        own = np.flatnonzero(listing.fields == listing.field_names.index(LABEL))
        labels = map(_reader(source), listing.sizes[own].clip(max=BLOCK).tolist(), listing.offsets[own].tolist())
        add_labels(findings.labels, LABEL, Counter(labels) + Counter({b"": len(listing) - len(own)}))


def describe(source: OpenFile, findings: Findings) -> Description:
    (listing,) = _listings(source, findings)
    _count_labels(listing, source, findings)
    size = source.size() + offsets_bytes(len(listing), len(listing.fields), len(listing.keys))
    return Description(len(listing), size, key_sketch=listing.key_sketch)


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    for listing in filter(len, _listings(source, findings, in_parts=True)):
        _count_labels(listing, source, findings)
        yield from _batches(source, listing)


def _batches(source: OpenFile, listing: TarContents) -> Iterator[pa.RecordBatch]:
    read_at = _reader(source)
    starts, lengths, contiguous = listing.byte_ranges()
    referenced = contiguous & (source.reading.references and source.in_place)
    keys, counts = arrays.binary(listing.key_starts, listing.keys.data), np.diff(listing.first_member)
    for part in arrays.slices_by_size(np.where(referenced, _REFERENCE_BYTES, lengths), BATCH_BYTES):
        if referenced[part].all():
            data = arrays.binary(np.zeros(len(starts[part]) + 1, np.int64), b"")
        elif (
            contiguous[part].all()
            and not referenced[part].any()
            and (np.diff(starts[part]) == lengths[part][:-1]).all()
        ):
            data = arrays.binary(
                running_totals(lengths[part]), read_at(int(lengths[part].sum()), int(starts[part.start]))
            )
        else:
            data = arrays.from_bytes(
                [b"" if referenced[n] else _assemble(listing, n, source) for n in range(part.start, part.stop)]
            )
        sizes = np.where(referenced[part], lengths[part], np.diff(arrays.value_offsets(data)))
        yield batch_of(keys[part], data, counts[part], np.where(referenced[part], starts[part], INLINE), sizes)


def _assemble(listing: TarContents, sample: int, source: OpenFile) -> bytes:
    """The slow path, for members that lie apart or are links."""
    read_at = _reader(source)
    parts = []
    for member in range(listing.first_member[sample], listing.first_member[sample + 1]):
        header, offset, size = (int(column[member]) for column in (listing.headers, listing.offsets, listing.sizes))
        if name := listing.linked_names.get(header):
            link = next(members(lambda count, at, base=header: read_at(count, base + at), source.size() - header))  # type: ignore[misc]
            parts.append(rebuilt_member(read_at(link[4], header), name, read_at(size, offset)))
        else:
            parts.append(read_at(offset + size + -size % BLOCK - header, header))
    return b"".join(parts)


def make_seekable(source: OpenFile, write: Write) -> Seekable:
    (listing,) = _listings(source, Findings())
    columns = source.reading.columns
    if columns is not None:
        listing.keep(np.array([name in columns for name in listing.field_names])[listing.fields], even_if_empty=True)
        _copy(source, write, listing.offsets.tolist(), listing.sizes.tolist())
        listing.offsets = running_totals(listing.sizes)[:-1]
    elif source.file.compression:
        _copy(source, write, [0], [source.size()])
    offsets = {
        "samples": np.stack([listing.first_member, listing.key_starts], axis=1),
        "members": np.stack([listing.fields, listing.offsets, listing.offsets + listing.sizes], axis=1),
        "keys": listing.keys,
    }
    names = [name.encode(errors="surrogateescape") for name in listing.field_names]
    return Seekable(len(listing), columns is not None or bool(source.file.compression), offsets, names)


def _copy(source: OpenFile, write: Write, offsets: Sequence[int], sizes: Sequence[int]) -> None:
    read_at = _reader(source)
    pending = bytearray()
    for offset, size in zip(offsets, sizes, strict=True):
        for start in range(offset, offset + size, PIECE_BYTES):
            pending += read_at(min(PIECE_BYTES, offset + size - start), start)
            if len(pending) >= PIECE_BYTES:
                write(pending)
                pending = bytearray()
    write(pending)


class _SeenKeys:
    """Hashes of keys. Old ones move from a set to a sorted array, which takes a tenth of the memory."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._old = np.empty(0, np.uint64)

    def add_if_all_new(self, keys: list[bytes]) -> bool:
        hashes = set(map(xxh3_64_intdigest, keys))
        if len(hashes) < len(keys) or not self._recent.isdisjoint(hashes):
            return False
        if len(self._old):
            probes = np.fromiter(hashes, np.uint64, len(hashes))
            if (self._old.take(np.searchsorted(self._old, probes), mode="clip") == probes).any():
                return False
        self._recent |= hashes
        if len(self._recent) > _RECENT_KEYS:
            self._old = np.concatenate([self._old, np.sort(np.fromiter(self._recent, np.uint64))])
            self._old.sort(kind="stable")
            self._recent = set()
        return True


class Writer:
    def __init__(self, write: Write, shard: ShardSchema, findings: Findings) -> None:
        self._write = write
        self._findings = findings
        self._seen = _SeenKeys()
        self._samples = self._members = self._key_bytes = self._bytes = 0

    def write(self, batch: pa.RecordBatch) -> None:
        keys = batch["key"].to_pylist()
        data = arrays.value_bytes(batch["data"])
        if not self._seen.add_if_all_new(keys):
            # Neighbours with one key would be read back as one sample.
            samples = batch["data"].to_pylist()
            for row, key in enumerate(keys):
                number = self._samples + row
                while not self._seen.add_if_all_new([keys[row]]):
                    keys[row], number = unique_variant(key, number), number + 1
                if keys[row] != key:
                    samples[row] = with_key(samples[row], key, keys[row])
                    self._findings.renamed_keys += 1
            data = memoryview(b"".join(samples))
        self._write(data)
        self._samples += len(keys)
        self._members += int(arrays.to_numpy(batch["members"]).sum())
        self._key_bytes += sum(map(len, keys))
        self._bytes += len(data)

    def close(self) -> int:
        self._write(END_OF_ARCHIVE)
        return self._bytes + len(END_OF_ARCHIVE) + offsets_bytes(self._samples, self._members, self._key_bytes)
