"""Giving a small dataset an annotation whose files are just as a test wants them."""

from pathlib import Path

import pyarrow as pa
from msgspec.structs import replace

from shardtool.documents import codec
from shardtool.documents.index import Index
from shardtool.formats.annotations import AnnotationWriter, annotation_of
from tests.support.data import read_shard


def add_annotation(dataset, values_of):
    """`values_of` gives the new columns of a sample. Returns the folder of the files."""
    path = Path(dataset, "index.json")
    index = codec.decode(path.read_bytes(), Index, str(path))
    own = index.dataset
    rows = [list(map(values_of, read_shard(Path(dataset, shard.path)))) for shard in own.shards]
    schema = pa.Table.from_pylist([row for each in rows for row in each]).schema
    folder, files = f"annotations/{codec.fingerprint([str(schema), repr(rows)])}", []
    Path(dataset, folder).mkdir(parents=True)
    for number, shard in enumerate(own.shards):
        with Path(dataset, folder, f"{number:05}.annotation").open("wb") as file:
            writer = AnnotationWriter(file.write, schema)
            writer.write(pa.RecordBatch.from_pylist(rows[number], schema))
            files.append(writer.finish(shard.hash))
    annotations = [*own.annotations, annotation_of(folder, schema, files)]
    path.write_bytes(codec.encode(replace(index, dataset=replace(own, annotations=annotations))))
    return Path(dataset, folder)
