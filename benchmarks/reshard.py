"""Resharding each workload with the default options."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.page_cache import warm
from benchmarks.harness.process import program, shardtool
from benchmarks.harness.report import MB, Row, memory_row, time_row

DEFAULT_MEMORY = 1000 * MB


def reshard(bench: Bench, workload: str, **target: float) -> Iterator[Row]:
    source, out = bench.workload(workload), bench.scratch / "out"

    def other(name: str, program_name: str) -> Contender:
        return Contender(name, program(program_name, source, out), output=out, sync=True, before=lambda: warm(source))

    if workload == "text":
        others = bench.peer(other("DuckDB", "shuffle_with_duckdb")), other("rewrite in order", "rewrite_parquet")
    elif workload == "images":
        others = other("copy", "copy_files"), None
    else:
        others = bench.peer(other("webdataset", "shuffle_with_webdataset")), other("copy", "copy_files")
    command = shardtool("reshard", source, out, "--world-size", 8)
    ours, peer, floor = bench.race(Contender("shardtool", command, output=out, before=lambda: warm(source)), *others)
    yield time_row(f"reshard {workload}", ours, peer, floor, **target)
    yield memory_row(f"reshard {workload}, memory", ours, peer, limit=DEFAULT_MEMORY + 300 * MB)


def origins(bench: Bench) -> Iterator[Row]:
    out = bench.scratch / "out"
    for workload in "text", "captions", "images":
        source = bench.workload(workload)
        arguments, before = ("reshard", source, out, "--world-size", 8), partial(warm, source)
        ours, without = bench.race(
            Contender("shardtool", shardtool(*arguments), output=out, before=before),
            Contender("without origins", program("reshard_without_origins", *arguments), output=out, before=before),
        )
        yield time_row(f"reshard {workload} with origins", ours, without, None, within=1.1)


JOBS = {
    "reshard-origins": origins,
    "reshard-images": partial(reshard, workload="images", within=1.3),
    "reshard-captions": partial(reshard, workload="captions", faster=25),
    "reshard-text": partial(reshard, workload="text", faster=1.1),
}
