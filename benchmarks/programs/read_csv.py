"""Print the CPU seconds of one way to read a folder of CSV: read_csv WAY FOLDER SAMPLES OUTPUT

inspect, reshard  the whole command in one process, with Python's start and the imports
describe          only the pass that settles types, which is how `inspect` reads
both-passes       that pass and the one that converts the cells, which is how `reshard` reads
csv, pyarrow      one pass of that library's parser, with every cell as text and no checks
"""

import csv
import json
import sys
import time
from pathlib import Path


def with_shardtool(files: list[Path], converts: bool) -> tuple[int, float]:
    from shardtool.formats import csv as csv_format
    from shardtool.formats.base import DataFile, Findings, ReadSettings
    from shardtool.formats.opening import OpenFile
    from shardtool.storage import Storage

    storage, rows, start = Storage(None), 0, time.process_time()
    for path in files:
        file = DataFile(storage.entry(str(path)), "csv")
        with OpenFile(file, ReadSettings(storage)) as source:
            description = csv_format.describe(source, Findings())
        if converts:
            (schema,) = csv_format.settle([description.schema])
            reading = ReadSettings(storage, schema=schema, dialects={file.name: description.dialect})
            with OpenFile(file, reading) as source:
                rows += sum(map(len, csv_format.batches(source, Findings())))
        else:
            rows += description.rows
    return rows, start


def with_csv(files: list[Path]) -> tuple[int, float]:
    rows, start = 0, time.process_time()
    for path in files:
        with open(path, encoding="utf-8", newline="") as file:
            rows += sum(1 for _ in csv.reader(file)) - 1
    return rows, start


def with_pyarrow(files: list[Path]) -> tuple[int, float]:
    import pyarrow as pa
    import pyarrow.csv

    rows, start = 0, time.process_time()
    for path in files:
        with open(path, encoding="utf-8") as file:
            as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(next(csv.reader(file)), pa.string()))
        options = pyarrow.csv.ReadOptions(use_threads=False), pyarrow.csv.ParseOptions(newlines_in_values=True), as_text
        rows += sum(map(len, pyarrow.csv.open_csv(path, *options)))
    return rows, start


def with_command(name: str, folder: str, output: str) -> tuple[int, float]:
    import shardtool

    if name == "inspect":
        return shardtool.inspect(folder, jobs=1).samples, 0
    return shardtool.reshard(folder, output, world_size=8, jobs=1).samples, 0


def main(way: str, folder: str, samples: str, output: str) -> None:
    files = sorted(Path(folder).glob("*.csv"))
    if way in ("inspect", "reshard"):
        rows, start = with_command(way, folder, output)
    elif way in ("describe", "both-passes"):
        rows, start = with_shardtool(files, converts=way == "both-passes")
    else:
        rows, start = {"csv": with_csv, "pyarrow": with_pyarrow}[way](files)
    if rows != int(samples):
        sys.exit(f"The files gave {rows} samples, not {samples}.")
    print(json.dumps({"cpu_seconds": time.process_time() - start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
