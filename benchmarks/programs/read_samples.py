"""Time the first samples of an epoch, which may be all: read_samples SAMPLES MANIFEST LOCAL [numpy]"""

import sys
from collections.abc import Iterator

import shardtool
from benchmarks.programs.timing import report_rate


def main(samples: str, manifest: str, local: str, numpy: str = "") -> None:
    options = {"batch_size": 4096, "batch_format": "numpy"} if numpy else {"batch_size": 32}
    reader = shardtool.Reader(manifest, local=local, **options)
    len(reader)

    def counts() -> Iterator[int]:
        batches, left = iter(reader), int(samples)
        while left and (batch := next(batches, None)):
            count = min(left, len(next(iter(batch.values())) if numpy else batch))
            left -= count
            yield count

    report_rate(counts(), int(samples))


if __name__ == "__main__":
    main(*sys.argv[1:])
