"""The `plan` function."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from shardtool.core import arguments, urls
from shardtool.core.arguments import Location, Locations, RanksPerNode, comma_list, whole_number
from shardtool.core.errors import BadInput, UsageError, explaining_os_errors
from shardtool.core.progress import ProgressCallback
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest, length
from shardtool.documents.state import State, parse_state
from shardtool.formats.parsing.csv_dialect import check_options
from shardtool.planning import caching, drafts, replanning
from shardtool.planning.capacity import check_disk
from shardtool.planning.drafts import Draft
from shardtool.planning.placement import Choices, Pins, check_pinned_ranks, parse_columns, parse_pins, parse_window
from shardtool.planning.report import Planned, node_shares, padding_of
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
    lost: int | Sequence[int] | None = None,
    resume: Location | Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    csv_options: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> Planned:
    """Write a manifest that pins `datasets` to nodes, or that fits the `previous` manifest to other nodes."""
    # To change only the cache of an old manifest, its own topology serves.
    needs_topology = previous is None or cache is None or lost not in (None, [])
    topology = (arguments.topology if needs_topology else arguments.optional_topology)(
        nodes, ranks_per_node, world_size
    )
    room = None if disk is None else arguments.parse_size("--disk", disk)
    cache = None if cache is None else arguments.parse_size("--cache", cache)
    seed = None if seed is None else whole_number("--seed", seed, least=-(2**63))
    gone = [whole_number("--lost", node, least=0) for node in comma_list([] if lost is None else lost)]
    storage = Storage(storage_options)
    url = urls.normalize(output)
    _check_output(storage, url)
    choices = Choices(seed or 0, parse_columns(columns), weights, parse_pins(pin), parse_window(window, stride))
    if previous is None:
        if gone or resume is not None:
            raise UsageError("--lost and --resume change an existing plan. Name it with --from.")
        locations = arguments.location_list("DATASET, or an old manifest with --from", datasets)
        assert topology
        check_pinned_ranks(choices.pins, topology.world_size)  # before any file is read
        draft = drafts.fresh(locations, choices, storage, check_options(csv_options), progress)
    else:
        draft = drafts.from_previous(urls.normalize(previous), storage, gone)
        changes = any(datasets) or choices.columns or weights is not None or choices.pins or choices.window
        if changes or (draft.old and seed not in (None, draft.old.seed)):
            raise UsageError(
                "--from keeps the old datasets, seed, columns, weights, pins and windows. To change them, plan afresh."
            )

    if topology is None:
        assert draft.old
        topology = draft.old.topology
    manifest = draft.build(topology)
    if fault := draft.shortage(manifest):
        raise BadInput(fault)
    manifest = msgspec.structs.replace(
        manifest, datasets=[each.dataset.seen_from(each.root, url) for each in draft.located]
    )
    if cache := cache or (manifest.cache.bytes if manifest.cache else None):
        manifest = caching.with_cache(manifest, cache, draft.located)
    if room is not None:
        check_disk(manifest, draft, room)
    if draft.old and manifest.plan_identity() != draft.old.plan_identity():
        manifest = msgspec.structs.replace(manifest, carryover=None)
    if draft.old and resume is not None:
        manifest = replanning.with_carryover(manifest, draft.old, *_read_state(storage, resume))
    manifest.check()
    storage.write(url, codec.encode(manifest))
    return _report(manifest, draft, url, replanning.survivors(draft.old, topology, gone) if draft.old else None)


def _check_output(storage: Storage, url: str) -> None:
    entry = storage.stat(url)
    if entry and entry.size and codec.kind_of(storage, entry) != "manifest":
        raise BadInput(f"{url} exists and is not a manifest, so it is not overwritten. Choose another -o.")


def _read_state(storage: Storage, resume: Location | Mapping[str, Any]) -> tuple[State, str]:
    if isinstance(resume, Mapping):
        return parse_state(resume), "The state"
    entry = storage.entry(urls.normalize(resume))
    try:
        fields = msgspec.json.decode(storage.read(entry, 0, 2**20))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise BadInput(f"{entry.url} is not JSON. Write the reader's state_dict() to it with json.dump.") from None
    return parse_state(fields, entry.url), entry.url


def _report(manifest: Manifest, draft: Draft, url: str, kept: list[int] | None) -> Planned:
    nodes, shared = node_shares(manifest, draft.old, kept)
    lengths, carryover = list(map(length, manifest.partitions)), manifest.carryover
    warnings = draft.skew_warnings if len(lengths) > 1 else []
    if manifest.cache:
        uses = map(dataclasses.asdict, caching.cache_use(manifest))
        nodes = [dataclasses.replace(node, **use) for node, use in zip(nodes, uses, strict=True)]
        warnings = caching.shuffle_warnings(draft.located)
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
        kept_partitions=draft.old.plan_identity() == manifest.plan_identity() if draft.old else None,
        remaining_samples=sum(carryover.remaining) if carryover else None,
        remaining_padding=padding_of(carryover.remaining) if carryover else None,
        warnings=draft.warnings + warnings,
        cache_bytes=manifest.cache.bytes if manifest.cache else None,
        block_shards=manifest.cache.blocks if manifest.cache else None,
    )
