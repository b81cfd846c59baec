"""Inspecting files and datasets."""

import dataclasses
import shlex
from collections import Counter
from collections.abc import Sequence

import msgspec

from shardtool.core import urls
from shardtool.core.arguments import Topology, format_size
from shardtool.core.errors import BadInput
from shardtool.documents.index import Field, Index
from shardtool.documents.loading import MANIFEST_NAME
from shardtool.formats.base import Findings, Problem
from shardtool.formats.labels import LABEL, LabelCounts, complete
from shardtool.inspection.advice import ANY_TOPOLOGY, Adviser
from shardtool.inspection.estimating import Counting, Tally
from shardtool.inspection.manifests import steps_of
from shardtool.inspection.results import Coverage, Inspection, PublishedCounts, Steps
from shardtool.inspection.sampling import Sampler, portions
from shardtool.inspection.saving import IndexFile, scans_of
from shardtool.inspection.stretches import Timeline
from shardtool.partitioning.dealing import plain_manifest
from shardtool.sources.counts import NO_COUNTS
from shardtool.sources.indexing import check_indexable, fields_of, index_of
from shardtool.sources.listing import manifest_at, side_file_problems
from shardtool.sources.scans import schema_text
from shardtool.sources.source import Source, SourceChoices
from shardtool.storage import Storage

_READS_THE_INDEX = "reads only the index"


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
    adviser: Adviser
    topology: Topology | None
    batch_size: int
    storage: Storage
    sampler: Sampler

    def of_index(self, index: Index, root: str, problems: list[Problem], location: str) -> Inspection:
        dataset, made, topology = index.described(), index.resharding, self.topology
        problems, annotations = problems + side_file_problems(self.storage, dataset, root), {}
        if dataset.annotations:
            from shardtool.inspection.annotations import columns_of  # It loads pyarrow.

            annotations = columns_of(dataset, root, self.storage, [] if problems else problems)
        plan_command, advice = None, ""
        if problems:
            command = None
        elif annotations and not topology:  # The dataset's own manifest may be from before them.
            command = f"shardtool plan {shlex.quote(str(location))} -o annotated.json {ANY_TOPOLOGY}"
        elif made is None and not annotations:
            command = self.adviser.reshard([], [])
            rows, labels = [each.rows for each in dataset.shards], [each.labels for each in dataset.shards]
            plan_command, advice = self.adviser.plan(rows, labels, [], _READS_THE_INDEX)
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
            plan_command=plan_command,
            advice=advice,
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
        return self.dealt_whole([shard.rows for shard in dataset.shards], ranks)

    def dealt_whole(self, counts: Sequence[int], ranks: int) -> Steps:
        """The steps of each rank if files are dealt in turn, as webdataset and `datasets` do."""
        steps = [-(-sum(counts[rank::ranks]) // self.batch_size) for rank in range(ranks)]
        return Steps(self.batch_size, steps, hangs=min(steps) != max(steps))


@dataclasses.dataclass(frozen=True)
class SourceInspector:
    """For files without an index."""

    inspector: Inspector
    counting: Counting
    choices: SourceChoices
    flags: Sequence[str]  # those that `reshard` needs to read the files in the same way
    count_flags: Sequence[str]  # and those that `plan` needs besides

    def of_source(self, source: Source, save_to: IndexFile | None) -> Inspection:
        root, reading, sampler = (
            check_indexable(source) if save_to else "",
            self.counting.reading,
            self.inspector.sampler,
        )
        if source.splits:
            return self._of_splits(source)
        tally = self.counting.tally(source)
        result = self._of_tally(source, tally)
        sampler.of_files(source, tally, reading, sampler.count)
        if any(problem.fatal for problem in result.problems):
            if save_to:
                note = Problem.note(save_to.url, "The index was not saved, because of the problems above.", "")
                result.problems.append(note)
            return result
        if save_to:
            index = index_of(source, tally.survey, dict(reading.csv_options))
            index.scans = scans_of(source, tally.survey, self.choices)
            save_to.save(index, root)
            result = dataclasses.replace(result, saved_index=str(save_to.url))
        plan_command, advice = self._plan(source, tally, result.saved_index)
        return dataclasses.replace(result, plan_command=plan_command, advice=advice)

    def _plan(self, source: Source, tally: Tally, index: str | None) -> tuple[str | None, str]:
        try:
            check_indexable(source)
        except BadInput:
            return None, ""
        if self.choices.read_as:  # `plan` has no such flag.
            return None, ""
        rows, labels = [rows for rows, _ in tally.shards], [each.labels for each in tally.survey.descriptions if each]
        if index:
            return self.inspector.adviser.plan(rows, labels, [], _READS_THE_INDEX, index)
        is_wrong = bool(self.counting.counts.problems or (tally.published and tally.published.wrong))
        counts = {} if is_wrong else self.counting.counts.of_tars
        unread = sum(file.entry.size for file in source.files if file.entry.url not in counts)
        reading = f"reads {format_size(unread)} once, to count it" if unread else "uses the published counts"
        flags = [*self.choices.words, *(["--counts", NO_COUNTS] if is_wrong else self.count_flags)]
        return self.inspector.adviser.plan(rows, labels, flags, reading)

    def _of_tally(self, source: Source, tally: Tally) -> Inspection:
        surveyed, topology = tally.survey, self.inspector.topology
        problems = _worst_first(surveyed.findings.problems)
        fields = {
            name: Field(type=each.type, samples=tally.scaled(each.samples), bytes=tally.scaled(each.bytes))
            for name, each in fields_of(surveyed.findings, surveyed.schema, surveyed.rows).items()
        }
        labels = {
            column: {value: tally.scaled(count) for value, count in counts.items()}
            for column, counts in complete(surveyed.findings.labels, surveyed.rows).items()
        }
        listed = Counter(source.findings.ignored)  # These are whole files, so they are exact.
        within = Counter(surveyed.findings.ignored) - listed
        result = Inspection.of(
            tally.shards,
            kind="files",
            format=source.table_format or source.format,
            problems=problems,
            next_command=self.inspector.adviser.reshard(problems, self.flags),
            coverage=tally.coverage,
            published_counts=tally.published,
            fields=fields,
            ignored=dict(listed + Counter({kind: tally.scaled(count) for kind, count in within.items()})),
            classes=source.classes,
            class_samples=_by_name(labels, source.classes, schema_text(surveyed.schema)),
            topology=topology and topology.flags,
            steps=topology and self.inspector.dealt_whole([rows for rows, _ in tally.shards], topology.world_size),
            read_as=source.summary,
        )
        estimated = [name for name in tally.estimated if getattr(result, name)]
        estimated += ["ignored"] if tally.coverage and within else []
        return dataclasses.replace(result, estimated=estimated)

    def _of_splits(self, source: Source) -> Inspection:
        splits: dict[str, Inspection] = {}
        tallies: dict[str, Tally] = {}
        shards: list[tuple[int, int]] = []
        sampler = self.inspector.sampler
        totals = Findings(ignored=dict(source.findings.ignored), problems=list(source.findings.problems))
        for name, split in source.splits.items():
            if split.listing.indexes:
                index, root = split.listing.indexes[0]
                splits[name] = own = self.inspector.of_index(index, root, split.listing.problems, root)
                shards += [(shard.rows, shard.bytes) for shard in index.dataset.shards]
            else:
                tallies[name] = self.counting.tally(split)
                splits[name] = own = self._of_tally(split, tallies[name])
                shards += tallies[name].shards
            totals.add(Findings(skipped=own.skipped, ignored=own.ignored, problems=own.problems, fields=own.fields))
            for column, field in own.fields.items():
                totals.fields[column].type = totals.fields[column].type or field.type
        counts = portions(sampler.count, [each.samples for each in splits.values()])
        for (name, split), count in zip(source.splits.items(), counts, strict=True):
            if name in tallies:
                sampler.of_files(split, tallies[name], self.counting.reading, count, name)
            else:
                index, root = split.listing.indexes[0]
                sampler.of_dataset(index.dataset, root, count, index.classes, split=name)
        name, first = next(iter(splits.items()))
        plan_command, advice = None, ""
        if name in tallies and not any(problem.fatal for problem in totals.problems):
            adviser = dataclasses.replace(self.inspector.adviser, locations=[source.splits[name].pattern])
            of_first = dataclasses.replace(self, inspector=dataclasses.replace(self.inspector, adviser=adviser))
            plan_command, advice = of_first._plan(source.splits[name], tallies[name], None)
        as_first = ("kind", "format", "arrangement", "topology", "steps", "made_by", "class_samples")
        estimated = (
            name for each in splits.values() for name in each.estimated if each is first or name not in as_first
        )
        return Inspection.of(
            shards,
            **{name: getattr(first, name) for name in as_first},
            problems=_worst_first(totals.problems),
            next_command=self.inspector.adviser.reshard(totals.problems, self.flags) if tallies else first.next_command,
            plan_command=plan_command,
            advice=advice,
            estimated=list(dict.fromkeys(estimated)),
            coverage=_coverage_of(list(tallies.values())),
            published_counts=_published_of([each.published for each in tallies.values() if each.published]),
            fields=totals.fields,
            ignored=totals.ignored,
            classes=source.classes,
            skipped=totals.skipped,
            read_as=source.summary,
            splits=splits,
        )


def _coverage_of(tallies: Sequence[Tally]) -> Coverage | None:
    if not any(each.coverage for each in tallies):
        return None
    own = (
        each.coverage or Coverage(len(each.shards), len(each.shards), each.rows, each.opened.bytes) for each in tallies
    )
    return Coverage(*map(sum, zip(*map(dataclasses.astuple, own), strict=True)))


def _published_of(parts: Sequence[PublishedCounts]) -> PublishedCounts | None:
    origins = list(dict.fromkeys(origin for each in parts for origin in each.origins))
    totals = (sum(getattr(each, name) for each in parts) for name in ("shards", "checked", "wrong"))
    return PublishedCounts(origins, *totals) if parts else None
