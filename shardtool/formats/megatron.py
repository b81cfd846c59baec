"""Megatron's tokens: a .bin file with the .idx that divides it into documents.

After its header, the .idx holds each sequence's length (int32), each sequence's place in the .bin (int64), the sequence
at which each document starts and the last one ends (int64), and for multimodal data each sequence's mode (int8).
fairseq writes only the first two of these.
"""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardtool.core import arrays, limits, urls
from shardtool.core.errors import Unreadable
from shardtool.core.runs import Indices
from shardtool.formats import ranges
from shardtool.formats.base import DataFile, Description, Findings
from shardtool.formats.compression import PACKED_HEAD_BYTES, unpacked_head
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables import reading
from shardtool.formats.tables.numpy_columns import lists_of
from shardtool.storage import Entry, Storage

MAGIC = b"MMIDIDX\0\0"
LAZY_MAGIC = b"TNTIDX\0\0"
_HEADER = struct.Struct("<9xQBQ")  # the version, the code of the type, and the number of sequences
_COUNT_BYTES = 8
_SEQUENCE_BYTES = 12
_PROBE_BYTES = 2**16
# Megatron, GPT-NeoX, fairseq and DeepSpeed disagree about 6, 7 and 8. The width of a token tells which is meant.
_TYPES = {
    1: ("uint8",),
    2: ("int8",),
    3: ("int16",),
    4: ("int32",),
    5: ("int64",),
    6: ("float64", "float32", "uint16"),
    7: ("float32", "float64"),
    8: ("uint16", "uint64"),
    9: ("uint32",),
    10: ("uint64",),
}
_FLOAT_OR_UINT32 = 7
# Tokens can begin with any bytes, so only the name tells whether they are compressed.
_COMPRESSIONS = {"": "", ".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2", ".lz4": "lz4"}
_OTHER_INDEXED = ("", ".tar", ".rec", ".tfrecord", ".tfrecords")

# Documents that lie end to end: the tokens at which each starts and the last one ends, and their other columns.
Documents = tuple[Indices, dict[str, pa.Array]]


class IdxFile:
    def __init__(self, index: OpenFile, tokens: OpenFile, findings: Findings) -> None:
        self._index, self._tokens, self._name = index, tokens, urls.name(index.file.name)
        self._findings = findings
        self.dtype = self._token_type(self._read_header())
        self.documents = self._count_documents()

    def _refuse(self, cause: str) -> NoReturn:
        raise Unreadable(self._tokens.file.name, f"its index {self._name} {cause}")

    def _doubt(self, cause: str, going_on: str) -> None:
        self._findings.doubt(self._tokens.file, f"{self._name} {cause}.", going_on)

    def _read_header(self) -> int:
        size, head = self._index.size(), self._index.read(0, _HEADER.size + _COUNT_BYTES)
        if head.startswith(LAZY_MAGIC):
            self._refuse("is of the old lazy or cached kind (write it again with --dataset-impl mmap)")
        if len(head) < _HEADER.size or not head.startswith(MAGIC):
            self._refuse("is cut short or damaged")
        version, code, sequences = _HEADER.unpack_from(head)
        if version != 1 or code not in _TYPES:
            self._refuse(f"has version {version} and type code {code}, but only version 1 and codes 1 to 10 are known")
        self._sequences: int = sequences
        self._is_fairseq = size == _HEADER.size + _SEQUENCE_BYTES * sequences
        self._marks = 0 if self._is_fairseq else int.from_bytes(head[_HEADER.size :], "little")
        self._lengths_at = _HEADER.size + (0 if self._is_fairseq else _COUNT_BYTES)
        self._places_at = self._lengths_at + 4 * self._sequences
        self._marks_at = self._places_at + 8 * self._sequences
        self._modes_at = self._marks_at + 8 * self._marks
        self.has_modes = size > self._modes_at
        if size not in (self._modes_at, self._modes_at + sequences):
            self._refuse(f"is cut short or damaged: it has {size:,} bytes, and its header implies {self._modes_at:,}")
        return int(code)

    def _read(self, table_at: int, dtype: str, start: int, stop: int) -> NDArray[Any]:
        width = np.dtype(dtype).itemsize
        return np.frombuffer(self._index.read(table_at + start * width, table_at + stop * width), dtype)

    def _token_type(self, code: int) -> np.dtype[Any]:
        count, size, candidates = self._sequences, self._tokens.size(), [np.dtype(name) for name in _TYPES[code]]
        lengths = self._read(self._lengths_at, "<i4", 0, min(count, _PROBE_BYTES // _SEQUENCE_BYTES))
        places = self._read(self._places_at, "<i8", 0, len(lengths))
        last_place = last_length = 0
        if count:
            last_place = int(self._read(self._places_at, "<i8", count - 1, count)[0])
            last_length = int(self._read(self._lengths_at, "<i4", count - 1, count)[0])
        before = int(lengths[:-1].sum(dtype=np.int64))
        candidates = [each for each in candidates if not count or places[-1] == before * each.itemsize] or candidates
        dtype = next((each for each in candidates if last_place + last_length * each.itemsize == size), None)
        if dtype is None:
            stop = last_place + last_length * candidates[0].itemsize
            cause = "it is cut short" if size < stop else "some tokens would be lost"
            self._refuse(f"describes {stop:,} bytes of its {size:,}, so {cause}, or the two do not belong together")
        return self._float_or_uint32() if code == _FLOAT_OR_UINT32 and dtype == np.float32 else dtype

    def _float_or_uint32(self) -> np.dtype[Any]:
        # As floats, the ids of a vocabulary would all be under 1e-38.
        values = np.frombuffer(self._tokens.read(0, _PROBE_BYTES), np.uint8)
        largest = values[: len(values) // 4 * 4].view("<u4").max(initial=0)
        dtype = np.dtype("uint32" if 0 < largest < 2**23 else "float32")
        # No token's id is as large as a float's bits, and no float of real data is as small as an id's.
        message = f"The type code in {self._name} means float32 to Megatron, and uint32 to DeepSpeed."
        self._findings.note(self._tokens.file, message, f"Its values show that it is {dtype}.")
        return dtype

    def _count_documents(self) -> int:
        if self._marks < 2:
            if self._sequences > 1 and not self._is_fairseq:
                self._doubt("marks no documents", "make each sequence a sample")
            return self._sequences
        unclosed = self._sequences - int(self._read(self._marks_at, "<i8", self._marks - 1, self._marks)[0])
        if unclosed > 0:
            self._doubt(f"leaves its last {unclosed:,} sequences outside any document", "join them into one more")
        return self._marks - 1 + (unclosed > 0)

    def _first_sequences(self, first: int, last: int) -> Indices:
        """The first sequence of each of these documents, and of the document after them."""
        if self._marks < 2:
            return np.arange(first, last + 1)
        marks: Indices = self._read(self._marks_at, "<i8", first, min(last + 1, self._marks))
        if last == self._marks:
            marks = np.append(marks, self._sequences)
        is_inside = marks.min() >= 0 and marks.max() <= self._sequences
        if not is_inside or (np.diff(marks) < 0).any() or (not first and marks[0]):
            self._refuse("is damaged, since its documents do not follow each other")
        if np.diff(marks).max() > limits.MEGATRON_SEQUENCES:
            self._refuse(f"has a document with more than the limit of {limits.MEGATRON_SEQUENCES:,} sequences")
        return marks

    def _token_bounds(self, start: int, stop: int) -> tuple[NDArray[np.int32], Indices]:
        """The lengths of these sequences, and the tokens at which each starts and the last one ends."""
        size, lengths = self._tokens.size(), self._read(self._lengths_at, "<i4", start, stop)
        # The place of the next sequence is checked too, so no gap can hide between two workers' shares.
        places = self._read(self._places_at, "<i8", start, min(stop + 1, self._sequences))
        if stop == self._sequences:
            places = np.append(places, size)
        is_inside = places.min() >= 0 and places.max() <= size and (start or not places[0])
        if not is_inside or (lengths < 0).any() or (np.diff(places) != lengths * np.int64(self.dtype.itemsize)).any():
            self._refuse("has sequences that overlap or leave gaps, so it is damaged or describes another file")
        return lengths, places // self.dtype.itemsize

    def read(self, first: int, last: int) -> Iterator[Documents]:
        """These documents, about a batch at a time."""
        for start, stop in ranges.intervals(first, last, ranges.MOST_ROWS):
            marks = self._first_sequences(start, stop)
            for span in arrays.slices_by_size(np.diff(marks) * _SEQUENCE_BYTES, ranges.READ_BYTES):
                yield from self._documents(marks[span.start : span.stop + 1])

    def _documents(self, marks: Indices) -> Iterator[Documents]:
        start, stop, width = int(marks[0]), int(marks[-1]), self.dtype.itemsize
        lengths, bounds = self._token_bounds(start, stop)
        others: list[tuple[str, NDArray[Any]]] = []
        if self.has_modes:
            others = [("sequence_lengths", lengths), ("sequence_modes", self._read(self._modes_at, "i1", start, stop))]
        marks = marks - start
        sizes = np.diff(bounds[marks]) * width
        if sizes.max() > limits.SAMPLE_BYTES:
            self._refuse(f"has a document of {sizes.max():,} bytes, over the limit of {limits.SAMPLE_BYTES:,}")
        for span in arrays.slices_by_size(sizes, ranges.READ_BYTES):
            own = marks[span.start : span.stop + 1]
            offsets, sequences = own - own[0], slice(own[0], own[-1])
            yield bounds[own], {name: lists_of(offsets, arrays.from_numpy(each[sequences])) for name, each in others}


def _copies(stem: str, folder: str, files: Mapping[str, Entry]) -> list[tuple[Entry, str]]:
    """The listed copies of a file, each with its compression. A plain one comes first."""
    named = ((urls.join(folder, stem + suffix), compression) for suffix, compression in _COMPRESSIONS.items())
    return [(files[url], compression) for url, compression in named if url in files]


def _may_have_lost_its_tokens(stem: str, folder: str, files: Mapping[str, Entry]) -> bool:
    """Whether an index with no .bin beside it is worth a look."""
    if any(urls.join(folder, stem + suffix) in files for suffix in _OTHER_INDEXED):
        return False
    return urls.is_local(folder) or all(".idx" in url for url in files) or any(".bin" in url for url in files)


def _head(entry: Entry, compression: str, storage: Storage) -> bytes | None:
    if not compression:
        return storage.read(entry, 0, len(MAGIC))
    return unpacked_head(storage.read(entry, 0, PACKED_HEAD_BYTES), compression, len(MAGIC))


def described_by(companion: Entry, files: Mapping[str, Entry], storage: Storage) -> list[DataFile] | None:
    folder, (stem, _, suffix) = urls.parent(companion.url), urls.name(companion.url).rpartition(".idx")
    tokens = _copies(f"{stem}.bin", folder, files)
    if suffix not in _COMPRESSIONS or not (tokens or _may_have_lost_its_tokens(stem, folder, files)):
        return None
    indexes = _copies(f"{stem}.idx", folder, files) or [(companion, _COMPRESSIONS[suffix])]
    head = _head(*indexes[0], storage)
    # A writer that was stopped leaves an index that is empty, or nearly so.
    if head is None or not (head.startswith((MAGIC, LAZY_MAGIC)) or (tokens and MAGIC.startswith(head))):
        return None
    if not tokens and (unlisted := storage.stat(urls.join(folder, f"{stem}.bin"))):
        tokens = [(unlisted, "")]
    companions = tuple(entry for entry, _ in indexes + tokens[1:])
    if not tokens:
        fault = f"its tokens, {stem}.bin, are missing (if they came in pieces, join those with `cat`)"
        return [DataFile(companion, "megatron", fault=fault, companions=companions)]
    index = DataFile(indexes[0][0], "megatron", indexes[0][1])
    return [DataFile(tokens[0][0], "megatron", tokens[0][1], companions=companions, details=index)]


@contextlib.contextmanager
def _opened_index(source: OpenFile, findings: Findings) -> Iterator[IdxFile]:
    source.size()  # This unpacks compressed tokens first, so that damage in them is not blamed on the index.
    with OpenFile(source.file.details, source.reading) as index:
        yield IdxFile(index, source, findings)


def describe(source: OpenFile, findings: Findings) -> Description:
    with _opened_index(source, findings) as index:
        columns = {"input_ids": pa.list_(pa.from_numpy_dtype(index.dtype))}
        if index.has_modes:
            columns |= {"sequence_lengths": pa.list_(pa.int32()), "sequence_modes": pa.list_(pa.int8())}
        schema, size = reading.schema_with_constants(source.file, pa.schema(columns)), source.size()
        is_divisible = not source.file.details.is_packed  # Each worker would have to unpack the whole index.
        parts = ranges.equal_parts(index.documents, size) if is_divisible else []
        return Description(index.documents, size, schema, parts)


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    with _opened_index(source, Findings()) as index:  # `describe` has reported its doubts.
        size, width = source.size(), index.dtype.itemsize
        wanted, ahead = itertools.tee(index.read(*ranges.wanted_rows(source.file, index.documents, size)))
        pieces = ranges.read_ranges(source, ((int(bounds[0]) * width, int(bounds[-1]) * width) for bounds, _ in ahead))
        for (bounds, others), data in zip(wanted, pieces, strict=True):
            tokens = lists_of(bounds - bounds[0], arrays.from_numpy(np.frombuffer(data, index.dtype)))
            source.reached(int(bounds[-1]) * width / max(1, size))
            yield reading.with_constants(source.file, arrays.record_batch({"input_ids": tokens, **others}))
