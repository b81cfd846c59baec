"""Time one shuffled epoch in this process: read_epoch CONTENDER SAMPLES ARG...

The clock starts once the library is imported and the dataset knows its length, and covers the first batch.
"""

import itertools
import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path

BATCH_SIZE = 32


def open_shardtool(manifest: str, local: str) -> Iterable[dict]:
    import shardtool

    reader = shardtool.Reader(manifest, local=local, batch_size=BATCH_SIZE, remainder="keep")
    len(reader)
    return itertools.chain.from_iterable(reader)


def open_litdata(folder: str, batch_decode: str) -> Iterable[dict | tuple]:
    """With its default shuffle, which stays within a chunk at a time, and without the cost of making batches."""
    import litdata

    dataset = litdata.StreamingDataset(folder, shuffle=True, batch_decode=batch_decode)
    len(dataset)
    return dataset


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


OPENERS = {"shardtool": open_shardtool, "litdata": open_litdata}


def main(contender: str, samples: str, *arguments: str) -> None:
    epoch = open_floor(*arguments, int(samples)) if contender == "floor" else OPENERS[contender](*arguments)
    start = time.perf_counter()
    count = sum(1 for _ in epoch)
    seconds = time.perf_counter() - start
    if count != int(samples):
        sys.exit(f"The epoch held {count} samples, not {samples}.")
    print(json.dumps({"rate": count / seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
