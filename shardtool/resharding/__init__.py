"""`reshard`: an external sort by hash, cut into even shards.

scatter  read each source once, and spill its samples in pieces by range of hash
split    spill again any range that is still too large for memory
census   find group boundaries and repeated keys, where the options need that
gather   sort each range in memory, and write the shards
"""

from shardtool.resharding.command import Resharded, reshard

__all__ = ["Resharded", "reshard"]
