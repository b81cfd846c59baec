"""The description of a dataset, which indexes and manifests share."""

import re
from typing import Literal

import msgspec

from shardtool import limits
from shardtool.documents.codec import Count, Positive, Record
from shardtool.errors import redact
from shardtool.storage import Storage, urls

FormatName = Literal["tar", "parquet", "arrow", "jsonl", "csv"]
# "source" was never resharded, and "sequential" was resharded without a shuffle.
Arrangement = Literal["source", "sequential", "shuffled", "aligned", "grouped"]

_HASH = re.compile(r"[0-9a-f]{32}")


class Shard(Record, kw_only=True):
    path: str
    bytes: Count
    rows: Count
    hash: str
    staged_bytes: Count
    constants: dict[str, int | str | None] | None = None  # columns that Hive-style folder names hold
    groups_hash: str = ""  # of the file that lists the lengths of its groups
    windows: Count = 0  # only in a manifest, and only if grouped

    @property
    def groups_path(self) -> str:
        return f"groups/{urls.name('/' + self.path).partition('.')[0]}.json"


class Dataset(Record, kw_only=True):
    root: str  # relative to the document's folder where both are in one store
    absolute_root: str = ""  # tried second, for a document that was moved alone
    format: FormatName
    arrangement: Arrangement
    schema: str = ""  # Arrow IPC in base64
    csv_options: dict[str, str] = {}
    columns: list[str] | None = None
    sequences: list[Positive] = []  # rows of each source file, if "sequential"
    shards: list[Shard]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    def check(self) -> None:
        if not 0 < len(self.shards) <= limits.SHARDS or not 0 < self.rows < 2**62:
            raise ValueError(f"a dataset has {len(self.shards):,} shards and {self.rows:,} rows")
        if "\0" in self.root + self.absolute_root or "::" in urls.scheme(self.root) + urls.scheme(self.absolute_root):
            raise ValueError("a dataset's root is not a plain path or URL")
        if self.sequences and sum(self.sequences) != self.rows:
            raise ValueError("the sequences do not add up to the rows")
        for shard in self.shards:
            path = shard.path
            if not path or path[0] == "/" or "\0" in path or (".." in path and ".." in path.split("/")):
                raise ValueError(f"the shard path {path!r} leads outside the dataset")
            if not _HASH.fullmatch(shard.hash) or shard.windows > shard.rows:
                raise ValueError(f"the entry of {path!r} is malformed")

    def seen_from(self, root: str, document_url: str) -> "Dataset":
        """This dataset, lying at `root`, as the document at `document_url` should refer to it."""
        path = urls.relative(root, urls.parent(document_url))
        inside = urls.contains(root, document_url)
        return msgspec.structs.replace(
            self, root=path or redact(root), absolute_root="" if inside or not path else redact(root)
        )

    def locate(self, storage: Storage, document_url: str) -> str:
        """Where the dataset lies now."""
        root = self.root if urls.scheme(self.root) else urls.join(urls.parent(document_url), self.root)
        if self.absolute_root not in ("", redact(root)) and not storage.stat(urls.join(root, self.shards[0].path)):
            return self.absolute_root
        return root
