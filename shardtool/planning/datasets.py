"""Loading the datasets to be planned, and counting their windows."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from shardtool.core import urls
from shardtool.core.arguments import counted, format_size
from shardtool.core.errors import BadInput
from shardtool.core.progress import Progress, ProgressCallback
from shardtool.core.runs import Indices
from shardtool.documents.dataset import Dataset
from shardtool.documents.groups import read_group_lengths
from shardtool.documents.index import INDEX_NAME, Index
from shardtool.documents.manifest import Numbering, Window
from shardtool.engines import in_threads, open_engine
from shardtool.formats.base import Description, Findings, ReadSettings
from shardtool.planning import unread
from shardtool.planning.footprint import describe_narrowed
from shardtool.sources.counts import CountFinder
from shardtool.sources.finding import find, sole_index
from shardtool.sources.indexing import check_indexable, index_of
from shardtool.sources.listing import ListedFile, Listing, list_files
from shardtool.sources.meaning import index_above, index_in, own_index
from shardtool.sources.sniffing import format_by_name
from shardtool.sources.source import Source, SourceChoices, refuse_fatal, settled
from shardtool.sources.survey import Outcome, Survey, combined, default_jobs, outcomes_of
from shardtool.storage import Storage

_MOST_SHARED_FIELDS = 32


@dataclass
class LocatedDataset:
    """A dataset, and where it lies now."""

    dataset: Dataset
    root: str
    storage: Storage
    given_index: Index | None = None  # the index that it was named by, or the one that was just made of its files
    is_surveyed: bool = False  # Its files were just read, so its sizes are already those of the chosen columns.
    replaced: list[str] = field(default_factory=list)  # the annotations whose newer values it has taken up

    @functools.cached_property
    def index(self) -> Index | None:
        """What `reshard` recorded of these shards, even if they were named as plain files or by a manifest."""
        if self.given_index and self.given_index.resharding:
            return self.given_index
        index = (index_above if self.dataset.arrangement == "source" else index_in)(self.root, self.storage)
        return index if index and self.dataset.shards[0].hash in {each.hash for each in index.dataset.shards} else None

    @property
    def resharded_parent(self) -> str | None:
        """If these plain files are really the shards of a resharded dataset, the folder of that dataset."""
        return urls.parent(self.root) if self.dataset.arrangement == "source" and self.index else None

    @property
    def padding_id(self) -> int:
        """That of its packs, or 0 if it is not known."""
        operations = self.index.resharding.steps if self.index and self.index.resharding else []
        return next((int(each.settings.get("padding_id", 0)) for each in operations if each.name == "pack"), 0)

    @functools.cached_property
    def _present_index(self) -> Index | None:
        return self.given_index or own_index(self.dataset, self.root, self.storage)

    def with_present_annotations(self) -> Dataset:
        """With all that its index has now, whichever a manifest delivers."""
        index = self._present_index
        return msgspec.structs.replace(self.dataset, annotations=index.dataset.annotations) if index else self.dataset

    def take_up_annotations(self, names: set[str]) -> None:
        """Deliver the values that an expression has seen, and not those that they have replaced."""
        present, own = self.with_present_annotations().annotations, self.dataset.annotations
        delivered = {name: each.folder for each in own for name in each.columns if name in names}
        stale = {name for each in present for name in each.columns if delivered.get(name, each.folder) != each.folder}
        self.replaced = [*self.replaced, *sorted(stale)]
        columns = [[name for name in each.columns if name not in stale] for each in own]
        columns += [[name for name in each.columns if name in stale] for each in present]
        pairs = zip([*own, *present], columns, strict=True)
        annotations = [msgspec.structs.replace(each, columns=names) for each, names in pairs if names]
        self.dataset = msgspec.structs.replace(self.dataset, annotations=annotations)

    @functools.cached_property
    def group_lengths(self) -> list[Indices]:
        """The lengths of each shard's groups."""
        return in_threads(lambda shard: read_group_lengths(self.storage, self.root, shard), self.dataset.shards)


@dataclass(frozen=True)
class Inputs:
    """How the datasets that the user names are found and read."""

    storage: Storage
    reading: SourceChoices
    progress: ProgressCallback | None
    counts: CountFinder
    engine: str
    jobs: int | None

    def grouped(self, locations: list[str], weighted: bool) -> list[list[str]]:
        """Each location is a dataset, except the files that a shell's wildcard has expanded to."""
        kinds = {(format_by_name(each), urls.name(each).endswith(".json")) for each in map(urls.normalize, locations)}
        alike = len(kinds) == 1 and kinds.isdisjoint({(None, False), ("jsonl", True)})  # a .json may be a saved index
        if len(locations) > 1 and alike and not weighted and self.storage.stat(urls.normalize(locations[0])):
            return [locations]
        return [[location] for location in locations]

    def load(self, locations: list[str], columns: list[str] | None, listing: Listing | None = None) -> LocatedDataset:
        """Load one dataset, from its index if it has one."""
        return self._loaded(locations, self._found(locations, listing), columns)

    def load_all(self, datasets: list[list[str]], columns: list[str] | None) -> list[LocatedDataset]:
        """Every location and every --counts is checked before the first scan, which may take hours."""
        found = list(map(self._found, datasets))
        self.counts.refuse_unused()
        return [self._loaded(*each, columns) for each in zip(datasets, found, strict=True)]

    def _found(self, locations: list[str], listing: Listing | None = None) -> LocatedDataset | Source:
        storage, reading = self.storage, self.reading
        listing = listing or list_files(locations, storage)
        refuse_fatal(settled(listing.problems, reading.accept))
        if indexed := sole_index(listing, locations):
            (index, root), url = indexed, urls.normalize(locations[0])
            is_apart = index.dataset.annotations and url != urls.join(root, INDEX_NAME) and storage.stat(url)
            saved = (urls.reference(url, root) or str(url)) if is_apart else ""
            return LocatedDataset(msgspec.structs.replace(index.described(), saved_index=saved), root, storage, index)
        return self.find(locations, listing)

    def _loaded(
        self, locations: list[str], found: LocatedDataset | Source, columns: list[str] | None
    ) -> LocatedDataset:
        if isinstance(found, Source):
            index = index_of(found, self.survey(found, columns, {}, Findings()), dict(self.reading.csv_options))
            found = LocatedDataset(index.dataset, check_indexable(found), self.storage, index, is_surveyed=True)
        if found.dataset.arrangement == "source" and found.given_index:
            pattern, fields = pattern_of(locations, found.root), _shared_fields(found.given_index)
            found.dataset = msgspec.structs.replace(found.dataset, pattern=pattern, shared_fields=fields)
        return found

    def find(self, locations: list[str], listing: Listing, is_new: Callable[[ListedFile], bool] = bool) -> Source:
        """The files of a dataset without an index, and the published counts of those that are new."""
        counts = self.counts.of(listing, is_new)
        listing.problems += counts.problems
        source = find(locations, self.storage, listing, self.reading)
        refuse_fatal(source.findings.problems)
        check_indexable(source)
        return replace(source, counts=counts.of_tars if source.format == "tar" else {}, unused_counts=counts.set_aside)

    def survey(
        self, source: Source, columns: list[str] | None, given: Mapping[str, Description], findings: Findings
    ) -> Survey:
        """The files are scanned, unless they have a published count or are `given`, by their URLs."""
        settings = ReadSettings(self.storage, dict(self.reading.csv_options), thorough=True)
        tars = [file for file in source.files if file.entry.url in source.counts]
        known: dict[str, Description | None] = {**unread.described(source, tars, self.storage, columns, findings)}
        known |= given
        refuse_fatal(settled(findings.problems, source.accept))
        rest = replace(source, files=[file for file in source.files if file.entry.url not in known])
        outcomes = self._scanned(rest, len(tars), settings, columns) if rest.files else []
        known |= zip((file.entry.url for file in rest.files), (e for own, _ in outcomes for e in own), strict=True)
        for _, found in outcomes:
            findings.add(found)
        descriptions = [known[file.entry.url] for file in source.files]
        return combined(source, settings, [(descriptions, findings)])

    def _scanned(self, source: Source, others: int, settings: ReadSettings, columns: list[str] | None) -> list[Outcome]:
        if self.progress:
            self.progress(Progress("Scanning", 0, source.bytes, self._scan_notice(source, others)))
        describe = functools.partial(describe_narrowed, columns) if columns else None
        jobs = default_jobs(self.jobs, source.bytes, [source.root or ""]) if self.engine == "local" else self.jobs
        with open_engine(self.engine, jobs) as engine:
            return outcomes_of(source, settings, engine, self.progress, describe)

    def _scan_notice(self, source: Source, others: int) -> str:
        size, files = format_size(source.bytes), counted(len(source.files), "file")
        sentences = [f"Scanning {size}, to count the samples of {files} in {source.root}.", *source.unused_counts[:1]]
        if others:
            sentences.append(f"Published counts cover the other {others:,}.")
        elif source.format == "tar" and not self.counts.is_off:
            sentences.append("Published counts save that: name them with --counts.")
        once = "To scan only once, change this plan with `plan --from`, or plan what `inspect --save-index` writes."
        return " ".join([*sentences, once])


def pattern_of(locations: list[str], root: str) -> str:
    """What --refresh looks at again. Several files, as from a shell's wildcard, tell nothing of later ones."""
    location = urls.normalize(locations[0])
    return "" if len(locations) > 1 else urls.reference(location, root) or str(location)


def _shared_fields(index: Index) -> list[str]:
    """Those that were found most often, since tars with published counts are only glimpsed."""
    most = max((each.samples for each in index.fields.values()), default=0)
    names = [name for name, each in index.fields.items() if each.samples == most]
    return [] if index.dataset.schema else sorted(names)[:_MOST_SHARED_FIELDS]


def refuse_overlap(located: Sequence[LocatedDataset]) -> None:
    owners: dict[str, LocatedDataset] = {}
    for each in located if len(located) > 1 else ():
        for shard in each.dataset.shards:
            url = urls.join(each.root, shard.path)
            if owners.setdefault(urls.resolved(url), each) is not each:
                raise BadInput(
                    f"{url} is named twice, which would repeat its samples. Name it once; --weights can "
                    "give a dataset more turns."
                )


def count_windows(located: LocatedDataset, window: Window) -> int:
    """Records each grouped shard's windows. Returns how many groups or files are too short to have one."""
    dataset, name = located.dataset, str(located.root)
    if parent := located.resharded_parent:
        raise BadInput(
            f"{name} was written by `reshard`, and only its index tells whether the rows make sequences for --window. "
            f"Plan {parent} instead."
        )
    if dataset.arrangement == "grouped":
        sequences = located.group_lengths
        counts = list(map(window.counts, sequences))
        shards = [
            msgspec.structs.replace(shard, windows=int(each.sum()))
            for shard, each in zip(dataset.shards, counts, strict=True)
        ]
        located.dataset = msgspec.structs.replace(dataset, shards=shards)
    elif dataset.arrangement == "source" or dataset.sequences:
        sequences = [np.diff(Numbering(dataset, window).segment_row_starts)]
        counts = list(map(window.counts, sequences))
    else:
        raise BadInput(
            f"The rows of {name} are shuffled, so neighbours make no sequence for --window. "
            "Reshard the source with --group-by or --no-shuffle, or plan the source itself."
        )
    if not any(each.any() for each in counts):
        raise BadInput(
            f"No {'group' if dataset.arrangement == 'grouped' else 'source file'} of {name} has {window.length:,} "
            f"rows, so there are no windows. The longest has {max(int(each.max()) for each in sequences):,}: shorten "
            "--window."
        )
    return sum(int((each == 0).sum()) for each in counts)
