"""Inspecting files and datasets."""

import dataclasses
import shlex
from collections import Counter
from collections.abc import Sequence

import msgspec

from shardtool.core import urls
from shardtool.core.arguments import Topology
from shardtool.core.errors import BadInput
from shardtool.core.progress import ProgressCallback
from shardtool.documents import codec
from shardtool.documents.index import Field, Index
from shardtool.documents.loading import MANIFEST_NAME
from shardtool.engines import open_engine
from shardtool.formats.base import Findings, Problem, ReadSettings
from shardtool.formats.labels import LABEL, LabelCounts, complete
from shardtool.inspection.manifests import steps_of
from shardtool.inspection.results import Inspection, Steps
from shardtool.inspection.sampling import Sampler, portions
from shardtool.inspection.stretches import Timeline
from shardtool.partitioning.dealing import plain_manifest
from shardtool.sources.destinations import folder_beside
from shardtool.sources.indexing import check_indexable, fields_of, index_of, schema_text
from shardtool.sources.label_samples import with_label_counts
from shardtool.sources.listing import manifest_at, side_file_problems
from shardtool.sources.source import LOOSE, Source
from shardtool.sources.survey import Survey, default_jobs, survey
from shardtool.storage import Storage

_ANY_TOPOLOGY = "--nodes N --ranks-per-node R"


def save(index: Index, root: str, url: str, storage: Storage) -> None:
    entry = storage.stat(url)
    earlier = codec.read(storage, entry, Index) if entry and codec.kind_of(storage, entry) == "index" else None
    if entry and entry.size and (earlier is None or earlier.resharding):
        raise BadInput(f"{url} exists and is not a saved index, so it is not overwritten. Choose another --save-index.")
    if earlier and (old := earlier.dataset).annotations:
        shards = [[(each.hash, each.rows) for each in dataset.shards] for dataset in (old, index.dataset)]
        if (
            shards[0] != shards[1]
            or old.locate(storage, url) != root
            or index.dataset.annotations not in ([], old.annotations)
        ):
            raise BadInput(f"{url} has annotations of other files, which would be lost. Choose another --save-index.")
        index.dataset.annotations = old.annotations
    index.dataset = index.dataset.seen_from(root, url)
    storage.write(url, codec.encode(index))


def _shards_of(source: Source, surveyed: Survey | None) -> list[tuple[int, int]]:
    """The samples and bytes of each file, as the user sees files. Without a survey, the source has an index."""
    if surveyed is None:
        return [(shard.rows, shard.bytes) for shard in source.listing.indexes[0][0].dataset.shards]
    if source.format == LOOSE:  # Each sample counts as a file.
        sizes = [sum(entry.size for _, entry in sample.files) for file in source.files for sample in file.loose]
        return [(int(number < surveyed.rows), size) for number, size in enumerate(sizes)]
    shards: dict[str, tuple[int, int]] = {}  # A table with media is read in bundles, which share its name.
    for file, description in zip(source.files, surveyed.descriptions, strict=True):
        rows, size = shards.get(file.name, (0, 0))
        shards[file.name] = rows + (description.rows if description else 0), size + file.entry.size
    return list(shards.values())


def _by_name(labels: LabelCounts, classes: Sequence[str], schema: str) -> LabelCounts:
    """With the classes' names for their numbers, and the largest first. A class with a name and no samples has 0."""
    names, found = {LABEL: classes}, {}
    if labels and schema:
        from shardtool.formats.tables.labels import features_of, label_lists  # It loads pyarrow.
        from shardtool.formats.tables.schemas import decode_schema

        names |= {column: own for column, own in label_lists(features_of(decode_schema(schema))) if type(own) is list}
    for column, counts in labels.items():
        known = {str(number): str(name) for number, name in enumerate(names.get(column, ()))}
        totals = Counter(dict.fromkeys(known.values(), 0))
        for value, count in counts.items():
            totals[known.get(value, value or "null")] += count
        found[column] = dict(totals.most_common())
    return found


def _worst_first(problems: Sequence[Problem]) -> list[Problem]:
    return sorted(dict.fromkeys(problems), key=lambda problem: not problem.fatal)


@dataclasses.dataclass(frozen=True)
class Inspector:
    locations: Sequence[str]
    topology: Topology | None
    batch_size: int
    storage: Storage
    sampler: Sampler
    engine: str
    jobs: int | None
    progress: ProgressCallback | None

    def of_index(self, index: Index, root: str, problems: list[Problem], location: str) -> Inspection:
        dataset, made, topology = index.described(), index.resharding, self.topology
        problems, annotations = problems + side_file_problems(self.storage, dataset, root), {}
        if dataset.annotations:
            from shardtool.inspection.annotations import columns_of  # It loads pyarrow.

            annotations = columns_of(dataset, root, self.storage, [] if problems else problems)
        if problems:
            command = None
        elif annotations and not topology:  # The dataset's own manifest may be from before them.
            command = f"shardtool plan {shlex.quote(str(location))} -o annotated.json {_ANY_TOPOLOGY}"
        elif made is None and not annotations:
            command = self._reshard_command([], [])
        elif topology:
            command = f"shardtool plan {shlex.quote(str(location))} -o manifest.json {topology.flags}"
        else:
            command = f"shardtool stage {shlex.quote(str(urls.join(root, MANIFEST_NAME)))} --to DIR"
        # The key digest covers the topology, which only the dataset's own manifest has.
        manifest = dataset.alignment and manifest_at(self.storage, urls.join(root, MANIFEST_NAME))
        return Inspection.of(
            [(shard.rows, shard.bytes) for shard in dataset.shards],
            kind="dataset",
            format=dataset.format,
            arrangement=dataset.arrangement,
            problems=problems,
            next_command=command,
            fields=index.fields
            | {name: Field(type=each.type, samples=index.samples) for name, each in annotations.items()},
            annotations=annotations,
            classes=index.classes,
            class_samples=_by_name(index.labels, index.classes, dataset.schema),
            key_digest=msgspec.structs.replace(manifest, datasets=[dataset]).key_digest() if manifest else None,
            skipped=made.skipped if made else [],
            topology=topology and topology.flags,
            steps=topology and self._steps_of(index, root, topology),
            made_by=made.steps if made else [],
        )

    def _steps_of(self, index: Index, root: str, topology: Topology) -> Steps:
        """A dataset that was resharded to suit these ranks is judged as a manifest would deal it."""
        dataset, made, ranks = index.dataset, index.resharding, topology.world_size
        suits = bool(dataset.rank_shards) or len(dataset.shards) % ranks == 0
        if made and not suits and len(dataset.shards) < ranks:  # It may be too small to have a shard for each.
            own = manifest_at(self.storage, urls.join(root, MANIFEST_NAME))
            suits = own is not None and own.topology.world_size == ranks
        if made and suits:
            return steps_of(
                Timeline.of(plain_manifest(dataset, topology, made.seed), root, self.storage, self.batch_size)
            )
        return self._dealt_whole([shard.rows for shard in dataset.shards], ranks)

    def _dealt_whole(self, counts: Sequence[int], ranks: int) -> Steps:
        """The steps of each rank if files are dealt in turn, as webdataset and `datasets` do."""
        steps = [-(-sum(counts[rank::ranks]) // self.batch_size) for rank in range(ranks)]
        return Steps(self.batch_size, steps, hangs=min(steps) != max(steps))

    def _reshard_command(self, problems: Sequence[Problem], flags: Sequence[str]) -> str | None:
        if any(problem.fatal and problem.code != "damaged" for problem in problems):
            return None
        names = [str(location).rstrip("/") or "/" for location in self.locations]
        words = shlex.join([*(names if len(names) <= 8 else [*names[:2], "..."]), folder_beside(names), *flags])
        skip = " --skip-bad" if any(problem.fatal for problem in problems) else ""
        return f"shardtool reshard {words} {self.topology.flags if self.topology else _ANY_TOPOLOGY}{skip}"

    def of_source(self, source: Source, reading: ReadSettings, flags: Sequence[str], save_to: str | None) -> Inspection:
        """`flags` are those that `reshard` needs to read the files in the same way."""
        root = check_indexable(source) if save_to else ""
        if source.splits:
            return self._of_splits(source, reading, flags)
        surveyed = self._survey(source, reading)
        result = self._of_survey(source, surveyed, flags)
        self.sampler.of_files(source, surveyed, reading, self.sampler.count)
        if save_to and any(problem.fatal for problem in surveyed.findings.problems):
            result.problems.append(Problem.note(save_to, "The index was not saved, because of the problems above.", ""))
        elif save_to:
            save(index_of(source, surveyed, dict(reading.csv_options)), root, save_to, self.storage)
            return dataclasses.replace(result, saved_index=str(save_to))
        return result

    def _survey(self, source: Source, reading: ReadSettings) -> Survey:
        jobs = default_jobs(self.jobs, source.bytes, self.locations) if self.engine == "local" else self.jobs
        with open_engine(self.engine, jobs) as running:
            describe = with_label_counts if source.format in ("parquet", "arrow", "csv") else None
            return survey(source, reading, running, self.progress, describe)

    def _of_survey(self, source: Source, surveyed: Survey, flags: Sequence[str]) -> Inspection:
        topology, problems = self.topology, _worst_first(surveyed.findings.problems)
        shards = _shards_of(source, surveyed)
        return Inspection.of(
            shards,
            kind="files",
            format=source.table_format or source.format,
            problems=problems,
            next_command=self._reshard_command(problems, flags),
            fields=fields_of(surveyed.findings, surveyed.schema, surveyed.rows),
            ignored=surveyed.findings.ignored,
            classes=source.classes,
            class_samples=_by_name(
                complete(surveyed.findings.labels, surveyed.rows), source.classes, schema_text(surveyed.schema)
            ),
            topology=topology and topology.flags,
            steps=topology and self._dealt_whole([rows for rows, _ in shards], topology.world_size),
            read_as=source.summary,
        )

    def _of_splits(self, source: Source, reading: ReadSettings, flags: Sequence[str]) -> Inspection:
        splits: dict[str, Inspection] = {}
        surveys: dict[str, Survey] = {}
        totals = Findings(ignored=dict(source.findings.ignored), problems=list(source.findings.problems))
        for name, split in source.splits.items():
            if split.listing.indexes:
                index, root = split.listing.indexes[0]
                splits[name] = own = self.of_index(index, root, split.listing.problems, root)
            else:
                surveys[name] = self._survey(split, reading)
                splits[name] = own = self._of_survey(split, surveys[name], flags)
            totals.add(Findings(skipped=own.skipped, ignored=own.ignored, problems=own.problems, fields=own.fields))
            for column, field in own.fields.items():
                totals.fields[column].type = totals.fields[column].type or field.type
        counts = portions(self.sampler.count, [each.samples for each in splits.values()])
        for (name, split), count in zip(source.splits.items(), counts, strict=True):
            if name in surveys:
                self.sampler.of_files(split, surveys[name], reading, count, name)
            else:
                index, root = split.listing.indexes[0]
                self.sampler.of_dataset(index.dataset, root, count, index.classes, split=name)
        first = next(iter(splits.values()))
        as_first = {name: getattr(first, name) for name in ("kind", "format", "arrangement", "topology", "steps")}
        return Inspection.of(
            [shard for name, split in source.splits.items() for shard in _shards_of(split, surveys.get(name))],
            **as_first,
            made_by=first.made_by,
            class_samples=first.class_samples,
            problems=_worst_first(totals.problems),
            next_command=self._reshard_command(totals.problems, flags) if surveys else first.next_command,
            fields=totals.fields,
            ignored=totals.ignored,
            classes=source.classes,
            skipped=totals.skipped,
            read_as=source.summary,
            splits=splits,
        )
