"""Any store that fsspec has a driver for."""

import contextlib
import datetime
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import fsspec

from shardtool.core import urls
from shardtool.core.errors import Error, UsageError, explaining_os_errors
from shardtool.core.urls import Entry
from shardtool.storage.backend import (
    Bytes,
    NameFilter,
    Sink,
    Transient,
    Unreachable,
    Upload,
    changed,
    missing,
    retrying,
)

_DRIVERS = {"gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs", "abfss": "adlfs", "hf": "huggingface_hub"}
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "created")
_FLAT_LISTING = ("gs", "gcs", "az", "abfs", "abfss", "hf")  # their drivers list a whole tree with one query


class GenericBackend:
    _has_answered = False
    _read_bytes = 8 * 2**20
    _read_options: Mapping[str, Any] = {}

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._scheme = urls.scheme(url)
        self._secrets = [value for value in _strings(options) if len(value) >= 6 and "://" not in value]
        if "::" in self._scheme:
            raise UsageError(f"{url} chains file systems, which is not supported. Name the store itself.")
        try:
            self.filesystem = self._connect(url, options)
        except ImportError as error:
            driver = _DRIVERS.get(self._scheme)
            advice = f"Run: pip install {driver}" if driver else f"{error}."
            raise Error(f"{url} needs a driver for {self._scheme}://. {advice}") from error
        except Exception as error:
            raise Error(
                f"Cannot open {url}: {self._describe(error)}. Check the URL and each --storage-option."
            ) from None

    def _connect(self, url: str, options: Mapping[str, Any]) -> Any:
        from_url = fsspec.get_filesystem_class(self._scheme)._get_kwargs_from_urls(url)
        # Listings are cached for ever by default, which hides other writers.
        return fsspec.filesystem(self._scheme, **{**from_url, "use_listings_cache": False, **options})

    def _describe(self, error: BaseException) -> str:
        text = str(error).rstrip(". ") or type(error).__name__
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _explain(self, url: str, error: Exception) -> Exception:
        if isinstance(error, FileNotFoundError):
            return missing(url)
        if isinstance(error, ConnectionError | TimeoutError):
            return Transient(f"{url}: {self._describe(error)}.")
        return Error(f"Cannot use {url}: {self._describe(error)}. Check the credentials and each --storage-option.")

    def _unreachable(self, message: str) -> Transient:
        """The error for a failed connection. A server that has answered before is retried for longer."""
        return Transient(message) if self._has_answered else Unreachable(message)

    @contextlib.contextmanager
    def explaining(self, url: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            # The driver's own exception may quote a secret, so it is not chained.
            raise self._explain(url, error) from None

    def _url(self, near: str, path: str) -> str:
        """The URL of a listed path, spelled as the user spelled `near`."""
        if "://" in path:
            return path
        host = "/".join(near.split("/", 3)[:3])
        return host + "/" + path.lstrip("/").removeprefix(self.filesystem._strip_protocol(host).strip("/")).lstrip("/")

    def _entry(self, url: str, info: Mapping[str, Any]) -> Entry:
        version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
        # One driver may give a time as a number in a listing and as a datetime for a single file.
        return Entry(url, info["size"], str(version.timestamp() if isinstance(version, datetime.datetime) else version))

    def stat(self, url: str) -> Entry | None:
        with self.explaining(url):
            try:
                info = self.filesystem.info(url)
            except FileNotFoundError:
                return None
        return self._entry(url, info) if info["type"] == "file" else None

    def children(self, folder: str, wanted: NameFilter, name_start: str = "") -> list[Entry | str]:
        with self.explaining(folder):
            try:
                listed = self.filesystem.ls(self.filesystem._strip_protocol(folder), detail=True)
            except (FileNotFoundError, NotADirectoryError):
                return []
        found = {self._url(folder, info["name"]).rstrip("/"): info for info in listed}
        return [
            url if info["type"] == "directory" or info["name"].endswith("/") else self._entry(url, info)
            for url, info in found.items()
            if url != folder and wanted(urls.name(url))
        ]

    def _below(self, folder: str) -> Iterator[Entry]:
        for child in self.children(folder, bool):
            yield from self._below(child) if isinstance(child, str) else [child]

    def walk(self, folder: str) -> list[Entry]:
        # fsspec's own `find` leaves out a folder in silence if listing it fails.
        if self._scheme not in _FLAT_LISTING:
            return list(self._below(folder))
        with self.explaining(folder):
            found = self.filesystem.find(folder, detail=True)
        # Consoles and mounts mark a folder with an empty object, whose name ends in a slash.
        files = ((path, info) for path, info in found.items() if info["type"] == "file" and not path.endswith("/"))
        return [self._entry(self._url(folder, path), info) for path, info in files]

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        for offset in range(start, stop, self._read_bytes):
            end = min(stop, offset + self._read_bytes)
            with self.explaining(entry.url):
                piece = self.filesystem.cat_file(entry.url, start=offset, end=end, **self._read_options)
            if len(piece) != end - offset:
                raise changed(entry.url)
            sink(piece)
        if entry.version and stop == entry.size and _unquoted(self.stat(entry.url)) != _unquoted(entry):
            raise changed(entry.url)

    def upload(self, url: str, scratch: str | None, durable: bool) -> Upload:
        return _SpooledUpload(self, url)

    def put(self, path: str, url: str) -> None:
        with self.explaining(url):
            self.filesystem.makedirs(urls.exact(urls.parent(url)), exist_ok=True)
            self.filesystem.put_file(path, url)

    def remove(self, urls: Sequence[str]) -> None:
        for url in urls:
            with self.explaining(url), contextlib.suppress(FileNotFoundError):
                self.filesystem.rm_file(url)

    def tidy(self, folder: str) -> None:
        """Object stores have no empty folders."""


class _SpooledUpload:
    """fsspec publishes a half-written file when its handle is dropped, so only whole files are handed to it."""

    def __init__(self, backend: GenericBackend, url: str) -> None:
        self._backend = backend
        self._url = url
        self._spool = tempfile.NamedTemporaryFile(prefix="shardtool-")  # noqa: SIM115

    def write(self, data: Bytes) -> None:
        with explaining_os_errors(tempfile.gettempdir()):
            self._spool.write(data)

    def commit(self) -> None:
        self._spool.flush()
        retrying(lambda: self._backend.put(self._spool.name, self._url))
        self._spool.close()

    def abort(self) -> None:
        self._spool.close()


def _unquoted(entry: Entry | None) -> Entry | None:
    """Some drivers quote an ETag for a single file but not in a listing."""
    return entry and entry._replace(version=entry.version.strip('"'))


def _strings(options: Mapping[str, Any]) -> Iterator[str]:
    for value in options.values():
        if isinstance(value, Mapping):
            yield from _strings(value)
        elif isinstance(value, str):
            yield value
