"""`--help` must not pay for the libraries that the commands need."""

import sys
from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.process import shardtool
from benchmarks.harness.report import Row, time_row


def show_help(bench: Bench) -> Iterator[Row]:
    results = bench.race(
        Contender("shardtool", shardtool("--help")),
        Contender("import typer, rich", [sys.executable, "-c", "import typer, rich"]),
        Contender("Python", [sys.executable, "-c", ""]),
        runs=5 * bench.runs,  # short runs are noisy, and cheap
    )
    yield time_row("`--help`", *results, within=2.5)


JOBS = {"help": show_help}
