"""The floor for resharding Parquet, which decodes and encodes but does not shuffle: rewrite_parquet SOURCE FOLDER"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq


def rewrite(path: Path, folder: str) -> None:
    source = pq.ParquetFile(path)
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(Path(folder, path.name), source.schema_arrow, **options) as writer:
        for group in range(source.num_row_groups):
            writer.write_table(source.read_row_group(group, use_threads=False))


def main(source: str, folder: str) -> None:
    os.mkdir(folder)
    largest_first = sorted(Path(source).iterdir(), key=os.path.getsize, reverse=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda path: rewrite(path, folder), largest_first))


if __name__ == "__main__":
    main(*sys.argv[1:])
