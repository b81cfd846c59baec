"""Node markers of release 0.1.0, which are empty where later ones list the node's shards."""

import os

from shardtool.documents.staged import StagedFolder


def shards_in_use(folder: StagedFolder) -> list[str]:
    """A job that holds an empty marker may be reading any shard in the folder."""
    names = os.listdir(folder.shards) if os.path.isdir(folder.shards) else []
    return [name.lstrip(".").partition(".")[0] for name in names]
