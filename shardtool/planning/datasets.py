"""Loading the datasets to be planned, and narrowing them to columns or windows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from shardtool.documents.dataset import Dataset
from shardtool.documents.groups import read_group_lengths
from shardtool.documents.index import Field, Index
from shardtool.documents.manifest import Numbering, Window, running_totals
from shardtool.engines import in_threads, open_engine
from shardtool.errors import BadInput, redact
from shardtool.formats.base import Problem, Reading
from shardtool.permutation import Indices
from shardtool.progress import ProgressCallback
from shardtool.sources.finding import find, refuse_fatal, sole_index
from shardtool.sources.indexing import check_indexable, index_of
from shardtool.sources.listing import list_files
from shardtool.sources.sniffing import format_by_name
from shardtool.sources.survey import default_jobs, survey
from shardtool.storage import Storage, urls

_INDEX_BYTES_PER_SAMPLE = 32


@dataclass
class Located:
    """A dataset, and where it lies now."""

    dataset: Dataset
    root: str
    storage: Storage

    @functools.cached_property
    def group_lengths(self) -> list[Indices]:
        """For each shard."""
        return in_threads(lambda shard: read_group_lengths(self.storage, self.root, shard), self.dataset.shards)

    def group_starts(self) -> Indices | None:
        return running_totals(np.concatenate(self.group_lengths)) if self.dataset.arrangement == "grouped" else None


def as_datasets(locations: list[str], storage: Storage, weighted: bool) -> list[list[str]]:
    """Each location is a dataset, except the files that a shell's wildcard has expanded to."""
    kinds = {
        (format_by_name(location), urls.name(location).endswith(".json")) for location in map(urls.normalize, locations)
    }
    alike = len(kinds) == 1 and kinds.isdisjoint({(None, False), ("jsonl", True)})  # a .json may be a saved index
    if len(locations) > 1 and alike and not weighted and storage.stat(urls.normalize(locations[0])):
        return [locations]
    return [[location] for location in locations]


def load(
    locations: list[str], storage: Storage, csv_options: dict[str, str], progress: ProgressCallback | None
) -> tuple[Index, str, list[Problem]]:
    """Without an index every file is read once, since a manifest names each shard by its content."""
    listing = list_files(locations, storage)
    refuse_fatal(listing.problems)
    if indexed := sole_index(listing, locations):
        return *indexed, []
    source = find(locations, storage, listing)
    refuse_fatal(source.findings.problems)
    root = check_indexable(source)
    with open_engine("local", default_jobs(None, source.bytes, locations)) as engine:
        surveyed = survey(source, Reading(storage, csv_options, thorough=True), engine, progress)
    return index_of(source, surveyed, csv_options), root, surveyed.findings.problems


def with_columns(indexes: Sequence[tuple[Index, str]], columns: list[str]) -> list[Dataset]:
    known = {name: None for index, _ in indexes for name in index.fields}
    for name in columns:
        if name not in known and name != "__key__" and all(index.fields for index, _ in indexes):
            raise BadInput(
                f"There is no column {name!r} in {redact(indexes[0][1])}. Choose from: {', '.join(list(known)[:50])}."
            )
    return [_narrowed(index, root, columns) for index, root in indexes]


def _narrowed(index: Index, root: str, columns: list[str]) -> Dataset:
    dataset = index.dataset
    own = sorted({name for name in columns if name in index.fields or not index.fields})
    if not own and dataset.format != "tar":
        raise BadInput(f"{redact(root)} has none of the columns {', '.join(columns)}. Add one of its own.")
    total = sum(shard.staged_bytes for shard in dataset.shards)
    kept = sum(index.fields.get(name, Field()).bytes for name in own)
    dropped = sum(field.bytes for field in index.fields.values()) - kept
    if dataset.format == "tar" and index.fields:  # headers are dropped too
        dropped = total - kept - _INDEX_BYTES_PER_SAMPLE * index.samples * (1 + len(own))
    share = min(1, 1 - dropped / max(1, total))
    shards = [
        msgspec.structs.replace(shard, staged_bytes=max(0, round(shard.staged_bytes * share)))
        for shard in dataset.shards
    ]
    return msgspec.structs.replace(dataset, columns=own, shards=shards)


def count_windows(located: Located, window: Window) -> int:
    """Records each grouped shard's windows. Returns how many groups or files are too short to have one."""
    dataset, name = located.dataset, redact(located.root)
    if dataset.arrangement == "grouped":
        counts = [window.counts(lengths) for lengths in located.group_lengths]
        shards = [
            msgspec.structs.replace(shard, windows=int(each.sum()))
            for shard, each in zip(dataset.shards, counts, strict=True)
        ]
        located.dataset = msgspec.structs.replace(dataset, shards=shards)
    elif dataset.arrangement == "source" or dataset.sequences:
        counts = [np.diff(Numbering(dataset, window).stretch_samples)]
    else:
        raise BadInput(
            f"The rows of {name} are shuffled, so neighbours make no sequence for --window. "
            "Reshard the source with --group-by or --no-shuffle, or plan the source itself."
        )
    if not any(each.any() for each in counts):
        raise BadInput(
            f"No group or file of {name} has {window.length} rows, so there are no windows. Shorten --window."
        )
    return sum(int((each == 0).sum()) for each in counts)
