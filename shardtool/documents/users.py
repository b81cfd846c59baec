"""Finding out which staged shards running jobs are reading. Each reader holds a shared lock on its node's marker."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from shardtool.documents.staged import StagedFolder
from shardtool.storage.local import try_lock


@dataclass
class Users:
    markers: set[str] = field(default_factory=set)
    _stems: set[str] = field(default_factory=set)
    _may_use_any: bool = False  # Release 1 left its markers empty.

    def use(self, path: str) -> bool:
        """Whether a job may be reading that marker, or that file of a shard."""
        name = os.path.basename(path)
        if ".node-" in name:
            return path in self.markers
        if name.endswith(".json"):  # A job that restarts may need the copy of its manifest.
            return bool(self.markers)
        return self._may_use_any or name.lstrip(".").partition(".")[0] in self._stems

    def add(self, marker: str, stems: list[str]) -> None:
        self.markers.add(marker)
        self._stems.update(stems)
        self._may_use_any |= not stems


@contextlib.contextmanager
def holding_off_readers(folder: StagedFolder) -> Iterator[Users]:
    """Tells who is reading. Other readers wait to start until the block ends, so that the answer stays true."""
    users = Users()
    names = os.listdir(folder.manifests) if os.path.isdir(folder.manifests) else []
    with contextlib.ExitStack() as held:
        for name in names:
            if ".node-" in name and folder.OWN_NAME.fullmatch(name) and not name.startswith("."):
                with contextlib.suppress(FileNotFoundError):
                    path = os.path.join(folder.manifests, name)
                    # NFS grants an exclusive lock only on a file that is open for writing.
                    file = held.enter_context(open(path, "r+" if os.access(path, os.W_OK) else "r"))
                    # If even a shared lock fails, the holder is another `stage`.
                    if not try_lock(file.fileno()) and try_lock(file.fileno(), shared=True):
                        users.add(path, file.read().split())
        yield users
