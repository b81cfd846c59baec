"""Inspecting a manifest: its steps, and the samples of any one of them."""

import itertools
import shlex
from collections.abc import Iterator

import numpy as np

from shardtool.core.errors import UsageError
from shardtool.core.runs import Indices
from shardtool.documents.groups import read_group_lengths
from shardtool.documents.manifest import Manifest, dataset_starts
from shardtool.inspection.results import Inspection, Steps, StepSample
from shardtool.inspection.sampling import Sampler, portions
from shardtool.order.numbering import RowFinder
from shardtool.partitioning import overview
from shardtool.schedule.orders import order_of
from shardtool.schedule.places import Place
from shardtool.schedule.steps import Schedule
from shardtool.storage import Storage


def _schedules(manifest: Manifest, batch_size: int) -> Iterator[Schedule]:
    order, world, rank = order_of(manifest, shuffle=True), manifest.topology.world_size, 0
    for number, node in enumerate(manifest.nodes):
        for local_rank in range(node.ranks):
            yield Schedule(manifest, order, Place(number, local_rank, node.ranks, world, rank), batch_size, "pad")
            rank += 1


def _step_samples(
    manifest: Manifest, url: str, storage: Storage, batch_size: int, epoch: int, step: int, ranks: int | None = None
) -> list[StepSample]:
    """The samples that the first `ranks` ranks read in a step, or all the ranks."""
    schedules = itertools.islice(_schedules(manifest, batch_size), ranks)
    draws = [each.draws(epoch, step * each.global_batch_size, 1) for each in schedules]
    finder = RowFinder(manifest)

    def group_lengths(shard: int) -> Indices:
        number, shard = finder.in_dataset(shard)
        dataset = manifest.datasets[number]
        return read_group_lengths(storage, dataset.locate(storage, url), dataset.shards[shard])

    ids, padding = (np.concatenate([getattr(each, name)[0] for each in draws]) for name in ("ids", "padding"))
    shards, rows = (each[:: finder.window.length].tolist() for each in finder.rows(ids, group_lengths))
    origins = zip(map(finder.in_dataset, shards), rows, padding.tolist(), strict=True)
    return [
        StepSample(place // batch_size, dataset, manifest.datasets[dataset].shards[shard].path, row, pads)
        for place, ((dataset, shard), row, pads) in enumerate(origins)
    ]


def sample_step(
    manifest: Manifest, url: str, storage: Storage, result: Inspection, batch_size: int | None, sampler: Sampler
) -> None:
    """Sample the listed step, or else the first. Without a batch size, take the least that gives enough samples."""
    batch_size = batch_size or -(-min(sampler.count, result.samples) // manifest.topology.world_size)
    listed = result.step_samples or _step_samples(
        manifest, url, storage, batch_size, 0, 0, ranks=-(-sampler.count // batch_size)
    )
    sampler.of_step(manifest.datasets, url, listed[: sampler.count])


def sample_datasets(manifest: Manifest, url: str, storage: Storage, sampler: Sampler) -> None:
    """Sample the start of each dataset, which costs far less to read than a step's samples from all over it."""
    counts = portions(sampler.count, [dataset.rows for dataset in manifest.datasets])
    for number, (dataset, count) in enumerate(zip(manifest.datasets, counts, strict=True)):
        if count:
            sampler.of_dataset(dataset, dataset.locate(storage, url), count, dataset=number)


def inspect_manifest(
    manifest: Manifest,
    location: str,
    url: str,
    storage: Storage,
    batch_size: int | None,
    epoch: int | None,
    step: int | None,
) -> Inspection:
    samples, world = int(dataset_starts(manifest)[-1]), manifest.topology.world_size
    steps = listed = None
    if batch_size is not None:
        count = next(_schedules(manifest, batch_size)).steps()
        steps = Steps.padded(count, world, batch_size, samples)
        if step is not None:
            if step >= count:
                raise UsageError(f"There is no step {step}: an epoch has {count:,} steps, counted from 0.")
            listed = _step_samples(manifest, url, storage, batch_size, epoch or 0, step)
    names = overview.dataset_names([dataset.named_from(url) for dataset in manifest.datasets])
    command = f"shardtool stage {shlex.quote(str(location))} --to DIR"
    if manifest.cache:  # The reader fetches its own shards.
        command = f"shardtool.Reader({str(location)!r}, local='DIR', batch_size={batch_size or 32})"
    return Inspection.of(
        [(shard.rows, shard.bytes) for dataset in manifest.datasets for shard in dataset.shards],
        kind="manifest",
        format="+".join(dict.fromkeys(dataset.format for dataset in manifest.datasets)),
        arrangement="+".join(dict.fromkeys(dataset.arrangement for dataset in manifest.datasets)),
        samples=samples,
        problems=[],
        next_command=command,
        key_digest=manifest.key_digest(),
        topology=manifest.topology.flags,
        steps=steps,
        step_samples=listed,
        datasets=overview.dataset_shares(manifest, names),
        history=overview.changes_of(manifest, names),
        cache_bytes=manifest.cache.bytes if manifest.cache else None,
    )
