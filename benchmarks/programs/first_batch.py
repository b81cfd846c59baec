"""Start a reader and take one batch: first_batch MANIFEST LOCAL NODE"""

import sys

import shardtool


def main(manifest: str, local: str, node: str) -> None:
    batch = next(iter(shardtool.Reader(manifest, local=local, batch_size=8, node=int(node), local_rank=0)))
    if len(batch) != 8:
        sys.exit(f"The batch has {len(batch)} samples.")


if __name__ == "__main__":
    main(*sys.argv[1:])
