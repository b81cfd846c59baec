"""The `verify` function."""

import dataclasses
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardtool.core import urls
from shardtool.core.arguments import Location, Locations, location_list, whole_number
from shardtool.core.errors import BadInput, Error, UsageError, explaining_os_errors
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.documents import codec
from shardtool.documents.dataset import Dataset, Shard
from shardtool.documents.index import MANIFEST_NAME, Index
from shardtool.documents.loading import load_manifest
from shardtool.documents.manifest import Manifest, Shares, length
from shardtool.documents.staged import StagedFolder
from shardtool.engines import in_threads, open_engine
from shardtool.engines.machine import cores
from shardtool.formats.base import Problem
from shardtool.formats.parsing.csv_dialect import check_options
from shardtool.reader.places import Given, Placer
from shardtool.sources.finding import find, sole_index
from shardtool.sources.listing import list_files, manifest_at
from shardtool.sources.survey import default_jobs
from shardtool.storage import Storage
from shardtool.verification.datasets import DatasetCheck


@dataclass(frozen=True)
class Verified:
    target: str
    samples: int
    shards: int
    problems: list[Problem]  # empty if all is well
    node: int | None = None
    digest: str | None = None  # of the samples, once they have been found equal to the source's
    skipped: int = 0  # left out by `reshard --skip-bad`


@explaining_os_errors()
def verify(
    target: Location,
    *,
    against: Locations | None = None,
    local: Location | None = None,
    node: int | str | None = None,
    jobs: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    csv_options: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> Verified:
    """Check a dataset, or with `local` a node's staged files. Faults are returned as `problems`, not raised."""
    jobs = None if jobs is None else whole_number("--jobs", jobs)
    if local is not None and against:
        raise UsageError("--against checks a dataset and --local a staged folder. Give one.")
    if local is not None:
        result = _verify_staged(urls.location(target), StagedFolder(local), node, jobs, storage_options, progress)
    elif node is not None:
        raise UsageError("--node says whose staged files to check, so it needs --local.")
    else:
        sources = location_list("SRC", [against]) if against else []
        result = _verify_datasets(
            urls.normalize(target), sources, Storage(storage_options), check_options(csv_options), jobs, progress
        )
    # A remedy says what `reshard` would do, which is beside the point here.
    return dataclasses.replace(
        result, problems=[dataclasses.replace(problem, remedy="") for problem in result.problems]
    )


def _verify_staged(
    location: str,
    folder: StagedFolder,
    given: int | str | None,
    jobs: int | None,
    storage_options: Mapping[str, Any] | None,
    progress: ProgressCallback | None,
) -> Verified:
    manifest, url = load_manifest(urls.normalize(location), folder, storage_options)
    name, identity = shlex.quote(str(location)), folder.identity(manifest)
    staged = folder.staged_nodes(identity)
    placer = Placer(manifest.topology, name, lambda: staged)
    try:
        node = placer.node(Given(given))
    except UsageError:
        if given is not None or len(staged) != 1:
            raise
        node = placer.node(Given(staged[0]))
    shards = [(manifest.datasets[d], manifest.datasets[d].shards[s]) for d, s in Shares(manifest).of_node(node)]
    meter = Meter(progress, "Verifying", sum(shard.staged_bytes for _, shard in shards))
    repair = f"Run: shardtool stage {name} --to {shlex.quote(folder.path)} --node {node} --verify"

    def examine(pair: tuple[Dataset, Shard]) -> Problem | None:
        files = folder.shard(*pair)
        fault = files.fault(thorough=True)
        meter.advance(pair[1].staged_bytes)
        return Problem(files.data_paths[0], f"{fault}. It holds {pair[1].path}. {repair}") if fault else None

    problems = list(filter(None, in_threads(examine, shards, jobs or cores())))
    if node not in staged:
        problems.insert(0, Problem(folder.path, f"Node {node} of {name} is not staged in {folder.path}. {repair}"))
    samples = sum(length(manifest.partitions[partition]) for partition in manifest.nodes[node].partitions)
    return Verified(str(url), samples, len(shards), problems, node)


def _verify_datasets(
    url: str,
    sources: list[str],
    storage: Storage,
    csv_options: dict[str, str],
    jobs: int | None,
    progress: ProgressCallback | None,
) -> Verified:
    problems: list[Problem] = []
    made = None
    if manifest := manifest_at(storage, url):
        if sources:
            raise UsageError(
                f"--against compares a dataset with its source, and {url} is a manifest. Name the dataset."
            )
        datasets = [(dataset, dataset.locate(storage, url)) for dataset in manifest.datasets]
    elif indexed := sole_index(list_files([url], storage), [url]):
        index, root = indexed
        datasets, made = [(index.dataset, root)], index.resharding
        problems += _manifest_problems(storage, index, root)
    else:
        raise BadInput(
            f"{url} has no index to be verified against. `shardtool inspect --strict` checks plain files, and "
            "its --save-index writes an index."
        )
    source = find(sources, storage) if sources else None
    total = sum(shard.bytes for dataset, _ in datasets for shard in dataset.shards)
    digest = None
    with open_engine("local", default_jobs(jobs, total, [url, *sources])) as engine:
        for dataset, root in datasets:
            check = DatasetCheck(dataset, root, storage, engine, progress)
            own = check.shards(made, source)
            problems += own.findings.problems
            if source and not own.findings.problems:
                problems += check.against(source, made, own, csv_options)
                digest = None if problems else f"{own.digest.total:016x}"
    samples, shards = sum(dataset.rows for dataset, _ in datasets), sum(len(dataset.shards) for dataset, _ in datasets)
    return Verified(str(url), samples, shards, problems, digest=digest, skipped=len(made.skipped) if made else 0)


def _manifest_problems(storage: Storage, index: Index, root: str) -> list[Problem]:
    url = urls.join(root, MANIFEST_NAME)
    try:
        manifest = codec.read(storage, storage.entry(url), Manifest) if index.resharding else None
    except Error as error:
        return [Problem(url, str(error))]
    if manifest and _hashes(index.dataset) not in map(_hashes, manifest.datasets):
        return [Problem(url, f"{url} lists other shards than the index beside it. Plan it again.")]
    return []


def _hashes(dataset: Dataset) -> list[str]:
    return [shard.hash for shard in dataset.shards]
