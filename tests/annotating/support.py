from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import shardtool
from shardtool.documents import codec
from shardtool.documents.index import Index
from tests.support.data import make_source, read_shard


def dataset(folder, sizes=(25, 15), format="parquet", shards=4, **options):
    source = make_source(folder / "raw", sizes, format)
    shardtool.reshard(source, folder / "ds", world_size=1, shards=shards, jobs=1, **options)
    return folder / "ds"


def index_of(path):
    path = path / "index.json" if path.is_dir() else path
    return codec.decode(path.read_bytes(), Index, str(path)).dataset, path.parent


def annotations(path):
    """The annotations of all the samples as one table, by the reference reader of Parquet."""
    found, folder = index_of(path)
    columns = {}
    for each in found.annotations:
        files = sorted(Path(folder, found.root, each.folder).glob("*.annotation"))
        table = pa.concat_tables(pq.read_table(file, columns=each.columns) for file in files)
        columns |= {name: table[name] for name in each.columns}
    return pa.table(columns)


def samples(path):
    found, folder = index_of(path)
    own = [sample for shard in found.shards for sample in read_shard(folder / found.root / shard.path)]
    return [sample | added for sample, added in zip(own, annotations(path).to_pylist(), strict=True)]


def by_id(path, column):
    return {int(sample["id"]): sample[column] for sample in samples(path)}


def work_left(path):
    return [each for each in (path / "annotations/.work").rglob("*") if each.is_file()]
