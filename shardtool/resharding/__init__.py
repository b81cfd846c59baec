"""`reshard`: an external sort by hash, cut into even shards.

scatter  read each source once, take its samples through any operations, and spill them in pieces by range of hash
pack     with --pack, join the shuffled documents into rows, and spill those
split    spill again any range that is still too large for memory
census   find group boundaries and repeated keys, where the options need that
gather   sort each range in memory, and write the shards
"""

from shardtool.resharding.command import reshard
from shardtool.resharding.results import Resharded

__all__ = ["Resharded", "reshard"]
