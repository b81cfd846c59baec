"""A dataset to select from, and a whole job's reading of a plan."""

import itertools

import numpy as np

import shardtool
from tests.support.data import ids_of, write_table

SAMPLES = 1000


def scored(folder, samples=SAMPLES, first=0, shards=8):
    """A sample's `score` is its id's last two digits as a fraction, and its `cls` is its id modulo 7."""
    ids = np.arange(first, first + samples)
    write_table(folder / "raw/a.parquet", {"id": ids, "score": ids % 100 / 100, "cls": ids % 7})
    return shardtool.reshard(folder / "raw", folder / "scored", world_size=1, shards=shards, jobs=1).dataset


def readers_of(path, folder, state=None, batch_size=8, **options):
    nodes = shardtool.Reader(path, local=folder, batch_size=1).manifest.nodes
    readers = []
    for number, node in enumerate(nodes):
        place = {"node": number, "ranks_per_node": node.ranks, "batch_size": batch_size, **options}
        has_cache = shardtool.Reader(path, local=folder, **place).manifest.cache
        local = (
            folder / f"cache-{number}" if has_cache else shardtool.stage(path, to=folder / "local", node=number).folder
        )
        readers += [shardtool.Reader(path, local=local, local_rank=rank, **place) for rank in range(node.ranks)]
    for reader in readers if state else ():
        reader.load_state_dict(state)
    return readers


def ids_read(path, folder, state=None, steps=None, **options):
    """Each rank's batches from that state on, and the state after them."""
    readers = readers_of(path, folder, state, **options)
    read = [ids_of(itertools.islice(reader, steps)) for reader in readers]
    return read, readers[0].state_dict()
