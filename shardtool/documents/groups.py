"""The lengths of a grouped shard's groups. They are kept beside it so that the index grows only with shards."""

import msgspec
import numpy as np

from shardtool.core import urls
from shardtool.core.checksums import checksum
from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.documents.codec import Positive
from shardtool.documents.dataset import Shard
from shardtool.storage import Storage


def encode_group_lengths(lengths: Indices) -> bytes:
    return msgspec.json.encode(lengths.tolist())


def read_group_lengths(storage: Storage, root: str, shard: Shard) -> Indices:
    url = urls.join(root, shard.groups_path)
    data = storage.read(storage.entry(url))
    try:
        lengths = msgspec.json.decode(data, type=list[Positive]) if checksum(data) == shard.groups_hash else []
    except msgspec.DecodeError:
        lengths = []
    if sum(lengths) != shard.rows:
        raise BadInput(f"{url} is damaged. Restore it, or reshard again with --overwrite.")
    return np.array(lengths, np.int64)
