"""Trains for an epoch, with new workers, for each line of input: epochs_on_request.py MANIFEST FOLDER START_METHOD"""

import sys

import shardtool

if __name__ == "__main__":
    manifest, folder, method = sys.argv[1:]
    reader = shardtool.Reader(manifest, local=folder, batch_size=4)
    loader = shardtool.Loader(reader, num_workers=1, multiprocessing_context=method)
    print("ready", flush=True)
    while sys.stdin.readline():
        print([batch["id"].tolist() for batch in loader], flush=True)
