"""The shards in a staged folder: their names, their offsets files, and whether they are whole."""

import contextlib
import errno
import logging
import os
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardtool.core.checksums import checksum, file_checksum
from shardtool.documents.codec import Count, Record, fingerprint
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest
from shardtool.documents.shard_files import ShardFile, files_of
from shardtool.documents.staged import StagedFolder

VERSION = 3  # of a shard's offsets
MOST_COPIES = 5  # that are fetched for one read, since a disk may damage every copy
_MAGIC = b"SHRDIDX"
_START_BYTES = 16  # the magic, the version as one digit, and the head's length
_HASH_BYTES = 32
_PAGE_BYTES = 4096
_SMALL_OFFSETS_BYTES = 3 * _PAGE_BYTES

Arrays = Mapping[str, NDArray[Any]]


class StagedReceipt(Record, kw_only=True):
    """The head of a staged shard's offsets file. It is written last, so it shows that the shard is whole."""

    name: str = ""  # of the data file, since shards of one size would otherwise pass for each other
    rows: Count
    data_bytes: Count
    data_hash: str
    source_hash: str = ""  # of a shard whose manifest has none, so that a repair takes only the same bytes
    linked_version: str = ""  # the modification time of a file that is used in place
    fields: list[bytes] = []
    schema_hash: str = ""  # of the array "schema", so that shards of one schema are known without reading it
    groups_hash: str = ""  # of the array "groups", which is read whole
    arrays: dict[str, tuple[Count, Count]] = {}  # offset after the head, and length in bytes
    arrays_hash: str = ""

    @property
    def layout(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def has_checks(self) -> bool:
        """Versions 1 and 2 have none."""
        return "checks" in self.arrays

    @property
    def arrays_bytes(self) -> int:
        return max((offset + _padded(size) for offset, size in self.arrays.values()), default=0)


def _padded(size: int) -> int:
    return size + -size % 8


def encode_offsets(receipt: StagedReceipt, arrays: Arrays) -> Iterator[bytes]:
    """Magic, the head's length, the head as JSON, its hash, then little-endian arrays on 8-byte boundaries."""
    blocks = [array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes() for array in arrays.values()]
    offsets = np.cumsum([0] + [_padded(len(block)) for block in blocks]).tolist()
    body = b"".join(block.ljust(_padded(len(block)), b"\0") for block in blocks)
    places = {name: (offset, len(block)) for name, offset, block in zip(arrays, offsets, blocks, strict=False)}
    hashes = {f"{name}_hash": checksum(arrays[name].tobytes()) for name in ("schema", "groups") if name in arrays}
    receipt = msgspec.structs.replace(receipt, arrays=places, arrays_hash=checksum(body), **hashes)
    head = msgspec.json.encode(receipt)
    head = head.ljust(_padded(len(head)))
    yield _MAGIC + str(VERSION).encode() + len(head).to_bytes(8, "little") + head + checksum(head).encode()
    yield body


def open_at_random(path: str) -> int:
    """A descriptor without the kernel's read-ahead, which on a cold disk reads many times the bytes needed."""
    descriptor = os.open(path, os.O_RDONLY)
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    return descriptor


class Damage(Exception):
    """A staged file is not as `stage` left it. The message names the file."""


def report_repair(fault: str, original: str) -> None:
    logging.getLogger("shardtool").warning("shardtool is replacing its copy of %s: %s.", original, fault)


class StagedFile(NamedTuple):
    path: str
    size: int
    linked_version: str = ""

    def check(self) -> None:
        status = os.stat(self.path)
        if status.st_size != self.size:
            raise Damage(f"{self.path} has {status.st_size:,} bytes, not {self.size:,}")
        if self.linked_version and self.linked_version != str(status.st_mtime_ns):
            raise Damage(f"{self.path} links to {os.path.realpath(self.path)}, which has changed")


class OpenShard(NamedTuple):
    """A staged shard that was whole a moment ago. It holds no file open."""

    receipt: StagedReceipt
    data: StagedFile
    offsets: StagedFile
    arrays_start: int
    small_offsets: bytes | None  # the whole offsets file, verified, if it is small

    def array(self, name: str) -> tuple[int, int]:
        """Where an array lies in the offsets file, and its size in bytes."""
        offset, size = self.receipt.arrays[name]
        return self.arrays_start + offset, size

    @property
    def checks_start(self) -> int:
        """Where its checks lie in the offsets file, or 0 if it has none."""
        return self.array("checks")[0] if self.receipt.has_checks else 0

    def read_arrays(self) -> Arrays:
        with open(self.offsets.path, "rb") as file:
            body = memoryview(file.read())[self.arrays_start :]
        if checksum(body) != self.receipt.arrays_hash:
            raise Damage(f"{self.offsets.path} is damaged")
        kinds = {"keys": "u1", "schema": "u1", "origins": "u1", "checks": "<u4"}
        return {
            name: np.frombuffer(body[start : start + size], kinds.get(name, "<i8"))
            for name, (start, size) in self.receipt.arrays.items()
        }


def _read_head(path: str) -> tuple[StagedReceipt, int, bytes | None]:
    """An offsets file's head, where its arrays begin, and all its bytes if they are few."""
    descriptor = open_at_random(path)
    try:
        size = os.fstat(descriptor).st_size
        start = os.pread(descriptor, size if size <= _SMALL_OFFSETS_BYTES else _PAGE_BYTES, 0)
        version, head_bytes = start[len(_MAGIC) : len(_MAGIC) + 1], int.from_bytes(start[8:_START_BYTES], "little")
        if not start.startswith(_MAGIC) or not b"1" <= version <= b"9":
            raise Damage(f"{path} is not an offsets file")
        if int(version) > VERSION:
            raise Damage(f"{path} has format version {int(version)}, from a newer shardtool")
        arrays_start = _START_BYTES + head_bytes + _HASH_BYTES
        if arrays_start > size:
            raise Damage(f"{path} is cut short")
        if arrays_start > len(start):
            start = os.pread(descriptor, arrays_start, 0)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)
    head = start[_START_BYTES : _START_BYTES + head_bytes]
    if start[_START_BYTES + head_bytes : arrays_start] != checksum(head).encode():
        raise Damage(f"{path} is damaged")
    try:
        receipt = _decode_receipt(head)
    except (msgspec.DecodeError, RecursionError):
        raise Damage(f"{path} is damaged") from None
    if receipt.has_checks != (int(version) >= 3):  # No hash covers the version.
        raise Damage(f"{path} is damaged")
    if size != arrays_start + receipt.arrays_bytes:
        raise Damage(f"{path} is cut short")
    if len(start) == size and checksum(start[arrays_start:]) != receipt.arrays_hash:
        raise Damage(f"{path} is damaged")
    return receipt, arrays_start, start if len(start) == size else None


_decode_receipt = msgspec.json.Decoder(StagedReceipt).decode


class StagedShard(NamedTuple):
    """The names of a staged shard's two files."""

    stem: str
    layouts: tuple[str, ...]  # the extensions that its data file may have: that of a copy, then that of a link
    rows: int

    @classmethod
    def of(cls, folder: StagedFolder, file: ShardFile) -> "StagedShard":
        dataset, shard = file.dataset, file.shard
        reading = [dataset.format, dataset.schema, dataset.csv_options, dataset.columns]
        # A shard without these keeps the name that it always had.
        later = filter(None, [shard.dialect, dataset.origins and dataset.origins.hashes[file.number]])
        recipe = [shard.hash, shard.rows, shard.constants, shard.groups_hash, *reading, *later]
        layouts = (dataset.format,) if dataset.format in ("tar", "jsonl") else ("rows", "arrow")
        return cls(f"{folder.shards}/{fingerprint(recipe)}-staged", layouts, shard.rows)

    @property
    def offsets(self) -> str:
        return f"{self.stem}.idx"

    @property
    def data_paths(self) -> list[str]:
        """The paths that its data file may have. At most one of them exists."""
        return [f"{self.stem}.{layout}" for layout in self.layouts]

    def open(self) -> OpenShard:
        """Open the shard, checking sizes but not the data's hash. Raises Damage or OSError."""
        receipt, arrays_start, small_offsets = _read_head(self.offsets)
        data = StagedFile(f"{self.stem}.{receipt.layout}", receipt.data_bytes, receipt.linked_version)
        if receipt.layout not in self.layouts or not data.path.endswith(f"/{receipt.name}"):
            raise Damage(f"{self.offsets} belongs to another shard")
        data.check()
        if receipt.rows != self.rows:
            raise Damage(f"{self.offsets} has {receipt.rows:,} rows, not {self.rows:,}")
        offsets = StagedFile(self.offsets, arrays_start + receipt.arrays_bytes)
        return OpenShard(receipt, data, offsets, arrays_start, small_offsets)

    def version(self) -> tuple[int, ...] | None:
        """The inode numbers of its two files, or None if one is missing.

        They change when the shard is fetched again, because a file that is still open or mapped keeps its number.
        """
        for path in self.data_paths:
            with contextlib.suppress(FileNotFoundError):
                return os.stat(self.offsets).st_ino, os.stat(path).st_ino
        return None

    def receipt(self) -> StagedReceipt | None:
        with contextlib.suppress(Damage, OSError):
            return _read_head(self.offsets)[0]
        return None

    def lacks_checks(self) -> bool:
        """Whether an earlier release staged it."""
        return bool((receipt := self.receipt()) and not receipt.has_checks)

    def is_whole(self) -> bool:
        return self.fault() is None

    def fault(self, *, thorough: bool = False) -> str | None:
        """What is wrong that staging again would mend, judged by sizes or, if `thorough`, by every byte."""
        path = self.offsets
        try:
            shard = self.open()
            hashes = (
                (shard.offsets, shard.arrays_start, shard.receipt.arrays_hash),
                (shard.data, 0, shard.receipt.data_hash),
            )
            for (path, _, _), start, expected in hashes if thorough else ():
                with open(path, "rb") as file:
                    if file_checksum(file.fileno(), start) != expected:
                        return f"{path} is damaged"
        except FileNotFoundError as error:
            return f"{error.filename} is missing"
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return f"{error.filename or path} cannot be read ({error.strerror})"
        except Damage as error:
            return str(error)
        return None


class LocalShare:
    """One node's share of a manifest, in a local folder."""

    def __init__(self, manifest: Manifest, url: str, name: str, folder: StagedFolder, node: int) -> None:
        self.manifest = manifest
        self.url = url
        self.name = name  # of the manifest, for messages
        self.folder = folder.holding(manifest)
        self.node = node

    def shards(self) -> list[tuple[int, int]]:
        """Each as its dataset, and its number there."""
        return Holdings(self.manifest).of_node(self.node)

    def files(self, dataset: int, shard: int) -> list[tuple[ShardFile, StagedShard]]:
        """Each of a shard's files in the store, and the names that it is staged under."""
        return [(each, StagedShard.of(self.folder, each)) for each in files_of(self.manifest.datasets[dataset], shard)]

    def all_files(self) -> list[tuple[ShardFile, StagedShard]]:
        return [pair for key in self.shards() for pair in self.files(*key)]

    def has_links(self) -> bool:
        return any(os.path.islink(path) for _, staged in self.all_files() for path in staged.data_paths)

    def stage_command(self) -> str:
        """It keeps --link, since a plain `stage` would replace every link by a copy."""
        link = " --link" if self.has_links() else ""
        return f"shardtool stage {self.name} --to {shlex.quote(self.folder.path)} --node {self.node}{link}"
