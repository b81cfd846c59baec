"""Write the state of a run that has gone on for some steps: resume_later MANIFEST STATE STEPS"""

import json
import sys
from pathlib import Path

import shardtool

BATCH_SIZE = 8


def main(manifest: str, path: str, steps: str) -> None:
    reader = shardtool.Reader(manifest, local=Path(path).with_name("unused"), batch_size=BATCH_SIZE)
    if Path(path).exists():
        reader.load_state_dict(json.loads(Path(path).read_text()))
    state = reader.state_dict()
    state["consumed"] += int(steps) * BATCH_SIZE * reader.manifest.topology.world_size
    Path(path).write_text(json.dumps(state))


if __name__ == "__main__":
    main(*sys.argv[1:])
