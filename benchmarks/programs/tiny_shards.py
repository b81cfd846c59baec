"""Write very many small JSONL shards of uneven length: tiny_shards COUNT FOLDER"""

import sys
from pathlib import Path


def main(count: str, folder: str) -> None:
    for shard in range(int(count)):
        lines = (f'{{"shard": {shard}, "row": {row}}}\n' for row in range(5 + shard % 13))
        Path(folder, f"part-{shard:06d}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
