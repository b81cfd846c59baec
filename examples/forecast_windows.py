"""Forecast sensor readings from windows that are never stored.

The log arrives by time, with the sensors interleaved. `reshard` puts each sensor's rows together and in order, and
`plan` makes a sample of every 13 consecutive rows: 12 to look at and one to predict.

    python examples/forecast_windows.py
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardtool

HOURS_BY_SENSOR = [1500, 400, 250, 90, 60, 8]  # one has most of the data, and one too little for a window
HISTORY, NODES, BATCH_SIZE, EPOCHS, LEARNING_RATE = 12, 2, 32, 4, 0.05


def write_log(path):
    random = np.random.default_rng(0)
    rows = []
    for sensor, hours in enumerate(HOURS_BY_SENSOR):
        values = np.sin(2 * np.pi * (np.arange(hours) / 8 + random.random())) + random.normal(0, 0.05, hours)
        rows += [{"sensor": f"s{sensor}", "hour": hour, "value": value} for hour, value in enumerate(values)]
    pq.write_table(pa.Table.from_pylist(sorted(rows, key=lambda row: row["hour"])), path)


def prepare(folder):
    """Returns each node's reader. On a cluster, each machine stages and reads its own."""
    log, grouped, manifest = folder / "log.parquet", folder / "grouped", folder / "windows.json"
    write_log(log)
    shardtool.reshard(log, grouped, nodes=NODES, group_by="sensor", order_by="hour")
    planned = shardtool.plan(grouped, output=manifest, nodes=NODES, window=HISTORY + 1, columns="value")
    print("windows by node:", *(node.samples for node in planned.nodes))
    print("sensors too short for a window:", planned.short_groups)
    readers = []
    for node in range(NODES):
        local = folder / f"node-{node}"
        shardtool.stage(manifest, to=local, node=node)
        place = {"node": node, "local_rank": 0, "ranks_per_node": 1}
        readers.append(shardtool.Reader(manifest, local=local, batch_size=BATCH_SIZE, batch_format="numpy", **place))
    return readers


def train(readers):
    weights = np.zeros(HISTORY)
    for epoch in range(EPOCHS):
        losses, naive_losses = [], []
        for batches in zip(*readers, strict=True):  # every rank has the same number of steps
            windows = np.concatenate([batch["value"] for batch in batches])
            history, target = windows[:, :-1], windows[:, -1]
            errors = history @ weights - target
            weights -= LEARNING_RATE * history.T @ errors / len(windows)
            losses.append(np.mean(errors**2))
            naive_losses.append(np.mean((history[:, -1] - target) ** 2))
        print(f"epoch {epoch} loss: {np.mean(losses):.4f}")
    print(f"loss of repeating the last value: {np.mean(naive_losses):.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        train(prepare(Path(name)))
