"""Files on a web server, with or without support for ranges.

Not through fsspec's driver, whose reads return the whole file when a server ignores Range.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from email.message import Message
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from urllib3 import exceptions as failures

from shardtool.core import urls
from shardtool.core.errors import Error, UsageError
from shardtool.core.urls import Entry
from shardtool.storage.backend import (
    PIECE_BYTES,
    Missing,
    NameFilter,
    Sink,
    Transient,
    Upload,
    changed,
    missing,
    retrying,
)
from shardtool.storage.generic import GenericBackend
from shardtool.storage.web_client import Answer, Refusal, WebClient

_READ_BYTES = 2**18  # what a broken connection can lose
_LOOKUPS_AT_ONCE = 8


class _Links(HTMLParser):
    """The names that a folder's index page lists. Those of folders end in a slash."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self._folder = ""

    def read(self, page: Answer) -> None:
        self._folder = page.url.partition("?")[0]
        kind = Message()
        kind["Content-Type"] = page.headers.get("Content-Type", "")
        if kind.get_content_type() == "text/html":
            self.feed(page.body.read().decode(kind.get_content_charset("utf-8"), "replace"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        link = unquote(urljoin(self._folder, re.split("[?#]", dict(attrs).get("href") or "")[0]))
        name = link.removeprefix(unquote(self._folder))
        if tag == "a" and re.fullmatch(r"[^/]+/?", name) and name.strip("./"):
            self.names.append(name)


class WebBackend(GenericBackend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, {"headers": options.get("headers", {})})

    def _connect(self, url: str, options: Mapping[str, Any]) -> WebClient:
        return WebClient(options["headers"])

    def _explain(self, url: str, error: Exception) -> Exception:
        what = f"{url}: {self._describe(error)}."
        if isinstance(error, Refusal):
            if error.status in (404, 410):
                return missing(url)
            if error.status in (408, 429) or error.status >= 500:
                fault = Transient(what)
                fault.retry_after = error.retry_after
                return fault
        elif "CERTIFICATE_VERIFY_FAILED" in str(error):
            return Error(f"Cannot trust {what} Check the address, or name its authority in REQUESTS_CA_BUNDLE.")
        elif isinstance(error, failures.ConnectTimeoutError | failures.ProxyError):
            return self._unreachable(what)
        elif isinstance(error, failures.ProtocolError | failures.TimeoutError | failures.SSLError):
            return Transient(what)
        return super()._explain(url, error)

    @contextlib.contextmanager
    def _get(self, url: str, start: int = 0, stop: int | None = None) -> Iterator[Answer]:
        with self.filesystem.get(url, start, stop) as answer:
            self._has_answered = True
            yield answer

    def stat(self, url: str) -> Entry | None:
        # This uses GET and not HEAD, because a signed URL is valid for one method only.
        with contextlib.suppress(Missing), self.explaining(url):
            try:
                with self._get(url, 0, 1) as answer:
                    if urlsplit(answer.url).path.endswith("/") or not urlsplit(url).path:
                        return None
                    return Entry(url, _size(answer), _version(answer))
            except Refusal as error:
                if error.status == 416:
                    return Entry(url, 0)
                if error.status != 403 or not self._is_dataset(url):
                    raise
        return None

    def _is_dataset(self, url: str) -> bool:
        """Whether the URL is a dataset's folder. A bucket that may not be listed answers 403 for a folder's name."""
        with contextlib.suppress(Refusal), self._get(urls.join(url, "index.json"), 0, 1):
            return True
        return False

    def children(self, folder: str, wanted: NameFilter, name_start: str = "") -> list[Entry | str]:
        address, mark, query = folder.partition("?")
        links = _Links()
        with contextlib.suppress(Missing), self.explaining(folder), self._get(f"{address}/{mark}{query}") as page:
            links.read(page)
        names = [name for name in links.names if wanted(name.rstrip("/"))]
        chosen = {urls.exact(urls.join(folder, name)): name.endswith("/") for name in names}

        def look_up(url: str) -> Entry | str:
            return url if chosen[url] else retrying(lambda: self.stat(url)) or url

        with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:
            return list(pool.map(look_up, chosen))

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink) -> None:
        with contextlib.ExitStack() as cleanup:
            with self.explaining(entry.url):
                response = cleanup.enter_context(self._get(entry.url, start, stop))
            if entry.version and _version(response) != entry.version:
                raise changed(entry.url)
            position = _first_byte(response)
            if position > start:
                raise Error(f"The server of {entry.url} sent other bytes than were asked for. Download it first.")
            while position < stop:
                with self.explaining(entry.url):
                    piece = response.body.read(min(_READ_BYTES, stop - position))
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
    return UsageError(f"Cannot write to {url}: HTTP is read-only. Choose a folder or an object store.")


def _first_byte(response: Answer) -> int:
    stated = re.search(r"(\d+)-", response.headers.get("Content-Range", ""))
    return int(stated[1]) if stated and response.status == 206 else 0


def _size(response: Answer) -> int:
    stated = response.headers.get("Content-Range" if response.status == 206 else "Content-Length", "")
    if (total := stated.rpartition("/")[2]).isdecimal():
        return int(total)
    if response.status == 206:
        raise Error(f"The server does not tell the size of {response.url}. Download the file first.")
    return sum(len(piece) for piece in iter(lambda: response.body.read(PIECE_BYTES), b""))


def _version(response: Answer) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
