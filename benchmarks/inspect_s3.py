"""The bytes that `inspect` fetches from S3."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.bench import SAMPLES, Bench
from benchmarks.harness.process import run, shardtool
from benchmarks.harness.report import Row, seconds, size
from benchmarks.harness.servers import minio
from tests.support.proxy import Proxy
from tests.support.s3 import S3Server

# A footer's length is in its last bytes, so readers fetch a guess at the tail (64 KiB in pyarrow) to save a request.
SLACK_PER_FILE = 128 * 1024
SAMPLES_IN_A_TAR, TARS = 6000, 4  # Each has about 620 MB.
MOST_SAMPLED = 64 * 2**20


def footer_bytes(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        return int.from_bytes(file.read(4), "little") + 8


def parquet(bench: Bench) -> Iterator[Row]:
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


def tars(bench: Bench) -> Iterator[Row]:
    """The tars are copies of one, which the server makes. inspect reports that, and still samples them."""
    times = SAMPLES_IN_A_TAR / SAMPLES["images"]
    (source,) = bench.workload("images", times=times, layout="single").iterdir()
    samples, total = TARS * bench.samples("images", times), TARS * source.stat().st_size
    with minio(bench) as server, Proxy(server.endpoint) as proxy:
        url = server.new_bucket()
        bucket = url.removeprefix("s3://")
        server.upload(source, f"{url}/0.tar")
        for number in range(1, TARS):
            server.client.copy_object(Bucket=bucket, Key=f"{number}.tar", CopySource=f"{bucket}/0.tar")
        done = run(shardtool("inspect", url, "--show", 1, "--json"), S3Server(proxy.endpoint).environment)
    fetched = sum(request.response_bytes for request in proxy.requests)
    error = json.loads(done.stdout)["samples"] / samples - 1
    yield Row(
        f"`inspect --show 1` of {TARS} tars of {size(total / TARS)} on S3",
        f"{size(fetched)} of {size(total)}, in {len(proxy.requests)} requests and {seconds(done.seconds)}; "
        f"the estimate is off by {abs(error):.1%}",
        target=f"at most {MOST_SAMPLED // 2**20} MiB, and within 10%",
        met=fetched <= MOST_SAMPLED and abs(error) <= 0.1,
    )


JOBS = {"inspect": parquet, "inspect-tars": tars}
