"""The two kinds of input, files and Python iterables, behind one method."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from shardtool.core import urls
from shardtool.core.progress import ProgressCallback
from shardtool.documents.codec import fingerprint
from shardtool.engines import Engine
from shardtool.formats import FORMATS, KINDS
from shardtool.formats.base import Findings, Reading
from shardtool.resharding.budget import Budget
from shardtool.resharding.options import Options
from shardtool.resharding.scatter import Scattered, Scattering, scatter
from shardtool.resharding.spill import Spill
from shardtool.sources.keys import KeySet
from shardtool.sources.source import Source
from shardtool.sources.stream import open_stream
from shardtool.sources.survey import Survey
from shardtool.storage import Entry

_TYPICAL_COMPRESSION = 4
_REFERENCE_SHARE = 12  # a reference takes about 80 bytes, and a tar sample at least 1,024


@dataclass(frozen=True)
class Setting:
    """What reading needs besides the input."""

    options: Options
    wanted_keys: KeySet | None
    spill: Spill
    engine: Engine
    memory: int
    memory_is_shared: bool
    progress: ProgressCallback | None

    def scattering(self, data_bytes: int | None) -> tuple[Scattering, Budget]:
        jobs = self.engine.jobs
        budget = Budget.of(
            self.memory, jobs if self.memory_is_shared else 1, jobs, not urls.is_local(self.spill.folder), data_bytes
        )
        fan_out = budget.fan_out(data_bytes) if self.options.shuffle else 1
        return Scattering(self.options, self.wanted_keys, self.spill, budget.run_bytes, fan_out), budget


@dataclass
class Intake:
    """An input, once it has been read."""

    parts: list[Scattered]
    budget: Budget
    schema: pa.Schema | None = None  # as declared, with dictionaries and metadata
    findings: Findings = field(default_factory=Findings)
    content: str = ""  # a hash of samples that no listing identifies


class FileInput:
    def __init__(self, source: Source, name: str, format_name: str | None, split: str = "") -> None:
        self.source = source
        self.name = f"The split {split} of {name}" if split else str(name)
        self.split = split
        self.source_format = source.format
        self.format = format_name or FORMATS[source.format].output
        self.names = [file.name for file in source.files]
        self.entries = [file.entry for file in source.files]
        self.classes = source.classes
        self.bytes = source.bytes
        listed = (entry for file in source.files for entry in file.entries)
        files = fingerprint([(os.fsencode(str(entry.url)), entry.size, entry.version) for entry in listed])
        self.identity: str | None = fingerprint([files, source.grouping]) if source.grouping else files

    def read(self, setting: Setting) -> Intake:
        spill, options = setting.spill, setting.options
        reading = Reading(
            spill.storage,
            options.csv_options,
            scratch=spill.folder if urls.is_local(spill.folder) and os.path.isdir(spill.folder) else None,
            references=self.source_format == self.format == "tar"
            and not (options.key_column not in (None, "__key__") or options.order_by),
        )
        target, engine, progress = KINDS[self.format], setting.engine, setting.progress
        with open_stream(self.source, reading, target, options.skip_bad, engine, progress) as (stream, surveyed):
            schema = surveyed.schema if surveyed and target == "table" else None
            check_writable(self.format, schema)
            job, budget = setting.scattering(self._spill_estimate(reading, surveyed))
            parts = scatter(job, stream, self.source.files, surveyed, budget, engine, progress)
        findings = Findings(problems=(surveyed or self.source).findings.problems, ignored=self.source.findings.ignored)
        return Intake(parts, budget, schema, findings)

    def _spill_estimate(self, reading: Reading, surveyed: Survey | None) -> int:
        if surveyed:
            return sum(each.staged_bytes + 32 * each.rows for each in surveyed.descriptions if each)
        return sum(
            file.entry.size // _REFERENCE_SHARE
            if reading.references and file.entry.is_on_disk and not file.compression
            else file.entry.size * (_TYPICAL_COMPRESSION if file.compression else 1)
            for file in self.source.files
        )


class IterableInput:
    source_format = "python"
    identity = None
    split = ""
    bytes = 0

    def __init__(self, samples: Iterable[Any], format_name: str | None) -> None:
        self._samples = samples
        self.name = "The Python source"
        self.format = format_name or "parquet"
        self.names = ["the Python source"]
        self.entries: list[Entry] = []
        self.classes: list[str] = []

    def read(self, setting: Setting) -> Intake:
        from shardtool.resharding.iterables import scatter_iterable

        job, budget = setting.scattering(None)
        part, schema, content = scatter_iterable(job, self._samples, KINDS[self.format], setting.progress)
        return Intake([part], budget, schema if KINDS[self.format] == "table" else None, content=content)


Input = FileInput | IterableInput


def check_writable(format_name: str, schema: pa.Schema | None) -> None:
    if format_name == "parquet" and schema is not None:
        from shardtool.formats import parquet

        parquet.check_writable(schema)
