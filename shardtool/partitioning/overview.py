"""A manifest's datasets and history, as `plan` and `inspect` report them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardtool.core import urls
from shardtool.core.arguments import counted, format_size
from shardtool.documents.history import EarlierPlan, numbered
from shardtool.documents.manifest import Manifest, dataset_sizes


@dataclass(frozen=True)
class DatasetShare:
    name: str
    weight: float  # its part of the samples that are read, whether the mix has weights or not
    samples: int
    passes: float  # how many passes an epoch makes over it
    read: int | None  # the samples that the run has taken from it, where that is known


@dataclass(frozen=True)
class Change:
    number: int  # from 1
    previous: str  # the manifest that it replaced
    changes: list[str]
    epoch: int | None  # These two are None if no state was given, so that the run began afresh.
    read: list[int] | None  # from each dataset by then


def dataset_names(roots: Sequence[str]) -> list[str]:
    """The last part of each root, unless two share it."""
    names = [urls.name(root) for root in roots]
    counts = Counter(names)
    return [name if name and counts[name] == 1 else str(root) for name, root in zip(names, roots, strict=True)]


def dataset_shares(manifest: Manifest, names: list[str], read: list[int] | None = None) -> list[DatasetShare]:
    """Describe each dataset's part in the mix. Without `read`, the counts are those of the latest change."""
    sizes = dataset_sizes(manifest)
    weights = manifest.weights or sizes
    read = read or (manifest.history[-1].read if manifest.history else None)
    return [
        DatasetShare(
            name,
            weight / sum(weights),
            size,
            sum(sizes) * weight / sum(weights) / max(1, size),
            (read[number] if number < len(read) else 0) if read else None,
        )
        for number, (name, weight, size) in enumerate(zip(names, weights, sizes, strict=True))
    ]


def changes_of(manifest: Manifest, earlier: dict[int, EarlierPlan], names: list[str]) -> list[Change]:
    """`earlier` has the plans that are still known, by their numbers."""
    plans = {**earlier, **numbered([*manifest.history, manifest.summary("")])}
    return [
        Change(
            number + 1,
            before.manifest,
            list(_differences(before, plans[number + 1], names)) or ["position restated"],
            before.epoch if before.state else None,
            before.read if before.state else None,
        )
        for number, before in sorted(plans.items())
        if number + 1 in plans
    ]


def _differences(before: EarlierPlan, after: EarlierPlan, names: list[str]) -> Iterator[str]:
    if before.skipped:
        yield f"skipped {counted(before.skipped, 'step')}"
    if before.lost:
        yield f"lost node {', '.join(map(str, before.lost))}"
    if (before.nodes, before.world_size) != (after.nodes, after.world_size):
        yield f"{_topology(before)} to {_topology(after)}"
    if added := names[before.datasets : after.datasets]:
        yield f"added {', '.join(added)}"
    if before.weights != after.weights:
        yield f"weights {_weights(before)} to {_weights(after)}"
    if after.cache and before.cache != after.cache:
        yield f"cache {format_size(before.cache) if before.cache else 'none'} to {format_size(after.cache)}"


def _topology(plan: EarlierPlan) -> str:
    return f"{counted(plan.world_size, 'rank')} on {counted(plan.nodes, 'node')}"


def _weights(plan: EarlierPlan) -> str:
    return ",".join(f"{each / sum(plan.weights):.3g}" for each in plan.weights) if plan.weights else "none"
