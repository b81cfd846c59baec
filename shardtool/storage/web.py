"""Files on a web server, with or without support for ranges.

Not through fsspec's driver. Its reads return the whole file when a server ignores Range, and aiohttp, which it is built
on, took three times as much CPU for each byte.
"""

import contextlib
import re
import ssl
from collections.abc import Generator, Iterator, Mapping, Sequence
from html.parser import HTMLParser
from http.cookiejar import DefaultCookiePolicy
from typing import Any, NoReturn
from urllib.parse import unquote, unquote_to_bytes, urljoin, urlsplit

import requests
from urllib3 import exceptions as failures

from shardtool.core import urls
from shardtool.core.errors import Error, UsageError
from shardtool.core.threads import in_threads
from shardtool.core.urls import Entry
from shardtool.storage.backend import Denied, Fence, Missing, NameFilter, Sink, Transient, changed, missing
from shardtool.storage.retries import retrying
from shardtool.storage.store import Store, asked_delay, may_pass

_READ_BYTES = 2**18  # what a broken connection can lose
_SHORT_BODY_BYTES = 2**16
_TIMEOUT_SECONDS = 15
_CONNECTIONS, _LOOKUPS_AT_ONCE = 32, 8


class _Links(HTMLParser):
    """The names that a folder's index page lists. Those of folders end in a slash.

    fsspec's `ls` is not used, since it listed only one of `a.jsonl` and `http-logs.jsonl`, and put a signed query
    into the middle of each URL.
    """

    def __init__(self, folder: str, page: str) -> None:
        super().__init__()
        self.names: list[str] = []
        self._folder = folder.partition("?")[0]
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        link = unquote(urljoin(self._folder, re.split("[?#]", dict(attrs).get("href") or "")[0]))
        name = link.removeprefix(unquote(self._folder))
        if tag == "a" and re.fullmatch(r"[^/]+/?", name) and name.strip("./"):
            self.names.append(name)


class _Session(requests.Session):
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        super().__init__()
        self._private = ["Authorization", *headers]
        # Some CDNs block the agents of Python's libraries.
        self.headers.update({"User-Agent": "shardtool", "Accept-Encoding": "identity"})
        self.headers.update({name: str(value) for name, value in headers.items()})
        site = urlsplit(url)
        login: Any = unquote_to_bytes(site.username or ""), unquote_to_bytes(site.password or "")
        self.auth = login if site.username else lambda request: request  # With None, ~/.netrc would be used.
        self.cookies.set_policy(DefaultCookiePolicy(allowed_domains=()))  # Threads cannot share a jar that changes.
        system = ssl.get_default_verify_paths()
        self.verify = system.cafile or system.capath or True
        for scheme in "http://", "https://":
            self.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        """On a redirect to another site, requests would drop only Authorization. Any header may be a login."""
        if self.should_strip_auth(response.request.url, prepared_request.url):
            for name in self._private:
                prepared_request.headers.pop(name, None)


class WebBackend(Store):
    def _connect(self, url: str, options: Mapping[str, Any]) -> _Session:
        return _Session(url, options.get("headers", {}))

    def _explain(self, url: str, error: Exception) -> Error:
        if isinstance(error, requests.HTTPError | requests.TooManyRedirects) and error.response is not None:
            return _refusal(url, error.response)
        if isinstance(error, requests.RequestException) and error.args and isinstance(error.args[0], Exception):
            error = getattr(error.args[0], "reason", error.args[0])  # The wrappers quote the query.
        what = f"{url}: {self._describe(error)}."
        if "CERTIFICATE_VERIFY_FAILED" in what:
            return Error(f"Cannot trust {what} Check the address, or name its authority in REQUESTS_CA_BUNDLE.")
        if isinstance(error, failures.ConnectTimeoutError | failures.ProxyError):
            return self._unreachable(what)
        if isinstance(error, failures.ProtocolError | failures.TimeoutError | failures.SSLError):
            return Transient(what)
        return super()._explain(url, error)

    @contextlib.contextmanager
    def _get(self, url: str, start: int = 0, stop: int = 0) -> Iterator[requests.Response]:
        headers = {"Range": f"bytes={start}-{stop - 1}"} if stop else {}
        with self._driver.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
            self.answered.set()
            if response.status_code >= 300 and response.status_code != 416:
                raise requests.HTTPError(response=response)
            yield response
            if (left := response.raw.length_remaining) is not None and left <= _SHORT_BODY_BYTES:
                response.raw.drain_conn()  # which hands the connection back, fit for the next request

    def _look_up(self, url: str) -> Entry | None:
        # This uses GET and not HEAD, because a signed URL is valid for one method only.
        with contextlib.suppress(Missing), self._explaining(url), self._get(url, 0, 1) as response:
            if urlsplit(url).path and not urlsplit(response.url).path.endswith("/"):
                return Entry(url, 0) if response.status_code == 416 else Entry(url, _size(response), _version(response))
        return None

    def children(self, folder: str, wanted: NameFilter, name_start: str = "") -> list[Entry | str]:
        address, mark, query = folder.partition("?")
        names = []
        with contextlib.suppress(Missing), self._explaining(folder), self._get(f"{address}/{mark}{query}") as page:
            if (kind := page.headers.get("Content-Type", "").lower()).startswith("text/html"):
                page.encoding = page.encoding if "charset" in kind else "utf-8"
                names = [name for name in _Links(page.url, page.text).names if wanted(name.rstrip("/"))]
                if page.raw.length_remaining:  # urllib3 1 does not check this.
                    raise Transient(f"{folder}: the response ended early.")
        is_folder = {urls.exact(urls.join(folder, name)): name.endswith("/") for name in names}

        def child(url: str) -> Entry | str:
            return url if is_folder[url] else retrying(lambda: self.stat(url)) or url

        return in_threads(child, is_folder, _LOOKUPS_AT_ONCE)

    def _pieces(self, entry: Entry, start: int, stop: int) -> Generator[bytes, None, None]:
        with self._explaining(entry.url), self._get(entry.url, start, stop) as response:
            if response.status_code == 416 or entry.version not in ("", _version(response)):
                raise changed(entry.url)
            stated = re.search(r"(\d+)-", response.headers.get("Content-Range", ""))
            position = int(stated[1]) if stated and response.status_code == 206 else 0
            if position > start:
                raise Error(f"The server of {entry.url} sent other bytes than were asked for. Download it first.")
            while position < stop and (piece := response.raw.read(min(_READ_BYTES, stop - position))):
                if position + len(piece) > start:
                    yield piece[max(0, start - position) :]
                position += len(piece)

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink, any_thread: bool = False) -> None:
        with contextlib.closing(self._pieces(entry, start, stop)) as pieces:
            for piece in pieces:
                sink(piece)

    def create(self, url: str, fence: Fence | None) -> NoReturn:
        raise _read_only(url)

    def remove(self, urls: Sequence[str]) -> None:
        raise _read_only(urls[0])


def _read_only(url: str) -> UsageError:
    return UsageError(f"Cannot write to {url}: HTTP is read-only. Choose a folder or an object store.")


def _refusal(url: str, response: requests.Response) -> Error:
    what = f"{url}: HTTP Error {response.status_code}: {response.reason}."
    if response.status_code in (404, 410):
        return missing(url)
    if not may_pass(response.status_code):
        kind = Denied if response.status_code == 403 else Error
        return kind(f"Cannot use {what} Check the credentials and each --storage-option.")
    fault = Transient(what)
    fault.retry_after = asked_delay(response.headers)
    return fault


def _size(response: requests.Response) -> int:
    stated = response.headers.get("Content-Range" if response.status_code == 206 else "Content-Length", "")
    if (total := stated.rpartition("/")[2]).isdecimal():
        return int(total)
    if response.status_code == 206:
        raise Error(f"The server does not tell the size of {response.url}. Download the file first.")
    return sum(map(len, response.raw.stream(_READ_BYTES, decode_content=False)))


def _version(response: requests.Response) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
