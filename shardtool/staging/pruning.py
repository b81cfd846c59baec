"""Removing staged files that nothing needs. A file that shardtool did not name is never touched."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence

from shardtool.core.errors import Error
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest, Shares
from shardtool.documents.staged import StagedFolder
from shardtool.storage import Storage
from shardtool.storage.local import PARTIAL_SUFFIX, try_lock


def _own_files(folder: StagedFolder) -> Iterator[str]:
    for place in (folder.manifests, folder.shards):
        for name in sorted(os.listdir(place)) if os.path.isdir(place) else ():
            if folder.OWN_NAME.fullmatch(name):
                yield os.path.join(place, name)


def unneeded(folder: StagedFolder, manifests: Sequence[tuple[Manifest, int]], keep: Collection[str]) -> dict[str, int]:
    """Paths and sizes, in an order that is safe to stop in: markers, then offset indexes, then data."""
    needed = set(keep)
    identities = [folder.identity(manifest) for manifest, _ in manifests]
    for (manifest, own_node), identity in zip(manifests, identities, strict=True):
        shares = Shares(manifest)
        for node in {own_node, *folder.staged_nodes(identity)} & set(range(len(manifest.nodes))):
            needed.add(folder.marker_path(identity, node))
            for dataset, shard in shares.of_node(node):
                files = folder.shard(manifest.datasets[dataset], manifest.datasets[dataset].shards[shard])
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


def remove_abandoned(folder: StagedFolder, keep: Collection[str]) -> None:
    """Remove the unfinished files of killed processes. A live process holds a lock on its own."""
    for path in _own_files(folder):
        if path.endswith(PARTIAL_SUFFIX) and path not in keep:
            with contextlib.suppress(FileNotFoundError, PermissionError), open(path, "r+b") as file:
                if try_lock(file.fileno(), if_unsupported=False) and os.path.samestat(
                    os.fstat(file.fileno()), os.stat(path)
                ):
                    os.unlink(path)
