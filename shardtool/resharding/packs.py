"""The phase that --pack adds: join neighbours among the shuffled documents into rows, and spill those anew."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.samples import INPUT_IDS
from shardtool.engines import Report
from shardtool.operations.fast_encoding import encoder_for
from shardtool.operations.packing import Pack
from shardtool.resharding import ordering
from shardtool.resharding.buckets import Sorter, Stretch, files_of, starts_of
from shardtool.resharding.origins import of_packs, origins_of
from shardtool.resharding.runs import joined
from shardtool.resharding.scatter import Scatterer, ScatterJob, ScatterResult
from shardtool.resharding.spill import Bucket, size_of
from shardtool.resharding.work import Work
from shardtool.sources.samples import ORIGINS, Samples

# The documents that are packed together. They decide the packs, so they may not depend on --memory or --jobs.
_WINDOW_TOKENS = 2**22
_LEAST_WINDOW_ROWS = 128  # Only a window's last row is left half empty.


def _window_tokens(pack: Pack) -> int:
    return max(_WINDOW_TOKENS, _LEAST_WINDOW_ROWS * pack.length)


def pack_documents(
    sorter: Sorter,
    buckets: list[Bucket],
    sections: Sequence[int],
    tokens: int,
    paths: pa.Array,
    job: ScatterJob,
    work: Work,
) -> list[ScatterResult]:
    """No pack joins documents of two `sections`, which are the counts of each rank's documents or of all."""
    pack = work.recipe.pack
    assert pack
    per_window = max(1, _window_tokens(pack) * sum(sections) // tokens)
    edges = [0]
    for count in filter(None, sections):
        windows = -(-count // per_window)
        edges += [edges[-1] + count * number // windows for number in range(1, windows + 1)]
    starts = starts_of(buckets)
    # A task reads whole buckets, so it takes enough windows to be worth the two that it shares with its neighbours.
    per_task = max(1, min(4 * len(edges) // len(buckets), len(edges) // sorter.budget.tasks))
    stretches = (Stretch.of(buckets, starts, edges[n : n + per_task + 1]) for n in range(0, len(edges) - 1, per_task))
    tasks = {job.name_of(["pack", each]): each for each in stretches}
    run, size = functools.partial(_pack, sorter, job, pack, paths), sum(map(size_of, buckets))
    results = work.map_once("Packing", size, run, tasks, job.spill, ScatterResult)
    job.spill.remove(files_of(buckets))
    return results


def _pack(
    sorter: Sorter, job: ScatterJob, pack: Pack, paths: pa.Array, name: str, task: Stretch, report: Report
) -> ScatterResult:
    encoder_for.cache_clear()  # All texts have been encoded, and packing needs the memory more.
    scatterer, start = Scatterer(job, name), task.edges[0]
    for section in sorter.sections(task):
        for documents in _windows(section, sorter.schema, 2 * _window_tokens(pack)):
            rank = documents[ordering.RANK][0].as_py() if ordering.RANK in documents.schema.names else None
            # A pack is numbered like a document of its window. There are never more packs than documents.
            position, start = start, start + len(documents)
            known = origins_of(documents, paths)
            for batch, members, bounds in pack.packs(documents):
                packs = Samples.at("The packs", 0, position, batch, "table")
                packs = packs.beside_with(ORIGINS, of_packs(known, members, bounds))
                scatterer.add(packs, None if rank is None else np.full(len(batch), rank))
                position += len(batch)
            report(documents.nbytes)
    return scatterer.finish()


def _windows(section: Iterator[pa.RecordBatch], schema: pa.Schema, most_tokens: int) -> Iterator[pa.RecordBatch]:
    """One window, or several where unshuffled documents are much longer than the average."""
    held, tokens = list[pa.RecordBatch](), 0
    for batch in section:
        while len(batch):
            totals = tokens + np.cumsum(np.diff(arrays.value_offsets(batch[INPUT_IDS])))
            count = min(len(batch), int(totals.searchsorted(most_tokens)) + 1)
            held.append(batch[:count])
            batch, tokens = batch[count:], int(totals[count - 1])
            if tokens >= most_tokens:
                yield joined(held, schema)
                tokens = 0
    if held:
        yield joined(held, schema)
