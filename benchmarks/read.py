"""Reading samples from a warm page cache, through `Loader` and through a bare `Reader`."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.page_cache import warm
from benchmarks.harness.process import program
from benchmarks.harness.readers import litdata_reader, shardtool_reader, staged
from benchmarks.harness.report import MB, Row, memory_row, rate_row

WORKLOADS = ["images", "captions", "text"]


def read(bench: Bench, workload: str) -> Iterator[Row]:
    source, samples = bench.workload(workload), bench.samples(workload)
    ours, peer, floor = bench.race(
        shardtool_reader("shardtool", ("read_epoch", "reader", samples), staged(bench, source, 16)),
        litdata_reader(bench, workload, ("read_epoch", "litdata", samples)),
        Contender("in order", program("read_epoch", "floor", samples, source), before=lambda: warm(source)),
    )
    yield rate_row(f"`Reader`, {workload}, 16 shards", ours, peer, floor, faster=0.9 if workload == "images" else 2)
    yield memory_row(f"`Reader`, {workload}, 16 shards, memory", ours, peer, limit=300 * MB, kind="anonymous")


def load_beside_litdata(bench: Bench, workload: str, workers: int, transform: bool = False) -> Iterator[Row]:
    samples, data = bench.samples(workload), staged(bench, bench.workload(workload), 256)
    results = bench.race(
        shardtool_reader("shardtool", ("read_epoch", "loader", samples), data, workers, int(transform)),
        litdata_reader(bench, workload, ("read_epoch", "litdata-loader", samples), workers, int(transform)),
    )
    details = [*([f"{workers} workers"] if workers else []), *(["with a transform"] if transform else [])]
    job = ", ".join([f"`Loader`, {workload}, 256 shards", *details])
    yield rate_row(job, *results, None, faster=1.2 if workload == "text" and not details else None)


def load_all_ways(bench: Bench, workload: str) -> Iterator[Row]:
    yield from load_beside_litdata(bench, workload, workers=0)
    if workload == "text":
        yield from load_beside_litdata(bench, workload, workers=0, transform=True)
        yield from load_beside_litdata(bench, workload, workers=2)


def load_photos(bench: Bench) -> Iterator[Row]:
    # Even files, because webdataset gives each worker whole ones.
    source, samples = bench.workload("photos", layout="even"), bench.samples("photos")
    webdataset = program("load_epoch", "webdataset", samples, source)
    results = bench.race(
        shardtool_reader("shardtool", ("load_epoch", "shardtool", samples), staged(bench, source)),
        bench.peer(Contender("webdataset", webdataset, before=lambda: warm(source))),
        Contender("decoding only", program("load_epoch", "floor", samples, source)),
    )
    yield rate_row("`Loader`, 2 workers, JPEG decoding", *results, faster=1)


JOBS = {
    **{f"loader-{name}": partial(load_all_ways, workload=name) for name in WORKLOADS},
    "loader-photos": load_photos,
    **{f"read-{name}": partial(read, workload=name) for name in WORKLOADS},
}
