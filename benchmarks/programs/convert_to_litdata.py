"""Write a workload in litdata's own format: convert_to_litdata SOURCE FOLDER dict|tuple [CHUNK_SAMPLES]"""

import sys
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq
import webdataset
from litdata.streaming import Cache


def samples(path: Path) -> Iterator[dict]:
    if path.suffix == ".parquet":
        for batch in pq.ParquetFile(path).iter_batches():
            yield from batch.to_pylist()
    else:
        for sample in webdataset.WebDataset(str(path), shardshuffle=False):
            yield {name: value for name, value in sample.items() if name not in ("__url__", "__local_path__")}


def main(source: str, folder: str, sample_type: str, chunk_samples: str = "") -> None:
    chunks = Cache(folder, chunk_size=int(chunk_samples)) if chunk_samples else Cache(folder, chunk_bytes="64MB")
    for index, sample in enumerate(sample for path in sorted(Path(source).iterdir()) for sample in samples(path)):
        chunks[index] = sample if sample_type == "dict" else tuple(sample.values())
    chunks.done()
    chunks.merge()


if __name__ == "__main__":
    main(*sys.argv[1:])
