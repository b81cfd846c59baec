"""Counting a source's samples: all of them, or those at the starts of a few files, from which the rest is estimated."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardtool.core import urls
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.engines import in_threads, open_engine
from shardtool.formats import FORMATS, format_named
from shardtool.formats.base import DataFile, Description, Findings, Problem, ReadSettings
from shardtool.formats.media import MEDIA
from shardtool.formats.opening import OpenFile
from shardtool.formats.partial import LEAST_READ
from shardtool.formats.tar.headers import BLOCK
from shardtool.inspection.heads import Head
from shardtool.inspection.results import Coverage, PublishedCounts
from shardtool.sources.counts import Counts
from shardtool.sources.label_samples import may_hold_label, pool_size, sampled_rows, with_label_counts, with_labels
from shardtool.sources.listing import MANY_FILES
from shardtool.sources.sniffing import sniff
from shardtool.sources.source import LOOSE, Source
from shardtool.sources.survey import Describe, Outcome, Survey, combined, default_jobs, outcome_of, survey
from shardtool.storage import Storage

_LARGE_BYTES = 32 * 2**20  # So much is read at most, and less is read whole.
_LEAST_SAVING = 20  # About one byte in so many is read at most.
_SPREAD = 16  # files
_SUSPECTS = 4  # further files, whose size or first bytes are wrong
_WRONG_LISTED = 3
_TELLING_SAMPLES, _TELLING_FACTOR = 20, 3  # With these, the start of a file speaks against its published count.


@dataclass
class Tally:
    """What is known of a source's samples."""

    opened: Source  # with only the files that were opened, which `survey` describes
    survey: Survey
    shards: list[tuple[int, int]]  # the samples and bytes of every file, as the user sees files
    coverage: Coverage | None = None  # None if everything was read
    estimated: list[str] = field(default_factory=list)
    published: PublishedCounts | None = None

    @property
    def rows(self) -> int:
        return sum(rows for rows, _ in self.shards)

    def scaled(self, count: int) -> int:
        """A number among the samples that were read, as one among all."""
        return round(count * self.rows / max(1, self.survey.rows)) if self.coverage else count


def _is_large(sizes: Sequence[int]) -> bool:
    """Whether remote files of these sizes are too many or too large to be read for a first look."""
    return len(sizes) > MANY_FILES or sum(sizes) > _LARGE_BYTES


@dataclass(frozen=True)
class Counting:
    reading: ReadSettings
    engine: str
    jobs: int | None
    progress: ProgressCallback | None
    counts: Counts
    earlier: Mapping[str, bytes] | None  # the scans of a saved index, if one is to be saved

    def tally(self, source: Source) -> Tally:
        remote = [file.entry.size for file in source.files if not urls.is_local(file.entry.url)]
        if _is_large(remote) and source.format in ("tar", "jsonl") and not self.reading.thorough:
            return self._estimated(source)
        if any(file.head_hash is None for file in source.files):  # It is a small split of a large source.
            files = in_threads(functools.partial(identified, self.reading.storage), source.files)
            source = dataclasses.replace(source, files=files)
        describe = format_named(source.format).describe
        describe = with_label_counts if source.format in ("parquet", "arrow", "csv") else describe
        if FORMATS[source.format].is_stageable and not self.reading.thorough:
            names = {source.files[number].name for number in _spread(source.files)}
            describe = functools.partial(_with_some_labels, describe, names)
        unread = sum(file.entry.size for file in source.files if file.name not in (self.earlier or ()))
        places = [file.entry.url for file in source.files]
        jobs = default_jobs(self.jobs, unread, places) if self.engine == "local" else self.jobs
        with open_engine(self.engine, jobs) as running:
            surveyed = survey(source, self.reading, running, self.progress, describe, self.earlier)
        published = self._checked(source, source, surveyed, [1.0] * len(source.files))
        return Tally(source, surveyed, _shards_of(source, surveyed), published=published)

    def _estimated(self, source: Source) -> Tally:
        weights = _spread(source.files)
        budget = max(LEAST_READ, min(_LARGE_BYTES, source.bytes // _LEAST_SAVING) // len(weights))
        suspects = [number for number, file in enumerate(source.files) if _is_suspect(file)][:_SUSPECTS]
        heads = {number: Head(budget, pool_size(1) // len(weights)) for number in sorted({*weights, *suspects})}
        meter = Meter(self.progress, "Sampling", None)

        def read(number: int) -> tuple[DataFile, Outcome]:
            file = identified(self.reading.storage, source.files[number])
            outcome = outcome_of(file, self.reading, heads[number].describe)
            meter.advance(heads[number].fetched)
            return file, outcome

        files, outcomes = zip(*in_threads(read, heads), strict=True)
        meter.finish()
        opened = dataclasses.replace(source, files=list(files))
        surveyed = combined(opened, self.reading, outcomes)
        surveyed.findings.problems += _scattering(opened, surveyed)

        counts = (self.counts.of_tars.get(file.entry.url) for file in source.files)
        known = {number: count.samples for number, count in enumerate(counts) if count}
        density = weight = 0.0  # Each file speaks for as many bytes of the source as led to its choice.
        for (number, head), file, each in zip(heads.items(), files, surveyed.descriptions, strict=True):
            if each and head.is_whole:
                known[number] = each.rows
            if each and file.entry.size and number in weights:
                density += weights[number] * each.rows / (head.share * file.entry.size)
                weight += weights[number]
        sizes = [file.entry.size for file in source.files]
        shards = [(known.get(n, round(size * density / (weight or 1))), size) for n, size in enumerate(sizes)]
        published = self._checked(source, opened, surveyed, [head.share for head in heads.values()])
        if (whole := sum(head.is_whole for head in heads.values())) == len(shards):
            return Tally(opened, surveyed, shards, published=published)
        coverage = Coverage(len(files), whole, surveyed.rows, sum(head.fetched for head in heads.values()))
        estimated = ["samples", "shard_samples", "steps"] * (len(known) < len(shards)) + ["fields", "class_samples"]
        return Tally(opened, surveyed, shards, coverage, estimated, published)

    def _checked(
        self, source: Source, opened: Source, surveyed: Survey, shares: Sequence[float]
    ) -> PublishedCounts | None:
        """Compare the published counts with the files, of which those `shares` were read. Adds the problems."""
        counts = [count for file in source.files if (count := self.counts.of_tars.get(file.entry.url))]
        checked, wrong = 0, []
        for file, each, share in zip(opened.files, surveyed.descriptions, shares, strict=True):
            if not (each and (count := self.counts.of_tars.get(file.entry.url))):
                continue
            checked += share == 1
            said, expected = f"but {count.origin} says {count.samples:,}.", each.rows / share
            if share == 1 and each.rows != count.samples:
                wrong.append((file.name, f"It has {each.rows:,} samples, {said}"))
            elif each.rows >= _TELLING_SAMPLES and not 1 / _TELLING_FACTOR < expected / count.samples < _TELLING_FACTOR:
                wrong.append((file.name, f"By its start it has about {expected:,.0f} samples, {said}"))
        remedy = f"`plan` needs the right counts, or --counts none. Wrong counts found: {len(wrong):,}."
        surveyed.findings.problems += [Problem.note(*each, remedy, "invalid") for each in wrong[:_WRONG_LISTED]]
        origins = list(dict.fromkeys(count.origin for count in counts))
        return PublishedCounts(origins, len(counts), checked, len(wrong)) if counts else None


def _spread(files: Sequence[DataFile]) -> dict[int, int]:
    """A few files from all over, each with a weight. A larger one is more likely to be chosen, and the first always."""
    ends = np.cumsum([file.entry.size for file in files])
    if len(files) <= _SPREAD or ends[-1] < _SPREAD:
        return {number: file.entry.size for number, file in enumerate(files[:_SPREAD])}
    return {0: 0, **Counter(ends.searchsorted(sampled_rows(int(ends[-1]), _SPREAD), side="right").tolist())}


def _is_suspect(file: DataFile) -> bool:
    is_plain_tar = file.format == "tar" and not file.compression
    return bool(file.fault) or (is_plain_tar and (file.entry.size % BLOCK > 0 or not file.entry.size))


def identified(storage: Storage, file: DataFile) -> DataFile:
    """The file as it is, if its format was only assumed."""
    if file.head_hash is not None:
        return file
    found = sniff(storage, file.entry)
    fault = found.fault or ("" if found.format == file.format else f"it is not {FORMATS[file.format].title}")
    return dataclasses.replace(file, compression=found.compression, fault=fault, head_hash=found.head_hash)


def _with_some_labels(describe: Describe, names: Collection[str], source: OpenFile, findings: Findings) -> Description:
    """The labels of a few files tell whether the data is sorted. Taking them reads a file a second time."""
    description = describe(source, findings)
    if source.file.name in names and (description.schema is not None or any(map(may_hold_label, findings.fields))):
        return with_labels(lambda *_: description, pool_size(1) // len(names), source, findings)
    return description


def _scattering(opened: Source, surveyed: Survey) -> Iterator[Problem]:
    """Plain `tar cf` puts a sample's files anywhere, so the start of a tar holds only a part of each sample."""
    fields = surveyed.findings.fields
    is_apart = sum(each.samples for each in fields.values()) < 1.2 * surveyed.rows
    sorts = {MEDIA.get(name, name) for name, each in fields.items() if each.samples > 0.2 * surveyed.rows}
    if opened.format == "tar" and is_apart and len(sorts) > 1:
        message = "The files of a sample seem to lie apart, so the estimate may count each of them as a sample."
        yield Problem.note(opened.files[0].name, message, "--full counts them exactly.")


def _shards_of(source: Source, surveyed: Survey) -> list[tuple[int, int]]:
    if source.format == LOOSE:  # Each sample counts as a file.
        sizes = [sum(entry.size for _, entry in sample.files) for file in source.files for sample in file.loose]
        return [(int(number < surveyed.rows), size) for number, size in enumerate(sizes)]
    shards: dict[str, tuple[int, int]] = {}  # A table with media is read in bundles, which share its name.
    for file, description in zip(source.files, surveyed.descriptions, strict=True):
        rows, size = shards.get(file.name, (0, 0))
        shards[file.name] = rows + (description.rows if description else 0), size + file.entry.size
    return list(shards.values())
