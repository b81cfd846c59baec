"""Time one shuffled epoch of tensors: read_columns CONTENDER SAMPLES BATCH_SIZE ARG...

The peers' clocks start once their data is in memory, or in one warm file.
"""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.programs.timing import report_rate

Batches = Iterable[dict[str, torch.Tensor]]


def open_shardtool(batch_size: int, manifest: str, local: str, workers: str) -> Batches:
    import shardtool

    reader = shardtool.Reader(manifest, local=local, batch_size=batch_size, batch_format="numpy", remainder="keep")
    len(reader)
    return shardtool.Loader(reader, num_workers=int(workers))


def open_pyarrow(batch_size: int, source: str) -> Batches:
    """One `take` of the whole table, which is several times faster than one for each batch."""
    table = pq.read_table(source).combine_chunks()

    def batches() -> Iterator[dict[str, torch.Tensor]]:
        shuffled = table.take(np.random.default_rng(0).permutation(len(table)))
        columns = {name: shuffled[name].to_numpy() for name in shuffled.column_names}
        for first in range(0, len(table), batch_size):
            yield {name: torch.from_numpy(column[first : first + batch_size]) for name, column in columns.items()}

    return batches()


def open_memmap(batch_size: int, source: str, path: str) -> Batches:
    if not Path(path).exists():
        pq.read_table(source)["input_ids"].combine_chunks().flatten().to_numpy().tofile(path)
    Path(path).read_bytes()

    def batches() -> Iterator[dict[str, torch.Tensor]]:
        tokens = np.memmap(path, np.int32, "r").reshape(-1, 2048)
        order = np.random.default_rng(0).permutation(len(tokens))
        for first in range(0, len(tokens), batch_size):
            yield {"input_ids": torch.from_numpy(tokens[order[first : first + batch_size]])}

    return batches()


def main(contender: str, samples: str, batch_size: str, *arguments: str) -> None:
    openers = {"shardtool": open_shardtool, "pyarrow": open_pyarrow, "memmap": open_memmap}
    batches = openers[contender](int(batch_size), *arguments)
    report_rate((next(iter(batch.values())).size(0) for batch in batches), int(samples))


if __name__ == "__main__":
    main(*sys.argv[1:])
