"""A manifest's datasets and history, as `plan` and `inspect` report them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardtool.core.arguments import counted, format_size
from shardtool.documents.history import EarlierPlan, numbered
from shardtool.documents.manifest import Manifest, Numbering, dataset_sizes


@dataclass(frozen=True)
class DatasetShare:
    name: str
    weight: float  # its part of the samples that are read, or with --tokens of the tokens, even without weights
    samples: int
    passes: float  # how many passes an epoch makes over it
    read: int | None  # the samples that the run has taken from it, where that is known
    # `samples` counts a sample as often as a selection repeats it. These say what it has made of the dataset.
    stored_samples: int
    kept_samples: int
    repeats: tuple[float, float]  # the least and the most that a kept sample has
    excluded_samples: int
    excluded_documents: int


@dataclass(frozen=True)
class PhaseShare:
    name: str
    share: float  # of the phase's tokens, or of its samples if the run is counted in those
    samples: int
    tokens: int | None
    passes: float


@dataclass(frozen=True)
class PhaseShares:
    unit: str
    start: int
    end: int
    datasets: list[PhaseShare]


@dataclass(frozen=True)
class LengthBuckets:
    sql: str
    edges: list[float]  # the longest length in each, rising
    samples: list[int]
    filler: float  # its part of a batch of 32
    filler_without: float


@dataclass(frozen=True)
class ValueBuckets:
    sql: str
    values: list[str]  # as text, the most frequent first
    samples: list[int]


@dataclass(frozen=True)
class BucketShares:
    lengths: LengthBuckets | None
    values: ValueBuckets | None


@dataclass(frozen=True)
class Change:
    number: int  # from 1
    previous: str  # the manifest that it replaced
    changes: list[str]
    epoch: int | None  # These two are None if no state was given, so that the run began afresh.
    read: list[int] | None  # from each dataset by then


def dataset_shares(manifest: Manifest, names: list[str], read: list[int] | None = None) -> list[DatasetShare]:
    """Describe each dataset's part in the mix. Without `read`, the counts are those of the latest change."""
    sizes = dataset_sizes(manifest)
    weights = np.array(manifest.weights or sizes, float)
    draws = sum(sizes) * weights / weights.sum()
    if manifest.quotas:
        weights, draws = np.sum(manifest.quotas.amounts, axis=0), np.sum(manifest.quotas.samples, axis=0)
    read = read or (manifest.history[-1].read if manifest.history else None)
    return [
        DatasetShare(
            name,
            float(weights[number] / weights.sum()),
            size,
            float(draws[number] / max(1, size)),
            (read[number] if number < len(read) else 0) if read else None,
            Numbering(dataset, manifest.window).samples,
            dataset.selection.samples if dataset.selection else size,
            (dataset.selection.least, dataset.selection.most) if dataset.selection else (1, 1),
            dataset.excluded.samples if dataset.excluded else 0,
            dataset.excluded.documents if dataset.excluded else 0,
        )
        for number, (name, size, dataset) in enumerate(zip(names, sizes, manifest.datasets, strict=True))
    ]


def phase_shares(manifest: Manifest, names: list[str]) -> list[PhaseShares]:
    budget, quotas, sizes = manifest.budget, manifest.quotas, dataset_sizes(manifest)
    if not (budget and quotas):
        return []
    bounds, has_tokens = [*(each.start for each in budget.phases), budget.total], budget.unit == "tokens"

    def shares(samples: list[int], amounts: list[float]) -> Iterator[PhaseShare]:
        total = sum(amounts) or 1
        for name, count, amount, size in zip(names, samples, amounts, sizes, strict=True):
            given, tokens = (count, round(amount)) if has_tokens else (round(amount), None)
            yield PhaseShare(name, amount / total, given, tokens, count / max(1, size))

    rows = zip(bounds, bounds[1:], quotas.samples, quotas.amounts, strict=False)
    return [PhaseShares(budget.unit, start, end, list(shares(counts, amounts))) for start, end, counts, amounts in rows]


def bucket_shares(manifest: Manifest) -> BucketShares | None:
    buckets, sql = manifest.buckets, manifest.sql
    if not (buckets and sql):
        return None
    lengths = LengthBuckets(sql.length, buckets.edges, buckets.samples, *buckets.padding)
    pairs = sorted((pair for pair in buckets.values if pair[1]), key=lambda pair: -pair[1])
    values = ValueBuckets(sql.bucket_by, [name for name, _ in pairs], [samples for _, samples in pairs])
    return BucketShares(lengths if sql.length else None, values if sql.bucket_by else None)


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
    if after.taken_in > before.taken_in:
        yield f"took in {counted(after.taken_in - before.taken_in, 'shard')}"
    if before.weights != after.weights:
        yield f"weights {_weights(before)} to {_weights(after)}"
    if before.budget != after.budget:
        yield f"budget {before.budget or 'none'} to {after.budget}"
    if before.phases and before.phases != after.phases:
        yield "other phases or limits"
    mix = "datasets", "taken_in", "weights", "budget", "phases"
    is_same_mix = all(getattr(before, name) == getattr(after, name) for name in mix)
    if before.selection != after.selection or (is_same_mix and before.data != after.data):
        yield f"selection {after.selection or 'ended'}"
    if before.buckets != after.buckets:
        yield f"buckets {after.buckets or 'ended'}"
    if before.exclusions != after.exclusions:
        yield "excluded samples"
    if after.cache and before.cache != after.cache:
        yield f"cache {format_size(before.cache) if before.cache else 'none'} to {format_size(after.cache)}"


def _topology(plan: EarlierPlan) -> str:
    return f"{counted(plan.world_size, 'rank')} on {counted(plan.nodes, 'node')}"


def _weights(plan: EarlierPlan) -> str:
    return ",".join(f"{each / sum(plan.weights):.3g}" for each in plan.weights) if plan.weights else "none"
