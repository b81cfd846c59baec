"""Files on a web server, with or without support for ranges."""

import base64
import contextlib
import functools
import os
import re
import ssl
import time
import urllib.request
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from email.utils import mktime_tz, parsedate_tz
from html.parser import HTMLParser
from typing import Any, NoReturn
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from shardtool.core import urls
from shardtool.core.errors import Error, UsageError, explaining_os_errors
from shardtool.core.urls import Entry
from shardtool.storage.backend import Denied, Fence, Missing, NameFilter, Transient, changed, missing, retrying
from shardtool.storage.streaming import StreamingBackend, may_pass

_SESSION = {
    "timeout": aiohttp.ClientTimeout(sock_connect=15, sock_read=15),
    "headers": {"User-Agent": "shardtool", "Accept-Encoding": "identity"},  # Some CDNs block Python's own agents.
    "auto_decompress": False,
    "max_field_size": 2**16,  # of a header
}
_MOST_REDIRECTS = 10
_LOOKUPS_AT_ONCE = 8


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


class WebBackend(StreamingBackend):
    """It serves one site, with one login."""

    _authority_variable = "REQUESTS_CA_BUNDLE"

    def _connect(self, url: str, options: Mapping[str, Any]) -> Any:
        self._site = site = urlsplit(url)
        self._login = {name.lower(): str(value) for name, value in options.get("headers", {}).items()}
        if site.username:
            login = unquote(f"{site.username}:{site.password or ''}")
            self._login["authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
        return HTTPFileSystem(encoded=True, client_kwargs=_SESSION, skip_instance_cache=True)

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
        with explaining_os_errors(bundle or ""):
            if bundle and os.path.isdir(bundle):
                return ssl.create_default_context(capath=bundle)
            return ssl.create_default_context(cafile=bundle)

    @contextlib.asynccontextmanager
    async def _get(self, url: str, start: int = 0, stop: int = 0) -> AsyncIterator[aiohttp.ClientResponse]:
        """Redirects are followed here, because aiohttp would send the user's own headers on to another site."""
        session, target = await self._filesystem.set_session(), urlsplit(url)
        for redirects_left in reversed(range(_MOST_REDIRECTS)):
            headers = {"range": f"bytes={start}-{stop - 1}"} if stop else {}
            headers |= self._login if _is_same_site(self._site, target) else {}
            address = self._filesystem.encode_url(_encoded(target))
            route = {"proxy": _proxy(target), "ssl": self._tls if target.scheme == "https" else True}
            async with session.get(address, headers=headers, allow_redirects=False, **route) as response:
                self._has_answered = True
                if 300 < response.status < 400 and "Location" in response.headers and redirects_left:
                    target = urlsplit(urljoin(str(address), response.headers["Location"]))
                elif response.status < 300 or response.status == 416:
                    yield response
                    return
                else:
                    raise _refusal(url.rstrip("/"), response)

    def _look_up(self, url: str) -> Entry | None:
        async def look_up() -> Entry | None:
            # This uses GET and not HEAD, because a signed URL is valid for one method only.
            async with self._get(url, 0, 1) as response:
                if response.url.path.endswith("/"):
                    return None
                return (
                    Entry(url, 0) if response.status == 416 else Entry(url, await _size(response), _version(response))
                )

        with contextlib.suppress(Missing), self._explaining(url):
            entry: Entry | None = sync(self._filesystem.loop, look_up)
            return entry if urlsplit(url).path else None
        return None

    def children(self, folder: str, wanted: NameFilter, name_start: str = "") -> list[Entry | str]:
        async def read_page() -> list[str]:
            address, mark, query = folder.partition("?")
            async with self._get(f"{address}/{mark}{query}") as page:
                text = await page.text(errors="replace") if page.content_type == "text/html" else ""
                return _Links(str(page.url), text).names

        names = []
        with contextlib.suppress(Missing), self._explaining(folder):
            names = [name for name in sync(self._filesystem.loop, read_page) if wanted(name.rstrip("/"))]
        is_folder = {urls.exact(urls.join(folder, name)): name.endswith("/") for name in names}

        def child(url: str) -> Entry | str:
            return url if is_folder[url] else retrying(lambda: self.stat(url)) or url

        with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:
            return list(pool.map(child, is_folder))

    @contextlib.asynccontextmanager
    async def _open(self, entry: Entry, start: int, stop: int) -> AsyncIterator[tuple[int, Any]]:
        async with self._get(entry.url, start, stop) as response:
            if response.status == 416 or entry.version not in ("", _version(response)):
                raise changed(entry.url)
            stated = re.search(r"(\d+)-", response.headers.get("Content-Range", ""))
            first = int(stated[1]) if stated and response.status == 206 else 0
            if first > start:
                raise Error(f"The server of {entry.url} sent other bytes than were asked for. Download it first.")
            yield first, response.content

    def create(self, url: str, fence: Fence | None) -> NoReturn:
        raise _read_only(url)

    def remove(self, urls: Sequence[str]) -> None:
        raise _read_only(urls[0])


def _read_only(url: str) -> UsageError:
    return UsageError(f"Cannot write to {url}: HTTP is read-only. Choose a folder or an object store.")


def _is_same_site(first: SplitResult, then: SplitResult) -> bool:
    """Whether a login for the first may be sent to the second."""
    is_upgrade = (first.scheme, first.port, then.scheme, then.port) == ("http", None, "https", None)
    return first.hostname == then.hostname and (is_upgrade or (first.scheme, first.port) == (then.scheme, then.port))


def _encoded(url: SplitResult) -> str:
    """Without its login. Escapes stay as they are, since aiohttp's rewriting of them would break a signature."""
    host = url.netloc.rpartition("@")[2].encode("idna").decode()
    path, query = quote(url.path, safe="/%=:@+,;~"), quote(url.query, safe="/%=:@+,;~?&!$'()*")
    return re.sub("%(?![0-9a-fA-F]{2})", "%25", SplitResult(url.scheme, host, path, query, "").geturl())


def _proxy(url: SplitResult) -> str | None:
    is_direct = urllib.request.proxy_bypass(url.netloc.rpartition("@")[2])
    proxy = None if is_direct else urllib.request.getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _refusal(url: str, response: aiohttp.ClientResponse) -> Error:
    what = f"{url}: HTTP Error {response.status}: {response.reason}."
    if response.status in (404, 410):
        return missing(url)
    if not may_pass(response.status):
        kind = Denied if response.status == 403 else Error
        return kind(f"Cannot use {what} Check the credentials and each --storage-option.")
    fault, asked = Transient(what), response.headers.get("Retry-After", "")
    if date := parsedate_tz(asked):
        fault.retry_after = mktime_tz(date) - time.time()
    elif asked.isdecimal():
        fault.retry_after = int(asked)
    return fault


async def _size(response: aiohttp.ClientResponse) -> int:
    stated = response.headers.get("Content-Range" if response.status == 206 else "Content-Length", "")
    if (total := stated.rpartition("/")[2]).isdecimal():
        await response.content.read(1)  # which frees the connection for the next request
        return int(total)
    if response.status == 206:
        raise Error(f"The server does not tell the size of {response.url}. Download the file first.")
    return sum([len(piece) async for piece in response.content.iter_any()])


def _version(response: aiohttp.ClientResponse) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
