"""A plan that lacks only its topology, so that --disk can try others."""

import functools
from dataclasses import dataclass, field
from typing import cast

import msgspec
import numpy as np

from shardtool.core import urls
from shardtool.core.arguments import Topology, comma_list, counted
from shardtool.core.errors import BadInput, UsageError
from shardtool.core.runs import Indices, running_totals
from shardtool.documents.dataset import dataset_names
from shardtool.documents.manifest import Manifest, entry_starts
from shardtool.documents.parts import Parts
from shardtool.partitioning.dealing import deal, planned_nodes
from shardtool.planning import datasets, replanning
from shardtool.planning.amounts import entries_of_groups
from shardtool.planning.changing import PreviousPlan
from shardtool.planning.choices import PlanChoices, Weights, is_named, parse_weights, pinned_shards
from shardtool.planning.columns import keep_columns, keep_same_columns
from shardtool.planning.datasets import Inputs, LocatedDataset
from shardtool.planning.growing import Refreshed, refreshed


@dataclass(frozen=True)
class Draft:
    """`base` is the manifest that was given to --from, or else one with no datasets yet."""

    base: Manifest
    located: list[LocatedDataset]  # those of `base`, and then the added ones
    weights: list[int] | None
    parts: Parts
    short_groups: int
    past: PreviousPlan | None = None
    lost: list[int] = field(default_factory=list)
    refreshed: Refreshed | None = None
    exclude_matches: int | None = None
    warnings: list[str] = field(default_factory=list)
    _group_starts: dict[int, Indices] = field(default_factory=dict, init=False)

    @property
    def old(self) -> Manifest | None:
        return self.past.manifest if self.past else None

    @property
    def added(self) -> list[LocatedDataset]:
        return self.located[len(self.base.datasets) :]

    @property
    def grown(self) -> list[int]:
        """The numbers of the datasets that have gained shards."""
        pairs = zip(self.base.datasets, self.located, strict=False)
        return [number for number, (old, new) in enumerate(pairs) if len(old.shards) < len(new.dataset.shards)]

    @property
    def accepted(self) -> set[str]:
        """The doubts that were accepted before, or in reading the files."""
        surveyed = (each.given_index.accepted for each in self.added if each.is_surveyed and each.given_index)
        return set(self.base.accepted).union(*surveyed, self.refreshed.accepted if self.refreshed else ())

    def is_weighted(self, choices: PlanChoices) -> bool:
        return bool(self.weights or self.base.budget or choices.has_weights)

    def build(self, topology: Topology) -> Manifest:
        base, chosen, planned = self.base, [each.dataset for each in self.located], planned_nodes(topology)
        if self.old:
            kept, known = replanning.survivors(base, topology, self.lost), chosen[: len(base.datasets)]
            replan = functools.partial(replanning.replan, base, known, topology, kept, self.group_starts)
            is_shared = len(base.partitions) != topology.world_size  # Buckets need a partition for each rank.
            base = replan(must_recut=base.pins != self.old.pins or bool(base.buckets and is_shared))
            # Without a state, sharing the old partitions is the only way for the run to go on.
            is_resumed_elsewhere = self.past and self.past.stop and topology != self.old.topology
            if is_resumed_elsewhere and base.partitions is self.old.partitions and replanning.shares_badly(base):
                base = replan(must_recut=True)
        nodes, partitions = base.nodes or planned, base.partitions
        if any(each.dataset.rank_shards for each in self.added) and nodes != planned:
            raise BadInput("An added dataset is assigned to ranks, but the old partitions no longer are. Plan afresh.")
        if self.added:
            count, pinned = (
                len(partitions) or topology.world_size,
                pinned_shards(base.pins, chosen, topology.world_size),
            )
            partitions = deal(chosen, count, base.seed, base.window, pinned, self.group_starts, partitions)
        return msgspec.structs.replace(base, datasets=chosen, nodes=nodes, partitions=partitions, weights=self.weights)

    def group_starts(self, number: int) -> Indices | None:
        """As entries."""
        dataset = self.located[number].dataset
        if dataset.arrangement == "grouped" and number not in self._group_starts:
            lengths = self.located[number].group_lengths
            if dataset.selection and not self.base.window:
                lengths = [entries_of_groups(dataset, *each, self.parts) for each in enumerate(lengths)]
            self._group_starts[number] = running_totals(np.concatenate(lengths))
        return self._group_starts.get(number)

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
            if not (entries := entry_starts(each.dataset, manifest.window)[-1]):
                return f"The selection leaves nothing of {each.root}, which --weights draws on. Widen it."
            # A dataset with fewer samples than ranks is read by all of them, but that would split its groups.
            if each.dataset.arrangement == "grouped" and not manifest.window:
                count = len(cast(Indices, self.group_starts(number))) - 1
                if count < ranks:
                    return (
                        f"{each.root} has only {counted(count, 'group')} for {ranks:,} ranks, so a partition would "
                        f"have none of it. Use at most {counted(count, 'rank')}, or leave --weights out."
                    )
            if entries >= ranks:
                return f"Recut for these nodes, a partition would have none of {each.root}. Plan afresh."
        return None


def fresh(locations: list[str], choices: PlanChoices, inputs: Inputs) -> Draft:
    choices.budget.check_against(None)
    named, given = inputs.grouped(locations, choices.has_weights), None if choices.budget.unit else choices.weights
    if given is not None and not is_named(given):  # before any file is read
        parse_weights(given, [each[0] for each in named])
    located = inputs.load_all(named, choices.columns)
    weights = None if given is None else parse_weights(given, dataset_names([each.root for each in located]))
    if choices.columns:
        keep_columns(located, choices.columns)
    if not choices.has_weights:
        datasets.refuse_overlap(located)
    seed = _aligned_seed(located) if choices.seed is None else choices.seed
    empty = Manifest(
        order="lanes-1", seed=seed, window=choices.window, pins=choices.pins, nodes=[], partitions=[], datasets=[]
    )
    return Draft(empty, located, weights, Parts(), _admitted(located, empty))


def from_previous(
    past: PreviousPlan,
    lost: list[int],
    added: list[str],
    growing: list[str] | None,
    choices: PlanChoices,
    inputs: Inputs,
) -> Draft:
    """`growing` is None without --refresh, and otherwise has the locations that were named with it."""
    old, storage = past.manifest, inputs.storage
    choices.budget.check_against(old.budget)
    located = [LocatedDataset(dataset, dataset.locate(storage, past.url), storage) for dataset in old.datasets]
    narrowed = [dataset for dataset in old.datasets if dataset.columns is not None]
    own = {name for dataset in narrowed for name in dataset.columns or ()}
    columns = sorted(own.union(*(each.columns for dataset in narrowed for each in dataset.annotations)))
    found = None if growing is None else refreshed(old, located, growing, columns if narrowed else None, inputs)
    located = found.located if found else located
    new = [inputs.load(each, columns or None) for each in inputs.grouped(added, choices.has_weights)]
    if narrowed:
        for each in new:
            keep_same_columns(each, columns)
    new = _not_yet_added(new, located, past)
    located = [*located, *new]
    base = msgspec.structs.replace(old, pins=choices.pins or old.pins)
    weights = None if old.budget or choices.budget.unit else _new_weights(old, choices.weights, located)
    pairs = zip(old.datasets, located, strict=False)
    gained = (shard for before, each in pairs for shard in each.dataset.shards[len(before.shards) :])
    short = sum(shard.rows < old.window.length for shard in gained) if old.window else 0
    return Draft(base, located, weights, past.ancestry.parts, short + _admitted(new, base), past, lost, found)


def _admitted(new: list[LocatedDataset], base: Manifest) -> int:
    """Fits datasets to the plan's windows and pins. Returns how many of their groups are too short for a window."""
    short = sum(datasets.count_windows(each, base.window) for each in new) if base.window else 0
    if base.pins:
        _refuse_unpinnable(new, base.window is not None)
    return short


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


def _new_weights(old: Manifest, given: Weights | None, located: list[LocatedDataset]) -> list[int] | None:
    if given is not None and old.pins:
        raise UsageError("--weights gives every rank a part of each dataset, which the old pins undo. Plan afresh.")
    if given is None and not (old.weights and len(located) > len(old.weights)):
        return old.weights
    names = dataset_names([each.root for each in located])
    if given is None or (len(comma_list(given)) != len(located) and not is_named(given)):
        raise UsageError(
            f"--weights needs one value for each of the {len(located):,} datasets, in this order: {', '.join(names)}."
        )
    return parse_weights(given, names, may_pause=True)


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
