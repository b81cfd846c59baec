"""Reading in one process with a warm page cache, and through a loader that decodes JPEGs."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.page_cache import warm
from benchmarks.harness.process import program
from benchmarks.harness.readers import litdata_reader, shardtool_reader
from benchmarks.harness.report import MB, Row, memory_row, rate_row


def read(bench: Bench, workload: str) -> Iterator[Row]:
    source, samples = bench.workload(workload), bench.samples(workload)
    ours, peer, floor = bench.race(
        shardtool_reader(bench, source, "read_epoch", samples),
        litdata_reader(bench, workload, "read_epoch", samples),
        Contender("in order", program("read_epoch", "floor", samples, source), before=lambda: warm(source)),
    )
    yield rate_row(f"read {workload}", ours, peer, floor, faster=1.2)
    yield memory_row(f"read {workload}, memory", ours, peer, limit=300 * MB, kind="anonymous")


def load(bench: Bench) -> Iterator[Row]:
    # Even files, because webdataset gives each worker whole ones.
    source, samples = bench.workload("photos", layout="even"), bench.samples("photos")
    webdataset = program("load_epoch", "webdataset", samples, source)
    results = bench.race(
        shardtool_reader(bench, source, "load_epoch", samples),
        bench.peer(Contender("webdataset", webdataset, before=lambda: warm(source))),
        Contender("decoding only", program("load_epoch", "floor", samples, source)),
    )
    yield rate_row("`Loader`, 2 workers, JPEG decoding", *results, faster=1)


JOBS = {f"read-{name}": partial(read, workload=name) for name in ["images", "captions", "text"]} | {"loader": load}
