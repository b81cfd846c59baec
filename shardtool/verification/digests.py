"""A digest of samples that ignores their order, their files and how they are batched."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from shardtool.core.permutation import mix
from shardtool.formats import Kind
from shardtool.formats.tar.building import fields_of, original_key
from shardtool.sources.content import hash_bytes, hash_rows

_SPARE_KEY = re.compile(rb"\d{5,}-\d{9,}")


@dataclass
class Digest:
    """The sum of the samples' hashes. An exclusive or would not do, because repeated samples would cancel out."""

    samples: int = 0
    total: int = 0

    def add(self, other: "Digest") -> None:
        self.samples += other.samples
        self.total = (self.total + other.total) % 2**64


def digest_of(batch: pa.RecordBatch, kind: Kind, keys_are_made_up: bool) -> Digest:
    if kind == "tar":
        pairs = zip(batch["key"].to_pylist(), batch["data"].to_pylist(), strict=True)
        hashes = hash_bytes(_tar_sample(key, data, keys_are_made_up) for key, data in pairs)
    else:
        hashes = hash_rows(batch)
    return Digest(len(batch), int(mix(hashes).sum(dtype=np.uint64)))


def _tar_sample(key: bytes, data: bytes, keys_are_made_up: bool) -> bytes:
    key = b"" if keys_are_made_up and _SPARE_KEY.fullmatch(key) else original_key(key)
    return repr((key, sorted((name, xxh3_64_intdigest(value)) for name, value in fields_of(data).items()))).encode()
