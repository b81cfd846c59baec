"""Where a reader's shards come from. The rest of the reader knows only the protocol."""

import contextlib
import errno
import fcntl
import os
import shlex
import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from shardtool.core.errors import Error
from shardtool.documents.manifest import Manifest, NodeShards
from shardtool.documents.staged import OpenShard, StagedFolder, StagedShard
from shardtool.reader.layouts.base import Unrepresentable

# Failures that say nothing against the file.
_ADVICE = {
    errno.EMFILE: "This process has too many files open. Close some, or raise `ulimit -n`.",
    errno.ENFILE: "This machine has too many files open. Close some, or raise fs.file-max.",
    errno.ENOMEM: "This process is out of memory or of memory maps. Free some, or raise vm.max_map_count.",
    errno.EACCES: "Check its permissions.",
    errno.EPERM: "Check its permissions.",
}


class ShardSource(Protocol):
    def present(self) -> Iterable[tuple[int, int]]:
        """The (dataset, shard) pairs that must be there from the start, so that a fault shows before training."""

    def open(self, dataset: int, shard: int) -> OpenShard:
        """Returns once the shard's files are on this machine. Raises Damage or OSError."""

    def explain(self, dataset: int, shard: int, failure: Exception) -> Error:
        """Why opening or reading the shard failed, and the way out."""


class CachingSource(ShardSource, Protocol):
    """One whose shards come and go. These methods number the shards through all datasets."""

    def expect(self, shards: Sequence[int]) -> None:
        """These will be read next, in about this order. It is called while holding."""

    def newly_fetched(self) -> int:
        """The bytes that this process has fetched since it last asked."""

    def portions(self, shards: list[int]) -> list[list[int]]:
        """The shards in groups, each of which can be held at once."""

    def holding(self, shards: Sequence[int]) -> AbstractContextManager[list[object]]:
        """Waits for the shards, and keeps them in place. It gives values that change when a shard's files do."""


class StagedSource:
    """A node's share in a folder that `stage` has filled."""

    def __init__(self, manifest: Manifest, name: str, folder: StagedFolder, node: int) -> None:
        self._manifest = manifest
        self._name = name
        self._folder = folder
        self._node = node

    @property
    def _command(self) -> str:
        """It keeps --link, since a plain `stage` would replace every link by a copy."""
        paths = (
            path for place in NodeShards(self._manifest).of_node(self._node) for path in self._files(*place).data_paths
        )
        link = " --link" if any(map(os.path.islink, paths)) else ""
        return f"shardtool stage {self._name} --to {shlex.quote(self._folder.path)} --node {self._node}{link}"

    def _lock(self, marker: str) -> bool:
        """Tells `stage` that the node's files are in use, for as long as this source lives. False if it has none."""
        try:
            descriptor = os.open(marker, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            return False
        weakref.finalize(self, os.close, descriptor).atexit = False
        with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        return os.path.exists(marker)  # It may have been pruned during the wait.

    def present(self) -> list[tuple[int, int]]:
        identity = self._folder.identity(self._manifest)
        if not self._lock(self._folder.marker_path(identity, self._node)):
            cause = f"Node {self._node} of {self._name} is not staged in {self._folder.path}."
            if len(others := self._folder.staged_nodes(identity)) == 1:
                raise Error(
                    f"{cause} Node {others[0]} is. If the launcher numbers the machines anew, as torchrun's c10d "
                    f'rendezvous does, pass node="staged" to the Reader. Otherwise run: {self._command}'
                )
            raise Error(f"{cause} Run: {self._command}")
        return NodeShards(self._manifest).of_node(self._node)

    def open(self, dataset: int, shard: int) -> OpenShard:
        return self._files(dataset, shard).open()

    def explain(self, dataset: int, shard: int, failure: Exception) -> Error:
        files, original = self._files(dataset, shard), self._manifest.datasets[dataset].shards[shard].path
        holds = f"It holds {original}."
        try:
            if fault := files.fault():
                return Error(f"{fault}. {holds} Run: {self._command}")
            fault = files.fault(thorough=True)  # only the hashes can tell a damaged offset from damaged data
            path = files.open().data.path
        except OSError as error:
            failure, fault, path = error, None, error.filename or files.offsets
        if isinstance(failure, Unrepresentable) and not fault:
            return Error(f"{original}: {failure}. Leave it out with `plan --columns`.")
        cause = failure.strerror if isinstance(failure, OSError) and failure.strerror else failure
        advice = _ADVICE.get(getattr(failure, "errno", 0), f"Run: {self._command} --verify")
        return Error(f"{fault or f'{path} cannot be read ({cause})'}. {holds} {advice}")

    def _files(self, dataset: int, shard: int) -> StagedShard:
        return self._folder.shard(self._manifest.datasets[dataset], self._manifest.datasets[dataset].shards[shard])
