"""The `verify` function."""

import dataclasses
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardtool.core import urls
from shardtool.core.arguments import Location, counted, whole_number
from shardtool.core.doubts import ACCEPTABLE, Accepted, accepted_codes
from shardtool.core.errors import BadInput, Error, UsageError, explaining_os_errors
from shardtool.core.flags import Locations, location_list
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.documents import codec
from shardtool.documents.dataset import Dataset
from shardtool.documents.index import INDEX_NAME, Index, Resharding
from shardtool.documents.loading import MANIFEST_NAME, load_manifest
from shardtool.documents.manifest import Manifest, length
from shardtool.documents.shard_files import ShardFile
from shardtool.documents.staged import StagedFolder
from shardtool.documents.staged_shards import LocalShare, StagedShard
from shardtool.engines import in_threads, open_engine
from shardtool.engines.machine import cores
from shardtool.formats.base import Problem
from shardtool.formats.csv_options import check_options
from shardtool.schedule.places import Placer
from shardtool.schedule.ranks import RankArguments
from shardtool.sources.beside import with_datasets_within
from shardtool.sources.finding import find, sole_index
from shardtool.sources.finding.classes import relabelled
from shardtool.sources.listing import Listing, list_files, manifest_at
from shardtool.sources.source import Source, SourceChoices, refuse_fatal, split_patterns
from shardtool.sources.split_names import training_first
from shardtool.sources.survey import default_jobs
from shardtool.storage import Storage
from shardtool.verification.datasets import DatasetCheck
from shardtool.verification.operations import ONLY_A_PART, rewriting_operations, split_fractions, unchecked_parts

_NOT_RESHARDED = Resharding(job="", seed=0, source_format="")


@dataclass(frozen=True)
class Verified:
    target: str
    samples: int
    shards: int
    problems: list[Problem]  # empty if all is well
    node: int | None = None
    digest: str | None = None  # of the samples, once they have been found equal to the source's
    skipped: int = 0  # left out by `reshard --skip-bad`
    splits: dict[str, "Verified"] = dataclasses.field(default_factory=dict)  # The counts above are then their totals.
    unchecked: list[str] = dataclasses.field(default_factory=list)  # what was passed over


@explaining_os_errors()
def verify(
    target: Location,
    *,
    against: Locations | None = None,
    local: Location | None = None,
    node: int | str | None = None,
    jobs: int | None = None,
    accept: str | Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    csv_options: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> Verified:
    """Check a dataset, or with `local` a node's staged files. Faults are returned as `problems`, not raised."""
    jobs = None if jobs is None else whole_number("--jobs", jobs)
    accepted = accepted_codes(accept)
    if local is not None and against:
        raise UsageError("--against checks a dataset and --local a staged folder. Give one.")
    if local is not None:
        result = _verify_staged(
            urls.location(target), StagedFolder(local), node, jobs, accepted, storage_options, progress
        )
    elif node is not None:
        raise UsageError("--node says whose staged files to check, so it needs --local.")
    else:
        sources = location_list("SRC", [against]) if against else []
        verifier = _Verifier(sources, Storage(storage_options), check_options(csv_options), jobs, progress)
        result = verifier.verify(urls.normalize(target))
    # Remedies say what `reshard` would do about a problem, which does not apply to `verify`.
    return dataclasses.replace(
        result, problems=[dataclasses.replace(problem, remedy="") for problem in result.problems]
    )


def _verify_staged(
    location: str,
    folder: StagedFolder,
    given: int | str | None,
    jobs: int | None,
    accept: Accepted,
    storage_options: Mapping[str, Any] | None,
    progress: ProgressCallback | None,
) -> Verified:
    manifest, url = load_manifest(urls.normalize(location), folder, storage_options, accept)
    name, identity = shlex.quote(str(location)), folder.identity(manifest)
    staged = folder.staged_nodes(identity)
    placer = Placer(manifest.topology, name, lambda: staged)
    try:
        node = placer.node(RankArguments(given))
    except UsageError:
        if given is not None or len(staged) != 1:
            raise
        node = placer.node(RankArguments(staged[0]))
    share = LocalShare(manifest, url, name, folder, node)
    shards = share.all_files()
    if manifest.cache:  # A cache need not hold every shard, so only those that are there are checked.
        shards = [(stored, files) for stored, files in shards if os.path.exists(files.offsets)]
    meter = Meter(progress, "Verifying", sum(stored.disk_bytes for stored, _ in shards))
    repair = f"Run: {share.stage_command()} --verify"

    def examine(pair: tuple[ShardFile, StagedShard]) -> Problem | None:
        stored, files = pair
        fault = files.fault(thorough=True)
        if manifest.cache and not os.path.exists(files.offsets):
            fault = None  # A reader has evicted it meanwhile.
        meter.advance(stored.disk_bytes)
        return Problem(files.data_paths[0], f"{fault}. It holds {stored.shard.path}. {repair}") if fault else None

    problems = list(filter(None, in_threads(examine, shards, jobs or cores())))
    if node not in staged and not (manifest.cache and shards):
        problems.insert(0, Problem(folder.path, f"Node {node} of {name} is not staged in {folder.path}. {repair}"))
    samples = sum(length(manifest.partitions[partition]) for partition in manifest.nodes[node].partitions)
    return Verified(str(url), samples, sum(stored.is_first for stored, _ in shards), problems, node)


@dataclass
class _Verifier:
    sources: list[str]
    storage: Storage
    csv_options: dict[str, str]
    jobs: int | None
    progress: ProgressCallback | None
    found: dict[str, Source] = dataclasses.field(default_factory=dict)  # so that splits share one look at the source
    made: list[Resharding] = dataclasses.field(default_factory=list)  # of each dataset so far

    def verify(self, url: str) -> Verified:
        if manifest := manifest_at(self.storage, url):
            if self.sources:
                raise UsageError(
                    f"--against compares a dataset with its source, and {url} is a manifest. Name the dataset."
                )
            return self._datasets(url, [(each, each.locate(self.storage, url)) for each in manifest.datasets], None)
        listing = list_files([url], self.storage)
        if indexed := sole_index(listing, [url]):
            return self._indexed(url, *indexed)
        if names := self._split_names(listing):
            return self._splits(url, names)
        raise BadInput(
            f"{url} has no index to be verified against. `shardtool inspect --strict` checks plain files, and "
            "its --save-index writes an index."
        )

    def _split_names(self, listing: Listing) -> list[str]:
        indexes = [file for file in listing.files if file.path.partition("/")[2] in (INDEX_NAME, MANIFEST_NAME)]
        names = {file.path.partition("/")[0] for file in indexes if codec.kind_of(self.storage, file.entry)}
        return sorted(names, key=training_first)

    def _splits(self, url: str, names: list[str]) -> Verified:
        splits = {name: self.verify(urls.join(url, name)) for name in names}
        results = list(splits.values())
        problems = [problem for each in results for problem in each.problems]
        wanted = {name for source in self.found.values() for name in source.splits}
        wanted |= {name for made in self.made for name in split_fractions(made)}
        problems += [
            Problem(url, f"{url} lacks the split {name}. Run `shardtool reshard` again.", code="missing")
            for name in sorted(wanted - set(names))
        ]
        is_compared = self.sources and not problems and all(each.digest for each in results)
        unchecked = [note for each in results for note in each.unchecked if not note.startswith(ONLY_A_PART)]
        fractions = split_fractions(self.made[0]) if self.sources and self.made else {}
        if fractions and (rest := 1 - sum(fractions.get(name, 0) for name in names)) > 1e-9:
            unchecked.append(f"The {float(rest):.1%} of the source that --split left out.")
        return Verified(
            str(url),
            sum(each.samples for each in results),
            sum(each.shards for each in results),
            problems,
            digest=f"{sum(int(each.digest or '0', 16) for each in results) % 2**64:016x}" if is_compared else None,
            skipped=sum(each.skipped for each in results),
            splits=splits,
            unchecked=list(dict.fromkeys(unchecked)),
        )

    def _indexed(self, url: str, index: Index, root: str) -> Verified:
        result = self._datasets(url, [(index.dataset, root)], index)
        problems = _manifest_problems(self.storage, index, root) + result.problems
        return dataclasses.replace(result, problems=problems, digest=None if problems else result.digest)

    def _source_of(self, url: str, index: Index) -> Source:
        """The source, read with the options that `reshard` was given. If it has splits, only this dataset's."""
        made = index.resharding or _NOT_RESHARDED
        classes = tuple(index.classes) if made.source_format == "files" else ()
        # Every doubt is accepted, since a wrong reading of the source would fail the comparison anyway.
        csv_options = made.csv_options | self.csv_options
        choices = SourceChoices(made.read_as or None, tuple(made.embed), classes, csv_options, ACCEPTABLE)
        if repr(choices) not in self.found:
            self.found[repr(choices)] = with_datasets_within(
                find(self.sources, self.storage, choices=choices), self.storage
            )
        source = self.found[repr(choices)]
        if source.splits:
            refuse_fatal(source.findings.problems)
            name = made.split or urls.name(url)
            if name not in source.splits:
                patterns = split_patterns(source.splits)
                raise BadInput(
                    f"{self.sources[0]} has no split {name}. Compare {url} with one of its splits: {patterns}."
                )
            source = source.splits[name]
        is_unlabelled = made.classes_given and not index.classes and source.format == "files"
        return relabelled(source, []) if is_unlabelled else source

    def _datasets(self, url: str, datasets: list[tuple[Dataset, str]], index: Index | None) -> Verified:
        made = (index and index.resharding) or _NOT_RESHARDED
        self.made += [made] if made.job else []
        source = self._source_of(url, index) if self.sources and index else None
        total = sum(shard.bytes for dataset, _ in datasets for shard in dataset.shards)
        problems: list[Problem] = []
        digest = None
        with open_engine("local", default_jobs(self.jobs, total, [url, *self.sources])) as engine:
            for dataset, root in datasets:
                check = DatasetCheck(dataset, root, made, source, self.storage, engine, self.progress)
                own = check.of_shards()
                problems += own.faults
                if source and not own.faults:
                    problems += check.against(source, own, self.csv_options)
                    digest = None if problems or rewriting_operations(made) else f"{own.total:016x}"
        dropped = [each.dropped_tars for each, _ in datasets]
        rows = [
            shard.rows
            for (each, _), paths in zip(datasets, dropped, strict=True)
            for shard in each.shards
            if shard.path not in paths
        ]
        samples, shards = sum(rows), len(rows)
        skipped, unchecked = len(made.skipped), unchecked_parts(made) if source else []
        if any(dropped):
            unchecked.append(f"{counted(sum(map(len, dropped)), 'tar')} of which the plan selects nothing.")
        return Verified(str(url), samples, shards, problems, digest=digest, skipped=skipped, unchecked=unchecked)


def _manifest_problems(storage: Storage, index: Index, root: str) -> list[Problem]:
    url = urls.join(root, MANIFEST_NAME)
    try:
        manifest = codec.read(storage, storage.entry(url), Manifest) if index.resharding else None
    except Error as error:
        return [Problem(url, str(error))]
    if manifest and not any(map(index.has_shards_of, manifest.datasets)):
        return [Problem(url, f"{url} lists other shards than the index beside it. Plan it again.")]
    return []
