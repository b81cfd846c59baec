"""Time the positions of random steps in a partition that has no data: step_positions SAMPLES"""

import json
import random
import sys
import time
import tracemalloc

from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.manifest import Manifest, Node
from shardtool.schedule.run import Run, Step

BATCH_SIZE = 32
STEPS_AHEAD = 256


def main(samples: str) -> None:
    shards = [
        Shard(path=f"{n}.tar", bytes=1, rows=int(samples) // 1000, hash="0" * 32, staged_bytes=1) for n in range(1000)
    ]
    dataset = Dataset(root=".", format="tar", arrangement="shuffled", shards=shards)
    nodes, partitions = [Node(ranks=1, partitions=[0])], [[(0, 0, dataset.rows)]]
    manifest = Manifest(order="lanes-1", seed=0, nodes=nodes, partitions=partitions, datasets=[dataset])
    run = Run(manifest, "manifest", True, 1, BATCH_SIZE, "even")
    (place,), steps = run.places(), run.steps_left(Step(0, 0)) - STEPS_AHEAD
    chooser, times = random.Random(0), []
    for epoch in range(200):
        start = time.perf_counter()
        run.draws(place, run.find(epoch, chooser.randrange(steps)), STEPS_AHEAD)
        times.append(time.perf_counter() - start)
    tracemalloc.start()
    run.draws(place, Step(0, 0), STEPS_AHEAD)
    print(json.dumps({"slowest": max(times), "bytes": tracemalloc.get_traced_memory()[1]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
