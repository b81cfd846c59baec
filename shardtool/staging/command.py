"""The `stage` function."""

import contextlib
import dataclasses
import glob
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardtool.cache.files import cached_files, caches_in
from shardtool.cache.node import NodeCache
from shardtool.cache.users import forget_users, is_in_use
from shardtool.core import urls
from shardtool.core.arguments import Location, counted, format_size, whole_number
from shardtool.core.doubts import Accepted, accepted_codes
from shardtool.core.errors import Error, UsageError, explaining_os_errors
from shardtool.core.flags import Locations, location_list
from shardtool.core.progress import Meter, ProgressCallback
from shardtool.documents import codec
from shardtool.documents.holdings import Holdings
from shardtool.documents.index import INDEX_NAME, JOB_NAME
from shardtool.documents.loading import load_manifest
from shardtool.documents.parts import Parts
from shardtool.documents.staged import StagedFolder
from shardtool.documents.staged_shards import LocalShare
from shardtool.engines import in_threads
from shardtool.engines.machine import cores
from shardtool.folder.checking import add_checks
from shardtool.folder.fetching import NeededShard, Tally, fetch_all
from shardtool.folder.inventory import Users, holding_off_readers, remove_abandoned, sizes_of, unneeded
from shardtool.folder.origins import manifest_record, note_origin
from shardtool.schedule.first_shards import first_shards
from shardtool.schedule.places import Placer
from shardtool.schedule.ranks import RankArguments
from shardtool.staging.space import shards_at_once
from shardtool.storage import Storage
from shardtool.storage.local import LocalUpload, opened_folder, partial_path, wait_for_lock

_CONNECTIONS = 32


@dataclass(kw_only=True)
class Staged:
    folder: str
    manifests: list[str]
    node: int  # of the first manifest
    shards: int = 0
    needed_bytes: int = 0  # of the shards that were not there; a dry run fetches none of them
    fetched_bytes: int = 0
    fetched_shards: int = 0
    linked_shards: int = 0
    disk_bytes: int = 0  # as planned
    damaged: list[str] = field(default_factory=list)  # what was wrong with files that had been staged before
    pruned_files: int = 0
    pruned_bytes: int = 0
    dry_run: bool
    warnings: list[str] = field(default_factory=list)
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
    result = Staged(
        folder=folder.path, manifests=[str(each.url) for each in shares], node=shares[0].node, dry_run=dry_run
    )
    whole = (each for share in shares if not share.manifest.cache for each in _needed(share, link))
    wanted = list({each.name: each for each in whole}.values())
    resumable = {partial_path(each.raw_path) for each in wanted if not os.path.exists(each.files.offsets)}
    work = _Staging(result, folder, storage, connections, link, verify, progress)
    with contextlib.ExitStack() as held:
        if not dry_run:
            os.makedirs(folder.path, exist_ok=True)
            lock = held.enter_context(opened_folder(folder.path))
            # Pruning waits for other stagers, whose shards no marker protects yet.
            wait_for_lock(lock, shared=not prune)
        if prune:
            work.prune(shares, resumable, drop_other_nodes)
        if not dry_run:
            wait_for_lock(lock, shared=True)
        work.fetch(wanted, resumable)
        for share in shares:
            if share.manifest.cache:
                work.fill_cache(share)
            if not dry_run:
                _mark(share, storage)
    return dataclasses.replace(result, **dataclasses.asdict(work.tally))


@dataclass
class _Staging:
    """One run of the command, which fills in its `result`. A dry run goes the same way, and changes nothing."""

    result: Staged
    folder: StagedFolder
    storage: Storage
    connections: int
    link: bool
    verify: bool
    progress: ProgressCallback | None
    tally: Tally = field(default_factory=Tally)

    def prune(self, shares: list[LocalShare], resumable: set[str], other_nodes: bool) -> None:
        folder, result = self.folder, self.result
        with holding_off_readers(folder) as users:
            spare = unneeded(folder, [(share.manifest, share.node) for share in shares], resumable, other_nodes)
            busy = set(filter(users.use, spare))
            self.storage.remove([] if result.dry_run else [path for path in spare if path not in busy])
        for cache in set(caches_in(folder)) - {share.folder.shards for share in shares}:
            spare |= (sizes := sizes_of(cached_files(cache)))
            if is_in_use(cache):
                busy.update(sizes)
            elif not result.dry_run:
                self.storage.remove(list(sizes))
                forget_users(cache)
        busy_bytes = sum(spare[path] for path in busy)
        result.pruned_files, result.pruned_bytes = len(spare) - len(busy), sum(spare.values()) - busy_bytes
        if busy:
            result.in_use_files += len(busy)
            result.warnings.append(
                f"Left {counted(len(busy), 'file')} ({format_size(busy_bytes)}) in {folder.path} that "
                "a running job has in use. Run the command again once it has ended."
            )

    def fetch(self, wanted: list[NeededShard], resumable: set[str]) -> None:
        result = self.result
        links = set() if self.link else {each.name for each in wanted if each.is_link}
        unchecked = _unchecked(wanted)
        with holding_off_readers(self.folder) if links or unchecked else contextlib.nullcontext(Users()) as users:
            busy = self._in_use(links, users, "link", "copies")
            wanted = [dataclasses.replace(each, link=True) if each.name in busy else each for each in wanted]
            # A reader of an earlier release could misread an offsets file that is replaced under it.
            unchecked -= self._in_use(unchecked - busy, users, "unchecked shard", "checksums") | busy
            roots: dict[int, str] = {}
            missing = self._missing(wanted, self._faults(wanted, unchecked))
            missing = [each.located(self.storage, roots) for each in missing]
            if not result.dry_run:
                downloads = {partial_path(each.raw_path) for each in missing if not each.is_read_in_place}
                remove_abandoned(self.folder, keep=downloads & resumable)
            at_once = self._check_space(missing)
            if missing and not result.dry_run:
                meter = self._meter(missing)
                self.tally = fetch_all(missing, self.storage, self.connections, at_once, meter)
        if self.link and self.tally.fetched_shards:
            is_remote = not all(each.is_read_in_place for each in missing if not each.stored.annotation)
            cause = "they are not on this machine" if is_remote else "they have to be unpacked or rewritten to be read"
            result.warnings.append(f"--link had to copy {counted(self.tally.fetched_shards, 'shard')}, since {cause}.")

    def _in_use(self, names: set[str], users: Users, noun: str, lacking: str) -> set[str]:
        if busy := set(filter(users.use, names)):
            self.result.in_use_files += len(busy)
            self.result.warnings.append(
                f"Left {counted(len(busy), noun)} in {self.folder.path} that a running job has in use. To "
                f"get {lacking}, run the command again once it has ended."
            )
        return busy

    def fill_cache(self, share: LocalShare) -> None:
        """Fetch the shards that the node keeps, and then those of its first steps."""
        cache = NodeCache(share, self.storage)
        (first,) = first_shards(share.manifest, range(share.node, share.node + 1))
        kept: Iterable[int] = cache.kept
        if share.manifest.budget:  # The other datasets wait for their phases.
            keys = Holdings(share.manifest).keys
            begun = {keys[shard][0] for shard in first}
            kept = [shard for shard in kept if keys[shard][0] in begun]
        wanted = cache.needed(dict.fromkeys([*kept, *first]))
        everything = _needed(share)
        faults = self._faults(everything, _unchecked(everything))
        missing = self._missing(wanted, faults)
        # Each cached shard that is not wanted can make way for a missing one.
        self._check_space(missing[len(cache.names() - {each.name for each in wanted}) :])
        if not self.result.dry_run:
            damaged = [name for name, fault in faults.items() if fault]
            self.tally += cache.fill(wanted, damaged, self._meter(missing), self.connections)
        if self.link:
            self.result.warnings.append(
                f"--link had to copy the shards of {share.name}, since a cache holds only copies."
            )

    def _faults(self, shards: list[NeededShard], unchecked: set[str]) -> dict[str, str | None]:
        """What is wrong with each of those that are there, by its name. The sound ones among `unchecked` get checks."""
        present = [each for each in shards if os.path.exists(each.files.offsets)]
        is_slow = self.verify or bool(unchecked)
        meter = Meter(self.progress if is_slow else None, "Verifying", sum(each.stored.disk_bytes for each in present))

        def examine(each: NeededShard) -> str | None:
            if each.name in unchecked and not self.result.dry_run:
                fault = each.fault(thorough=False) or add_checks(each.files, each.mode)
            else:
                fault = each.fault(self.verify or each.name in unchecked)
            meter.advance(each.stored.disk_bytes)
            return fault

        faults = in_threads(examine, present, cores()) if is_slow else list(map(examine, present))
        # A shard that a reader has evicted meanwhile is missing, and not damaged.
        pairs = zip(present, faults, strict=True)
        return {each.name: fault for each, fault in pairs if not fault or os.path.exists(each.files.offsets)}

    def _missing(self, wanted: list[NeededShard], faults: dict[str, str | None]) -> list[NeededShard]:
        missing = [each for each in wanted if each.name not in faults or faults[each.name]]
        self.result.damaged += filter(None, faults.values())
        self.result.shards += sum(each.stored.is_first for each in wanted)
        self.result.disk_bytes += sum(each.stored.disk_bytes for each in wanted)
        self.result.needed_bytes += sum(each.stored.fetched_bytes for each in missing)
        return missing

    def _meter(self, missing: list[NeededShard]) -> Meter:
        return Meter(self.progress, "Fetching", sum(each.stored.fetched_bytes for each in missing))

    def _check_space(self, missing: list[NeededShard]) -> int:
        return shards_at_once(self.folder, missing, freed=self.result.pruned_bytes if self.result.dry_run else 0)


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
    return [each for key in share.shards() for each in NeededShard.of(share, *key, link)]


def _unchecked(shards: list[NeededShard]) -> set[str]:
    return {each.name for each in shards if each.files.lacks_checks()}


def _mark(share: LocalShare, storage: Storage) -> None:
    """Save a copy of the manifest and of its parts, and then the node's marker.

    The marker tells readers that the node is complete, and tells other stagers which shards its readers use.
    """
    folder = share.folder
    pieces = Parts(storage, [share.url]).load_share(share.manifest, folder, share.node) if share.manifest.parts else b""
    copies = {
        folder.parts_path(folder.identity(share.manifest), share.node): pieces,
        folder.copy_path(share.url): codec.encode(share.manifest),
    }
    for path, content in copies.items():
        entry = storage.stat(path)
        if content and (entry is None or storage.read(entry._replace(version="")) != content):
            storage.granting([share.url], folder.path).write(path, content)
    note_origin(manifest_record(folder, folder.identity(share.manifest)), share)
    marker = folder.marker_path(folder.identity(share.manifest), share.node)
    names = [] if share.manifest.cache else [each.name for each in _needed(share)]
    if not _extend_marker(marker, names):
        upload = LocalUpload(marker)  # This waits for any other stager that is writing it.
        try:
            if not _extend_marker(marker, names):
                upload.write("".join(f"{name}\n" for name in names).encode())
                upload.commit()
        finally:
            upload.abort()
    with contextlib.suppress(OSError):  # Its time is that of its last use.
        os.utime(marker)


def _extend_marker(marker: str, names: list[str]) -> bool:
    """Manifests that share a marker may stage different files, so it lists those of all. False if there is none.

    It is changed in place, because a new file would not have the locks that readers hold on the old one.
    """
    if os.path.islink(marker) or not os.path.exists(marker):
        return False
    with open(marker, errors="replace") as file:
        listed = set(file.read().split())
    if listed and not listed.issuperset(names):  # An empty marker covers every shard.
        with open(os.open(marker, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW), "a") as file:
            file.write("\n".join(["", *names, ""]))  # A crash may have cut the last line.
            file.flush()
            os.fsync(file.fileno())
    return True
