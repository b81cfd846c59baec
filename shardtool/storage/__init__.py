"""One way to read and write files anywhere: retried, checked for change, and published whole or not at all."""

import dataclasses
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import xxhash

from shardtool.core import urls
from shardtool.core.checksums import checksum
from shardtool.core.urls import Entry, exact
from shardtool.storage import local
from shardtool.storage.backend import Backend, Bytes, Fence, NameFilter, Sink, T, Transient, Write, missing
from shardtool.storage.findings import Findings, SharedFindings
from shardtool.storage.globbing import glob
from shardtool.storage.retries import Backoff, patience_seconds
from shardtool.storage.store import Store

__all__ = ["Entry", "Storage"]

_LOCAL = local.LocalBackend()
_HEAD_BYTES = 4096
_CLIENT_VARIABLES = ("AWS_", "SSL_CERT_")  # read when a client is made
# A client inherited over fork is useless, so each process has its own. Keeping the
# parent's here stops their finalisers from closing its connections in a child.
_stores: dict[tuple[int, str, type | None], Store] = {}
_store_locks: dict[int, threading.Lock] = {}


@dataclasses.dataclass(eq=False, repr=False)  # The options hold secrets.
class Storage:
    """One run's access to files. It holds no connection, so it can be handed to other processes."""

    options: Mapping[str, Any] | None = None
    attempts: int | None = None
    cancelled: threading.Event | None = None
    mode: int = local.USUAL_MODE  # of the local files that it creates
    schemes: set[str] = dataclasses.field(default_factory=set)  # those that it has been asked for
    findings: Findings = dataclasses.field(default_factory=Findings)
    patience: int | None = None  # the seconds to wait for a store that has answered this run

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.schemes:
            return Storage, (), vars(self)
        from shardtool.storage import drivers

        return drivers.new_storage, (Storage, drivers.packed_setup(self.schemes)), vars(self)

    def patient(self) -> "Storage":
        """A copy for training, which waits out an outage. Make it before the workers start, so that they share it."""
        answered = {settings: "yes" for (_, settings, _), store in _stores.copy().items() if store.answered.is_set()}
        return dataclasses.replace(self, findings=SharedFindings(answered), patience=patience_seconds())

    def impatient(self) -> "Storage":
        """A copy that gives up quickly, so that cleaning up after a failure does not wait out the same fault again."""
        return dataclasses.replace(self, attempts=2)

    def granting(self, models: Iterable[str], folder: str) -> "Storage":
        """A copy whose new local files, in or below `folder`, grant no access that one of the files `models` denies."""
        mode = local.mode_within(models, folder if urls.is_local(folder) else ".")
        return dataclasses.replace(self, mode=self.mode & mode)

    def until(self, cancelled: threading.Event) -> "Storage":
        """A copy that stops retrying once the event is set. It cannot be sent to another process."""
        return dataclasses.replace(self, cancelled=cancelled)

    def _backend(self, url: str) -> Backend:
        return _LOCAL if urls.is_local(url) else self._store(url)

    def _settings(self, url: str) -> str:
        """A hash of all that a client is made from. All of S3 shares one client, and each other host has its own."""
        scheme = urls.scheme(url)
        environment = sorted(item for item in os.environ.items() if item[0].startswith(_CLIENT_VARIABLES))
        host = "" if scheme in ("s3", "s3a") else url.split("/", 3)[2]
        return checksum(ascii((scheme, host, dict(self.options or {}), environment)).encode())

    def _store(self, url: str) -> Store:
        scheme = urls.scheme(url)
        self.schemes.add(scheme)
        key = os.getpid(), self._settings(url), _registered_driver(scheme)

        def connect() -> Store:
            with _store_locks.setdefault(os.getpid(), threading.Lock()):
                if key not in _stores:
                    _stores[key] = _backend_class(scheme)(exact(url), dict(self.options or {}))
                return _stores[key]

        return (_stores.get(key) or self._backoff(url).retry(connect)).knowing(self.findings)

    def _backoff(self, url: str) -> Backoff:
        return Backoff(self.attempts, self.cancelled, lambda: self.patience if self.has_reached(url) else None)

    def has_reached(self, url: str) -> bool:
        """Whether the store of that URL has answered this run."""
        return urls.is_local(url) or bool(self.findings.get(self._settings(url)))

    def _ask(self, url: str, request: Callable[[Backend], T]) -> T:
        backend = self._backend(url)
        answer = self._backoff(url).retry(lambda: request(backend))
        if isinstance(backend, Store):
            backend.answered.set()
            self.findings.record(self._settings(url))
        return answer

    def stat(self, url: str) -> Entry | None:
        """The file at `url`, or None if there is a folder or nothing."""
        entry = self._ask(url, lambda backend: backend.stat(exact(url)))
        return entry and _from_backend(entry)

    def entry(self, url: str) -> Entry:
        if entry := self.stat(url):
            return entry
        raise missing(url)

    def walk(self, folder: str) -> list[Entry]:
        """Every file below a folder, in no particular order."""
        entries = self._ask(folder, lambda backend: backend.walk(exact(folder)))
        return entries if urls.is_local(folder) else list(map(_from_backend, entries))

    def folders(self, folder: str) -> list[str]:
        """The folders that lie directly in a folder, even empty ones."""
        found = self._ask(folder, lambda backend: backend.children(exact(folder), bool))
        return [urls.location(each) for each in found if isinstance(each, str)]

    def files_in(self, folder: str, wanted: NameFilter) -> list[Entry]:
        """The files that lie directly in a folder and have a wanted name."""
        found = self._ask(folder, lambda backend: backend.children(exact(folder), wanted))
        return [_from_backend(each) for each in found if isinstance(each, Entry)]

    def glob(self, pattern: str) -> list[Entry | str]:
        matches = self._ask(pattern, lambda backend: glob(backend, exact(pattern)))
        return [urls.location(each) if isinstance(each, str) else _from_backend(each) for each in matches]

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink, *, any_thread: bool = False) -> None:
        """Feed a byte range to `sink` in pieces. After a fault it carries on where it broke off.

        With `any_thread`, the sink may run on a driver's event loop. It must then use no store and call no user's code.
        """
        if entry.member:
            from shardtool.storage import zips

            zips.receive(self.read, entry, start, stop, sink)
            return
        backend, backoff = self._backend(entry.url), self._backoff(entry.url)

        def counting_sink(piece: Bytes) -> None:
            nonlocal start
            sink(piece)
            start += len(piece)
            backoff.failures = 0

        while start < stop:
            try:
                backend.receive(_for_backend(entry), start, stop, counting_sink, any_thread)
                if start < stop:
                    raise Transient(f"{entry.url}: the response ended early.")
            except Transient as fault:
                backoff.wait(fault)

    def read(self, entry: Entry, start: int = 0, stop: int | None = None) -> bytes:
        pieces: list[Bytes] = []
        stop = entry.size if stop is None else min(stop, entry.size)
        if entry.is_on_disk:  # in one piece, which joining does not copy
            _LOCAL.receive(entry, start, stop, pieces.append, piece_bytes=stop - start)
        else:
            self.receive(entry, start, stop, pieces.append)
        return b"".join(pieces)

    def version(self, entry: Entry) -> str:
        """What changes when the file does. If its store tells nothing of the kind, its first bytes must do."""
        # A proxy may make an ETag weak, and a listing may leave out its quotation marks.
        return entry.version.removeprefix("W/").strip('"') or f"head:{checksum(self.read(entry, 0, _HEAD_BYTES))}"

    def checksum(self, entry: Entry) -> str:
        digest = xxhash.xxh3_128()
        self.receive(entry, 0, entry.size, digest.update)
        return digest.hexdigest()

    def create(
        self, url: str, *, scratch: str | None = None, durable: bool = True, fence: Fence | None = None
    ) -> AbstractContextManager[Write]:
        """Yields a write function. The file appears when the block ends without an exception.

        A local file is built in `scratch`, or else beside its final name.
        """
        if urls.is_local(url):
            return local.create(url, fence, scratch, durable, self.mode)
        return self._store(url).create(exact(url), fence)

    def write(self, url: str, data: Bytes, *, scratch: str | None = None, durable: bool = True) -> None:
        with self.create(url, scratch=scratch, durable=durable) as write:
            write(data)

    def move(self, entry: Entry, url: str, fence: Fence) -> None:
        """Move a file within one disk or store. It appears whole, and replaces any file that has its new name."""
        fence()
        if not self._ask(url, lambda backend: backend.move(_for_backend(entry), exact(url))):
            with self.create(url, fence=fence) as write:
                self.receive(entry, 0, entry.size, write)
            self.remove([entry.url])

    def remove(self, files: Sequence[str]) -> None:
        """Delete files of one disk or store, ignoring those already gone."""
        if files:
            self._ask(files[0], lambda backend: backend.remove(list(map(exact, files))))

    def tidy(self, folder: str) -> None:
        """Remove empty folders. Object stores have none."""
        if urls.is_local(folder):
            local.remove_empty_folders(folder)

    def abort_uploads(self, folder: str, is_own: Callable[[str], object]) -> None:
        """Abort the unfinished uploads below `folder` whose relative path `is_own` accepts."""
        self._backend(folder).abort_uploads(exact(folder), is_own)


def _for_backend(entry: Entry) -> Entry:
    """A driver would lose the login of a `Url` by formatting it, so backends deal in plain text."""
    return entry._replace(url=exact(entry.url)) if isinstance(entry.url, urls.Url) else entry


def _from_backend(entry: Entry) -> Entry:
    return entry if urls.is_local(entry.url) else entry._replace(url=urls.location(entry.url))


def _registered_driver(scheme: str) -> type | None:
    """The user's own driver for a scheme that has a backend of its own here."""
    # Another thread may be partway through importing fsspec, which then has no drivers yet.
    registry = getattr(sys.modules.get("fsspec.registry"), "registry", {})
    driver = registry.get(scheme) if scheme in ("s3", "s3a", "http", "https", "hf") else None
    usual = "s3fs.", "fsspec.implementations.http", "huggingface_hub."
    return driver if driver and not driver.__module__.startswith(usual) else None


def _backend_class(scheme: str) -> type[Store]:
    """A driver of another kind that the user has registered is used like any other of fsspec's."""
    # Imported late: a job should not wait for the libraries of stores that it does not use.
    if scheme in ("http", "https") and not _registered_driver(scheme):
        from shardtool.storage.web import WebBackend

        return WebBackend
    if scheme in ("s3", "s3a"):
        import fsspec
        import s3fs

        from shardtool.storage.s3 import S3Backend

        if issubclass(fsspec.get_filesystem_class(scheme), s3fs.S3FileSystem):
            return S3Backend
    from shardtool.storage import generic, hub

    return hub.HubBackend if scheme == "hf" and not _registered_driver(scheme) else generic.GenericBackend
