"""Writing a manifest without destroying one that a checkpoint needs."""

import contextlib
import os
from dataclasses import dataclass

from shardtool.core import urls
from shardtool.core.checksums import checksum
from shardtool.core.errors import BadInput
from shardtool.documents import codec
from shardtool.documents.manifest import Manifest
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

    def is_at(self, url: str) -> bool:
        return urls.resolved(url) == urls.resolved(self.url)

    @property
    def kept_url(self) -> str:
        """Where the present manifest stays once it is changed in place. In the same folder, its paths still hold."""
        stem, extension = os.path.splitext(urls.name(self.url))
        return urls.join(urls.parent(self.url), f"{stem}.{checksum(self.present)[:12]}{extension}")

    def write(self, manifest: Manifest, *, keep: bool, overwrite: bool) -> None:
        present = None
        with contextlib.suppress(BadInput):
            present = codec.decode(self.present, Manifest, self.url)
        if present and not keep and codec.version_of(self.present) < Manifest.VERSION:
            from shardtool.legacy.plans import is_same_plan

            if is_same_plan(present, manifest):
                return
        if self.present and not (present and _essence(present) == _essence(manifest)):
            if keep:
                self.storage.granting([self.url], urls.parent(self.url)).write(self.kept_url, self.present)
            elif not overwrite:
                raise BadInput(
                    f"{self.url} holds another plan, which checkpoints may need. Choose another -o, or pass "
                    "--overwrite. To change a run in place and keep its earlier plans, name that file with --from too."
                )
        if (text := codec.encode(manifest)) != self.present:
            self.storage.write(self.url, text)


def _essence(manifest: Manifest) -> object:
    """What must not be lost. It is the same whichever release wrote the manifest, and wherever the data lies now."""
    return StagedFolder.identity(manifest), manifest.cache, manifest.pins, manifest.history, manifest.interrupted
