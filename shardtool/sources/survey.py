"""Counting the samples of many files, and finding what is wrong with them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from shardtool.core import urls
from shardtool.core.checksums import file_checksum
from shardtool.core.errors import BadInput, Unreadable
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.documents.dataset import CsvDialect
from shardtool.engines import Engine, Report, in_threads
from shardtool.formats import FORMATS, KINDS, format_named
from shardtool.formats.base import SKIP_ADVICE, DataFile, Description, Findings, Problem, ReadSettings, RecordKind
from shardtool.formats.media import MEDIA
from shardtool.formats.opening import OpenFile
from shardtool.formats.protocols import Settling
from shardtool.sources import scans
from shardtool.sources.label_samples import pool_size, with_labels
from shardtool.sources.source import LOOSE, Source, settled

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")
Describe = Callable[[OpenFile, Findings], Description]
Outcome = tuple[list[Description | None], Findings]  # of some neighbouring files

_LISTED_PER_FILE = 3
_COLUMNS_LISTED = 3
_IDENTIFIER = re.compile(r"(?i)(^|_)(id|key)(_|$)")  # Records of any kind have one.
_WORTH_PROCESSES = 32 * 2**20


@dataclass
class Survey:
    descriptions: list[Description | None]  # None for a file that cannot be read
    findings: Findings
    schema: pa.Schema | None
    dialects: dict[str, CsvDialect] = dataclasses.field(default_factory=dict)  # by the names of the files

    @property
    def rows(self) -> int:
        return sum(description.rows for description in self.descriptions if description)


def default_jobs(jobs: int | None, total_bytes: int, locations: Sequence[str]) -> int | None:
    """Small jobs stay in this process, as must those on fsspec's in-memory store."""
    if any(urls.scheme(location) == "memory" for location in locations):
        return 1
    return 1 if jobs is None and total_bytes < _WORTH_PROCESSES else jobs


def in_batches(items: Sequence[T], sizes: Sequence[int], target: int) -> list[list[T]]:
    """Runs of neighbours of at most `target` bytes, or single larger items."""
    batches: list[list[T]] = []
    room = -1
    for item, size in zip(items, sizes, strict=True):
        if size > room:
            batches.append([])
            room = target
        batches[-1].append(item)
        room -= size
    return batches


def survey(
    source: Source,
    reading: ReadSettings,
    engine: Engine,
    progress: ProgressCallback | None,
    describe: Describe | None = None,
    earlier: Mapping[str, bytes] | None = None,
) -> Survey:
    """Never raises for bad data: every fault becomes a problem, so that one run finds them all.

    `earlier` has the scans of the files that need not be read, by their names. With it, each description has a scan.
    """
    return combined(source, reading, outcomes_of(source, reading, engine, progress, describe, earlier))


def outcomes_of(
    source: Source,
    reading: ReadSettings,
    engine: Engine,
    progress: ProgressCallback | None,
    describe: Describe | None,
    earlier: Mapping[str, bytes] | None = None,
) -> list[Outcome]:
    items = [(file, None if earlier is None else earlier.get(file.name, b"")) for file in source.files]
    sizes = [0 if scan else file.entry.size for file, scan in items]
    meter = Meter(progress, "Scanning", sum(sizes))
    describe, pooled = describe or format_named(source.format).describe, pool_size(len(source.files))
    if reading.thorough:
        describe = functools.partial(with_labels, describe, pooled)
    describe_files = functools.partial(_describe_files, reading, describe, pooled)
    is_packed = any(file.is_packed for file in source.files)
    if FORMATS[source.format].is_self_counting and not reading.thorough and not is_packed:
        threads = 1 if urls.is_local(source.files[0].entry.url) else 16  # Only headers or footers are read.
        outcomes = in_threads(lambda item: describe_files([item], meter.advance), items, threads)
    else:
        outcomes = engine.map(describe_files, in_batches(items, sizes, sum(sizes) // (8 * engine.jobs)), meter.advance)
    meter.finish()
    return outcomes


def combined(source: Source, reading: ReadSettings, outcomes: Sequence[Outcome]) -> Survey:
    """Put together what was found in the source's files, and add the problems that span several."""
    descriptions = [description for described, _ in outcomes for description in described]
    findings = Findings()
    findings.add(source.findings)
    for _, found in outcomes:
        findings.add(found)
    described = [(file, each) for file, each in zip(source.files, descriptions, strict=True) if each]
    schema = _common_schema(source, described, findings)
    if schema is not None and KINDS[source.format] == "table" and not isinstance(format_named(source.format), Settling):
        findings.problems += _lossy_widenings(described, schema, reading, findings)
    findings.problems += _dataset_problems(source, described, findings)
    findings.problems = settled(findings.problems, source.accept)
    return Survey(descriptions, findings, schema, {file.name: each.dialect for file, each in described if each.dialect})


def outcome_of(file: DataFile, reading: ReadSettings, describe: Describe) -> Outcome:
    return _describe_files(reading, describe, 0, [(file, None)], lambda _: None)


def _describe_files(
    reading: ReadSettings, describe: Describe, pooled: int, items: list[tuple[DataFile, bytes | None]], report: Report
) -> Outcome:
    descriptions: list[Description | None] = []
    findings = Findings()
    for file, scan in items:
        found = Findings(tolerant=True)
        try:
            if not (description := scans.restored(scan, file, pooled, found) if scan else None):
                with OpenFile(file, reading, report) as source:
                    description = describe(source, found)
                    if reading.thorough and not file.loose:
                        description.hash = file.hash or file_checksum(source.packed().fileno())
        except BadInput as error:
            findings.problems.append(_problem(file, error))
            descriptions.append(None)
            continue
        if scan is not None:
            description.scan = scans.stored(file, description, found)
        for skipped in found.skipped[:_LISTED_PER_FILE]:
            others = (
                f" The file has {len(found.skipped):,} bad samples." if len(found.skipped) > _LISTED_PER_FILE else ""
            )
            message = f"{file.name}, {skipped.place}: {skipped.reason}.{others} {SKIP_ADVICE}"
            found.problems.append(Problem.damage(file.name, message))
        found.skipped = []
        if KINDS[file.format] == "table" and description.schema is not None:
            found.add_kind(file, description.rows, dict.fromkeys(description.schema.names, description.rows))
        else:
            found.add_kind(file, description.rows, {name: each.samples for name, each in found.fields.items()})
        findings.add(found)
        descriptions.append(description)
    return descriptions, findings


def _common_schema(
    source: Source, described: list[tuple[DataFile, Description]], findings: Findings
) -> pa.Schema | None:
    # A file without rows has no values to lose, and often has only placeholder types.
    typed = [(file, each.schema) for file, each in described if each.schema is not None and each.rows]
    if not typed:
        return None
    import pyarrow as pa

    from shardtool.formats.tables.pandas_metadata import is_from_range
    from shardtool.formats.tables.schemas import unify

    schemas = [schema for _, schema in typed]
    names = [file.name for file, _ in typed]
    if source.format == "csv":
        from shardtool.formats.csv import code_problems

        findings.problems += code_problems(dict(zip(names, schemas, strict=True)))
    if isinstance(parser := format_named(source.format), Settling):
        schemas = parser.settle(schemas)
    before = len(findings.problems)
    common = unify(
        zip(names, schemas, strict=True),
        lambda name, message: findings.problems.append(Problem(name, message, code="mixed")),
    )
    # The first part of a frame that was cut into files has pandas' default index, and so no column for it.
    if ids := {name for name in common.names if is_from_range(common, name)}:
        schemas = [pa.schema([field for field in schema if field.name not in ids]) for schema in schemas]
    differing = [name for name, schema in zip(names, schemas, strict=True) if not schema.equals(schemas[0])]
    if differing and len(findings.problems) == before:
        message = f"Its columns differ from those of {names[0]} ({len(differing):,} of the files differ)."
        findings.problems.append(
            Problem.note(differing[0], message, "reshard widens all to one schema, without loss.", "mixed")
        )
    return common


def _lossy_widenings(
    described: list[tuple[DataFile, Description]], schema: pa.Schema, reading: ReadSettings, findings: Findings
) -> list[Problem]:
    """Report values that the common schema cannot hold. Only the few columns that are at risk are read."""
    import pyarrow as pa

    from shardtool.formats.tables.casting import conform
    from shardtool.formats.tables.schemas import columns_at_risk, plain

    problems = []
    conflicting = {problem.file for problem in findings.problems if problem.fatal}
    for file, each in described:
        if each.schema is None or not each.rows or file.name in conflicting or each.schema.equals(schema):
            continue
        if columns := columns_at_risk(each.schema, schema):
            widened = plain(pa.schema(map(schema.field, columns)))
            try:
                with OpenFile(file, dataclasses.replace(reading, columns=columns)) as source:
                    for batch in format_named(file.format).batches(source, Findings()):
                        conform(batch, widened, file.name)
            except BadInput as error:
                problems.append(_problem(file, error))
    return problems


def _problem(file: DataFile, error: BadInput) -> Problem:
    if isinstance(error, Unreadable):
        return Problem.damage(file.name, str(error))
    return Problem(file.name, str(error))


def _dataset_problems(
    source: Source, described: list[tuple[DataFile, Description]], findings: Findings
) -> Iterator[Problem]:
    rows = sum(description.rows for _, description in described)
    first = source.files[0].name
    if not rows and not any(problem.fatal and not problem.acceptable for problem in findings.problems):
        others = " or the other files" if len(source.files) > 1 else ""
        yield Problem(first, f"There are no samples in {first}{others}. Check the path.")
    if rows and source.format not in (LOOSE, "embedded"):
        faulty = {problem.file for problem in findings.problems if problem.fatal}
        empty = (file for file, each in described if not each.rows and file.entry.size and file.name not in faulty)
        for file in itertools.islice(empty, _LISTED_PER_FILE):
            yield Problem.note(file.name, "It has no samples.", "reshard skips it.")
    owners: dict[int, DataFile] = {}
    for file, description in described:
        if other := next((owners[key] for key in description.key_sketch if key in owners), None):
            remedy = "reshard keeps both samples, and makes keys unique within each shard."
            yield Problem.note(file.name, f"It has keys that {other.name} has too.", remedy, "repeated")
            break
        owners |= dict.fromkeys(description.key_sketch, file)
    yield from field_problems(source, findings)


def field_problems(source: Source, findings: Findings) -> Iterator[Problem]:
    """The problems that show only once the fields of all files are known."""
    yield from sorted(findings.path_columns.values(), key=lambda problem: not problem.fatal)[:_COLUMNS_LISTED]
    if source.format != LOOSE:
        yield from itertools.islice(_kind_problems(source, findings.kinds), 1)
    if source.format == "tar" and not source.files[0].hash:
        yield from _dotted_name_problems(source, findings)


def _kind_problems(source: Source, kinds: list[RecordKind]) -> Iterator[Problem]:
    """Two files hold different kinds of record if they share few fields, and each always has some of its own."""

    def sorts(fields: frozenset[str]) -> set[str]:
        """In a tar, `png` is the same field as `jpg`."""
        return {MEDIA.get(name, name) for name in fields} if source.format == "tar" else set(fields)

    for first, second in itertools.combinations(sorted(kinds, key=lambda kind: kind.file), 2):
        ours, theirs = sorts(first.fields), sorts(second.fields)
        have_own = sorts(first.required) - theirs and sorts(second.required) - ours
        shared = [name for name in ours & theirs if not _IDENTIFIER.search(name)]
        if have_own and 3 * len(shared) < len(ours | theirs):
            fields = [", ".join(sorted(each.required)) for each in (second, first)]
            header = " If the files have no header, pass --csv-option header=false." if source.format == "csv" else ""
            message = (
                f"Its records have the fields {fields[0]:.200}, but those of {first.file} have {fields[1]:.200}. "
                f"Name the files of one kind, or join the two first.{header}"
            )
            yield Problem.doubt(second.file, message, "mix them", "mixed")


def _dotted_name_problems(source: Source, findings: Findings) -> Iterator[Problem]:
    counts = {name: field.samples for name, field in findings.fields.items()}
    dotted = [name for name in counts if "." in name]
    # If the fields are really the ends of keys, as in cat.1.jpg, there are many of them and each is rare.
    unique = [name for name in dotted if counts[name] == 1 or (name[0].isdigit() and len(dotted) > counts[name])]
    if len(unique) > 2 and len(unique) > 0.8 * len(counts):
        message = (
            f"Nearly every field name is unique, or is in few samples, such as {unique[0]!r}. A key ends at the first "
            "dot, so files with dots in their names have merged into one sample. Unpack the tar and reshard the folder."
        )
        yield Problem.doubt(source.files[0].name, message, "keep webdataset's grouping", "ambiguous")
