"""The bytes that `inspect` fetches from Parquet files on S3."""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.bench import Bench
from benchmarks.harness.process import run, shardtool
from benchmarks.harness.report import Row, size
from benchmarks.harness.servers import minio
from tests.support.proxy import Proxy
from tests.support.s3 import S3Server

# A footer's length is in its last bytes, so readers fetch a guess at the tail (64 KiB in pyarrow) to save a request.
SLACK_PER_FILE = 128 * 1024


def footer_bytes(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        return int.from_bytes(file.read(4), "little") + 8


def inspect(bench: Bench) -> Iterator[Row]:
    source = bench.workload("text")
    with minio(bench) as server, Proxy(server.endpoint) as proxy:
        url = f"{server.new_bucket()}/text"
        server.upload(source, url)
        run(shardtool("inspect", url), S3Server(proxy.endpoint).environment)
    fetched = sum(request.response_bytes for request in proxy.requests if request.path.endswith(".parquet"))
    files = list(source.iterdir())
    footers = sum(map(footer_bytes, files))
    yield Row(
        "`inspect` of Parquet on S3",
        f"{size(fetched)} of {size(sum(map(os.path.getsize, files)))}, in {len(proxy.requests)} requests",
        floor=f"footers: {size(footers)}",
        ratio=fetched / footers,
        target=f"the footers, plus at most {SLACK_PER_FILE // 1024} KiB a file",
        met=fetched <= footers + SLACK_PER_FILE * len(files),
    )


JOBS = {"inspect": inspect}
