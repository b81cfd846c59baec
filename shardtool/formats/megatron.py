"""Megatron's tokens: a .bin file with the .idx that divides it into documents."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from shardtool.core import arrays, urls
from shardtool.formats.base import DataFile, Description, Findings
from shardtool.formats.compression import PACKED_HEAD_BYTES, unpacked_head
from shardtool.formats.opening import OpenFile
from shardtool.formats.parsing import ranges
from shardtool.formats.parsing.megatron_index import LAZY_MAGIC, MAGIC, Index
from shardtool.formats.parsing.numpy_columns import lists_of
from shardtool.formats.tables import reading
from shardtool.storage import Entry, Storage

# Tokens can begin with any bytes, so only the name tells whether they are compressed.
_COMPRESSIONS = {"": "", ".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2", ".lz4": "lz4"}
_OTHER_INDEXED = ("", ".tar", ".rec", ".tfrecord", ".tfrecords")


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
def _opened_index(source: OpenFile) -> Iterator[Index]:
    ranges.fetch_if_checked(source)
    source.size()  # This unpacks compressed tokens first, so that damage in them is not blamed on the index.
    with OpenFile(source.file.details, source.reading) as index:
        yield Index(index, source)


def _schema(index: Index) -> pa.Schema:
    columns = {"input_ids": pa.from_numpy_dtype(index.dtype)}
    if index.has_modes:
        columns |= {"sequence_lengths": pa.int32(), "sequence_modes": pa.int8()}
    return pa.schema([(name, pa.list_(kind)) for name, kind in columns.items()])


def _batches(source: OpenFile, index: Index) -> Iterator[pa.RecordBatch]:
    size = source.size()
    wanted, ahead = itertools.tee(index.read(*ranges.wanted_rows(source.file, index.documents, size)))
    for documents, data in zip(wanted, ranges.read_ranges(source, ((d.start, d.stop) for d in ahead)), strict=True):
        columns = {"input_ids": lists_of(documents.token_offsets, arrays.from_numpy(np.frombuffer(data, index.dtype)))}
        if documents.sequence_modes is not None:
            offsets = documents.sequence_offsets
            columns["sequence_lengths"] = lists_of(offsets, arrays.from_numpy(documents.sequence_lengths))
            columns["sequence_modes"] = lists_of(offsets, arrays.from_numpy(documents.sequence_modes))
        source.reached(documents.stop / max(1, size))
        yield reading.with_constants(source.file, arrays.record_batch(columns))


def describe(source: OpenFile, findings: Findings) -> Description:
    with _opened_index(source) as index:
        findings.problems += index.problems
        schema, size = reading.schema_with_constants(source.file, _schema(index)), source.size()
        if source.reading.thorough:
            return reading.measure(source.file, schema, _batches(source, index), findings)
        is_divisible = not source.file.details.is_packed  # Each worker would have to unpack the whole index.
        parts = ranges.equal_parts(index.documents, size) if is_divisible else []
        return Description(index.documents, size, schema, parts)


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    with _opened_index(source) as index:
        yield from _batches(source, index)
