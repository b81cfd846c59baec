"""MinIO, and a slow way to reach it."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.harness.bench import Bench
from benchmarks.harness.process import ROOT, Failure, program
from tests.support.s3 import S3Server, minio_server


def minio(bench: Bench) -> AbstractContextManager[S3Server]:
    if not shutil.which("minio"):
        raise Failure("minio is not on PATH.")
    return minio_server(bench.scratch / "minio")


@contextmanager
def throttled(
    server: S3Server, delay_seconds: float, bytes_per_second: int, counter: Path | None = None
) -> Iterator[S3Server]:
    command = program("throttle", urlsplit(server.endpoint).port, delay_seconds, bytes_per_second, counter or "")
    with subprocess.Popen([str(word) for word in command], cwd=ROOT, stdout=subprocess.PIPE) as process:
        try:
            yield S3Server(f"http://127.0.0.1:{int(process.stdout.readline())}")
        finally:
            process.kill()
