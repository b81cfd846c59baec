"""Removing staged files that nothing needs. A file that shardtool did not name is never touched."""

import contextlib
import os
from collections.abc import Collection, Sequence

from shardtool.cache.files import Lock, Locks, cached_files, caches_in
from shardtool.documents.manifest import Manifest
from shardtool.documents.staged import StagedFolder
from shardtool.folder.inventory import own_files, sizes_of
from shardtool.storage.local import PARTIAL_SUFFIX, try_lock


def prune_caches(
    folder: StagedFolder, manifests: Sequence[Manifest], dry_run: bool
) -> tuple[dict[str, int], dict[str, int]]:
    """Empties the caches of other data. Returns the files with their sizes, and those that it left to their readers."""
    needed = {folder.holding(manifest).shards for manifest in manifests}
    removed: dict[str, int] = {}
    in_use: dict[str, int] = {}
    for cache in caches_in(folder):
        if cache not in needed:
            locks = Locks(cache)
            is_free = locks.try_take(Lock.IN_USE)
            sizes = sizes_of(cached_files(cache))
            (removed if is_free else in_use).update(sizes)
            for path in sizes if is_free and not dry_run else ():
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
            locks.close()
    return removed, in_use


def remove_abandoned(folder: StagedFolder, keep: Collection[str]) -> None:
    """Remove the unfinished files of killed processes. A live process holds a lock on its own."""
    for path in own_files(folder):
        if path.endswith(PARTIAL_SUFFIX) and path not in keep:
            with contextlib.suppress(FileNotFoundError, PermissionError), open(path, "r+b") as file:
                if try_lock(file.fileno(), if_unsupported=False) and os.path.samestat(
                    os.fstat(file.fileno()), os.stat(path)
                ):
                    os.unlink(path)
