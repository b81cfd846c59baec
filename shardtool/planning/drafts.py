"""A plan that lacks only its topology, so that --disk can try others."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shardtool.core.arguments import Topology, counted
from shardtool.core.errors import UsageError
from shardtool.core.progress import ProgressCallback
from shardtool.documents import codec
from shardtool.documents.loading import find_manifest
from shardtool.documents.manifest import Manifest, Numbering
from shardtool.partitioning.dealing import deal, planned_nodes
from shardtool.planning import datasets, replanning
from shardtool.planning.columns import with_columns
from shardtool.planning.datasets import Located
from shardtool.planning.placement import Choices, parse_weights, pinned_shards
from shardtool.storage import Storage


@dataclass
class Draft:
    located: list[Located]
    build: Callable[[Topology], Manifest]
    old: Manifest | None = None
    short_groups: int = 0
    warnings: list[str] = field(default_factory=list)
    skew_warnings: list[str] = field(default_factory=list)  # of no concern to a single rank

    def shortage(self, manifest: Manifest) -> str | None:
        """Why some rank would go without, if one would."""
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
    choices: Choices,
    storage: Storage,
    csv_options: dict[str, str],
    progress: ProgressCallback | None,
) -> Draft:
    window, pins = choices.window, choices.pins
    named = datasets.as_datasets(locations, storage, choices.weights is not None)
    weights = None if choices.weights is None else parse_weights(choices.weights, len(named))
    loaded = [datasets.load(each, choices.columns, storage, csv_options, progress) for each in named]
    located = with_columns(loaded, choices.columns) if choices.columns else [each.located for each in loaded]
    if weights is None:
        datasets.refuse_overlap(located)
    short_groups = sum(datasets.count_windows(each, window) for each in located) if window else 0
    if pins:
        _refuse_unpinnable(located, window is not None)

    def build(topology: Topology) -> Manifest:
        chosen, ranks = [each.dataset for each in located], topology.world_size
        pinned = pinned_shards(pins, chosen, ranks)
        return Manifest(
            order="feistel-1",
            seed=choices.seed,
            window=window,
            weights=weights,
            pins=pins,
            nodes=planned_nodes(topology),
            partitions=deal(chosen, ranks, choices.seed, window, pinned, lambda n: located[n].group_starts()),
            datasets=chosen,
        )

    return Draft(
        located,
        build,
        short_groups=short_groups,
        warnings=[problem.message for each in loaded for problem in each.problems],
        skew_warnings=[warning for each in located if (warning := _skew_warning(each, window is not None))],
    )


def from_previous(location: str, storage: Storage, lost: list[int]) -> Draft:
    entry = find_manifest(storage, location)
    old = codec.read(storage, entry, Manifest)
    located = [Located(dataset, dataset.locate(storage, entry.url), storage) for dataset in old.datasets]

    def build(topology: Topology) -> Manifest:
        kept = replanning.survivors(old, topology, lost)
        return replanning.replan(old, topology, kept, lambda n: located[n].group_starts())

    return Draft(located, build, old)


def _refuse_unpinnable(located: list[Located], windowed: bool) -> None:
    for each in located:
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


def _skew_warning(located: Located, windowed: bool) -> str | None:
    name = located.root
    if located.dataset.arrangement not in ("source", "sequential"):
        return None
    if parent := datasets.resharded_parent(located):
        return (
            f"{name} is taken as plain files, which can split groups, break alignment or leave nodes skewed. "
            f"Plan {parent} to use its index."
        )
    remedy = "`shardtool reshard --group-by` shuffles whole sequences" if windowed else "`shardtool reshard` mends that"
    return (
        f"{name} was never shuffled. If its files are sorted by label, time or source, each node will see a skewed "
        f"part for the whole run. {remedy}."
    )
