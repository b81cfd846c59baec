"""The whole flow on a small made-up dataset: a hang is predicted, then mended.

python examples/demo.py FOLDER
"""

import io
import random
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import shardtool

FILE_SIZES = [301, 7, 150, 96, 160, 285, 4]
NODES, RANKS_PER_NODE, BATCH_SIZE = 2, 2, 8
TOPOLOGY = f"--nodes {NODES} --ranks-per-node {RANKS_PER_NODE}"


def write_uneven_tars(folder: Path) -> None:
    """Sorted by label, as real datasets often are."""
    folder.mkdir(parents=True)
    noise, total, first = random.Random(0), sum(FILE_SIZES), 0
    for part, size in enumerate(FILE_SIZES):
        with tarfile.open(folder / f"part-{part}.tar", "w") as archive:
            for number in range(first, first + size):
                for field, data in {"bin": noise.randbytes(2000), "cls": b"%d" % (number * 10 // total)}.items():
                    member = tarfile.TarInfo(f"{number:06d}.{field}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
        first += size


def run(folder: Path, arguments: str) -> None:
    print(f"\n$ shardtool {arguments}", flush=True)
    subprocess.run([sys.executable, "-m", "shardtool_cli", *shlex.split(arguments)], cwd=folder, check=True)


def read_an_epoch(folder: Path) -> None:
    """Under a launcher, each process would make one Reader and name neither node nor rank."""
    print("\nOne epoch with shardtool.Reader:")
    keys, steps = [], set()
    for node in range(NODES):
        for local_rank in range(RANKS_PER_NODE):
            reader = shardtool.Reader(
                folder / "even/manifest.json",
                local=folder / f"node-{node}",
                batch_size=BATCH_SIZE,
                node=node,
                local_rank=local_rank,
                ranks_per_node=RANKS_PER_NODE,
            )
            batches = list(reader)
            samples = [sample for batch in batches for sample in batch]
            labels = {sample["cls"] for sample in samples}
            print(
                f"  node {node}, rank {local_rank}: {len(batches)} steps, {len(samples)} samples, {len(labels)} labels"
            )
            keys += [sample["__key__"] for sample in samples]
            steps.add(len(batches))
    if len(steps) != 1 or sorted(keys) != [f"{number:06d}" for number in range(sum(FILE_SIZES))]:
        sys.exit("The ranks differ, or a sample was lost or repeated.")
    print(f"Every rank took {steps.pop()} steps, and each of the {len(keys):,} samples came once.")


def main(folder: Path) -> None:
    for name in ("raw", "even", *(f"node-{node}" for node in range(NODES))):
        shutil.rmtree(folder / name, ignore_errors=True)
    write_uneven_tars(folder / "raw")
    run(folder, f"inspect raw {TOPOLOGY} --batch-size {BATCH_SIZE}")
    run(folder, f"reshard raw even {TOPOLOGY}")
    run(folder, "verify even --against raw")
    run(folder, f"inspect even/manifest.json --batch-size {BATCH_SIZE}")
    for node in range(NODES):
        run(folder, f"stage even/manifest.json --to node-{node} --node {node}")
    read_an_epoch(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo-output"))
