"""`reshard`: an external sort by hash, cut into even shards. It has these phases, which `building.py` strings together.

scatter  read each source once, take its samples through any operations, and spill them in pieces by range of hash
respill  spill again any range that is still too large for memory
pack     with --pack, join the shuffled documents into rows, and spill those
census   find the ends of groups and repeated keys, where the options need that
gather   sort each range in memory, and write the shards
"""

from shardtool.resharding.command import reshard
from shardtool.resharding.results import Resharded

__all__ = ["Resharded", "reshard"]
