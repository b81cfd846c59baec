"""The `stage` function."""

import os
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardtool.arguments import Location, Locations, format_size, location_list, whole_number
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest, Shares
from shardtool.documents.staged import StagedFolder
from shardtool.engines import cores, in_threads
from shardtool.errors import Error, UsageError, explaining_os_errors, redact
from shardtool.progress import Meter, ProgressCallback
from shardtool.runtime.launchers import find_node
from shardtool.staging import pruning
from shardtool.staging.fetching import SHARDS_AT_ONCE, Fetcher, Tally, Wanted
from shardtool.storage import Storage, urls
from shardtool.storage.local import PARTIAL_SUFFIX, opened_folder, wait_for_lock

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
    if not urls.is_local(folder.path):
        raise UsageError(f"--to must be a folder on this machine, not {redact(folder.path)}.")
    connections = _CONNECTIONS if jobs is None else whole_number("--jobs", jobs, most=1024)
    named = [_load(location, folder, node, storage_options) for location in location_list("MANIFEST", manifests)]
    wanted = {each.files.data: each for one in named for each in _wanted(one, folder, link)}
    checking = Meter(
        progress if verify else None, "Verifying", sum(each.shard.staged_bytes for each in wanted.values())
    )

    def examine(each: Wanted) -> str | None:
        fault = each.fault(verify)
        checking.advance(each.shard.staged_bytes)
        return fault

    def survey() -> tuple[list[Wanted], list[str]]:
        faults = in_threads(examine, wanted.values(), cores() if verify else 1)
        missing = [(each, fault) for each, fault in zip(wanted.values(), faults, strict=True) if fault]
        return [each for each, _ in missing], [fault for each, fault in missing if os.path.exists(each.files.offsets)]

    pairs = [(one.manifest, one.node) for one in named]
    tally = Tally()
    if dry_run:
        spare = _sizes(pruning.unneeded(folder, pairs) if prune else [])
        missing, damaged = survey()
        _check_space(folder, missing, freed=sum(spare.values()))
    else:
        os.makedirs(folder.path, exist_ok=True)
        with opened_folder(folder.path) as lock:
            # Pruning waits for other stagers, whose shards no marker protects yet.
            wait_for_lock(lock, lambda: None, shared=not prune)
            spare = _sizes(pruning.unneeded(folder, pairs) if prune else [])
            storage.remove(list(spare))
            wait_for_lock(lock, lambda: None, shared=True)
            pruning.remove_abandoned(folder)
            missing, damaged = survey()
            _check_space(folder, missing)
            if missing:
                meter = Meter(progress, "Fetching", sum(each.shard.bytes for each in missing))
                tally = Fetcher(storage, connections, meter, verify).fetch(_located(missing, storage))
            for one in named:
                _mark(folder, one, storage)
    return Staged(
        folder=folder.path,
        manifests=[redact(one.url) for one in named],
        node=named[0].node,
        shards=len(wanted),
        needed_bytes=sum(each.shard.bytes for each in missing),
        fetched_bytes=tally.fetched_bytes,
        fetched_shards=tally.fetched_shards,
        linked_shards=tally.linked_shards,
        disk_bytes=sum(each.shard.staged_bytes for each in wanted.values()),
        damaged=damaged,
        pruned_files=len(spare),
        pruned_bytes=sum(spare.values()),
        dry_run=dry_run,
    )


def _load(location: str, folder: StagedFolder, node: int | str | None, options: Mapping[str, Any] | None) -> _Named:
    manifest, url = folder.load_manifest(urls.normalize(location), options)
    name = shlex.quote(redact(location))
    return _Named(
        url, manifest, find_node(manifest.topology, node, lambda: folder.staged_nodes(folder.identity(manifest)), name)
    )


def _wanted(named: _Named, folder: StagedFolder, link: bool) -> list[Wanted]:
    """Their root is the manifest's URL for now, so that a node with everything staged needs no network."""
    pairs = ((named.manifest.datasets[dataset], shard) for dataset, shard in Shares(named.manifest).of_node(named.node))
    return [
        Wanted(dataset, dataset.shards[n], named.url, folder.shard(dataset, dataset.shards[n]), link)
        for dataset, n in pairs
    ]


def _located(missing: list[Wanted], storage: Storage) -> list[Wanted]:
    roots: dict[int, str] = {}
    for each in missing:
        if id(each.dataset) not in roots:
            roots[id(each.dataset)] = each.dataset.locate(storage, each.root)
    return [Wanted(each.dataset, each.shard, roots[id(each.dataset)], each.files, each.link) for each in missing]


def _sizes(paths: list[str]) -> dict[str, int]:
    return {path: os.lstat(path).st_size for path in paths}


def _check_space(folder: StagedFolder, missing: list[Wanted], freed: int = 0) -> None:
    copied = [each for each in missing if not (each.link and each.may_be_seekable and urls.is_local(each.root))]
    if not copied:
        return
    # A shard that has to be unpacked is held in both forms for a while.
    packed = sorted(
        each.shard.bytes
        for each in copied
        if not each.may_be_seekable or each.shard.staged_bytes > 2 * each.shard.bytes
    )
    needed = sum(each.shard.staged_bytes for each in copied) + sum(packed[-SHARDS_AT_ONCE:])
    place = folder.path
    while not os.path.exists(place):
        place = os.path.dirname(place)
    free = shutil.disk_usage(place).free + freed
    if needed > free and needed > free + _reclaimable(folder, copied):
        raise Error(
            f"{folder.path} has {format_size(free)} of free space, but this node needs {format_size(needed)}. "
            "Make room, pass --prune, or plan for more nodes or fewer --columns."
        )


def _reclaimable(folder: StagedFolder, missing: list[Wanted]) -> int:
    """Space that is taken by damaged copies of these shards, or by another process that is fetching them."""
    own = {each.files.data for each in missing}
    entries = Storage().walk(folder.shards)
    return sum(entry.size for entry in entries if entry.url in own or entry.url.endswith(PARTIAL_SUFFIX))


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
