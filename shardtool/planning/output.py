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
class Output:
    url: str
    storage: Storage
    present: bytes  # the manifest that is there now, if any

    @classmethod
    def at(cls, url: str, storage: Storage) -> "Output":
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
        if self.present and not self._is_same(manifest):
            if keep:
                self.storage.granting([self.url], urls.parent(self.url)).write(self.kept_url, self.present)
            elif not overwrite:
                raise BadInput(
                    f"{self.url} holds another plan, which checkpoints may need. Choose another -o, or pass "
                    "--overwrite. To change a run in place and keep its earlier plans, name that file with --from too."
                )
        if (text := codec.encode(manifest)) != self.present:
            self.storage.write(self.url, text)

    def _is_same(self, manifest: Manifest) -> bool:
        """Whether nothing is lost with it, though another release may have written it or the data may have moved."""
        with contextlib.suppress(BadInput):
            return _essence(codec.decode(self.present, Manifest, self.url)) == _essence(manifest)
        return False


def _essence(manifest: Manifest) -> object:
    return StagedFolder.identity(manifest), manifest.cache, manifest.pins, manifest.history, manifest.interrupted
