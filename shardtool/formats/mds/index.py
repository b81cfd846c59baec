"""The index.json of a Mosaic MDS folder, and the files that it stands for."""

import posixpath
import re
from collections.abc import Mapping
from typing import Annotated

import msgspec

from shardtool.core import limits, urls
from shardtool.engines import in_threads
from shardtool.formats.base import DataFile
from shardtool.storage import Entry, Storage

_HEAD_BYTES = 2**16
_COMPRESSIONS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli", "snappy": "snappy"}
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_CellBytes = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class Copy(msgspec.Struct, frozen=True):
    basename: str  # a path from the index's folder
    bytes: _Count
    hashes: dict[str, str] = {}


class ListedShard(msgspec.Struct, frozen=True):
    format: str
    version: int
    samples: _Count
    column_names: tuple[str, ...]
    column_encodings: tuple[str, ...]
    column_sizes: tuple[_CellBytes | None, ...]  # None where each sample gives its own
    raw_data: Copy
    zip_data: Copy | None = None
    compression: str | None = None

    @property
    def copies(self) -> list[Copy]:
        return [self.raw_data, self.zip_data] if self.zip_data else [self.raw_data]


class _Index(msgspec.Struct):
    shards: list[ListedShard]
    version: int


def described_by(index: Entry, files: Mapping[str, Entry], storage: Storage) -> list[DataFile] | None:
    """None if it is another kind of index. One without shards stands for itself, and has no `details`."""
    head = storage.read(index, 0, _HEAD_BYTES)
    if not re.match(rb"\s*\{", head) or not re.search(rb'"shards"\s*:\s*\[', head):
        return None
    is_surely_mds = re.search(rb'"format"\s*:\s*"mds"|\.mds"', head) and b'"column_' in head

    def refused(fault: str) -> list[DataFile]:
        # The shards beside it cannot be read without it, and need no complaint of their own.
        shards = (entry for url, entry in files.items() if ".mds" in urls.name(url))
        beside = [entry for entry in shards if urls.parent(entry.url) == urls.parent(index.url)]
        return [DataFile(index, "mds", fault=fault, companions=(index, *beside))]

    if index.size > limits.DOCUMENT_BYTES:
        return refused(f"it is over the limit of {limits.DOCUMENT_BYTES:,} bytes") if is_surely_mds else None
    try:
        parsed = msgspec.json.decode(head if len(head) == index.size else storage.read(index), type=_Index)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        return refused(f"it is a damaged MDS index ({error})") if is_surely_mds else None
    if parsed.version == 2 and not parsed.shards:  # A writer that got no samples leaves this.
        return [DataFile(index, "mds", companions=(index,))]
    if not any(shard.format == "mds" for shard in parsed.shards):
        return None
    if len(parsed.shards) > limits.SHARDS:
        return refused(f"it lists more than the limit of {limits.SHARDS:,} shards")
    for copy in (copy for shard in parsed.shards for copy in shard.copies):
        if not urls.stays_inside(copy.basename):
            return refused(f"it names {copy.basename!r:.200}, which is not a file within its folder")
    return _located(index, parsed.shards, files, storage)


def _located(index: Entry, shards: list[ListedShard], files: Mapping[str, Entry], storage: Storage) -> list[DataFile]:
    folder = urls.parent(index.url)
    places = [[urls.join(folder, copy.basename) for copy in shard.copies] for shard in shards]
    wanted = [url for copies in places for url in copies]
    if not any(url in files for url in wanted):  # The index was named by itself.
        found = in_threads(storage.stat, wanted)
        files = {**files, **{url: entry for url, entry in zip(wanted, found, strict=True) if entry}}
    seen: set[str] = set()
    result = []
    for shard, copies in zip(shards, places, strict=True):
        entry, compression, fault = _chosen(shard, copies, files)
        if not seen.isdisjoint(copies):
            fault = f"{index.url} lists it twice, which would repeat its samples"
        seen.update(copies)
        others = [*_merged_indexes(index, shard.raw_data.basename), *copies]
        companions = (index, *(files[url] for url in others if url in files and files[url] != entry))
        fault = fault or _unsupported(shard)
        result.append(DataFile(entry, "mds", compression, fault=fault, companions=companions, details=shard))
    return result


def _merged_indexes(index: Entry, path: str) -> list[str]:
    """Where the indexes would be that this one took a shard from."""
    folders = posixpath.normpath(path).split("/")[:-1]
    top, name = urls.parent(index.url), urls.name(index.url)
    return [urls.join(top, *folders[: depth + 1], name) for depth in range(len(folders))]


def _chosen(shard: ListedShard, copies: list[str], files: Mapping[str, Entry]) -> tuple[Entry, str, str]:
    """The copy to read, its compression and its fault. Mosaic's reader leaves a raw copy beside the compressed one."""
    raw, packed = files.get(copies[0]), files.get(copies[-1]) if shard.zip_data else None
    if raw and raw.size == shard.raw_data.bytes:
        return raw, "", ""
    if packed:
        compression = _COMPRESSIONS.get((shard.compression or "").partition(":")[0], "")
        return packed, compression, "" if compression else f"its compression, {shard.compression!r:.40}, is unknown"
    if raw:
        return raw, "", f"it has {raw.size:,} bytes, but its index says {shard.raw_data.bytes:,}"
    return Entry(copies[-1], 0), "", "its index lists it, but it is missing or is not among the files named"


def _unsupported(shard: ListedShard) -> str:
    if (shard.format, shard.version) != ("mds", 2):
        return f"it is version {shard.version} of {shard.format!r:.40}, and only version 2 of MDS is known"
    if not 0 < len(shard.column_names) == len(shard.column_encodings) == len(shard.column_sizes):
        return "its index does not give a name, an encoding and a size for each column"
    if len(set(shard.column_names)) < len(shard.column_names):
        return "two of its columns have the same name"
    if shard.samples > limits.MDS_SHARD_SAMPLES:
        return f"it has {shard.samples:,} samples, over the limit of {limits.MDS_SHARD_SAMPLES:,} for a shard"
    if shard.raw_data.bytes >= 2**32:
        return "it has 4 GiB or more, which its offsets cannot reach (write it again with a smaller size_limit)"
    if 4 * (shard.samples + 2) > shard.raw_data.bytes:
        return f"its index promises {shard.samples:,} samples in only {shard.raw_data.bytes:,} bytes"
    return ""
