"""One rank's epochs, read through two workers: soak_rank.py MANIFEST FOLDER RANK EPOCHS"""

import json
import sys

import shardtool

manifest, folder, rank, epochs = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
reader = shardtool.Reader(manifest, local=folder, batch_size=4, rank=rank, world_size=2, with_origin=True)
loader = shardtool.Loader(reader, num_workers=2, collate_fn=list)
for _ in range(epochs):
    print(json.dumps(list(loader)), flush=True)
print(loader.stats()["repaired"])
