"""The floor for moving bytes, in two processes: copy_files SOURCE FOLDER"""

import multiprocessing
import shutil
import sys
from pathlib import Path


def main(source: str, folder: str) -> None:
    Path(folder).mkdir()
    largest_first = sorted(Path(source).iterdir(), key=lambda path: -path.stat().st_size)
    with multiprocessing.Pool(2) as pool:
        pool.starmap(shutil.copy, [(path, folder) for path in largest_first], chunksize=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
