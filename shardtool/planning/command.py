"""The `plan` function."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from shardtool.core import flags, urls
from shardtool.core.arguments import Location, Topology, comma_list, whole_number
from shardtool.core.errors import BadInput, UsageError, explaining_os_errors
from shardtool.core.flags import Locations, RanksPerNode
from shardtool.core.progress import ProgressCallback
from shardtool.documents.manifest import Manifest
from shardtool.engines import check_engine
from shardtool.formats.csv_options import check_options
from shardtool.planning import doubts, drafts, skew
from shardtool.planning.budgeting import Budgeter
from shardtool.planning.capacity import check_disk, with_cache
from shardtool.planning.changing import PreviousPlan
from shardtool.planning.choices import (
    Pins,
    PlanChoices,
    Weights,
    check_pinned_ranks,
    parse_columns,
    parse_pins,
    parse_sql,
    parse_window,
)
from shardtool.planning.datasets import Inputs
from shardtool.planning.drafts import Draft
from shardtool.planning.evaluating import evaluated
from shardtool.planning.output import ManifestFile
from shardtool.planning.phases import BudgetChoices, Phases
from shardtool.planning.report import Planned, report
from shardtool.planning.tallying import tallied
from shardtool.schedule.exclusions import refuse_emptied_partitions
from shardtool.sources.counts import CountFinder
from shardtool.sources.source import SourceChoices, accepted_among, first_of_each_code, refuse_fatal, settled
from shardtool.storage import Storage


@explaining_os_errors()
def plan(
    *datasets: Locations,
    output: Location,
    nodes: int | None = None,
    ranks_per_node: RanksPerNode | None = None,
    world_size: int | None = None,
    seed: int | None = None,
    disk: int | str | None = None,
    cache: int | str | None = None,
    columns: str | Sequence[str] | None = None,
    weights: Weights | None = None,
    tokens: float | str | None = None,
    samples: float | str | None = None,
    phase: Phases | None = None,
    max_passes: Weights | float | None = None,
    pin: Pins | None = None,
    window: int | None = None,
    stride: int | None = None,
    where: str | None = None,
    repeat: str | None = None,
    balance_by: str | None = None,
    exclude: str | None = None,
    length: str | None = None,
    bucket_by: str | None = None,
    previous: Location | None = None,
    add: Locations | None = None,
    refresh: bool = False,
    lost: int | Sequence[int] | None = None,
    resume: Location | Mapping[str, Any] | None = None,
    skip_steps: int | None = None,
    counts: Locations | None = None,
    jobs: int | None = None,
    engine: str = "local",
    accept: str | Sequence[str] | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    csv_options: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> Planned:
    """Write a manifest that assigns `datasets` to nodes, or changes the nodes or the mix of the `previous` one."""
    topology = (flags.topology if previous is None else flags.optional_topology)(nodes, ranks_per_node, world_size)
    room = None if disk is None else flags.parse_size("--disk", disk)
    cache = None if cache is None else flags.parse_size("--cache", cache)
    seed = None if seed is None else whole_number("--seed", seed, least=-(2**63))
    gone = [whole_number("--lost", node, least=0) for node in comma_list([] if lost is None else lost)]
    added = flags.location_list("--add", [add]) if add else []
    skip = 0 if skip_steps is None else whole_number("--skip-steps", skip_steps, least=0, most=2**40)
    if skip_steps is not None and resume is None:
        raise UsageError("--skip-steps counts from the state of a run. Give that with --from and --resume.")
    jobs = None if jobs is None else whole_number("--jobs", jobs)
    check_engine(engine)
    storage = Storage(storage_options)
    target = ManifestFile.at(urls.normalize(output), storage)
    sql = parse_sql(
        where=where, repeat=repeat, balance_by=balance_by, exclude=exclude, length=length, bucket_by=bucket_by
    )
    pins, budget = parse_pins(pin), BudgetChoices.checked(tokens, samples, phase, max_passes)
    choices = PlanChoices(seed, parse_columns(columns), weights, pins, parse_window(window, stride), sql, budget)
    if previous is None and (gone or added or refresh or resume is not None):
        raise UsageError("--add, --refresh, --lost and --resume change an existing plan. Name it with --from.")
    if previous is not None and counts and not (refresh or added):
        raise UsageError(
            "--from keeps the counts of the old files, so --counts needs --add or --refresh. To correct a count, plan "
            "afresh, without --from."
        )
    named = flags.location_list("DATASET, or an old manifest with --from", datasets) if previous is None else added
    growing = (flags.location_list("DATASET", datasets) if any(datasets) else []) if refresh else None
    reading = SourceChoices.checked(None, None, check_options(csv_options), accept)
    finder = CountFinder(
        counts, storage, [*named, *(growing or ())], set() if overwrite or counts else target.scanned_tars()
    )
    inputs = Inputs(storage, reading, progress, finder, engine, jobs)
    if previous is None:
        assert topology
        check_pinned_ranks(choices.pins, topology.world_size)  # before any file is read
        draft = drafts.fresh(named, choices, inputs)
    else:
        past = PreviousPlan.read(previous, resume, skip, storage, holds_steps=bool(skip or exclude))
        is_other = choices.columns or choices.window or seed not in (None, past.manifest.seed)
        if (any(datasets) and not refresh) or is_other or (choices.pins and not past.manifest.pins):
            raise UsageError(
                "--from keeps the old datasets, seed, columns and windows, and takes --pin only in place of old pins. "
                "Name further datasets with --add. To change the rest, plan afresh."
            )
        topology = topology or past.manifest.topology
        draft = drafts.from_previous(past, past.still_lost(gone, topology), added, growing, choices, inputs)
    if not refresh or draft.grown or added:  # A daily command may find nothing to count.
        finder.refuse_unused()
    draft = evaluated(_undoubted(draft, choices, inputs), choices, inputs, topology.world_size)
    manifest = _finished(draft, topology, cache, choices, inputs, target)
    if room is not None:
        check_disk(manifest, draft, room)
    manifest.check()
    refuse_emptied_partitions(manifest, draft.parts)
    is_change = draft.past is not None and manifest.history != draft.past.manifest.history
    replaced = (draft.past.manifest, draft.past.text) if draft.past and is_change else None
    in_place = draft.past is not None and target.is_at(draft.past.url)
    manifest = target.write(manifest, draft.parts, replaced, in_place=in_place, overwrite=overwrite)
    return report(manifest, draft, target.url)


def _undoubted(draft: Draft, choices: PlanChoices, inputs: Inputs) -> Draft:
    """Refuses a doubt about its datasets that was not accepted, and records those that were."""
    found = [
        *doubts.of_datasets(draft.located, draft.old, is_weighted=draft.is_weighted(choices)),
        *doubts.of_expressions(draft.located, {} if "unaligned" in draft.base.accepted else choices.sql),
    ]
    refuse_fatal(problems := settled(first_of_each_code(found), inputs.reading.accept))
    accepted = sorted({*draft.accepted, *accepted_among(problems)})
    return dataclasses.replace(draft, base=msgspec.structs.replace(draft.base, accepted=accepted))


def _finished(
    draft: Draft, topology: Topology, cache: int | None, choices: PlanChoices, inputs: Inputs, target: ManifestFile
) -> Manifest:
    """The draft as a manifest with its cache and its past, unless its labels are skewed."""
    located, past, accept, accepted = draft.located, draft.past, inputs.reading.accept, draft.accepted
    cache = cache or (draft.base.cache.bytes if draft.base.cache else None)
    manifest = draft.build(topology)
    if fault := draft.shortage(manifest):
        raise BadInput(fault)
    unshuffled = skew.datasets_at_risk(manifest, cache, draft.old)
    if unshuffled and "skewed" in accept:  # Their labels may be costly to read, and no longer matter.
        unshuffled, accepted = [], accepted | {"skewed"}
    for number in unshuffled:
        skew.add_labels(located[number], inputs.progress)
    placed = [each.dataset.seen_from(each.root, target.url) for each in located]
    manifest = msgspec.structs.replace(manifest, datasets=placed, accepted=sorted(accepted))
    budgeter = Budgeter(draft, choices.budget, inputs.progress) if choices.budget.unit or draft.base.budget else None
    manifest = budgeter.with_budget(manifest, choices.weights) if budgeter else manifest

    def with_past(manifest: Manifest) -> Manifest:
        if past:
            manifest = past.continued(manifest, draft.lost, target, draft.group_starts)
        if budgeter:
            manifest = budgeter.recounted(manifest) if manifest.quotas else budgeter.with_quotas(manifest)
        return tallied(manifest, draft.parts)

    manifest = with_cache(manifest, cache, located, past, with_past) if cache else with_past(manifest)
    refuse_fatal([each for number in unshuffled for each in skew.problems(manifest, number, located[number].root)])
    return manifest
