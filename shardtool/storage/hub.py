"""The Hugging Face Hub, which a run reads at one commit.

Its driver keeps listings for ever but reads from the tip of the branch, so a commit between two reads would go unseen.
"""

import contextlib
import copy
import itertools
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardtool.core.errors import Error
from shardtool.core.urls import Entry
from shardtool.storage.backend import Missing, NameFilter, Sink, Transient, changed, missing
from shardtool.storage.findings import Findings
from shardtool.storage.generic import GenericBackend

_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 15
_HAS_WRITTEN = "written to the Hub"


class HubBackend(GenericBackend):
    _read_bytes = 32 * 2**20  # the Hub counts requests, not bytes
    _read_options = {"cache_type": "none"}  # or the driver reads ahead, and throws that away
    _findings: Findings

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._lock = threading.Lock()

    def knowing(self, findings: Findings) -> "HubBackend":
        own = copy.copy(self)
        own._findings = findings
        return own

    def _explain(self, url: str, error: Exception) -> Error:
        from huggingface_hub.errors import EntryNotFoundError, OfflineModeIsEnabled

        if isinstance(error, EntryNotFoundError):  # from older drivers, for a file whose folder is missing too
            return missing(url)
        if isinstance(error, OfflineModeIsEnabled):
            return Error(f"Cannot use {url} while HF_HUB_OFFLINE is set. Unset it, or download the files first.")
        fault = super()._explain(url, error)
        headers = getattr(getattr(error, "response", None), "headers", {})
        # The Hub says how many requests remain, and in how many seconds there will be more.
        if isinstance(fault, Transient) and (spent := re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))):
            fault.retry_after = int(spent[1])
        return fault

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        """Threads take turns, so that they share one answer and do not each make the request."""
        with self._lock:
            listings = self._driver.dircache
            known = len(listings)
            try:
                yield
            except Transient:
                # Older drivers keep the first pages of a listing that broke off, and would give them for the whole.
                while len(listings) > known:
                    listings.popitem()
                raise

    def _at_commit(self, url: str) -> str:
        """The same place in the commit that the run reads. A run that writes must see its own commits."""
        url, follows_tip = url.rstrip("/"), self._findings.get(_HAS_WRITTEN)
        above = list(itertools.accumulate(url.split("/"), "{}/{}".format))
        for root in () if follows_tip else above:
            if fixed := self._findings.get(root):
                return fixed + url.removeprefix(root)
        with self._explaining(url):
            place = self._driver.resolve_path(url)
            if not hasattr(place, "revision") or _COMMIT.fullmatch(place.revision):  # a bucket has no commits
                return url
            fixed = self._tip(place)
        root = above[-2 - place.path_in_repo.count("/")] if place.path_in_repo else url
        return (fixed if follows_tip else self._findings.record(root, fixed)) + url.removeprefix(root)

    def _tip(self, place: Any) -> str:
        """The URL of a branch's latest commit."""
        from huggingface_hub import HfApi

        hub: Any = HfApi(endpoint=self._driver.endpoint, token=self._driver.token)
        info = hub.repo_info(
            place.repo_id, repo_type=place.repo_type, revision=place.revision, expand=["sha"], timeout=_TIMEOUT_SECONDS
        )
        kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
        return f"hf://{kind}{place.repo_id}@{info.sha}"

    def _entry_at_commit(self, url: str) -> Entry | None:
        with self._asking(), contextlib.suppress(Missing):
            return super().stat(self._at_commit(url))
        return None

    def stat(self, url: str) -> Entry | None:
        entry = self._entry_at_commit(url)
        return entry and entry._replace(url=url)

    def children(self, folder: str, wanted: NameFilter, name_start: str = "") -> list[Entry | str]:
        with self._asking(), contextlib.suppress(Missing):
            fixed = self._at_commit(folder)
            return [
                folder + each.removeprefix(fixed) if isinstance(each, str) else _moved(each, fixed, folder)
                for each in super().children(fixed, wanted)
            ]
        return []

    def walk(self, folder: str) -> list[Entry]:
        with self._asking(), contextlib.suppress(Missing):
            fixed = self._at_commit(folder)
            return [_moved(entry, fixed, folder) for entry in super().walk(fixed)]
        return []

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink, any_thread: bool = False) -> None:
        # Another run may have listed the file, at another commit. Any commit that has the same content will do.
        fixed = self._entry_at_commit(entry.url)
        if not fixed or entry.version not in ("", fixed.version):
            raise changed(entry.url) if fixed else missing(entry.url)
        super().receive(entry._replace(url=fixed.url), start, stop, sink)

    def _put(self, path: str, url: str) -> None:
        self._findings.record(_HAS_WRITTEN)
        super()._put(path, url)

    def remove(self, urls: Sequence[str]) -> None:
        self._findings.record(_HAS_WRITTEN)
        super().remove(urls)


def _moved(entry: Entry, folder: str, to: str) -> Entry:
    return entry._replace(url=to + entry.url.removeprefix(folder))
