"""The `plan` function."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from shardtool import arguments, limits
from shardtool.arguments import Location, Locations, RanksPerNode, Topology, comma_list, format_size, whole_number
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest, Numbering, Window, length
from shardtool.documents.staged import find_manifest
from shardtool.documents.state import State, parse_state
from shardtool.errors import BadInput, UsageError, explaining_os_errors, redact
from shardtool.formats.parsing.csv_dialect import check_options
from shardtool.partitioning.dealing import deal, planned_nodes
from shardtool.planning import datasets as loading
from shardtool.planning import replanning
from shardtool.planning.placement import Pins, parse_pins, parse_weights, pinned_shards
from shardtool.planning.report import Planned, node_shares, padding_of
from shardtool.progress import ProgressCallback
from shardtool.storage import Storage, urls


@dataclass
class _Draft:
    """Everything but the topology, so that --disk can try others."""

    located: list[loading.Located]
    build: Callable[[Topology], Manifest]
    old: Manifest | None = None
    short_groups: int = 0
    warnings: list[str] = field(default_factory=list)


@explaining_os_errors()
def plan(
    *datasets: Locations,
    output: Location,
    nodes: int | None = None,
    ranks_per_node: RanksPerNode | None = None,
    world_size: int | None = None,
    seed: int | None = None,
    disk: int | str | None = None,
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
    topology = arguments.topology(nodes, ranks_per_node, world_size)
    room = None if disk is None else arguments.parse_size("--disk", disk)
    seed = None if seed is None else whole_number("--seed", seed, least=-(2**63))
    gone = [whole_number("--lost", node, least=0) for node in comma_list([] if lost is None else lost)]
    storage = Storage(storage_options)
    url = urls.normalize(output)
    _check_output(storage, url)
    if previous is None:
        if gone or resume is not None:
            raise UsageError("--lost and --resume change an existing plan. Name it with --from.")
        if window is None and stride is not None:
            raise UsageError("--stride is the step between windows, so it needs --window.")
        shape = (
            None
            if window is None
            else Window(
                length=whole_number("--window", window),
                stride=whole_number("--stride", 1 if stride is None else stride),
            )
        )
        locations = arguments.location_list("DATASET, or an old manifest with --from", datasets)
        draft = _fresh(
            locations,
            storage,
            seed or 0,
            columns,
            weights,
            parse_pins(pin),
            shape,
            check_options(csv_options),
            progress,
        )
    else:
        draft = _from_previous(urls.normalize(previous), storage, gone)
        assert draft.old
        if (
            any(datasets)
            or pin
            or any(value is not None for value in (columns, weights, window, stride))
            or seed not in (None, draft.old.seed)
        ):
            raise UsageError(
                "--from keeps the old datasets, seed, columns, weights, pins and windows. To change them, plan afresh."
            )

    manifest = draft.build(topology)
    _refuse_empty(manifest, draft)
    if room is not None:
        _check_disk(manifest, draft, room)
    if draft.old and resume is not None:
        manifest = replanning.with_carryover(manifest, draft.old, *_read_state(storage, resume))
    manifest.datasets = [each.dataset.seen_from(each.root, url) for each in draft.located]
    manifest.check()
    storage.write(url, codec.encode(manifest))
    return _report(manifest, draft, url, replanning.survivors(draft.old, topology, gone) if draft.old else None)


def _check_output(storage: Storage, url: str) -> None:
    entry = storage.stat(url)
    if entry and entry.size and codec.kind_of(storage, entry) != "manifest":
        raise BadInput(f"{redact(url)} exists and is not a manifest, so it is not overwritten. Choose another -o.")


def _fresh(
    locations: list[str],
    storage: Storage,
    seed: int,
    columns: str | Sequence[str] | None,
    weights: str | Sequence[float] | None,
    pins: dict[str, int],
    window: Window | None,
    csv_options: dict[str, str],
    progress: ProgressCallback | None,
) -> _Draft:
    if pins and weights is not None:
        raise UsageError("--weights gives every rank a part of each dataset, which --pin would undo. Give one.")
    groups = loading.as_datasets(locations, storage, weights is not None)
    shares = None if weights is None else parse_weights(weights, len(groups))
    loaded = [loading.load(group, storage, csv_options, progress) for group in groups]
    chosen = [index.dataset for index, _, _ in loaded]
    if columns is not None:
        chosen = loading.with_columns([(index, root) for index, root, _ in loaded], comma_list(columns))
    located = [loading.Located(dataset, root, storage) for dataset, (_, root, _) in zip(chosen, loaded, strict=True)]
    short_groups = sum(loading.count_windows(each, window) for each in located) if window else 0
    chosen = [each.dataset for each in located]
    if len({tuple(shard.hash for shard in dataset.shards) for dataset in chosen}) < len(chosen) and shares is None:
        raise BadInput("One dataset is named twice, which would repeat its samples. Name it once, and use --weights.")
    if pins and any(dataset.arrangement == "aligned" or (window and dataset.sequences) for dataset in chosen):
        raise UsageError(
            "--pin moves whole shards, which would break alignment or windows that span shards. Leave it out."
        )

    def build(topology: Topology) -> Manifest:
        pinned = pinned_shards(pins, chosen, topology.world_size)
        partitions = deal(chosen, topology.world_size, seed, window, pinned, lambda n: located[n].group_starts())
        nodes = planned_nodes(topology)
        return Manifest(
            order="feistel-1",
            seed=seed,
            window=window,
            weights=shares,
            pins=pins,
            nodes=nodes,
            partitions=partitions,
            datasets=chosen,
        )

    warnings = [problem.message for _, _, problems in loaded for problem in problems]
    warnings += [
        f"{redact(each.root)} was never shuffled. If its files are sorted by label, time or source, each node will see "
        "a skewed part for the whole run. `shardtool reshard` mends that."
        for each in located
        if each.dataset.arrangement in ("source", "sequential")
    ]
    return _Draft(located, build, short_groups=short_groups, warnings=warnings)


def _from_previous(location: str, storage: Storage, lost: list[int]) -> _Draft:
    entry = find_manifest(storage, location)
    old = codec.read(storage, entry, Manifest)
    located = [loading.Located(dataset, dataset.locate(storage, entry.url), storage) for dataset in old.datasets]

    def build(topology: Topology) -> Manifest:
        return replanning.replan(
            old, topology, replanning.survivors(old, topology, lost), lambda n: located[n].group_starts()
        )

    return _Draft(located, build, old)


def _read_state(storage: Storage, resume: Location | Mapping[str, Any]) -> tuple[State, str]:
    if isinstance(resume, Mapping):
        return parse_state(resume), "The state"
    entry = storage.entry(urls.normalize(resume))
    try:
        fields = msgspec.json.decode(storage.read(entry, 0, 2**20))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise BadInput(
            f"{redact(entry.url)} is not JSON. Write the reader's state_dict() to it with json.dump."
        ) from None
    return parse_state(fields, redact(entry.url)), redact(entry.url)


def _refuse_empty(manifest: Manifest, draft: _Draft) -> None:
    count = len(manifest.partitions)
    present = [{dataset for dataset, _, _ in partition} for partition in manifest.partitions]
    for number, each in enumerate(draft.located):
        samples = Numbering(each.dataset, manifest.window).samples
        if not manifest.pins and (
            samples < count or (manifest.weights and any(number not in held for held in present))
        ):
            what = (
                f"only {samples:,} {'windows' if manifest.window else 'samples'}"
                if samples < count
                else "too few groups"
            )
            raise BadInput(
                f"{redact(each.root)} has {what} for {count:,} ranks, so a partition would be empty. Use fewer ranks."
            )
    if not all(present):
        cause = (
            "the pins leave it nothing. Pin fewer shards"
            if manifest.pins
            else "there are too few groups. Use fewer ranks"
        )
        raise BadInput(f"The partition of rank {present.index(set())} would be empty: {cause}.")


def _fullest(manifest: Manifest) -> int:
    return max(node.disk_bytes for node in node_shares(manifest)[0])


def _check_disk(manifest: Manifest, draft: _Draft, room: int) -> None:
    needed, topology = _fullest(manifest), manifest.topology
    if needed <= room:
        return
    sizes = [shard.staged_bytes for dataset in manifest.datasets for shard in dataset.shards]
    advice = (
        f"No number of nodes would do, since shards take up to {format_size(max(sizes))}: reshard with a smaller "
        "--shard-size"
    )
    first = max(topology.nodes + 1, -(-sum(sizes) // room))
    nodes = first
    while max(sizes) <= room and nodes * min(topology.ranks) <= min(limits.RANKS, 4 * len(sizes) * min(topology.ranks)):
        larger = draft.build(dataclasses.replace(topology, ranks=(min(topology.ranks),) * nodes))
        if all(larger.partitions) and _fullest(larger) <= room:
            advice = f"{nodes:,} nodes would fit: plan for {larger.topology.flags}"
            break
        nodes += 1 + (nodes - first) // 32
    raise BadInput(
        f"A node needs {format_size(needed)} on disk, but --disk is {format_size(room)}. {advice}, or stage fewer "
        "--columns."
    )


def _report(manifest: Manifest, draft: _Draft, url: str, kept: list[int] | None) -> Planned:
    nodes, shared = node_shares(manifest, draft.old, kept)
    lengths, carryover = list(map(length, manifest.partitions)), manifest.carryover
    return Planned(
        manifest=redact(url),
        samples=sum(lengths),
        shards=sum(len(dataset.shards) for dataset in manifest.datasets),
        world_size=manifest.topology.world_size,
        partitions=len(lengths),
        nodes=nodes,
        shared_bytes=shared,
        padding=padding_of(lengths),
        short_groups=draft.short_groups,
        moved_bytes=sum(node.moved_bytes or 0 for node in nodes) if draft.old else None,
        kept_partitions=draft.old.partitions == manifest.partitions if draft.old else None,
        remaining_samples=sum(carryover.remaining) if carryover else None,
        remaining_padding=padding_of(carryover.remaining) if carryover else None,
        warnings=draft.warnings,
    )
