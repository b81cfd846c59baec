"""A workload in a distant store, and the contenders that stream it through a cache."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.page_cache import warm
from benchmarks.harness.process import Failure, program, run, shardtool
from benchmarks.harness.readers import LITDATA_SETTINGS
from benchmarks.harness.report import MB
from benchmarks.harness.servers import minio, throttled
from tests.support.s3 import S3Server

SHARDS = 128
WORKERS = (0, 2)
LITDATA_MAX_PRE_DOWNLOAD = 8  # With its default of 2, it would be bound by the speed of one connection.


@dataclass(frozen=True)
class Store:
    origin: S3Server  # for preparing, with no delay
    distant: S3Server
    counter: Path


@contextmanager
def distant_store(bench: Bench) -> Iterator[Store]:
    counter = bench.scratch / "sent-bytes"
    with minio(bench) as origin, throttled(origin, 0.030, 50 * MB, counter) as distant:
        yield Store(origin, distant, counter)


def with_workers(job: str, workers: int) -> str:
    return f"{job}, {workers} workers" if workers else job


class Stream:
    """One rank's share, as shardtool's shards and as litdata's chunks of as many samples."""

    def __init__(
        self, bench: Bench, store: Store, workload: str, times: float, shards: int = SHARDS, cache: int | None = None
    ) -> None:
        """The cache is half of the staged share, unless it is given."""
        self._bench, self._store, self._workload = bench, store, workload
        self._source, self._samples = bench.workload(workload, times=times), bench.samples(workload, times)
        self._shard_samples = -(-self._samples // shards)
        self._bucket = store.origin.new_bucket()
        self._prepare("reshard", self._source, f"{self._bucket}/even", "--world-size", 1, "--shards", shards)
        planned = self._manifest("even/manifest.json")["datasets"][0]["shards"]
        self.cache = cache or sum(shard["staged_bytes"] for shard in planned) // 2
        files = "--from", f"{self._bucket}/even", "-o", f"{self._bucket}/cached.json"
        self._prepare("plan", *files, "--cache", self.cache)
        self._block_samples = self._manifest("cached.json")["cache"]["blocks"][0] * self._shard_samples
        self.stored_bytes = {"shardtool": sum(shard["bytes"] for shard in planned)}
        if bench.peers:
            try:
                self.stored_bytes["litdata"] = self._upload_chunks()
            except Failure as failure:
                bench.failed("litdata", failure)

    def _prepare(self, *arguments: object) -> None:
        run(shardtool(*arguments), self._store.origin.environment)

    def _manifest(self, key: str) -> dict:
        return json.load(
            self._store.origin.client.get_object(Bucket=self._bucket.removeprefix("s3://"), Key=key)["Body"]
        )

    def _upload_chunks(self) -> int:
        settings = LITDATA_SETTINGS[self._workload][0], self._shard_samples
        folder = self._bench.cached(
            f"litdata-{self._source.name}-{settings[0]}-{settings[1]}",
            lambda out: program("convert_for_peer", "litdata", self._source, out, *settings),
        )
        self._store.origin.upload(folder, f"{self._bucket}/litdata")
        return sum(path.stat().st_size for path in folder.glob("*.bin"))

    def _loop(self, library: str, source: str, local: Path, *options: object) -> list[object]:
        sizes = "--samples", self._samples, "--block-samples", self._block_samples
        loop = program("stream_epochs", library, f"{self._bucket}/{source}", local, *sizes, *options)
        return [*loop, "--counter", self._store.counter]

    def _from_empty_disk(self, library: str, source: str, *options: object) -> Contender:
        local = self._bench.scratch / f"cache-{library}"
        objects = self._bench.scratch / "minio" / self._bucket.removeprefix("s3://")
        return Contender(
            library,
            self._loop(library, source, local, *options),
            output=local,
            environment=self._store.distant.environment,
            before=lambda: warm(objects / ("litdata" if library == "litdata" else "even")),
        )

    def shardtool(self, *options: object) -> Contender:
        """The options are those of the program `stream_epochs`."""
        return self._from_empty_disk("shardtool", "cached.json", *options)

    def litdata(self, *options: object) -> Contender | None:
        """It runs only without workers. With two, its first run did not end within 20 minutes."""
        if "litdata" not in self.stored_bytes or options[options.index("--workers") + 1]:
            return None
        own = "--batch-decode", LITDATA_SETTINGS[self._workload][1], "--max-pre-download", LITDATA_MAX_PRE_DOWNLOAD
        return self._from_empty_disk("litdata", "litdata", "--cache", self.cache, *own, *options)

    def staged(self, *options: object) -> Contender:
        local = self._bench.scratch / "staged"
        return Contender(
            "staged",
            self._loop("shardtool", "even/manifest.json", local, *options),
            environment=self._store.distant.environment,
            setup=lambda: self._prepare("stage", f"{self._bucket}/even/manifest.json", "--to", local),
            before=lambda: warm(local),
        )
