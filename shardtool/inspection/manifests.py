"""Inspecting a manifest: its steps, and the samples of any one of them."""

import dataclasses
import shlex
from typing import Any

from shardtool.documents.dataset import dataset_names
from shardtool.documents.manifest import Manifest, dataset_starts
from shardtool.inspection import wording
from shardtool.inspection.results import Inspection, Steps
from shardtool.inspection.sampling import Sampler, portions
from shardtool.inspection.stretches import Timeline
from shardtool.inspection.tracing import Tracer
from shardtool.partitioning import overview
from shardtool.schedule.run import Step
from shardtool.storage import Storage


def steps_of(timeline: Timeline) -> Steps:
    run = timeline.planned_run(timeline.manifest)
    count, pads = run.steps_left(Step(0, 0)), run.remainder in ("pad", "mask")
    padding = count * run.step_size - int(run.ordinary.lengths.sum())
    if run.batch_budget:  # Only a rank that has fewer samples than steps is padded.
        padding = int((count - run.ordinary.lengths).clip(0).sum())
    return Steps(
        timeline.batch_size,
        [run.length(Step(0, 0))] * run.world_size,
        hangs=False,
        planned=True,
        padding=padding if pads else 0,
        needs_remainder=pads and not timeline.suits_default,
        batch_budget=timeline.batch_budget,
    )


def sample_step(timeline: Timeline, storage: Storage, result: Inspection, sampler: Sampler) -> None:
    """Sample what is listed, or else the first step. Without a batch size, take the least that gives enough samples."""
    manifest, listed = timeline.manifest, result.found if result.step_samples is None else result.step_samples
    if not (timeline.batch_size or timeline.batch_budget):
        batch_size = -(-min(sampler.count, result.samples) // manifest.topology.world_size)
        timeline = dataclasses.replace(timeline, batch_size=batch_size)
    if listed is None:
        listed = Tracer(timeline, storage).step(timeline.step(0, 0), enough=sampler.count)
    sampler.of_step(manifest.datasets, timeline.ancestry.url, listed[: sampler.count])


def sample_datasets(manifest: Manifest, url: str, storage: Storage, sampler: Sampler) -> None:
    """Sample the start of each dataset, which costs far less to read than a step's samples from all over it."""
    counts = portions(sampler.count, [dataset.rows for dataset in manifest.datasets])
    for number, (dataset, count) in enumerate(zip(manifest.datasets, counts, strict=True)):
        if count:
            sampler.of_dataset(dataset, dataset.locate(storage, url), count, dataset=number)


def inspect_manifest(
    timeline: Timeline,
    location: str,
    storage: Storage,
    epoch: int | None,
    step: int | None,
    find: str | None,
    **workers: Any,
) -> Inspection:
    """`workers` are for the query of `find`."""
    manifest, url, buckets = timeline.manifest, timeline.ancestry.url, overview.bucket_shares(timeline.manifest)
    names = dataset_names([dataset.named_from(url) for dataset in manifest.datasets])
    tracer, traced = Tracer(timeline, storage), dict[str, Any]()
    if step is not None:
        stretch = timeline.step(epoch or 0, step)
        traced = {"step_samples": tracer.step(stretch), "step_batch_size": stretch.run.given_batch_size}
        traced["step_batch_budget"] = stretch.run.batch_budget or None
    elif find is not None:
        traced = tracer.find(find, epoch or 0, names, **workers)._asdict()
    command = f"shardtool stage {shlex.quote(str(location))} --to DIR"
    if manifest.cache:  # The reader fetches its own shards.
        command = wording.reader_call(str(location), "DIR", buckets, timeline.batch_size, timeline.batch_budget)
    return Inspection.of(
        [(shard.rows, shard.bytes) for dataset in manifest.datasets for shard in dataset.shards],
        kind="manifest",
        format="+".join(dict.fromkeys(dataset.format for dataset in manifest.datasets)),
        arrangement="+".join(dict.fromkeys(dataset.arrangement for dataset in manifest.datasets)),
        samples=int(dataset_starts(manifest)[-1]),
        problems=tracer.problems,
        next_command=command,
        key_digest=manifest.key_digest(),
        topology=manifest.topology.flags,
        steps=steps_of(timeline) if timeline.batch_size or timeline.batch_budget else None,
        buckets=buckets,
        datasets=overview.dataset_shares(manifest, names),
        phases=overview.phase_shares(manifest, names),
        history=overview.changes_of(manifest, timeline.ancestry.plans, names),
        cache_bytes=manifest.cache.bytes if manifest.cache else None,
        **traced,
    )
