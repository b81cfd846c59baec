"""The description of a dataset, which indexes and manifests share."""

import builtins
import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from shardtool.core import limits, urls
from shardtool.core.samples import FILE, ROW, TOKENS
from shardtool.documents.codec import Count, Part, Positive, Readable, Record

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
    # Only a file that was planned unread, from a published count, has one. `hash` then only tells it from other files.
    version: str = ""

    @property
    def disk_bytes(self) -> int:
        """About what it takes on a node's disk, where each row also has a check of four bytes."""
        return self.staged_bytes + 4 * self.rows

    @property
    def checksum(self) -> str:
        """The hash of its bytes, or "" if that is not known."""
        return "" if self.version else self.hash

    @property
    def groups_path(self) -> str:
        return f"groups/{urls.name('/' + self.path).partition('.')[0]}.json"


class Annotation(Record, kw_only=True):
    """Columns beside a dataset's shards. Each shard has one Parquet file of them, row for row."""

    folder: str  # relative to the dataset's root, or a URL or an absolute path if it is in another store
    schema: str  # Arrow IPC in base64
    columns: list[str]  # those in use. A later annotation may have replaced the others.
    hashes: list[str]  # These three have an item for each file.
    sizes: list[Count]
    staged_sizes: list[Count]

    @staticmethod
    def file_name(shard: int) -> str:
        """It does not end in .parquet, so that no pattern for the shards takes it for one."""
        return f"{shard:05}.annotation"

    def located(self, dataset_root: str) -> str:
        is_elsewhere = urls.scheme(self.folder) or self.folder.startswith("/")
        return urls.location(self.folder) if is_elsewhere else urls.join(dataset_root, self.folder)

    def check(self, shards: int) -> None:
        _check_locations(self.folder)
        is_whole = len(self.hashes) == len(self.sizes) == len(self.staged_sizes) == shards
        if not is_whole or not all(map(_HASH.fullmatch, self.hashes)):
            raise ValueError(f"the annotation in {self.folder!r} does not fit the shards")


def dataset_names(roots: Sequence[str]) -> list[str]:
    """The last part of each root, unless two share it."""
    names = [urls.name(root) for root in roots]
    counts = Counter(names)
    return [name if name and counts[name] == 1 else str(root) for name, root in zip(names, roots, strict=True)]


def shared_classes(lists: Sequence[list[str]]) -> list[str]:
    """The longest list of classes if it begins with each of the others, and otherwise none."""
    longest = max(lists, key=len, default=[])
    return longest if all(each == longest[: len(each)] for each in lists) else []


def _check_locations(*locations: str) -> None:
    if odd := [each for each in locations if "\0" in each or _ACTIVE_DRIVER.fullmatch(urls.scheme(each))]:
        raise ValueError(f"the root {odd[0]!r} is not a plain path or URL")


class Selected(Record, kw_only=True):
    """What --where, --repeat and --balance-by have made of a dataset."""

    samples: Count  # that are read at all
    least: float  # These two bound how often such a sample is read in a pass, on average.
    most: float
    has_fractions: bool = False
    digest: str = ""  # if aligned, a hash that does not depend on the shards
    entries: list[Count]  # of each shard
    part: Part


class Excluded(Record, kw_only=True):
    """What --exclude has taken out of a dataset."""

    samples: Count = 0
    documents: Count = 0  # of the packs that remain
    padding_id: Count = 0  # that takes their place
    digest: str = ""  # as that of a selection
    part: Part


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
    classes: list[str] | None = None  # The manifest repeats those of the index, unless an earlier release wrote it.
    origins: Annotation | None = None  # where `reshard` took each sample from
    annotations: list[Annotation] = []
    saved_index: str = ""  # the file that its annotations are from, written as their folders are
    pattern: str = ""  # where --refresh looks, written likewise. Only a manifest has this and the next five.
    shared_fields: list[str] = []  # that all its samples had, if it has no schema
    first_shards: Count = 0  # how many it had before it first grew, or 0 if it never has
    selection: Selected | None = None
    excluded: Excluded | None = None
    kinds: Part | None = None  # each sample's value and length, for buckets
    shards: list[Shard]

    @property
    def parts(self) -> list[Part]:
        """Each has a piece for each shard."""
        return [each.part for each in (self.selection, self.excluded) if each] + ([self.kinds] if self.kinds else [])

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def dropped_tars(self) -> set[str]:
        """The paths of those that were planned unread, and have no selected sample. They may be faulty or gone."""
        pairs = zip(self.shards, self.selection.entries, strict=True) if self.selection else ()
        return {shard.path for shard, entries in pairs if shard.version and not entries}

    @property
    def origin_columns(self) -> list[str]:
        """What `with_origin` adds to a sample."""
        return [name for name in self.origins.columns if name != TOKENS] if self.origins else [FILE, ROW]

    def check(self) -> None:
        if len(self.shards) > limits.SHARDS:
            raise ValueError(f"a dataset has {len(self.shards):,} shards, over the limit of {limits.SHARDS:,}")
        if not 0 < self.rows < 2**62:
            raise ValueError(f"a dataset has {len(self.shards):,} shards and {self.rows:,} rows")
        _check_locations(self.root, self.absolute_root, self.saved_index, self.pattern)
        for annotation in filter(None, [self.origins, *self.annotations]):
            annotation.check(len(self.shards))
        by_shard = [part.sizes for part in self.parts] + ([self.selection.entries] if self.selection else [])
        if any(len(each) != len(self.shards) for each in by_shard):
            raise ValueError("the selection does not fit the shards")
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
