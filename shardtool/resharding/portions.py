"""The parts of an input that workers read by themselves."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec
import numpy as np
import pyarrow as pa

from shardtool.core import arrays, urls
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.documents.codec import fingerprint
from shardtool.engines import Engine, Report
from shardtool.formats import FORMATS
from shardtool.formats.base import BATCH_BYTES, DataFile, Findings
from shardtool.formats.tables.casting import Categories
from shardtool.resharding import ordering
from shardtool.resharding.spill import Piece, Spill, joined
from shardtool.sources.samples import Samples
from shardtool.sources.stream import Stream
from shardtool.sources.survey import Survey, in_batches


class Portion(Protocol):
    @property
    def size(self) -> int:
        """Its share of the input's bytes."""

    @property
    def key(self) -> object:
        """What a rerun knows it by."""

    def samples(
        self, stream: Stream | None, found: Findings, categories: Categories, report: Report
    ) -> Iterator[Samples]:
        """`stream` is the input's. It comes apart, since it is sent to each worker only once."""


@dataclass(frozen=True)
class FilePortion:
    number: int
    file: DataFile
    size: int

    @property
    def key(self) -> object:
        return self.number, self.file.first_row, str(self.file.row_groups)

    def samples(
        self, stream: Stream | None, found: Findings, categories: Categories, report: Report
    ) -> Iterator[Samples]:
        assert stream
        yield from stream.samples(self.file, self.number, found, categories, report)
        report(0 if self.file.row_groups is None else self.size)


def file_portions(files: Sequence[DataFile], surveyed: Survey | None, target: int) -> Iterator[FilePortion]:
    """Several workers can share a large file that has parts, such as Parquet's row groups."""
    for number, file in enumerate(files):
        description = surveyed.descriptions[number] if surveyed else None
        is_seekable = not file.is_packed and (urls.is_local(file.entry.url) or FORMATS[file.format].is_ranged)
        whole = not is_seekable or file.hash or file.entry.size <= target
        if whole or not description or not description.row_groups or not description.rows:
            yield FilePortion(number, file, file.entry.size)
            continue
        shares = [rows * file.entry.size // description.rows for rows, _ in description.row_groups]
        first_row = 0
        for groups in in_batches(range(len(shares)), shares, target):
            part = dataclasses.replace(file, row_groups=range(groups[0], groups[-1] + 1), first_row=first_row)
            yield FilePortion(number, part, sum(shares[group] for group in groups))
            first_row += sum(description.row_groups[group][0] for group in groups)


@dataclass(frozen=True)
class ParkedPortion:
    """Samples of a large file that wait in the spill as they were read."""

    spill: Spill
    piece: Piece
    name: str
    size: int

    @property
    def key(self) -> object:
        return self.piece.file

    def samples(
        self, stream: Stream | None, found: Findings, categories: Categories, report: Report
    ) -> Iterator[Samples]:
        assert stream
        batch, origin = self.spill.read_piece(self.piece).drop_columns([ordering.HASH]), np.int64(self.piece.least_hash)
        source, row = int(ordering.source_of(origin)), int(ordering.row_of(origin))
        for part in arrays.slices_by_size(arrays.row_sizes(batch), BATCH_BYTES):
            yield Samples.at(self.name, source, row + part.start, batch[part], stream.kind)
            report(self.size * (part.stop - part.start) // len(batch))


class _Parked(msgspec.Struct):
    pieces: list[Piece]
    findings: Findings


def with_large_ones_divided(
    portions: list[FilePortion],
    most: int,
    stream: Stream,
    spill: Spill,
    engine: Engine,
    progress: ProgressCallback | None,
) -> tuple[list[Portion], Findings]:
    """A file can be read only by one worker, but operations are much slower than reading. So its samples are dealt out.

    That also lets a killed run carry on within the file. The findings are those of the files that were divided.
    """
    large = [each for each in portions if each.size > most]
    findings, parts = Findings(), {}
    if large:
        meter = Meter(progress, "Dividing large files", sum(each.size for each in large))
        results = engine.map(_park, (stream, spill, most, spill.finished()), large, meter.advance)
        meter.finish()
        for portion, parked in zip(large, results, strict=True):
            findings.add(parked.findings)
            rows = sum(piece.rows for piece in parked.pieces)
            parts[portion.key] = [
                ParkedPortion(spill, piece, portion.file.name, portion.size * piece.rows // rows)
                for piece in parked.pieces
            ]
    return [part for portion in portions for part in parts.get(portion.key, [portion])], findings


def _park(context: tuple[Stream, Spill, int, frozenset[str]], portion: FilePortion, report: Report) -> _Parked:
    stream, spill, most, finished = context
    name = fingerprint(["park", most, portion.key])

    def work() -> _Parked:
        parked, held = _Parked([], Findings()), list[pa.RecordBatch]()
        held_bytes = 0

        def flush() -> None:
            if held:
                batch = joined(held, held[0].schema)
                parked.pieces += spill.write(f"{name}-{len(parked.pieces)}", batch, [np.arange(len(batch))])

        for samples in portion.samples(stream, parked.findings, Categories(), report):
            assert isinstance(samples.data, pa.RecordBatch)
            tagged = samples.data.append_column(ordering.HASH, arrays.from_numpy(samples.origins))
            sizes = arrays.row_sizes(tagged)
            for part in arrays.slices_by_size(sizes, max(1, most // 2)):
                held.append(tagged[part])
                if (held_bytes := held_bytes + int(sizes[part].sum())) >= most // 2:
                    flush()
                    held_bytes = 0
        flush()
        return parked

    return spill.once(name, name in finished, _Parked, work)
