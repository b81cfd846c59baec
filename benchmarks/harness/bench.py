"""What a job is given: the workloads, a scratch folder and a fair way to compare commands."""

import os
import shutil
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness.memory import Memory
from benchmarks.harness.process import Command, Failure, Run, log, program, run

SAMPLES = {
    "images": 20_000,
    "captions": 300_000,
    "text": 1_000_000,
    "chats": 30_000,
    "wide": 1_000_000,
    "tokens": 64_000,
    "photos": 8_000,
    "table": 1_000_000,
}


@dataclass(frozen=True)
class Contender:
    name: str
    command: Command
    output: Path | None = None  # removed after every run, since a finished shardtool command repeats in no time
    sync: bool = False  # time a `sync` too, for a command that leaves its output in the page cache
    environment: Mapping[str, str] | None = None
    setup: Callable[[], object] = lambda: None  # once, untimed
    before: Callable[[], object] = lambda: None  # before every run, untimed


@dataclass
class Result:
    name: str
    memory: Memory
    runs: list[Run] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(run.seconds for run in self.runs)

    def figure(self, name: str) -> float:
        return statistics.median(run.figures[name] for run in self.runs)


@dataclass
class Bench:
    directory: Path  # kept between runs, so never for shardtool's output, which changes with the code
    scratch: Path  # removed after the job
    scale: float
    runs: int
    peers: bool
    failures: list[str] = field(default_factory=list)

    def samples(self, workload: str, times: float = 1) -> int:
        return round(SAMPLES[workload] * self.scale * times)

    def workload(self, name: str, *, times: float = 1, layout: str = "uneven") -> Path:
        samples = self.samples(name, times)
        return self.cached(f"{name}-{samples}-{layout}", lambda out: program("generate", name, samples, layout, out))

    def cached(self, name: str, command: Callable[[Path], Command]) -> Path:
        """A folder that the command fills the first time it is asked for."""
        folder, unfinished = self.directory / name, self.directory / f"{name}.unfinished"
        if not folder.exists():
            log(f"  making {name}")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            run(command(unfinished))
            unfinished.rename(folder)
        return folder

    def peer(self, contender: Contender) -> Contender | None:
        return contender if self.peers else None

    def race(self, *contenders: Contender | None, runs: int | None = None) -> list[Result | None]:
        """Warm each contender up, then time them in turns. One that is left out or fails gives None.

        Sampling memory slows a process, so that is done in the warm-up and in no timed run.
        """
        results = [self._warm_up(contender) if contender else None for contender in contenders]
        for _ in range(self.runs if runs is None else runs):
            for place, (contender, result) in enumerate(zip(contenders, results, strict=True)):
                if contender and result:
                    try:
                        result.runs.append(_run_afresh(contender))
                    except Failure as failure:
                        self.failed(contender.name, failure)
                        results[place] = None
        for result in results:
            if result and result.runs:
                log(f"  {result.name}: {' '.join(f'{run.seconds:.2f}' for run in result.runs)} s")
        return results

    def failed(self, name: str, failure: Failure) -> None:
        log(f"  {name} failed: {failure}")
        self.failures.append(name)

    def _warm_up(self, contender: Contender) -> Result | None:
        try:
            contender.setup()
            return Result(contender.name, _run_afresh(contender, watch_memory=True).memory)
        except Failure as failure:
            self.failed(contender.name, failure)
            return None


def _run_afresh(contender: Contender, watch_memory: bool = False) -> Run:
    os.sync()  # so that nobody pays for an earlier run's writes
    contender.before()
    try:
        return run(contender.command, contender.environment, sync=contender.sync, watch_memory=watch_memory)
    finally:
        if contender.output:
            shutil.rmtree(contender.output, ignore_errors=True)
