"""A digest of the samples in some files that ignores their order, their files and how they are batched."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.hashing import mix
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.engines import Engine, Report
from shardtool.formats.base import DataFile, Findings, Problem
from shardtool.formats.tables.casting import Categories, conform
from shardtool.formats.tar.building import fields_of, original_key
from shardtool.sources import keys
from shardtool.sources.content import hash_bytes, hash_rows
from shardtool.sources.samples import Samples
from shardtool.sources.stream import Stream
from shardtool.storage.backend import Missing
from shardtool.verification.operations import count_packed_tokens

_SPARE_KEY = re.compile(rb"\d{5,}-\d{9,}")


@dataclass
class Digest:
    samples: int = 0
    total: int = 0  # the sum of their hashes. With an exclusive or, repeated samples would cancel out.
    tokens: int = 0  # in packs
    skipped: int = 0
    key_hashes: list[keys.KeyHashes] = field(default_factory=list)
    faults: list[Problem] = field(default_factory=list)


def summed(digests: Sequence[Digest]) -> Digest:
    return Digest(
        sum(each.samples for each in digests),
        sum(each.total for each in digests) % 2**64,
        sum(each.tokens for each in digests),
        sum(each.skipped for each in digests),
        [hashes for each in digests for hashes in each.key_hashes],
        [fault for each in digests for fault in each.faults],
    )


@dataclass(frozen=True)
class Digester:
    stream: Stream
    hashes: bool  # Otherwise samples are only counted.
    keys_are_made_up: bool
    schema: pa.Schema | None = None  # the types that both sides are compared in
    key_column: str = ""
    wanted: keys.KeySet | None = None  # Without it, the keys are collected.
    select: Callable[[Samples], Samples] | None = None  # those of one split
    packed_length: int = 0  # of the rows, if their tokens are to be counted

    def digests(
        self, files: Sequence[DataFile], phase: str, engine: Engine, progress: ProgressCallback | None
    ) -> list[Digest]:
        meter = Meter(progress, phase, sum(file.entry.size for file in files))
        digests = engine.map(self._of_file, list(enumerate(files)), meter.advance)
        meter.finish()
        return digests

    def _of_file(self, numbered: tuple[int, DataFile], report: Report) -> Digest:
        (number, file), digest, findings = numbered, Digest(), Findings()
        try:
            for samples in self.stream.samples(file, number, findings, Categories(), report):
                if own := self.select(samples) if self.select else samples:
                    self._add(own, digest)
        except (BadInput, Missing) as error:
            return Digest(faults=[Problem(file.name, error.fault, remedy="", code="damaged")])
        digest.faults = [each for each in findings.problems if each.fatal and not each.acceptable]
        digest.skipped = len(findings.skipped)
        return digest

    def _add(self, samples: Samples, digest: Digest) -> None:
        if self.packed_length:
            digest.tokens += count_packed_tokens(samples, self.packed_length)
        if not self.hashes:
            digest.samples += len(samples)
            return
        batch = samples.stored(self.stream.target)
        if column := self.key_column:
            key_hashes = keys.hash_keys(keys.as_text(samples.column(column), column, samples.file))
            if self.wanted:
                batch = batch.filter(arrays.from_numpy(self.wanted.contains(key_hashes)))
            else:
                digest.key_hashes.append(key_hashes)
        if self.schema is not None:
            # Columns that the schema lacks stay, so that losing one shows.
            extra = [each for each in batch.schema if each.name not in self.schema.names]
            batch = conform(batch, pa.schema([*self.schema, *extra]), samples.file)
        if self.stream.target == "tar":
            hashes = hash_bytes(map(self._tar_sample, batch["key"].to_pylist(), batch["data"].to_pylist()))
        else:
            hashes = hash_rows(batch)
        digest.samples += len(batch)
        digest.total += int(mix(hashes).sum(dtype=np.uint64))

    def _tar_sample(self, key: bytes, data: bytes) -> bytes:
        key = b"" if self.keys_are_made_up and _SPARE_KEY.fullmatch(key) else original_key(key)
        return repr((key, sorted((name, xxh3_64_intdigest(value)) for name, value in fields_of(data).items()))).encode()
