"""Very many shards and ranks, and a very long partition."""

from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Contender, Result
from benchmarks.harness.process import program, run, shardtool
from benchmarks.harness.report import Row, seconds, size

SHARDS, DATASETS = 100_000, 100
TOPOLOGY = ("--nodes", 1024, "--ranks-per-node", 8)


def limit_row(job: str, taken: float | None, limit: float, remark: str = "") -> Row:
    if taken is None:
        return Row(job, "failed", target=f"under {seconds(limit)}")
    return Row(job, seconds(taken) + remark, ratio=taken / limit, target=f"under {seconds(limit)}", met=taken < limit)


def whole_process(result: Result | None) -> float | None:
    return result.seconds if result else None


def many_shards(bench: Bench) -> Iterator[Row]:
    count = round(SHARDS * max(bench.scale, 0.1))
    source = bench.cached(f"tiny-shards-{count}", lambda out: program("tiny_shards", count, out))
    index, manifest, local = bench.scratch / "index.json", bench.scratch / "manifest.json", bench.scratch / "local"
    run(shardtool("inspect", source, "--save-index", index))
    (planned,) = bench.race(Contender("plan", shardtool("plan", index, "-o", manifest, *TOPOLOGY)))
    yield limit_row(f"`plan`, {count:,} indexed shards, 8,192 ranks", whole_process(planned), 10)
    run(shardtool("stage", manifest, "--to", local, "--node", 1023))
    (read,) = bench.race(Contender("first batch", program("first_batch", manifest, local, 1023)))
    yield limit_row("a reader's first batch from that manifest, imports included", whole_process(read), 1)


def many_phases(bench: Bench) -> Iterator[Row]:
    count = round(DATASETS * max(bench.scale, 0.1))
    source = bench.cached(f"token-corpora-{count}", lambda out: program("token_corpora", count, out))
    names, manifest = [f"corpus-{n}" for n in range(count)], bench.scratch / "run.json"
    phases = [
        f"--phase={5 * phase}%:" + ",".join(f"{name}={1 + (n + phase) % 7}" for n, name in enumerate(names))
        for phase in range(20)
    ]
    options = "--nodes", 1000, "--ranks-per-node", 8, "--tokens", "300B", *phases
    command = shardtool("plan", *(source / name for name in names), "-o", manifest, *options)
    (planned,) = bench.race(Contender("plan", command))
    yield limit_row(f"`plan --tokens`, {count:,} datasets, 20 phases, 8,000 ranks", whole_process(planned), 15)


def long_partition(bench: Bench) -> Iterator[Row]:
    (result,) = bench.race(Contender("positions", program("step_positions", 10**9)))
    remark = f", in {size(result.figure('bytes'))}" if result else ""
    job = "a step's positions in a partition of 10^9, slowest of 200"
    yield limit_row(job, result.figure("slowest") if result else None, 0.01, remark)


JOBS = {"scale-shards": many_shards, "scale-phases": many_phases, "scale-partition": long_partition}
