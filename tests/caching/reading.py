"""A rank that reads two epochs, and prints the ids of each batch: reading.py MANIFEST FOLDER RANK WORLD_SIZE"""

import sys

import shardtool

manifest, folder, rank, world_size = sys.argv[1:]
reader = shardtool.Reader(manifest, local=folder, batch_size=3, rank=int(rank), world_size=int(world_size))
for _ in range(2):
    for batch in reader:
        print([int(sample["id"]) for sample in batch], flush=True)
