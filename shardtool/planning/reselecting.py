"""Restating what is left of a dataset's passes under another selection. What a pass has read stays read."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from shardtool.core.hashing import hash_numbers
from shardtool.core.runs import Indices, by_value, find_runs, numbers_in_runs
from shardtool.documents.codec import Part
from shardtool.documents.holdings import Holdings
from shardtool.documents.parts import Parts, PartWriter
from shardtool.order.selection import ONCE, Amounts, Selection
from shardtool.order.standing import Remnant, selected
from shardtool.planning.remnants import entries_of

_NO_PARTITION = -1
_NOISE = 2**8  # Rounding makes the repeats of one class differ by less.


class Reselector:
    def __init__(self, old: Holdings, new: Holdings, parts: Parts, seed: int | None) -> None:
        self._old, self._new, self._parts, self._seed = old, new, parts, seed
        self._before, self._after = Selection(old, parts), Selection(new, parts)

    def earlier(self, dataset: int, remnants: list[Remnant]) -> list[Remnant]:
        """Passes that some ranks have left behind only lose samples. Those that are new join the latest."""
        found: list[Remnant] = []
        for number in sorted({each.number for each in remnants}):
            own = [each for each in remnants if each.number == number]
            found += self._restated(dataset, number, own, lambda _, unread, had, has: np.minimum(unread, has))
        return found

    def latest(
        self, dataset: int, number: int, remnants: list[Remnant], overread: Part | None
    ) -> tuple[list[Remnant], Part | None]:
        """Also returns how much more often this pass has each sample than the new selection wants, as `overread` did.

        A later selection may take such a sample in again within this pass.
        """
        pieces = PartWriter()

        def left(shard: int, unread: Indices, had: Indices, has: Indices) -> Indices:
            piece = self._parts.piece(overread, shard) if overread and shard < len(overread.sizes) else b""
            read = had - unread + (np.frombuffer(piece, "<i4") if piece else 0)
            amounts = self._after.amounts(int(self._new.first_shards[dataset]) + shard)
            owed = np.maximum(0, has - read)
            owed[_relieved(amounts, read, has)] -= 1
            beyond = read + owed - has
            pieces.add(beyond.astype("<i4").tobytes() if beyond.any() else b"")
            return owed

        restated = list(self._restated(dataset, number, remnants, left))
        return restated, self._parts.finish(pieces) if any(pieces.stored) else None

    def _restated(
        self, dataset: int, number: int, remnants: list[Remnant], left: Callable[..., Indices]
    ) -> Iterator[Remnant]:
        """`left` says how often each of a shard's samples is still to be read.

        It is given how often that was so, and each sample's entries under the old selection and under the new.
        """
        old, new, first = self._old, self._new, int(self._old.first_shards[dataset])
        by_shard = defaultdict(list)
        for each in remnants:
            low, high = find_runs(old.entry_starts, np.array([each.start, each.stop - 1]))[0].tolist()
            for shard in range(low, high + 1):
                by_shard[shard].append(each)

        def unread_entries(shard: int) -> Indices:
            before, after = self._before.of_shard(shard, number), self._after.of_shard(shard, number)
            places = entries_of(by_shard[shard], self._seed) - old.entry_starts[shard]
            samples = int(old.sample_starts[shard + 1] - old.sample_starts[shard])
            unread = before[places[(places >= 0) & (places < len(before))]]
            counts = [np.bincount(each, minlength=samples) for each in (unread, before, after)]
            firsts = new.entry_starts[shard] + counts[2].cumsum() - counts[2]
            return numbers_in_runs(firsts, left(shard - first, *counts))

        return _as_lanes(map(unread_entries, range(first, old.first_shards[dataset + 1])), new.lane_edges, number)


def _relieved(amounts: Amounts, read: Indices, has: Indices) -> Indices:
    """The samples that give up their fraction's turn in this pass, because others have had a turn that they now lack.

    Each is as like the other in its repeats as it can be, so that the pass keeps its length and its balance.
    """
    some = np.flatnonzero(amounts.repeats % ONCE)
    samples, repeats = np.flatnonzero(amounts.are_kept)[some], amounts.repeats[some]
    have_had, are_drawn = (each[samples] > repeats // ONCE for each in (read, has))
    order = np.lexsort((hash_numbers(0, samples), are_drawn, (repeats + _NOISE // 2) // _NOISE))
    debts = (have_had.astype(np.int64) - are_drawn)[order].cumsum()
    debts -= np.minimum.accumulate(debts.clip(max=0))  # A turn that comes when none is owed stays.
    relieved: Indices = samples[order][np.diff(debts, prepend=0) < 0]
    return relieved


def _as_lanes(entries: Iterable[Indices], edges: Indices, number: int) -> Iterator[Remnant]:
    """One for each cell that has any of these rising ids. An aligned dataset's cells are not its shards."""
    cut = ((cell, ids[some]) for ids in entries for cell, some in by_value(find_runs(edges, ids)[0]))
    for _, own in itertools.groupby(cut, lambda pair: pair[0]):
        yield selected(_NO_PARTITION, number, np.concatenate([ids for _, ids in own]))
