"""One way to read and write files anywhere: retried, checked for change, and published whole or not at all."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardtool.core import urls
from shardtool.core.urls import Entry, exact
from shardtool.storage.backend import (
    Backend,
    Backoff,
    Bytes,
    ExclusiveUpload,
    LoopReceiver,
    Mover,
    Multipart,
    Sink,
    Transient,
    Upload,
    missing,
    retrying,
)
from shardtool.storage.globbing import glob
from shardtool.storage.local import USUAL_MODE, LocalBackend, mode_within

__all__ = ["Entry", "Storage"]

_LOCAL = LocalBackend()
# A client inherited over fork is useless, so each process has its own. Keeping the
# parent's here stops their finalisers from closing its connections in a child.
_backends: dict[tuple[object, ...], Backend] = {}
_backend_locks: dict[int, threading.Lock] = {}


class Storage:
    """Holds only options, so it can be handed to other processes."""

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        *,
        attempts: int | None = None,
        cancelled: threading.Event | None = None,
    ) -> None:
        self._options = dict(options or {})
        self._attempts = attempts
        self._cancelled = cancelled
        self._mode = USUAL_MODE  # of the local files that it creates
        self._schemes: set[str] = set()  # those that it has been asked for

    def __getstate__(self) -> tuple[dict[str, Any], bytes]:
        if not self._schemes:
            return vars(self), b""
        from shardtool.storage.drivers import packed_setup

        return vars(self), packed_setup(self._schemes)

    def __setstate__(self, state: tuple[dict[str, Any], bytes]) -> None:
        attributes, setup = state
        vars(self).update(attributes)
        if setup:
            from shardtool.storage.drivers import apply_setup

            apply_setup(setup)

    def impatient(self) -> "Storage":
        """A copy that gives up quickly, so that cleaning up after a failure does not wait out the same fault again."""
        return Storage(self._options, attempts=2)

    def granting(self, models: Iterable[str], folder: str) -> "Storage":
        """A copy whose local files, in or below `folder`, let in nobody whom one of `models` keeps out."""
        other = Storage(self._options, attempts=self._attempts)
        other._schemes = self._schemes
        other._mode = self._mode & mode_within(models, folder if urls.is_local(folder) else ".")
        return other

    def until(self, cancelled: threading.Event) -> "Storage":
        """A copy whose reads stop retrying once the event is set. It cannot be sent to another process."""
        return Storage(self._options, attempts=self._attempts, cancelled=cancelled)

    def _backend(self, url: str) -> Backend:
        scheme = urls.scheme(url)
        if not scheme:
            return _LOCAL
        self._schemes.add(scheme)
        environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        store = scheme if scheme in ("s3", "s3a") else url.split("/", 3)[2] + scheme
        key = os.getpid(), store, repr((self._options, environment)), _registered_driver(scheme)
        with _backend_locks.setdefault(os.getpid(), threading.Lock()):
            if key not in _backends:
                _backends[key] = _connect(exact(url), self._options)
            return _backends[key]

    def stat(self, url: str) -> Entry | None:
        """The file at `url`, or None if there is a folder or nothing."""
        entry = retrying(lambda: self._backend(url).stat(exact(url)), self._attempts, self._cancelled)
        return entry and _from_backend(entry)

    def entry(self, url: str) -> Entry:
        if entry := self.stat(url):
            return entry
        raise missing(url)

    def walk(self, folder: str) -> list[Entry]:
        """Every file below a folder, in no particular order."""
        entries = retrying(lambda: self._backend(folder).walk(exact(folder)), self._attempts)
        return entries if urls.is_local(folder) else list(map(_from_backend, entries))

    def folders(self, folder: str) -> list[str]:
        """The folders that lie directly in a folder, even empty ones."""
        found = retrying(lambda: self._backend(folder).children(exact(folder), bool), self._attempts)
        return [urls.location(each) for each in found if isinstance(each, str)]

    def glob(self, pattern: str) -> list[Entry | str]:
        matches = retrying(lambda: glob(self._backend(pattern), exact(pattern)), self._attempts)
        return [urls.location(each) if isinstance(each, str) else _from_backend(each) for each in matches]

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink, *, any_thread: bool = False) -> None:
        """Feed a byte range to `sink` in pieces. After a fault it carries on where it broke off.

        With `any_thread`, the sink may run on a driver's event loop. It must then use no store and call no user's code.
        """
        if entry.member:
            from shardtool.storage import zips

            zips.receive(self.read, entry, start, stop, sink)
            return
        backend = self._backend(entry.url)
        attempt = backend.receive_on_loop if any_thread and isinstance(backend, LoopReceiver) else backend.receive
        backoff = Backoff(self._attempts, self._cancelled)

        def counting_sink(piece: Bytes) -> None:
            nonlocal start
            sink(piece)
            start += len(piece)
            backoff.failures = 0

        while start < stop:
            try:
                attempt(_for_backend(entry), start, stop, counting_sink)
                if start < stop:
                    raise Transient(f"{entry.url}: the response ended early.")
            except Transient as fault:
                backoff.wait(fault)

    def read(self, entry: Entry, start: int = 0, stop: int | None = None) -> bytes:
        pieces: list[Bytes] = []
        stop = entry.size if stop is None else min(stop, entry.size)
        if entry.is_on_disk:  # in one piece, which joining does not copy
            _LOCAL.receive(entry, start, stop, pieces.append, stop - start)
        else:
            self.receive(entry, start, stop, pieces.append)
        return b"".join(pieces)

    @contextlib.contextmanager
    def create(
        self, url: str, *, scratch: str | None = None, durable: bool = True, fence: Callable[[], None] | None = None
    ) -> Iterator[Callable[[Bytes], None]]:
        """Yields a write function. The file appears when the block ends without an exception.

        A local file is built in `scratch`, or else beside its final name. `fence` raises if the right to
        publish has been lost.
        """
        upload: Upload = (
            _LOCAL.upload(url, scratch, durable, self._mode)
            if urls.is_local(url)
            else self._backend(url).upload(exact(url), scratch, durable)
        )
        try:
            yield upload.write
            if fence:
                fence()
                # A request can land long after the fence was passed. It must not replace a successor's file then.
                if isinstance(upload, ExclusiveUpload):
                    if upload.commit_if_absent():
                        return
                    fence()
            upload.commit()
        except BaseException:
            upload.abort()
            raise

    def write(self, url: str, data: Bytes, *, scratch: str | None = None, durable: bool = True) -> None:
        with self.create(url, scratch=scratch, durable=durable) as write:
            write(data)

    def move(self, entry: Entry, url: str, fence: Callable[[], None]) -> None:
        """Move a file within one store. It appears whole, and replaces any file that has its new name."""
        backend = self._backend(url)
        fence()
        if not (
            isinstance(backend, Mover)
            and retrying(lambda: backend.move(_for_backend(entry), exact(url)), self._attempts)
        ):
            with self.create(url, fence=fence) as write:
                self.receive(entry, 0, entry.size, write)
            self.remove([entry.url])

    def remove(self, files: Sequence[str]) -> None:
        """Delete files of one store, ignoring those already gone."""
        if files:
            retrying(lambda: self._backend(files[0]).remove(list(map(exact, files))), self._attempts)

    def tidy(self, folder: str) -> None:
        """Remove empty folders."""
        self._backend(folder).tidy(exact(folder))

    def abort_uploads(self, folder: str, is_own: Callable[[str], object]) -> None:
        """Abort the unfinished uploads below `folder` whose relative path `is_own` accepts."""
        if isinstance(backend := self._backend(folder), Multipart):
            backend.abort_uploads(exact(folder), is_own)


def _for_backend(entry: Entry) -> Entry:
    """A driver would lose the login of a `Url` by formatting it, so backends deal in plain text."""
    return entry._replace(url=exact(entry.url)) if isinstance(entry.url, urls.Url) else entry


def _from_backend(entry: Entry) -> Entry:
    return entry if urls.is_local(entry.url) else entry._replace(url=urls.location(entry.url))


def _registered_driver(scheme: str) -> type | None:
    """The user's own driver for a scheme that has one of fsspec's too."""
    registry = sys.modules.get("fsspec.registry")
    driver = registry.registry.get(scheme) if registry and scheme in ("s3", "s3a", "http", "https", "hf") else None
    usual = "s3fs.", "fsspec.implementations.http", "huggingface_hub."
    return driver if driver and not driver.__module__.startswith(usual) else None


def _connect(url: str, options: Mapping[str, Any]) -> Backend:
    # Imported late: a local job should not wait for fsspec and s3fs to load.
    if urls.scheme(url) in ("s3", "s3a"):
        import fsspec
        import s3fs

        # A driver of another kind that the user has registered is used like any other of fsspec's.
        if issubclass(driver := fsspec.get_filesystem_class(urls.scheme(url)), s3fs.S3FileSystem):
            from shardtool.storage.s3 import S3Backend

            return S3Backend(url, options, driver)
    if urls.is_web(url) and not _registered_driver(urls.scheme(url)):
        from shardtool.storage.web import WebBackend

        return WebBackend(url, options)
    if urls.scheme(url) == "hf" and not _registered_driver("hf"):
        from shardtool.storage.hub import HubBackend

        return HubBackend(url, options)
    from shardtool.storage.generic import GenericBackend

    return GenericBackend(url, options)
