"""Removing staged files that nothing needs. A file that shardtool did not name is never touched."""

import contextlib
import glob
import os
from collections.abc import Collection, Iterator, Sequence

from shardtool.core.errors import Error
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest, Shares
from shardtool.documents.staged import StagedFolder
from shardtool.staging.cache.locks import Lock, Locks
from shardtool.staging.cache.pool import files_by_shard
from shardtool.storage import Storage
from shardtool.storage.local import PARTIAL_SUFFIX, try_lock


def _own_files(folder: StagedFolder) -> Iterator[str]:
    for place in (folder.manifests, folder.shards):
        for name in sorted(os.listdir(place)) if os.path.isdir(place) else ():
            if folder.OWN_NAME.fullmatch(name):
                yield os.path.join(place, name)


def unneeded(
    folder: StagedFolder, manifests: Sequence[tuple[Manifest, int]], keep: Collection[str], other_nodes: bool
) -> dict[str, int]:
    """Paths and sizes, in an order that is safe to stop in: markers, then offset indexes, then data.

    The shares of the manifests' other nodes count as needed, unless `other_nodes` is set.
    """
    needed = set(keep)
    identities = [folder.identity(manifest) for manifest, _ in manifests]
    for (manifest, own_node), identity in zip(manifests, identities, strict=True):
        shares, own = Shares(manifest), folder.holding(manifest)
        for node in {own_node, *([] if other_nodes else folder.staged_nodes(identity))} & set(
            range(len(manifest.nodes))
        ):
            needed.add(folder.marker_path(identity, node))
            for dataset, shard in shares.of_node(node):
                files = own.shard(manifest.datasets[dataset], manifest.datasets[dataset].shards[shard])
                needed |= {*files.data_paths, files.offsets}

    def is_needed_copy(path: str) -> bool:
        with contextlib.suppress(Error):
            return (
                path.endswith(".json")
                and folder.identity(codec.read(Storage(), Storage().entry(path), Manifest)) in identities
            )
        return False

    spare = [path for path in _own_files(folder) if path not in needed and not is_needed_copy(path)]
    spare.sort(key=lambda path: (".node-" not in os.path.basename(path), not path.endswith(".idx")))
    sizes = {}
    for path in spare:
        with contextlib.suppress(FileNotFoundError):  # a dry run takes no lock
            sizes[path] = os.lstat(path).st_size
    return sizes


def prune_caches(
    folder: StagedFolder, manifests: Sequence[Manifest], dry_run: bool
) -> tuple[dict[str, int], dict[str, int]]:
    """Empties the caches of other data. Returns the files with their sizes, and those that it left to their readers."""
    needed = {folder.holding(manifest).shards for manifest in manifests}
    removed: dict[str, int] = {}
    in_use: dict[str, int] = {}
    for cache in sorted(set(glob.glob(f"{glob.escape(folder.caches)}/{'[0-9a-f]' * 32}/locks"))):
        if (place := os.path.dirname(cache)) not in needed:
            locks = Locks(place)
            is_free = locks.try_take(Lock.IN_USE)
            names = sorted(
                (match[0] for files in files_by_shard(place).values() for match in files),
                key=lambda name: not name.endswith(".idx"),
            )
            for path in (os.path.join(place, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    (removed if is_free else in_use)[path] = os.lstat(path).st_size
                    if is_free and not dry_run:
                        os.unlink(path)
            locks.close()
    return removed, in_use


def remove_abandoned(folder: StagedFolder, keep: Collection[str]) -> None:
    """Remove the unfinished files of killed processes. A live process holds a lock on its own."""
    for path in _own_files(folder):
        if path.endswith(PARTIAL_SUFFIX) and path not in keep:
            with contextlib.suppress(FileNotFoundError, PermissionError), open(path, "r+b") as file:
                if try_lock(file.fileno(), if_unsupported=False) and os.path.samestat(
                    os.fstat(file.fileno()), os.stat(path)
                ):
                    os.unlink(path)
