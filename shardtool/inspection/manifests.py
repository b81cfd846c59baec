"""Inspecting a manifest: its steps, and the samples of any one of them."""

import contextlib
import shlex

import numpy as np

from shardtool.core.errors import BadInput, UsageError
from shardtool.core.runs import Indices
from shardtool.documents.groups import read_group_lengths
from shardtool.documents.manifest import Manifest, dataset_starts
from shardtool.inspection.results import Inspection, Steps, StepSample
from shardtool.inspection.sampling import Sampler, portions
from shardtool.order.numbering import RowFinder
from shardtool.partitioning import overview
from shardtool.partitioning.ancestry import Ancestry, changes_in
from shardtool.schedule.advice import suits_default
from shardtool.schedule.orders import start_of
from shardtool.schedule.run import Misfit, Run, Step, default_remainder
from shardtool.storage import Storage


def _planned_run(manifest: Manifest, url: str, batch_size: int) -> Run:
    """As the run went before its latest change, or else as a default Reader on the planned ranks goes.

    Where that Reader would be refused, the user has to pad or mask.
    """
    start, ranks = start_of(manifest), manifest.topology.world_size
    remainder = start.pace.remainder if start and start.pace else default_remainder(manifest)
    run = Run(manifest, str(url), start.shuffle if start else True, ranks, batch_size, remainder)
    try:
        run.check_fit()
        with contextlib.suppress(Misfit):  # Only the steps of that epoch need the batch size that it was begun with.
            run.first_step()
    except UsageError:
        return Run(manifest, str(url), start.shuffle if start else True, ranks, batch_size, "pad")
    return run


def steps_of(manifest: Manifest, url: str, batch_size: int) -> Steps:
    run = _planned_run(manifest, url, batch_size)
    count, pads = run.steps_left(Step(0, 0)), run.remainder in ("pad", "mask")
    padding = count * run.step_size - int(dataset_starts(manifest)[-1]) if pads else 0
    is_refused = pads and not suits_default(manifest, batch_size)
    return Steps(
        batch_size, [count] * run.world_size, hangs=False, planned=True, padding=padding, needs_remainder=is_refused
    )


def _find_step(manifest: Manifest, ancestry: Ancestry, batch_size: int, epoch: int, number: int) -> tuple[Run, Step]:
    """The step in whichever plan the run was reading then, at the pace that the next plan has recorded."""
    run, stopped = _planned_run(manifest, ancestry.url, batch_size), None
    while (start := start_of(run.manifest)) and (epoch, number) < (start.epoch, _first_number(run)):
        # The first releases did not record the plan before a change.
        plan = ancestry.plans.get(start.plan) if start.plan < changes_in(run.manifest) else None
        if plan is None or (earlier := ancestry.manifest(start.plan)) is None:
            name = plan.manifest if plan else "a manifest"
            raise BadInput(
                f"Step {number:,} of epoch {epoch} belongs to {name}, an earlier plan that is gone. Restore it."
            )
        run, stopped = _planned_run(earlier, ancestry.url, batch_size), start
        if pace := start.stopped_pace:
            ranks = pace.global_batch_size // pace.batch_size
            run = Run(earlier, str(ancestry.url), start.shuffle, ranks, pace.batch_size, pace.remainder)
    if stopped is None or (pace := stopped.stopped_pace) is None:
        return run, run.find(epoch, number)
    if (epoch, number) >= (stopped.stopped_epoch, pace.step):
        raise UsageError(f"The run has no step {number:,} of epoch {epoch}, since --skip-steps has passed over it.")
    first = pace.step - pace.steps_since
    if epoch == stopped.stopped_epoch and number >= first:
        is_carried = start is not None and start.is_carried and start.epoch == epoch
        return run, run.after(Step(epoch, pace.since, is_carried, pace.since, first), number - first)
    if epoch == stopped.stopped_epoch:  # The reader had other settings then, which no plan has recorded.
        run = _planned_run(run.manifest, ancestry.url, batch_size)
    return run, run.find(epoch, number)


def _first_number(run: Run) -> int:
    start = start_of(run.manifest)
    assert start
    return start.pace.step if start.pace else run.number(run.first_step())


def _step_samples(
    manifest: Manifest, url: str, storage: Storage, run: Run, step: Step, ranks: int | None = None
) -> list[StepSample]:
    """The samples that the first `ranks` ranks read in a step, or all the ranks. `manifest` is the run's latest."""
    draws = [run.draws(place, step, 1) for place in run.places()[:ranks]]
    finder = RowFinder(manifest)

    def group_lengths(shard: int) -> Indices:
        number, shard = finder.in_dataset(shard)
        dataset = manifest.datasets[number]
        return read_group_lengths(storage, dataset.locate(storage, url), dataset.shards[shard])

    ids, padding = (np.concatenate([getattr(each, name) for each in draws]) for name in ("ids", "padding"))
    shards, rows = (each[:: finder.window.length].tolist() for each in finder.rows(ids, group_lengths))
    readers = np.repeat(np.arange(len(draws)), [len(each.ids) for each in draws]).tolist()
    origins = zip(readers, map(finder.in_dataset, shards), rows, padding.tolist(), strict=True)
    return [
        StepSample(rank, dataset, manifest.datasets[dataset].shards[shard].path, row, pads)
        for rank, (dataset, shard), row, pads in origins
    ]


def sample_step(
    manifest: Manifest, url: str, storage: Storage, result: Inspection, batch_size: int | None, sampler: Sampler
) -> None:
    """Sample the listed step, or else the first. Without a batch size, take the least that gives enough samples."""
    batch_size = batch_size or -(-min(sampler.count, result.samples) // manifest.topology.world_size)
    listed = result.step_samples
    if not listed:
        run, step = _find_step(manifest, Ancestry.of(manifest.history, url, storage), batch_size, 0, 0)
        listed = _step_samples(manifest, url, storage, run, step, ranks=-(-sampler.count // run.batch_size))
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
    ancestry, steps, listed, step_batch_size = Ancestry.of(manifest.history, url, storage), None, None, None
    if batch_size is not None:
        steps = steps_of(manifest, url, batch_size)
        if step is not None:
            run, found = _find_step(manifest, ancestry, batch_size, epoch or 0, step)
            listed, step_batch_size = _step_samples(manifest, url, storage, run, found), run.batch_size
    names = overview.dataset_names([dataset.named_from(url) for dataset in manifest.datasets])
    command = f"shardtool stage {shlex.quote(str(location))} --to DIR"
    if manifest.cache:  # The reader fetches its own shards.
        command = f"shardtool.Reader({str(location)!r}, local='DIR', batch_size={batch_size or 32})"
    return Inspection.of(
        [(shard.rows, shard.bytes) for dataset in manifest.datasets for shard in dataset.shards],
        kind="manifest",
        format="+".join(dict.fromkeys(dataset.format for dataset in manifest.datasets)),
        arrangement="+".join(dict.fromkeys(dataset.arrangement for dataset in manifest.datasets)),
        samples=int(dataset_starts(manifest)[-1]),
        problems=[],
        next_command=command,
        key_digest=manifest.key_digest(),
        topology=manifest.topology.flags,
        steps=steps,
        step_samples=listed,
        step_batch_size=step_batch_size,
        datasets=overview.dataset_shares(manifest, names),
        history=overview.changes_of(manifest, ancestry.plans, names),
        cache_bytes=manifest.cache.bytes if manifest.cache else None,
    )
