"""What a sample costs among very many shards or datasets, against the same samples in a few."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness.bench import Bench
from benchmarks.harness.process import program, run, shardtool
from benchmarks.harness.readers import shardtool_reader, staged
from benchmarks.harness.report import MB, Row, memory_row, rate_row

DATASETS = 200


def many_shards(bench: Bench, workload: str) -> Iterator[Row]:
    source, samples = bench.workload(workload), bench.samples(workload)
    counts = min(4000, samples // 10), 16
    results = bench.race(
        *(
            shardtool_reader(f"{count:,} shards", ("read_epoch", "loader", samples), staged(bench, source, count))
            for count in counts
        )
    )
    yield rate_row(f"`Loader`, {workload}, {counts[0]:,} shards", *results, None, faster=0.6)


def mixed(bench: Bench, even: Path) -> tuple[Path, Path]:
    """Each shard of a dataset as a dataset of its own, all in one mix."""
    manifest, local = bench.scratch / "mix.json", bench.scratch / "mix"
    run(program("plan_mix", even / "shards", manifest))
    run(shardtool("stage", manifest, "--to", local))
    return manifest, local


def many_datasets(bench: Bench, workload: str) -> Iterator[Row]:
    samples, whole = bench.samples(workload), staged(bench, bench.workload(workload), DATASETS)
    mix, single = bench.race(
        shardtool_reader("mix", ("read_epoch", "reader", samples), mixed(bench, whole[0].parent)),
        shardtool_reader("1 dataset", ("read_epoch", "reader", samples), whole),
    )
    job = f"`Reader`, {workload}, {DATASETS} weighted datasets"
    yield rate_row(job, mix, single, None, faster=None)
    yield memory_row(f"{job}, memory", mix, single, limit=300 * MB, kind="anonymous")


JOBS = {
    **{f"many-shards-{name}": partial(many_shards, workload=name) for name in ("captions", "text")},
    **{f"many-datasets-{name}": partial(many_datasets, workload=name) for name in ("images", "text")},
}
