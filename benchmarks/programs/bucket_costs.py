"""The CPU seconds of planning and reading with buckets, after the imports: bucket_costs DATASET FOLDER"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import shardtool
import shardtool.planning.bucketing

RANKS = 2


def main(dataset: str, folder: str) -> None:
    first, local, figures = Path(folder, "first.json"), Path(folder, "local"), {}

    def timed(name: str, work: Callable[..., object], *arguments: object, **options: Any) -> None:
        start = time.process_time()
        work(*arguments, **options)
        figures[name] = time.process_time() - start

    timed("plan", shardtool.plan, dataset, output=first, world_size=RANKS, length="1 + 29 * score * score")
    shardtool.stage(first, to=local)
    reader = shardtool.Reader(first, local=local, batch_budget=200, rank=0, world_size=RANKS)
    reader.seek(0, len(reader) // 2)
    timed("first_batch", next, iter(reader))
    change = {"previous": first, "resume": reader.state_dict(), "world_size": RANKS + 1}
    timed("change", shardtool.plan, output=first.with_name("second.json"), **change)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
