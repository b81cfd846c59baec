"""What a manifest holds of --length and --bucket-by."""

from shardtool.documents.codec import Count, Part, Positive, Record


class Tally(Record, kw_only=True):
    """What the partitions have in an epoch. From it, all ranks work out the same number of steps for any batch."""

    pools: Positive  # the most that a partition has
    varies: bool = False  # from one epoch to the next, so that this is only a sample
    part: Part  # It has one piece: how many samples each partition has of each kind.


class Buckets(Record, kw_only=True):
    edges: list[float]  # the longest length in each bucket, rising
    longest: float = 0.0  # that is delivered. It is less than the last edge if such samples are excluded or paused.
    samples: list[Count]  # in each bucket
    values: list[tuple[str, Count]]  # each as text, with its samples
    padding: tuple[float, float] = (0.0, 0.0)  # its part of batches of 32, with the buckets and without
    digest: str = ""  # if some data is aligned, a hash that does not depend on the shards
    tallied: str = ""  # the identity of the plan that the tallies are of
    epoch: Tally | None = None
    rest: Tally | None = None  # of the interrupted epoch
