"""One GET, over connections that are kept, with the login, proxy and certificates that the user has set."""

import base64
import contextlib
import os
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

import urllib3

_TIMEOUT_SECONDS = 15
_MOST_REDIRECTS = 10
_CONNECTIONS = 32
_SHORT_BODY_BYTES = 2**16


class Refusal(Exception):
    def __init__(self, response: Any) -> None:
        super().__init__(f"HTTP Error {response.status}: {response.reason}")
        self.status = response.status
        self.retry_after = 0.0
        with contextlib.suppress(urllib3.exceptions.InvalidHeader):
            self.retry_after = urllib3.Retry().get_retry_after(response) or 0.0


class Answer(NamedTuple):
    url: str  # after any redirects
    status: int
    headers: Mapping[str, str]
    body: Any


def _login(parts: SplitResult) -> str | None:
    login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return "Basic " + base64.b64encode(login.encode()).decode() if parts.username else None


def _is_same_site(first: SplitResult, then: SplitResult) -> bool:
    """Whether a login for the first may be sent to the second."""
    is_upgrade = (first.scheme, first.port, then.scheme, then.port) == ("http", None, "https", None)
    return first.hostname == then.hostname and (is_upgrade or (first.scheme, first.port) == (then.scheme, then.port))


class WebClient:
    def __init__(self, headers: Mapping[str, str]) -> None:
        self._headers = headers
        self._pools: dict[tuple[str | None, str | None], urllib3.PoolManager] = {}

    @contextlib.contextmanager
    def get(self, url: str, start: int = 0, stop: int | None = None) -> Iterator[Answer]:
        """Raises Refusal or one of urllib3's exceptions."""
        first = urlsplit(url)
        public = {"user-agent": "shardtool"}  # Some CDNs block those of Python's libraries.
        public |= {"range": f"bytes={start}-{stop - 1}"} if stop else {}
        private = {name.lower(): value for name, value in self._headers.items()}
        private |= {"authorization": login} if (login := _login(first)) else {}
        parts = first._replace(netloc=first.netloc.rpartition("@")[2], path=quote(first.path, safe="/%=:@+,;~"))
        for redirects_left in reversed(range(_MOST_REDIRECTS)):
            with self._request(parts, public | private if _is_same_site(first, parts) else public) as response:
                if (location := response.get_redirect_location()) and redirects_left:
                    parts = urlsplit(urljoin(parts.geturl(), location))
                    continue
                if response.status >= 300:
                    raise Refusal(response)
                yield Answer(parts.geturl(), response.status, response.headers, response)
                return

    @contextlib.contextmanager
    def _request(self, parts: SplitResult, headers: Mapping[str, str]) -> Iterator[Any]:
        # A body that ends early is handed over as far as it came, and the caller asks for the rest.
        reading = {"preload_content": False, "decode_content": False, "enforce_content_length": False}
        response: Any = self._pool(parts).urlopen("GET", parts.geturl(), redirect=False, headers=headers, **reading)
        try:
            yield response
            if response.length_remaining is not None and response.length_remaining <= _SHORT_BODY_BYTES:
                response.drain_conn()  # which hands the connection back, fit for the next request
        finally:
            response.close()
            response.release_conn()

    def _pool(self, parts: SplitResult) -> urllib3.PoolManager:
        proxy = None if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies().get(parts.scheme)
        bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
        if (proxy, bundle) not in self._pools:
            options: dict[str, Any] = {"maxsize": _CONNECTIONS, "timeout": _TIMEOUT_SECONDS, "retries": False}
            options["ca_cert_dir" if bundle and os.path.isdir(bundle) else "ca_certs"] = bundle
            self._pools[proxy, bundle] = _proxied(proxy, options) if proxy else urllib3.PoolManager(**options)
        return self._pools[proxy, bundle]


def _proxied(proxy: str, options: Mapping[str, Any]) -> urllib3.ProxyManager:
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    headers = {"Proxy-Authorization": login} if (login := _login(parts)) else {}
    return urllib3.ProxyManager(parts.geturl(), proxy_headers=headers, **options)
