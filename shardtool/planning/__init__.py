"""`plan`: deciding offline which node reads which samples."""

from shardtool.planning.command import plan
from shardtool.planning.report import NodeShare, Planned

__all__ = ["NodeShare", "Planned", "plan"]
