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
from shardtool.storage.backend import Bytes, Fence, NameFilter, Sink, Transient, Write, changed
from shardtool.storage.retries import retrying
from shardtool.storage.store import Store, asked_delay, may_pass

_DRIVERS = {"gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs", "abfss": "adlfs", "hf": "huggingface_hub"}
# On Google's store, only the generation is sure to stay when an object's metadata changes.
_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "mtime", "last_modified", "created")
_SELF_RETRYING = ("gs", "gcs", "az", "abfs", "abfss")
_FLAT_LISTING = ("gs", "gcs", "az", "abfs", "abfss", "hf")  # their drivers list a whole tree with one query
# The HTTP libraries of drivers are optional and share no exceptions, so those of a broken connection are known by name.
_BROKEN_CONNECTION = {
    *("NetworkError", "TimeoutException", "RemoteProtocolError"),  # httpx
    *("ConnectionError", "Timeout", "ChunkedEncodingError"),  # requests
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("ServiceRequestError", "ServiceResponseError"),  # Azure
}


class GenericBackend(Store):
    _read_bytes = 8 * 2**20
    _read_options: Mapping[str, Any] = {}

    def _connect(self, url: str, options: Mapping[str, Any]) -> Any:
        scheme = urls.scheme(url)
        if "::" in scheme:
            raise UsageError(f"{url} chains file systems, which is not supported. Name the store itself.")
        try:
            from_url = fsspec.get_filesystem_class(scheme)._get_kwargs_from_urls(url)
            # Listings are cached for ever by default, which hides other writers.
            return fsspec.filesystem(scheme, **{**from_url, "use_listings_cache": False, **options})
        except ImportError as error:
            advice = f"Run: pip install {_DRIVERS[scheme]}" if scheme in _DRIVERS else f"{error}."
            raise Error(f"{url} needs a driver for {scheme}://. {advice}") from error

    def _explain(self, url: str, error: Exception) -> Error:
        what, response = f"{url}: {self._describe(error)}.", getattr(error, "response", None)
        status = getattr(response, "status_code", None) or getattr(error, "status", None) or getattr(error, "code", 0)
        is_broken = not _BROKEN_CONNECTION.isdisjoint(kind.__name__ for kind in type(error).__mro__)
        if isinstance(status, int) and may_pass(status):
            fault = Transient(what)
            fault.retry_after = asked_delay(getattr(response, "headers", {}))
        elif is_broken and not isinstance(error, ConnectionError) and "CERTIFICATE_VERIFY_FAILED" not in what:
            fault = self._unreachable(what)
        else:
            return super()._explain(url, error)
        if urls.scheme(url) in _SELF_RETRYING:
            fault.attempts = 1
        return fault

    def _url(self, near: str, path: str) -> str:
        """The URL of a listed path, spelled as the user spelled `near`."""
        if "://" in path:
            return path
        host = "/".join(near.split("/", 3)[:3])
        root = self._driver._strip_protocol(host).strip("/")
        return host + "/" + path.lstrip("/").removeprefix(root).lstrip("/")

    def _look_up(self, url: str) -> Entry | None:
        with self._explaining(url), contextlib.suppress(FileNotFoundError):
            info = self._driver.info(url)
            return _entry(url, info) if info["type"] == "file" else None
        return None

    def children(self, folder: str, wanted: NameFilter, name_start: str = "") -> list[Entry | str]:
        listed = []
        with self._explaining(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            listed = self._driver.ls(self._driver._strip_protocol(folder), detail=True)
        found = {self._url(folder, info["name"]).rstrip("/"): info for info in listed}
        return [
            url if info["type"] == "directory" or info["name"].endswith("/") else _entry(url, info)
            for url, info in found.items()
            if url != folder and wanted(urls.name(url))
        ]

    def walk(self, folder: str) -> list[Entry]:
        # fsspec's own `find` leaves out a folder in silence if listing it fails.
        if urls.scheme(folder) not in _FLAT_LISTING:
            return super().walk(folder)
        with self._explaining(folder):
            found = self._driver.find(folder, detail=True)
        # Consoles and mounts mark a folder with an empty object, whose name ends in a slash.
        files = ((path, info) for path, info in found.items() if info["type"] == "file" and not path.endswith("/"))
        return [_entry(self._url(folder, path), info) for path, info in files]

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink, any_thread: bool = False) -> None:
        for offset in range(start, stop, self._read_bytes):
            end = min(stop, offset + self._read_bytes)
            with self._explaining(entry.url):
                piece = self._driver.cat_file(entry.url, start=offset, end=end, **self._read_options)
            if len(piece) != end - offset:
                raise changed(entry.url)
            sink(piece)
        if entry.version and stop == entry.size and _unquoted(self.stat(entry.url)) != _unquoted(entry):
            raise changed(entry.url)

    @contextlib.contextmanager
    def create(self, url: str, fence: Fence | None) -> Iterator[Write]:
        """fsspec publishes a half-written file when its handle is dropped, so only whole files are handed to it."""
        with tempfile.NamedTemporaryFile(prefix="shardtool-") as spool:

            def write(data: Bytes) -> None:
                with explaining_os_errors(tempfile.gettempdir()):
                    spool.write(data)

            yield write
            spool.flush()
            if fence:
                fence()
            retrying(lambda: self._put(spool.name, url))

    def _put(self, path: str, url: str) -> None:
        with self._explaining(url):
            self._driver.makedirs(urls.exact(urls.parent(url)), exist_ok=True)
            self._driver.put_file(path, url)

    def remove(self, urls: Sequence[str]) -> None:
        for url in urls:
            with self._explaining(url), contextlib.suppress(FileNotFoundError):
                self._driver.rm_file(url)


def _entry(url: str, info: Mapping[str, Any]) -> Entry:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    # One driver may give a time as a number in a listing and as a datetime for a single file.
    return Entry(url, info["size"], str(version.timestamp() if isinstance(version, datetime.datetime) else version))


def _unquoted(entry: Entry | None) -> Entry | None:
    """Some drivers quote an ETag for a single file but not in a listing."""
    return entry and entry._replace(version=entry.version.strip('"'))
