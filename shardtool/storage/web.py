"""Files on a web server, with or without support for ranges.

fsspec's driver is used only for listings: its reads return the whole file when a server ignores Range.
"""

import base64
import contextlib
import http.client
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from shardtool.errors import Error, UsageError, redact
from shardtool.storage import urls
from shardtool.storage.backend import (
    PIECE_BYTES,
    Entry,
    Missing,
    Sink,
    Transient,
    Unreachable,
    Upload,
    changed,
    missing,
)
from shardtool.storage.generic import GenericBackend

_TIMEOUT_SECONDS = 15


class WebBackend(GenericBackend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._headers: Mapping[str, str] = options.get("headers", {})
        super().__init__(url, {"headers": self._headers})

    def _explain(self, url: str, error: Exception) -> Exception:
        if isinstance(error, urllib.error.HTTPError):
            if error.code in (404, 410):
                return missing(url)
            if error.code in (408, 429) or error.code >= 500:
                return Transient(f"{redact(url)}: {error}.")
        elif isinstance(error, urllib.error.URLError):
            return Unreachable(f"{redact(url)}: {error.reason}.")
        elif isinstance(error, http.client.HTTPException):
            return Transient(f"{redact(url)}: {type(error).__name__}.")
        return super()._explain(url, error)

    def _get(self, url: str, start: int, stop: int) -> http.client.HTTPResponse:
        parts = urlsplit(url)
        address = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=quote(parts.path, safe="/%=:@+,;~"))
        request = urllib.request.Request(address.geturl(), headers={"Range": f"bytes={start}-{stop - 1}"})
        private = dict(self._headers)
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            private["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
        for name, value in private.items():
            request.add_unredirected_header(name, value)
        response: http.client.HTTPResponse = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
        return response

    def stat(self, url: str) -> Entry | None:
        # Not HEAD: a signed URL is valid for one method only.
        with contextlib.suppress(Missing), self.explaining(url):
            try:
                response = self._get(url, 0, 1)
            except urllib.error.HTTPError as error:
                if error.code == 416:
                    return Entry(url, 0)
                raise
            with response:
                if urlsplit(response.url).path.endswith("/") or not urlsplit(url).path:
                    return None
                return Entry(url, _size(response), _version(response))
        return None

    def walk(self, folder: str) -> list[Entry]:
        with contextlib.suppress(Missing), self.explaining(folder):
            return list(self._entries(self.filesystem.find(folder + "/"), folder))
        return []

    def glob(self, pattern: str) -> list[Entry | str]:
        with self.explaining(pattern):
            return list(self._entries(self.filesystem.glob(pattern), pattern.partition("*")[0].rpartition("/")[0]))

    def _entries(self, links: list[str], folder: str) -> Iterator[Entry]:
        for link in links:
            if "?" not in link and urls.contains(folder, link) and (entry := self.stat(link)):
                yield entry

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        with self.explaining(entry.url):
            response = self._get(entry.url, start, stop)
        with response:
            if entry.version and _version(response) != entry.version:
                raise changed(entry.url)
            position = start if response.status == 206 else 0
            while position < stop:
                with self.explaining(entry.url):
                    piece = response.read1(min(PIECE_BYTES, stop - position))
                if not piece:
                    return
                if position + len(piece) > start:
                    sink(piece[max(0, start - position) :])
                position += len(piece)

    def upload(self, url: str, scratch: str | None, durable: bool) -> Upload:
        raise UsageError(f"Cannot write to {redact(url)}: HTTP is read-only. Choose a folder or an object store.")


def _size(response: http.client.HTTPResponse) -> int:
    stated = response.headers.get("Content-Range" if response.status == 206 else "Content-Length", "")
    if (total := stated.rpartition("/")[2]).isdecimal():
        return int(total)
    if response.status == 206:
        raise Error(f"The server does not tell the size of {redact(response.url)}. Download the file first.")
    return sum(len(piece) for piece in iter(lambda: response.read(PIECE_BYTES), b""))


def _version(response: http.client.HTTPResponse) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
