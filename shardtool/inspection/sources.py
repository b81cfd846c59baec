"""Inspecting files and datasets."""

import dataclasses
import itertools
import shlex
from collections import Counter
from collections.abc import Sequence

import msgspec

from shardtool.core import urls
from shardtool.core.arguments import Topology
from shardtool.core.errors import BadInput
from shardtool.core.progress import ProgressCallback
from shardtool.documents import codec
from shardtool.documents.index import MANIFEST_NAME, Index
from shardtool.engines import open_engine
from shardtool.formats.base import Findings, Problem, ReadSettings
from shardtool.inspection.results import Inspection, Spread, Steps
from shardtool.inspection.sampling import Sampler, portions
from shardtool.partitioning.dealing import check_assignment
from shardtool.sources.destinations import folder_beside
from shardtool.sources.indexing import check_indexable, fields_of, index_of
from shardtool.sources.listing import manifest_at
from shardtool.sources.source import Source
from shardtool.sources.survey import Survey, default_jobs, survey
from shardtool.storage import Storage

_ANY_TOPOLOGY = "--nodes N --ranks-per-node R"


def dealt_whole(counts: Sequence[int], topology: Topology | None, batch_size: int) -> Steps | None:
    """The steps of each rank if files are dealt in turn, as webdataset and `datasets` do."""
    if topology is None:
        return None
    ranks = topology.world_size
    steps = [-(-sum(counts[rank::ranks]) // batch_size) for rank in range(ranks)]
    return Steps(batch_size, steps, hangs=min(steps) != max(steps))


def _padded(counts: Sequence[int], ranks: int, batch_size: int) -> Steps:
    """The steps under a manifest that gives each rank a run of these shards."""
    run = len(counts) // ranks
    steps = -(-max(sum(counts[first : first + run]) for first in range(0, len(counts), run)) // batch_size)
    return Steps(batch_size, [steps] * ranks, False, planned=True, padding=steps * ranks * batch_size - sum(counts))


def _reshard_command(
    locations: Sequence[str], topology: Topology | None, problems: Sequence[Problem], flags: Sequence[str]
) -> str | None:
    if any(problem.fatal and problem.code != "damaged" for problem in problems):
        return None
    names = [str(location).rstrip("/") or "/" for location in locations]
    words = [*(names if len(names) <= 8 else [*names[:2], "..."]), folder_beside(names), *flags]
    skip = " --skip-bad" if any(problem.fatal for problem in problems) else ""
    return f"shardtool reshard {shlex.join(words)} {topology.flags if topology else _ANY_TOPOLOGY}{skip}"


def save(index: Index, root: str, url: str, storage: Storage) -> None:
    entry = storage.stat(url)
    if (
        entry
        and entry.size
        and (codec.kind_of(storage, entry) != "index" or codec.read(storage, entry, Index).resharding)
    ):
        raise BadInput(f"{url} exists and is not a saved index, so it is not overwritten. Choose another --save-index.")
    index.dataset = index.dataset.seen_from(root, url)
    storage.write(url, codec.encode(index))


def _planned_digest(index: Index, root: str, storage: Storage) -> str | None:
    """That of the dataset's own manifest, which has the topology."""
    dataset = index.described()
    manifest = dataset.alignment and manifest_at(storage, urls.join(root, MANIFEST_NAME))
    return msgspec.structs.replace(manifest, datasets=[dataset]).key_digest() if manifest else None


def inspect_index(
    index: Index,
    root: str,
    problems: list[Problem],
    location: str,
    topology: Topology | None,
    batch_size: int,
    storage: Storage,
) -> Inspection:
    shards, made = index.dataset.shards, index.resharding
    steps = dealt_whole([shard.rows for shard in shards], topology, batch_size)
    if made and topology and len(shards) % topology.world_size == 0:
        steps = _padded([shard.rows for shard in shards], topology.world_size, batch_size)
    if (counts := index.dataset.rank_shards) and topology and len(counts) == topology.world_size:
        edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
        steps = _padded([sum(shard.rows for shard in shards[a:b]) for a, b in edges], len(counts), batch_size)
    elif counts and topology:
        check_assignment(index.dataset, topology.world_size)
    if problems:
        command = None
    elif made is None:
        command = _reshard_command([location], topology, [], [])
    elif topology:
        command = f"shardtool plan {shlex.quote(str(location))} -o manifest.json {topology.flags}"
    else:
        command = f"shardtool stage {shlex.quote(str(urls.join(root, MANIFEST_NAME)))} --to DIR"
    return Inspection(
        kind="dataset",
        format=index.dataset.format,
        arrangement=index.dataset.arrangement,
        shards=len(shards),
        samples=index.samples,
        bytes=sum(shard.bytes for shard in shards),
        shard_samples=Spread.of([shard.rows for shard in shards]),
        shard_bytes=Spread.of([shard.bytes for shard in shards]),
        problems=problems,
        next_command=command,
        fields=index.fields,
        classes=index.classes,
        key_digest=_planned_digest(index, root, storage),
        skipped=made.skipped if made else [],
        topology=topology.flags if topology else None,
        steps=steps,
        made_by=made.steps if made else [],
    )


def _shards_of(source: Source, surveyed: Survey) -> list[tuple[int, int]]:
    """The samples and bytes of each file, as the user sees files."""
    if source.format == "files":  # each sample stands alone
        sizes = [sum(entry.size for _, entry in sample.files) for file in source.files for sample in file.loose]
        return [(int(number < surveyed.rows), size) for number, size in enumerate(sizes)]
    shards: dict[str, tuple[int, int]] = {}  # A table with media is read in bundles.
    for file, description in zip(source.files, surveyed.descriptions, strict=True):
        rows, size = shards.get(file.name, (0, 0))
        shards[file.name] = rows + (description.rows if description else 0), size + file.entry.size
    return list(shards.values())


def _worst_first(problems: Sequence[Problem]) -> list[Problem]:
    return sorted(dict.fromkeys(problems), key=lambda problem: not problem.fatal)


@dataclasses.dataclass(frozen=True)
class FileInspector:
    locations: Sequence[str]
    flags: Sequence[str]  # those that `reshard` needs to read the files in the same way
    reading: ReadSettings
    topology: Topology | None
    batch_size: int
    engine: str
    jobs: int | None
    progress: ProgressCallback | None
    sampler: Sampler

    def inspect(self, source: Source, save_to: str | None) -> Inspection:
        root = check_indexable(source) if save_to else ""
        if source.splits:
            return self._inspect_splits(source)
        surveyed = self._survey(source)
        result = self._described(source, surveyed, self.locations[0])
        self.sampler.of_files(source, surveyed, self.reading, self.sampler.count)
        if save_to and any(problem.fatal for problem in surveyed.findings.problems):
            result.problems.append(Problem.note(save_to, "The index was not saved, because of the problems above.", ""))
        elif save_to:
            save(index_of(source, surveyed, dict(self.reading.csv_options)), root, save_to, self.reading.storage)
            return dataclasses.replace(result, saved_index=str(save_to))
        return result

    def _survey(self, source: Source) -> Survey:
        jobs = default_jobs(self.jobs, source.bytes, self.locations) if self.engine == "local" else self.jobs
        with open_engine(self.engine, jobs) as running:
            return survey(source, self.reading, running, self.progress)

    def _described(self, source: Source, surveyed: Survey, name: str) -> Inspection:
        topology, problems = self.topology, _worst_first(surveyed.findings.problems)
        if topology and 0 < surveyed.rows < topology.world_size:
            message = f"{name} has only {surveyed.rows:,} samples for {topology.world_size:,} ranks. Use fewer ranks."
            # A wrong reading explains a wrong count, so it comes first.
            problems.insert(sum(each.fatal and each.code != "damaged" for each in problems), Problem(name, message))
        shards = _shards_of(source, surveyed)
        counts = [rows for rows, _ in shards if rows or source.format != "files"]
        return Inspection(
            kind="files",
            format=source.table_format or source.format,
            shards=len(shards),
            samples=surveyed.rows,
            bytes=source.bytes,
            shard_samples=Spread.of(counts),
            shard_bytes=Spread.of([size for _, size in shards]),
            problems=problems,
            next_command=_reshard_command(self.locations, topology, problems, self.flags),
            fields=fields_of(surveyed.findings, surveyed.schema, surveyed.rows),
            ignored=surveyed.findings.ignored,
            classes=source.classes,
            topology=topology.flags if topology else None,
            steps=dealt_whole(counts, topology, self.batch_size),
            read_as=source.summary,
        )

    def _sample_splits(self, source: Source, surveys: dict[str, Survey], sizes: list[int]) -> None:
        for (name, split), count in zip(source.splits.items(), portions(self.sampler.count, sizes), strict=True):
            if name in surveys:
                self.sampler.of_files(split, surveys[name], self.reading, count, name)
            else:
                index, root = split.listing.indexes[0]
                self.sampler.of_dataset(index.dataset, root, count, index.classes, split=name)

    def _inspect_splits(self, source: Source) -> Inspection:
        splits: dict[str, Inspection] = {}
        shards: list[tuple[int, int]] = []
        fields = Findings()
        surveys: dict[str, Survey] = {}
        for name, split in source.splits.items():
            if split.listing.indexes:
                index, root = split.listing.indexes[0]
                splits[name] = inspect_index(
                    index, root, split.listing.problems, root, self.topology, self.batch_size, self.reading.storage
                )
                shards += [(shard.rows, shard.bytes) for shard in index.dataset.shards]
            else:
                surveyed = surveys[name] = self._survey(split)
                splits[name] = self._described(split, surveyed, split.pattern)
                shards += _shards_of(split, surveyed)
            fields.add(Findings(fields=splits[name].fields))
            for column, field in splits[name].fields.items():
                fields.fields[column].type = fields.fields[column].type or field.type
        results = list(splits.values())
        self._sample_splits(source, surveys, [each.samples for each in results])
        problems = _worst_first(
            [*source.findings.problems, *(problem for each in results for problem in each.problems)]
        )
        is_resharded = all(each.kind == "dataset" for each in results)
        command = _reshard_command(self.locations, self.topology, problems, self.flags)
        return dataclasses.replace(
            results[0],
            shards=len(shards),
            samples=sum(each.samples for each in results),
            bytes=sum(each.bytes for each in results),
            shard_samples=Spread.of([rows for rows, _ in shards]),
            shard_bytes=Spread.of([size for _, size in shards]),
            problems=problems,
            next_command=results[0].next_command if is_resharded else command,
            fields=fields.fields,
            ignored=dict(sum((Counter(each.ignored) for each in results), Counter(source.findings.ignored))),
            classes=source.classes,
            key_digest=None,
            skipped=[skipped for each in results for skipped in each.skipped],
            read_as=source.summary,
            splits=splits,
        )
