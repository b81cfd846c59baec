"""The `stage` function."""

import contextlib
import dataclasses
import glob
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardtool.cache.node import NodeCache
from shardtool.core import urls
from shardtool.core.arguments import Location, Locations, counted, format_size, location_list, whole_number
from shardtool.core.doubts import Accepted, accepted_codes
from shardtool.core.errors import Error, UsageError, explaining_os_errors
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.documents import codec
from shardtool.documents.index import INDEX_NAME, JOB_NAME
from shardtool.documents.loading import load_manifest
from shardtool.documents.staged import LocalShare, StagedFolder
from shardtool.engines import in_threads
from shardtool.engines.machine import cores
from shardtool.folder.fetching import NeededShard, Tally, fetch_all
from shardtool.folder.inventory import Users, holding_off_readers, unneeded
from shardtool.schedule.orders import first_shards
from shardtool.schedule.places import Placer, RankArguments
from shardtool.staging import pruning
from shardtool.staging.space import shards_at_once
from shardtool.storage import Storage
from shardtool.storage.local import LocalUpload, opened_folder, partial_path, wait_for_lock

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
    in_use_files: int = 0  # that would have been pruned or replaced, if no job were reading them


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
    drop_other_nodes: bool = False,
    dry_run: bool = False,
    accept: str | Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> Staged:
    """Fetch this node's shards of each manifest into the local folder `to`."""
    folder, storage = StagedFolder(to), Storage(storage_options)
    _check_folder(folder)
    if drop_other_nodes and not prune:
        raise UsageError("--drop-other-nodes widens what --prune removes. Give both.")
    connections = _CONNECTIONS if jobs is None else whole_number("--jobs", jobs, most=1024)
    given, accepted = RankArguments(node, rank=rank, world_size=world_size), accepted_codes(accept)
    shares = [_load(each, folder, given, storage_options, accepted) for each in location_list("MANIFEST", manifests)]
    work = _Staging(folder, storage, shares, link, verify, dry_run, progress)
    with contextlib.ExitStack() as held:
        if not dry_run:
            os.makedirs(folder.path, exist_ok=True)
            lock = held.enter_context(opened_folder(folder.path))
            # Pruning waits for other stagers, whose shards no marker protects yet.
            wait_for_lock(lock, lambda: None, shared=not prune)
        if prune:
            work.prune(drop_other_nodes)
        if not dry_run:
            wait_for_lock(lock, lambda: None, shared=True)
        work.fetch_shares(connections)
        for share in shares:
            if share.manifest.cache:
                work.fill_cache(share, connections)
            if not dry_run:
                _mark(share, storage)
    return work.result()


class _Staging:
    """One run of the command. A dry run goes the same way, and changes nothing."""

    def __init__(
        self,
        folder: StagedFolder,
        storage: Storage,
        shares: list[LocalShare],
        link: bool,
        verify: bool,
        dry_run: bool,
        progress: ProgressCallback | None,
    ) -> None:
        self._folder, self._storage, self._shares = folder, storage, shares
        self._link, self._verify, self._dry_run = link, verify, dry_run
        self._progress = progress
        self._warnings: list[str] = []
        whole = (each for share in shares if not share.manifest.cache for each in _needed(share, link))
        self._wanted = list({each.files.stem: each for each in whole}.values())
        unstaged = (each for each in self._wanted if not os.path.exists(each.files.offsets))
        self._resumable = {partial_path(each.raw_path) for each in unstaged}
        self._missing: list[NeededShard] = []
        self._damaged: list[str] = []
        self._pruned: dict[str, int] = {}
        self._in_use = 0
        self._tally = Tally()

    def prune(self, other_nodes: bool) -> None:
        pairs = [(share.manifest, share.node) for share in self._shares]
        with holding_off_readers(self._folder) as users:
            spare = unneeded(self._folder, pairs, self._resumable, other_nodes)
            unused = {path: size for path, size in spare.items() if not users.use(path)}
            self._storage.remove([] if self._dry_run else list(unused))
        cached, busy = pruning.prune_caches(self._folder, [manifest for manifest, _ in pairs], self._dry_run)
        self._pruned = unused | cached
        if busy := busy | {path: size for path, size in spare.items() if path not in unused}:
            self._in_use += len(busy)
            self._warnings.append(
                f"Left {counted(len(busy), 'file')} ({format_size(sum(busy.values()))}) in {self._folder.path} that "
                "a running job has in use. Run the command again once it has ended."
            )

    def fetch_shares(self, connections: int) -> None:
        has_links = not self._link and any(each.is_link for each in self._wanted)
        with holding_off_readers(self._folder) if has_links else contextlib.nullcontext(Users()) as users:
            busy = {each.files.stem for each in self._wanted if users.use(each.files.offsets) and each.is_link}
            if busy:
                self._in_use += len(busy)
                self._warnings.append(
                    f"Left {counted(len(busy), 'link')} in {self._folder.path} that a running job has in use. To "
                    "get copies, run the command again once it has ended."
                )
            wanted = [
                dataclasses.replace(each, link=True) if each.files.stem in busy else each for each in self._wanted
            ]
            self._missing, self._damaged = _survey(wanted, self._verify, self._storage, self._progress)
            if not self._dry_run:
                downloads = {partial_path(each.raw_path) for each in self._missing if not each.is_read_in_place}
                pruning.remove_abandoned(self._folder, keep=downloads & self._resumable)
            at_once = self._check_space(self._missing)
            if self._missing and not self._dry_run:
                meter = self._meter(self._missing)
                self._tally = fetch_all(self._missing, self._storage, connections, at_once, meter, self._verify)
        if self._link and self._tally.fetched_shards:
            is_remote = not all(each.is_read_in_place for each in self._missing)
            cause = "they are not on this machine" if is_remote else "they have to be unpacked or rewritten to be read"
            self._warnings.append(f"--link had to copy {counted(self._tally.fetched_shards, 'shard')}, since {cause}.")

    def fill_cache(self, share: LocalShare, connections: int) -> None:
        """Fetch the shards that the node keeps, and then those of its first steps."""
        cache = NodeCache(share, self._storage)
        wanted = list(map(cache.needed, dict.fromkeys([*cache.kept, *first_shards(share.manifest)(share.node)])))
        present = [each for each in _needed(share) if os.path.exists(each.files.offsets)]
        faults = zip(present, in_threads(lambda each: each.fault(self._verify), present, cores()), strict=True)
        # A reader may have evicted a shard while it was being examined.
        damaged = {each.name: fault for each, fault in faults if fault and os.path.exists(each.files.offsets)}
        missing = [each for each in wanted if each.name in damaged or not each.files.is_whole()]
        self._wanted += wanted
        self._missing += missing
        self._damaged += damaged.values()
        # Each cached shard that is not wanted can make way for a missing one.
        self._check_space(missing[len(cache.names() - {each.name for each in wanted}) :])
        if not self._dry_run:
            self._tally += cache.fill(wanted, list(damaged), self._meter(missing), connections)
        if self._link:
            self._warnings.append(f"--link had to copy the shards of {share.name}, since a cache holds only copies.")

    def _meter(self, missing: list[NeededShard]) -> Meter:
        return Meter(self._progress, "Fetching", sum(each.shard.bytes for each in missing))

    def _check_space(self, missing: list[NeededShard]) -> int:
        return shards_at_once(self._folder, missing, freed=sum(self._pruned.values()) if self._dry_run else 0)

    def result(self) -> Staged:
        return Staged(
            folder=self._folder.path,
            manifests=[str(share.url) for share in self._shares],
            node=self._shares[0].node,
            shards=len(self._wanted),
            needed_bytes=sum(each.shard.bytes for each in self._missing),
            fetched_bytes=self._tally.fetched_bytes,
            fetched_shards=self._tally.fetched_shards,
            linked_shards=self._tally.linked_shards,
            disk_bytes=sum(each.shard.staged_bytes for each in self._wanted),
            damaged=self._damaged,
            pruned_files=len(self._pruned),
            pruned_bytes=sum(self._pruned.values()),
            dry_run=self._dry_run,
            warnings=self._warnings,
            in_use_files=self._in_use,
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
    location: str, folder: StagedFolder, given: RankArguments, options: Mapping[str, Any] | None, accept: Accepted
) -> LocalShare:
    manifest, url = load_manifest(urls.normalize(location), folder, options, accept)
    name = shlex.quote(str(location))
    placer = Placer(manifest.topology, name, lambda: folder.staged_nodes(folder.identity(manifest)))
    return LocalShare(manifest, url, name, folder, placer.node(given))


def _needed(share: LocalShare, link: bool = False) -> list[NeededShard]:
    """Their datasets are not located yet, so this needs no network."""
    return [NeededShard.of(share, dataset, shard, link) for dataset, shard in share.shards()]


def _survey(
    wanted: list[NeededShard], thorough: bool, storage: Storage, progress: ProgressCallback | None
) -> tuple[list[NeededShard], list[str]]:
    """The shards to fetch, with their datasets located, and what was wrong with any that had been staged before."""
    meter = Meter(progress if thorough else None, "Verifying", sum(each.shard.staged_bytes for each in wanted))

    def examine(each: NeededShard) -> tuple[bool, str | None]:
        was_staged = os.path.exists(each.files.offsets)
        fault = each.fault(thorough) if was_staged else None
        meter.advance(each.shard.staged_bytes)
        return was_staged, fault

    found = in_threads(examine, wanted, cores()) if thorough else list(map(examine, wanted))
    missing = [each for each, (was_staged, fault) in zip(wanted, found, strict=True) if fault or not was_staged]
    one_of_each = {id(each.dataset): each for each in missing}
    roots = {key: each.dataset.locate(storage, each.manifest_url) for key, each in one_of_each.items()}
    located = [dataclasses.replace(each, root=roots[id(each.dataset)]) for each in missing]
    return located, [fault for _, fault in found if fault]


def _mark(share: LocalShare, storage: Storage) -> None:
    """Save a copy of the manifest, and then the node's marker.

    The marker tells readers that the node is complete, and tells other stagers which shards its readers use.
    """
    folder = share.folder
    copy, text = folder.copy_path(share.url), codec.encode(share.manifest)
    entry = storage.stat(copy)
    if entry is None or storage.read(entry._replace(version="")) != text:
        storage.granting([share.url], folder.path).write(copy, text)
    marker = folder.marker_path(folder.identity(share.manifest), share.node)
    if not os.path.exists(marker):  # A new file would not have the locks that readers hold on the old one.
        listed = [] if share.manifest.cache else _needed(share)
        upload = LocalUpload(marker)  # This waits for any other stager that is writing it.
        try:
            if not os.path.exists(marker):
                upload.write("".join(f"{each.name}\n" for each in listed).encode())
                upload.commit()
        finally:
            upload.abort()
