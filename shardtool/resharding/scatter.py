"""The first pass: read the input once, take its samples through the operations, and spill them for each output."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from shardtool.core.progress import Meter
from shardtool.documents.codec import fingerprint
from shardtool.engines import Report
from shardtool.formats import KINDS
from shardtool.formats.base import Findings
from shardtool.formats.records import check_reads_back
from shardtool.formats.tables.casting import Categories
from shardtool.operations.recipe import Recipe, Tally, add_counts
from shardtool.resharding.budget import Budget
from shardtool.resharding.inputs import Input, OpenInput, Task
from shardtool.resharding.scatterer import Scatterer, ScatterJob, ScatterResult
from shardtool.resharding.work import Output, Work
from shardtool.sources.samples import Samples
from shardtool.sources.stream import Stream


@dataclass
class SpilledInput:
    """An input, once all of it has been read."""

    format: str  # of the shards
    parts: dict[str, list[ScatterResult]]  # for each output, by its split
    budget: Budget
    schema: pa.Schema | None  # as the input declares it
    findings: Findings
    content: str  # a hash of samples that no listing identifies


@dataclass(frozen=True)
class _Context:
    stream: Stream | None
    recipe: Recipe
    outputs: dict[str, ScatterJob]
    must_read_back: bool  # The samples go into tars only if `decode` would give them back as they are.


@dataclass(frozen=True)
class _ScatterTask:
    name: str
    is_finished: bool
    portions: Task

    @property
    def size(self) -> int:
        return sum(each.size for each in self.portions)


def scatter(source: Input, format_name: str, work: Work, outputs: Sequence[Output]) -> SpilledInput:
    recipe, options = work.recipe, work.options
    target = "table" if recipe.pack else KINDS[format_name]
    # The last output is finished last, so its spill outlives every task.
    with source.opened(work, target, outputs[-1].spill) as opened:
        if not recipe.operations and target == "table":
            check_writable(format_name, opened.schema)
        size = opened.spill_bytes
        budget = work.budget(outputs[0].spill, size)
        jobs = {
            each.split: ScatterJob(
                options,
                work.key_file.keys if work.key_file else None,
                each.spill,
                target,
                max(1, int(budget.run_bytes * each.fraction)),
                budget.fan_out(size and int(size * each.fraction)) if options.shuffle else 1,
            )
            for each in outputs
        }
        context = _Context(opened.stream, recipe, jobs, target == "tar" and options.format is None)
        naming = [
            budget.run_bytes,
            budget.fan_out(size) if options.shuffle else 1,
            *([target] if recipe.operations else []),
        ]
        results = _run_all(context, opened, naming, budget, work, source.bytes or None)
    parts = {split: [result[split] for result in results] for split in jobs}
    return SpilledInput(format_name, parts, budget, opened.schema, opened.findings, opened.content)


def _run_all(
    context: _Context, opened: OpenInput, naming: Sequence[object], budget: Budget, work: Work, total: int | None
) -> list[dict[str, ScatterResult]]:
    """In the order of the input."""
    finished = frozenset.intersection(*(job.spill.finished() for job in context.outputs.values()))
    results, meter = [], None
    for wave in opened.waves(budget):
        meter = meter or Meter(work.progress, "Reading", total)
        names = [fingerprint([*naming, [each.key for each in portions]]) for portions in wave]
        if opened.is_bound_to_driver:
            results += [
                _run(context, _ScatterTask(name, False, each), meter.advance)
                for name, each in zip(names, wave, strict=True)
            ]
            continue
        tasks = [_ScatterTask(name, name in finished, portions) for name, portions in zip(names, wave, strict=True)]
        largest_first = sorted(tasks, key=lambda task: -task.size)
        done = work.engine.map(_run, context, largest_first, meter.advance)
        by_name = {task.name: result for task, result in zip(largest_first, done, strict=True)}
        results += map(by_name.__getitem__, names)
    if meter:
        meter.finish()
    return results


def _run(context: _Context, task: _ScatterTask, report: Report) -> dict[str, ScatterResult]:
    jobs = context.outputs
    if task.is_finished:
        recalled = {
            split: result for split, job in jobs.items() if (result := job.spill.recall(task.name, ScatterResult))
        }
        if len(recalled) == len(jobs):
            report(task.size)
            return recalled
    scatterers = {split: Scatterer(job, task.name) for split, job in jobs.items()}
    skips_bad = next(iter(jobs.values())).options.skip_bad
    shared, categories, rows = Tally({}, Findings(tolerant=skips_bad)), Categories(), 0
    for scatterer in scatterers.values():
        scatterer.categories = categories
        scatterer.result.findings.tolerant = skips_bad
    tallies = {split: Tally(each.result.step_counts, each.result.findings) for split, each in scatterers.items()}
    for portion in task.portions:
        for samples in portion.samples(context.stream, shared.findings, categories, report):
            rows += len(samples)
            for split, results in context.recipe.apply(samples, shared, tallies):
                _add(context, results, scatterers[split])
    finished = {split: scatterer.finish() for split, scatterer in scatterers.items()}
    for split, result in finished.items():
        result.rows_read = rows
        result.findings.add(shared.findings)
        add_counts(result.step_counts, shared.counts)
        jobs[split].spill.record(task.name, result)
    return finished


def _add(context: _Context, samples: Samples, scatterer: Scatterer) -> None:
    recipe = context.recipe
    if context.must_read_back and isinstance(samples.data, list):
        check_reads_back(samples.data, samples.file)
    ranks = recipe.ranker.ranks(samples) if recipe.ranker else None
    scatterer.add(recipe.pack.documents(samples) if recipe.pack else samples, ranks)


def check_writable(format_name: str, schema: pa.Schema | None) -> None:
    if format_name == "parquet" and schema is not None:
        from shardtool.formats import parquet

        parquet.check_writable(schema)
