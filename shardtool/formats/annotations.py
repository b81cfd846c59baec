"""Writing one shard's file of an annotation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardtool.core.samples import ROW
from shardtool.documents.dataset import Annotation
from shardtool.formats import parquet
from shardtool.formats.base import Findings, ShardSchema, Write
from shardtool.formats.tables.schemas import encode_schema
from shardtool.storage.backend import Bytes

SHARD_HASH_KEY = b"shardtool.shard"  # in the file's Parquet metadata


class AnnotationFile(NamedTuple):
    hash: str
    size: int
    staged_size: int


class AnnotationWriter(parquet.Writer):
    """It takes batches of `plain(schema)`. The bytes do not depend on how the rows were batched."""

    def __init__(self, write: Write, schema: pa.Schema) -> None:
        self._digest, self._size = xxhash.xxh3_128(), 0

        def hashing_write(data: Bytes) -> None:
            self._digest.update(data)
            self._size += memoryview(data).nbytes
            write(data)

        super().__init__(hashing_write, ShardSchema(schema, {}, frozenset()), Findings())

    def _encodings(self, short: list[str], repeating: list[str]) -> dict[str, Any]:
        """Row numbers hardly repeat, so a dictionary of them would more than double the time that origins take."""
        rows = {path: "DELTA_BINARY_PACKED" for path in short if path.partition(".list.")[0] == ROW}
        others = [path for path in repeating if path not in rows]
        encodings = {"use_dictionary": others, "column_encoding": rows or None, "write_statistics": False}
        return encodings | {"write_page_checksum": True}  # Whoever reads one column cannot check the file's hash.

    def finish(self, shard_hash: str) -> AnnotationFile:
        self._flush()
        self._file = self._file or pq.ParquetWriter(self._output, self._schema)  # A raw shard may have no rows.
        self._file.add_key_value_metadata({SHARD_HASH_KEY: shard_hash})
        staged_size = self.close()
        return AnnotationFile(self._digest.hexdigest(), self._size, staged_size)


def annotation_of(folder: str, schema: pa.Schema, files: Sequence[AnnotationFile]) -> Annotation:
    hashes, sizes, staged_sizes = map(list, zip(*files, strict=True))
    return Annotation(
        folder=folder,
        schema=encode_schema(schema),
        columns=schema.names,
        hashes=hashes,
        sizes=sizes,
        staged_sizes=staged_sizes,
    )
