"""Where each sample of a tar lies, once the tar has been scanned."""

import dataclasses
import enum
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from shardtool.core.runs import Indices, running_totals, spans
from shardtool.formats.parsing.tar_headers import BLOCK


class Oddity(enum.Enum):
    """Things that other readers get wrong."""

    SCATTERED = enum.auto()
    JOINED = enum.auto()
    HIDDEN = enum.auto()
    LINK = enum.auto()
    NO_EXTENSION = enum.auto()


@dataclasses.dataclass
class TarContents:
    """Where every sample lies. Arrays, not objects, since one tar may hold millions."""

    field_names: list[str]
    keys: NDArray[np.uint8]
    run_hashes: NDArray[np.uint64]  # of the key of each run of neighbours
    linked_names: dict[int, bytes]  # by header offset: members whose data is another member's
    key_starts: Indices  # by sample, and one more
    first_member: Indices  # by sample, and one more
    fields: Indices  # this and the rest by member
    headers: Indices
    offsets: Indices
    sizes: Indices
    _: dataclasses.KW_ONLY
    is_last: bool = False  # of the tar's parts
    ignored: int = 0
    oddities: Counter[Oddity] = dataclasses.field(default_factory=Counter)
    key_sketch: list[int] = dataclasses.field(default_factory=list)  # the smallest hashes of keys

    def __len__(self) -> int:
        return len(self.first_member) - 1

    def key(self, sample: int) -> bytes:
        return self.keys[self.key_starts[sample] : self.key_starts[sample + 1]].tobytes()

    def owners(self) -> Indices:
        """The sample of each member."""
        return np.repeat(np.arange(len(self)), np.diff(self.first_member))

    def select(self, samples: Indices, chosen: Indices, counts: Indices) -> None:
        """Keep the keys of `samples`, giving each its next `counts` of the `chosen` members."""
        lengths = np.diff(self.key_starts)[samples]
        self.keys, self.key_starts = self.keys[spans(self.key_starts[samples], lengths)], running_totals(lengths)
        self.first_member = running_totals(counts)
        self.fields, self.headers = self.fields[chosen], self.headers[chosen]
        self.offsets, self.sizes = self.offsets[chosen], self.sizes[chosen]

    def keep(self, wanted: NDArray[np.bool_], *, even_if_empty: bool = False) -> None:
        """Keep the `wanted` members, and the samples that still have any."""
        counts = np.bincount(self.owners()[wanted], minlength=len(self))
        samples = np.arange(len(self)) if even_if_empty else np.flatnonzero(counts)
        self.select(samples, np.flatnonzero(wanted), counts[samples])

    def byte_ranges(self) -> tuple[Indices, Indices, NDArray[np.bool_]]:
        """Each sample's start and length, and whether that one range is all of it."""
        stops = self.offsets + self.sizes + -self.sizes % BLOCK
        follows = np.ones(len(stops), np.bool_)
        follows[1:] = self.headers[1:] == stops[:-1]
        firsts = self.first_member[:-1]
        follows[firsts] = True
        lengths = stops - self.headers
        if self.linked_names:
            linked = np.isin(self.headers, list(self.linked_names))
            follows &= ~linked
            lengths[linked] = self.sizes[linked] + 2 * BLOCK
        return self.headers[firsts], np.add.reduceat(lengths, firsts), np.logical_and.reduceat(follows, firsts)
