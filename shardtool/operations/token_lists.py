"""The ids of many texts in one array, so that no text needs an object of its own."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardtool.core import arrays
from shardtool.core.runs import Indices, running_totals
from shardtool.formats.tables.taking import take_values

Tokens = NDArray[np.int32]
Chosen = NDArray[np.bool_]  # a flag for each list


@dataclass(frozen=True)
class TokenLists:
    lengths: Indices
    ids: Tokens

    @classmethod
    def of(cls, lists: Sequence[list[int]]) -> "TokenLists":
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        return cls(lengths, np.fromiter(itertools.chain.from_iterable(lists), np.int32, lengths.sum()))

    @classmethod
    def joined(cls, parts: Iterable["TokenLists"]) -> "TokenLists":
        every = list(parts) or [cls.of([])]
        if len(every) == 1:
            return every[0]
        return cls(np.concatenate([each.lengths for each in every]), np.concatenate([each.ids for each in every]))

    def __iter__(self) -> Iterator[Tokens]:
        return (self.ids[start:stop] for start, stop in itertools.pairwise(self.bounds.tolist()))

    @property
    def bounds(self) -> Indices:
        return running_totals(self.lengths)

    def as_arrow(self) -> pa.Array:
        return pa.ListArray.from_arrays(arrays.from_numpy(self.bounds.astype(np.int32)), arrays.from_numpy(self.ids))

    def take(self, places: Indices) -> "TokenLists":
        taken = take_values(self.as_arrow(), places)
        return TokenLists(self.lengths[places], arrays.to_numpy(taken.values))

    def at(self, place: int) -> Tokens:
        """Each list's id at that place, which counts from the end if it is negative. A list too short gives -1."""
        found, has_it = np.full(len(self.lengths), -1, np.int32), self.lengths > max(place, ~place)
        found[has_it] = self.ids[self._edges(place < 0)[has_it] + place]
        return found

    def with_id(self, token: int, at_end: bool, chosen: Chosen | None = None) -> "TokenLists":
        chosen = np.ones(len(self.lengths), np.bool_) if chosen is None else chosen
        return TokenLists(self.lengths + chosen, np.insert(self.ids, self._edges(at_end)[chosen], token))

    def without_id(self, at_end: bool, chosen: Chosen | bool = True) -> "TokenLists":
        dropped = (self.lengths > 0) & chosen
        return TokenLists(self.lengths - dropped, np.delete(self.ids, self._edges(at_end)[dropped] - at_end))

    def _edges(self, at_end: bool) -> Indices:
        return self.bounds[1:] if at_end else self.bounds[:-1]
