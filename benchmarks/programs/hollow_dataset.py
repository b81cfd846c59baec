"""An indexed dataset whose shards are all links to one small file: hollow_dataset FOLDER SHARDS ROWS [annotated]

The order of a billion samples can then be planned and read without a billion samples on the disk. The annotation has a
random `score` from 0 to 1, and a `label` of 1,000 classes that differ in size.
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


def annotate(root: Path, rows: int) -> None:
    random, table = np.random.default_rng(0), root.with_suffix(".scores.parquet")
    labels = (1000 * random.random(rows) ** 2).astype(np.int64)
    pq.write_table(pa.table({"__row__": np.arange(rows), "score": random.random(rows), "label": labels}), table)
    shardtool.annotate(root, join=table, on="__row__")


def main(folder: str, count: str, rows: str, annotated: str = "") -> None:
    root, source = Path(folder), Path(f"{folder}.parquet")
    pq.write_table(pa.table({"value": np.full(int(rows), zlib.crc32(root.name.encode()) >> 1, np.int32)}), source)
    shardtool.reshard(source, root, world_size=1, shards=1)
    if annotated:
        annotate(root, int(rows))
    index = codec.decode((root / "index.json").read_bytes(), Index, "index.json")
    (first,) = index.dataset.shards
    for number in range(1, int(count)):
        index.dataset.shards.append(msgspec.structs.replace(first, path=f"shards/shard-{number:05d}.parquet"))
        os.link(root / first.path, root / index.dataset.shards[-1].path)
        for each in index.dataset.origins, *index.dataset.annotations:
            os.link(root / each.folder / each.file_name(0), root / each.folder / each.file_name(number))
            for facts in each.hashes, each.sizes, each.staged_sizes:
                facts.append(facts[0])
    index.samples *= int(count)
    (root / "index.json").write_bytes(codec.encode(index))


if __name__ == "__main__":
    main(*sys.argv[1:])
