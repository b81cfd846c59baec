"""Unpack Parquet files to uncompressed Arrow, on every core: unpack_parquet SOURCE FOLDER"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def unpack(source: Path, folder: Path) -> None:
    file = pq.ParquetFile(source)
    with pa.ipc.new_file(folder / f"{source.stem}.arrow", file.schema_arrow) as output:
        for number in range(file.num_row_groups):
            output.write_table(file.read_row_group(number, use_threads=False))


def main(source: str, folder: str) -> None:
    Path(folder).mkdir()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(lambda path: unpack(path, Path(folder)), sorted(Path(source).iterdir())))


if __name__ == "__main__":
    main(*sys.argv[1:])
