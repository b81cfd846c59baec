"""Checking a dataset's shards against its index, and its samples against its sources."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from shardtool.core import arrays, urls
from shardtool.core.errors import BadInput
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.groups import read_group_lengths
from shardtool.documents.index import Resharding
from shardtool.engines import Engine, Report
from shardtool.formats import KINDS
from shardtool.formats.base import DataFile, Findings, Problem, ReadSettings
from shardtool.formats.tables import schemas
from shardtool.formats.tables.casting import Categories, conform
from shardtool.operations.splitting import Splitter
from shardtool.sources import keys
from shardtool.sources.listing import shard_entries
from shardtool.sources.samples import Samples
from shardtool.sources.sniffing import sniff
from shardtool.sources.source import Source, refuse_fatal
from shardtool.sources.stream import Stream, open_stream
from shardtool.storage import Storage
from shardtool.storage.backend import Missing
from shardtool.verification.digests import Digest, digest_of
from shardtool.verification.operations import count_packed_tokens, operation_named, rewriting_operations, splitter_of


@dataclass(frozen=True)
class _DigestJob:
    stream: Stream
    schema: pa.Schema | None  # the types that both sides are compared in
    keys_are_made_up: bool = False
    key_column: str = ""
    wanted: keys.KeySet | None = None  # without it, the keys are collected
    is_wanted: bool = True  # otherwise samples are only counted
    splitter: Splitter | None = None
    split: str = ""  # the only one whose samples count
    packed_length: int = 0  # of the rows, if their tokens are to be counted


@dataclass
class DigestResult:
    digest: Digest = field(default_factory=Digest)
    key_hashes: list[keys.KeyHashes] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    packed: int = 0  # tokens


def _digest_file(job: _DigestJob, task: tuple[int, DataFile], report: Report) -> DigestResult:
    (number, file), checked = task, DigestResult()
    try:
        for samples in job.stream.samples(file, number, checked.findings, Categories(), report):
            parts = dict(job.splitter.divide(samples)) if job.splitter else {job.split: samples}
            if job.split in parts:
                checked.digest.add(_digest(job, parts[job.split], checked))
    except (BadInput, Missing) as error:
        checked.findings.problems = [Problem(file.name, error.fault, remedy="", code="damaged")]
    return checked


def _digest(job: _DigestJob, samples: Samples, checked: DigestResult) -> Digest:
    if job.packed_length:
        checked.packed += count_packed_tokens(
            samples.stored(samples.kind), samples.kind, job.packed_length, samples.file
        )
    if not job.is_wanted:
        return Digest(len(samples))
    converted = samples.stored(job.stream.target)
    if column := job.key_column:
        hashes = keys.hash_keys(keys.as_text(samples.column(column), column, samples.file))
        if job.wanted:
            converted = converted.filter(arrays.from_numpy(job.wanted.contains(hashes)))
        else:
            checked.key_hashes.append(hashes)
    if job.schema is not None:
        # Columns that the schema lacks stay, so that losing one shows.
        extra = [each for each in converted.schema if each.name not in job.schema.names]
        converted = conform(converted, pa.schema([*job.schema, *extra]), samples.file)
    return digest_of(converted, job.stream.target, job.keys_are_made_up)


def _digest_files(
    job: _DigestJob, files: Sequence[DataFile], phase: str, engine: Engine, progress: ProgressCallback | None
) -> list[DigestResult]:
    meter = Meter(progress, phase, sum(file.entry.size for file in files))
    results = engine.map(_digest_file, job, list(enumerate(files)), meter.advance)
    meter.finish()
    return results


def _is_fault(problem: Problem) -> bool:
    return problem.fatal and not problem.acceptable


def _total(results: Sequence[DigestResult]) -> DigestResult:
    total = DigestResult()
    for each in results:
        total.digest.add(each.digest)
        total.key_hashes += each.key_hashes
        total.packed += each.packed
        total.findings.problems += [problem for problem in each.findings.problems if _is_fault(problem)]
        total.findings.skipped += each.findings.skipped
    return total


class DatasetCheck:
    def __init__(
        self, dataset: Dataset, root: str, storage: Storage, engine: Engine, progress: ProgressCallback | None
    ) -> None:
        self._dataset = dataset
        self._root = root
        self._storage = storage
        self._engine = engine
        self._progress = progress
        self._kind = KINDS[dataset.format]
        self._schema = schemas.decode_schema(dataset.schema) if self._kind == "table" else None

    def shards(self, made: Resharding | None = None, source: Source | None = None) -> DigestResult:
        """Check the shards against the index. With a source, also digest their samples for `against`."""
        problems: list[Problem] = []
        entries = shard_entries(self._storage, self._dataset, self._root, problems)
        present = [(shard, entry) for shard, entry in zip(self._dataset.shards, entries, strict=True) if entry]
        is_raw = self._dataset.arrangement == "source"
        files = [
            DataFile(
                entry,
                self._dataset.format,
                sniff(self._storage, entry).compression if is_raw else "",
                shard.constants or {},
                shard.hash,
                shard.rows,
            )
            for shard, entry in present
        ]
        stream = Stream(
            ReadSettings(self._storage, self._dataset.csv_options, self._schema), self._kind, self._kind, skip_bad=False
        )
        key_column = made.key_column if source and made and made.only_keys else ""
        pack = operation_named(made, "pack")
        job = _DigestJob(
            stream,
            None,
            self._made_up(source),
            key_column,
            is_wanted=source is not None and not rewriting_operations(made),
            packed_length=int(pack.settings["length"]) if pack else 0,
        )
        results = _digest_files(job, files, "Verifying", self._engine, self._progress)
        for (shard, _), file, result in zip(present, files, results, strict=True):
            if not any(map(_is_fault, result.findings.problems)):
                problems += self._count_problems(shard, file.name, result.digest.samples)
        total = _total(results)
        total.findings.problems += problems + ([] if is_raw else self._strays())
        if pack and total.packed != pack.tokens and not total.findings.problems:
            counts = f"{total.packed:,} tokens, but {pack.tokens:,} went in"
            total.findings.problems.append(Problem(self._root, f"The packs of {self._root} hold {counts}."))
        return total

    def _made_up(self, source: Source | None) -> bool:
        return source is not None and KINDS[source.format] != "tar"

    def _count_problems(self, shard: Shard, name: str, rows: int) -> list[Problem]:
        if rows != shard.rows:
            return [Problem(name, f"{name} has {rows:,} samples, but the index says {shard.rows:,}.")]
        try:
            if shard.groups_hash:
                read_group_lengths(self._storage, self._root, shard)
        except (BadInput, Missing) as error:
            return [Problem(name, str(error))]
        return []

    def _strays(self) -> list[Problem]:
        if urls.is_web(self._root):
            return []
        listed = {urls.join(self._root, shard.path) for shard in self._dataset.shards}
        strays = (entry.url for entry in self._storage.walk(urls.join(self._root, "shards")) if entry.url not in listed)
        return [
            Problem(name, f"{name} is not in the index, but other readers would take it for a shard. Remove it.")
            for name in strays
        ]

    def against(
        self, source: Source, made: Resharding | None, own: DigestResult, csv_options: dict[str, str]
    ) -> list[Problem]:
        refuse_fatal(source.findings.problems)
        name, skipped = str(self._root), made.skipped if made else []
        reading = ReadSettings(
            self._storage, {**(made.csv_options if made else self._dataset.csv_options), **csv_options}
        )
        rewriting, (splitter, split) = rewriting_operations(made), splitter_of(made)
        if made and rewriting and made.steps[0].name == "map":  # It took the whole source, before any split.
            splitter = None
        target = KINDS[source.format] if rewriting else self._kind
        with open_stream(source, reading, target, bool(skipped), self._engine, self._progress) as (stream, _):
            job = _DigestJob(stream, self._schema and schemas.plain(self._schema), self._made_up(source))
            job = dataclasses.replace(job, is_wanted=not rewriting, splitter=splitter, split=split)
            if made and own.key_hashes:
                hashes = np.concatenate(own.key_hashes)
                if keys.key_digest([keys.sum_of(hashes)]) != made.key_digest:
                    return [Problem(name, f"The keys of {name} are not those that its index records.")]
                job = dataclasses.replace(job, key_column=made.key_column, wanted=keys.KeySet(hashes))
            theirs = _total(_digest_files(job, source.files, "Reading the source", self._engine, self._progress))
        if theirs.findings.problems:
            return theirs.findings.problems
        if rewriting:
            if theirs.digest.samples == rewriting[0].samples_in:
                return []
            counts = f"{rewriting[0].samples_in:,} samples, but the source has {theirs.digest.samples:,} for it"
            return [Problem(name, f"{name} was made from {counts}.")]
        if len(theirs.findings.skipped) != len(skipped):
            counts = f"{len(theirs.findings.skipped):,} bad samples or files, but {name} lists {len(skipped):,}"
            return [Problem(name, f"The source has {counts} as skipped.")]
        if own.digest.samples != theirs.digest.samples:
            return [
                Problem(
                    name, f"{name} has {own.digest.samples:,} samples, but the source has {theirs.digest.samples:,}."
                )
            ]
        if own.digest != theirs.digest:
            return [
                Problem(name, f"{name} has as many samples as the source, but not the same ones: the digests differ.")
            ]
        return []
