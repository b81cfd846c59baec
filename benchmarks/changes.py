"""Changes of every kind in one epoch of ten billion samples, in ten datasets on 8,000 ranks."""

import shutil
from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.process import program, run, shardtool
from benchmarks.harness.report import Row, seconds, size
from benchmarks.scale import limit_row

DATASETS, SHARDS, ROWS = 10, 8000, 125_000
STEPS = 10_000  # between two changes, which is about 6% of the epoch


def nodes(count: int, *lost: int) -> list[object]:
    return ["--nodes", count, "--ranks-per-node", 8, *(word for node in lost for word in ("--lost", node))]


def weights(count: int) -> list[object]:
    return ["--weights", ",".join(str(1 + number) for number in range(count))]


def changes(bench: Bench) -> Iterator[Row]:
    folder, state = bench.scratch, bench.scratch / "state.json"
    *datasets, added = (folder / f"data-{number}" for number in range(DATASETS + 1))
    for dataset in *datasets, added:
        run(program("hollow_dataset", dataset, SHARDS, round(ROWS * bench.scale)))
    planned = run(shardtool("plan", *datasets, "-o", folder / "0.json", *nodes(1000)))
    yield limit_row("`plan`, 10^10 samples, 10 datasets, 8,000 ranks", planned.seconds, 15)

    def starting(number: int, when: str) -> Row:
        manifest, local = folder / f"{number}.json", folder / "local"
        shutil.rmtree(local, ignore_errors=True)
        run(shardtool("stage", manifest, "--to", local, "--node", 500))
        (result,) = bench.race(
            Contender("start", program("first_batch", manifest, local, 500, state if number else ""))
        )
        whole = f"; a process's first batch in {seconds(result.seconds)}" if result else ""
        job = f"`Reader()` {when}, from a manifest of {size(manifest.stat().st_size)}"
        return limit_row(job, result.figure("started") if result else None, 1, whole)

    yield starting(0, "before any change")
    kinds = {
        "losing a node": nodes(999, 5),
        "losing three more": nodes(996, 0, 40, 41),
        "setting weights": weights(DATASETS),
        "adding a dataset": ["--add", added, *weights(DATASETS + 1)],
        "adding four nodes": nodes(1000),
        "skipping 500 steps": ["--skip-steps", 500],
        "adding a cache": ["--cache", "250MB"],
        "losing a node with that cache": nodes(999, 7),
    }
    for number, (kind, flags) in enumerate(kinds.items()):
        run(program("resume_later", folder / f"{number}.json", state, round(STEPS * bench.scale)))
        files = "--from", folder / f"{number}.json", "-o", folder / f"{number + 1}.json", "--resume", state
        yield limit_row(f"`plan --from --resume`, {kind}", run(shardtool("plan", *files, *flags)).seconds, 15)
        if not number:
            yield starting(1, "after that")
    yield starting(len(kinds), "after all of them")


JOBS = {"changes": changes}
