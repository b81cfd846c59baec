"""--refresh: taking in the files that have appeared. They follow a dataset's old shards, which keep their numbers."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from msgspec.structs import replace

from shardtool.core import urls
from shardtool.core.errors import BadInput, UsageError
from shardtool.documents.dataset import Annotation, Dataset, Shard, dataset_names
from shardtool.documents.manifest import Manifest
from shardtool.formats import unread
from shardtool.formats.base import Description, Findings, Problem, RecordKind
from shardtool.planning import doubts
from shardtool.planning.columns import keep_same_columns
from shardtool.planning.datasets import Inputs, LocatedDataset, pattern_of
from shardtool.sources.finding import sole_index
from shardtool.sources.indexing import index_of
from shardtool.sources.listing import Listing, list_files
from shardtool.sources.sniffing import Sniffed
from shardtool.sources.source import accepted_among, refuse_fatal, settled

if TYPE_CHECKING:
    import pyarrow as pa

_QUOTED_WILDCARD = re.compile("%7B|%7D|%2C|%2A|%5B|%5D")
_APART = "Rewrite it to match, or move it elsewhere and take it in with --add."


@dataclass(frozen=True)
class Growth:
    """What --refresh has found for one dataset."""

    name: str
    shards: int
    samples: int
    is_indexed: bool  # Only the files in its saved index were considered.


class Refreshed(NamedTuple):
    located: list[LocatedDataset]  # all of the manifest's. Their parts do not cover the new shards yet.
    growth: list[Growth]
    accepted: set[str]


def refreshed(
    old: Manifest, located: list[LocatedDataset], named: list[str], columns: list[str] | None, inputs: Inputs
) -> Refreshed:
    """It looks where the datasets were first found, or else only at the `named` locations."""
    located, names = list(located), dataset_names([each.root for each in located])
    growth, accepted, tails, before = [], set(), [], list(located)
    wanted = _named_anew(located, named, inputs) if named else _named_before(located, inputs)
    # A file that two datasets match goes to the one that was added later. Only weights may repeat it.
    for number, (locations, listing) in sorted(wanted.items(), reverse=True):
        others = [each for n, each in enumerate(before if old.is_weighted else located) if n != number]
        search = _Search(located[number], locations, listing, others, columns, old.accepted, inputs)
        located[number], shards = search.grown()
        growth.append(Growth(names[number], len(shards), sum(each.rows for each in shards), search.is_indexed))
        accepted |= search.accepted
        if shards:
            tails.append(dataclasses.replace(located[number], dataset=replace(located[number].dataset, shards=shards)))
    problems = settled(doubts.of_new_shards(before, tails, is_weighted=old.is_weighted), inputs.reading.accept)
    refuse_fatal(problems)
    return Refreshed(located, growth[::-1], accepted.union(accepted_among(problems)))


def _named_before(located: list[LocatedDataset], inputs: Inputs) -> dict[int, tuple[list[str], Listing]]:
    found = {}
    for number, each in enumerate(located):
        if each.dataset.arrangement != "source":
            continue
        if not each.dataset.pattern:
            raise UsageError(
                f"The manifest does not say which files of {each.root} to look for, since they were named one by one "
                "or planned by an earlier release. Name their folder, quoted pattern or saved index after --refresh."
            )
        locations = [_location(each.root, each.dataset.pattern)]
        found[number] = locations, list_files(locations, inputs.storage)
    if not found:
        raise UsageError(
            f"`reshard` wrote {located[0].root}, so no files can appear in it. Reshard the new ones and --add the "
            "result, or plan the source files as they are."
        )
    return found


def _location(root: str, pattern: str) -> str:
    if urls.scheme(pattern) or pattern.startswith("/"):
        return urls.location(pattern)
    path, mark, query = urls.exact(url := urls.join(root, pattern)).partition("?")
    if not urls.is_web(url):
        return url
    return urls.location(_QUOTED_WILDCARD.sub(lambda match: unquote(match[0]), path) + mark + query)


def _named_anew(
    located: list[LocatedDataset], named: list[str], inputs: Inputs
) -> dict[int, tuple[list[str], Listing]]:
    """Each location stands for the largest of the datasets whose first shard it has."""
    found = {}
    for locations in inputs.grouped(named, weighted=False):
        listing = list_files(locations, inputs.storage)
        listed = {urls.resolved(file.entry.url) for file in listing.files}
        sizes = {
            number: len(each.dataset.shards)
            for number, each in enumerate(located)
            if each.dataset.arrangement == "source" and _resolved(each.root, each.dataset.shards[0]) in listed
        }
        if not sizes or (number := max(sizes, key=sizes.__getitem__)) in found:
            raise UsageError(
                f"{urls.normalize(locations[0])} does not stand for one of the datasets that can grow. With --refresh, "
                "name one folder, quoted pattern or saved index that has all of a dataset's files, old and new. "
                "Further datasets come in with --add."
            )
        found[number] = locations, listing
    return found


def _resolved(root: str, shard: Shard) -> str:
    return urls.resolved(urls.join(root, shard.path))


@dataclass
class _Search:
    """For the new shards of one dataset. None of its old files is opened."""

    old: LocatedDataset
    locations: list[str]
    listing: Listing
    others: Sequence[LocatedDataset]  # whose files are not new
    columns: list[str] | None
    settled_before: list[str]  # the doubts that the manifest has accepted
    inputs: Inputs

    def __post_init__(self) -> None:
        self.accepted: set[str] = set()
        self.is_indexed = bool(sole_index(self.listing, self.locations))
        self._dataset, self._root = self.old.dataset, self.old.root
        self._shards = {shard.path: shard for shard in self._dataset.shards}
        self._dropped = self._dataset.dropped_tars
        self._taken = {_resolved(each.root, shard) for each in self.others for shard in each.dataset.shards}

    def grown(self) -> tuple[LocatedDataset, list[Shard]]:
        self._check_old_files()
        dataset = replace(self._dataset, pattern=pattern_of(self.locations, self._root))
        shards, indexed = self._from_index() if self.is_indexed else (self._from_files(), None)
        if shards:
            first = dataset.first_shards or len(dataset.shards)
            dataset = replace(dataset, shards=dataset.shards + shards, first_shards=first)
            saved = indexed.saved_index if indexed else ""
            dataset = replace(dataset, annotations=self._annotations(dataset, indexed), saved_index=saved)
        return LocatedDataset(dataset, self.old.root, self.old.storage), shards

    def _is_new(self, url: str) -> bool:
        return urls.reference(url, self._root) not in self._shards and urls.resolved(url) not in self._taken

    def _check_old_files(self) -> None:
        storage, roots = self.inputs.storage, {file.root for file in self.listing.files}
        if urls.resolved(root := urls.common_folder(roots) or self._root) != urls.resolved(self._root):
            raise UsageError(
                f"The files of {urls.normalize(self.locations[0])} are named from {root}, but those of the dataset "
                f"from {self._root}. Name that folder, or a pattern whose first wildcard follows it."
            )
        self._root = root  # It may be spelled otherwise.
        listed = {urls.reference(file.entry.url, root): file for file in self.listing.files}
        for path, shard in self._shards.items():
            url, file = urls.join(root, path), listed.get(path)
            if file:
                file.sniffed = Sniffed(self._dataset.format, head_hash=None)
            if path in self._dropped:
                continue
            if not (entry := file.entry if file else storage.stat(url)):
                raise _refusal(url, shard, "has vanished since it was planned")
            if entry.size != shard.bytes:
                raise _changed(url, shard, f"it has {entry.size:,} bytes, not {shard.bytes:,}")
            if not file:
                raise BadInput(
                    f"{url} is in the dataset, but not in {urls.normalize(self.locations[0])}. After --refresh, name "
                    "a folder, quoted pattern or saved index that has the old files too."
                )
            if shard.version and entry.version and storage.version(entry) != shard.version:
                raise _changed(url, shard, f"its version in the store is {storage.version(entry)}, not {shard.version}")
            own = file.shard or shard
            if own.rows != shard.rows or len({own.checksum, shard.checksum} - {""}) > 1:
                raise _changed(url, shard, "the index has other contents for it")

    def _from_index(self) -> tuple[list[Shard], Dataset]:
        loaded = self.inputs.load(self.locations, None, self.listing)
        if self.columns is not None and self._dataset.columns is not None:
            keep_same_columns(loaded, self.columns)
        indexed, name = loaded.dataset, str(urls.normalize(self.locations[0]))
        shards = [shard for shard in indexed.shards if self._is_new(urls.join(self._root, shard.path))]
        if shards and indexed.csv_options != self._dataset.csv_options:
            raise BadInput(f"{name} was saved with another --csv-option than the dataset has. Save it with the same.")
        if shards and indexed.schema:
            from shardtool.formats.tables.schemas import decode_schema

            self._check_schema(f"Of the new files in {name}, one", decode_schema(indexed.schema))
        return shards, indexed

    def _from_files(self) -> list[Shard]:
        """What spans the whole folder, such as a gap in its numbers, is judged as a fresh plan would judge it."""
        dataset, given = self._dataset, self.inputs.reading
        options = dataset.csv_options if dataset.format == "csv" else given.csv_options
        reading = dataclasses.replace(given, csv_options=options, accept=given.accept.union(self.settled_before))
        inputs = dataclasses.replace(self.inputs, reading=reading)
        source = inputs.find(self.locations, self.listing, lambda file: self._is_new(file.entry.url))
        old = [file for file in source.files if urls.reference(file.entry.url, self._root) in self._shards]
        if not (new := [file for file in source.files if self._is_new(file.entry.url)]):
            return []
        for file in old:
            if file.constants != (self._shards[urls.reference(file.entry.url, self._root) or ""].constants or {}):
                raise BadInput(
                    f"The names of the new folders in {self._root} would give the columns that those of {file.name} "
                    "hold another type. Give them whole numbers too, or plan afresh."
                )
        # The old files only lend the survey their schema and their fields. A doubt about a new one is asked anew.
        known = {file.entry.url: Description(1, 0) for file in old}
        known[old[0].entry.url].schema = self._described_schema()
        fields = frozenset(dataset.shared_fields)
        findings = Findings(kinds=[RecordKind(old[0].name, fields, fields)] if fields else [])
        source = dataclasses.replace(source, files=old + new, accept=given.accept)
        surveyed = inputs.survey(source, self._dataset.columns or None, known, findings)
        for file, description in zip(new, surveyed.descriptions[len(old) :], strict=True):
            if description and description.rows and description.schema is not None:
                self._check_schema(file.name, self._settled(description.schema))
        index = index_of(source, surveyed, dict(options))
        self.accepted.update(index.accepted)
        return index.dataset.shards[len(old) :]

    def _described_schema(self) -> "pa.Schema | None":
        if not self._dataset.schema:
            return None
        from shardtool.formats import csv
        from shardtool.formats.tables.schemas import decode_schema

        schema = decode_schema(self._dataset.schema)
        return csv.as_described(schema) if self._dataset.format == "csv" else schema

    def _settled(self, schema: "pa.Schema") -> "pa.Schema":
        """A CSV file's columns get the dataset's types if their cells allow it."""
        from shardtool.formats import csv

        return csv.settle([self._described_schema(), schema])[1] if self._dataset.format == "csv" else schema

    def _check_schema(self, name: str, schema: "pa.Schema") -> None:
        """The dataset's cannot widen, since it is part of what every node has staged."""
        from shardtool.formats.tables.schemas import Conflict, decode_schema, merge, plain

        dataset = self._dataset
        own, schema = plain(decode_schema(dataset.schema)), plain(schema)
        try:
            merged = merge(own, schema)
        except Conflict as error:
            found = f"cells that are no {error.first}" if dataset.format == "csv" else error.second
            raise BadInput(
                f"{name} has {found} in the column {error.column!r}, but the dataset has {error.first}. {_APART}"
            ) from None
        for field in merged:
            if dataset.columns is not None and dataset.format != "csv" and field.name not in dataset.columns:
                continue
            if field.name not in own.names:
                raise BadInput(f"{name} has a column {field.name!r}, which the dataset lacks. {_APART}")
            if field.type != (kind := own.field(field.name).type):
                theirs = schema.field(field.name).type
                raise BadInput(
                    f"{name} has {theirs} in the column {field.name!r}, but the dataset has {kind}. {_APART}"
                )
            if field.name not in schema.names and field.name in (dataset.columns or own.names):
                doubt = Problem.doubt(name, f"It lacks the column {field.name!r}.", "read that as null", "mixed")
                refuse_fatal(problems := settled([doubt], self.inputs.reading.accept))
                self.accepted.update(accepted_among(problems))

    def _annotations(self, grown: Dataset, indexed: Dataset | None) -> list[Annotation]:
        """Those that the index now has of the columns that the plan delivers. Their files go by the shards' numbers."""
        wanted = [name for each in self._dataset.annotations for name in each.columns]
        present = indexed.annotations if indexed else []
        if lacking := [name for name in wanted if not any(name in each.columns for each in present)]:
            raise BadInput(
                f"The plan delivers the annotation {lacking[0]!r} of {self._root}, which the new files lack. Save a "
                "new index of all the files, annotate it, and name it after --refresh."
            )
        if wanted and indexed and [each.path for each in indexed.shards] != [each.path for each in grown.shards]:
            raise BadInput(
                f"{self._root} has annotations, so its new files must come last in its index, and "
                f"{grown.shards[len(self._shards)].path} does not. Give them names that sort last, or plan afresh."
            )
        narrowed = (replace(each, columns=[name for name in each.columns if name in wanted]) for each in present)
        return [each for each in narrowed if each.columns]


def _changed(url: str, shard: Shard, how: str) -> BadInput:
    return _refusal(url, shard, f"has changed since it was planned: {how}")


def _refusal(url: str, shard: Shard, fault: str) -> BadInput:
    remedy = "Restore it, or plan afresh."
    if shard.version:
        remedy = unread.advice(url, shard, "Plan afresh, or leave the file out in a command without --refresh.")
    return BadInput(f"{url} {fault}. --refresh only takes in new files. {remedy}")
