"""Write many small datasets of packs: token_corpora COUNT FOLDER"""

import sys
from pathlib import Path

import numpy as np

import shardtool

DOCUMENTS, PACK = 24_000, 16  # They make about 12,000 packs, so each of 8,000 ranks holds a part of every dataset.


def main(count: str, folder: str) -> None:
    for number in range(int(count)):
        lengths = np.random.default_rng(number).integers(1, PACK, DOCUMENTS)
        rows = ({"input_ids": [number] * length} for length in lengths.tolist())
        shardtool.reshard(rows, Path(folder, f"corpus-{number}"), world_size=1, shards=8, pack=PACK, jobs=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
