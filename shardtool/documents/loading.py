"""Finding a manifest, or its copy in a staged folder."""

import os
from collections.abc import Mapping
from typing import Any

from shardtool.core import urls
from shardtool.core.doubts import Accepted
from shardtool.core.errors import BadInput, Error, explaining_os_errors
from shardtool.core.urls import Entry
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest
from shardtool.documents.staged import StagedFolder

MANIFEST_NAME = "manifest.json"


class _LocalFiles:
    """All that a training process needs of `storage`, unless its manifest is remote."""

    def stat(self, url: str) -> Entry | None:
        try:
            os.stat(url)
        except PermissionError:
            raise
        except OSError:
            return None
        return Entry(url, os.path.getsize(url)) if os.path.isfile(url) else None

    def read(self, entry: Entry, start: int = 0, stop: int | None = None) -> bytes:
        with open(entry.url, "rb") as file:
            file.seek(start)
            return file.read(None if stop is None else stop - start)


def find_manifest(store: codec.Readable, url: str) -> Entry:
    """A dataset's folder stands for the manifest in it."""
    if entry := store.stat(url) or store.stat(urls.join(url, MANIFEST_NAME)):
        return entry
    raise Error(f"There is no manifest at {url}. Check the path; `shardtool reshard` or `plan` writes one.")


def store_of(url: str, storage_options: Mapping[str, Any] | None) -> codec.Readable:
    if urls.is_local(url):
        return _LocalFiles()
    from shardtool.storage import Storage

    return Storage(storage_options)


def load_manifest(
    url: str, folder: StagedFolder, storage_options: Mapping[str, Any] | None, accept: Accepted
) -> tuple[Manifest, str]:
    """The manifest at `url` and its own URL. The folder's copy stands in for it only if that is accepted."""
    local, store = _LocalFiles(), store_of(url, storage_options)
    try:
        with explaining_os_errors():
            entry = find_manifest(store, url)
            return codec.read(store, entry, Manifest), entry.url
    except Error as error:
        originals = url, urls.join(url, MANIFEST_NAME)
        copies = [(copy, original) for original in originals if (copy := local.stat(folder.copy_path(original)))]
        if not copies or isinstance(error, BadInput):
            raise
        if "local-copy" not in accept:
            raise Error(
                f"{error} The copy in {folder.path} may be older than the one that other nodes read. To use it, pass "
                '--accept local-copy, or accept=["local-copy"] in Python.'
            ) from error
        copy, original = copies[0]
        return codec.read(local, copy, Manifest), original
