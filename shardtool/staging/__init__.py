"""`stage`: putting a node's share on its disk, verified and seekable."""

from shardtool.staging.command import Staged, stage

__all__ = ["Staged", "stage"]
