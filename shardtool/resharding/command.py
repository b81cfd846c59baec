"""The `reshard` function: its arguments, and the datasets that it has to write."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from shardtool.core import arguments, urls
from shardtool.core.arguments import Location, RanksPerNode, parse_size, whole_number
from shardtool.core.errors import UsageError, explaining_os_errors
from shardtool.core.progress import ProgressCallback
from shardtool.engines import check_engine, machine, open_engine
from shardtool.formats.base import Findings
from shardtool.formats.parsing.csv_dialect import check_options
from shardtool.resharding.budget import LEAST_DEFAULT_MEMORY, default_memory, jobs_that_fit, memory_per_job
from shardtool.resharding.destination import Destination
from shardtool.resharding.inputs import FileInput, Input
from shardtool.resharding.key_file import KeyFile
from shardtool.resharding.options import DEFAULT_SHARD_SIZE, Options
from shardtool.resharding.passes import Outcome
from shardtool.resharding.results import Resharded, joined, result_of
from shardtool.resharding.running import run
from shardtool.resharding.spill import Spill
from shardtool.resharding.work import Output, Work
from shardtool.sources.finding import find
from shardtool.sources.loose.classes import given_classes
from shardtool.sources.source import Source, SourceChoices, refuse_fatal, split_patterns
from shardtool.sources.survey import default_jobs
from shardtool.steps.recipe import Recipe
from shardtool.storage import Storage

_COST_OF_STEPS = 32  # They make a byte about so many times as slow, and so worth more processes.


@explaining_os_errors()
def reshard(
    *locations: Any,
    dst: Location | None = None,
    nodes: int | None = None,
    ranks_per_node: RanksPerNode | None = None,
    world_size: int | None = None,
    shards: int | None = None,
    shard_size: int | str | None = None,
    seed: int = 0,
    shuffle: bool = True,
    format: str | None = None,
    align_by: str | None = None,
    only_keys: Location | None = None,
    group_by: str | None = None,
    order_by: str | None = None,
    read_as: str | None = None,
    embed: str | Sequence[str] | None = None,
    classes: Location | Sequence[str] | None = None,
    split: str | Mapping[str, float] | None = None,
    map: str | Callable[[dict[str, Any]], Any] | None = None,
    tokenizer: Any = None,
    text_column: str = "text",
    pack: int | None = None,
    rank_by: str | None = None,
    dirichlet: float | None = None,
    skip_bad: bool = False,
    accept: str | Sequence[str] | None = None,
    jobs: int | None = None,
    memory: int | str | None = None,
    spill: Location | None = None,
    engine: str = "local",
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    csv_options: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> Resharded:
    """Rewrite sources as even, shuffled shards: `reshard(SRC, ..., DST, world_size=8)`.

    A source is a path, URL or pattern, a list of those, or one iterable of dicts. A source with splits becomes one
    dataset for each, `DST/NAME`, as do the fractions of `split`. docs/steps.md describes that and the other steps.
    """
    sources = list(locations if dst is not None else locations[:-1])
    if not sources:
        raise UsageError("reshard needs a source and then a destination: reshard SRC... DST.")
    (given_root,) = arguments.location_list("DST", [locations[-1] if dst is None else dst])
    root = urls.normalize(given_root)
    choices = SourceChoices.checked(read_as, embed, check_options(csv_options), accept)
    options = Options(
        arguments.topology(nodes, ranks_per_node, world_size),
        None if shards is None else whole_number("--shards", shards),
        None
        if shards is not None and shard_size is None
        else parse_size("--shard-size", DEFAULT_SHARD_SIZE if shard_size is None else shard_size),
        whole_number("--seed", seed, least=-(2**63)),
        bool(shuffle),
        format,
        align_by,
        None if only_keys is None else arguments.location_list("--only-keys", [only_keys])[0],
        group_by,
        order_by,
        bool(skip_bad),
        dict(choices.csv_options),
        choices.read_as,
        choices.embed,
    )
    check_engine(engine)
    memory = None if memory is None else parse_size("--memory", memory)
    jobs = None if jobs is None else whole_number("--jobs", jobs)
    storage = Storage(storage_options)
    choices = dataclasses.replace(choices, classes=given_classes(classes, storage))
    spill_root = None if spill is None else urls.normalize(spill)
    destination = Destination(storage, root, spill_root, overwrite)

    found = _find(sources, choices, storage, destination)
    if isinstance(found, Source) and found.splits and split is not None:
        patterns = split_patterns(found.splits)
        raise UsageError(f"{found.root} has splits of its own. Leave --split out, or name one of them: {patterns}.")
    steps = {"split": split, "map": map, "tokenizer": tokenizer, "text_column": text_column, "pack": pack}
    steps |= {"rank_by": rank_by, "dirichlet": dirichlet}
    recipe = Recipe.checked(steps, options.topology.world_size, options.seed, options.key_column, options.shuffle)
    key_file = KeyFile(storage, options.only_keys) if options.only_keys else None
    command = _Command(options, recipe, key_file, storage, spill_root, engine, jobs, memory, progress)
    with recipe.running():
        if not isinstance(found, Source):
            return command.write(found, destination)
        name = arguments.location_list("SRC", sources)[0]
        return (
            command.write_each_split(found, name, destination)
            if found.splits
            else command.write(FileInput(found, name), destination)
        )


@dataclass(frozen=True)
class _Command:
    """What is the same for every dataset that one command writes."""

    options: Options
    recipe: Recipe
    key_file: KeyFile | None
    storage: Storage
    spill: str | None
    engine: str
    jobs: int | None
    memory: int | None
    progress: ProgressCallback | None

    def write_each_split(self, whole: Source, name: str, destination: Destination) -> Resharded:
        """Write one dataset for each of the source's own splits."""
        places, warnings = destination.for_splits(list(whole.splits))
        # The smallest goes first, since it is the most likely to have too few samples for the ranks.
        results = {
            split: self.write(FileInput(source, name, split), places[split])
            for split, source in sorted(whole.splits.items(), key=lambda item: item[1].bytes)
        }
        return joined({split: results[split] for split in whole.splits}, destination.root, whole.findings, warnings)

    def write(self, source: Input, destination: Destination) -> Resharded:
        options, splitter = self._options_for(source), self.recipe.splitter
        fractions = splitter.fractions if splitter else {"": Fraction(1)}
        places, leftovers = destination.for_splits(list(fractions)) if splitter else ({"": destination}, [])
        jobs, memory, warnings = self._resources(source, destination.root)
        outcomes: dict[str, Outcome] = {}
        outputs = []
        with contextlib.ExitStack() as held:
            for split, place in places.items():
                held.enter_context(place.locked())
                job = dataclasses.replace(options, steps=self.recipe.identity(split)).job(source.identity)
                if index := place.examine(job if source.identity else None, job):
                    outcomes[split] = Outcome(index, Findings(), reused_shards=len(index.dataset.shards))
                    place.clean_up(job)
                else:
                    outputs.append(
                        Output(split, fractions[split], place, job, Spill(self.storage, place.spill_folder(job)))
                    )
            if outputs:
                with open_engine(self.engine, jobs) as engine:
                    work = Work(
                        options, self.recipe, self.key_file, engine, memory, self.engine == "local", self.progress
                    )
                    outcomes |= run(source, work, outputs)
        results = {split: result_of(outcomes[split], options, place.root, warnings) for split, place in places.items()}
        return joined(results, destination.root, None, leftovers) if splitter else results[""]

    def _options_for(self, source: Input) -> Options:
        """With steps and no --format, the samples decide the format."""
        return dataclasses.replace(
            self.options,
            format=self.options.format or (None if self.recipe.steps else source.usual_format),
            only_keys=self.key_file.keys.identity if self.key_file else None,
            csv_options={**source.csv_options, **self.options.csv_options},
            classes=tuple(source.classes) if source.classes_given else None,
        )

    def _resources(self, source: Input, root: str) -> tuple[int | None, int, list[str]]:
        """The jobs, the memory, and any warning about them."""
        if self.engine != "local":
            # The memory is for each of Ray's workers, whose machines are unknown.
            return self.jobs, self.memory or LEAST_DEFAULT_MEMORY, []
        places = [root, self.spill or root, *(entry.url for entry in source.entries[:1])]
        size = source.bytes * (_COST_OF_STEPS if self.recipe.steps else 1) if source.identity else 2**62
        wanted = default_jobs(self.jobs, size, places) or machine.cores()
        memory = self.memory or default_memory(wanted, machine.memory())
        remote_spill = not urls.is_local(places[1])
        jobs = jobs_that_fit(memory, wanted, remote_spill)
        each = arguments.format_size(memory_per_job(remote_spill))
        warning = f"--memory allowed {jobs} of {wanted} jobs. Give each about {each} to use them all."
        return jobs, memory, [warning] if jobs < wanted else []


def _find(sources: list[Any], choices: SourceChoices, storage: Storage, destination: Destination) -> Source | Input:
    """Files, or the input that a Python iterable is."""
    first = sources[0]
    names_files = isinstance(first, str | os.PathLike) or (
        isinstance(first, list | tuple) and first and isinstance(first[0], str | os.PathLike)
    )
    if len(sources) == 1 and not names_files:
        from shardtool.resharding.iterables import IterableInput

        if isinstance(first, Mapping) or not (isinstance(first, Iterable) or hasattr(first, "__getitem__")):
            raise UsageError(
                f"A {type(first).__name__} is not a source. Pass paths, or one iterable of dicts, such as one split."
            )
        if choices.read_as or choices.embed or choices.classes:
            raise UsageError("read_as, embed and classes say how to read files. Leave them out for a Python source.")
        destination.refuse_overlap([], [])
        return IterableInput(first)
    locations = arguments.location_list("SRC", sources)
    destination.refuse_overlap(list(map(urls.normalize, locations)), [])
    source = find(locations, storage, choices=choices)
    listing = source.listing
    companions = (entry.url for file in source.files for entry in file.companions)
    destination.refuse_overlap(listing.folders, [*(file.entry.url for file in listing.files), *companions])
    refuse_fatal(source.problems)
    return source
