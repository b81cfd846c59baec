"""The `stage` function."""

import dataclasses
import glob
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardtool.core import urls
from shardtool.core.arguments import Location, Locations, location_list, whole_number
from shardtool.core.errors import Error, UsageError, explaining_os_errors
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.documents import codec
from shardtool.documents.index import INDEX_NAME, JOB_NAME
from shardtool.documents.loading import load_manifest
from shardtool.documents.manifest import Manifest, Shares
from shardtool.documents.staged import StagedFolder
from shardtool.engines import in_threads
from shardtool.engines.machine import cores
from shardtool.reader.places import Given, Placer
from shardtool.staging import pruning
from shardtool.staging.fetching import Fetcher, Tally, Wanted
from shardtool.staging.space import shards_at_once
from shardtool.storage import Storage
from shardtool.storage.local import opened_folder, partial_path, wait_for_lock

_CONNECTIONS = 32


@dataclass(frozen=True)
class Staged:
    folder: str
    manifests: list[str]
    node: int  # of the first manifest
    shards: int
    needed_bytes: int  # of the shards that were not there; a dry run fetches none of them
    fetched_bytes: int
    fetched_shards: int
    linked_shards: int
    disk_bytes: int  # as planned
    damaged: list[str]  # what was wrong with files that had been staged before
    pruned_files: int
    pruned_bytes: int
    dry_run: bool
    warnings: list[str]


@dataclass(frozen=True)
class _Named:
    url: str
    manifest: Manifest
    node: int


@explaining_os_errors()
def stage(
    *manifests: Locations,
    to: Location,
    node: int | str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    jobs: int | None = None,
    link: bool = False,
    verify: bool = False,
    prune: bool = False,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> Staged:
    """Fetch this node's shards of each manifest into the local folder `to`."""
    folder, storage = StagedFolder(to), Storage(storage_options)
    _check_folder(folder)
    connections = _CONNECTIONS if jobs is None else whole_number("--jobs", jobs, most=1024)
    warnings: list[str] = []
    given = Given(node, rank=rank, world_size=world_size)
    named = [_load(each, folder, given, storage_options, warnings) for each in location_list("MANIFEST", manifests)]
    wanted = list({each.files.stem: each for one in named for each in _wanted(one, folder, link)}.values())
    pairs = [(one.manifest, one.node) for one in named]
    unstaged = (each for each in wanted if not each.is_read_in_place and not os.path.exists(each.files.offsets))
    resumable = {partial_path(each.raw_path) for each in unstaged}
    tally = Tally()
    if dry_run:
        spare = pruning.unneeded(folder, pairs, resumable) if prune else {}
        missing, damaged = _survey(wanted, verify, storage, progress)
        shards_at_once(folder, missing, freed=sum(spare.values()))
    else:
        os.makedirs(folder.path, exist_ok=True)
        with opened_folder(folder.path) as lock:
            # Pruning waits for other stagers, whose shards no marker protects yet.
            wait_for_lock(lock, lambda: None, shared=not prune)
            spare = pruning.unneeded(folder, pairs, resumable) if prune else {}
            storage.remove(list(spare))
            wait_for_lock(lock, lambda: None, shared=True)
            pruning.remove_abandoned(folder, resumable)
            missing, damaged = _survey(wanted, verify, storage, progress)
            if missing:
                at_once = shards_at_once(folder, missing)
                meter = Meter(progress, "Fetching", sum(each.shard.bytes for each in missing))
                tally = Fetcher(storage, connections, at_once, meter, verify).fetch(missing)
            for one in named:
                _mark(folder, one, storage)
    return Staged(
        folder=folder.path,
        manifests=[str(one.url) for one in named],
        node=named[0].node,
        shards=len(wanted),
        needed_bytes=sum(each.shard.bytes for each in missing),
        fetched_bytes=tally.fetched_bytes,
        fetched_shards=tally.fetched_shards,
        linked_shards=tally.linked_shards,
        disk_bytes=sum(each.shard.staged_bytes for each in wanted),
        damaged=damaged,
        pruned_files=len(spare),
        pruned_bytes=sum(spare.values()),
        dry_run=dry_run,
        warnings=warnings,
    )


def _check_folder(folder: StagedFolder) -> None:
    if not urls.is_local(folder.path):
        raise UsageError(f"--to must be a folder on this machine, not {folder.path}.")
    if os.path.exists(folder.path) and not os.path.isdir(folder.path):
        raise Error(f"{folder.path} is a file, but --to must be a folder. Choose another.")
    is_resharded = os.path.exists(f"{folder.path}/{INDEX_NAME}") and glob.glob("shard-*", root_dir=folder.shards)
    if is_resharded or os.path.exists(f"{folder.path}/{JOB_NAME}"):
        raise Error(f"{folder.path} is a dataset, and staged files would land among its shards. Choose another --to.")


def _load(
    location: str, folder: StagedFolder, given: Given, options: Mapping[str, Any] | None, warnings: list[str]
) -> _Named:
    manifest, url = load_manifest(urls.normalize(location), folder, options, warnings.append)
    name = shlex.quote(str(location))
    placer = Placer(manifest.topology, name, lambda: folder.staged_nodes(folder.identity(manifest)))
    return _Named(url, manifest, placer.node(given))


def _wanted(named: _Named, folder: StagedFolder, link: bool) -> list[Wanted]:
    """Their root is the manifest's URL for now, so that a node with everything staged needs no network."""
    pairs = ((named.manifest.datasets[dataset], shard) for dataset, shard in Shares(named.manifest).of_node(named.node))
    return [
        Wanted(dataset, dataset.shards[n], named.url, folder.shard(dataset, dataset.shards[n]), link)
        for dataset, n in pairs
    ]


def _survey(
    wanted: list[Wanted], thorough: bool, storage: Storage, progress: ProgressCallback | None
) -> tuple[list[Wanted], list[str]]:
    """The shards to fetch, with their true roots, and what was wrong with those that had been staged before."""
    meter = Meter(progress if thorough else None, "Verifying", sum(each.shard.staged_bytes for each in wanted))

    def examine(each: Wanted) -> tuple[bool, str | None]:
        was_staged = os.path.exists(each.files.offsets)
        fault = each.fault(thorough) if was_staged else None
        meter.advance(each.shard.staged_bytes)
        return was_staged, fault

    found = in_threads(examine, wanted, cores()) if thorough else list(map(examine, wanted))
    missing = [each for each, (was_staged, fault) in zip(wanted, found, strict=True) if fault or not was_staged]
    one_of_each = {id(each.dataset): each for each in missing}
    roots = {key: each.dataset.locate(storage, each.root) for key, each in one_of_each.items()}
    located = [dataclasses.replace(each, root=roots[id(each.dataset)]) for each in missing]
    return located, [fault for _, fault in found if fault]


def _mark(folder: StagedFolder, named: _Named, storage: Storage) -> None:
    """The marker comes last: it tells the reader that the node is whole."""
    files = {
        folder.copy_path(named.url): codec.encode(named.manifest),
        folder.marker_path(folder.identity(named.manifest), named.node): b"",
    }
    for path, data in files.items():
        entry = storage.stat(path)
        if entry is None or storage.read(entry._replace(version="")) != data:
            storage.write(path, data)
