"""Measure shardtool beside its peers and print a Markdown table. Exits 1 only if something could not be measured."""

import argparse
import compileall
import importlib
import pkgutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import benchmarks
from benchmarks.harness.bench import Bench
from benchmarks.harness.process import Failure, log
from benchmarks.harness.report import Row, hardware, table

Job = Callable[[Bench], Iterable[Row]]


def find_jobs() -> dict[str, Job]:
    jobs = {}
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if not module.ispkg and not module.name.startswith("_"):
            jobs |= importlib.import_module(f"benchmarks.{module.name}").JOBS
    return jobs


def matches(job: str, wanted: str) -> bool:
    return job == wanted or job.startswith(f"{wanted}-")


def parse_arguments(jobs: dict[str, Job]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=f"jobs: {', '.join(jobs)}")
    parser.add_argument("--only", nargs="+", metavar="JOB", default=list(jobs), help="jobs, or their first words")
    parser.add_argument("--scale", type=float, default=1.0, metavar="X", help="multiplies every sample count")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="timed runs after the warm-up (default 3)")
    parser.add_argument("--dir", type=Path, default=Path(".tools/bench"), metavar="WORKDIR", help="keeps the workloads")
    parser.add_argument("--no-peers", action="store_true", help="run only shardtool and the floors")
    arguments = parser.parse_args()
    if arguments.runs < 1 or arguments.scale < 0.01:
        parser.error("--runs must be at least 1 and --scale at least 0.01")
    for wanted in arguments.only:
        if not any(matches(job, wanted) for job in jobs):
            parser.error(f"no job is called {wanted}; the jobs are {', '.join(jobs)}")
    return arguments


def main() -> int:
    jobs = find_jobs()
    arguments = parse_arguments(jobs)
    directory = arguments.dir.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    # An installed package has its bytecode, as the peers do. A checkout may be barred from writing it.
    for package in ("shardtool", "cli"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    rows: list[Row] = []
    failures: list[str] = []
    for name, job in jobs.items():
        if not any(matches(name, wanted) for wanted in arguments.only):
            continue
        log(name)
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=directory) as scratch:
            bench = Bench(directory, Path(scratch), arguments.scale, arguments.runs, peers=not arguments.no_peers)
            try:
                rows.extend(job(bench))
            except Failure as failure:
                bench.failed("setup", failure)
                rows.append(Row(name, "failed"))
            failures += [f"{name} ({contender})" for contender in bench.failures]
    print(table(rows))
    print(f"\n{hardware(directory)} Scale {arguments.scale:g}, medians of {arguments.runs} after a warm-up.")
    if failures:
        print(f"\nCould not measure: {', '.join(failures)}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
