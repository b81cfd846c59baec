"""A source's samples as batches of the kind that an output format holds. `reshard` and `verify` read alike."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from shardtool.core.errors import Unreadable
from shardtool.core.progress import ProgressCallback
from shardtool.documents.index import Skipped
from shardtool.engines import Engine, Report
from shardtool.formats import KINDS, Kind, format_named, jsonl
from shardtool.formats.base import DataFile, Description, Findings, ReadSettings
from shardtool.formats.copies import keeping_copies
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables.casting import Categories, conform
from shardtool.formats.tables.schemas import plain
from shardtool.sources.beside import with_side_files, with_true_rows
from shardtool.sources.samples import Samples
from shardtool.sources.source import Source, refuse_fatal
from shardtool.sources.survey import Survey, survey


@dataclass(frozen=True)
class Stream:
    reading: ReadSettings  # its schema is the source's, for tables and for JSON that becomes a table
    kind: Kind
    target: Kind
    skip_bad: bool

    def samples(
        self, file: DataFile, number: int, findings: Findings, categories: Categories, report: Report
    ) -> Iterator[Samples]:
        """The file's batches, still of the source's kind. Tables get the common schema, in plain types.

        `number` tells this file from all the others of the job.
        """
        return with_side_files(self._own(file, number, findings, categories, report), file, self.reading)

    def _own(
        self, file: DataFile, number: int, findings: Findings, categories: Categories, report: Report
    ) -> Iterator[Samples]:
        read = format_named(file.format).batches
        schema = plain(self.reading.schema) if self.kind == "table" and self.reading.schema is not None else None
        found = Findings(tolerant=self.skip_bad)
        rows = 0
        try:
            with OpenFile(file, self.reading, report) as source:
                # --skip-bad leaves a damaged file out whole, so it is read once in advance. A tar's parser does that
                # itself.
                for _ in read(source, Findings(tolerant=True)) if self.skip_bad and self.kind != "tar" else ():
                    pass
                for batch in filter(len, read(source, found)):
                    first, rows = file.first_row + rows, rows + len(batch)
                    batch = batch if schema is None else conform(batch, schema, file.name, categories)
                    samples = Samples.at(file.name, number, first, batch, self.kind, self.reading.schema)
                    yield with_true_rows(samples, file, found.gaps)
        except Unreadable as error:
            if rows or not self.skip_bad:
                raise
            found = Findings(skipped=[Skipped(file=file.name, place="", reason=error.cause)])
        if self.kind != "table":  # The survey has already compared the columns of tables.
            found.add_kind(file, rows, {name: each.samples for name, each in found.fields.items()})
        findings.add(found)


@contextlib.contextmanager
def open_stream(
    source: Source,
    reading: ReadSettings,
    target: Kind,
    skip_bad: bool,
    engine: Engine,
    progress: ProgressCallback | None,
) -> Iterator[tuple[Stream, Survey | None]]:
    """Surveys the source first if its samples need a common schema."""
    kind = KINDS[source.format]
    if kind != "table" and (kind, target) != ("lines", "table"):
        yield Stream(reading, kind, target, skip_bad), None
        return
    is_local = all(file.entry.is_on_disk for file in source.files)
    with contextlib.nullcontext() if is_local else keeping_copies(reading.scratch) as copies:
        describe = _describe_json if kind == "lines" else None
        surveyed = survey(source, dataclasses.replace(reading, copies=copies), engine, progress, describe)
        _refuse_problems(source, surveyed, target, skip_bad)
        last_use = copies and dataclasses.replace(copies, keeping=False)
        reading = dataclasses.replace(reading, schema=surveyed.schema, dialects=surveyed.dialects, copies=last_use)
        yield Stream(reading, kind, target, skip_bad), surveyed


def _refuse_problems(source: Source, surveyed: Survey, target: Kind, skip_bad: bool) -> None:
    problems = surveyed.findings.problems
    if surveyed.schema is not None and skip_bad:
        problems = [problem for problem in problems if problem.code != "damaged"]
    refuse_fatal(problems)
    if KINDS[source.format] == "table" and target != "table":
        from shardtool.formats.conversion import check_convertible

        check_convertible(plain(surveyed.schema), target, source.files[0].name)


def _describe_json(source: OpenFile, findings: Findings) -> Description:
    from shardtool.formats.tables.shapes import Shape

    shape, rows, size = Shape(), 0, 0
    for _, record, line in jsonl.records(source, findings):
        rows += 1
        size += shape.add_record(record, f"{source.file.name}, line {line}")
    return Description(rows, size, shape.schema())
