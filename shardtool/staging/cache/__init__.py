"""A folder of bounded size that the readers of a node fill as they go. CONTRIBUTING.md explains how they share it.

locks     what each process is doing with each shard, known to the kernel alone
pool      making room, so that the folder never exceeds its size
prefetch  one process's background fetching
source    all of that, as the reader sees it
"""

from shardtool.staging.cache.source import CachedSource

__all__ = ["CachedSource"]
