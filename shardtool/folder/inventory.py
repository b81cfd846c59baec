"""Which files of a staged folder are shardtool's own, which of them a manifest needs, and which are being read."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from shardtool.core.errors import Error
from shardtool.documents import codec
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest
from shardtool.documents.shard_files import files_of
from shardtool.documents.staged import StagedFolder
from shardtool.documents.staged_shards import StagedShard
from shardtool.folder.origins import ORIGINS_ENDING, manifest_record
from shardtool.storage import Storage
from shardtool.storage.local import PARTIAL_SUFFIX, try_lock


def own_files(folder: StagedFolder) -> Iterator[str]:
    """Those outside its caches."""
    for place in (folder.manifests, folder.shards):
        for name in sorted(os.listdir(place)) if os.path.isdir(place) else ():
            if folder.OWN_NAME.fullmatch(name):
                yield os.path.join(place, name)


def sizes_of(paths: Iterable[str]) -> dict[str, int]:
    """A file that another process has just removed is left out."""
    sizes = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            sizes[path] = os.lstat(path).st_size
    return sizes


def copied_manifest(path: str) -> Manifest | None:
    """None if the file is not a sound copy of a manifest."""
    with contextlib.suppress(Error):
        return codec.read(Storage(), Storage().entry(path), Manifest) if path.endswith(".json") else None
    return None


def shards_of_nodes(folder: StagedFolder, manifest: Manifest, nodes: Iterable[int]) -> list[StagedShard]:
    shares, own, datasets = Holdings(manifest), folder.holding(manifest), manifest.datasets
    keys = sorted({key for node in nodes if node < len(manifest.nodes) for key in shares.of_node(node)})
    return [StagedShard.of(own, each) for dataset, shard in keys for each in files_of(datasets[dataset], shard)]


def unneeded(
    folder: StagedFolder, manifests: Sequence[tuple[Manifest, int]], keep: Collection[str], other_nodes: bool
) -> dict[str, int]:
    """Paths and sizes, in an order that is safe to stop in: markers, then offsets files, then data.

    The shares of the manifests' other nodes count as needed, unless `other_nodes` is set.
    """
    needed = set(keep)
    identities = [folder.identity(manifest) for manifest, _ in manifests]
    for (manifest, own_node), identity in zip(manifests, identities, strict=True):
        nodes = {own_node, *([] if other_nodes else folder.staged_nodes(identity))} & set(range(len(manifest.nodes)))
        needed |= {path(identity, node) for node in nodes for path in (folder.marker_path, folder.parts_path)}
        needed.add(manifest_record(folder, identity))
        for files in shards_of_nodes(folder, manifest, nodes):
            needed |= {*files.data_paths, files.offsets}

    def is_needed_copy(path: str) -> bool:
        manifest = copied_manifest(path)
        return manifest is not None and folder.identity(manifest) in identities

    spare = [path for path in own_files(folder) if path not in needed and not is_needed_copy(path)]
    spare.sort(key=lambda path: (".node-" not in os.path.basename(path), not path.endswith(".idx")))
    return sizes_of(spare)


@dataclass
class Users:
    """The running jobs. Each reader holds a shared lock on its node's marker, which lists the node's shards."""

    markers: set[str] = field(default_factory=set)
    stems: set[str] = field(default_factory=set)

    def use(self, path: str) -> bool:
        """Whether a job may be reading that marker, or that file of a shard."""
        name = os.path.basename(path)
        if ".node-" in name:
            return path in self.markers
        if name.endswith(ORIGINS_ENDING):
            return any(marker.startswith(path.removesuffix(ORIGINS_ENDING)) for marker in self.markers)
        if name.endswith(".json"):  # A job that restarts may need the copy of its manifest.
            return bool(self.markers)
        return name.lstrip(".").partition(".")[0] in self.stems


@contextlib.contextmanager
def holding_off_readers(folder: StagedFolder) -> Iterator[Users]:
    """Tells who is reading. Other readers wait to start until the block ends, so that the answer stays true."""
    users = Users()
    names = os.listdir(folder.manifests) if os.path.isdir(folder.manifests) else []
    with contextlib.ExitStack() as held:
        for name in names:
            if ".node-" in name and folder.OWN_NAME.fullmatch(name) and not name.startswith("."):
                with contextlib.suppress(FileNotFoundError):
                    path = os.path.join(folder.manifests, name)
                    # NFS grants an exclusive lock only on a file that is open for writing.
                    file = held.enter_context(open(path, "r+" if os.access(path, os.W_OK) else "r"))
                    # If even a shared lock fails, the holder is another `stage`.
                    if not try_lock(file.fileno()) and try_lock(file.fileno(), shared=True):
                        users.markers.add(path)
                        if not (stems := file.read().split()):
                            from shardtool.legacy.markers import shards_in_use

                            stems = shards_in_use(folder)
                        users.stems.update(stems)
        yield users


def remove_abandoned(folder: StagedFolder, keep: Collection[str]) -> None:
    """Remove the unfinished files of killed processes. A live process holds a lock on its own."""
    for path in own_files(folder):
        if path.endswith(PARTIAL_SUFFIX) and path not in keep:
            with contextlib.suppress(FileNotFoundError, PermissionError), open(path, "r+b") as file:
                if try_lock(file.fileno(), if_unsupported=False) and os.path.samestat(
                    os.fstat(file.fileno()), os.stat(path)
                ):
                    os.unlink(path)
