"""What the order does to a model's final loss, on data that is sorted by label."""

import json
import statistics
from collections.abc import Iterator

from benchmarks.harness.bench import Bench
from benchmarks.harness.process import program, run
from benchmarks.harness.report import Row

SAMPLES = 64_000
SEEDS = 10


def spread(values: list[float], sign: str = "") -> str:
    return f"{statistics.mean(values):{sign}.4f} ± {statistics.stdev(values):.4f}"


def final_loss(bench: Bench) -> Iterator[Row]:
    training = run(program("train_on_sorted", round(SAMPLES * bench.scale), SEEDS, bench.scratch))
    orders = json.loads(training.stdout.splitlines()[-1])
    baseline, *_ = orders.values()
    for order, losses in orders.items():
        measured = f"{spread(losses)}, from {min(losses):.4f} to {max(losses):.4f}"
        differences = [own - full for own, full in zip(losses, baseline, strict=True)]
        beside = "" if losses is baseline else f"less the full shuffle, seed by seed: {spread(differences, '+')}"
        ratio = statistics.mean(losses) / statistics.mean(baseline)
        yield Row(f"final loss over {SEEDS} seeds, {order}", measured, beside, ratio=ratio)


JOBS = {"cache-loss": final_loss}
