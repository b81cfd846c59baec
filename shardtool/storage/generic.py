"""Any store that fsspec has a driver for."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import fsspec

from shardtool.errors import Error, UsageError, explaining_os_errors, redact
from shardtool.storage import urls
from shardtool.storage.backend import Bytes, Entry, Sink, Transient, Upload, changed, missing, retrying

_DRIVERS = {"gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs", "abfss": "adlfs", "hf": "huggingface_hub"}
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified")
_READ_BYTES = 8 * 2**20


class GenericBackend:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._scheme = urls.scheme(url)
        self._secrets = [value for value in _strings(options) if len(value) >= 6 and "://" not in value]
        if "::" in self._scheme:
            raise UsageError(f"{redact(url)} chains file systems, which is not supported. Name the store itself.")
        try:
            self.filesystem = fsspec.filesystem(self._scheme, **self._arguments(url, options))
        except ImportError as error:
            driver = _DRIVERS.get(self._scheme)
            advice = f"Run: pip install {driver}" if driver else f"{error}."
            raise Error(f"{redact(url)} needs a driver for {self._scheme}://. {advice}") from error
        except Exception as error:
            raise Error(
                f"Cannot open {redact(url)}: {self._describe(error)}. Check the URL and each --storage-option."
            ) from None

    def _arguments(self, url: str, options: Mapping[str, Any]) -> dict[str, Any]:
        from_url = fsspec.get_filesystem_class(self._scheme)._get_kwargs_from_urls(url)
        # Listings are cached for ever by default, which hides other writers.
        return {**from_url, "use_listings_cache": False, **options}

    def _describe(self, error: BaseException) -> str:
        text = str(error).rstrip(". ") or type(error).__name__
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _explain(self, url: str, error: Exception) -> Exception:
        if isinstance(error, FileNotFoundError):
            return missing(url)
        if isinstance(error, ConnectionError | TimeoutError):
            return Transient(f"{redact(url)}: {self._describe(error)}.")
        return Error(
            f"Cannot use {redact(url)}: {self._describe(error)}. Check the credentials and each --storage-option."
        )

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
        return Entry(url, info["size"], next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), ""))

    def stat(self, url: str) -> Entry | None:
        with self.explaining(url):
            try:
                info = self.filesystem.info(url)
            except FileNotFoundError:
                return None
        return self._entry(url, info) if info["type"] == "file" else None

    def walk(self, folder: str) -> list[Entry]:
        with self.explaining(folder):
            found = self.filesystem.find(folder, detail=True)
        return [self._entry(self._url(folder, path), info) for path, info in found.items() if info["type"] == "file"]

    def glob(self, pattern: str) -> list[Entry | str]:
        with self.explaining(pattern):
            found = {
                self._url(pattern, path): info for path, info in self.filesystem.glob(pattern, detail=True).items()
            }
        return [self._entry(url, info) if info["type"] == "file" else url for url, info in found.items()]

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        for offset in range(start, stop, _READ_BYTES):
            end = min(stop, offset + _READ_BYTES)
            with self.explaining(entry.url):
                piece = self.filesystem.cat_file(entry.url, start=offset, end=end)
            if len(piece) != end - offset:
                raise changed(entry.url)
            sink(piece)
        if entry.version and stop == entry.size and self.stat(entry.url) != entry:
            raise changed(entry.url)

    def upload(self, url: str, scratch: str | None, durable: bool) -> Upload:
        return _SpooledUpload(self, url)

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
        retrying(self._put)
        self._spool.close()

    def _put(self) -> None:
        with self._backend.explaining(self._url):
            self._backend.filesystem.makedirs(urls.parent(self._url), exist_ok=True)
            self._backend.filesystem.put_file(self._spool.name, self._url)

    def abort(self) -> None:
        self._spool.close()


def _strings(options: Mapping[str, Any]) -> Iterator[str]:
    for value in options.values():
        if isinstance(value, Mapping):
            yield from _strings(value)
        elif isinstance(value, str):
            yield value
