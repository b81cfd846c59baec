"""The `reshard` function: its arguments, and the datasets that it has to write."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardtool.core import arguments, flags, urls
from shardtool.core.arguments import Location, whole_number
from shardtool.core.errors import UsageError, explaining_os_errors
from shardtool.core.flags import RanksPerNode, parse_size
from shardtool.core.progress import ProgressCallback
from shardtool.engines import check_engine, machine, open_engine
from shardtool.engines.budget import LEAST_DEFAULT_MEMORY, default_memory, jobs_that_fit, memory_per_job
from shardtool.formats.csv_options import check_options
from shardtool.operations.recipe import Recipe, Request
from shardtool.resharding.building import Output
from shardtool.resharding.destination import Destination, refuse_overlap, replaceable_files
from shardtool.resharding.inputs import FileInput, Input
from shardtool.resharding.key_file import KeyFile
from shardtool.resharding.options import DEFAULT_SHARD_SIZE, Options
from shardtool.resharding.results import Resharded, joined
from shardtool.resharding.running import Execution
from shardtool.resharding.work import Resources, Work
from shardtool.sources.beside import with_datasets_within
from shardtool.sources.finding import find
from shardtool.sources.finding.classes import given_classes
from shardtool.sources.source import Source, SourceChoices, refuse_fatal, split_patterns
from shardtool.sources.survey import default_jobs
from shardtool.storage import Storage

_COST_OF_OPERATIONS = 32  # They make a byte about so many times as slow, and so worth more processes.


@explaining_os_errors()
def reshard(
    *locations: Any,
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
    keep: str | Sequence[str] | None = None,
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
    if len(locations) < 2:
        raise UsageError("reshard needs a source and then a destination: reshard SRC... DST.")
    sources = list(locations[:-1])
    (given_root,) = flags.location_list("DST", locations[-1:])
    root = urls.normalize(given_root)
    choices = SourceChoices.checked(read_as, embed, check_options(csv_options), accept)
    if shards is None and shard_size is None:
        shard_size = DEFAULT_SHARD_SIZE
    options = Options(
        topology=flags.topology(nodes, ranks_per_node, world_size),
        shards=None if shards is None else whole_number("--shards", shards),
        shard_size=None if shard_size is None else parse_size("--shard-size", shard_size),
        seed=whole_number("--seed", seed, least=-(2**63)),
        shuffle=bool(shuffle),
        format=format,
        align_by=align_by,
        only_keys=None,
        group_by=group_by,
        order_by=order_by,
        skip_bad=bool(skip_bad),
        csv_options=dict(choices.csv_options),
        read_as=choices.read_as,
        embed=choices.embed,
    )
    if only_keys is not None and not align_by:
        raise UsageError("--only-keys needs --align-by, to name the column of keys.")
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
    inputs = _inputs_of(found, sources)
    key_file = None if only_keys is None else KeyFile(storage, only_keys)
    if key_file:
        options = dataclasses.replace(options, only_keys=key_file.keys.identity)
    request = Request(map, split, split_by, tokenizer, text_column, pack, rank_by, dirichlet, keep)
    _refuse_clashes(request, options)
    recipe = request.recipe(options.topology.world_size, options.seed, options.key_column, inputs[0].indexes)
    read = (entry.holder for file in found.files for entry in file.entries) if isinstance(found, Source) else ()
    storage = storage.granting([*read, *replaceable_files(storage, root)], root)
    destination = Destination(storage, root, spill_root, overwrite, map is None or "same-map" in choices.accept)
    if engine == "local":
        resources = _local_resources(jobs, memory, inputs[-1], recipe, destination)
    else:  # The memory is for each of Ray's workers, whose machines are unknown.
        resources = Resources(jobs, memory or LEAST_DEFAULT_MEMORY)

    names = recipe.splitter.names if recipe.splitter else [each.split for each in inputs]
    with recipe.running(), destination.held(names) as (places, leftovers):
        outputs = [output for each in inputs for output in _outputs_of(each, options, recipe, places)]
        results = {each.name: result for each in outputs if (result := _finished_earlier(each))}
        if pending := [each for each in outputs if each.name not in results]:
            with open_engine(engine, resources.jobs) as workers:
                results |= Execution(pending, leftovers, Work(recipe, key_file, workers, resources, progress)).results()
    if isinstance(found, Source) and found.splits:
        return joined({name: results[name] for name in found.splits}, root, found.findings)
    return joined({name: results[name] for name in names}, root, None) if recipe.splitter else results[""]


def _inputs_of(found: Source | Input, sources: list[Any]) -> list[Input]:
    if not isinstance(found, Source):
        return [found]
    locations = flags.location_list("SRC", sources)
    # The smallest split goes first, since it is the quickest to show a fault that they all have.
    splits = sorted(found.splits.items(), key=lambda item: item[1].bytes)
    return [FileInput(source, locations, split) for split, source in splits or [("", found)]]


def _refuse_clashes(request: Request, options: Options) -> None:
    """Some operations cannot go with some ways of placing the samples."""
    if options.only_keys and request.split_by not in (None, options.key_column):
        raise UsageError("With --only-keys, the keys decide the splits. Leave --split-by out.")
    if request.rank_by and (options.key_column or not options.shuffle):
        raise UsageError("--rank-by places the samples itself. Leave out --align-by, --group-by and --no-shuffle.")
    if request.pack is not None and options.key_column:
        raise UsageError(
            "--pack joins documents of any keys in one row, which --align-by and --group-by cannot place. To keep a "
            "key's documents in one split, pass --split-by in their place."
        )


def _outputs_of(source: Input, given: Options, recipe: Recipe, places: Mapping[str, Destination]) -> Iterator[Output]:
    options = dataclasses.replace(
        given,
        format=given.format or (None if recipe.operations else source.usual_format),  # or else the results decide
        csv_options={**source.csv_options, **given.csv_options},
        classes=tuple(source.classes) if source.classes_given else None,
    )
    for split in recipe.splitter.names if recipe.splitter else [""]:
        job = options.job(source.identity, recipe.identity(split))
        yield Output(source, options, split, places[split or source.split], job)


def _finished_earlier(output: Output) -> Resharded | None:
    index = output.destination.examine(output.job if output.source.identity else None, output.job)
    if index is None:
        return None
    output.destination.clean_up(output.job)
    return output.finished_as(index, ignored={})


def _local_resources(
    jobs: int | None, memory: int | None, largest: Input, recipe: Recipe, destination: Destination
) -> Resources:
    spill = destination.spill or destination.root
    places = [destination.root, spill, *(entry.url for entry in largest.entries[:1])]
    size = largest.bytes * (_COST_OF_OPERATIONS if recipe.operations else 1) if largest.identity else 2**62
    wanted = default_jobs(jobs, size, places) or machine.cores()
    memory = memory or default_memory(wanted, machine.memory())
    allowed = jobs_that_fit(memory, wanted, not urls.is_local(spill), recipe.held_bytes)
    each = arguments.format_size(memory_per_job(not urls.is_local(spill)) + recipe.held_bytes)
    warning = f"--memory allowed {allowed} of {wanted} jobs. Give each about {each} to use them all."
    is_guess = jobs is None and not largest.identity
    memory = max(memory - allowed * recipe.held_bytes, memory // 4)
    return Resources(allowed, memory, True, is_guess, [warning] if allowed < wanted else [])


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
    locations = flags.location_list("SRC", sources)
    refuse_overlap(root, spill, list(map(urls.normalize, locations)), [])
    source = with_datasets_within(find(locations, storage, choices=choices), storage)
    listing = source.listing
    companions = [entry.url for file in source.files for entry in file.companions]
    companions += [side.url for file in source.files for side in file.origins + file.annotations]
    refuse_overlap(root, spill, listing.folders, [*(file.entry.url for file in listing.files), *companions])
    refuse_fatal(source.problems)
    return source
