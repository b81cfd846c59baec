"""Datasets of sequences: each row has its own number, its user and its time within that user's sequence."""

import random

import pyarrow as pa

from tests.support.data import write_table, write_tar

_SCHEMA = pa.schema([("id", pa.int64()), ("user", pa.int64()), ("time", pa.int64()), ("txt", pa.string())])


def write_series(folder, sizes, format, *, mixed=True, width=1):
    """User n has `sizes[n]` rows: `mixed` over three files, or else in order in a file of their own."""
    places = [(user, time) for user, size in enumerate(sizes) for time in range(size)]
    rows = [{"id": n, "user": user, "time": time, "txt": "x" * width} for n, (user, time) in enumerate(places)]
    if mixed:
        random.Random(0).shuffle(rows)
        files = [rows[part::3] for part in range(min(3, len(rows)))]
    else:
        files = [[row for row in rows if row["user"] == user] for user in range(len(sizes))]
    for part, own in enumerate(files):
        path = folder / f"part-{part}.{format}"
        if format == "tar":
            write_tar(path, [(f"{row['id']}.{name}", str(v).encode()) for row in own for name, v in row.items()])
        else:
            write_table(path, pa.Table.from_pylist(own, _SCHEMA))
    return folder
