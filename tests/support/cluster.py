"""Every rank of a manifest, in one process."""

import json
from pathlib import Path

import shardtool


class Cluster:
    """Stages each node into a folder of its own below `folder`."""

    def __init__(self, manifest, folder, link=False):
        self.manifest = manifest
        self.ranks = [node["ranks"] for node in json.loads(Path(manifest).read_text())["nodes"]]
        self.folders = [Path(folder) / f"node-{node}" for node in range(len(self.ranks))]
        self.staged = [shardtool.stage(manifest, to=to, node=node, link=link) for node, to in enumerate(self.folders)]

    def readers(self, batch_size, ranks=None, **options):
        """One for each rank, in rank order. `ranks` gives other counts than were planned."""
        return [
            shardtool.Reader(
                self.manifest,
                local=self.folders[node],
                batch_size=batch_size,
                node=node,
                local_rank=local_rank,
                ranks_per_node=count,
                **options,
            )
            for node, count in enumerate(ranks or self.ranks)
            for local_rank in range(count)
        ]


def epoch_of(reader, epoch):
    reader.set_epoch(epoch)
    return list(reader)


def real(batches):
    """The samples of masked batches that are not padding."""
    return [sample for batch in batches for sample in batch if not sample["__padding__"]]


def read_back(manifest, folder, **options):
    """Every sample of a one-rank manifest, in stored order."""
    (reader,) = Cluster(manifest, folder).readers(64, shuffle=False, remainder="keep", **options)
    return [sample for batch in reader for sample in batch]
