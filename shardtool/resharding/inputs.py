"""What `reshard` needs of an input, and how files are cut into portions that workers read by themselves."""

import abc
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import pyarrow as pa

from shardtool.core import arrays, urls
from shardtool.core.doubts import Accepted
from shardtool.core.samples import ROW
from shardtool.documents.codec import fingerprint
from shardtool.documents.index import Index
from shardtool.engines import Report, Task
from shardtool.engines.budget import Budget, jobs_that_fit
from shardtool.formats import FORMATS, KINDS, Kind
from shardtool.formats.base import BATCH_BYTES, DataFile, Findings, ReadSettings, batched
from shardtool.formats.tables.casting import Categories
from shardtool.resharding import ordering
from shardtool.resharding.options import Options
from shardtool.resharding.runs import Run
from shardtool.resharding.spill import RECEIPT_VERSION, Piece, Spill, rows_of
from shardtool.resharding.work import Work
from shardtool.sources.beside import path_within, schema_of
from shardtool.sources.samples import ANNOTATIONS, ORIGINS, Samples
from shardtool.sources.source import Source, refuse_fatal, settled
from shardtool.sources.stream import Stream, open_stream
from shardtool.sources.survey import Survey, field_problems, in_batches
from shardtool.storage import Entry

_TYPICAL_COMPRESSION = 4
_GIANT_HELD_BYTES = 64 * 2**20  # Less fits into what every job is given anyway.
_REFERENCE_SHARE = 12  # A reference takes about 80 bytes, and a tar sample at least 1,024.


class Reading(NamedTuple):
    """What one task reads its portions with, and where it notes what turns up."""

    stream: Stream | None  # It is no part of a portion, so that it is sent to each worker only once.
    findings: Findings
    categories: Categories
    report: Report


class Portion(NamedTuple):
    key: object  # what a rerun knows it by
    size: int  # its share of the input's bytes
    samples: Callable[[Reading], Iterator[Samples]]


Wave = list[list[Portion]]  # the portions of each of several tasks


@dataclass
class OpenInput:
    """The last three fields are final only once all its tasks have run."""

    budget: Budget
    spill_bytes: int | None  # an estimate
    waves: Iterable[Wave] = ()  # Each is finished before the next is asked for.
    stream: Stream | None = None
    stays_in_driver: bool = False  # Its tasks can neither be sent to a worker nor be recognised by a rerun.
    schema: pa.Schema | None = None  # as declared, with dictionaries and metadata
    findings: Findings = field(default_factory=Findings)
    content: str = ""  # a hash of the samples, if the input has no identity


class Input(abc.ABC):
    """The defaults are those of an input that has no files."""

    name: str
    source_format: str
    usual_format: str  # of the output
    names: Sequence[str]  # of its files
    paths: Sequence[str]  # the same files, as origins name them
    entries: Sequence[Entry] = ()
    locations: Sequence[str] = ()  # as the user named them
    indexes: Sequence[Index] = ()  # of the datasets that it is made of
    split = ""  # its name, if it is one of a source's own splits
    identity: str | None = None  # a hash of its files' names and versions
    bytes = 0
    accept: Accepted = frozenset()
    classes: Sequence[str] = ()
    classes_given = False
    csv_options: Mapping[str, str] = {}

    @abc.abstractmethod
    def opened(
        self, work: Work, options: Options, target: Kind, spill: Spill
    ) -> contextlib.AbstractContextManager[OpenInput]:
        """Without operations, its samples will be stored as `target`. It may use `spill` for as long as it is open."""

    @abc.abstractmethod
    def review(self, findings: Findings) -> None:
        """Refuse the input if reading all of it has raised a doubt."""


class FileInput(Input):
    def __init__(self, source: Source, locations: Sequence[str], split: str = "") -> None:
        self._source = source
        self.name = f"The split {split} of {locations[0]}" if split else str(locations[0])
        self.source_format, self.usual_format = source.format, FORMATS[source.format].output
        self.names = [file.name for file in source.files]
        self.paths = [path_within(source.root, file.entry.url) for file in source.files]
        self.entries = [file.entry for file in source.files]
        self.locations = list(map(urls.normalize, locations))
        self.indexes = source.indexes
        self.split = split
        # The tables of embedded media are only in the listing.
        holders = source.listing.files if source.table_format else source.files
        sides = [(each.hash, each.columns) for file in holders for each in file.origins + file.annotations]
        self.identity = fingerprint([source.identity, sides]) if sides else source.identity
        self.bytes, self.accept = source.bytes, source.accept
        self.classes, self.classes_given = source.classes, source.classes_given
        self.csv_options = source.csv_options

    @contextlib.contextmanager
    def opened(self, work: Work, options: Options, target: Kind, spill: Spill) -> Iterator[OpenInput]:
        source, recipe, rewrites = self._source, work.recipe, bool(work.recipe.operations)
        if rewrites:  # The user's function may well read the files that a column names.
            source = dataclasses.replace(source, accept=source.accept | {"paths"})
        by_values = options.order_by or options.key_column not in (None, "__key__")
        reads_values = rewrites or recipe.splitter or recipe.ranker or recipe.keep or by_values
        reading = ReadSettings(
            spill.storage,
            options.csv_options,
            scratch=spill.folder if not spill.is_remote and os.path.isdir(spill.folder) else None,
            references=source.format == target == "tar" and not reads_values,
        )
        target = KINDS[source.format] if rewrites else target
        with open_stream(source, reading, target, options.skip_bad, work.engine, work.progress) as (stream, surveyed):
            files = _with_fitting_origins(source.files, bool(recipe.tokenize or recipe.pack))
            size = self._spill_estimate(reading, surveyed)
            size += sum(each.staged_size for file in files for each in file.origins + file.annotations)
            budget = work.budget(spill, size)
            problems = [each for each in (surveyed or source).findings.problems if each.code != "paths" or not rewrites]
            findings = Findings()
            findings.add(Findings(problems=problems, ignored=source.findings.ignored))
            # Finished tasks survive a kill, so they are kept short, and more so where operations make them slow.
            most = max(1, min(source.bytes // budget.tasks + 1, (1 if rewrites else 8) * budget.run_bytes))
            portions = list(file_portions(files, None if options.skip_bad else surveyed, most))
            # Only one worker can read a portion, but operations are much slower than reading. So a large one is parked
            # in the spill, and dealt out from there. That also lets a killed run carry on within it.
            large = [each for each in portions if rewrites and each.size > 2 * most]
            parked: dict[object, _Parked] = {}
            for turn in _in_turns(large, surveyed, work):
                parked |= _parked(turn, most, stream, spill, work)
            for each in parked.values():
                findings.add(each.findings)
            portions = [part for each in portions for part in _parts_of(each, parked.get(each.key), spill)]
            tasks = in_batches(portions, [each.size for each in portions], most)
            schema = surveyed.schema if surveyed and target == "table" else None
            yield OpenInput(budget, size, _in_turns(tasks, surveyed, work), stream, schema=schema, findings=findings)
        spill.remove(piece.file for each in parked.values() for piece in each.pieces)

    def _spill_estimate(self, reading: ReadSettings, surveyed: Survey | None) -> int:
        if surveyed:
            return sum(each.staged_bytes + 32 * each.rows for each in surveyed.descriptions if each)
        return sum(
            file.entry.size // _REFERENCE_SHARE
            if reading.references and file.entry.is_on_disk and not file.compression
            else file.entry.size * (_TYPICAL_COMPRESSION if file.compression else 1)
            for file in self._source.files
        )

    def review(self, findings: Findings) -> None:
        problems = dict.fromkeys([*findings.problems, *field_problems(self._source, findings)])
        findings.problems = settled(problems, self._source.accept)
        refuse_fatal([each for each in findings.problems if each.acceptable])


def _with_fitting_origins(files: Sequence[DataFile], makes_documents: bool) -> Sequence[DataFile]:
    """The origins of packs are lists. They cannot share a column with those of single documents."""

    def holds_packs(file: DataFile) -> bool:
        return any(arrays.is_listlike(schema_of(each).field(ROW).type) for each in file.origins)

    if not any(map(holds_packs, files)):
        return files
    return [dataclasses.replace(file, origins=()) if holds_packs(file) == makes_documents else file for file in files]


def _in_turns(tasks: list[Task], surveyed: Survey | None, work: Work) -> list[list[Task]]:
    """One turn, unless reading takes so much memory, as giant Parquet pages do, that fewer jobs must do it."""
    held = max((each.held_bytes for each in surveyed.descriptions if each), default=0) if surveyed else 0
    at_once = jobs_that_fit(work.resources.memory, work.engine.jobs, held_bytes=held)
    if held < _GIANT_HELD_BYTES or at_once == work.engine.jobs or not work.resources.memory_is_shared:
        at_once = max(1, len(tasks))
    return [tasks[first : first + at_once] for first in range(0, len(tasks), at_once)]


def _file_portion(number: int, file: DataFile, size: int) -> Portion:
    key = number, file.first_row, str(file.row_groups)
    return Portion(key, size, functools.partial(_file_samples, number, file, size))


def _file_samples(number: int, file: DataFile, size: int, reading: Reading) -> Iterator[Samples]:
    assert reading.stream
    yield from reading.stream.samples(file, number, reading.findings, reading.categories, reading.report)
    reading.report(0 if file.row_groups is None else size)


def file_portions(files: Sequence[DataFile], surveyed: Survey | None, target: int) -> Iterator[Portion]:
    """Several workers can share a large file that has parts, such as Parquet's row groups."""
    for number, file in enumerate(files):
        description = surveyed.descriptions[number] if surveyed else None
        is_seekable = not file.is_packed and (urls.is_local(file.entry.url) or FORMATS[file.format].is_ranged)
        whole = not is_seekable or file.hash or file.entry.size <= target
        if whole or not description or not description.row_groups or not description.rows:
            yield _file_portion(number, file, file.entry.size)
            continue
        shares = [rows * file.entry.size // description.rows for rows, _ in description.row_groups]
        first_row = 0
        for groups in in_batches(range(len(shares)), shares, target):
            part = dataclasses.replace(file, row_groups=range(groups[0], groups[-1] + 1), first_row=first_row)
            yield _file_portion(number, part, sum(shares[group] for group in groups))
            first_row += sum(description.row_groups[group][0] for group in groups)


class _Parked(msgspec.Struct):
    """The samples of a portion, which wait in the spill as they were read. Their origins stand in for hashes."""

    file: str
    pieces: list[Piece]
    findings: Findings


def _parked(portions: list[Portion], most: int, stream: Stream, spill: Spill, work: Work) -> dict[object, _Parked]:
    """By the key of each portion. A piece has about `most` bytes."""

    def park(name: str, portion: Portion, report: Report) -> _Parked:
        parked = _Parked("", [], Findings())

        def slices() -> Iterator[pa.RecordBatch]:
            for samples in portion.samples(Reading(stream, parked.findings, Categories(), report)):
                parked.file = samples.file
                tagged = samples.stored(samples.kind)
                for tag, values in {ordering.HASH: arrays.from_numpy(samples.origins), **samples.beside}.items():
                    tagged = tagged.append_column(tag, values)
                yield from (tagged[part] for part in arrays.slices_by_size(arrays.row_sizes(tagged), most))

        for group in batched(slices(), lambda batch: batch.nbytes, most):
            # After a bad sample, batches have a column of true rows too, so the last one has all the columns.
            parked.pieces += spill.write(f"{name}-{len(parked.pieces)}", Run(group, group[-1].schema))
        return parked

    tasks = {fingerprint(["park", RECEIPT_VERSION, most, each.key]): each for each in portions}
    size = sum(each.size for each in portions)
    results = work.map_once("Dividing large files", size, park, tasks, spill, _Parked)
    return {portion.key: result for portion, result in zip(portions, results, strict=True)}


def _parts_of(portion: Portion, parked: _Parked | None, spill: Spill) -> Iterator[Portion]:
    if parked is None:
        yield portion
        return
    rows = rows_of(parked.pieces)
    for piece in parked.pieces:
        size = portion.size * piece.rows // rows
        key = piece.least_hash, piece.rows  # These say exactly which samples it holds.
        yield Portion(key, size, functools.partial(_parked_samples, spill, piece, parked.file, size))


def _parked_samples(spill: Spill, piece: Piece, file: str, size: int, reading: Reading) -> Iterator[Samples]:
    assert reading.stream
    batch = spill.read_piece(piece)
    beside = {group: batch[group] for group in (ORIGINS, ANNOTATIONS) if group in batch.schema.names}
    source, row = ordering.source_of(piece.least_hash), ordering.row_of(piece.least_hash)
    samples = Samples.at(file, source, row, batch.drop_columns([ordering.HASH, *beside]), reading.stream.kind)
    for part in arrays.slices_by_size(arrays.row_sizes(batch.drop_columns([ordering.HASH])), BATCH_BYTES):
        yield dataclasses.replace(samples, beside=beside)[part]
        reading.report(size * (part.stop - part.start) // len(batch))
