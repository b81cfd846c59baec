"""Two webdataset processes, each shuffling half the bytes through a buffer: shuffle_with_webdataset SOURCE FOLDER"""

import multiprocessing
import os
import sys
from pathlib import Path

import webdataset

PROCESSES = 2
BUFFER_SAMPLES = 1000


def shuffle(paths: list[str], pattern: str) -> None:
    with webdataset.ShardWriter(pattern, maxsize=256e6, maxcount=10**9, encoder=False, verbose=0) as writer:
        for sample in webdataset.WebDataset(paths, shardshuffle=len(paths)).shuffle(BUFFER_SAMPLES):
            writer.write(sample)


def main(source: str, folder: str) -> None:
    os.mkdir(folder)
    shares: list[list[str]] = [[] for _ in range(PROCESSES)]
    for path in sorted(Path(source).iterdir(), key=os.path.getsize, reverse=True):
        min(shares, key=lambda share: sum(map(os.path.getsize, share))).append(str(path))
    # Forking lets the peer pay for its slow import only once.
    with multiprocessing.get_context("fork").Pool(PROCESSES) as pool:
        pool.starmap(shuffle, [(share, f"{folder}/{number}-%05d.tar") for number, share in enumerate(shares)])


if __name__ == "__main__":
    main(*sys.argv[1:])
