"""The shards that a reader has opened, with all that it needs to know of them in a few arrays."""

import contextlib
import fcntl
import functools
import logging
import os
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from shardtool.core.checksums import checksum
from shardtool.core.errors import Error
from shardtool.core.runs import Indices, by_value, distinct, find_run
from shardtool.documents.dataset import Dataset
from shardtool.documents.staged_shards import Damage, LocalShare, OpenShard, StagedReceipt
from shardtool.order.numbering import RowFinder
from shardtool.reader.files import Files, Ranges
from shardtool.reader.layouts.base import NOTES, Form, Layout, LocatedRows, Rows, Unrepresentable
from shardtool.reader.mending import Faults, Mender

FAILURES = Damage, Unrepresentable, OSError, ValueError, LookupError, RecursionError
T = TypeVar("T")
_USE_NOTED_SECONDS = 60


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

    def __init__(self, share: LocalShare, storage_options: Mapping[str, Any] | None, depth: int = 1) -> None:
        """It has room for `depth` files of each shard."""
        self.manifest = share.manifest
        self.finder = RowFinder(share.manifest)
        self._share = share
        self.mender = Mender(share, self.finder, storage_options)
        count = depth * int(self.finder.first_shards[-1])
        self.files = Files(2 * count)
        self._layouts: list[Layout] = []
        self._layout_numbers: dict[Hashable, int] = {}
        self._layout_of = np.full(count, -1)  # -1 until the shard is opened
        self._notes = np.zeros((count, NOTES), np.int64)
        self._checks_starts = np.zeros(count, np.int64)
        self._groups: dict[int, tuple[int, int, str]] = {}  # the place and the hash of the lengths of a shard's groups
        self._marker, self._next_note = "", 0.0
        self.generation = 0  # Rows that were located in an earlier one must be located again.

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
        numbers = [int(self.finder.first_shards[dataset]) + shard for dataset, shard in share.shards()]
        self.mending(functools.partial(self._layouts_of, np.array(numbers, np.int64)))
        if not self._checks_starts[numbers].all():
            message = "An earlier shardtool staged %s, so its samples cannot be checked. To add checksums, run: %s"
            logging.getLogger("shardtool").warning(message, folder.path, share.stage_command())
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
        self._marker = marker
        self._note_use()
        return os.path.exists(marker)  # It may have been pruned during the wait.

    def _note_use(self) -> None:
        """The marker's time tells `inspect` when the files were last used, even by a job that was killed."""
        if self._marker and time.monotonic() >= self._next_note:
            self._next_note = time.monotonic() + _USE_NOTED_SECONDS
            with contextlib.suppress(OSError):
                os.utime(self._marker)

    def _open(self, number: int) -> None:
        ((stored, staged),) = self._share.files(*find_run(self.finder.first_shards, number))
        self._shelve(number, staged.open(), stored.dataset)

    def _shelve(self, number: int, opened: OpenShard, dataset: Dataset) -> None:
        receipt = opened.receipt
        key = _decoding(receipt, dataset)
        if key not in self._layout_numbers:
            self._layout_numbers[key] = len(self._layouts)
            self._layouts.append(_new_layout(receipt.layout))
        notes = self._layouts[self._layout_numbers[key]].note(number, opened)
        self.files.add(2 * number, opened.data, watched=not receipt.has_checks)
        self.files.add(2 * number + 1, opened.offsets, opened.small_offsets, watched=not receipt.has_checks)
        if "groups" in receipt.arrays:
            self._groups[number] = *opened.array("groups"), receipt.groups_hash
        self._checks_starts[number] = opened.checks_start
        self._notes[number, : len(notes)] = notes
        self._layout_of[number] = self._layout_numbers[key]

    def close(self, shard: int) -> None:
        self.files.remove(2 * shard)
        self.files.remove(2 * shard + 1)
        self._layout_of[shard] = -1

    def _forget(self, shard: int) -> None:
        """Its next read opens it again. Unlike `close`, this is safe while other reads are under way."""
        self._layout_of[shard] = -1
        self.generation += 1

    def _layouts_of(self, shards: Indices) -> Indices:
        unopened = self._layout_of[shards] < 0
        if unopened.any() and (faults := _failures(self._open, distinct(shards[unopened]).tolist())):
            raise Faults(faults)
        return self._layout_of[shards]

    def group_lengths(self, shard: int) -> Indices:
        self._layouts_of(np.array([shard]))
        try:
            start, size, expected = self._groups[shard]
            data = self.files.fetch(Ranges(*np.array([[2 * shard + 1, start, size]]).T))
            lengths, rows = np.frombuffer(data, "<i8"), np.diff(self.finder.first_rows[shard : shard + 2])[0]
            if expected not in ("", checksum(data)) or lengths.min() < 1 or lengths.sum() != rows:
                raise ValueError("the lengths of its groups are damaged")
        except FAILURES as failure:
            raise Faults({shard: failure}) from None
        return lengths

    def locate(self, shards: Indices, rows: Indices) -> list[tuple[Indices, LocatedRows]]:
        """For each layout among the rows, the places of its rows and where they lie. Pass FAILURES to `blame`."""
        self._note_use()
        layouts = self._layouts_of(shards)
        if len(self._layouts) == 1:
            return [(np.arange(len(rows)), self._locate(0, shards, rows))]
        return [(places, self._locate(layout, shards[places], rows[places])) for layout, places in by_value(layouts)]

    def _locate(self, layout: int, shards: Indices, rows: Indices) -> LocatedRows:
        rows_of_shards = Rows(shards, rows, self._notes.take(shards, axis=0), self._checks_starts.take(shards))
        return self._layouts[layout].locate(self.files, rows_of_shards)

    def blame(self, shards: Indices, rows: Indices, form: Form | None, failure: Exception) -> Faults:
        """Rows of many shards are read together, so those at fault are found by reading each shard's alone.

        Without a `form` they are only located.
        """
        self.files.wait_for_background()  # A cache may remove the files once this read has ended.
        places = dict(by_value(shards))

        def read_alone(shard: int) -> None:
            ((_, located),) = self.locate(shards[places[shard]], rows[places[shard]])
            if form:
                located.read(slice(0, len(places[shard])), form)

        return Faults(_failures(read_alone, places) or {int(shards[0]): failure})  # A passing fault gets a new try.

    def mending(self, read: Callable[[], T]) -> T:
        """What `read` returns, once the shards that it cannot read have been mended."""
        return self.mender.persist(read, self._forget)

    def path_of(self, shard: int) -> str:
        dataset, number = find_run(self.finder.first_shards, shard)
        return self.manifest.datasets[dataset].shards[number].path

    def source_of(self, shard: int, row: int) -> str:
        stored, staged = self._share.files(*find_run(self.finder.first_shards, shard))[0]
        with contextlib.suppress(*FAILURES):  # A cache may have removed the shard since.
            if stored.dataset.origins:
                from shardtool.reader.origins import described

                return described(stored, staged.open(), row)
        return ""


def _failures(action: Callable[[int], None], shards: Iterable[int]) -> dict[int, Exception]:
    failures: dict[int, Exception] = {}
    for shard in shards:
        try:
            action(shard)
        except FAILURES as failure:
            failures[shard] = failure
    return failures
