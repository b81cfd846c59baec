"""From the values of --where, --repeat and --balance-by to how often each sample is read."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardtool.core.errors import BadInput
from shardtool.core.hashing import derive_key, hash_numbers
from shardtool.core.runs import Indices, running_totals
from shardtool.documents.dataset import Dataset, Selected
from shardtool.documents.parts import Parts, PartWriter
from shardtool.order.selection import ONCE, Amounts

_MOST_ENTRIES = 2**31  # of one shard, since a reader lists them


class Wishes(NamedTuple):
    """What the expressions say of one shard's samples."""

    are_kept: NDArray[np.bool_]
    repeats: NDArray[np.float64] | None  # These two are of those that are kept.
    classes: Indices | None  # a number for each value of --balance-by


def balanced(shards: Iterable[Wishes]) -> Iterator[Wishes]:
    """With repeats that give all classes an equal part of the same total. The shards wait on the disk meanwhile."""
    totals, count = np.zeros(0), 0
    with tempfile.TemporaryFile() as waiting:
        for each in shards:
            assert each.classes is not None
            own = np.bincount(each.classes, each.repeats, len(totals))
            totals, count = np.pad(totals, (0, len(own) - len(totals))) + own, count + 1
            pickle.dump(each._replace(classes=each.classes.astype(np.min_scalar_type(len(totals)))), waiting)
        factors = totals.sum() / max(1, np.count_nonzero(totals)) / np.where(totals > 0, totals, 1)
        waiting.seek(0)
        for _ in range(count):
            are_kept, repeats, classes = pickle.load(waiting)
            yield Wishes(are_kept, factors[classes] * (1 if repeats is None else repeats), classes.astype(np.int64))


def entries_of_groups(dataset: Dataset, shard: int, lengths: Indices, parts: Parts) -> Indices:
    """Of those of a shard's groups that have any. Their samples' repeats are whole numbers."""
    assert dataset.selection
    if not dataset.selection.entries[shard]:
        return lengths[:0]
    samples = Amounts.decode(parts.piece(dataset.selection.part, shard), int(lengths.sum())).samples(0)
    counts = np.diff(samples.searchsorted(running_totals(lengths)))
    return counts[counts > 0]


class Rounder:
    """Gives each shard a whole number of entries. What one is given too much or too little, the next makes up for."""

    def __init__(self, seed: int, parts: Parts) -> None:
        self._key, self._parts = derive_key(seed, "fractions"), parts
        self._owed = 0.0

    def selected(self, shards: Iterable[Wishes], is_aligned: bool) -> Selected | None:
        """One dataset's selection, or None if that has every sample once."""
        entries, pieces, digest = [], PartWriter(), xxhash.xxh3_128()
        extremes: list[float] = []
        samples, kept, has_fractions = 0, 0, False
        for each in shards:
            count, amounts = self._rounded(each)
            entries.append(count)
            pieces.add(amounts.encoded() if count else b"")
            samples, kept = samples + len(each.are_kept), kept + int(amounts.are_kept.sum())
            if count:
                extremes += [1] if each.repeats is None else [each.repeats.min(), each.repeats.max()]
            has_fractions |= bool(len(amounts.arcs))
            if is_aligned:
                digest.update(np.bincount(amounts.samples(0), minlength=len(each.are_kept)).astype("<i8").data)
        if kept == samples and set(extremes) == {1}:
            return None
        return Selected(
            samples=kept,
            least=float(min(extremes, default=0)),
            most=float(max(extremes, default=0)),
            has_fractions=has_fractions,
            digest=digest.hexdigest() if is_aligned else "",
            entries=entries,
            part=self._parts.finish(pieces),
        )

    def _rounded(self, wishes: Wishes) -> tuple[int, Amounts]:
        are_kept, repeats, classes = wishes
        if repeats is None or (repeats == 1).all():
            return int(np.count_nonzero(are_kept)), Amounts(are_kept, np.zeros(0, np.int64), np.zeros(0, np.int64))
        if repeats.sum() >= _MOST_ENTRIES:
            raise BadInput(
                f"The selection repeats one shard's samples {repeats.sum():,.0f} times in all, over the limit of "
                f"{_MOST_ENTRIES:,}. Lower --repeat, or leave the rarest values of --balance-by out with --where."
            )
        self._key, some = derive_key(self._key), np.flatnonzero(repeats % 1)
        # A class's arcs are neighbours, so it gets its due to within one. Otherwise they lie in a random order.
        order = (hash_numbers(self._key, some) >> np.uint64(24)).view(np.int64)
        some = some[np.argsort(order if classes is None else classes[some] << 40 | order)]
        ends = self._arc_ends(repeats[some] % 1)
        exact, arcs = repeats.astype(np.int64) * ONCE, np.zeros(len(repeats), np.int64)
        exact[some] += np.diff(ends)
        arcs[some] = (self._key % ONCE + ends[:-1]) % ONCE
        are_kept = are_kept.copy()
        are_kept[are_kept] = exact > 0
        return int(exact.sum()) // ONCE, Amounts(are_kept, exact[exact > 0], arcs[exact % ONCE > 0])

    def _arc_ends(self, fractions: NDArray[np.float64]) -> Indices:
        """They are stretched or shrunk to go round the dial a whole number of times, and none more than once."""
        total, count = fractions.sum(), len(fractions)
        turns = min(max(0, round(self._owed + total)), count)
        self._owed += total - turns
        if turns > total:
            fractions = 1 - (1 - fractions) * (count - turns) / (count - total)
        elif count:
            fractions = fractions * turns / total
        ends = np.append(0, (fractions.cumsum() * ONCE).round().astype(np.int64).clip(max=turns * ONCE))
        ends[-1] = turns * ONCE
        return ends
