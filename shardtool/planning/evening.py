"""Giving every new partition an equal part of what is unread, where it can from the shards that are its own."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from shardtool.core.runs import find_runs
from shardtool.documents.holdings import Holdings
from shardtool.order.standing import Remnant
from shardtool.order.streams import own_lanes
from shardtool.partitioning.cuts import even_shares, level
from shardtool.planning.choices import pinned_shards
from shardtool.planning.claims import claimed
from shardtool.planning.remnants import Cutter, samples_in, total

_TOLERANCE = 32  # Nodes may be this part off their share, where evening them out would need further shards.

Parts = list[list[Remnant]]  # one for each node or partition


class Dealer:
    def __init__(self, holdings: Holdings, heirs: dict[int, int]) -> None:
        """`heirs` has the new node that holds each old partition's files."""
        manifest, count = holdings.manifest, len(holdings.manifest.partitions)
        self._holdings, self._nodes, self._heirs = holdings, manifest.nodes, heirs
        self._node_of = {each: number for number, node in enumerate(manifest.nodes) for each in node.partitions}
        own = own_lanes(holdings, range(count))
        self._owners: dict[int, dict[int, int]] = defaultdict(dict)  # how much each partition owns of each cell
        for cell, partition, size in np.stack(
            [find_runs(holdings.lane_edges, own.start)[0], own.partition, own.size], 1
        ).tolist():
            self._owners[cell][partition] = self._owners[cell].get(partition, 0) + size
        pins = pinned_shards(manifest.pins, manifest.datasets, count)
        self._pins = {int(holdings.first_shards[dataset]) + shard: rank for (dataset, shard), rank in pins.items()}

    def dealt(self, remnants: list[Remnant], loads: list[int], cutter: Cutter) -> Parts:
        """To the partitions, which have these `loads` already."""
        (parts, free), shares = self._pinned(remnants), level if self._pins else even_shares
        loads = [load + total(pinned) for load, pinned in zip(loads, parts, strict=True)]
        sizes = shares(loads, total(free))
        quotas = [sum(sizes[each] for each in node.partitions) for node in self._nodes]
        for node, own in zip(self._nodes, self._among_nodes(free, quotas, cutter), strict=True):
            claims: dict[int, list[int]] = {partition: [] for partition in node.partitions}
            for number, cell in enumerate(cutter.cells(own)):
                for partition in claims.keys() & self._owners[cell].keys():
                    claims[partition].append(number)
            wanted = shares([loads[each] for each in node.partitions], total(own))
            taken, spare = claimed(own, list(claims.values()), wanted, samples_in, cutter.split)
            for partition, part in zip(node.partitions, _filled(taken, wanted, spare, cutter), strict=True):
                parts[partition] += part
        return parts

    def _pinned(self, remnants: list[Remnant]) -> tuple[Parts, list[Remnant]]:
        """Those of each rank's pinned shards, and the others."""
        parts: Parts = [[] for _ in self._node_of]
        free: list[Remnant] = []
        starts = np.array([each.start for each in remnants], np.int64)
        which, shards = self._holdings.shards_of(starts, starts + 1)
        for each, shard in zip(remnants, shards[which.searchsorted(range(len(starts)))].tolist(), strict=True):
            (parts[self._pins[shard]] if shard in self._pins else free).append(each)
        return parts, free

    def _among_nodes(self, remnants: list[Remnant], quotas: list[int], cutter: Cutter) -> Parts:
        """Exactly if no node then needs a further shard, else nearly if that is enough, and else exactly even so."""
        claims: list[list[int]] = [[] for _ in quotas]
        cells = cutter.cells(remnants)
        owners = [{self._node_of[partition] for partition in self._owners[cell]} for cell in cells]
        for number, nodes in enumerate(owners):
            for node in nodes:
                claims[node].append(number)
        for number, each in enumerate(remnants):
            if (heir := self._heirs.get(each.partition)) is not None and heir not in owners[number]:
                claims[heir].append(number)
        taken, spare = claimed(remnants, claims, quotas, samples_in, cutter.split)
        if spare:
            owned = self._as_owned(zip(cells, remnants, strict=True), cutter)
            if all(abs(total(own) - quota) <= quota // _TOLERANCE for own, quota in zip(owned, quotas, strict=True)):
                return owned
        return _filled(taken, quotas, spare, cutter)

    def _as_owned(self, remnants: Iterable[tuple[int, Remnant]], cutter: Cutter) -> Parts:
        """Each node's part of what is left of every cell, in proportion to what it owns of that."""
        by_cell, parts = defaultdict(list), [list[Remnant]() for _ in self._nodes]
        for cell, each in remnants:
            by_cell[cell].append(each)
        for cell, lanes in by_cell.items():
            owned: Counter[int] = Counter()
            for partition, size in self._owners[cell].items():
                owned[self._node_of[partition]] += size
            shared = [lanes]
            if len(owned) > 1:
                left, whole = total(lanes), owned.total()
                ends = [left * end // whole for end in itertools.accumulate(owned.values(), initial=0)]
                shared = _filled([[] for _ in owned], np.diff(ends).tolist(), dict(enumerate(lanes)), cutter)
            for node, part in zip(owned, shared, strict=True):
                parts[node] += part
        return parts


def _filled(taken: Parts, quotas: list[int], spare: dict[int, Remnant], cutter: Cutter) -> Parts:
    """Deal the spare ones out in a row, to those who are short."""
    if not spare:
        return taken
    pending = [spare[number] for number in sorted(spare, reverse=True)]
    excess = [total(own) - quota for own, quota in zip(taken, quotas, strict=True)]
    room = 0  # What a group has left over or overdrawn passes on to the next taker.
    for own, wanted in zip(taken, level(excess, total(pending)), strict=True):
        room += wanted
        while pending and room > 0:
            item = pending.pop()
            head, tail = (item, None) if samples_in(item) <= room else cutter.split(item, room)
            if head:
                own.append(head)
                room -= samples_in(head)
            if tail:
                pending.append(tail)
                break
    return taken
