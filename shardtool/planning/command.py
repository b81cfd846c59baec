"""The `plan` function."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from shardtool.core import arguments, urls
from shardtool.core.arguments import Location, Locations, RanksPerNode, comma_list, whole_number
from shardtool.core.errors import BadInput, UsageError, explaining_os_errors
from shardtool.core.progress import ProgressCallback
from shardtool.documents.manifest import Manifest, length
from shardtool.formats.csv_options import check_options
from shardtool.partitioning import overview
from shardtool.planning import caching, doubts, drafts, replanning, skew
from shardtool.planning.capacity import check_disk
from shardtool.planning.changing import PreviousPlan
from shardtool.planning.drafts import Draft
from shardtool.planning.output import Output
from shardtool.planning.placement import Pins, PlanChoices, check_pinned_ranks, parse_columns, parse_pins, parse_window
from shardtool.planning.report import Planned, node_shares, padding_of, sharing_warnings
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
    weights: str | Sequence[float] | None = None,
    pin: Pins | None = None,
    window: int | None = None,
    stride: int | None = None,
    previous: Location | None = None,
    add: Locations | None = None,
    lost: int | Sequence[int] | None = None,
    resume: Location | Mapping[str, Any] | None = None,
    accept: str | Sequence[str] | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    csv_options: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> Planned:
    """Write a manifest that pins `datasets` to nodes, or that changes the nodes or the mix of the `previous` one."""
    topology = (arguments.topology if previous is None else arguments.optional_topology)(
        nodes, ranks_per_node, world_size
    )
    room = None if disk is None else arguments.parse_size("--disk", disk)
    cache = None if cache is None else arguments.parse_size("--cache", cache)
    seed = None if seed is None else whole_number("--seed", seed, least=-(2**63))
    gone = [whole_number("--lost", node, least=0) for node in comma_list([] if lost is None else lost)]
    added = arguments.location_list("--add", [add]) if add else []
    storage = Storage(storage_options)
    url = urls.normalize(output)
    target = Output.at(url, storage)
    choices = PlanChoices(seed, parse_columns(columns), weights, parse_pins(pin), parse_window(window, stride))
    reading = SourceChoices.checked(None, None, check_options(csv_options), accept)
    past = None
    if previous is None:
        if gone or added or resume is not None:
            raise UsageError("--add, --lost and --resume change an existing plan. Name it with --from.")
        locations = arguments.location_list("DATASET, or an old manifest with --from", datasets)
        assert topology
        check_pinned_ranks(choices.pins, topology.world_size)  # before any file is read
        draft = drafts.fresh(locations, choices, storage, reading, progress)
    else:
        past = PreviousPlan.read(previous, resume, storage)
        if any(datasets) or choices.columns or choices.pins or choices.window or seed not in (None, past.manifest.seed):
            raise UsageError(
                "--from keeps the old datasets, seed, columns, pins and windows. Name further datasets with --add. To "
                "change the rest, plan afresh."
            )
        topology = topology or past.manifest.topology
        gone = past.still_lost(gone, topology)
        draft = drafts.from_previous(past, gone, added, weights, storage, reading, progress)

    cache = cache or (draft.old.cache.bytes if draft.old and draft.old.cache else None)
    found = doubts.of_datasets(draft.located, draft.old, has_cache=bool(cache), is_weighted=weights is not None)
    problems = settled(first_of_each_code(found), reading.accept)
    refuse_fatal(problems)
    accepted = {*draft.accepted, *accepted_among(problems)}

    manifest = draft.build(topology)
    if fault := draft.shortage(manifest):
        raise BadInput(fault)
    unshuffled = skew.datasets_at_risk(manifest, cache, draft.old)
    if unshuffled and "skewed" in reading.accept:  # Their labels may be costly to read, and no longer matter.
        unshuffled, accepted = [], accepted | {"skewed"}
    for number in unshuffled:
        skew.add_labels(draft.located[number], progress)
    placed = [each.dataset.seen_from(each.root, url) for each in draft.located]
    manifest = msgspec.structs.replace(manifest, datasets=placed, accepted=sorted(accepted))
    is_in_place = past is not None and target.is_at(past.url)

    def finish(manifest: Manifest) -> Manifest:
        return past.continued(manifest, gone, target.kept_url if is_in_place else past.url) if past else manifest

    manifest = caching.with_cache(manifest, cache, draft.located, finish) if cache else finish(manifest)
    refuse_fatal(
        [each for number in unshuffled for each in skew.problems(manifest, number, draft.located[number].root)]
    )
    if room is not None:
        check_disk(manifest, draft, room)
    manifest.check()
    target.write(manifest, keep=is_in_place, overwrite=overwrite)
    return _report(manifest, draft, url, past, gone)


def _report(manifest: Manifest, draft: Draft, url: str, past: PreviousPlan | None, lost: list[int]) -> Planned:
    old, stop = draft.old, past.stop if past else None
    nodes, shared = node_shares(manifest, old, replanning.survivors(old, manifest.topology, lost) if old else None)
    lengths, interrupted = list(map(length, manifest.partitions)), manifest.interrupted
    if stop and interrupted and stop.identity != interrupted.state:
        interrupted = None  # The run has moved on since that epoch was carried over.
    if manifest.cache:
        uses = map(dataclasses.asdict, caching.cache_use(manifest))
        nodes = [dataclasses.replace(node, **use) for node, use in zip(nodes, uses, strict=True)]
    # A run that is under way cannot change to other shards.
    warnings = sharing_warnings(manifest, [each.root for each in draft.located]) if shared and not old else []
    names = overview.dataset_names([each.root for each in draft.located])
    return Planned(
        manifest=str(url),
        samples=sum(lengths),
        shards=sum(len(dataset.shards) for dataset in manifest.datasets),
        world_size=manifest.topology.world_size,
        partitions=len(lengths),
        nodes=nodes,
        shared_bytes=shared,
        padding=padding_of(lengths),
        short_groups=draft.short_groups,
        moved_bytes=sum(node.moved_bytes or 0 for node in nodes) if draft.old else None,
        kept_partitions=_arrangement(old) == _arrangement(manifest) if old else None,
        remaining_samples=sum(interrupted.remaining) if interrupted else None,
        remaining_padding=padding_of(interrupted.remaining) if interrupted else None,
        warnings=warnings,
        cache_bytes=manifest.cache.bytes if manifest.cache else None,
        block_shards=manifest.cache.blocks if manifest.cache else None,
        keeps_order=past.keeps_order(manifest) if past else None,
        datasets=overview.dataset_shares(manifest, names, stop.standing.read if stop else None),
        history=overview.changes_of(manifest, names),
        key_digest=manifest.key_digest(),
    )


def _arrangement(manifest: Manifest) -> object:
    return manifest.partitions, manifest.cache.blocks if manifest.cache else None
