"""Writes the toy corpus that the training examples read: sequences that count up from a random start.

python examples/make_tokens.py raw
shardtool reshard raw even --world-size 2
shardtool stage even/manifest.json --to local
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

VOCABULARY, LENGTH = 64, 16

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
random = np.random.default_rng(0)
for part, rows in enumerate([300, 7, 150, 46]):
    tokens = (random.integers(VOCABULARY, size=(rows, 1)) + np.arange(LENGTH)) % VOCABULARY
    pq.write_table(pa.table({"input_ids": list(tokens)}), folder / f"part-{part}.parquet")
