"""The first phase: read the input once, take its samples through the operations, and spill them for each output."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.errors import BadInput, UsageError
from shardtool.core.progress import Meter
from shardtool.core.runs import Indices
from shardtool.documents.codec import fingerprint
from shardtool.engines import Report
from shardtool.engines.budget import Budget
from shardtool.formats import KINDS, Kind
from shardtool.formats.base import Findings
from shardtool.formats.records import check_reads_back, rough_size, rough_sizes
from shardtool.formats.tables import schemas
from shardtool.formats.tables.casting import Categories
from shardtool.formats.tables.writing import ROW_GROUP_BYTES
from shardtool.operations.log import Log
from shardtool.operations.recipe import Recipe
from shardtool.resharding import ordering
from shardtool.resharding.inputs import Input, OpenInput, Portion, Reading
from shardtool.resharding.options import Options
from shardtool.resharding.origins import token_counts
from shardtool.resharding.runs import Run
from shardtool.resharding.spill import RECEIPT_VERSION, Piece, Spill, by_hash, merged
from shardtool.resharding.work import IN_DRIVER, Work
from shardtool.sources import keys
from shardtool.sources.samples import Samples
from shardtool.sources.stream import Stream

_PORTIONS_TRIED = 16


class ScatterResult(msgspec.Struct):
    """What one task has spilled for one output. It holds no samples, since it returns to the driver."""

    pieces: list[Piece] = []
    schema: str = ""  # of the spill
    rows: dict[int, int] = {}  # by source
    rows_read: int = 0  # for all splits
    size: int = 0
    key_sums: list[tuple[int, int]] = []
    categories: dict[str, bytes | None] = {}  # as Arrow streams
    giant_columns: set[str] = set()
    findings: Findings = msgspec.field(default_factory=Findings)
    counts: dict[str, int] = {}  # of the operations
    rank_rows: dict[int, int] = {}  # with --rank-by
    own_fields: set[str] = set()  # of the results of operations
    filled_beside: set[tuple[str, str]] = set()  # the groups and names of the columns beside them that have any value


@dataclass(frozen=True)
class ScatterJob:
    """How the samples of one output are spilled."""

    options: Options
    spill: Spill
    target: Kind
    budget: Budget
    input_bytes: int | None  # It may be unknown only if a single task spills all of the input.
    share: Fraction = Fraction(1)  # of the input, and so of the memory
    wanted_keys: keys.KeySet | None = None

    @property
    def run_bytes(self) -> int:
        return max(1, int(self.budget.run_bytes * self.share))

    def fan_out(self, spilled_bytes: int | None = None) -> int:
        """All runs of an output need the same ranges. `spilled_bytes` is the size of a run that has no others."""
        size = spilled_bytes if self.input_bytes is None else int(self.input_bytes * self.share)
        return self.budget.fan_out(size) if self.options.shuffle else 1

    def name_of(self, task: object) -> str:
        """A rerun with other --jobs or --memory must not mix its pieces with those of other ranges."""
        return fingerprint([task, RECEIPT_VERSION, self.target, self.run_bytes, self.fan_out()])


class Scatterer:
    """Tags samples with their place in the order, and spills them a run at a time."""

    def __init__(self, job: ScatterJob, name: str) -> None:
        self._result = ScatterResult()
        self._job = job
        self._name = name
        self._schema: pa.Schema | None = None
        self._run: list[pa.RecordBatch] = []
        self._run_bytes = 0
        self._rank_rows = Counter[int]()

    def add(self, samples: Samples, ranks: Indices | None = None) -> None:
        options, whole = self._job.options, samples
        samples = samples if self._job.target == "table" else samples.with_annotations_apart()
        # Unless tars were asked for, results go into them only if `decode` would give them back as they are.
        if self._job.target == "tar" and options.format is None and isinstance(samples.data, list):
            check_reads_back(samples.data, samples.file)
        batch = samples.stored(self._job.target)
        tags = {ordering.ORIGIN: samples.origins, ordering.SIZE: _sizes(samples, batch, self._job.target)}
        if isinstance(samples.data, list) or samples.are_made:
            tags[ordering.PART] = samples.parts
        columns = {name: arrays.from_numpy(values) for name, values in tags.items()}
        columns |= self._beside(samples, batch)
        wanted = None
        if column := options.key_column:
            texts = keys.as_text(whole.column(column), column, samples.file)
            hashes = keys.hash_keys(texts)
            wanted = self._job.wanted_keys.contains(hashes) if self._job.wanted_keys else None
            self._result.key_sums.append(keys.sum_of(hashes if wanted is None else hashes[wanted]))
            columns[ordering.HASH] = arrays.from_numpy(ordering.keyed_hash(options.seed, hashes))
            columns[ordering.SECOND_HASH] = arrays.from_numpy(hashes[:, 1])
            if options.align_by:
                columns[ordering.KEY] = arrays.from_bytes(texts)
            if order := options.order_by:
                columns[ordering.ORDER] = keys.as_sortable(whole.column(order), order, samples.file)
        elif not options.shuffle:
            columns[ordering.HASH] = arrays.from_numpy(samples.origins.astype(np.uint64))
        else:
            places = ordering.shuffling_hash(options.seed, samples.origins, samples.parts)
            if ranks is not None:
                places = ordering.within_ranks(places, ranks, options.topology.world_size)
                columns[ordering.RANK] = arrays.from_numpy(ranks)
                self._rank_rows.update(ranks.tolist())
            columns[ordering.HASH] = arrays.from_numpy(places)
        for name, values in columns.items():
            if name in batch.schema.names:
                raise BadInput(
                    f"{samples.file} has a column named {name}, which shardtool needs for itself. Rename it."
                )
            batch = batch.append_column(name, values)
        self._hold(batch if wanted is None else batch.filter(arrays.from_numpy(wanted)), samples.source, samples.file)

    def _beside(self, samples: Samples, stored: pa.RecordBatch) -> Mapping[str, pa.Array]:
        if samples.beside and isinstance(samples.data, list):
            self._result.own_fields.update(*samples.data)
        columns = ((group, *item) for group in samples.beside for item in samples.side(group).items())
        self._result.filled_beside.update((group, name) for group, name, each in columns if each.null_count < len(each))
        tokens = token_counts(samples, stored if self._job.target == "table" else None)
        return samples.beside if tokens is None else {**samples.beside, ordering.TOKENS: tokens}

    def _hold(self, batch: pa.RecordBatch, source: int, file: str) -> None:
        if not len(batch):
            return
        self._schema = merged(self._schema, batch.schema, file)
        self._result.rows[source] = self._result.rows.get(source, 0) + len(batch)
        sizes = arrays.to_numpy(batch[ordering.SIZE])
        self._result.size += int(sizes.sum())
        if sizes.max() >= ROW_GROUP_BYTES:
            self._result.giant_columns |= {
                name for name in batch.schema.names if arrays.value_sizes(batch[name]).max() >= ROW_GROUP_BYTES
            }
        most = self._job.run_bytes
        rows = max(1, len(batch) * most // (4 * max(1, batch.nbytes)))  # in a quarter of a run
        for start in range(0, len(batch), rows):
            part = batch.slice(start, rows)
            if self._run_bytes + part.nbytes > most:
                self._flush(self._job.fan_out())
            self._run.append(part)
            self._run_bytes += part.nbytes

    def _flush(self, fan_out: int) -> None:
        if self._run:
            run, self._run_bytes = Run(self._run, self._schema), 0
            name = f"{self._name}-{len(self._result.pieces)}"
            self._result.pieces += self._job.spill.write(name, run, by_hash(run, fan_out))

    def finish(self) -> ScatterResult:
        self._flush(self._job.fan_out(None if self._result.pieces else self._run_bytes))
        self._result.schema = "" if self._schema is None else schemas.encode_schema(self._schema)
        self._result.rank_rows = dict(self._rank_rows)
        return self._result


def _sizes(samples: Samples, stored: pa.RecordBatch, target: Kind) -> Indices:
    """What each sample will take in a shard, before compression. It may not depend on the sample's batch."""
    if target == "lines":
        return np.diff(arrays.value_offsets(stored["line"])) + 1
    if target == "tar":
        return arrays.to_numpy(stored["length"])
    if isinstance(samples.data, list):
        return np.fromiter(map(rough_size, samples.data), np.int64, len(samples))
    if samples.are_made:
        return rough_sizes(stored)
    # As a table, a tar gains null columns that depend on the batch.
    return arrays.to_numpy(samples.data["length"]) if samples.kind == "tar" else arrays.row_sizes(stored)


def _as_bytes(values: pa.Array | None) -> bytes | None:
    return None if values is None else bytes(arrays.serialized(arrays.record_batch({"": values})))


def categories_of(results: Iterable[ScatterResult]) -> Categories:
    categories = Categories()
    for result in results:
        for path, data in result.categories.items():
            categories.note(path, None if data is None else pa.ipc.open_stream(data).read_next_batch().column(0))
    return categories


class Scattered(NamedTuple):
    format: str  # of the output
    opened: OpenInput
    results: dict[str, list[ScatterResult]]  # for each split, in the order of the input


def scatter(source: Input, options: Options, spills: Mapping[str, Spill], work: Work, format_name: str) -> Scattered:
    """Read the input into the spill of each split."""
    recipe, wanted = work.recipe, work.key_file.keys if work.key_file else None
    target = "table" if recipe.pack else KINDS[format_name]
    results: list[dict[str, ScatterResult]] = []
    # The last output is finished last, so its spill outlives every task.
    with source.opened(work, options, target, list(spills.values())[-1]) as opened:
        if not recipe.operations and target == "table":
            check_writable(format_name, opened.schema)
        jobs = {
            split: ScatterJob(options, spill, target, opened.budget, opened.spill_bytes, recipe.share(split), wanted)
            for split, spill in spills.items()
        }
        finished = {split: frozenset() if opened.stays_in_driver else each.finished() for split, each in spills.items()}
        run = functools.partial(_scatter_once, jobs, finished, recipe, opened.stream)
        engine = IN_DRIVER if opened.stays_in_driver else work.engine
        meter = Meter(work.progress, "Reading", source.bytes or None)
        for wave in opened.waves:
            if recipe.keep and not results and "missing" not in source.accept:
                _check_kept_names(source.name, [each for task in wave for each in task], opened.stream, work)
            largest_first = np.argsort([-sum(each.size for each in task) for task in wave], kind="stable")
            done = engine.map(run, [wave[number] for number in largest_first], meter.advance)
            results += [done[place] for place in np.argsort(largest_first)]
        meter.finish()
    return Scattered(format_name, opened, {split: [each[split] for each in results] for split in jobs})


def _check_kept_names(name: str, portions: list[Portion], stream: Stream | None, work: Work) -> None:
    """A wrong name is refused before the work begins, by the first samples of a few portions."""

    def unknown_in(tried: list[Portion], report: Report) -> tuple[set[str], dict[str, None]]:
        unknown, known = set(recipe.keep.names if recipe.keep else ()), dict[str, None]()
        reading = Reading(stream, Findings(tolerant=True), Categories(), lambda _: None)
        for samples in (each for portion in tried for each in itertools.islice(portion.samples(reading), 1)):
            lacking, names = recipe.unknown_names(samples)
            unknown, known = unknown & lacking, known | dict.fromkeys(names)
            if not unknown:
                break
        return unknown, known

    recipe, tried = work.recipe, portions[:: len(portions) // _PORTIONS_TRIED + 1]
    ((unknown, known),) = work.engine.map(unknown_in, [tried], lambda _: None)
    if unknown and known:
        raise UsageError(
            f"{name}: --keep names {min(unknown)!r}, which the first samples do not have. Choose from: "
            f"{', '.join(known):.1000}. If only later samples have it, pass --accept missing."
        )


def _scatter_once(
    jobs: dict[str, ScatterJob],
    finished: dict[str, frozenset[str]],
    recipe: Recipe,
    stream: Stream | None,
    task: list[Portion],
    report: Report,
) -> dict[str, ScatterResult]:
    """A task leaves a receipt in the spill of each split, and is repeated unless it finds all of them."""
    # A run that has stopped trusting gigatoken must not find what another made with it.
    key = [each.key for each in task] + (["gigatoken"] if recipe.tries_gigatoken else [])
    names = {split: job.name_of(key) for split, job in jobs.items()}
    receipts = (split for split in jobs if names[split] in finished[split])
    results = {split: each for split in receipts if (each := jobs[split].spill.recall(names[split], ScatterResult))}
    if len(results) == len(jobs):
        report(sum(each.size for each in task))
        return results
    scatterers = {split: Scatterer(job, names[split]) for split, job in jobs.items()}
    skips_bad = any(job.options.skip_bad for job in jobs.values())
    shared, rows = Log(Findings(tolerant=skips_bad)), 0
    logs = {split: Log(Findings(tolerant=skips_bad)) for split in jobs}
    reading = Reading(stream, shared.findings, Categories(), report)
    in_columns = all(job.target == "table" and not job.options.key_column for job in jobs.values())
    for portion in task:
        for samples in portion.samples(reading):
            rows += len(samples)
            for split, made in recipe.apply(samples, shared, logs, in_columns):
                ranks = recipe.ranker.ranks(made) if recipe.ranker else None
                scatterers[split].add(recipe.pack.documents(made) if recipe.pack else made, ranks)
    results = {split: scatterer.finish() for split, scatterer in scatterers.items()}
    for split, result in results.items():
        result.rows_read = rows
        result.categories = {path: _as_bytes(values) for path, values in reading.categories.values.items()}
        result.counts, result.findings = dict(logs[split].counts + shared.counts), logs[split].findings
        result.findings.add(shared.findings)
        jobs[split].spill.record(names[split], result)
    return results


def check_writable(format_name: str, schema: pa.Schema | None) -> None:
    if format_name == "parquet" and schema is not None:
        from shardtool.formats import parquet

        parquet.check_writable(schema)
