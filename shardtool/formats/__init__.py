"""File formats, each behind the protocol in `base`."""

import importlib
from typing import TYPE_CHECKING, Literal, cast

if TYPE_CHECKING:
    from shardtool.formats.base import Format, ShardFormat

# How samples are held in memory: whole tar members, lines of JSON, or the rows of a table.
Kind = Literal["tar", "lines", "table"]

KINDS: dict[str, Kind] = {
    "tar": "tar",
    "files": "tar",
    "jsonl": "lines",
    "parquet": "table",
    "arrow": "table",
    "csv": "table",
}
SHARD_FORMATS = ("tar", "parquet", "arrow", "jsonl")


def format_named(name: str) -> "Format":
    # Imported late, so that reading staged tars never loads pyarrow.
    return cast("Format", importlib.import_module(f"shardtool.formats.{name}"))


def shard_format_named(name: str) -> "ShardFormat":
    return cast("ShardFormat", format_named(name))
