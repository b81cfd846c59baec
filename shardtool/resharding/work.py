"""What one `reshard` command works with, and how it hands the tasks of a phase to its workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardtool.core.progress import Meter, ProgressCallback
from shardtool.engines import Engine, Report, Result, Task
from shardtool.engines.budget import Budget
from shardtool.engines.processes import ProcessEngine
from shardtool.operations.recipe import Recipe
from shardtool.resharding.key_file import KeyFile
from shardtool.resharding.spill import Spill
from shardtool.sources.survey import default_jobs

IN_DRIVER = ProcessEngine(1)


class Resources(NamedTuple):
    jobs: int | None
    memory: int
    memory_is_shared: bool = False  # by all workers together
    jobs_are_a_guess: bool = False  # The size of a Python source shows only once it has been read.
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Work:
    recipe: Recipe
    key_file: KeyFile | None
    engine: Engine
    resources: Resources
    progress: ProgressCallback | None

    def budget(self, spill: Spill, data_bytes: int | None) -> Budget:
        jobs, memory = self.engine.jobs, self.resources.memory
        return Budget.of(memory, jobs if self.resources.memory_is_shared else 1, jobs, spill.is_remote, data_bytes)

    def map(
        self, phase: str, size: int, function: Callable[[Task, Report], Result], tasks: Sequence[Task], done: int = 0
    ) -> list[Result]:
        """Run the tasks of a phase. It covers `size` bytes, of which an earlier run has `done` some."""
        meter = Meter(self.progress, phase, size)
        meter.advance(done)
        is_small = self.resources.jobs_are_a_guess and default_jobs(None, size, ()) == 1
        results = (IN_DRIVER if is_small else self.engine).map(function, tasks, meter.advance)
        meter.finish()
        return results

    def map_once(
        self,
        phase: str,
        size: int,
        function: Callable[[str, Task, Report], Result],
        tasks: Mapping[str, Task],
        spill: Spill,
        kind: type[Result],
    ) -> list[Result]:
        """As `map`, but each task leaves its result in a receipt under its name, so that a rerun does not repeat it."""
        finished = spill.finished()

        def once(named: tuple[str, Task], report: Report) -> Result:
            name, task = named
            result = spill.recall(name, kind) if name in finished else None
            if result is None:
                spill.record(name, result := function(name, task, report))
            return result

        return self.map(phase, size, once, list(tasks.items()))
