"""Fetching shards in parallel, each exactly once however many processes share the folder."""

import contextlib
import dataclasses
import functools
import operator
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import xxhash

from shardtool.core import urls
from shardtool.core.checksums import file_checksum
from shardtool.core.errors import BadInput, Error
from shardtool.core.progress import Meter
from shardtool.core.threads import WAKING_SECONDS
from shardtool.documents.annotations import annotation_bytes
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.groups import read_group_lengths
from shardtool.documents.shard_files import ShardFile
from shardtool.documents.staged_shards import (
    Arrays,
    LocalShare,
    StagedReceipt,
    StagedShard,
    encode_offsets,
)
from shardtool.engines.machine import cores
from shardtool.folder.checking import with_checks
from shardtool.folder.turns import turn_at
from shardtool.formats import format_named, unread
from shardtool.formats.base import DataFile, ReadSettings, Seekable, Write
from shardtool.formats.opening import OpenFile
from shardtool.formats.tar.headers import BLOCK, packing_of
from shardtool.partitioning.residency import may_serve_unchanged
from shardtool.storage import Entry, Storage
from shardtool.storage.backend import Bytes, GaveUp
from shardtool.storage.local import LocalUpload, mode_within, sync_folder
from shardtool.storage.transfer import download, unwritten_ranges

SHARDS_AT_ONCE = 16
_SECONDS_TO_STOP = 2
_UNPACKED_AT_ONCE = 8
# Hashing is much of what these cost to stage, so it is done only afterwards. Arrow never sees bytes that are unhashed.
_SCANNED = ("tar", "jsonl")
_WORTH_KEEPING_BYTES = 8 * 2**20  # of a download that is interrupted


@dataclass(frozen=True)
class NeededShard:
    """A shard that the node needs, or a shard's file of an annotation."""

    stored: ShardFile
    manifest_url: str
    files: StagedShard
    link: bool  # use the source in place if it is seekable as it is
    root: str = ""  # of the dataset. Locating it may take a request, so it is set only before a fetch.

    @classmethod
    def of(cls, share: LocalShare, dataset: int, shard: int, link: bool = False) -> list["NeededShard"]:
        return [cls(stored, share.url, files, link) for stored, files in share.files(dataset, shard)]

    def located(self, storage: Storage, roots: dict[int, str]) -> "NeededShard":
        """With its `root`. `roots` remembers each dataset by its list of shards, which all its files share."""
        if (key := id(self.dataset.shards)) not in roots:
            roots[key] = self.dataset.locate(storage, self.manifest_url)
        return dataclasses.replace(self, root=roots[key])

    @property
    def dataset(self) -> Dataset:
        return self.stored.dataset

    @property
    def shard(self) -> Shard:
        return self.stored.shard

    @property
    def name(self) -> str:
        return os.path.basename(self.files.stem)

    @property
    def url(self) -> str:
        return self.stored.url(self.root)

    @property
    def mode(self) -> int:
        """Its files let in no more than the shard does, or those that they replace."""
        return mode_within([self.url, self.files.offsets, *self.files.data_paths], os.path.dirname(self.files.stem))

    @property
    def raw_path(self) -> str:
        """The name under which its bytes are downloaded."""
        return f"{self.files.stem}.raw"

    @property
    def is_read_in_place(self) -> bool:
        """Ask only once the dataset has been located."""
        return self.link and urls.is_local(self.url)

    @property
    def may_be_seekable(self) -> bool:
        return may_serve_unchanged(self.dataset, in_place=self.is_read_in_place)

    @property
    def is_link(self) -> bool:
        return any(map(os.path.islink, self.files.data_paths))

    def fault(self, thorough: bool) -> str | None:
        if not self.link and (link := next(filter(os.path.islink, self.files.data_paths), None)):
            return f"{link} is a link, not a copy"
        return self.files.fault(thorough=thorough)


@dataclass
class Tally:
    fetched_bytes: int = 0
    fetched_shards: int = 0
    linked_shards: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(operator.add, dataclasses.astuple(self), dataclasses.astuple(other)))


class BadCopy(BadInput):
    """A hash, length or version differs. A cable or a proxy may be to blame, so training tries again."""


@contextlib.contextmanager
def _in_transit() -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadCopy(str(error)) from error


class _Cancelled(Error):
    pass


Use = Callable[[int], None]  # is told of bytes before they are written, and may raise to refuse them


class _MeteredFile(OpenFile):
    use: Use

    def spool(self, file: IO[bytes], data: Bytes, offset: int) -> None:
        self.use(memoryview(data).nbytes)
        super().spool(file, data, offset)


def fetch_all(wanted: Sequence[NeededShard], storage: Storage, connections: int, at_once: int, meter: Meter) -> Tally:
    """A shard that another process has put there meanwhile is kept, if every byte of it is sound."""
    shards, requests = ThreadPoolExecutor(min(connections, at_once)), ThreadPoolExecutor(connections)
    fetcher = Fetcher(storage, requests, meter, thorough=True)
    futures: list[Future[Tally]] = []
    finished: queue.SimpleQueue[Future[Tally]] = queue.SimpleQueue()
    try:
        for each in wanted:
            futures.append(shards.submit(fetcher.fetch_one, each))
            futures[-1].add_done_callback(finished.put)
        tallies: list[Tally] = []
        while len(tallies) < len(futures):
            with contextlib.suppress(queue.Empty):
                tallies.append(finished.get(timeout=WAKING_SECONDS).result())
        return sum(tallies, Tally())
    finally:
        fetcher.cancel()
        shards.shutdown(wait=False, cancel_futures=True)
        # Long enough to remove unfinished files, but a stalled connection must not hold up Ctrl-C.
        # A task that a thread has just taken is neither queued nor running yet, so each is cancelled itself.
        wait([future for future in futures if not future.cancel()], _SECONDS_TO_STOP)
        requests.shutdown(wait=False)
        futures.clear()  # A failed one refers back to this call, which would keep its callers' files open.


class Fetcher:
    def __init__(self, storage: Storage, connections: Executor, meter: Meter, thorough: bool) -> None:
        self._cancelled = threading.Event()
        self._storage = storage.until(self._cancelled)
        self._meter = meter
        self._thorough = thorough
        self._connections = connections
        self._unpacking = threading.Semaphore(min(cores(), _UNPACKED_AT_ONCE))  # each holds a record batch

    def cancel(self) -> None:
        self._cancelled.set()

    def _check(self) -> None:
        if self._cancelled.is_set():
            raise _Cancelled("Staging was cancelled.")

    def _upload(self, cleanup: contextlib.ExitStack, path: str, mode: int) -> LocalUpload:
        upload = LocalUpload(path, while_waiting=self._check, mode=mode)
        cleanup.callback(upload.abort)
        return upload

    def fetch_one(self, wanted: NeededShard, use: Use = lambda _: None) -> Tally:
        files, mode = wanted.files, wanted.mode
        with turn_at(files, wanted.raw_path, mode, self._check) as offsets:
            if wanted.fault(self._thorough) is None:
                self._meter.advance(wanted.stored.fetched_bytes)
                return Tally()
            entry = self._source(wanted)  # A damaged copy is worth keeping if the store has none.
            offsets.check_in_place()  # A job that wakes up must not remove what its successor has fetched.
            # The old offsets of an unread shard are the only record of its bytes, so they stay until replaced.
            earlier = files.receipt() if wanted.shard.version else None
            expected = earlier.source_hash if earlier else wanted.shard.checksum
            self._storage.remove(files.data_paths if earlier else [files.offsets, *files.data_paths])
            extras = self._extras(wanted)
            with contextlib.ExitStack() as cleanup:
                receipt, arrays, fetched = self._place_data(wanted, entry, expected, mode, cleanup, use)
            with _in_transit():
                arrays = {**arrays, **{name: each() for name, each in extras.items()}}
            self._meter.advance(wanted.stored.origins_bytes)
            for block in encode_offsets(receipt, arrays):
                use(len(block))
                offsets.write(block)
            offsets.commit()
        if receipt.linked_version:
            return Tally(linked_shards=1)
        return Tally(fetched + wanted.stored.origins_bytes, int(not wanted.stored.annotation))

    def _extras(self, wanted: NeededShard) -> dict[str, Callable[[], Any]]:
        """What else goes into the offsets file. Few readers ask for origins, so they stay packed as they are stored."""
        storage, root, number = self._storage, wanted.root, wanted.stored.number

        def started(read: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
            """A store is asked while the shard is on its way, so that the second request adds no wait."""
            call = functools.partial(read, storage, root, *arguments)
            return call if urls.is_local(root) else self._connections.submit(call).result

        extras = {}
        if wanted.shard.groups_hash:
            extras["groups"] = started(read_group_lengths, wanted.dataset.shards[number])
        if origins := wanted.dataset.origins:
            extras["origins"] = started(lambda *at: np.frombuffer(annotation_bytes(*at), np.uint8), origins, number)
        return extras

    def _source(self, wanted: NeededShard) -> Entry:
        entry = self._storage.stat(wanted.url)
        if entry is None:
            raise BadInput(f"{wanted.url} is missing. Restore it; a manifest finds its shards relative to itself.")
        if entry.size != wanted.shard.bytes:
            raise _changed(wanted, f"it has {entry.size:,} bytes, not {wanted.shard.bytes:,}")
        with _in_transit():
            unread.check_version(self._storage, entry, wanted.shard)
        return entry

    def _place_data(
        self, wanted: NeededShard, entry: Entry, expected: str, mode: int, cleanup: contextlib.ExitStack, use: Use
    ) -> tuple[StagedReceipt, Arrays, int]:
        """`expected` is the hash of the shard's bytes, or "" if they were never seen."""
        shard, files = wanted.shard, wanted.files
        raw, fetched = None, shard.bytes
        if wanted.is_read_in_place:
            packed = cleanup.enter_context(open(entry.url, "rb", buffering=0))  # noqa: SIM115
            if wanted.dataset.format not in _SCANNED and file_checksum(packed.fileno()) != expected:
                raise _changed(wanted, "its checksum differs")
            self._meter.advance(shard.bytes)
        else:
            use(shard.bytes)
            raw, fetched = self._download(wanted, entry, expected, mode, cleanup)
            packed = cleanup.enter_context(open(raw.descriptor, "rb", buffering=0, closefd=False))  # noqa: SIM115
        expected = expected or file_checksum(packed.fileno())

        # Many shards serve as they are, so this file is made only once it is needed.
        rewritten = functools.cache(lambda: self._upload(cleanup, files.data_paths[0], mode))
        digest = xxhash.xxh3_128()

        def write(data: Bytes) -> None:
            self._check()
            use(memoryview(data).nbytes)
            digest.update(data)
            rewritten().write(data)

        try:
            seekable = self._made_seekable(wanted, self._open(wanted, entry, packed, use), write)
            path = files.data_paths[0 if seekable.rewritten else -1]
            name = os.path.basename(path)
            receipt = StagedReceipt(
                name=name, rows=shard.rows, data_bytes=shard.bytes, data_hash=expected, fields=seekable.fields
            )
            receipt.source_hash = expected if shard.version else ""
            descriptor = rewritten().descriptor if seekable.rewritten else packed.fileno()
            if seekable.rewritten:
                receipt.data_bytes, receipt.data_hash = os.fstat(descriptor).st_size, digest.hexdigest()
            arrays = with_checks(receipt, seekable.arrays, descriptor)
        finally:
            # Hashes come last, or the checks would pass any damage that was done after them. A changed shard is also
            # the true cause of whatever its parser has raised.
            if not self._cancelled.is_set() and file_checksum(packed.fileno()) != expected:
                raise _changed(wanted, "its checksum differs")
        self._check()
        if seekable.rewritten and file_checksum(descriptor) != receipt.data_hash:
            raise BadCopy(f"{path} was damaged while it was being written. Check the disk, and try again.")
        if seekable.rewritten:
            rewritten().commit()
        elif raw:
            raw.commit(path)
        else:
            receipt.linked_version = entry.version
            os.symlink(os.path.realpath(entry.url), path)
            sync_folder(os.path.dirname(path))
        return receipt, arrays, fetched

    def _made_seekable(self, wanted: NeededShard, source: OpenFile, write: Write) -> Seekable:
        """This is where a published count is checked, before any of the shard's files is in place."""
        shard = wanted.shard
        try:
            with self._unpacking, source:
                seekable = format_named(wanted.dataset.format).make_seekable(source, write)
        except BadInput as error:
            if shard.version:  # No hash tells whether it was damaged on its way.
                raise BadCopy(str(unread.damaged(wanted.url, shard, error))) from error
            raise
        if seekable.rows != shard.rows and shard.version:
            raise unread.miscounted(wanted.url, shard, seekable.rows)
        if seekable.rows != shard.rows:
            raise _changed(wanted, f"it has {seekable.rows:,} samples, not {shard.rows:,}", BadInput)
        return seekable

    def _download(
        self, wanted: NeededShard, entry: Entry, expected: str, mode: int, cleanup: contextlib.ExitStack
    ) -> tuple[LocalUpload, int]:
        """The shard's bytes, and how many of them had to be fetched. The caller compares their hash in the end."""
        fetched, resume = 0, bool(expected)  # Only a hash can tell if what an earlier download has left is sound.
        while True:
            raw = LocalUpload(
                wanted.raw_path, durable=wanted.may_be_seekable, while_waiting=self._check, resume=resume, mode=mode
            )
            cleanup.callback(raw.abort)
            if os.fstat(raw.descriptor).st_size > entry.size:
                raw.abort()
                continue
            ranges = unwritten_ranges(entry, raw.descriptor)
            lacking = sum(stop - start for start, stop in ranges)
            self._meter.advance(entry.size - lacking)
            self._fill(raw, entry, ranges)
            fetched += lacking
            is_hashed_later = wanted.dataset.format in _SCANNED and lacking == entry.size
            if is_hashed_later or file_checksum(raw.descriptor) == expected:
                return raw, fetched
            if lacking == entry.size:
                raise _changed(wanted, "its checksum differs")
            self._meter.advance(-entry.size)
            # The part that was kept from an earlier download is damaged, as after a power cut. Start again.
            raw.abort()

    def _fill(self, raw: LocalUpload, entry: Entry, ranges: list[tuple[int, int]]) -> None:
        written = 0

        def write(piece: Bytes, offset: int) -> None:
            nonlocal written
            self._check()
            raw.write_at(piece, offset)
            written += len(piece)

        try:
            with _in_transit():
                download(self._storage, entry, write, self._connections, ranges, self._meter.advance)
        except (_Cancelled, GaveUp):
            if entry.size - sum(stop - start for start, stop in ranges) + written >= _WORTH_KEEPING_BYTES:
                raw.close()
            raise

    def _open(self, wanted: NeededShard, entry: Entry, packed: IO[bytes], use: Use) -> OpenFile:
        dataset, schema = wanted.dataset, None
        if dataset.format not in _SCANNED:
            from shardtool.formats.tables.schemas import decode_schema

            schema = decode_schema(dataset.schema)
        compression = packing_of(os.pread(packed.fileno(), BLOCK, 0))
        file = DataFile(entry, dataset.format, compression, wanted.shard.constants or {}, shard=wanted.shard)
        reading = ReadSettings(
            self._storage,
            dataset.csv_options,
            schema,
            dataset.columns,
            os.path.dirname(wanted.files.stem),
            references=wanted.is_read_in_place,
        )
        source = _MeteredFile(file, reading, copy=packed)
        source.use = use
        return source


def _changed(wanted: NeededShard, how: str, kind: type[BadInput] = BadCopy) -> BadInput:
    if wanted.shard.version:
        return kind(str(unread.changed(wanted.url, wanted.shard, how)))
    return kind(
        f"{wanted.url} has changed or been damaged since it was planned: {how}. Restore it, or plan again. An index "
        "still describes the old file, so first write that anew, with `inspect --save-index` or `reshard`."
    )
