"""What `reshard` needs of an input, and the input that is files."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import pyarrow as pa

from shardtool.core import urls
from shardtool.documents.codec import fingerprint
from shardtool.documents.index import Index
from shardtool.formats import FORMATS, KINDS, Kind
from shardtool.formats.base import Findings, ReadSettings
from shardtool.resharding.budget import Budget, jobs_that_fit
from shardtool.resharding.portions import ParkedPortion, Portion, file_portions, with_large_ones_divided
from shardtool.resharding.spill import Spill
from shardtool.resharding.work import Work
from shardtool.sources.source import Source, refuse_fatal, settled
from shardtool.sources.stream import Stream, open_stream
from shardtool.sources.survey import Survey, field_problems, in_batches
from shardtool.storage import Entry

_TYPICAL_COMPRESSION = 4
_GIANT_HELD_BYTES = 64 * 2**20  # Less fits into what every job is given anyway.
_REFERENCE_SHARE = 12  # a reference takes about 80 bytes, and a tar sample at least 1,024

Task = list[Portion]


@dataclass
class OpenInput:
    """Its fields are final only once all its tasks have run."""

    # The tasks come in waves, each of which is finished before the next is asked for.
    waves: Callable[[Budget], Iterator[list[Task]]]
    stream: Stream | None = None
    spill_bytes: int | None = None  # an estimate
    is_bound_to_driver: bool = False  # Its tasks cannot be sent to a worker.
    schema: pa.Schema | None = None  # as declared, with dictionaries and metadata
    findings: Findings = field(default_factory=Findings)
    content: str = ""  # a hash of samples that no listing identifies


class Input(Protocol):
    name: str
    source_format: str
    usual_format: str  # of the output
    split: str  # its name, if it is one of a source's own splits
    identity: str | None  # None if only its samples can tell
    bytes: int
    names: Sequence[str]  # of its files, as are the entries
    entries: Sequence[Entry]
    classes: list[str]
    classes_given: bool
    csv_options: dict[str, str]
    locations: Sequence[str]  # as the user named them
    indexes: Sequence[Index]  # of the datasets that it is made of

    def opened(self, work: Work, target: Kind, spill: Spill) -> contextlib.AbstractContextManager[OpenInput]:
        """Without operations, its samples will be stored as `target`. It may use `spill` for as long as it is open."""

    def review(self, findings: Findings) -> None:
        """Refuses, by what reading all of it has shown."""


class FileInput:
    def __init__(self, source: Source, locations: Sequence[str], split: str = "") -> None:
        self._source = source
        self.name = f"The split {split} of {locations[0]}" if split else str(locations[0])
        self.locations: Sequence[str] = list(map(urls.normalize, locations))
        self.split = split
        self.source_format = source.format
        self.usual_format = FORMATS[source.format].output
        self.names: Sequence[str] = [file.name for file in source.files]
        self.entries: Sequence[Entry] = [file.entry for file in source.files]
        self.classes, self.classes_given = source.classes, source.classes_given
        self.csv_options = source.csv_options
        self.indexes: Sequence[Index] = source.indexes
        self.bytes = source.bytes
        listed = (entry for file in source.files for entry in file.entries)
        files = fingerprint([(os.fsencode(str(entry.url)), entry.size, entry.version) for entry in listed])
        self.identity: str | None = fingerprint([files, source.grouping]) if source.grouping else files

    @contextlib.contextmanager
    def opened(self, work: Work, target: Kind, spill: Spill) -> Iterator[OpenInput]:
        source, options, operations = self._source, work.options, work.recipe.operations
        if operations:  # The user's function may well read the files that a column names.
            source = dataclasses.replace(source, accept=source.accept | {"paths"})
        by_values = options.order_by or options.key_column not in (None, "__key__")
        reads_values = operations or work.recipe.splitter or work.recipe.ranker or by_values
        reading = ReadSettings(
            spill.storage,
            options.csv_options,
            scratch=spill.folder if not spill.is_remote and os.path.isdir(spill.folder) else None,
            references=source.format == target == "tar" and not reads_values,
        )
        target = KINDS[source.format] if operations else target
        parked: list[str] = []

        def waves(budget: Budget) -> Iterator[list[Task]]:
            # Finished tasks survive a kill, so they are kept short, and more so where operations make them slow.
            most = max(1, min(source.bytes // budget.tasks + 1, (1 if operations else 8) * budget.run_bytes))
            files = list(file_portions(source.files, None if options.skip_bad else surveyed, most))
            portions: Sequence[Portion] = files
            if operations:
                portions, found = with_large_ones_divided(files, 2 * most, stream, spill, work.engine, work.progress)
                parked.extend(each.piece.file for each in portions if isinstance(each, ParkedPortion))
                opened.findings.add(found)
            tasks = in_batches(portions, [each.size for each in portions], most)
            yield from _in_turns(tasks, surveyed, work)

        with open_stream(source, reading, target, options.skip_bad, work.engine, work.progress) as (stream, surveyed):
            opened = OpenInput(waves, stream, self._spill_estimate(reading, surveyed))
            opened.schema = surveyed.schema if surveyed and target == "table" else None
            problems = [
                each for each in (surveyed or source).findings.problems if each.code != "paths" or not operations
            ]
            opened.findings.add(Findings(problems=problems, ignored=source.findings.ignored))
            yield opened
        spill.remove(parked)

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


def _in_turns(tasks: list[Task], surveyed: Survey | None, work: Work) -> list[list[Task]]:
    """One wave, unless reading takes so much memory, as giant Parquet pages do, that fewer jobs must do it."""
    held = max((each.held_bytes for each in surveyed.descriptions if each), default=0) if surveyed else 0
    jobs = jobs_that_fit(work.memory, work.engine.jobs, held_bytes=held)
    if held < _GIANT_HELD_BYTES or jobs == work.engine.jobs or not work.memory_is_shared:
        return [tasks]
    return [tasks[first : first + jobs] for first in range(0, len(tasks), jobs)]
