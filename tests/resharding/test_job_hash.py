"""A rerun knows its own dataset by the job's hash, so no release may change the hash of an earlier job."""

import dataclasses

import msgspec
import pytest

import shardtool
from shardtool.core.arguments import Topology
from shardtool.documents import codec
from shardtool.documents.index import Index
from shardtool.documents.manifest import Manifest
from shardtool.resharding.options import Options
from shardtool.storage import Storage
from tests.support.data import make_source

PLAIN = (Topology((2, 2)), None, 256_000_000, 0, True, "tar", None, None, None, None, False, {})
ALIGNED = (
    Topology((1, 3)),
    8,
    None,
    -7,
    True,
    "parquet",
    "id",
    "k",
    None,
    None,
    True,
    {"quote": "none", "decimal": ","},
)


@dataclasses.dataclass(frozen=True)
class LaterOptions(Options):
    pack: int | None = None
    split: dict[str, float] = dataclasses.field(default_factory=dict)


def test_jobs_have_the_hashes_that_release_1_gave_them():
    assert Options(*PLAIN).job("inputs") == "bcebb09ac5842971bb6ec900a2710eea"
    assert Options(*ALIGNED).job(None) == "45983b63e1c1c273700b7ee5a1eb263f"


def test_a_new_option_changes_the_hash_only_where_it_is_used():
    unused, *used = (LaterOptions(*PLAIN, **new).job("inputs") for new in ({}, {"pack": 0}, {"split": {"a": 1.0}}))
    assert unused == Options(*PLAIN).job("inputs")
    assert len({unused, *used}) == 3


@pytest.mark.parametrize("lost", [None, "the same bytes", "other bytes"])
def test_a_rerun_or_repair_keeps_the_order_of_an_earlier_release(tmp_path, lost):
    raw, even = make_source(tmp_path / "raw", [40]), tmp_path / "even"
    new_digest = shardtool.reshard(raw, even, nodes=2, align_by="id").key_digest
    storage, path = Storage(None), even / "manifest.json"
    old = msgspec.structs.replace(codec.read(storage, storage.stat(str(path)), Manifest), order="feistel-1")
    path.write_bytes(codec.encode(old))
    if lost:
        (even / "shards/shard-00001.parquet").unlink()
    if lost == "other bytes":  # as if another version of pyarrow had written it
        index = codec.read(storage, storage.stat(str(even / "index.json")), Index)
        index.dataset.shards[1].hash = "0" * 32
        (even / "index.json").write_bytes(codec.encode(index))
    again = shardtool.reshard(raw, even, nodes=2, align_by="id")
    assert path.read_bytes() == codec.encode(old) and again.key_digest == old.key_digest() != new_digest
    assert again.reused_shards == (1 if lost else 2) and shardtool.verify(even).problems == []
