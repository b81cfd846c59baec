"""Datasets to query, and a query's results as plain lists."""

from typing import get_args

import msgspec
import pyarrow as pa

from shardtool.core.doubts import Code
from shardtool.documents import codec
from shardtool.documents.index import Index
from shardtool.expressions import Expression, Queried, Query
from shardtool.formats.annotations import AnnotationWriter, annotation_of
from shardtool.planning.datasets import Inputs
from shardtool.sources.counts import CountFinder
from shardtool.sources.source import SourceChoices
from shardtool.storage import Storage
from tests.support.data import write_table


def queried(folder, number=0):
    storage, choices = Storage(), SourceChoices(accept=frozenset(get_args(Code)))
    located = Inputs(storage, choices, None, CountFinder(None, storage), "local", None).load([str(folder)], None)
    return Queried(located.dataset, located.root, number, folder.name)


def of_tables(folder, *tables, format="parquet", number=0):
    for part, table in enumerate(tables):
        write_table(folder / f"{part}.{format}", table)
    return queried(folder, number)


def with_columns_beside(source, folder, tables, as_origins=False):
    """`tables` has one for each shard."""
    files, tables = [], list(map(pa.table, tables))
    folder.mkdir(parents=True)
    for number, (table, shard) in enumerate(zip(tables, source.dataset.shards, strict=True)):
        with open(folder / f"{number:05}.annotation", "wb") as file:
            writer = AnnotationWriter(file.write, table.schema)
            writer.write(*table.to_batches())
            files.append(writer.finish(shard.hash))
    annotation = annotation_of(f"../{folder.name}", tables[0].schema, files)
    change = {"origins": annotation} if as_origins else {"annotations": [*source.dataset.annotations, annotation]}
    return Queried(msgspec.structs.replace(source.dataset, **change), source.root, source.number, source.name)


def annotate_index(folder, tables):
    """Annotate a dataset without reading its shards."""
    index = codec.decode((folder / "index.json").read_bytes(), Index, "index.json")
    source = Queried(index.dataset, str(folder), 0, folder.name)
    dataset = with_columns_beside(source, folder.with_name(f"{folder.name}-beside"), tables).dataset
    (folder / "index.json").write_bytes(codec.encode(msgspec.structs.replace(index, dataset=dataset)))


def query(sql, *datasets, kind="value"):
    return Query([Expression("--flag", sql, kind)], datasets, Storage())


def values(sql, *datasets, kind="value"):
    """Joining the shards' arrays also shows that they have one type."""
    return pa.concat_arrays([each.values[0] for each in query(sql, *datasets, kind=kind).results()]).to_pylist()
