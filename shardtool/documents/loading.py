"""Finding a manifest, or its copy in a staged folder."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from shardtool.core import urls
from shardtool.core.errors import BadInput, Error
from shardtool.core.urls import Entry
from shardtool.documents import codec
from shardtool.documents.index import MANIFEST_NAME
from shardtool.documents.manifest import Manifest
from shardtool.documents.staged import StagedFolder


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


def load_manifest(
    url: str, folder: StagedFolder, storage_options: Mapping[str, Any] | None, warn: Callable[[str], None] | None = None
) -> tuple[Manifest, str]:
    """The manifest at `url` and its own URL, from the folder's copy when the original is out of reach.

    A caller that wants to be told of that also waits longer for the original.
    """
    local = _LocalFiles()
    originals = url, urls.join(url, MANIFEST_NAME)
    copies = [(copy, original) for original in originals if (copy := local.stat(folder.copy_path(original)))]
    store: codec.Readable = local
    if not urls.is_local(url):
        from shardtool.storage import Storage

        store = Storage(storage_options).impatient() if copies and not warn else Storage(storage_options)
    try:
        entry = find_manifest(store, url)
        return codec.read(store, entry, Manifest), entry.url
    except (Error, OSError) as error:
        if not copies or isinstance(error, BadInput):
            raise
        if warn:
            warn(f"Used the copy of {url} in {folder.path}, since the original is out of reach: {error}")
        copy, original = copies[0]
        return codec.read(local, copy, Manifest), original
