"""The Hugging Face Hub, read at one commit.

Its driver keeps listings for ever but reads from the tip of the branch, so a commit between two reads would go unseen.
"""

import contextlib
import re
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardtool.core.urls import Entry
from shardtool.storage.backend import Missing, NameFilter, Sink, changed, missing
from shardtool.storage.generic import GenericBackend

_COMMIT = re.compile(r"[0-9a-f]{40}")
_TRUSTED_SECONDS = 10.0  # Asking for the tip at every look-up would meet the Hub's limit on requests.


class _Tip(NamedTuple):
    commit: str
    seen_at: float


class HubBackend(GenericBackend):
    _read_bytes = 32 * 2**20  # the Hub counts requests, not bytes
    _read_options = {"cache_type": "none"}  # or the driver reads ahead, and throws that away

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._tips: dict[tuple[str, str, str], _Tip] = {}
        self._asking = threading.RLock()  # so that threads share one answer, and do not each make the request

    def _pinned(self, url: str, trusted_seconds: float) -> str:
        """The same place in the latest commit that is known."""
        from huggingface_hub import HfApi

        with self._asking, self._explaining(url):
            place = self._driver.resolve_path(url)
            if not hasattr(place, "revision") or _COMMIT.fullmatch(place.revision):  # a bucket has no commits
                return url
            branch = place.repo_type, place.repo_id, place.revision
            if branch not in self._tips or time.monotonic() - self._tips[branch].seen_at >= trusted_seconds:
                hub: Any = HfApi(endpoint=self._driver.endpoint, token=self._driver.token)
                info = hub.repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision, expand=["sha"])
                self._tips[branch] = _Tip(str(info.sha), time.monotonic())
            kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
            return f"hf://{kind}{place.repo_id}@{self._tips[branch].commit}/{place.path_in_repo}".rstrip("/")

    def _pinned_entry(self, url: str, trusted_seconds: float) -> Entry | None:
        with self._asking, contextlib.suppress(Missing):
            return super().stat(self._pinned(url, trusted_seconds))
        return None

    def stat(self, url: str) -> Entry | None:
        entry = self._pinned_entry(url, _TRUSTED_SECONDS) or self._pinned_entry(url, 0)
        return entry and entry._replace(url=url)

    def children(self, folder: str, wanted: NameFilter, name_start: str = "") -> list[Entry | str]:
        try:
            pinned = self._pinned(folder, _TRUSTED_SECONDS)
        except Missing:
            return []
        return [
            folder + each.removeprefix(pinned) if isinstance(each, str) else _moved(each, pinned, folder)
            for each in super().children(pinned, wanted)
        ]

    def walk(self, folder: str) -> list[Entry]:
        try:
            pinned = self._pinned(folder, 0)
        except Missing:
            return []
        return [_moved(entry, pinned, folder) for entry in super().walk(pinned)]

    def receive(self, entry: Entry, start: int, stop: int, sink: Sink, any_thread: bool = False) -> None:
        # Another process may have listed the file, at another commit. Any commit that has the same content will do.
        for trusted_seconds in float("inf"), 0:
            pinned = self._pinned_entry(entry.url, trusted_seconds)
            if pinned and entry.version in ("", pinned.version):
                return super().receive(entry._replace(url=pinned.url), start, stop, sink)
        raise changed(entry.url) if pinned else missing(entry.url)

    def _put(self, path: str, url: str) -> None:
        super()._put(path, url)
        with self._asking:
            self._tips.clear()

    def remove(self, urls: Sequence[str]) -> None:
        super().remove(urls)
        with self._asking:
            self._tips.clear()


def _moved(entry: Entry, folder: str, to: str) -> Entry:
    return entry._replace(url=to + entry.url.removeprefix(folder))
