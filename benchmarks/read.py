"""Reading samples from a warm page cache, through `Loader` and through a bare `Reader`."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.page_cache import warm
from benchmarks.harness.process import program
from benchmarks.harness.readers import litdata_reader, peer_reader, shardtool_reader, staged
from benchmarks.harness.report import MB, Row, memory_row, rate_row

WORKLOADS = ["images", "captions", "text"]
LANCEDB_READ_ROWS = {"images": 256, "captions": 8192, "text": 8192}  # the fastest of three sizes tried


def read(bench: Bench, workload: str) -> Iterator[Row]:
    source, samples = bench.workload(workload), bench.samples(workload)
    ours, litdata, grain, lancedb, floor = bench.race(
        shardtool_reader("shardtool", ("read_epoch", "reader", samples), staged(bench, source, 16)),
        litdata_reader(bench, workload, ("read_epoch", "litdata", samples)),
        peer_reader(bench, "Grain", source, ("read_epoch", "grain", samples)),
        peer_reader(bench, "LanceDB", source, ("read_epoch", "lancedb", samples), LANCEDB_READ_ROWS[workload]),
        Contender("in order", program("read_epoch", "floor", samples, source), before=lambda: warm(source)),
    )
    job = f"`Reader`, {workload}, 16 shards"
    yield rate_row(job, ours, litdata, floor, faster=0.9 if workload == "images" else 2)
    yield from (rate_row(job, ours, peer, None, faster=None) for peer in (grain, lancedb) if peer)
    yield memory_row(f"{job}, memory", ours, litdata, limit=300 * MB, kind="anonymous")


def loaders(bench: Bench, workload: str, workers: int, transform: bool = False) -> list[Contender | None]:
    """Ours and litdata's."""
    samples, data = bench.samples(workload), staged(bench, bench.workload(workload), 256)
    name = f"{workers or 'no'} workers"
    return [
        shardtool_reader(name, ("read_epoch", "loader", samples), data, workers, int(transform)),
        litdata_reader(bench, workload, ("read_epoch", "litdata-loader", samples), workers, int(transform)),
    ]


def load(bench: Bench, workload: str) -> Iterator[Row]:
    job, is_text = f"`Loader`, {workload}, 256 shards", workload == "text"
    alone, litdata, workers, litdata_workers = bench.race(*loaders(bench, workload, 0), *loaders(bench, workload, 2))
    yield rate_row(job, alone, litdata, None, faster=1.2 if is_text else None)
    yield rate_row(f"{job}, 2 workers", workers, alone, None, faster=0.6 if is_text else None)
    yield rate_row(f"{job}, 2 workers", workers, litdata_workers, None, faster=None)


def load_transformed(bench: Bench) -> Iterator[Row]:
    for workers, detail in (0, ""), (2, ", 2 workers"):
        results = bench.race(*loaders(bench, "text", workers, transform=True))
        yield rate_row(f"`Loader`, text, 256 shards{detail}, with a transform", *results, None, faster=1)


def load_photos(bench: Bench) -> Iterator[Row]:
    # Even files, because webdataset gives each worker whole ones.
    source, samples = bench.workload("photos", layout="even"), bench.samples("photos")
    webdataset = program("load_epoch", "webdataset", samples, source)
    ours, *peers, floor = bench.race(
        shardtool_reader("shardtool", ("load_epoch", "shardtool", samples), staged(bench, source)),
        peer_reader(bench, "litdata", source, ("load_epoch", "litdata", samples), written_as=["tuple"]),
        bench.peer(Contender("webdataset", webdataset, before=lambda: warm(source))),
        Contender("no reading", program("load_epoch", "floor", samples, source)),
    )
    for peer in peers:
        yield rate_row("`Loader`, photos, 2 workers, decoded and augmented", ours, peer, floor, faster=1)


JOBS = {
    **{f"loader-{name}": partial(load, workload=name) for name in WORKLOADS},
    "loader-transform": load_transformed,
    "loader-photos": load_photos,
    **{f"read-{name}": partial(read, workload=name) for name in WORKLOADS},
}
