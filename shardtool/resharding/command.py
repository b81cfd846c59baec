"""The `reshard` function: its arguments, its life cycle and its result."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardtool.core import arguments, urls
from shardtool.core.arguments import Location, RanksPerNode, parse_size, whole_number
from shardtool.core.errors import BadInput, UsageError, explaining_os_errors
from shardtool.core.progress import ProgressCallback
from shardtool.documents.codec import fingerprint
from shardtool.documents.index import INDEX_NAME, MANIFEST_NAME, Skipped
from shardtool.documents.manifest import length
from shardtool.engines import check_engine, machine, open_engine
from shardtool.formats.base import Findings
from shardtool.formats.parsing.csv_dialect import check_options
from shardtool.resharding.budget import LEAST_DEFAULT_MEMORY, default_memory, jobs_that_fit, memory_per_job
from shardtool.resharding.destination import Destination
from shardtool.resharding.inputs import FileInput, Input, IterableInput, Setting
from shardtool.resharding.key_file import KeyFile
from shardtool.resharding.options import DEFAULT_SHARD_SIZE, Options
from shardtool.resharding.passes import Outcome, Passes, manifest_of
from shardtool.resharding.spill import Spill, SpillLost
from shardtool.sources.finding import find
from shardtool.sources.loose.classes import given_classes
from shardtool.sources.source import Choices, refuse_fatal
from shardtool.sources.survey import default_jobs
from shardtool.storage import Storage


@dataclass(frozen=True)
class Resharded:
    dataset: str
    manifest: str
    index: str
    format: str
    samples: int
    shards: int
    bytes: int
    nodes: int
    world_size: int
    padding: int  # samples that each epoch repeats because partitions differ
    key_digest: str | None
    renamed_keys: int
    skipped: list[Skipped]
    ignored: dict[str, int]  # things in the source that are not samples
    reused_shards: int  # finished by an earlier run
    rounds: int  # of spilling; 0 if there was nothing left to do
    warnings: list[str]
    # If the source has splits, the counts above are their totals, and the manifest and index are the first one's.
    splits: dict[str, "Resharded"] = dataclasses.field(default_factory=dict)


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
    skip_bad: bool = False,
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
    dataset for each, `DST/NAME`.
    """
    sources = list(locations if dst is not None else locations[:-1])
    if not sources:
        raise UsageError("reshard needs a source and then a destination: reshard SRC... DST.")
    (root,) = map(urls.normalize, arguments.location_list("DST", [locations[-1] if dst is None else dst]))
    choices = Choices.checked(read_as, embed, check_options(csv_options))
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
        None if only_keys is None else os.fspath(only_keys),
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

    source = _open_input(sources, options, choices, storage, destination)
    key_file = KeyFile(storage, options.only_keys) if options.only_keys else None
    command = _Command(options, key_file, storage, spill_root, engine, jobs, memory, progress)
    if not (isinstance(source, FileInput) and source.source.splits):
        return command.write(source, destination)
    whole = source.source
    places = destination.for_splits(list(whole.splits))
    # The smallest goes first, since it is the most likely to have too few samples for the ranks.
    results = {
        name: command.write(FileInput(split, source.name, options.format, name), places[name])
        for name, split in sorted(whole.splits.items(), key=lambda item: item[1].bytes)
    }
    return _joined({name: results[name] for name in whole.splits}, root, whole.findings)


@dataclass(frozen=True)
class _Command:
    """What is the same for every dataset that one command writes."""

    options: Options
    key_file: KeyFile | None
    storage: Storage
    spill: str | None
    engine: str
    jobs: int | None
    memory: int | None
    progress: ProgressCallback | None

    def write(self, source: Input, destination: Destination) -> Resharded:
        keys = self.key_file.keys if self.key_file else None
        options = dataclasses.replace(self.options, format=source.format, only_keys=keys.identity if keys else None)
        if isinstance(source, FileInput):
            options = dataclasses.replace(
                options,
                csv_options={**source.source.csv_options, **options.csv_options},
                classes=tuple(source.classes) if source.source.classes_given else None,
            )
        jobs, memory, warnings = self._resources(source, destination.root)
        job = options.job(source.identity)
        with destination.locked():
            if index := destination.examine(job if source.identity else None, job):
                outcome = Outcome(index, Findings(), reused_shards=len(index.dataset.shards))
            else:
                with open_engine(self.engine, jobs) as running:
                    spilled = Spill(self.storage, destination.spill_folder(job))
                    setting = Setting(options, keys, spilled, running, memory, self.engine == "local", self.progress)
                    outcome = _run(source, setting, self.key_file, destination, job)
            destination.clean_up(job)
        return _result(outcome, options, destination.root, warnings)

    def _resources(self, source: Input, root: str) -> tuple[int | None, int, list[str]]:
        """The jobs, the memory, and any warning about them."""
        if self.engine != "local":
            return (
                self.jobs,
                self.memory or LEAST_DEFAULT_MEMORY,
                [],
            )  # for each of Ray's workers, whose machines are unknown
        places = [root, self.spill or root, *(entry.url for entry in source.entries[:1])]
        wanted = default_jobs(self.jobs, source.bytes if source.identity else 2**62, places) or machine.cores()
        memory = self.memory or default_memory(wanted, machine.memory())
        remote_spill = not urls.is_local(places[1])
        jobs = jobs_that_fit(memory, wanted, remote_spill)
        each = arguments.format_size(memory_per_job(remote_spill))
        warning = f"--memory allowed {jobs} of {wanted} jobs. Give each about {each} to use them all."
        return jobs, memory, [warning] if jobs < wanted else []


def _open_input(
    sources: list[Any], options: Options, choices: Choices, storage: Storage, destination: Destination
) -> Input:
    first = sources[0]
    names_files = isinstance(first, str | os.PathLike) or (
        isinstance(first, list | tuple) and first and isinstance(first[0], str | os.PathLike)
    )
    if len(sources) == 1 and not names_files:
        if isinstance(first, Mapping) or not (isinstance(first, Iterable) or hasattr(first, "__getitem__")):
            raise UsageError(
                f"A {type(first).__name__} is not a source. Pass paths, or one iterable of dicts, such as one split."
            )
        if choices.read_as or choices.embed or choices.classes:
            raise UsageError("read_as, embed and classes say how to read files. Leave them out for a Python source.")
        destination.refuse_overlap([], [])
        return IterableInput(first, options.format)
    locations = arguments.location_list("SRC", sources)
    destination.refuse_overlap(list(map(urls.normalize, locations)), [])
    source = find(locations, storage, choices=choices)
    listing = source.listing
    companions = (entry.url for file in source.files for entry in file.companions)
    destination.refuse_overlap(listing.folders, [*(file.entry.url for file in listing.files), *companions])
    refuse_fatal(source.problems)
    return FileInput(source, locations[0], options.format)


def _run(source: Input, setting: Setting, key_file: KeyFile | None, destination: Destination, job: str) -> Outcome:
    claim = destination.claim(job)

    def attempt() -> Outcome:
        if urls.is_local(setting.spill.folder):
            os.makedirs(setting.spill.folder, exist_ok=True)
        intake = source.read(setting)
        # Only now is an iterable known. Another run may also have finished here since the first look.
        whole_job = fingerprint([job, intake.content]) if intake.content else job
        if index := destination.examine(whole_job, job, restarted=False):
            return Outcome(index, intake.findings, reused_shards=len(index.dataset.shards))
        return Passes(source, intake, setting, key_file).write(
            destination, dataclasses.replace(claim, job=whole_job), whole_job
        )

    try:
        try:
            outcome = attempt()
        except SpillLost:
            claim.check()
            destination.remove_work_in(setting.spill.folder)
            if not source.identity:
                raise
            outcome = attempt()
        claim.check()  # a successor may have removed the index, and needs the receipts
    except BaseException as error:
        destination.abandon(claim, for_good=isinstance(error, BadInput | UsageError) or not source.identity)
        raise
    return outcome


def _result(outcome: Outcome, options: Options, root: str, warnings: list[str]) -> Resharded:
    index, made = outcome.index, outcome.index.resharding
    assert made
    lengths = list(map(length, manifest_of(index, options).partitions))
    return Resharded(
        dataset=str(root),
        manifest=str(urls.join(root, MANIFEST_NAME)),
        index=str(urls.join(root, INDEX_NAME)),
        format=index.dataset.format,
        samples=index.samples,
        shards=len(index.dataset.shards),
        bytes=sum(shard.bytes for shard in index.dataset.shards),
        nodes=options.topology.nodes,
        world_size=len(lengths),
        padding=max(lengths) * len(lengths) - index.samples,
        key_digest=made.key_digest or None,
        renamed_keys=made.renamed_keys,
        skipped=made.skipped,
        ignored=dict(outcome.findings.ignored),
        reused_shards=outcome.reused_shards,
        rounds=outcome.rounds,
        warnings=[*_warnings(outcome.findings), *warnings] if outcome.rounds else [],
    )


def _warnings(findings: Findings) -> list[str]:
    return list(dict.fromkeys(f"{each.message} {each.remedy}" for each in findings.problems if not each.fatal))


def _joined(splits: dict[str, Resharded], root: str, shared: Findings) -> Resharded:
    results = list(splits.values())
    counts = ("samples", "shards", "bytes", "padding", "renamed_keys", "reused_shards")
    totals: dict[str, Any] = {name: sum(getattr(each, name) for each in results) for name in counts}
    rounds = max(each.rounds for each in results)
    warnings = [*(_warnings(shared) if rounds else []), *(warning for each in results for warning in each.warnings)]
    return dataclasses.replace(
        results[0],
        dataset=str(root),
        key_digest=None,
        skipped=[skipped for each in results for skipped in each.skipped],
        ignored=dict(sum((Counter(each.ignored) for each in results), Counter(shared.ignored))),
        rounds=rounds,
        warnings=list(dict.fromkeys(warnings)),
        splits=splits,
        **totals,
    )
