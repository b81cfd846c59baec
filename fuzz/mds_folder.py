"""An MDS folder is refused, or gives the samples that its index promises. The input is the index, 0, and a shard."""

import json
import os

import numpy as np

from fuzz import documents, tables
from shardtool.core import urls


def uint32(*numbers):
    return np.array(numbers, "<u4").tobytes()


def shard_of(columns, samples, name="a.mds"):
    """An entry for an index, and the shard. `columns` gives each an encoding and a size, and samples are encoded."""
    encodings, sizes = map(list, zip(*columns.values(), strict=True))
    entry = {"column_names": list(columns), "column_encodings": encodings, "column_sizes": sizes}
    entry |= {"format": "mds", "version": 2, "compression": None}
    settings = json.dumps(entry).encode()
    records = [
        uint32(*(len(cell) for cell, size in zip(cells, sizes, strict=True) if not size)) + b"".join(cells)
        for cells in samples
    ]
    offsets = np.cumsum([4 * (len(samples) + 2) + len(settings), *map(len, records)])
    data = uint32(len(samples), *offsets) + settings + b"".join(records)
    raw = {"basename": name, "bytes": len(data), "hashes": {}}
    return entry | {"samples": len(samples), "raw_data": raw, "zip_data": None}, data


def index_of(*entries):
    return json.dumps({"shards": entries, "version": 2}).encode()


def seeds():
    pixels = uint32(2, 1, 1) + b"L12"
    for cells in (
        {("int", 8): bytes(8), ("str", None): "é".encode(), ("pkl", None): b"N."},
        {("ndarray", None): b"\x11\x08\2\1abcd", ("ndarray:uint8", None): b"\4\3abc", ("ndarray:int8:1,2", 2): b"ab"},
        {("pil", None): pixels, ("list[pil]", None): uint32(0, 1, len(pixels)) + pixels},
        {("str_int", None): b"-12", ("str_float", None): b"1e9", ("jpeg_array", None): uint32(2, 1, 2) + b"abc"},
    ):
        entry, data = shard_of({column[0]: column for column in cells}, [list(cells.values())] * 3)
        yield index_of(entry) + b"\0" + data


def mutate(data, seed):
    index, zero, shard = data.partition(b"\0")
    changed = documents.mutate(index, seed) if seed % 3 == 0 else None
    return changed and changed + zero + shard


def check(data):
    index, _, shard = data.partition(b"\0")
    with tables.written({"index.json": index, "a.mds": shard}) as entries:
        for file in tables.described("mds", "index.json", entries) or ():
            assert all(urls.contains(os.path.dirname(entries["a.mds"].url), each.url) for each in file.entries)
            if file.details and (table := tables.read_or_none(file)) is not None:
                assert len(table) == file.details.samples
