"""A plan that lacks only its topology, so that --disk can try others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from shardtool.core import urls
from shardtool.core.arguments import Topology, comma_list, counted
from shardtool.core.errors import BadInput, UsageError
from shardtool.core.progress import ProgressCallback
from shardtool.core.runs import Indices
from shardtool.documents.manifest import Manifest, Numbering
from shardtool.partitioning.dealing import deal, planned_nodes
from shardtool.partitioning.overview import dataset_names
from shardtool.planning import datasets, replanning
from shardtool.planning.changing import PreviousPlan
from shardtool.planning.columns import with_columns, with_same_columns
from shardtool.planning.datasets import LocatedDataset
from shardtool.planning.placement import PlanChoices, parse_weights, pinned_shards
from shardtool.sources.source import SourceChoices
from shardtool.storage import Storage


@dataclass
class Draft:
    located: list[LocatedDataset]
    build: Callable[[Topology], Manifest]
    old: Manifest | None = None
    short_groups: int = 0
    accepted: list[str] = field(default_factory=list)  # in reading the files

    def shortage(self, manifest: Manifest) -> str | None:
        """A message if some rank would get no samples, or none of a dataset that it needs."""
        ranks = len(manifest.partitions)
        present = [{dataset for dataset, _, _ in partition} for partition in manifest.partitions]
        outcome = "be empty" if len(self.located) == 1 else "have none of it"
        for number, each in enumerate(() if manifest.pins else self.located):
            count = Numbering(each.dataset, manifest.window).samples
            unit = "window" if manifest.window else "sample"
            lacking = (manifest.weights or len(self.located) == 1) and any(number not in held for held in present)
            if lacking and each.dataset.arrangement == "grouped" and not manifest.window:
                count, unit = sum(map(len, each.group_lengths)), "group"
            if count < ranks:
                return (
                    f"{each.root} has only {counted(count, unit)} for {ranks:,} ranks, so a partition would "
                    f"{outcome}. Use at most {counted(count, 'rank')}."
                )
            if lacking:
                return f"Recut for these nodes, a partition would have none of {each.root}. Plan afresh."
        if all(present):
            return None
        cause = "the pins leave it nothing. Pin fewer shards, or use" if manifest.pins else "groups are too few. Use"
        return f"The partition of rank {present.index(set())} would be empty: {cause} fewer ranks."


def fresh(
    locations: list[str],
    choices: PlanChoices,
    storage: Storage,
    reading: SourceChoices,
    progress: ProgressCallback | None,
) -> Draft:
    window, pins = choices.window, choices.pins
    named = datasets.as_datasets(locations, storage, choices.weights is not None)
    weights = None if choices.weights is None else parse_weights(choices.weights, len(named))
    loaded = [datasets.load(each, choices.columns, storage, reading, progress) for each in named]
    located = with_columns(loaded, choices.columns) if choices.columns else [each.located for each in loaded]
    if weights is None:
        datasets.refuse_overlap(located)
    short_groups = sum(datasets.count_windows(each, window) for each in located) if window else 0
    if pins:
        _refuse_unpinnable(located, window is not None)
    seed = _aligned_seed(located) if choices.seed is None else choices.seed

    def build(topology: Topology) -> Manifest:
        chosen, ranks = [each.dataset for each in located], topology.world_size
        pinned = pinned_shards(pins, chosen, ranks)
        return Manifest(
            order="feistel-1",
            seed=seed,
            window=window,
            weights=weights,
            pins=pins,
            nodes=planned_nodes(topology),
            partitions=deal(chosen, ranks, seed, window, pinned, lambda n: located[n].group_starts()),
            datasets=chosen,
        )

    return Draft(
        located,
        build,
        short_groups=short_groups,
        accepted=[code for each in loaded for code in each.accepted],
    )


def from_previous(
    past: PreviousPlan,
    lost: list[int],
    added: list[str],
    given_weights: str | Sequence[float] | None,
    storage: Storage,
    reading: SourceChoices,
    progress: ProgressCallback | None,
) -> Draft:
    old = past.manifest
    located = [LocatedDataset(dataset, dataset.locate(storage, past.url), storage) for dataset in old.datasets]
    columns = sorted({name for dataset in old.datasets for name in dataset.columns or ()})
    is_narrowed = any(dataset.columns is not None for dataset in old.datasets)
    named = datasets.as_datasets(added, storage, given_weights is not None) if added else []
    loaded = [datasets.load(each, columns or None, storage, reading, progress) for each in named]
    new = [with_same_columns(each, columns) if is_narrowed else each.located for each in loaded]
    new = _not_yet_added(new, located, past)
    short_groups = sum(datasets.count_windows(each, old.window) for each in new) if old.window else 0
    if old.pins:
        _refuse_unpinnable(new, old.window is not None)
    located += new
    weights = _new_weights(old, given_weights, located)

    def group_starts(number: int) -> Indices | None:
        return located[number].group_starts()

    def build(topology: Topology) -> Manifest:
        manifest = replanning.replan(old, topology, replanning.survivors(old, topology, lost), group_starts)
        chosen, partitions = [each.dataset for each in located], manifest.partitions
        if any(each.dataset.rank_shards for each in new) and manifest.nodes != planned_nodes(topology):
            raise BadInput("An added dataset is assigned to ranks, but the old partitions no longer are. Plan afresh.")
        if new:
            pinned = pinned_shards(old.pins, chosen, topology.world_size)
            partitions = deal(chosen, len(partitions), old.seed, old.window, pinned, group_starts, partitions)
        return msgspec.structs.replace(manifest, datasets=chosen, partitions=partitions, weights=weights)

    return Draft(
        located,
        build,
        old,
        short_groups,
        accepted=[*old.accepted, *(code for each in loaded for code in each.accepted)],
    )


def _not_yet_added(
    new: list[LocatedDataset], located: list[LocatedDataset], past: PreviousPlan
) -> list[LocatedDataset]:
    """The datasets that are really new. Shards are compared by hash, because a copy would repeat samples too."""
    owners = {shard.hash: number for number, each in enumerate(located) for shard in each.dataset.shards if shard.rows}
    # On a rerun with the same state, the datasets that the first run added are skipped and not refused.
    latest = past.repeated.datasets if past.repeated else len(located)
    fresh = []
    for each in new:
        hashes = [shard.hash for shard in each.dataset.shards]
        if any(hashes == [shard.hash for shard in other.dataset.shards] for other in located[latest:]):
            continue
        if shard := next((shard for shard in each.dataset.shards if shard.hash in owners), None):
            raise BadInput(
                f"{urls.join(each.root, shard.path)} is in {past.url} already, as part of "
                f"{located[owners[shard.hash]].root}, so --add would repeat its samples. Leave it out; --weights can "
                "give a dataset more turns."
            )
        fresh.append(each)
    datasets.refuse_overlap(fresh)
    return fresh


def _new_weights(old: Manifest, given: str | Sequence[float] | None, located: list[LocatedDataset]) -> list[int] | None:
    if given is not None and old.pins:
        raise UsageError("--weights gives every rank a part of each dataset, which the old pins undo. Plan afresh.")
    if given is None and not (old.weights and len(located) > len(old.weights)):
        return old.weights
    if given is None or len(comma_list(given)) != len(located):
        names = ", ".join(dataset_names([each.root for each in located]))
        raise UsageError(
            f"--weights needs one value for each of the {len(located):,} datasets, in this order: {names}."
        )
    return parse_weights(given, len(located), may_pause=True)


def _refuse_unpinnable(located: list[LocatedDataset], windowed: bool) -> None:
    for each in located:
        if each.dataset.rank_shards:
            raise UsageError(f"--rank-by has assigned the samples of {each.root} already. Leave --pin out.")
        if each.dataset.arrangement == "aligned":
            raise UsageError(
                f"{each.root} is aligned, and --pin would send its keys to other ranks than the other "
                "party's. Leave --pin out."
            )
        if windowed and each.dataset.sequences:
            raise UsageError(
                f"The windows of {each.root} span its shards, and --pin moves single shards. Leave --pin "
                "out, or plan the source files."
            )


def _aligned_seed(located: list[LocatedDataset]) -> int:
    """Aligned parties agreed on a seed when they resharded, and would each forget to pass it again."""
    made = (each.index.resharding for each in located if each.dataset.alignment and each.index)
    return next((each.seed for each in made if each), 0)
