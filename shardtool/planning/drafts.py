"""A plan that lacks only its topology, so that --disk can try others."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from shardtool.core import urls
from shardtool.core.arguments import Topology, comma_list, counted
from shardtool.core.errors import BadInput, UsageError
from shardtool.core.runs import Indices, running_totals
from shardtool.documents.manifest import Manifest, Numbering
from shardtool.partitioning.dealing import deal, planned_nodes
from shardtool.partitioning.overview import dataset_names
from shardtool.planning import datasets, replanning
from shardtool.planning.changing import PreviousPlan
from shardtool.planning.choices import PlanChoices, parse_weights, pinned_shards
from shardtool.planning.columns import keep_columns, keep_same_columns
from shardtool.planning.datasets import Inputs, LocatedDataset


@dataclass
class Draft:
    """`base` is the manifest that was given to --from, or else one with no datasets yet."""

    base: Manifest
    located: list[LocatedDataset]  # those of `base`, and then the new ones
    weights: list[int] | None
    past: PreviousPlan | None = None
    lost: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        window = self.base.window
        self.old = self.past.manifest if self.past else None
        self._new = self.located[len(self.base.datasets) :]
        self.short_groups = sum(datasets.count_windows(each, window) for each in self._new) if window else 0
        if self.base.pins:
            _refuse_unpinnable(self._new, window is not None)

    @property
    def accepted(self) -> set[str]:
        """The doubts that were accepted before, or in reading the files."""
        surveyed = (each.given_index for each in self._new if each.is_surveyed and each.given_index)
        return set(self.base.accepted).union(*(index.accepted for index in surveyed))

    def build(self, topology: Topology) -> Manifest:
        base, chosen, planned = self.base, [each.dataset for each in self.located], planned_nodes(topology)
        if self.old:
            kept, must_recut = replanning.survivors(base, topology, self.lost), self._must_recut(topology)
            base = replanning.replan(base, topology, kept, self.group_starts, must_recut=must_recut)
        nodes, partitions = base.nodes or planned, base.partitions
        if any(each.dataset.rank_shards for each in self._new) and nodes != planned:
            raise BadInput("An added dataset is assigned to ranks, but the old partitions no longer are. Plan afresh.")
        if self._new:
            count, pinned = (
                len(partitions) or topology.world_size,
                pinned_shards(base.pins, chosen, topology.world_size),
            )
            partitions = deal(chosen, count, base.seed, base.window, pinned, self.group_starts, partitions)
        return msgspec.structs.replace(base, datasets=chosen, nodes=nodes, partitions=partitions, weights=self.weights)

    def _must_recut(self, topology: Topology) -> bool:
        """For new pins, and for groups that ranks would split by sharing partitions, unless all states must load."""
        assert self.past
        base, is_shared = self.base, len(self.base.partitions) != topology.world_size and max(topology.ranks) > 1
        has_groups = not base.window and any(each.arrangement == "grouped" for each in base.datasets)
        is_resumed_elsewhere = bool(self.past.stop) and topology != base.topology
        return base.pins != self.past.manifest.pins or (has_groups and is_shared and is_resumed_elsewhere)

    def group_starts(self, number: int) -> Indices | None:
        each = self.located[number]
        return running_totals(np.concatenate(each.group_lengths)) if each.dataset.arrangement == "grouped" else None

    def shortage(self, manifest: Manifest) -> str | None:
        """A message if the pins leave a rank nothing, or if a rank has none of a dataset that its weights draw on."""
        ranks = len(manifest.partitions)
        if manifest.pins and not all(manifest.partitions):
            return (
                f"The partition of rank {manifest.partitions.index([])} would be empty: the pins leave it nothing. "
                "Pin fewer shards, or use fewer ranks."
            )
        present = [{dataset for dataset, _, _ in partition} for partition in manifest.partitions]
        for number, each in enumerate(self.located if manifest.weights else ()):
            if all(number in held for held in present):
                continue
            # A dataset with fewer samples than ranks is read by all of them, but that would split its groups.
            if each.dataset.arrangement == "grouped" and not manifest.window:
                count = sum(map(len, each.group_lengths))
                if count < ranks:
                    return (
                        f"{each.root} has only {counted(count, 'group')} for {ranks:,} ranks, so a partition would "
                        f"have none of it. Use at most {counted(count, 'rank')}, or leave --weights out."
                    )
            if Numbering(each.dataset, manifest.window).samples >= ranks:
                return f"Recut for these nodes, a partition would have none of {each.root}. Plan afresh."
        return None


def fresh(locations: list[str], choices: PlanChoices, inputs: Inputs) -> Draft:
    named = inputs.grouped(locations, choices.weights is not None)
    weights = None if choices.weights is None else parse_weights(choices.weights, len(named))
    located = [inputs.load(each, choices.columns) for each in named]
    if choices.columns:
        keep_columns(located, choices.columns)
    if weights is None:
        datasets.refuse_overlap(located)
    seed = _aligned_seed(located) if choices.seed is None else choices.seed
    empty = Manifest(
        order="lanes-1", seed=seed, window=choices.window, pins=choices.pins, nodes=[], partitions=[], datasets=[]
    )
    return Draft(empty, located, weights)


def from_previous(past: PreviousPlan, lost: list[int], added: list[str], choices: PlanChoices, inputs: Inputs) -> Draft:
    old, storage = past.manifest, inputs.storage
    located = [LocatedDataset(dataset, dataset.locate(storage, past.url), storage) for dataset in old.datasets]
    columns = sorted({name for dataset in old.datasets for name in dataset.columns or ()})
    new = [inputs.load(each, columns or None) for each in inputs.grouped(added, choices.weights is not None)]
    if any(dataset.columns is not None for dataset in old.datasets):
        for each in new:
            keep_same_columns(each, columns)
    located += _not_yet_added(new, located, past)
    base = msgspec.structs.replace(old, pins=choices.pins or old.pins)
    return Draft(base, located, _new_weights(old, choices.weights, located), past, lost)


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
