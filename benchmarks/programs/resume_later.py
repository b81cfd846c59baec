"""Write the state of a run that has gone on for some steps, with nothing staged: resume_later MANIFEST STATE STEPS"""

import json
import sys
from pathlib import Path

import shardtool
from shardtool.schedule.run import Run

BATCH_SIZE = 8


def main(manifest: str, path: str, steps: str) -> None:
    plan = shardtool.Reader(manifest, local=Path(path).with_name("unused"), batch_size=BATCH_SIZE).manifest
    run = Run(plan, manifest, True, plan.topology.world_size, BATCH_SIZE, "even")
    Path(path).write_text(json.dumps(run.state_at(run.after(run.first_step(), int(steps))).to_dict()))


if __name__ == "__main__":
    main(*sys.argv[1:])
