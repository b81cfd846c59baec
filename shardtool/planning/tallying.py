"""Counting what each partition has in each bucket."""

import itertools
from typing import cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardtool.core.errors import UsageError
from shardtool.core.runs import Indices
from shardtool.documents.buckets import Buckets, Tally
from shardtool.documents.codec import Part, fingerprint
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest
from shardtool.documents.parts import Parts, PartWriter
from shardtool.documents.state import LARGEST_BATCH
from shardtool.order.buckets import GRADES, Counts, Kinds, arranged, grades_of, pool_bounds
from shardtool.order.epochs import LaneOrder
from shardtool.schedule.exclusions import WHOLE, decode_pairs

_RAREST_SHOWN = 8
_REPORTED_BATCH = 32


def tallied(manifest: Manifest, parts: Parts) -> Manifest:
    """With the tallies of its partitions. That takes a look at every sample's number."""
    if manifest.buckets is None:
        return manifest
    buckets = replace(manifest.buckets, longest=_longest(manifest, manifest.buckets.edges, parts))
    if buckets.tallied == _identity(manifest):
        return replace(manifest, buckets=buckets)
    holdings, rest = Holdings(manifest), manifest.rest
    varies = manifest.is_weighted or any(each.selection and each.selection.has_fractions for each in manifest.datasets)
    order = LaneOrder(holdings, True, parts)
    epoch, padding = _tally(order, 0, parts, varies), _padding(order, parts, len(buckets.edges))
    _refuse_rare_values(manifest, buckets, Counts.decode(parts.piece(epoch.part, 0)))
    left = rest and _tally(LaneOrder(holdings, rest.shuffle, parts, is_rest=True), rest.epoch, parts, is_rest=True)
    buckets = replace(buckets, padding=padding, tallied=_identity(manifest), epoch=epoch, rest=left)
    return replace(manifest, buckets=buckets)


def _longest(manifest: Manifest, edges: list[float], parts: Parts) -> float:
    """Of the samples that are neither excluded nor paused. Only its grade is known, unless that is an edge's."""
    phases = [each.weights for each in manifest.budget.phases] if manifest.budget else [manifest.weights or [1]]
    are_drawn = np.broadcast_to(np.any(phases, axis=0), len(manifest.datasets))
    if are_drawn.all() and not manifest.exclusions:
        return edges[-1]
    grade = 0
    for dataset in itertools.compress(manifest.datasets, are_drawn):
        for shard in range(len(dataset.shards)):
            grades = np.frombuffer(parts.piece(cast(Part, dataset.kinds), shard), "<u4") % GRADES
            if dataset.excluded and len(grades):
                pairs = decode_pairs(parts.piece(dataset.excluded.part, shard))
                grades[pairs[pairs[:, 1] == WHOLE, 0]] = 0
            grade = max(grade, int(grades.max(initial=0)))
    edge = edges[grades_of(np.array(edges)).searchsorted(grade)]
    return min(edge, float(np.uint32((grade + 1) * GRADES).view(np.float32)))


def _identity(manifest: Manifest) -> str:
    return fingerprint([manifest.data_identity(), manifest.plan_identity()])


def _tally(order: LaneOrder, epoch: int, parts: Parts, varies: bool = False, is_rest: bool = False) -> Tally:
    tables, pools = [Counts.of(0, np.zeros(0, np.int64))], 1
    # A whole pass has the same samples in any order, and they are found sooner in that of the shards.
    listing = order if varies or is_rest else LaneOrder(order.holdings, False, parts)
    for partition in range(len(order.lengths)):
        kinds, bounds = Kinds(order.holdings, parts), pool_bounds(order, partition, epoch)
        found = [kinds(listing.ids(partition, epoch, np.arange(*each))) for each in itertools.pairwise(bounds)]
        tables += [Counts.of(partition, np.concatenate(found))] if found else []
        pools = max(pools, len(found))
    # With weights, another epoch may meet a few more ends of blocks.
    manifest = order.holdings.manifest
    if varies and manifest.is_weighted and any(manifest.block_lanes):
        pools += pools // 4 + len(manifest.datasets)
    return Tally(pools=pools, varies=varies, part=parts.finish(PartWriter([Counts.joined(tables).encoded()])))


def _padding(order: LaneOrder, parts: Parts, buckets: int) -> tuple[float, float]:
    """Its part of one rank's first batches, with the buckets and without. Short pools and rare values add to it."""
    partition, kinds = int(order.lengths.argmax()), Kinds(order.holdings, parts)
    bounds = pool_bounds(order, partition, 0)
    bounds = bounds[bounds <= LARGEST_BATCH]
    ids, sizes = order.ids(partition, 0, np.arange(bounds[-1])), np.full(buckets, _REPORTED_BATCH)
    lengths, padded = kinds.lengths(ids), 0.0
    for start, stop in itertools.pairwise(bounds):
        own = kinds(ids[start:stop])
        places, cuts = arranged(own, sizes, np.arange(Counts.of(0, own).batches(sizes, 1)[0], dtype=np.uint64))
        padded += _padded(lengths[start + places], cuts)
    plain = _padded(lengths, np.append(np.arange(0, len(ids), _REPORTED_BATCH), len(ids)))
    real = float(lengths.sum())
    return (round(1 - real / padded, 4), round(1 - real / plain, 4)) if real else (0.0, 0.0)


def _padded(lengths: NDArray[np.float64], bounds: Indices) -> float:
    """The total length of some batches, once each is padded to its longest."""
    return float((np.maximum.reduceat(lengths, bounds[:-1]) * np.diff(bounds)).sum())


def _refuse_rare_values(manifest: Manifest, buckets: Buckets, counts: Counts) -> None:
    """A rank needs a step for each of its values, and another cannot take more steps than it has samples."""
    fewest = min(manifest.lengths)
    needs = counts.batches(np.full(len(buckets.edges), 2**40), len(manifest.partitions))
    if needs.max() > max(1, fewest):
        rarest = sorted((samples, name) for name, samples in buckets.values if samples)
        shown = ", ".join(f"{name} ({samples:,})" for samples, name in rarest[:_RAREST_SHOWN])
        raise UsageError(
            f"--bucket-by gives one rank {needs.max():,} values, each of which needs a step, and another has only "
            f"{fewest:,} samples. The rarest values are {shown}{', ...' * (len(rarest) > _RAREST_SHOWN)}. Join them "
            "with CASE, or leave them out with --where."
        )
