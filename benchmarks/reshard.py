"""Resharding each workload with the default options."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.page_cache import warm
from benchmarks.harness.process import program, shardtool
from benchmarks.harness.report import MB, Row, memory_row, time_row

MEMORY_LIMIT = (1000 + 300) * MB  # the default --memory, and what it does not count
DUCKDB_MEMORY = "600MB"  # about what reshard takes for the text


def _ours(bench: Bench, workload: str) -> Contender:
    source, out = bench.workload(workload), bench.scratch / "out"
    command = shardtool("reshard", source, out, "--world-size", 8)
    return Contender("shardtool", command, output=out, before=partial(warm, source))


def _other(bench: Bench, workload: str, name: str, program_name: str, *arguments: str) -> Contender:
    source, out = bench.workload(workload), bench.scratch / "out"
    command = program(program_name, source, out, *arguments)
    return Contender(name, command, output=out, sync=True, before=partial(warm, source))


def images(bench: Bench) -> Iterator[Row]:
    ours, copy = bench.race(_ours(bench, "images"), _other(bench, "images", "copy", "copy_files"))
    yield time_row("reshard images", ours, copy, None, within=1.3)
    yield memory_row("reshard images, memory", ours, copy, limit=MEMORY_LIMIT)


def captions(bench: Bench) -> Iterator[Row]:
    other = partial(_other, bench, "captions")
    ours, webdataset, copy = bench.race(
        _ours(bench, "captions"),
        bench.peer(other("webdataset", "shuffle_with_webdataset")),
        other("copy", "copy_files"),
    )
    yield time_row("reshard captions", ours, webdataset, copy, faster=18)
    yield memory_row("reshard captions, memory", ours, webdataset, limit=MEMORY_LIMIT)


def text(bench: Bench) -> Iterator[Row]:
    other = partial(_other, bench, "text")
    ours, rewrite, limited, unlimited = bench.race(
        _ours(bench, "text"),
        other("rewrite in order", "rewrite_parquet"),
        bench.peer(other(f"DuckDB in {DUCKDB_MEMORY}", "shuffle_with_duckdb", DUCKDB_MEMORY)),
        bench.peer(other("DuckDB", "shuffle_with_duckdb")),
    )
    yield time_row("reshard text", ours, rewrite, None, within=1.25)
    yield time_row("reshard text, DuckDB in the same memory", ours, limited, None, faster=2)
    yield memory_row("reshard text, DuckDB in the same memory, memory", ours, limited, limit=MEMORY_LIMIT)
    yield time_row("reshard text, DuckDB in its default memory", ours, unlimited, None)
    yield memory_row("reshard text, DuckDB in its default memory, memory", ours, unlimited, limit=MEMORY_LIMIT)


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


JOBS = {"reshard-origins": origins, "reshard-images": images, "reshard-captions": captions, "reshard-text": text}
