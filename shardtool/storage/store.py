"""What the backends of all stores share."""

import contextlib
import threading
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from shardtool.core import urls
from shardtool.core.errors import Error, refuse_if_out_of_files
from shardtool.core.urls import Entry
from shardtool.storage.backend import Backend, Denied, Fence, Transient, Unreachable, Write, missing
from shardtool.storage.findings import Findings


def may_pass(http_status: int) -> bool:
    return http_status in (408, 429) or (http_status >= 500 and http_status != 501)


def asked_delay(headers: Mapping[str, str]) -> float:
    """The seconds that a server's Retry-After asks for."""
    import urllib3

    with contextlib.suppress(urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0"))
    return 0.0


class Store(Backend):
    """It turns its driver's exceptions into messages that hold no secret."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._secrets = [value for value in _strings(options) if len(value) >= 6 and "://" not in value]
        self.answered = threading.Event()
        self._options = options
        self._driver = self._new_driver(url)

    def knowing(self, findings: Findings) -> "Store":
        """This store as one run sees it. A process's runs share their clients."""
        return self

    def _new_driver(self, url: str) -> Any:
        try:
            return self._connect(url, self._options)
        except Error:
            raise
        except Exception as error:
            refuse_if_out_of_files(error)
            raise Error(
                f"Cannot open {url}: {self._describe(error)}. Check the URL and each --storage-option."
            ) from None

    @abstractmethod
    def _connect(self, url: str, options: Mapping[str, Any]) -> Any: ...

    @abstractmethod
    def _look_up(self, url: str) -> Entry | None: ...

    @abstractmethod
    def create(self, url: str, fence: Fence | None) -> contextlib.AbstractContextManager[Write]: ...

    def stat(self, url: str) -> Entry | None:
        try:
            return self._look_up(url)
        except Denied:
            if self._is_no_file(url):
                return None
            raise

    def _is_no_file(self, url: str) -> bool:
        """Whether a name that was denied is known not to be a file. An unlistable bucket denies a dataset's folder."""
        with contextlib.suppress(Denied):
            return self._look_up(urls.exact(urls.join(url, "index.json"))) is not None
        return False

    def walk(self, folder: str) -> list[Entry]:
        children = self.children(folder, bool)
        return [entry for each in children for entry in (self.walk(each) if isinstance(each, str) else [each])]

    def _describe(self, error: BaseException) -> str:
        text = str(error).rstrip(". ") or type(error).__name__
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _explain(self, url: str, error: Exception) -> Error:
        if isinstance(error, FileNotFoundError):
            return missing(url)
        if isinstance(error, ConnectionError | TimeoutError):
            return Transient(f"{url}: {self._describe(error)}.")
        return Error(f"Cannot use {url}: {self._describe(error)}. Check the credentials and each --storage-option.")

    def _unreachable(self, message: str) -> Transient:
        """The error for a failed connection. A server that has answered before is retried for longer."""
        return Transient(message) if self.answered.is_set() else Unreachable(message)

    @contextlib.contextmanager
    def _explaining(self, url: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            refuse_if_out_of_files(error)
            # The driver's own exception may quote a secret, so it is not chained.
            raise self._explain(url, error) from None


def _strings(options: Mapping[str, Any]) -> Iterator[str]:
    for value in options.values():
        if isinstance(value, Mapping):
            yield from _strings(value)
        elif isinstance(value, str):
            yield value
