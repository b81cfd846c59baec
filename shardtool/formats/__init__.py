"""The registry of formats. Each has a line here, and a module or folder of its name, which follows `protocols`.

The lines hold all that is needed to recognise a file. So a module, and pyarrow with it, is imported only when its
format is read.
"""

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, cast

if TYPE_CHECKING:
    from shardtool.formats.protocols import Parser

# How samples are held in memory: whole tar members, lines of JSON, or the rows of a table.
Kind = Literal["tar", "lines", "table"]


@dataclass(frozen=True)
class Format:
    name: str
    title: str  # for messages
    sample: str  # what one sample is, to follow "a sample"
    kind: Kind = "table"
    output: str = "parquet"  # what `reshard` writes unless it is told otherwise
    extensions: tuple[str, ...] = ()  # these decide only where the content does not
    magic: bytes = b""  # a pattern for the first bytes of a binary file
    companion: str = ""  # a pattern for the name of a file that describes the data files
    companion_endings: tuple[str, str] | None = None  # of a data file and its companion, if only these differ
    read_as: str = ""  # the --read-as that chooses it
    is_stageable: bool = False  # `plan` and `stage` take its files as they are
    is_self_counting: bool = False  # a few bytes of a file tell its samples and their types
    is_ranged: bool = False  # a part of a remote file can be read without the rest

    @property
    def summary(self) -> str:
        return f"{self.title.removeprefix('a ')}, a sample {self.sample}"


FORMATS = {
    each.name: each
    for each in (
        Format(
            "tar",
            "a tar",
            "for each key",
            kind="tar",
            output="tar",
            extensions=("tar", "tgz", "tzst", "txz", "tbz2"),
            is_stageable=True,
        ),
        Format(
            "parquet",
            "Parquet",
            "a row",
            extensions=("parquet", "pq", "parq"),
            magic=rb"PAR[1E]",
            is_stageable=True,
            is_self_counting=True,
        ),
        Format(
            "arrow",
            "Arrow",
            "a row",
            output="arrow",
            extensions=("arrow", "arrows", "feather", "ipc"),
            magic=rb"(?s)ARROW1\0\0|\xff{4}.{4}[\x01-\x40]\0\0\0",
            is_stageable=True,
        ),
        Format(
            "jsonl",
            "JSON",
            "an object",
            kind="lines",
            output="jsonl",
            extensions=("jsonl", "ndjson", "jsonlines", "json"),
            is_stageable=True,
        ),
        Format("csv", "CSV", "a row", extensions=("csv", "tsv", "tab", "psv"), read_as="csv", is_stageable=True),
        Format("files", "loose files", "a file", kind="tar", output="tar", read_as="files"),
        Format("embedded", "a table with its media", "a row"),
        Format("lines", "text", "a line", read_as="lines", is_ranged=True),
        Format("npy", "NumPy arrays", "a row", read_as="rows", is_self_counting=True, is_ranged=True),
        Format(
            "megatron",
            "Megatron tokens",
            "a document",
            companion=r".*\.idx(\.(gz|zstd?|xz|bz2|lz4))?",
            companion_endings=(".bin", ".idx"),
            is_ranged=True,
        ),
        Format("mds", "Mosaic MDS", "a record", companion=r"index\.json", is_self_counting=True, is_ranged=True),
    )
}
KINDS = {name: each.kind for name, each in FORMATS.items()}
SHARD_FORMATS = ("tar", "parquet", "arrow", "jsonl")


def format_named(name: str) -> "Parser":
    return cast("Parser", importlib.import_module(f"shardtool.formats.{name}"))
