"""The codes of problems, by which a user accepts a doubt."""

from collections.abc import Sequence
from typing import Literal, get_args

from shardtool.core.arguments import comma_list, one_of

Code = Literal[
    "damaged",  # a file or sample that --skip-bad can leave out
    "invalid",  # data that cannot be taken as it is
    "missing",
    "repeated",  # the same samples are there twice
    "mixed",  # files or columns that do not fit together
    "splits",
    "classes",
    "tokens",  # datasets whose token ids or packs do not mean the same
    "skewed",  # ranks or blocks would see very different labels
    "unaligned",  # an aligned party's batches may not match the others'
    "ambiguous",  # two readings fit
    "one-object",  # a table that is wrapped in one JSON object
    "paths",  # a table names media that it does not hold
    "unsupported",
    "left-out",
    "oddity",
    "same-map",  # the earlier results of --map may be stale
    "local-copy",  # the staged copy of a manifest may be stale
]
Accepted = frozenset[str]
ACCEPTABLE: Accepted = frozenset(get_args(Code)) - {"damaged", "invalid"}


def accepted_codes(given: str | Sequence[str] | None) -> Accepted:
    codes = [code for each in comma_list(given or []) for code in comma_list(each)]
    for code in codes:
        one_of("--accept", code, sorted(ACCEPTABLE))
    return frozenset(codes)
