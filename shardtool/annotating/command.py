"""The `annotate` function."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardtool.annotating.annotator import Annotator, name_pairs
from shardtool.annotating.joining import Joiner
from shardtool.annotating.mapping import Mapper
from shardtool.annotating.measuring import Measurer
from shardtool.annotating.running import Run
from shardtool.annotating.table import find_table
from shardtool.annotating.target import Target
from shardtool.core import flags, urls
from shardtool.core.arguments import Location, whole_number
from shardtool.core.errors import UsageError, explaining_os_errors
from shardtool.core.progress import ProgressCallback
from shardtool.engines import check_engine, machine, open_engine
from shardtool.engines.budget import LEAST_DEFAULT_MEMORY, Budget, default_memory, jobs_that_fit
from shardtool.formats.csv_options import check_options
from shardtool.formats.tables.schemas import decode_schema
from shardtool.operations.mapping import Map
from shardtool.sources.source import SourceChoices
from shardtool.sources.survey import default_jobs
from shardtool.storage import Storage

_COST_OF_A_SAMPLE = 8  # --map and --measure take about this many times as long for each byte as --join.


@dataclass(frozen=True)
class Annotated:
    dataset: str
    samples: int
    shards: int
    columns: dict[str, str]  # the type of each
    bytes: int  # of their files
    replaced: list[str]  # the earlier annotations among them
    missing: int  # samples that got nulls under --accept missing
    unused: int  # rows of the joined table that match no sample
    already_done: bool
    warnings: list[str]


@explaining_os_errors()
def annotate(
    dataset: Location,
    *,
    join: flags.Locations | None = None,
    on: str | Sequence[str] | Mapping[str, str] | None = None,
    map: str | Callable[[dict[str, Any]], Any] | None = None,
    measure: bool = False,
    media_column: str | None = None,
    columns: str | Sequence[str] | Mapping[str, str] | None = None,
    read_as: str | None = None,
    accept: str | Sequence[str] | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    memory: int | str | None = None,
    engine: str = "local",
    storage_options: Mapping[str, Any] | None = None,
    csv_options: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> Annotated:
    """Add columns to a dataset or a saved index, without rewriting a shard. docs/annotations.md describes them.

    `join`, `measure` and `map` run in that order, so the function sees the columns of the other two.
    """
    (url,) = (urls.normalize(each) for each in flags.location_list("DATASET", [dataset]))
    choices = SourceChoices.checked(read_as, None, check_options(csv_options), accept)
    keys, chosen = name_pairs("--on", on), name_pairs("--columns", columns)
    ways = sum([join is not None, bool(measure), map is not None])
    for senseless, reason in (
        (not ways, "Say where the columns come from: --join TABLE --on KEY, --map MODULE:FUNCTION or --measure."),
        ((join is None) == bool(keys), "--join and --on go together: --join TABLE --on KEY[=THEIR_KEY]."),
        (join is None and (read_as or csv_options), "--read-as and --csv-option describe the table of --join."),
        (media_column and not measure, "--media-column names what --measure reads. Pass that too."),
        (chosen and ways > 1, "--columns chooses from one of --join, --measure and --map. Give each a command."),
    ):
        if senseless:
            raise UsageError(reason)
    check_engine(engine)
    memory = None if memory is None else flags.parse_size("--memory", memory)
    jobs = None if jobs is None else whole_number("--jobs", jobs)

    target = Target.at(url, Storage(storage_options), bool(overwrite))
    annotators: list[Annotator] = []
    size, places = target.bytes * (_COST_OF_A_SAMPLE if measure or map else 1), [url, target.root]
    if join is not None:
        locations = flags.location_list("--join", [join])
        table = find_table(locations, target.storage, choices, [theirs for _, theirs in keys])
        annotators.append(Joiner(table, str(locations[0]), dict(choices.csv_options), keys, chosen, choices.accept))
        size, places = size + table.bytes, places + locations
    if measure:
        annotators.append(Measurer(media_column, chosen, "missing" in choices.accept))
    if map is not None:
        annotators.append(Mapper(Map(map), chosen))

    is_remote, warnings = not urls.is_local(target.index_url), []
    if engine == "local":
        wanted = default_jobs(jobs, size, places) or machine.cores()
        memory = memory or default_memory(wanted, machine.memory())
        if (jobs := jobs_that_fit(memory, wanted, is_remote)) < wanted:
            warnings.append(f"--memory allowed {jobs} of {wanted} jobs.")
    with open_engine(engine, jobs) as workers:
        sharers = workers.jobs if engine == "local" else 1  # With Ray, the memory is for each worker.
        budget = Budget.of(memory or LEAST_DEFAULT_MEMORY, sharers, workers.jobs, is_remote, size)
        # A task holds a range of up to two runs while it makes the next run.
        budget = dataclasses.replace(budget, run_bytes=budget.run_bytes // 2)
        run = Run(target, choices.accept, chosen, workers, budget, progress)
        run.add(annotators)

    types = {field.name: str(field.type) for each in run.annotations for field in decode_schema(each.schema)}
    earlier = {name for each in target.dataset.annotations for name in each.columns if overwrite}
    return Annotated(
        dataset=str(url),
        samples=target.index.samples,
        shards=len(target.entries),
        columns=types,
        bytes=sum(sum(each.sizes) for each in run.annotations),
        replaced=[name for name in types if name in earlier],
        missing=sum(each.missing for each in run.dealt),
        unused=sum(each.unused for each in run.dealt),
        already_done=not run.dealt,
        warnings=warnings,
    )
