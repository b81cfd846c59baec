"""Time one shuffled epoch in this process: read_epoch CONTENDER SAMPLES ARG...

The clock starts once the library is imported and the dataset knows its length, and covers the first batch.
"""

import itertools
import pickle
import sys
from collections.abc import Iterable
from pathlib import Path

from benchmarks.programs.timing import report_rate

BATCH_SIZE = 32


def open_reader(manifest: str, local: str) -> Iterable[dict]:
    import shardtool

    reader = shardtool.Reader(manifest, local=local, batch_size=BATCH_SIZE, remainder="keep")
    len(reader)
    return itertools.chain.from_iterable(reader)


def unchanged(sample: object) -> object:
    return sample


def open_loader(manifest: str, local: str, workers: str = "0", transform: str = "0") -> Iterable[dict]:
    import shardtool

    options = {"batch_size": BATCH_SIZE, "remainder": "keep", "transform": unchanged if int(transform) else None}
    loader = shardtool.Loader(
        shardtool.Reader(manifest, local=local, **options), collate_fn=list, num_workers=int(workers)
    )
    len(loader)
    return itertools.chain.from_iterable(loader)


def open_batches(manifest: str, local: str) -> Iterable[dict]:
    import shardtool

    reader = shardtool.Reader(manifest, local=local, batch_size=BATCH_SIZE, remainder="keep")
    return itertools.chain.from_iterable(reader.batch(0, step) for step in range(len(reader)))


def open_litdata_loader(folder: str, batch_decode: str, workers: str, transform: str) -> Iterable[dict | tuple]:
    import litdata

    options = {"transform": unchanged} if int(transform) else {}
    dataset = litdata.StreamingDataset(folder, shuffle=True, batch_decode=batch_decode, **options)
    loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH_SIZE, collate_fn=list, num_workers=int(workers))
    len(loader)
    return itertools.chain.from_iterable(loader)


def open_litdata(folder: str, batch_decode: str) -> Iterable[dict | tuple]:
    """With its default shuffle, which stays within a chunk at a time, and without the cost of making batches."""
    import litdata

    dataset = litdata.StreamingDataset(folder, shuffle=True, batch_decode=batch_decode)
    len(dataset)
    return dataset


def open_grain(folder: str) -> Iterable[dict]:
    """Without threads, which only slow it on warm files."""
    import grain

    source = grain.sources.ArrayRecordDataSource([str(path) for path in Path(folder).iterdir()])
    dataset = grain.MapDataset.source(source).shuffle(seed=0).map(pickle.loads).batch(BATCH_SIZE, batch_fn=list)
    len(dataset)
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return itertools.chain.from_iterable(dataset.to_iter_dataset(options))


def open_lancedb(folder: str, read_rows: str) -> Iterable[dict]:
    """It shuffles as the dataset is made, before the clock starts, and is spared the cost of making batches."""
    import lancedb
    from lancedb.streaming import StreamingDataset

    return StreamingDataset(lancedb.connect(folder).open_table("samples"), read_batch_size=int(read_rows))


def open_floor(folder: str, samples: int) -> Iterable[object]:
    """In order, and no more than any reader must do: dicts from decoded columns, or a tar's bytes unparsed."""
    paths = sorted(Path(folder).iterdir())
    if paths[0].suffix == ".parquet":
        import pyarrow.parquet as pq

        batches = pq.read_table(folder).to_batches(1024)
        return itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    sample_bytes = sum(path.stat().st_size for path in paths) // samples

    def pieces() -> Iterable[bytes]:
        for path in paths:
            with path.open("rb", buffering=1 << 16) as file:
                while piece := file.read(sample_bytes):
                    yield piece

    return itertools.islice(pieces(), samples)


OPENERS = {
    "reader": open_reader,
    "loader": open_loader,
    "batch": open_batches,
    "litdata": open_litdata,
    "litdata-loader": open_litdata_loader,
    "grain": open_grain,
    "lancedb": open_lancedb,
}


def main(contender: str, samples: str, *arguments: str) -> None:
    epoch = open_floor(*arguments, int(samples)) if contender == "floor" else OPENERS[contender](*arguments)
    report_rate((1 for _ in epoch), int(samples))


if __name__ == "__main__":
    main(*sys.argv[1:])
