"""Start a reader and take one batch: first_batch MANIFEST LOCAL NODE [STATE]

It prints the seconds that `Reader()` alone took.
"""

import json
import sys
import time
from pathlib import Path

import shardtool


def main(manifest: str, local: str, node: str, state: str = "") -> None:
    new_reader, start = shardtool.Reader, time.perf_counter()
    reader = new_reader(manifest, local=local, batch_size=8, node=int(node), local_rank=0)
    print(json.dumps({"started": time.perf_counter() - start}))
    if state:
        reader.load_state_dict(json.loads(Path(state).read_text()))
    batch = next(iter(reader))
    if len(batch) != 8:
        sys.exit(f"The batch has {len(batch)} samples.")


if __name__ == "__main__":
    main(*sys.argv[1:])
