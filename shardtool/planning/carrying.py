"""Carrying each dataset's pass into a new manifest: dealing out what is left of its lanes. It reads no data."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from shardtool.core.runs import Indices, find_runs, numbers_in_runs
from shardtool.documents.codec import fingerprint
from shardtool.documents.history import Rest
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest, range_table
from shardtool.documents.state import State
from shardtool.order.lanes import Lanes
from shardtool.order.standing import Remnant, Resting, Standing, selected, tabled
from shardtool.order.streams import own_lanes
from shardtool.partitioning.cuts import even_shares, level
from shardtool.partitioning.dealing import GroupStarts
from shardtool.planning.choices import pinned_shards
from shardtool.planning.claims import claimed

Lane = TypeVar("Lane", Remnant, Resting)

_TOLERANCE = 32  # Nodes may be this part off their share, where evening them out would need further shards.


def rest_of(
    new: Manifest, old: Manifest, state: State, standing: Standing, heirs: dict[int, int], groups: GroupStarts
) -> Rest:
    """What is left for `new`, which may have added datasets. `heirs` has the new node of an old partition's files."""
    holdings, known, count = Holdings(new), len(old.datasets), len(new.partitions)
    added = own_lanes(holdings, range(count))
    added = added.take(added.start >= holdings.first_ids[known])
    # Added datasets join only an unfinished epoch. A finished one would get a tail of nothing but the added data.
    joins = standing.left_in_epoch > 0
    first_pass = 0 if new.weights else state.epoch + (not joins)
    lanes = np.stack([added.partition, added.start, added.stop], axis=1).tolist()
    resting = [*standing.resting, *(Resting(partition, start, stop, first_pass) for partition, start, stop in lanes)]

    is_recut = [[each for each in ranges if each[0] < known] for ranges in new.partitions] != old.partitions
    dealer = _Dealer(holdings, state.shuffle, heirs, groups) if is_recut else None
    passes: list[int] = []
    remnants: list[Remnant] = []
    by_dataset = zip(_by_dataset(standing.unread, holdings), _by_dataset(resting, holdings), strict=True)
    for dataset, (unread, own) in enumerate(by_dataset):
        passes.append(max(each.next_pass for each in own) if new.weights else state.epoch + 1)
        if not holdings.are_common[dataset]:
            stages = _stages(unread, own, passes[-1] - 1)
            remnants += dealer.dealt(dataset, stages) if dealer else [each for stage in stages for each in stage]
    table, bitmaps = tabled(sorted(remnants))
    if new.weights:
        lengths = even_shares([0] * count, standing.left_in_epoch + joins * int(added.size.sum()))
    else:
        lengths = [int((each.last - each.first).sum()) for each in (table.of(range(n, n + 1)) for n in range(count))]
    owned = holdings.by_partition(range_table(new, range(count)))
    needed = holdings.by_partition(np.stack([table.partition, table.start, table.stop]))
    visits = [sorted(set(shards).difference(own)) for shards, own in zip(needed, owned, strict=True)]
    return Rest(
        epoch=state.epoch,
        shuffle=state.shuffle,
        lengths=lengths,
        turn=standing.turn if new.weights == old.weights else 0,
        passes=passes,
        read=standing.read + [0] * (len(new.datasets) - known),
        visits=fingerprint(visits) if any(visits) else "",
        lanes=table.packed(),
        bitmaps=bitmaps,
    )


def _by_dataset(lanes: Iterable[Lane], holdings: Holdings) -> list[list[Lane]]:
    firsts = holdings.first_ids.tolist()
    found: list[list[Lane]] = [[] for _ in firsts[1:]]
    for lane in lanes:
        found[bisect.bisect_right(firsts, lane.start) - 1].append(lane)
    return found


def _stages(unread: list[Remnant], resting: list[Resting], latest: int) -> list[list[Remnant]]:
    """What is left of the passes before the latest, and then of that one. Odd stages are for the ends of cut lanes.

    Lanes that have not begun the latest pass get all of it. They catch up by one pass only, and not again while their
    partition is still catching up, or a rank with a tiny dataset could read the same few samples many times in a row.
    """
    passes = defaultdict(set)
    for each in unread:
        passes[each.partition].add(each.number)
    behind = [
        Remnant(partition, 0, start, stop, latest, stop - start, 0, stop - start)
        for partition, start, stop, next_pass in resting
        if next_pass <= latest and len(passes[partition]) < 2
    ]
    stages: list[list[Remnant]] = [[], []]
    for each in unread + behind:
        is_latest = each.number >= latest
        stages[is_latest].append(each._replace(stage=2 * is_latest + each.stage % 2))
    return stages


def _left(remnant: Remnant) -> int:
    return remnant.last - remnant.first


class _Dealer:
    """Gives every partition an equal part of what is unread, where it can from the shards that are its own."""

    def __init__(self, holdings: Holdings, shuffle: bool, heirs: dict[int, int], groups: GroupStarts) -> None:
        manifest = self._manifest = holdings.manifest
        self._holdings, self._shuffle, self._heirs, self._group_starts = holdings, shuffle, heirs, groups
        self._groups: Indices | None = None  # the ids at which those of the present dataset start
        self._loads = [0] * len(manifest.partitions)
        self._node_of = {each: number for number, node in enumerate(manifest.nodes) for each in node.partitions}
        own = own_lanes(holdings, range(len(manifest.partitions)))
        # How much each partition owns of each cell, which is the stretch between two lane edges.
        self._owners: dict[int, Counter[int]] = defaultdict(Counter)
        for cell, partition, size in zip(
            self._cells(own.start), own.partition.tolist(), own.size.tolist(), strict=True
        ):
            self._owners[cell][partition] += size
        pins = pinned_shards(manifest.pins, manifest.datasets, len(manifest.partitions))
        self._pins = {int(holdings.first_shards[dataset]) + shard: rank for (dataset, shard), rank in pins.items()}

    def _cells(self, ids: Indices | list[int]) -> list[int]:
        cells: list[int] = find_runs(self._holdings.lane_edges, np.array(ids, np.int64))[0].tolist()
        return cells

    def dealt(self, dataset: int, stages: list[list[Remnant]]) -> Iterator[Remnant]:
        manifest, groups = self._manifest, None if self._manifest.window else self._group_starts(dataset)
        self._groups = None if groups is None else groups + self._holdings.first_ids[dataset]
        if manifest.weights:  # Each dataset is then drawn from at its own rate.
            self._loads = [0] * len(self._loads)
        for stage, remnants in zip((0, 2), stages, strict=True):
            whole = self._joined([each._replace(stage=stage) for each in remnants])
            for partition, own in enumerate(self._shared_out(whole) if whole else ()):
                self._loads[partition] += sum(map(_left, own))
                yield from (each._replace(partition=partition) for each in own)

    def _shared_out(self, remnants: list[Remnant]) -> list[list[Remnant]]:
        nodes, shares = self._manifest.nodes, level if self._pins else even_shares
        result: list[list[Remnant]] = [[] for _ in self._loads]
        if self._pins:
            starts = np.array([each.start for each in remnants])
            ranks = list(map(self._pins.get, self._holdings.shards_of(starts, starts + 1)[1].tolist()))
            for each, rank in zip(remnants, ranks, strict=True):
                if rank is not None:
                    result[rank].append(each)
            remnants = [each for each, rank in zip(remnants, ranks, strict=True) if rank is None]
        loads = [load + sum(map(_left, pinned)) for load, pinned in zip(self._loads, result, strict=True)]
        sizes = shares(loads, sum(map(_left, remnants)))
        quotas = [sum(sizes[each] for each in node.partitions) for node in nodes]
        ids = [each.start for each in remnants]
        cell_of = dict(zip(ids, self._cells(ids), strict=True))
        for node, own in zip(nodes, self._among_nodes(remnants, quotas, cell_of), strict=True):
            claims: dict[int, list[int]] = {partition: [] for partition in node.partitions}
            for number, each in enumerate(own):
                for partition in claims.keys() & self._owners[cell_of.get(each.start, -1)].keys():
                    claims[partition].append(number)
            wanted = shares([loads[each] for each in node.partitions], sum(map(_left, own)))
            taken, spare = claimed(own, list(claims.values()), wanted, _left, self._split)
            for partition, part in zip(node.partitions, self._filled(taken, wanted, spare), strict=True):
                result[partition] += part
        return result

    def _among_nodes(self, remnants: list[Remnant], quotas: list[int], cell_of: dict[int, int]) -> list[list[Remnant]]:
        claims: list[list[int]] = [[] for _ in quotas]
        owners = [sorted({self._node_of[owner] for owner in self._owners[cell_of[each.start]]}) for each in remnants]
        for number, nodes in enumerate(owners):
            for node in nodes:
                claims[node].append(number)
        for number, each in enumerate(remnants):
            if (heir := self._heirs.get(each.partition)) is not None and heir not in owners[number]:
                claims[heir].append(number)
        taken, spare = claimed(remnants, claims, quotas, _left, self._split)
        if spare:
            owned = self._as_owned(remnants, cell_of)
            offsets = (abs(sum(map(_left, own)) - quota) for own, quota in zip(owned, quotas, strict=True))
            if all(offset <= quota // _TOLERANCE for offset, quota in zip(offsets, quotas, strict=True)):
                return owned
        return self._filled(taken, quotas, spare)

    def _as_owned(self, remnants: list[Remnant], cell_of: dict[int, int]) -> list[list[Remnant]]:
        """Each node's part of every cell, in proportion to what it owns of that."""
        result: list[list[Remnant]] = [[] for _ in self._manifest.nodes]
        for cell, group in itertools.groupby(
            sorted(remnants, key=lambda each: each.start), lambda each: cell_of[each.start]
        ):
            lanes, owned = list(group), Counter[int]()
            for partition, size in self._owners[cell].items():
                owned[self._node_of[partition]] += size
            ends = (
                sum(map(_left, lanes)) * end // owned.total() for end in itertools.accumulate(owned.values(), initial=0)
            )
            quotas = [stop - start for start, stop in itertools.pairwise(ends)]
            parts = self._filled([[] for _ in owned], quotas, dict(enumerate(lanes))) if len(owned) > 1 else [lanes]
            for node, part in zip(owned, parts, strict=True):
                result[node] += part
        return result

    def _filled(self, taken: list[list[Remnant]], quotas: list[int], spare: dict[int, Remnant]) -> list[list[Remnant]]:
        """Deal the spare ones out in a row, to those who are short."""
        if not spare:
            return taken
        pending = [spare[number] for number in sorted(spare, reverse=True)]
        excess = [sum(map(_left, own)) - quota for own, quota in zip(taken, quotas, strict=True)]
        room = 0  # What a group has left over or overdrawn passes on to the next taker.
        for own, wanted in zip(taken, level(excess, sum(map(_left, pending))), strict=True):
            room += wanted
            while pending and room > 0:
                item = pending.pop()
                head, tail = (item, None) if _left(item) <= room else self._split(item, room)
                own += [head] if head else []
                room -= _left(head) if head else 0
                if tail:
                    pending.append(tail)
                    break
        return taken

    def _split(self, remnant: Remnant, size: int) -> tuple[Remnant | None, Remnant | None]:
        """The first `size` samples and the others. A grouped lane is cut by rows, at the nearest end of a group."""
        if self._groups is None:
            # The end is read last. So it is usually untouched at the next change, and can be joined to its start again.
            middle, stage = remnant.first + size, remnant.stage | self._shuffle
            return remnant._replace(last=middle), remnant._replace(first=middle, stage=stage)
        ids = self._ids([remnant])
        ends = np.append(np.flatnonzero(np.diff(find_runs(self._groups, ids)[0], prepend=-1)), len(ids))
        middle = int(ends[abs(ends - size).argmin()])
        if middle in (0, len(ids)):
            return (remnant, None) if middle else (None, remnant)
        return self._selected(remnant, ids[:middle]), self._selected(remnant, ids[middle:])

    def _joined(self, remnants: list[Remnant]) -> list[Remnant]:
        """Undo the cuts that nothing has been read across."""
        joined: list[Remnant] = []
        for each in sorted(remnants, key=lambda each: (each.number, each.start, each.stop, each.bitmap, each.first)):
            before = joined[-1] if joined else None
            if before and before.last == each.first and (before[2:6], before.bitmap) == (each[2:6], each.bitmap):
                joined[-1] = before._replace(last=each.last)
            else:
                joined.append(each)
        if self._groups is None:
            return joined
        cells = zip(self._cells([each.start for each in joined]), joined, strict=True)
        parts = (
            [each for _, each in own] for _, own in itertools.groupby(cells, lambda each: (each[0], each[1].number))
        )
        return [own[0] if len(own) == 1 else self._selected(own[0], self._ids(own)) for own in parts]

    def _ids(self, remnants: list[Remnant]) -> Indices:
        """Their samples in rising order."""
        table, bitmaps = tabled(remnants)
        lanes, counts = Lanes(table, bitmaps, self._manifest.seed if self._shuffle else None), table.last - table.first
        return np.sort(lanes.ids(np.repeat(np.arange(len(counts)), counts), numbers_in_runs(table.first, counts)))

    @staticmethod
    def _selected(like: Remnant, ids: Indices) -> Remnant:
        return selected(like.partition, like.number, ids)._replace(stage=like.stage)
