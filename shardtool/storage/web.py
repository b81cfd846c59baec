"""Files on a web server, with or without support for ranges.

Not through fsspec's driver, whose reads return the whole file when a server ignores Range.
"""

import base64
import contextlib
import http.client
import re
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from shardtool.core import urls
from shardtool.core.errors import Error, UsageError, redact
from shardtool.core.urls import Entry
from shardtool.storage.backend import (
    PIECE_BYTES,
    Missing,
    Sink,
    Transient,
    Unreachable,
    Upload,
    changed,
    missing,
    retrying,
)
from shardtool.storage.generic import GenericBackend

_TIMEOUT_SECONDS = 15
_LOOKUPS_AT_ONCE = 8


class _Links(HTMLParser):
    """The names that a folder's index page lists. Those of folders end in a slash."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self._folder = ""

    def read(self, page: http.client.HTTPResponse) -> None:
        self._folder = page.url.partition("?")[0]
        self.feed(page.read().decode(page.headers.get_content_charset("utf-8"), "replace"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        link = unquote(urljoin(self._folder, re.split("[?#]", dict(attrs).get("href") or "")[0]))
        name = link.removeprefix(unquote(self._folder))
        if tag == "a" and re.fullmatch(r"[^/]+/?", name) and name.strip("./"):
            self.names.append(name)


class WebBackend(GenericBackend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._headers: Mapping[str, str] = options.get("headers", {})
        super().__init__(url, {"headers": self._headers})

    def _connect(self, url: str, options: Mapping[str, Any]) -> None:
        """Each request makes its own connection."""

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

    def _get(self, url: str, start: int = 0, stop: int | None = None) -> http.client.HTTPResponse:
        parts = urlsplit(url)
        address = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=quote(parts.path, safe="/%=:@+,;~"))
        request = urllib.request.Request(
            address.geturl(), headers={"Range": f"bytes={start}-{stop - 1}"} if stop else {}
        )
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
                if error.code == 403 and self._is_dataset(url):
                    return None
                raise
            with response:
                if urlsplit(response.url).path.endswith("/") or not urlsplit(url).path:
                    return None
                return Entry(url, _size(response), _version(response))
        return None

    def _is_dataset(self, url: str) -> bool:
        """A bucket that may be read but not listed forbids the names of its folders."""
        with contextlib.suppress(urllib.error.HTTPError), self._get(urls.join(url, "index.json"), 0, 1):
            return True
        return False

    def _children(self, folder: str, wanted: Callable[[str], object]) -> list[Entry | str]:
        address, mark, query = folder.partition("?")
        links = _Links()
        with contextlib.suppress(Missing), self.explaining(folder), self._get(f"{address}/{mark}{query}") as page:
            if page.headers.get_content_type() == "text/html":
                links.read(page)
        chosen = {urls.join(folder, name): name.endswith("/") for name in links.names if wanted(name.rstrip("/"))}

        def look_up(url: str) -> Entry | str:
            return url if chosen[url] else retrying(lambda: self.stat(url)) or url

        with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:
            return list(pool.map(look_up, chosen))

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        with self.explaining(entry.url):
            response = self._get(entry.url, start, stop)
        with response:
            if entry.version and _version(response) != entry.version:
                raise changed(entry.url)
            position = _first_byte(response)
            if position > start:
                raise Error(
                    f"The server of {redact(entry.url)} sent other bytes than were asked for. Download it first."
                )
            while position < stop:
                with self.explaining(entry.url):
                    piece = response.read1(min(PIECE_BYTES, stop - position))
                if not piece:
                    return
                if position + len(piece) > start:
                    sink(piece[max(0, start - position) :])
                position += len(piece)

    def remove(self, urls: Sequence[str]) -> None:
        raise _read_only(urls[0])

    def upload(self, url: str, scratch: str | None, durable: bool) -> Upload:
        raise _read_only(url)


def _read_only(url: str) -> UsageError:
    return UsageError(f"Cannot write to {redact(url)}: HTTP is read-only. Choose a folder or an object store.")


def _first_byte(response: http.client.HTTPResponse) -> int:
    stated = re.search(r"(\d+)-", response.headers.get("Content-Range", ""))
    return int(stated[1]) if stated and response.status == 206 else 0


def _size(response: http.client.HTTPResponse) -> int:
    stated = response.headers.get("Content-Range" if response.status == 206 else "Content-Length", "")
    if (total := stated.rpartition("/")[2]).isdecimal():
        return int(total)
    if response.status == 206:
        raise Error(f"The server does not tell the size of {redact(response.url)}. Download the file first.")
    return sum(len(piece) for piece in iter(lambda: response.read(PIECE_BYTES), b""))


def _version(response: http.client.HTTPResponse) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
