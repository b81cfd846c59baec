"""The description of a dataset, which indexes and manifests share."""

import builtins
import re
from typing import Annotated, Literal

import msgspec

from shardtool.core import limits, urls
from shardtool.documents.codec import Count, Positive, Readable, Record

FormatName = Literal["tar", "parquet", "arrow", "jsonl", "csv"]
# "source" was never resharded, and "sequential" was resharded without a shuffle. "assigned" is from --rank-by.
Arrangement = Literal["source", "sequential", "shuffled", "aligned", "grouped", "assigned"]

_HASH = re.compile(r"[0-9a-f]{32}")
# fsspec drivers that run programs, unpickle or write caches. A stranger's document may not choose one.
_ACTIVE_DRIVER = re.compile(r".*::.*|.*cached?|dask|git|reference|generic|asyncwrapper|jupyter|jlab")


class CsvDialect(Record, kw_only=True):
    """How one CSV file is laid out."""

    encoding: str
    delimiter: Annotated[str, msgspec.Meta(pattern=r'^[^"\r\n]\Z')]
    quote: Annotated[str, msgspec.Meta(pattern=r"""^["']?\Z""")] = ""
    backslashes: bool = False  # before a quotation mark within a cell, as Spark writes
    spaced: bool = False  # Spaces after a delimiter belong to no cell.
    skip_lines: Count = 0
    header: bool = False
    width: Annotated[int, msgspec.Meta(ge=0, le=2**27)] = 0
    blank_rows: bool = False  # In a file of one column, a blank line is a null.
    totals: bool = False  # The last row is no sample.

    def check(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f"the encoding {self.encoding!r} is unknown") from None


class Shard(Record, kw_only=True):
    path: str
    bytes: Count
    rows: Count
    hash: str
    staged_bytes: Count
    constants: dict[str, int | str | None] | None = None  # columns that Hive-style folder names hold
    dialect: CsvDialect | None = None  # of a CSV file. Releases before version 3 stored none.
    groups_hash: str = ""  # of the file that lists the lengths of its groups
    windows: Count = 0  # only in a manifest, and only if grouped
    labels: builtins.bytes | None = None  # if unshuffled, a sample of its labels. It is empty if there are none.

    @property
    def disk_bytes(self) -> int:
        """About what it takes on a node's disk, where each row also has a check of four bytes."""
        return self.staged_bytes + 4 * self.rows

    @property
    def groups_path(self) -> str:
        return f"groups/{urls.name('/' + self.path).partition('.')[0]}.json"


class Dataset(Record, kw_only=True):
    root: str  # relative to the document's folder where both are in one store
    absolute_root: str = ""  # This is tried if `root` fails, as when the document was moved without its data.
    format: FormatName
    arrangement: Arrangement
    schema: str = ""  # Arrow IPC in base64
    csv_options: dict[str, str] = {}
    columns: list[str] | None = None
    sequences: list[Positive] = []  # rows of each source file, if "sequential"
    rank_shards: list[Positive] = []  # how many consecutive shards each rank has, if "assigned"
    alignment: str = ""  # a hash of the keys and of the seed that placed them. Only a manifest has it.
    shards: list[Shard]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    def check(self) -> None:
        if len(self.shards) > limits.SHARDS:
            raise ValueError(f"a dataset has {len(self.shards):,} shards, over the limit of {limits.SHARDS:,}")
        if not 0 < self.rows < 2**62:
            raise ValueError(f"a dataset has {len(self.shards):,} shards and {self.rows:,} rows")
        for root in (self.root, self.absolute_root):
            if "\0" in root or _ACTIVE_DRIVER.fullmatch(urls.scheme(root)):
                raise ValueError(f"the root {root!r} is not a plain path or URL")
        if self.sequences and sum(self.sequences) != self.rows:
            raise ValueError("the sequences do not add up to the rows")
        if sum(self.rank_shards) != (len(self.shards) if self.arrangement == "assigned" else 0):
            raise ValueError("the ranks' shards do not add up")
        for shard in self.shards:
            path = shard.path
            if not urls.stays_inside(path):
                raise ValueError(f"the shard path {path!r} leads outside the dataset")
            if not _HASH.fullmatch(shard.hash) or shard.windows > shard.rows:
                raise ValueError(f"the entry of {path!r} is malformed")
            if shard.dialect:
                shard.dialect.check()

    def seen_from(self, root: str, document_url: str) -> "Dataset":
        """This dataset, lying at `root`, as the document at `document_url` should refer to it."""
        path = urls.reference(root, urls.parent(document_url))
        inside = urls.contains(root, document_url)
        return msgspec.structs.replace(
            self, root=path or str(root), absolute_root="" if inside or not path else str(root)
        )

    def named_from(self, document_url: str) -> str:
        """Where `root` leads, whether the dataset is there or not."""
        return urls.location(self.root) if urls.scheme(self.root) else urls.join(urls.parent(document_url), self.root)

    def locate(self, storage: Readable, document_url: str) -> str:
        """Where the dataset lies now."""
        root = self.named_from(document_url)
        if self.absolute_root in ("", str(root)):
            return root
        # Every resharded dataset has the same file names, so a name alone does not show that this is the one.
        first = self.shards[0]
        near = storage.stat(urls.join(root, first.path))
        if near and near.size == first.bytes:
            return root
        return root if near and not storage.stat(urls.join(self.absolute_root, first.path)) else self.absolute_root
