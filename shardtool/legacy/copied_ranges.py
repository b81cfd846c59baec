"""Release 0.1.0 copied its source's RangeIndex into every shard, where it may fit the shuffled rows by chance."""

import re

from shardtool.core import urls

DOUBT = (
    "It looks like a shard that `reshard` wrote, so the index in its pandas metadata may be that of other rows. To get "
    "the ids, reshard the original files; if pandas wrote this one, give it another name."
)


def has_shard_name(url: str) -> bool:
    return bool(re.fullmatch(r"shard-\d{5,}\.(parquet|arrow)", urls.name(url)))
