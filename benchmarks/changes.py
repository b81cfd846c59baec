"""Ten changes in one epoch of a billion samples on about a thousand ranks."""

import shutil
from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.process import log, program, run, shardtool
from benchmarks.harness.report import Row, size
from benchmarks.scale import limit_row, whole_process

SHARDS = {"web": 6144, "code": 3072, "books": 1024, "math": 512}
ROWS = 97_657  # The first three datasets then have a billion samples.
STEPS = 8000  # between two changes, which is about 6% of the epoch


def nodes(count: int, *lost: int) -> list[object]:
    return ["--nodes", count, "--ranks-per-node", 8, *(word for node in lost for word in ("--lost", node))]


def ten_changes(bench: Bench) -> Iterator[Row]:
    folder = bench.scratch
    for name, count in SHARDS.items():
        run(program("hollow_dataset", folder / name, count, round(ROWS * bench.scale)))
    changes = [
        nodes(127, 5),
        ["--weights", "0.5,0.3,0.2"],
        nodes(126, 77),
        ["--add", folder / "math", "--weights", "0.5,0.3,0.1,0.1"],
        nodes(123, 0, 40, 41),
        ["--weights", "0.6,0,0.2,0.2"],
        nodes(128),
        ["--weights", "0.3,0.3,0.2,0.2"],
        nodes(127, 100),
        nodes(128),
    ]
    state = folder / "state.json"
    datasets = [folder / name for name in list(SHARDS)[:3]]
    run(shardtool("plan", *datasets, "-o", folder / "0.json", *nodes(128), "--weights", "0.6,0.3,0.1"))

    def replan(number: int, *change: object) -> float:
        run(program("resume_later", folder / f"{number}.json", state, round(STEPS * bench.scale)))
        files = "--from", folder / f"{number}.json", "-o", folder / f"{number + 1}.json", "--resume", state
        return run(shardtool("plan", *files, *change)).seconds

    def first_batch(number: int) -> float | None:
        manifest, local = folder / f"{number}.json", folder / "local"
        shutil.rmtree(local, ignore_errors=True)
        run(shardtool("stage", manifest, "--to", local, "--node", 127))
        return whole_process(*bench.race(Contender("first batch", program("first_batch", manifest, local, 127, state))))

    times = [replan(number, *change) for number, change in enumerate(changes)]
    log(f"  plan: {' '.join(f'{each:.1f}' for each in times)} s")
    yield limit_row("`plan --from --resume`, 10^9 samples, the slowest of ten changes", max(times), 60)
    yield limit_row("a reader's first batch after them, imports included", first_batch(10), 10)
    before, after = ((folder / f"{number}.json").stat().st_size for number in (0, 10))
    yield Row("the manifest before and after them", f"{size(before)}, then {size(after)}")
    yield limit_row("an eleventh change that adds `--cache`", replan(10, "--cache", "60MB"), 60)
    yield limit_row("a reader's first batch after that", first_batch(11), 10)


JOBS = {"changes": ten_changes}
