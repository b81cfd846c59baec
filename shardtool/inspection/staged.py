"""Inspecting a folder that `stage` or a cache has filled."""

import contextlib
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone

from shardtool.cache import files as caches
from shardtool.cache.users import is_in_use, traces_of_users
from shardtool.core import urls
from shardtool.documents.dataset import dataset_names
from shardtool.documents.index import INDEX_NAME
from shardtool.documents.loading import MANIFEST_NAME
from shardtool.documents.manifest import Manifest
from shardtool.documents.shard_files import files_of
from shardtool.documents.staged import StagedFolder
from shardtool.documents.staged_shards import StagedShard
from shardtool.folder import inventory
from shardtool.folder.inventory import holding_off_readers
from shardtool.folder.origins import cache_record, manifest_record, origins_in
from shardtool.formats.base import Problem
from shardtool.inspection import wording
from shardtool.inspection.results import Inspection, StagedCache, StagedManifest, Staging
from shardtool.storage.local import partial_path


def staged_folder_at(url: str) -> StagedFolder | None:
    if not (urls.is_local(url) and os.path.isdir(url)) or os.path.exists(os.path.join(url, INDEX_NAME)):
        return None
    folder = StagedFolder(url)
    return folder if any(inventory.own_files(folder)) or caches.caches_in(folder) else None


@dataclass
class _Plan:
    """What the folder knows of the manifests that share one identity."""

    manifest: Manifest | None = None  # Staging another one from the same place replaces its copy.
    copies: list[str] = field(default_factory=list)
    markers: dict[int, str] = field(default_factory=dict)  # by node
    owners: dict[str, str] = field(default_factory=dict)  # for the stem of an annotation's file, that of its shard


def _last_change(paths: Iterable[str]) -> str:
    """In UTC and of one length, so that these sort as times."""
    latest = 0.0
    for path in paths:
        with contextlib.suppress(OSError):
            latest = max(latest, os.lstat(path).st_mtime)
    return datetime.fromtimestamp(latest, timezone.utc).isoformat(timespec="microseconds")


def _stem(path: str) -> str:
    """The part of a path that all the files of one shard share."""
    folder, name = os.path.split(path)
    return os.path.join(folder, name.lstrip(".").partition(".")[0])


def _owners(folder: StagedFolder, manifest: Manifest) -> dict[str, str]:
    owners: dict[str, str] = {}
    own = folder.holding(manifest)
    for dataset in manifest.datasets:
        for number in range(len(dataset.shards)) if dataset.annotations else ():
            first, *others = (StagedShard.of(own, each).stem for each in files_of(dataset, number))
            owners |= dict.fromkeys(others, first)
    return owners


class _Contents:
    def __init__(self, folder: StagedFolder) -> None:
        self._folder = folder
        # Readers wait while this is held, so nothing else is done meanwhile.
        with holding_off_readers(folder) as users:
            self._markers_in_use = users.markers
        self.sizes = inventory.sizes_of(inventory.own_files(folder))
        self.in_use = set(filter(users.use, self.sizes))
        self.plans = self._plans()
        self.owners = {stem: owner for plan in self.plans.values() for stem, owner in plan.owners.items()}
        self.caches: dict[str, StagedCache] = {}
        for cache in caches.caches_in(folder):
            sizes, is_busy = inventory.sizes_of(caches.cached_files(cache)), is_in_use(cache)
            whole = sum(path.endswith(".idx") and _stem(path) not in self.owners for path in sizes)
            origins, used = (
                origins_in(cache_record(cache)),
                _last_change([*sizes, *traces_of_users(cache)] if sizes else [cache]),
            )
            self.caches[cache] = StagedCache(
                os.path.basename(cache), origins, used, whole, sum(sizes.values()), is_busy
            )
            self.sizes |= sizes
            self.in_use.update(sizes if is_busy else ())
        self.files: dict[str, list[str]] = defaultdict(list)
        for path in self.sizes:
            self.files[_stem(path)].append(path)
        self.idle_bytes = sum(size for path, size in self.sizes.items() if path not in self.in_use)

    def _plans(self) -> dict[str, _Plan]:
        plans: dict[str, _Plan] = defaultdict(_Plan)
        for path in self.sizes:
            name = os.path.basename(path)
            identity, _, node = name.partition("-staged.node-")
            if node.isdigit() and not name.startswith("."):
                plans[identity].markers[int(node)] = path
            elif manifest := inventory.copied_manifest(path):
                identity = self._folder.identity(manifest)
                plans[identity].manifest, plans[identity].owners = manifest, _owners(self._folder, manifest)
                plans[identity].copies.append(path)
        return plans

    def _origins(self, identity: str, plan: _Plan, roots: list[str]) -> list[str]:
        """Without a record, the name of a copy still tells whether it is the manifest beside one of its datasets."""
        beside = (urls.join(root, MANIFEST_NAME) for root in roots if root)
        recorded = origins_in(manifest_record(self._folder, identity))
        return recorded or [str(url) for url in beside if self._folder.copy_path(url) in plan.copies]

    def _listed_stems(self, plan: _Plan) -> set[str]:
        stems = set()
        for marker in plan.markers.values():
            with open(marker, errors="replace") as file:
                stems |= {os.path.join(self._folder.shards, name) for name in file.read().split()}
        return stems

    def described(self, identity: str, plan: _Plan, location: str) -> StagedManifest:
        manifest, nodes = plan.manifest, sorted(plan.markers)
        shards = inventory.shards_of_nodes(self._folder, manifest, nodes) if manifest else []
        stems = {each.stem for each in shards} if manifest else self._listed_stems(plan)
        files = [path for stem in stems for path in self.files.get(stem, ())]
        whole = {stem for stem in stems if f"{stem}.idx" in self.sizes and len(self.files[stem]) > 1}
        owners = plan.owners if manifest else self.owners
        needed, missing = ({owners.get(stem, stem) for stem in own} for own in (stems, stems - whole))
        cache = self.caches.get(self._folder.holding(manifest).shards) if manifest else None
        has_cache = bool(manifest and manifest.cache)
        roots = [_known_root(each.root, each.absolute_root) for each in manifest.datasets] if manifest else []
        origins, used = self._origins(identity, plan, roots), _last_change([*plan.markers.values(), *plan.copies])
        command = freed = None
        if manifest and nodes:
            # The original may have been replaced, so the command names the staged copy. That works if nothing has
            # to be fetched, or if the copy can find its datasets.
            can_use_copy = not (missing or has_cache) or all(roots)
            copy = os.path.join(location, os.path.relpath(plan.copies[0], self._folder.path))
            words = [
                copy if can_use_copy else next(iter(origins), "MANIFEST"),
                "--to",
                location,
                "--node",
                str(nodes[0]),
            ]
            words += ["--link"] * any(map(os.path.islink, files))  # Without it, links would become copies.
            command = f"shardtool stage {shlex.join(words)} --prune"
            freed = self._freed_by_keeping(plan, shards, cache)
        return StagedManifest(
            name=identity[:8],
            origins=origins,
            last_used=max(used, cache.last_used) if cache else used,
            copy=plan.copies[0] if plan.copies else None,
            datasets=dataset_names(roots) if all(roots) else [],
            format="+".join(dict.fromkeys(each.format for each in manifest.datasets)) if manifest else "",
            samples=sum(each.rows for each in manifest.datasets) if manifest else None,
            topology=manifest.topology.flags if manifest else None,
            nodes=nodes,
            shards=len(needed - missing),
            missing_shards=0 if has_cache else len(missing),
            bytes=sum(self.sizes[path] for path in files),
            cache=cache.name if cache else None,
            in_use=bool(self._markers_in_use & set(plan.markers.values()) or (cache and cache.in_use)),
            prune_command=command,
            prune_bytes=freed,
        )

    def _freed_by_keeping(self, plan: _Plan, shards: list[StagedShard], own_cache: StagedCache | None) -> int:
        assert plan.manifest
        resumable = [partial_path(f"{each.stem}.raw") for each in shards if each.offsets not in self.sizes]
        spare = inventory.unneeded(self._folder, [(plan.manifest, min(plan.markers))], resumable, other_nodes=False)
        cached = sum(each.bytes for each in self.caches.values() if each is not own_cache and not each.in_use)
        return cached + sum(size for path, size in spare.items() if path not in self.in_use)


def _known_root(root: str, absolute_root: str) -> str:
    """Empty if the manifest has only a relative path to its dataset, which does not hold for a staged copy."""
    return absolute_root or (root if urls.scheme(root) or os.path.isabs(root) else "")


def inspect_staged(folder: StagedFolder, location: str) -> Inspection:
    contents = _Contents(folder)
    manifests = [contents.described(identity, plan, location) for identity, plan in contents.plans.items()]
    manifests.sort(key=lambda each: (each.in_use, each.last_used), reverse=True)
    freed = [each.prune_bytes for each in manifests if each.prune_bytes is not None]
    freeable = max(freed, default=contents.idle_bytes)
    # Only the user knows which of them are still wanted.
    command = f"shardtool stage MANIFEST... --to {shlex.quote(location)} --prune"
    problems = [
        Problem(
            folder.path,
            f"{folder.path} lacks {each.missing_shards:,} of the shards of {wording.staged_name(each)}.",
            "Stage that manifest again to fetch them.",
            code="missing",
        )
        for each in manifests
        if each.missing_shards
    ]
    sizes: Counter[str] = Counter()
    for path, size in contents.sizes.items():
        sizes[contents.owners.get(_stem(path), _stem(path))] += size
    return Inspection.of(
        [(0, size) for stem, size in sizes.items() if f"{stem}.idx" in contents.sizes],
        kind="staging",
        format="+".join(dict.fromkeys(each.format for each in manifests if each.format)),
        bytes=sum(contents.sizes.values()),
        problems=problems,
        next_command=command if freeable else None,
        staging=Staging(
            manifests=manifests,
            caches=sorted(contents.caches.values(), key=lambda each: (each.in_use, each.last_used), reverse=True),
            in_use_bytes=sum(contents.sizes[path] for path in contents.in_use),
            idle_bytes=contents.idle_bytes,
            freeable_bytes=freeable,
        ),
    )
