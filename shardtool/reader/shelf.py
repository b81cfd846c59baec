"""The shards that a reader has opened, with all that it needs to know of them in a few arrays."""

import contextlib
import errno
import fcntl
import os
import weakref
from collections.abc import Hashable

import numpy as np

from shardtool.core.errors import Error
from shardtool.core.runs import Indices, by_value, distinct
from shardtool.documents.dataset import Dataset
from shardtool.documents.staged_shards import Damage, LocalShare, StagedReceipt
from shardtool.order.numbering import RowFinder
from shardtool.reader.files import Files, Ranges
from shardtool.reader.layouts.base import NOTES, Form, Layout, LocatedRows, Rows, Unrepresentable

FAILURES = Damage, Unrepresentable, OSError, ValueError, LookupError, RecursionError
# Failures that say nothing against the file.
_ADVICE = {
    errno.EMFILE: "This process has too many files open. Close some, or raise `ulimit -n`.",
    errno.ENFILE: "This machine has too many files open. Close some, or raise fs.file-max.",
    errno.ENOMEM: "This process is out of memory or of memory maps. Free some, or raise vm.max_map_count.",
    errno.EACCES: "Check its permissions.",
    errno.EPERM: "Check its permissions.",
}


def _new_layout(name: str) -> Layout:
    """Each is imported only for shards that need it. Those of tables load pyarrow."""
    if name in ("tar", "jsonl"):
        from shardtool.reader.layouts.dicts import LineLayout, TarLayout

        return TarLayout() if name == "tar" else LineLayout()
    if name == "rows":
        from shardtool.reader.layouts.records import RecordsLayout

        return RecordsLayout()
    from shardtool.reader.layouts.arrow import ArrowLayout

    return ArrowLayout()


def _decoding(receipt: StagedReceipt, dataset: Dataset) -> Hashable:
    """A key that is equal for all shards that one layout object can decode."""
    if receipt.layout == "arrow":
        return dataset.schema, None if dataset.columns is None else tuple(dataset.columns)
    return receipt.layout, receipt.schema_hash


class Shelf:
    """The open shards of one reader. Shards are numbered through all datasets."""

    def __init__(self, share: LocalShare) -> None:
        self.manifest = share.manifest
        self.finder = RowFinder(share.manifest)
        self._share = share
        count = int(self.finder.first_shards[-1])
        self.files = Files(2 * count)
        self._layouts: list[Layout] = []
        self._layout_numbers: dict[Hashable, int] = {}
        self._layout_of = np.full(count, -1)  # -1 until the shard is opened
        self._notes = np.zeros((count, NOTES), np.int64)
        self._groups: dict[int, tuple[int, int]] = {}  # where a shard's offsets file lists the lengths of its groups

    def open_all(self) -> None:
        """Open the share that `stage` has put here, so that a fault shows before training."""
        share, folder = self._share, self._share.folder
        identity = folder.identity(self.manifest)
        if not self._lock(folder.marker_path(identity, share.node)):
            cause = f"Node {share.node} of {share.name} is not staged in {folder.path}."
            if len(others := folder.staged_nodes(identity)) == 1:
                raise Error(
                    f"{cause} Node {others[0]} is. If the launcher numbers the machines anew, as torchrun's c10d "
                    f'rendezvous does, pass node="staged" to the Reader. Otherwise run: {share.stage_command()}'
                )
            raise Error(f"{cause} Run: {share.stage_command()}")
        for dataset, shard in share.shards():
            self._open(dataset, shard)
        self.files.note_chunk(0)  # If their heads came from the disk, so will the first samples.

    def _lock(self, marker: str) -> bool:
        """Tells `stage` that the node's files are in use, for as long as this object lives. False without a marker."""
        try:
            descriptor = os.open(marker, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            return False
        weakref.finalize(self, os.close, descriptor).atexit = False
        with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        return os.path.exists(marker)  # It may have been pruned during the wait.

    def _open(self, dataset: int, shard: int) -> None:
        number = int(self.finder.first_shards[dataset]) + shard
        try:
            opened = self._share.files(dataset, shard).open()
            receipt = opened.receipt
            key = _decoding(receipt, self.manifest.datasets[dataset])
            if key not in self._layout_numbers:
                self._layout_numbers[key] = len(self._layouts)
                self._layouts.append(_new_layout(receipt.layout))
            notes = self._layouts[self._layout_numbers[key]].note(number, opened)
        except FAILURES as failure:
            raise self._explained(number, failure) from None
        self.files.add(2 * number, opened.data)
        self.files.add(2 * number + 1, opened.offsets, opened.small_offsets)
        if "groups" in receipt.arrays:
            self._groups[number] = opened.array("groups")
        self._notes[number, : len(notes)] = notes
        self._layout_of[number] = self._layout_numbers[key]

    def close(self, shard: int) -> None:
        self.files.remove(2 * shard)
        self.files.remove(2 * shard + 1)
        self._layout_of[shard] = -1

    def _layouts_of(self, shards: Indices) -> Indices:
        if (unopened := self._layout_of[shards] < 0).any():
            for shard in distinct(shards[unopened]).tolist():
                self._open(*self.finder.in_dataset(shard))
        return self._layout_of[shards]

    def group_lengths(self, shard: int) -> Indices:
        self._layouts_of(np.array([shard]))
        try:
            lengths = np.frombuffer(
                self.files.fetch(Ranges(*np.array([[2 * shard + 1, *self._groups[shard]]]).T)), "<i8"
            )
            if lengths.min() < 1 or lengths.sum() != np.diff(self.finder.first_rows[shard : shard + 2])[0]:
                raise ValueError("its groups do not add up to its rows")
        except FAILURES as failure:
            raise self._explained(shard, failure) from None
        return lengths

    def locate(self, shards: Indices, rows: Indices) -> list[tuple[Indices, LocatedRows]]:
        """For each layout among the rows, the places of its rows and where they lie. Raises one of FAILURES."""
        layouts = self._layouts_of(shards)
        if len(self._layouts) == 1:
            return [(np.arange(len(rows)), self._locate(0, shards, rows))]
        return [(places, self._locate(layout, shards[places], rows[places])) for layout, places in by_value(layouts)]

    def _locate(self, layout: int, shards: Indices, rows: Indices) -> LocatedRows:
        return self._layouts[layout].locate(self.files, Rows(shards, rows, self._notes.take(shards, axis=0)))

    def blame(self, shards: Indices, rows: Indices, form: Form | None, failure: Exception) -> Error:
        """Rows of many shards are read together, so the one at fault is found by reading each shard's alone.

        Without a `form` they are only located.
        """
        for shard, places in by_value(shards):
            try:
                ((_, located),) = self.locate(shards[places], rows[places])
                if form:
                    located.read(slice(0, len(places)), form)
            except FAILURES as own:
                return self._explained(shard, own)
        return Error(f"Reading the staged shards failed ({failure}), but worked when tried again. Check the disk.")

    def path_of(self, shard: int) -> str:
        dataset, number = self.finder.in_dataset(shard)
        return self.manifest.datasets[dataset].shards[number].path

    def _explained(self, shard: int, failure: Exception) -> Error:
        """Why opening or reading the shard failed, and the way out."""
        files, original = self._share.files(*self.finder.in_dataset(shard)), self.path_of(shard)
        command = self._share.stage_command()
        try:
            if fault := files.fault():
                return Error(f"{fault}. It holds {original}. Run: {command}")
            fault = files.fault(thorough=True)  # only the hashes can tell a damaged offset from damaged data
            path = files.open().data.path
        except OSError as error:
            failure, fault, path = error, None, error.filename or files.offsets
        if isinstance(failure, Unrepresentable) and not fault:
            return Error(f"{original}: {failure}. Leave it out with `plan --columns`.")
        cause = failure.strerror if isinstance(failure, OSError) and failure.strerror else failure
        advice = _ADVICE.get(getattr(failure, "errno", 0), f"Run: {command} --verify")
        return Error(f"{fault or f'{path} cannot be read ({cause})'}. It holds {original}. {advice}")
