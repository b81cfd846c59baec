"""From entries to samples. The order is one of entries, and a selection gives a sample any number of them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices, distinct, find_run, find_runs, map_by_value, running_totals
from shardtool.documents.holdings import Holdings
from shardtool.documents.parts import Parts

ONCE = 2**32  # as a repeat. It is also the length of a dial, on which each fraction has an arc.


class Amounts(NamedTuple):
    """How often each of a shard's samples is read in a pass, on average."""

    are_kept: NDArray[np.bool_]
    repeats: Indices  # of those that are kept. It is empty if all are read once.
    arcs: Indices  # where each begins, of those whose repeats have a fraction

    def encoded(self) -> bytes:
        arrays = np.packbits(self.are_kept), self.repeats.astype("<i8"), self.arcs.astype("<u4")
        return b"".join(each.tobytes() for each in arrays)

    @classmethod
    def decode(cls, piece: bytes, samples: int) -> "Amounts":
        are_kept = np.unpackbits(np.frombuffer(piece, np.uint8, -(-samples // 8)), count=samples).view(np.bool_)
        rest = piece[-(-samples // 8) :]
        repeats = np.frombuffer(rest, "<i8", np.count_nonzero(are_kept) if rest else 0)
        return cls(are_kept, repeats, np.frombuffer(rest[repeats.nbytes :], "<u4").astype(np.int64))

    def samples(self, number: int) -> Indices:
        """The sample of each entry in a pass. The arcs lie end to end, so every pass has as many entries."""
        kept = np.flatnonzero(self.are_kept)
        if not len(self.repeats):
            return kept
        counts, fractions = self.repeats // ONCE, self.repeats.astype(np.uint32)
        some = np.flatnonzero(fractions) if len(self.arcs) < len(kept) else slice(None)
        # With its bits reversed, each pass's number points into the widest gap that the earlier ones have left.
        hand = int(f"{number % ONCE:032b}"[::-1], 2)
        counts[some] += (hand - self.arcs).astype(np.uint32) < fractions[some]
        return kept.repeat(counts)


class _Listing(NamedTuple):
    """The samples of some shards' entries. Shards that were loaded together share a table, and so one look-up."""

    tables: dict[int, NDArray[Any]]
    places: Indices  # three rows, which give each shard's pass, its table, and where in that it begins


class Selection:
    """Shards are numbered through all datasets. Each is loaded when it is first needed."""

    def __init__(self, holdings: Holdings, parts: Parts) -> None:
        self._holdings, self._parts = holdings, parts
        selections = [dataset.selection for dataset in holdings.manifest.datasets]
        varies = [bool(each and each.has_fractions) for each in selections]
        self._varies = np.repeat(varies, np.diff(holdings.first_shards))
        self._latest = _Listing({}, np.array([[-1], [0], [0]]).repeat(len(self._varies), axis=1))

    def amounts(self, shard: int) -> Amounts:
        holdings, nothing = self._holdings, np.empty(0, np.int64)
        dataset, place = find_run(holdings.first_shards, shard)
        samples = int(holdings.sample_starts[shard + 1] - holdings.sample_starts[shard])
        selection = holdings.manifest.datasets[dataset].selection
        if selection and selection.entries[place]:
            return Amounts.decode(self._parts.piece(selection.part, place), samples)
        return Amounts(np.full(samples, not selection), nothing, nothing)

    def of_shard(self, shard: int, number: int) -> Indices:
        """The sample of each of its entries in a pass, counted from its first."""
        found, starts = self.amounts(shard).samples(number), self._holdings.entry_starts
        if len(found) != starts[shard + 1] - starts[shard]:
            raise BadInput("The manifest's selection does not fit its parts. Run `shardtool plan` again.")
        return found

    def samples(self, entries: Indices, passes: Indices) -> Indices:
        shards, places = find_runs(self._holdings.entry_starts, entries)

        def in_pass(number: int, some: Indices) -> Indices:
            own = shards.take(some)
            tables, (_, homes, firsts) = self._listing(own, number)
            within = firsts.take(own) + places.take(some)
            return map_by_value(homes.take(own), lambda home, found: tables[home].take(within.take(found)))

        within_shards = map_by_value(passes * self._varies.take(shards), in_pass)
        samples: Indices = self._holdings.sample_starts.take(shards) + within_shards
        return samples

    def _listing(self, shards: Indices, number: int) -> _Listing:
        """One that has these shards in this pass. A listing never changes, since another thread may be using it."""
        tables, places = listing = self._latest
        if not len(new := distinct(shards[places[0].take(shards) != number])):
            return listing
        lists = [each.astype(np.min_scalar_type(each[-1])) for each in (self.of_shard(n, number) for n in new.tolist())]
        home, places = max(tables, default=0) + 1, places.copy()
        places[:, new] = np.broadcast_arrays(number, home, running_totals(list(map(len, lists)))[:-1])
        in_use = np.bincount(places[1])
        tables = {old: table for old, table in tables.items() if in_use[old]} | {home: np.concatenate(lists)}
        listing = self._latest = _Listing(tables, places)
        return listing
