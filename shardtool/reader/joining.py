"""Reading samples together with what lies beside their shards: annotations and origins."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardtool.core.runs import Indices, by_value, find_run
from shardtool.core.samples import Columns, Sample
from shardtool.documents.staged_shards import LocalShare
from shardtool.reader.layouts.base import DecodedRows, Form, LocatedRows
from shardtool.reader.shelf import Shelf


class _JoinedValues(NamedTuple):
    sides: list[DecodedRows]

    def samples(self) -> list[Sample]:
        samples = self.sides[0].samples()
        for side in self.sides[1:]:
            for sample, more in zip(samples, side.samples(), strict=True):
                sample.update(more)
        return samples

    def columns(self, start: int, stop: int) -> Columns:
        return {name: column for side in self.sides for name, column in side.columns(start, stop).items()}


class _JoinedRows:
    """The same rows in several files."""

    def __init__(self, sides: list[LocatedRows]) -> None:
        self.sizes: Indices = np.sum([side.sizes for side in sides], axis=0)
        self._sides = sides

    def prefetch(self, part: slice) -> None:
        for side in self._sides:
            side.prefetch(part)

    def read(self, part: slice, form: Form) -> _JoinedValues:
        return _JoinedValues([side.read(part, form) for side in self._sides])


class JoiningShelf(Shelf):
    """A shard's further files lie on the shelf like shards of their own, numbered after all the real ones."""

    def __init__(self, share: LocalShare, storage_options: Mapping[str, Any] | None, with_origin: bool) -> None:
        depth = 1 + max(len(dataset.annotations) for dataset in share.manifest.datasets)
        super().__init__(share, storage_options, depth)
        self._count = int(self.finder.first_shards[-1])
        self._kinds: dict[Hashable, int] = {}  # Shards are of one kind if their further files are decoded alike.
        self._kind_of = np.zeros(self._count, np.int64)
        self._origins = None
        if with_origin:
            from shardtool.reader.origins import Origins

            self._origins = Origins(self.files)

    def _open(self, number: int) -> None:
        """The first file comes last, since it marks the shard as open."""
        (first, staged), *others = self._share.files(*find_run(self.finder.first_shards, number))
        opened, slots = staged.open(), self._further_slots(number)
        for slot, (stored, files) in zip(slots, others, strict=False):
            self._shelve(slot, files.open(), stored.dataset)
        kind = *self._layout_of[slots].tolist(), self._origins and self._origins.note(number, first, opened)
        self._kind_of[number] = self._kinds.setdefault(kind, len(self._kinds))
        self._shelve(number, opened, first.dataset)

    def _further_slots(self, shard: int) -> list[int]:
        return list(range(shard + self._count, len(self._layout_of), self._count))

    def close(self, shard: int) -> None:
        for slot in shard, *self._further_slots(shard):
            super().close(slot)
        if self._origins:
            self._origins.close(shard)

    def locate(self, shards: Indices, rows: Indices) -> list[tuple[Indices, LocatedRows]]:
        layouts = self._layouts_of(shards)
        groups = (places for _, places in by_value(layouts * self._count + self._kind_of[shards]))
        return [(each, self._joined(int(layouts[each[0]]), shards[each], rows[each])) for each in groups]

    def _joined(self, first_layout: int, shards: Indices, rows: Indices) -> LocatedRows:
        layouts = [first_layout, *self._layout_of[self._further_slots(int(shards[0]))].tolist()]
        sides = [self._locate(each, shards + n * self._count, rows) for n, each in enumerate(layouts) if each >= 0]
        return _JoinedRows([*sides, self._origins.locate(shards, rows)] if self._origins else sides)
