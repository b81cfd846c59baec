"""Making each shard's file of an annotation from the rows in the spill."""

import bisect
import functools
import itertools

import numpy as np
import pyarrow as pa

from shardtool.annotating.spill import PLACE, Piece, lost, size_of
from shardtool.annotating.target import Target
from shardtool.annotating.work import Work
from shardtool.core import arrays, urls
from shardtool.core.errors import BadInput
from shardtool.documents.codec import fingerprint
from shardtool.documents.dataset import Annotation
from shardtool.engines import Report
from shardtool.formats import parquet
from shardtool.formats.annotations import AnnotationFile, AnnotationWriter, annotation_of
from shardtool.formats.base import BATCH_BYTES
from shardtool.sources.listing import look_up

JOB_DIGITS = 16  # of the job's hash, with which the folder's name begins


def written(target: Target, work: Work, job: str, pieces: list[Piece], schema: pa.Schema) -> Annotation:
    """The files' folder is named by the job and by their content, so no file that a manifest names ever changes."""
    try:
        parquet.check_writable(schema)
    except BadInput as error:
        raise BadInput(error.fault, "Give it another type.") from None
    content = fingerprint([[piece.hash for piece in pieces], pa.__version__])
    folder = target.folder(job[:JOB_DIGITS] + content[JOB_DIGITS:])
    ranges, spill, receipts, starts = work.fitting_ranges(pieces), work.spill, work.receipts, target.starts
    firsts = [min(piece.least for piece in own) for own in ranges]
    urls_of_files = [urls.join(folder, Annotation.file_name(shard)) for shard in range(len(target.entries))]

    def range_at(place: int) -> int:
        return bisect.bisect_right(firsts, place) - 1

    def write_shards(shards: list[int], report: Report) -> list[AnnotationFile]:
        held: dict[int, tuple[pa.RecordBatch, pa.Array]] = {}

        def rows_between(number: int, start: int, stop: int) -> tuple[pa.RecordBatch, pa.Array]:
            """A range's rows, and which of them lie between those places, in order."""
            if number not in held:
                held.clear()
                rows = spill.load(ranges[number], schema.append(pa.field(PLACE, pa.int64())))
                held[number] = rows.drop_columns(PLACE), arrays.from_numpy(np.argsort(arrays.to_numpy(rows[PLACE])))
                report(size_of(ranges[number]))
            rows, order = held[number]
            return rows, order[max(0, start - firsts[number]) : stop - firsts[number]]

        def write(shard: int) -> AnnotationFile:
            start, stop, count = starts[shard], starts[shard + 1], 0
            with target.storage.create(urls_of_files[shard]) as sink:
                writer = AnnotationWriter(sink, schema)
                for number in range(range_at(start), range_at(stop - 1) + 1):
                    rows, order = rows_between(number, start, stop)
                    step = max(1, BATCH_BYTES * len(rows) // max(1, rows.nbytes))
                    for first in range(0, len(order), step):
                        writer.write(rows.take(order[first : first + step]))
                    count += len(order)
                    del rows
                if count != stop - start:
                    raise BadInput(f"{target.entries[shard].url} has {count:,} samples, unlike its entry in the index.")
                return writer.finish(target.dataset.shards[shard].hash)

        return [receipts.once([content, shard], AnnotationFile, functools.partial(write, shard)) for shard in shards]

    tasks = [list(own) for _, own in itertools.groupby(range(len(target.entries)), lambda n: range_at(starts[n]))]
    files = list(itertools.chain(*work.map("Writing", size_of(pieces), write_shards, tasks)))
    for url, entry, file in zip(urls_of_files, look_up(target.storage, urls_of_files), files, strict=True):
        if entry is None or entry.size != file.size:
            raise lost(url)
    target.storage.abort_uploads(folder, bool)
    return annotation_of(urls.reference(folder, target.root) or str(folder), schema, files)
