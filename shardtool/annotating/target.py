"""The dataset that is to be annotated, and the columns that it may be given."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa

from shardtool.core import arrays, urls
from shardtool.core.errors import BadInput, UsageError
from shardtool.core.runs import running_totals
from shardtool.core.samples import FILE, INDEX, KEY, ROW
from shardtool.documents.dataset import Annotation, Dataset
from shardtool.documents.index import INDEX_NAME, Index
from shardtool.engines import Report
from shardtool.expressions import Queried, read_columns
from shardtool.formats import KINDS
from shardtool.formats.base import DataFile, Findings, ReadSettings
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables.casting import Categories
from shardtool.formats.tables.schemas import decode_schema
from shardtool.sources.finding import sole_index
from shardtool.sources.listing import list_files, side_file_problems, side_files
from shardtool.sources.samples import Samples
from shardtool.sources.sniffing import shard_file
from shardtool.sources.source import refuse_fatal
from shardtool.sources.stream import Stream
from shardtool.storage import Entry, Storage

WORK = ".work"  # Each job has a folder in this one, for its spill and its receipts.

is_reserved = re.compile(r"__.+__|").fullmatch  # names like __key__, and the empty name


@dataclass(frozen=True)
class Target:
    storage: Storage
    index: Index
    index_url: str
    root: str
    entries: list[Entry]  # of the shards
    overwrite: bool

    @classmethod
    def at(cls, url: str, storage: Storage, overwrite: bool) -> "Target":
        listing = list_files([url], storage)
        if not (indexed := sole_index(listing, [url])):
            if inner := [file.folder for file in listing.files if file.path.partition("/")[2] == INDEX_NAME]:
                raise BadInput(f"{url} holds several datasets. Annotate one at a time: {', '.join(inner[:5])}.")
            raise BadInput(
                f"{url} has no index to record annotations in. Reshard it, or write one with `shardtool inspect "
                "--save-index FILE` and annotate that file."
            )
        refuse_fatal(listing.problems)
        index_url = urls.join(url, INDEX_NAME) if listing.folders else url
        if urls.is_web(index_url):
            raise UsageError(f"Cannot write to {url}: HTTP is read-only. Annotate a copy from `inspect --save-index`.")
        entries = [file.entry for file in listing.files]
        storage = storage.granting((entry.url for entry in entries), urls.parent(index_url))
        return cls(storage, indexed[0], index_url, indexed[1], entries, overwrite)

    @property
    def dataset(self) -> Dataset:
        return self.index.dataset

    @property
    def queried(self) -> Queried:
        return Queried(self.dataset, self.root, 0, str(self.root))

    @property
    def bytes(self) -> int:
        return sum(entry.size for entry in self.entries)

    @functools.cached_property
    def starts(self) -> list[int]:
        """The place of each shard's first sample, and then the number of samples."""
        starts: list[int] = running_totals([shard.rows for shard in self.dataset.shards]).tolist()
        return starts

    def folder(self, *names: str) -> str:
        """It lies beside the index, since the folder of raw files may be read-only."""
        return urls.join(urls.parent(self.index_url), "annotations", *names)

    def samples(self, shard: int, report: Report, *, annotated: bool = False) -> Iterator[Samples]:
        """A shard that has changed since it was indexed is refused."""
        dataset, kind = self.dataset, KINDS[self.dataset.format]
        reading = ReadSettings(self.storage, dataset.csv_options, self._schema if kind == "table" else None)
        stream = Stream(reading, kind, kind, skip_bad=False)
        sides = side_files(dataset.annotations if annotated else (), self.root, shard)
        return stream.samples(
            dataclasses.replace(self._file(shard), annotations=sides), shard, Findings(), Categories(), report
        )

    def columns(self, shard: int, names: Sequence[str]) -> pa.Table:
        """Columns, fields, annotations, origins or `__index__`."""
        if self.dataset.format == "parquet" and self.entries[shard].is_on_disk:
            with OpenFile(self._file(shard), ReadSettings(self.storage)) as source:
                source.packed()  # Reading a few columns checks only the size, and here the hash is cheap.
        table = pa.table({INDEX: arrays.from_numpy(np.arange(*self.starts[shard : shard + 2]))})
        if stored := [name for name in names if name != INDEX]:
            table = read_columns(self.storage, self.queried, shard, stored).append_column(INDEX, table[INDEX])
        return table.select(names)

    def _file(self, shard: int) -> DataFile:
        return shard_file(self.storage, self.dataset, self.dataset.shards[shard], self.entries[shard], checked=True)

    def where(self, place: int) -> str:
        shard = bisect.bisect_right(self.starts, place) - 1
        return f"{self.entries[shard].url}, row {place - self.starts[shard]}"

    @functools.cached_property
    def _schema(self) -> pa.Schema:
        return decode_schema(self.dataset.schema) if self.dataset.schema else pa.schema([])

    @functools.cached_property
    def _fixed_names(self) -> dict[str, None]:
        origins = self.dataset.origins
        return dict.fromkeys([*self.index.fields, *self._schema.names, *(origins.columns if origins else ())])

    @property
    def names(self) -> list[str]:
        """The columns that a join's key may name, or may name a field of."""
        dataset = self.dataset
        implied = [KEY] * (dataset.format == "tar") + [FILE, ROW] * (dataset.arrangement == "source") + [INDEX]
        return [*self._fixed_names, *(name for each in dataset.annotations for name in each.columns), *implied]

    def check_free(self, names: Sequence[str]) -> None:
        """Refuses new columns that would hide others."""
        dataset, where = self.dataset, urls.parent(self.index_url)
        rename = "Give the new column another name, or choose the columns with --columns NAME,NEW=OLD."
        for name in names:
            if is_reserved(name):
                raise BadInput(f"{name!r} cannot name a column, since names like __key__ are shardtool's own. {rename}")
            if name in self._fixed_names:
                raise BadInput(f"{where} already has the column {name!r}, and no shard is rewritten. {rename}")
            if not self.overwrite and any(name in each.columns for each in dataset.annotations):
                raise BadInput(f"{where} already has the annotation {name!r}. Pass --overwrite to replace it.")

    def is_intact(self, annotation: Annotation) -> bool:
        alone = msgspec.structs.replace(self.dataset, origins=None, annotations=[annotation])
        return not side_file_problems(self.storage, alone, self.root, hashing=True)

    def without(self, annotations: Sequence[Annotation]) -> "Target":
        return self._with([each for each in self.dataset.annotations if each not in annotations])

    def with_annotation(self, new: Annotation) -> "Target":
        if new in self.dataset.annotations:
            return self
        self.check_free(new.columns)
        rest = [
            msgspec.structs.replace(each, columns=left)
            for each in self.dataset.annotations
            if (left := [name for name in each.columns if name not in new.columns])
        ]
        return self._with([*rest, new])

    def _with(self, annotations: list[Annotation]) -> "Target":
        dataset = msgspec.structs.replace(self.dataset, annotations=annotations)
        return dataclasses.replace(self, index=msgspec.structs.replace(self.index, dataset=dataset))
