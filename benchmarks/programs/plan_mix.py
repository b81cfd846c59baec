"""Plan each file of a folder as a dataset, with equal weights: plan_mix FOLDER MANIFEST"""

import sys
from pathlib import Path

import shardtool


def main(folder: str, manifest: str) -> None:
    files = sorted(Path(folder).iterdir())
    shardtool.plan(*files, output=manifest, world_size=1, weights=[1] * len(files))


if __name__ == "__main__":
    main(*sys.argv[1:])
