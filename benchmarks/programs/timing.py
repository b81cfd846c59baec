"""What the programs that time an epoch share."""

import json
import sys
import time
from collections.abc import Iterable


def report_rate(counts: Iterable[int], expected: int) -> None:
    """Time the iteration of `counts`, the samples of each step, and print the rate for the harness."""
    start = time.perf_counter()
    count = sum(counts)
    seconds = time.perf_counter() - start
    if count != expected:
        sys.exit(f"The epoch held {count} samples, not {expected}.")
    print(json.dumps({"rate": count / seconds}))
