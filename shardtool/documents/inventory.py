"""Which files of a staged folder are shardtool's own, and which of them a manifest needs."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence

from shardtool.core.errors import Error
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest, NodeShards
from shardtool.documents.staged import StagedFolder, StagedShard
from shardtool.storage import Storage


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
    shares, own, datasets = NodeShards(manifest), folder.holding(manifest), manifest.datasets
    places = sorted({place for node in nodes if node < len(manifest.nodes) for place in shares.of_node(node)})
    return [own.shard(datasets[dataset], datasets[dataset].shards[shard]) for dataset, shard in places]


def unneeded(
    folder: StagedFolder, manifests: Sequence[tuple[Manifest, int]], keep: Collection[str], other_nodes: bool
) -> dict[str, int]:
    """Paths and sizes, in an order that is safe to stop in: markers, then offset indexes, then data.

    The shares of the manifests' other nodes count as needed, unless `other_nodes` is set.
    """
    needed = set(keep)
    identities = [folder.identity(manifest) for manifest, _ in manifests]
    for (manifest, own_node), identity in zip(manifests, identities, strict=True):
        nodes = {own_node, *([] if other_nodes else folder.staged_nodes(identity))} & set(range(len(manifest.nodes)))
        needed |= {folder.marker_path(identity, node) for node in nodes}
        for files in shards_of_nodes(folder, manifest, nodes):
            needed |= {*files.data_paths, files.offsets}

    def is_needed_copy(path: str) -> bool:
        manifest = copied_manifest(path)
        return manifest is not None and folder.identity(manifest) in identities

    spare = [path for path in own_files(folder) if path not in needed and not is_needed_copy(path)]
    spare.sort(key=lambda path: (".node-" not in os.path.basename(path), not path.endswith(".idx")))
    return sizes_of(spare)
