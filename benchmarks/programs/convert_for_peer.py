"""Write a workload in a peer's own format: convert_for_peer PEER SOURCE FOLDER [OPTION...]

litdata takes the options dict|tuple and [CHUNK_SAMPLES].
"""

import itertools
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import webdataset


def samples_of(source: str) -> Iterator[dict]:
    for path in sorted(Path(source).iterdir()):
        if path.suffix == ".parquet":
            for batch in pq.ParquetFile(path).iter_batches():
                yield from batch.to_pylist()
        else:
            for sample in webdataset.WebDataset(str(path), shardshuffle=False):
                yield {name: value for name, value in sample.items() if name not in ("__url__", "__local_path__")}


def write_litdata(samples: Iterator[dict], folder: str, sample_type: str, chunk_samples: str = "") -> None:
    from litdata.streaming import Cache

    chunks = Cache(folder, chunk_size=int(chunk_samples)) if chunk_samples else Cache(folder, chunk_bytes="64MB")
    for index, sample in enumerate(samples):
        chunks[index] = sample if sample_type == "dict" else tuple(sample.values())
    chunks.done()
    chunks.merge()


def write_grain(samples: Iterator[dict], folder: str) -> None:
    """Groups of one record are what Grain asks for under a shuffle. Like the others, it has nothing to decompress."""
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(f"{folder}/samples.array_record", "group_size:1,uncompressed")
    for sample in samples:
        writer.write(pickle.dumps(sample))
    writer.close()


def write_lancedb(samples: Iterator[dict], folder: str) -> None:
    import lancedb

    batches = map(pa.RecordBatch.from_pylist, iter(lambda: list(itertools.islice(samples, 1000)), []))
    first = next(batches)
    stream = pa.RecordBatchReader.from_batches(first.schema, itertools.chain([first], batches))
    lancedb.connect(folder).create_table("samples", stream)


def main(peer: str, source: str, folder: str, *options: str) -> None:
    writers = {"litdata": write_litdata, "grain": write_grain, "lancedb": write_lancedb}
    writers[peer](samples_of(source), folder, *options)


if __name__ == "__main__":
    main(*sys.argv[1:])
