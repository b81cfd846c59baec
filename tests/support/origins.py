"""What lies beside a dataset's shards, read with pyarrow alone."""

import json
from pathlib import Path

import pyarrow.parquet as pq

from tests.support.data import read_shard


def with_beside(dataset):
    """Each sample of the shards, with its origin and its annotations."""
    described, samples = json.loads(Path(dataset, "index.json").read_text())["dataset"], []
    for number, shard in enumerate(described["shards"]):
        own = read_shard(Path(dataset, shard["path"]))
        for side in [described["origins"], *described.get("annotations", ())]:
            file = pq.ParquetFile(Path(dataset, side["folder"], f"{number:05}.annotation"))
            assert file.metadata.metadata[b"shardtool.shard"].decode() == shard["hash"]
            assert not any(name in sample for name in side["columns"] for sample in own)
            own = [sample | row for sample, row in zip(own, file.read(side["columns"]).to_pylist(), strict=True)]
        samples += own
    return samples
