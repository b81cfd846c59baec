"""Reading columns into tensors through `Loader`, beside shuffles of the same data in memory."""

from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.process import program
from benchmarks.harness.readers import shardtool_reader, staged
from benchmarks.harness.report import Row, rate_row


def wide(bench: Bench) -> Iterator[Row]:
    source, samples, batch_size = bench.workload("wide"), bench.samples("wide"), 4096
    command = "read_columns", "shardtool", samples, batch_size
    few, many, workers, peer = bench.race(
        shardtool_reader("16 shards", command, staged(bench, source, 16), 0),
        shardtool_reader("no workers", command, staged(bench, source, 256), 0),
        shardtool_reader("2 workers", command, staged(bench, source, 256), 2),
        bench.peer(Contender("pyarrow", program("read_columns", "pyarrow", samples, batch_size, source))),
    )
    job = "`Loader`, wide, batch 4,096, to tensors"
    yield rate_row(f"{job}, 16 shards", few, peer, None, faster=1.2)
    yield rate_row(f"{job}, 256 shards", many, peer, None, faster=1)
    yield rate_row(f"{job}, 256 shards, 2 workers", workers, many, None, faster=0.6)


def tokens(bench: Bench) -> Iterator[Row]:
    source, samples, batch_size = bench.workload("tokens"), bench.samples("tokens"), 32
    command, data = ("read_columns", "shardtool", samples, batch_size), staged(bench, source, 256)
    memmap = program("read_columns", "memmap", samples, batch_size, source, bench.scratch / "tokens.bin")
    alone, workers, peer = bench.race(
        shardtool_reader("no workers", command, data, 0),
        shardtool_reader("2 workers", command, data, 2),
        bench.peer(Contender("np.memmap", memmap)),
    )
    job = "`Loader`, tokens, 256 shards, to one tensor"
    yield rate_row(job, alone, peer, None, faster=0.2)
    yield rate_row(f"{job}, 2 workers", workers, alone, None, faster=0.6)


JOBS = {"columns-wide": wide, "columns-tokens": tokens}
