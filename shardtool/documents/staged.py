"""The layout of a folder that `stage` fills."""

import copy
import os
import re

from shardtool.core import urls
from shardtool.core.checksums import checksum
from shardtool.documents.codec import fingerprint
from shardtool.documents.manifest import Manifest


class StagedFolder:
    """Shards are named by content, so manifests and nodes can share a folder."""

    # Users name files by hashes too, and --prune must never take one of theirs for one of these.
    OWN_NAME = re.compile(
        r"\.?[0-9a-f]{32}-staged\.(tar|jsonl|arrow|rows|idx|raw|json|from|(node|parts)-\d+)(\.partial)?"
    )

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = urls.normalize(path)
        self.shards = os.path.join(self.path, "shards")
        self.manifests = os.path.join(self.path, "manifests")
        self.caches = os.path.join(self.path, "cache")

    def holding(self, manifest: Manifest) -> "StagedFolder":
        """This folder, with `shards` in the manifest's cache if it has one. Plans of the same data share a cache."""
        if not manifest.cache:
            return self
        # Datasets and shards that come later join the run's cache, which would otherwise be left behind, full.
        first = manifest.datasets[: manifest.history[0].datasets] if manifest.history else manifest.datasets
        data = sorted((d.shards[0].hash, sum(each.rows for each in d.shards[: d.first_shards or None])) for d in first)
        other = copy.copy(self)
        other.shards = os.path.join(self.caches, fingerprint(data))
        return other

    @staticmethod
    def identity(manifest: Manifest) -> str:
        """Manifests that put the same shards on the same nodes, in one order and with one schema, share an identity.

        Stored markers are named by it, so it cannot take in the rest of what names a staged shard, such as CSV options.
        """
        recipes = [
            (dataset.schema, dataset.columns, *((each.hashes, each.columns) for each in dataset.annotations))
            for dataset in manifest.datasets
        ]
        visits = [manifest.rest.visits] if manifest.rest and manifest.rest.visits else []
        return fingerprint([manifest.data_identity(), manifest.partitions_identity(), manifest.nodes, recipes, *visits])

    def marker_path(self, identity: str, node: int) -> str:
        return f"{self.manifests}/{identity}-staged.node-{node}"

    def parts_path(self, identity: str, node: int) -> str:
        return f"{self.manifests}/{identity}-staged.parts-{node}"

    def staged_nodes(self, identity: str) -> list[int]:
        names = os.listdir(self.manifests) if os.path.isdir(self.manifests) else []
        found = (re.fullmatch(rf"{identity}-staged\.node-(\d+)", name) for name in names)
        return sorted(int(match[1]) for match in found if match)

    def copy_path(self, manifest_url: str) -> str:
        return f"{self.manifests}/{checksum(os.fsencode(str(manifest_url)))}-staged.json"
