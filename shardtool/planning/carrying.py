"""Carrying each dataset's pass into a new manifest. It reads no data."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from shardtool.core.runs import running_totals
from shardtool.documents.codec import fingerprint
from shardtool.documents.history import LaneTable, Rest
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest, range_table
from shardtool.documents.state import State
from shardtool.order.standing import Remnant, Resting, Standing, tabled
from shardtool.order.streams import own_lanes
from shardtool.partitioning.cuts import even_shares
from shardtool.partitioning.dealing import GroupStarts
from shardtool.planning.evening import Dealer
from shardtool.planning.remnants import Cutter, total

Lane = TypeVar("Lane", Remnant, Resting)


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
    resting = _by_dataset([*standing.resting, *(Resting._make([*lane, first_pass]) for lane in lanes)], holdings)
    passes = [max(each.next_pass for each in own) if new.weights else state.epoch + 1 for own in resting]

    stages = {
        dataset: _stages(unread, resting[dataset], passes[dataset] - 1)
        for dataset, unread in enumerate(_by_dataset(standing.unread, holdings))
        if not holdings.are_common[dataset]
    }
    if [[each for each in ranges if each[0] < known] for ranges in new.partitions] == old.partitions:
        remnants = [
            each._replace(stage=2 * number + each.stage % 2)
            for own in stages.values()
            for number, stage in enumerate(own)
            for each in stage
        ]
    else:
        remnants = list(_dealt_anew(stages, holdings, state.shuffle, heirs, groups))
    table, bitmaps = tabled(sorted(remnants))
    if new.weights:
        lengths = even_shares([0] * count, standing.left_in_epoch + joins * int(added.size.sum()))
    else:
        lengths = np.diff(
            running_totals(table.last - table.first)[table.partition.searchsorted(range(count + 1))]
        ).tolist()
    return Rest(
        epoch=state.epoch,
        shuffle=state.shuffle,
        lengths=lengths,
        turn=standing.turn if new.weights == old.weights else 0,
        passes=passes,
        read=standing.read + [0] * (len(new.datasets) - known),
        visits=_visits(table, holdings),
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
    """What is left of the passes before the latest, and then of that one.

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
        stages[each.number >= latest].append(each)
    return stages


def _dealt_anew(
    stages: dict[int, list[list[Remnant]]],
    holdings: Holdings,
    shuffle: bool,
    heirs: dict[int, int],
    groups: GroupStarts,
) -> Iterator[Remnant]:
    """Each stage gets an even number, and the odd one after it is for the ends of its cut lanes."""
    manifest, dealer = holdings.manifest, Dealer(holdings, heirs)
    loads = [0] * len(manifest.partitions)
    for dataset, own in stages.items():
        starts = None if manifest.window else groups(dataset)
        starts = None if starts is None else starts + holdings.first_ids[dataset]
        cutter = Cutter(manifest.seed if shuffle else None, holdings.lane_edges, starts)
        if manifest.weights:  # Each dataset is then drawn from at its own rate.
            loads = [0] * len(loads)
        for number, stage in enumerate(own):
            whole = cutter.joined(
                [each if each.stage == 2 * number else each._replace(stage=2 * number) for each in stage]
            )
            for partition, part in enumerate(dealer.dealt(whole, loads, cutter) if whole else ()):
                loads[partition] += total(part)
                yield from (Remnant._make((partition, *each[1:])) for each in part)


def _visits(table: LaneTable, holdings: Holdings) -> str:
    owned = holdings.by_partition(range_table(holdings.manifest, range(len(holdings.manifest.partitions))))
    needed = holdings.by_partition(np.stack([table.partition, table.start, table.stop]))
    visits = [sorted(set(shards).difference(own)) for shards, own in zip(needed, owned, strict=True)]
    return fingerprint(visits) if any(visits) else ""
