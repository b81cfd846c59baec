"""Start a reader and take one batch: first_batch MANIFEST LOCAL NODE [STATE]"""

import json
import sys
from pathlib import Path

import shardtool


def main(manifest: str, local: str, node: str, state: str = "") -> None:
    reader = shardtool.Reader(manifest, local=local, batch_size=8, node=int(node), local_rank=0)
    if state:
        reader.load_state_dict(json.loads(Path(state).read_text()))
    batch = next(iter(reader))
    if len(batch) != 8:
        sys.exit(f"The batch has {len(batch)} samples.")


if __name__ == "__main__":
    main(*sys.argv[1:])
