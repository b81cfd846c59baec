"""Turning any file, remote or compressed, into local bytes that a parser can seek in."""

import contextlib
import functools
import io
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from shardtool.core import limits
from shardtool.core.checksums import file_checksum
from shardtool.core.errors import BadInput, Unreadable, explaining_os_errors
from shardtool.engines import Report
from shardtool.formats.base import Damaged, DataFile, ReadSettings
from shardtool.formats.compression import DECODING_ERRORS, BoundedReader, decompressing
from shardtool.formats.unread import check_version
from shardtool.storage.backend import PIECE_BYTES, Bytes
from shardtool.storage.local import check_unchanged, write_at
from shardtool.storage.transfer import download

_CONNECTIONS = 4


class OpenFile:
    """Fetches a remote file on first use, once. The copy has no name, unless `reading.copies` keeps it."""

    def __init__(
        self, file: DataFile, reading: ReadSettings, report: Report = lambda _: None, copy: IO[bytes] | None = None
    ) -> None:
        self.file = file
        self.reading = reading
        self._report = report
        self._reported = 0
        self._packed = copy
        self._unpacked: IO[bytes] | None = None
        self._cleanup = contextlib.ExitStack()
        self._watched: int | None = None

    def __enter__(self) -> "OpenFile":
        if self.file.fault:
            raise Unreadable(self.file.name, self.file.fault)
        if self.file.shard and self._packed is None:
            check_version(self.reading.storage, self.file.entry, self.file.shard)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._cleanup:
            # A file that changed under a parser also explains the parser's complaint.
            if self._watched is not None and (error is None or isinstance(error, Exception)):
                check_unchanged(self.file.entry, self._watched)
        if error is None:
            self.reached(1)
        elif isinstance(error, Damaged):
            raise Unreadable(self.file.name, str(error)) from None
        elif _is_damage(error, self.file.entry.size):
            raise Unreadable(self.file.name, str(error).strip().rstrip(".")[:300].replace("\n", " ")) from error

    @property
    def in_place(self) -> bool:
        """Whether the file can be read where it lies, without a copy."""
        return self.file.entry.is_on_disk and not self.file.compression

    def reached(self, fraction: float) -> None:
        """Report progress through the file."""
        done = int(fraction * self.file.entry.size)
        if done > self._reported and self.file.row_groups is None:
            self._report(done - self._reported)
            self._reported = done

    def packed(self) -> IO[bytes]:
        """The file's own bytes."""
        if self._packed is None:
            if self.file.entry.is_on_disk:
                self._packed = self._cleanup.enter_context(open(self.file.entry.url, "rb", buffering=0))  # noqa: SIM115
                self._watched = self._packed.fileno()
            else:
                self._packed = self._download()
            if self.file.hash and file_checksum(self._packed.fileno()) != self.file.hash:
                raise BadInput(
                    f"{self.file.name} has changed or been damaged since its index was written.",
                    "Restore it, or name the files themselves and not the index.",
                )
        self._packed.seek(0)
        return self._packed

    def stream(self) -> io.BufferedReader:
        """The decompressed bytes, from the start."""
        packed, size = self.packed(), self.file.entry.size
        stream = decompressing(packed, self.file.compression) if self.file.compression else packed
        bounded = BoundedReader(stream, size, after_read=lambda: self.reached(packed.tell() / max(1, size)))
        return io.BufferedReader(bounded, PIECE_BYTES)

    def seekable(self) -> IO[bytes]:
        """The decompressed bytes, as a real file."""
        if not self.file.compression:
            return self.packed()
        if self._unpacked is None:
            unpacked, stream, size = self._cleanup.enter_context(self.temporary()), self.stream(), 0
            while piece := stream.read(PIECE_BYTES):
                self.spool(unpacked, piece, size)
                size += len(piece)
            self._unpacked = unpacked
        self._unpacked.seek(0)
        return self._unpacked

    def read(self, start: int, stop: int) -> bytes:
        """A few of the decompressed bytes, without fetching the rest where that is possible."""
        if self._packed is None and not self.file.is_packed:
            return self.reading.storage.read(self.file.entry, start, stop)
        return os.pread(self.seekable().fileno(), stop - start, start)

    def size(self) -> int:
        """The size of the file once it is decompressed."""
        return os.fstat(self.seekable().fileno()).st_size if self.file.compression else self.file.entry.size

    def temporary(self) -> IO[bytes]:
        """A nameless file to `spool` to, which the caller must close."""
        return tempfile.TemporaryFile(dir=self.reading.scratch, buffering=0)

    def spool(self, file: IO[bytes], data: Bytes, offset: int) -> None:
        place = self.reading.scratch or f"{tempfile.gettempdir()} (set TMPDIR to move it)"
        with explaining_os_errors(f"{place} for a copy of {self.file.name}"):
            write_at(file.fileno(), data, offset)

    def _download(self) -> IO[bytes]:
        copies, entry = self.reading.copies, self.file.entry
        if copies and (kept := copies.opened(entry)):
            return self._cleanup.enter_context(kept)
        copy = self._cleanup.enter_context((copies and copies.created(entry)) or self.temporary())

        def report(count: int) -> None:
            self._reported += count
            self._report(count)

        connections = ThreadPoolExecutor(_CONNECTIONS)
        try:
            download(self.reading.storage, entry, functools.partial(self.spool, copy), connections, report=report)
        finally:
            connections.shutdown(wait=False, cancel_futures=True)
        if copies:
            copies.keep(entry)
        return copy


def _is_damage(error: BaseException, size: int) -> bool:
    """Whether a decoder raised it, for a file of `size` bytes. An OSError with an errno comes from the system."""
    if isinstance(error, OSError):
        return error.errno is None
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(error, arrow.ArrowException):
        # Arrow allocates whatever a compressed buffer claims to unpack to, and tells that size only in its message.
        claimed = re.search(r"of size (\d+)", str(error))
        return not isinstance(error, MemoryError) or bool(claimed and int(claimed[1]) > limits.unpacked_bytes(size))
    return isinstance(error, (*DECODING_ERRORS, UnicodeDecodeError))
