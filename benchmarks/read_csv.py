"""The CPU time that CSV takes, by itself and within the commands that read it."""

from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Contender, Result
from benchmarks.harness.page_cache import warm
from benchmarks.harness.process import program
from benchmarks.harness.report import MB, Row, cells, memory_row, seconds


def cpu_row(job: str, ours: Result | None, peer: Result | None = None, floor: Result | None = None) -> Row:
    shown = cells(lambda result: f"{seconds(result.figure('cpu_seconds'))} of CPU", ours, peer, floor)
    return Row(job, *shown, peer.figure("cpu_seconds") / ours.figure("cpu_seconds") if ours and peer else None)


def read_csv(bench: Bench) -> Iterator[Row]:
    source, out = bench.workload("table", layout="single"), bench.scratch / "out"

    def contender(way: str) -> Contender:
        command = program("read_csv", way, source, bench.samples("table"), out)
        return Contender(way, command, output=out, before=lambda: warm(source))

    describe, both_passes, inspect, reshard, floor, peer = bench.race(
        *map(contender, ["describe", "both-passes", "inspect", "reshard", "pyarrow"]), bench.peer(contender("csv"))
    )
    yield cpu_row("CSV, checked and typed, as `inspect` reads it", describe, peer, floor)
    yield cpu_row("CSV, in both passes, as `reshard` reads it", both_passes)
    yield cpu_row("`inspect` of CSV", inspect)
    yield cpu_row("`reshard` of CSV", reshard)
    yield memory_row("`inspect` of CSV, memory", inspect, limit=300 * MB)


JOBS = {"csv": read_csv}
