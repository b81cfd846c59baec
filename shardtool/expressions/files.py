"""Opening shards and annotations, so that one that has changed gives no results."""

import contextlib
from collections.abc import Collection, Iterator

import pyarrow as pa

from shardtool.core import urls
from shardtool.core.checksums import file_checksum
from shardtool.core.errors import BadInput
from shardtool.documents.dataset import Annotation, Dataset, Shard
from shardtool.expressions.syntax import Path
from shardtool.formats import parquet
from shardtool.formats.base import DataFile, ReadSettings
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables.casting import conform
from shardtool.sources.sniffing import shard_file
from shardtool.storage import Storage

# A file is read whole, so that its hash can be checked, if it is this small or if a quarter of it is wanted anyway.
_SMALL_SHARD, _SMALL_ANNOTATION = 2**16, 2**23


@contextlib.contextmanager
def open_shard(
    reading: ReadSettings, root: str, dataset: Dataset, shard: Shard, paths: Collection[Path]
) -> Iterator[OpenFile]:
    """`paths` are those that will be read."""
    file = shard_file(reading.storage, dataset, shard, reading.storage.entry(urls.join(root, shard.path)))
    is_ranged = file.format == "parquet" and not file.compression and shard.bytes > _SMALL_SHARD
    with OpenFile(file, reading) as source:
        _check(source, shard.bytes, shard.checksum, paths if is_ranged else ())
        yield source


def read_beside(storage: Storage, root: str, annotation: Annotation, shard: int, schema: pa.Schema) -> pa.RecordBatch:
    """Some columns of one shard's annotation."""
    url, size = urls.join(annotation.located(root), annotation.file_name(shard)), annotation.sizes[shard]
    paths = [(name,) for name in schema.names]
    with OpenFile(DataFile(storage.entry(url), "parquet"), ReadSettings(storage)) as source:
        _check(source, size, annotation.hashes[shard], paths if size > _SMALL_ANNOTATION else ())
        return pa.concat_batches([conform(batch, schema, url) for batch in parquet.column_batches(source, paths)])


def changed(url: str, what: str) -> BadInput:
    return BadInput(
        f"{url} has changed or been damaged since it was recorded: {what} differs. Restore it, or write its dataset or "
        "index again."
    )


def _check(source: OpenFile, size: int, expected: str, paths: Collection[Path]) -> None:
    """Compare a file with what was recorded of it. `paths` are given if those columns may be read alone."""
    if source.file.entry.size != size:
        raise changed(source.file.name, "its size")
    is_read_whole = not paths or 4 * parquet.column_bytes(source, paths) >= size
    if expected and is_read_whole and file_checksum(source.packed().fileno()) != expected:
        raise changed(source.file.name, "its checksum")
