"""The layout of a folder that `stage` fills."""

import errno
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardtool.core import urls
from shardtool.core.checksums import checksum, file_checksum
from shardtool.core.errors import BadInput, Error, redact
from shardtool.documents import codec
from shardtool.documents.codec import Count, fingerprint
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.index import MANIFEST_NAME
from shardtool.documents.manifest import Manifest
from shardtool.storage import Entry, Storage

VERSION = 1
_MAGIC = b"SHRDIDX%d" % VERSION
_LENGTH_BYTES = 8
_HASH_BYTES = 32
_EXTENSIONS = {"tar": "tar", "jsonl": "jsonl"}

Arrays = Mapping[str, NDArray[Any]]


class Receipt(msgspec.Struct, kw_only=True):
    """The head of a staged shard's offset index. It is written last, so it shows that the shard is whole."""

    name: str = ""  # of the data file, since shards of one size would otherwise pass for each other
    rows: Count
    data_bytes: Count
    data_hash: str
    linked_version: str = ""  # the modification time of a file that is used in place
    fields: list[bytes] = []
    arrays: dict[str, tuple[Count, Count]] = {}  # offset after the head, and length in bytes
    arrays_hash: str = ""

    @property
    def arrays_bytes(self) -> int:
        return max((offset + _padded(size) for offset, size in self.arrays.values()), default=0)


def _padded(size: int) -> int:
    return size + -size % 8


def encode_offsets(receipt: Receipt, arrays: Arrays) -> Iterator[bytes]:
    """Magic, the head's length, the head as JSON, its hash, then little-endian arrays on 8-byte boundaries."""
    blocks = [array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes() for array in arrays.values()]
    offsets = np.cumsum([0] + [_padded(len(block)) for block in blocks]).tolist()
    body = b"".join(block.ljust(_padded(len(block)), b"\0") for block in blocks)
    places = {name: (offset, len(block)) for name, offset, block in zip(arrays, offsets, blocks, strict=False)}
    head = msgspec.json.encode(msgspec.structs.replace(receipt, arrays=places, arrays_hash=checksum(body)))
    head = head.ljust(_padded(len(head)))
    yield _MAGIC + len(head).to_bytes(_LENGTH_BYTES, "little") + head + checksum(head).encode()
    yield body


def read_receipt(path: str) -> tuple[Receipt, int]:
    """The head of an offset index, and where its arrays begin. Raises ValueError if it is damaged."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        start = file.read(len(_MAGIC) + _LENGTH_BYTES)
        head_bytes = int.from_bytes(start[len(_MAGIC) :], "little")
        if not start.startswith(_MAGIC) or head_bytes > size:
            raise ValueError("is not an offset index of this version")
        rest = file.read(head_bytes + _HASH_BYTES)
    head = rest[:head_bytes]
    if rest[head_bytes:] != checksum(head).encode():
        raise ValueError("is damaged")
    try:
        receipt = msgspec.json.decode(head, type=Receipt)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError("is damaged") from None
    if size != len(start) + len(rest) + receipt.arrays_bytes:
        raise ValueError("is cut short")
    return receipt, len(start) + len(rest)


class StagedShard(msgspec.Struct, frozen=True):
    """The two files of a staged shard."""

    data: str
    offsets: str
    rows: int

    def fault(self, *, thorough: bool = False) -> str | None:
        """What is wrong with them, judged by sizes or, if `thorough`, by every byte."""
        try:
            receipt, arrays_start = read_receipt(self.offsets)
            if fault := self.data_fault(receipt):
                return fault
            if receipt.name != os.path.basename(self.data):
                return f"{self.offsets} belongs to another shard"
            if receipt.rows != self.rows:
                return f"{self.offsets} has {receipt.rows:,} rows, not {self.rows:,}"
            if thorough:
                with open(self.offsets, "rb") as offsets, open(self.data, "rb") as data:
                    offsets.seek(arrays_start)
                    if checksum(offsets.read()) != receipt.arrays_hash:
                        return f"{self.offsets} is damaged"
                    if file_checksum(data.fileno()) != receipt.data_hash:
                        return f"{self.data} is damaged"
        except FileNotFoundError as error:
            return f"{error.filename} is missing"
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return f"{error.filename or self.data} cannot be read ({error.strerror})"
        except ValueError as error:
            return f"{self.offsets} {error}"
        return None

    def data_fault(self, receipt: Receipt) -> str | None:
        try:
            status = os.stat(self.data)
        except FileNotFoundError:
            return f"{self.data} is missing"
        if status.st_size != receipt.data_bytes:
            return f"{self.data} has {status.st_size:,} bytes, not {receipt.data_bytes:,}"
        if receipt.linked_version and receipt.linked_version != str(status.st_mtime_ns):
            return f"{self.data} links to {os.path.realpath(self.data)}, which has changed"
        return None


class StagedFolder:
    """Shards are named by content, so manifests and nodes can share a folder."""

    # Users name files by hashes too, and --prune must never take one of theirs for one of these.
    OWN_NAME = re.compile(r"\.?[0-9a-f]{32}-staged\.(tar|jsonl|arrow|idx|raw|json|node-\d+)(\.partial)?")

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = urls.normalize(path)
        self.shards = os.path.join(self.path, "shards")
        self.manifests = os.path.join(self.path, "manifests")

    def shard(self, dataset: Dataset, shard: Shard) -> StagedShard:
        reading = [dataset.format, dataset.schema, dataset.csv_options, dataset.columns]
        recipe = [shard.hash, shard.rows, shard.constants, shard.groups_hash, *reading]
        stem = f"{self.shards}/{fingerprint(recipe)}-staged"
        return StagedShard(f"{stem}.{_EXTENSIONS.get(dataset.format, 'arrow')}", f"{stem}.idx", shard.rows)

    @staticmethod
    def identity(manifest: Manifest) -> str:
        """Manifests that put the same files on the same nodes and read them alike share an identity."""
        recipes = [(dataset.schema, dataset.columns) for dataset in manifest.datasets]
        return fingerprint([manifest.data_identity(), manifest.plan_identity(), manifest.nodes, recipes])

    def marker_path(self, identity: str, node: int) -> str:
        return f"{self.manifests}/{identity}-staged.node-{node}"

    def staged_nodes(self, identity: str) -> list[int]:
        names = os.listdir(self.manifests) if os.path.isdir(self.manifests) else []
        found = (re.fullmatch(rf"{identity}-staged\.node-(\d+)", name) for name in names)
        return sorted(int(match[1]) for match in found if match)

    def copy_path(self, manifest_url: str) -> str:
        return f"{self.manifests}/{checksum(os.fsencode(redact(manifest_url)))}-staged.json"

    def copy_of(self, url: str) -> tuple[Entry, str] | None:
        """This folder's copy of the manifest that `url` stands for, and the URL of the original."""
        for original in (url, urls.join(url, MANIFEST_NAME)):
            if copy := Storage().stat(self.copy_path(original)):
                return copy, original
        return None

    def load_manifest(
        self, url: str, storage_options: Mapping[str, Any] | None, warn: Callable[[str], None] | None = None
    ) -> tuple[Manifest, str]:
        """The manifest at `url` and its own URL, from this folder's copy when the original is out of reach.

        A caller that wants to be told of that also waits longer for the original.
        """
        copy, storage = self.copy_of(url), Storage(storage_options)
        if copy and not warn:
            storage = storage.impatient()
        try:
            entry = find_manifest(storage, url)
            return codec.read(storage, entry, Manifest), entry.url
        except (Error, OSError) as error:
            if not copy or isinstance(error, BadInput):
                raise
            if warn:
                warn(f"Used the copy of {redact(url)} in {self.path}, since the original is out of reach: {error}")
            return codec.read(Storage(), copy[0], Manifest), copy[1]


def find_manifest(storage: Storage, url: str) -> Entry:
    """A dataset's folder stands for the manifest in it."""
    if entry := storage.stat(url) or storage.stat(urls.join(url, MANIFEST_NAME)):
        return entry
    raise Error(f"There is no manifest at {redact(url)}. Check the path; `shardtool reshard` or `plan` writes one.")
