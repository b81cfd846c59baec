"""Staging the images from MinIO, directly and at the pace of a real S3, and staging Parquet from a local folder."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.page_cache import warm
from benchmarks.harness.process import program, run, shardtool
from benchmarks.harness.report import MB, Row, memory_row, time_row
from benchmarks.harness.servers import minio, throttled


def stage(bench: Bench, distant: bool) -> Iterator[Row]:
    source, out = bench.workload("images"), bench.scratch / "out"
    with minio(bench) as origin, throttled(origin, 0.030, 50 * MB) if distant else nullcontext(origin) as server:
        dataset = f"{origin.new_bucket()}/even"
        run(shardtool("reshard", source, dataset, "--world-size", 1), origin.environment)
        stage = shardtool("stage", f"{dataset}/manifest.json", "--to", out)
        fetch = ["s5cmd", "--endpoint-url", server.endpoint, "cp", f"{dataset}/shards/*", f"{out}/"]
        download = partial(Contender, output=out, environment=server.environment, before=lambda: warm(bench.scratch))
        copy = program("copy_files", source, out)
        ours, peer, floor = bench.race(
            download("shardtool", stage),
            bench.peer(download("s5cmd", fetch, sync=True)),
            Contender("local copy", copy, output=out, sync=True, before=lambda: warm(source)),
        )
    job = "stage images, 30 ms a request and 50 MB/s a connection" if distant else "stage images from MinIO"
    yield time_row(job, ours, peer, floor, within=1.3)
    yield memory_row(f"{job}, memory", ours, peer, limit=300 * MB)


def stage_parquet(bench: Bench, workload: str) -> Iterator[Row]:
    even, out = bench.scratch / "even", bench.scratch / "out"
    run(shardtool("reshard", bench.workload(workload), even, "--world-size", 1, "--shards", 16))
    unpacking = partial(Contender, output=out, before=lambda: warm(even))
    results = bench.race(
        unpacking("shardtool", shardtool("stage", even, "--to", out)),
        unpacking("pyarrow, to Arrow", program("unpack_parquet", even / "shards", out), sync=True),
    )
    yield time_row(f"stage {workload} from local Parquet", *results, None, within=1.5)


JOBS = {"stage-direct": partial(stage, distant=False), "stage-throttled": partial(stage, distant=True)} | {
    f"stage-parquet-{name}": partial(stage_parquet, workload=name) for name in ("text", "wide", "tokens")
}
