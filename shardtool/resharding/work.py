"""What one `reshard` command works with, and the datasets that it writes."""

from dataclasses import dataclass
from fractions import Fraction

from shardtool.core.progress import ProgressCallback
from shardtool.engines import Engine
from shardtool.operations.recipe import Recipe
from shardtool.resharding.budget import Budget
from shardtool.resharding.destination import Destination
from shardtool.resharding.key_file import KeyFile
from shardtool.resharding.options import Options
from shardtool.resharding.spill import Spill


@dataclass(frozen=True)
class Work:
    options: Options
    recipe: Recipe
    key_file: KeyFile | None
    engine: Engine
    memory: int
    memory_is_shared: bool  # by all workers together
    progress: ProgressCallback | None

    def budget(self, spill: Spill, data_bytes: int | None) -> Budget:
        jobs = self.engine.jobs
        return Budget.of(self.memory, jobs if self.memory_is_shared else 1, jobs, spill.is_remote, data_bytes)


@dataclass(frozen=True)
class Output:
    """One dataset. With --split, one reading of the source feeds several."""

    name: str  # of its folder within DST, if there are splits of either kind
    split: str  # empty without --split
    fraction: Fraction
    destination: Destination
    job: str
    spill: Spill
