"""A rerun knows its own dataset by the job's hash, so no release may change the hash of an earlier job."""

import dataclasses

from shardtool.core.arguments import Topology
from shardtool.resharding.options import Options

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
