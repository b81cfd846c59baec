"""The CPU time of one epoch, with that of the threads that fetch for it: epoch_cpu MANIFEST FOLDER SAMPLES"""

import json
import sys
import time

import shardtool


def main(manifest: str, local: str, samples: str) -> None:
    reader = shardtool.Reader(manifest, local=local, batch_size=32)
    len(reader)
    start = time.process_time()
    if (count := sum(map(len, reader))) != int(samples):
        sys.exit(f"The epoch held {count} samples, not {samples}.")
    print(json.dumps({"cpu": time.process_time() - start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
