"""The `reshard` function: its arguments, and the datasets that it has to write."""

import contextlib
import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from shardtool.core import arguments, urls
from shardtool.core.arguments import Location, RanksPerNode, parse_size, whole_number
from shardtool.core.errors import UsageError, explaining_os_errors
from shardtool.core.progress import ProgressCallback
from shardtool.engines import check_engine, machine, open_engine
from shardtool.formats.base import Findings
from shardtool.formats.csv_options import check_options
from shardtool.operations.recipe import Recipe
from shardtool.resharding.budget import LEAST_DEFAULT_MEMORY, default_memory, jobs_that_fit, memory_per_job
from shardtool.resharding.destination import Destination, replaceable_files
from shardtool.resharding.inputs import FileInput, Input
from shardtool.resharding.key_file import KeyFile
from shardtool.resharding.options import DEFAULT_SHARD_SIZE, Options
from shardtool.resharding.overlap import refuse_overlap
from shardtool.resharding.passes import Outcome
from shardtool.resharding.results import Resharded, joined, result_of
from shardtool.resharding.running import Reading, Run
from shardtool.resharding.spill import Spill
from shardtool.resharding.work import Output, Work
from shardtool.sources.finding import find
from shardtool.sources.finding.classes import given_classes
from shardtool.sources.source import Source, SourceChoices, refuse_fatal, split_patterns
from shardtool.sources.survey import default_jobs
from shardtool.storage import Storage

_COST_OF_OPERATIONS = 32  # They make a byte about so many times as slow, and so worth more processes.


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
    split_by: str | None = None,
    map: str | Callable[[dict[str, Any]], Any] | None = None,
    tokenizer: Any = None,
    text_column: str | Sequence[str] = "text",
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
    dataset for each, `DST/NAME`, as do the fractions of `split`. docs/operations.md describes the rest.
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

    found = _find(sources, choices, storage, root, spill_root)
    if isinstance(found, Source) and found.splits and split is not None:
        patterns = split_patterns(found.splits)
        raise UsageError(f"{found.root} has splits of its own. Leave --split out, or name one of them: {patterns}.")
    operations = {"split": split, "map": map, "tokenizer": tokenizer, "text_column": text_column, "pack": pack}
    operations |= {"split_by": split_by, "rank_by": rank_by, "dirichlet": dirichlet, "only_keys": only_keys}
    inputs = _inputs_of(found, sources)
    ranks = options.topology.world_size
    recipe = Recipe.checked(operations, ranks, options.seed, options.key_column, options.shuffle, inputs[0].indexes)
    key_file = KeyFile(storage, options.only_keys) if options.only_keys else None
    read = (entry.holder for file in found.files for entry in file.entries) if isinstance(found, Source) else ()
    storage = storage.granting([*read, *replaceable_files(storage, root)], root)
    trusts_work = map is None or "same-map" in choices.accept
    command = _Command(options, recipe, key_file, storage, spill_root, engine, jobs, memory, progress)
    with recipe.running():
        results = command.write(inputs, Destination(storage, root, spill_root, overwrite, trusts_work))
    if isinstance(found, Source) and found.splits:
        return joined({name: results[name] for name in found.splits}, root, found.findings)
    return joined(results, root, None) if recipe.splitter else results[""]


def _inputs_of(found: Source | Input, sources: list[Any]) -> list[Input]:
    if not isinstance(found, Source):
        return [found]
    locations = arguments.location_list("SRC", sources)
    # The smallest split goes first, since it is the most likely to have too few samples for the ranks.
    splits = sorted(found.splits.items(), key=lambda item: item[1].bytes)
    return [FileInput(source, locations, split) for split, source in splits or [("", found)]]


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

    def write(self, sources: list[Input], destination: Destination) -> dict[str, Resharded]:
        """One dataset for each of the source's own splits, or for each of --split, or else one without a name."""
        splitter = self.recipe.splitter
        names = splitter.names if splitter else [source.split for source in sources]
        jobs, memory, warnings = self._resources(sources, destination.root)
        outcomes: dict[str, Outcome] = {}
        with contextlib.ExitStack() as held:
            held.enter_context(destination.locked())
            places, leftovers = destination.for_splits(names) if any(names) else ({"": destination}, [])
            for place in [*places.values(), *leftovers] if any(names) else ():
                held.enter_context(place.locked())
            pending: dict[Input, list[Output]] = defaultdict(list)
            for source in sources:
                for output in self._outputs_of(source, places):
                    if index := output.destination.examine(output.job if source.identity else None, output.job):
                        outcomes[output.name] = Outcome(index, Findings(), reused_shards=len(index.dataset.shards))
                        output.destination.clean_up(output.job)
                    else:
                        pending[source].append(output)
            if pending:
                engine, is_local = held.enter_context(open_engine(self.engine, jobs)), self.engine == "local"
                work = Work(self.options, self.recipe, self.key_file, engine, memory, is_local, self.progress)
                readings = [
                    Reading(source, dataclasses.replace(work, options=self._options_for(source)), outputs)
                    for source, outputs in pending.items()
                ]
                outcomes |= Run(readings, leftovers).outcomes()
            if any(names):
                destination.remove_empty_folders()
        return {name: result_of(outcomes[name], self.options, places[name].root, warnings) for name in names}

    def _outputs_of(self, source: Input, places: Mapping[str, Destination]) -> Iterator[Output]:
        splitter, options = self.recipe.splitter, self._options_for(source)
        for split in splitter.names if splitter else [""]:
            name, fraction = split or source.split, splitter.fractions[split] if splitter else Fraction(1)
            job = dataclasses.replace(options, steps=self.recipe.identity(split)).job(source.identity)
            yield Output(name, split, fraction, places[name], job, Spill(self.storage, places[name].spill_folder(job)))

    def _options_for(self, source: Input) -> Options:
        """With operations and no --format, the samples decide the format."""
        return dataclasses.replace(
            self.options,
            format=self.options.format or (None if self.recipe.operations else source.usual_format),
            only_keys=self.key_file.keys.identity if self.key_file else None,
            csv_options={**source.csv_options, **self.options.csv_options},
            classes=tuple(source.classes) if source.classes_given else None,
        )

    def _resources(self, sources: list[Input], root: str) -> tuple[int | None, int, list[str]]:
        """The jobs, the memory, and any warning about them."""
        if self.engine != "local":
            # The memory is for each of Ray's workers, whose machines are unknown.
            return self.jobs, self.memory or LEAST_DEFAULT_MEMORY, []
        source = sources[-1]  # the largest
        places = [root, self.spill or root, *(entry.url for entry in source.entries[:1])]
        size = source.bytes * (_COST_OF_OPERATIONS if self.recipe.operations else 1) if source.identity else 2**62
        wanted = default_jobs(self.jobs, size, places) or machine.cores()
        memory = self.memory or default_memory(wanted, machine.memory())
        remote_spill = not urls.is_local(places[1])
        jobs = jobs_that_fit(memory, wanted, remote_spill)
        each = arguments.format_size(memory_per_job(remote_spill))
        warning = f"--memory allowed {jobs} of {wanted} jobs. Give each about {each} to use them all."
        return jobs, memory, [warning] if jobs < wanted else []


def _find(sources: list[Any], choices: SourceChoices, storage: Storage, root: str, spill: str | None) -> Source | Input:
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
        refuse_overlap(root, spill, [], [])
        return IterableInput(first)
    locations = arguments.location_list("SRC", sources)
    refuse_overlap(root, spill, list(map(urls.normalize, locations)), [])
    source = find(locations, storage, choices=choices)
    listing = source.listing
    companions = (entry.url for file in source.files for entry in file.companions)
    refuse_overlap(root, spill, listing.folders, [*(file.entry.url for file in listing.files), *companions])
    refuse_fatal(source.problems)
    return source
