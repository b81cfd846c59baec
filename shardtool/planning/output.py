"""Writing a manifest without destroying one that a checkpoint needs."""

import contextlib
import os
from dataclasses import dataclass

from msgspec.structs import replace

from shardtool.core import urls
from shardtool.core.checksums import checksum
from shardtool.core.errors import BadInput
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest
from shardtool.documents.parts import Parts, part_url
from shardtool.documents.staged import StagedFolder
from shardtool.storage import Storage


@dataclass(frozen=True)
class ManifestFile:
    url: str
    storage: Storage
    present: bytes  # the manifest that is there now, if any

    @classmethod
    def at(cls, url: str, storage: Storage) -> "ManifestFile":
        entry = storage.stat(url)
        if entry and entry.size and codec.kind_of(storage, entry) != "manifest":
            raise BadInput(f"{url} exists and is not a manifest, so it is not overwritten. Choose another -o.")
        return cls(url, storage, storage.read(entry) if entry else b"")

    def scanned_tars(self) -> set[tuple[str, int]]:
        """The names and sizes of the tars that the present manifest has hashes of."""
        with contextlib.suppress(BadInput):
            datasets = codec.decode(self.present, Manifest, self.url).datasets
            shards = (shard for each in datasets if each.format == "tar" for shard in each.shards)
            return {(shard.path.rpartition("/")[2], shard.bytes) for shard in shards if shard.checksum}
        return set()

    def is_at(self, url: str) -> bool:
        return urls.resolved(url) == urls.resolved(self.url)

    def kept_url(self, text: bytes) -> str:
        """Where an earlier plan is kept: beside this one, so that the run can be traced and rolled back."""
        stem, extension = os.path.splitext(urls.name(self.url))
        return urls.join(urls.parent(self.url), f"{stem}.{checksum(text)[:12]}{extension}")

    def write(
        self,
        manifest: Manifest,
        parts: Parts,
        earlier: tuple[Manifest, bytes] | None,
        *,
        in_place: bool,
        overwrite: bool,
    ) -> Manifest:
        """Keeps the `earlier` plan too. Returns the manifest that is there afterwards."""
        present = None
        with contextlib.suppress(BadInput):
            present = codec.decode(self.present, Manifest, self.url)
        if present and not in_place and not present.has_lanes:
            from shardtool.legacy.plans import is_same_plan

            if is_same_plan(present, manifest):
                return present
            # The same plan keeps its order, even if its data has moved or more is now recorded about it.
            is_as_large = present.cache and manifest.cache and present.cache.bytes == manifest.cache.bytes
            same = replace(manifest, order=present.order, cache=present.cache if is_as_large else manifest.cache)
            if not manifest.start and _essence(same) == _essence(present):
                manifest = same
        if self.present and not (in_place or overwrite or (present and _essence(present) == _essence(manifest))):
            raise BadInput(
                f"{self.url} holds another plan, which checkpoints may need. Choose another -o, or pass --overwrite. "
                "To change a run in place and keep its earlier plans, name that file with --from too."
            )
        beside = self.storage.granting([self.url], urls.parent(self.url))
        for part in manifest.parts + (earlier[0].parts if earlier else []):
            url = part_url(part, self.url)
            if not part.data and any(part.sizes) and getattr(beside.stat(url), "size", 0) != sum(part.sizes):
                with beside.create(url) as write:
                    for number in range(len(part.sizes)):
                        write(parts.stored(part, number))
        if earlier:
            beside.write(self.kept_url(earlier[1]), earlier[1])
        if (text := codec.encode(manifest)) != self.present:
            self.storage.write(self.url, text)
        return manifest


def _essence(manifest: Manifest) -> object:
    """What must not be lost. It is the same whichever release wrote the manifest, and wherever the data lies now."""
    return (
        StagedFolder.identity(manifest),
        manifest.cache,
        manifest.pins,
        manifest.exclusions,
        manifest.history,
        manifest.lineage,
        manifest.rest_name,
    )
