"""An indexed dataset whose shards are all links to one small file: hollow_dataset FOLDER SHARDS ROWS

The order of a billion samples can then be planned and read without a billion samples on the disk.
"""

import os
import sys
import zlib
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardtool
from shardtool.documents import codec
from shardtool.documents.index import Index


def main(folder: str, count: str, rows: str) -> None:
    root, source = Path(folder), Path(f"{folder}.parquet")
    pq.write_table(pa.table({"value": np.full(int(rows), zlib.crc32(root.name.encode()) >> 1, np.int32)}), source)
    shardtool.reshard(source, root, world_size=1, shards=1)
    index = codec.decode((root / "index.json").read_bytes(), Index, "index.json")
    (first,) = index.dataset.shards
    for number in range(1, int(count)):
        index.dataset.shards.append(msgspec.structs.replace(first, path=f"shards/shard-{number:05d}.parquet"))
        os.link(root / first.path, root / index.dataset.shards[-1].path)
    index.samples *= int(count)
    (root / "index.json").write_bytes(codec.encode(index))


if __name__ == "__main__":
    main(*sys.argv[1:])
