"""Small datasets whose samples carry their own number."""

import io
import json
import os
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FORMATS = ("tar", "parquet", "arrow", "jsonl")
UNEVEN = (301, 7, 150, 96, 160, 285, 4)  # 1,003 samples


def write_tar(path, members, mode="w", format=tarfile.PAX_FORMAT):
    """`members` are (name, bytes) pairs."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def write_table(path, table, batch_rows=100):
    """As Parquet, Arrow or JSONL, by the path's extension."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(table)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=batch_rows)
    elif path.suffix == ".arrow":
        with pa.ipc.new_file(path, table.schema) as file:
            file.write_table(table, max_chunksize=batch_rows)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    return path


def text_of(number, width=0):
    return f"sample {number}".ljust(width + number % 7, ".")


def make_source(folder, sizes=UNEVEN, format="parquet", first=0, width=0):
    """One file for each size, numbered in order from `first`. Texts have about `width` bytes."""
    for part, size in enumerate(sizes):
        ids = range(first, first + size)
        first += size
        path = Path(folder) / f"part-{part}.{format}"
        if format == "tar":
            fields = (("id", str), ("txt", lambda n: text_of(n, width)))
            write_tar(path, [(f"{n:07d}.{name}", value(n).encode()) for n in ids for name, value in fields])
        else:
            texts = pa.array([text_of(n, width) for n in ids], pa.string())
            write_table(path, {"id": pa.array(ids, pa.int64()), "txt": texts})
    return Path(folder)


def id_of(sample):
    return int(sample["id"])


def ids_of(batches):
    return [list(map(id_of, batch)) for batch in batches]


def flat(lists):
    return [item for each in lists for item in each]


def files_in(folder):
    """Unlike a glob, it is not upset by a cache's readers, whose folders come and go."""
    return sorted(Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def fetchable_bytes(dataset):
    """Of a resharded dataset's shards and the files beside them."""
    return sum(path.stat().st_size for name in ("shards", "annotations") for path in files_in(Path(dataset, name)))


def contents(folder):
    """Every file below a folder, by relative path."""
    """Without the marks of a cache's readers."""
    names = (path.relative_to(folder) for path in files_in(folder) if path.is_file())
    return {str(name): Path(folder, name).read_bytes() for name in names if not {"cache", "users"} <= set(name.parts)}


def read_shard(path):
    """A shard's samples, by the format's reference reader."""
    path = Path(path)
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".arrow":
        return pa.ipc.open_file(path).read_all().to_pylist()
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_bytes().split(b"\n") if line]
    samples = []
    with tarfile.open(path) as archive:
        for member in archive:
            folder, slash, name = member.name.rpartition("/")
            stem, _, field = name.partition(".")
            if not samples or samples[-1]["__key__"] != folder + slash + stem:
                samples.append({"__key__": folder + slash + stem})
            assert field.lower() not in samples[-1]
            samples[-1][field.lower()] = archive.extractfile(member).read()
    return samples


def read_shards(dataset):
    return [read_shard(path) for path in sorted(Path(dataset, "shards").iterdir())]
