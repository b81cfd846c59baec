"""Carrying each dataset's pass into a new manifest. It reads no data."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from shardtool.core.runs import Indices, running_totals
from shardtool.documents.codec import Part, fingerprint
from shardtool.documents.history import LaneTable, Rest
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest, dataset_starts, range_table
from shardtool.documents.parts import Parts, PartWriter
from shardtool.documents.state import State
from shardtool.order.standing import Remnant, Resting, Standing, remnants_in, tabled
from shardtool.order.streams import own_lanes
from shardtool.partitioning.cuts import even_shares
from shardtool.partitioning.dealing import GroupStarts
from shardtool.planning.evening import Dealer
from shardtool.planning.remnants import Cutter, total
from shardtool.planning.renumbering import before_growth, lanes_of_new_shards, moved
from shardtool.planning.reselecting import Reselector

Lane = TypeVar("Lane", Remnant, Resting)


def is_reselected(old: Manifest, new: Manifest) -> bool:
    return any(before.selection != after.selection for before, after in zip(old.datasets, new.datasets, strict=False))


def rest_of(
    new: Manifest,
    old: Manifest,
    state: State,
    standing: Standing,
    heirs: dict[int, int],
    groups: GroupStarts,
    parts: Parts,
) -> Rest:
    """What is left for `new`, which may have more data. `heirs` has the new node of an old partition's files."""
    holdings, known, count = Holdings(new), len(old.datasets), len(new.partitions)
    ungrown, seed = Holdings(before_growth(new, old)), new.seed if state.shuffle else None
    added, gained = own_lanes(holdings, range(count)), lanes_of_new_shards(holdings, ungrown)
    added = added.take(added.start >= holdings.first_ids[known])
    # Added datasets join only an unfinished epoch. A finished one would get a tail of nothing but the added data.
    joins = standing.left_in_epoch > 0
    first_pass = 0 if new.is_weighted else state.epoch + (not joins)
    lanes = np.stack([added.partition, added.start, added.stop], axis=1).tolist()
    old_ids = dataset_starts(old)
    resting = _by_dataset(standing.resting, old_ids)
    resting += _by_dataset((Resting._make([*lane, first_pass]) for lane in lanes), holdings.first_ids)[known:]
    unread = _by_dataset(standing.unread, old_ids) + [[]] * (len(resting) - known)
    next_passes = [max((each.next_pass for each in own), default=0) for own in resting]
    passes = next_passes if new.is_weighted else [state.epoch + 1] * len(resting)
    limits = new.budget.max_passes if new.budget else [None] * len(resting)
    stages = {
        dataset: _stages(unread[dataset], resting[dataset], passes[dataset] - 1, is_limited=bool(limits[dataset]))
        for dataset in range(len(resting))
        if not holdings.are_common[dataset]
    }
    overread: list[Part | None] = [None] * len(passes)
    if before := standing.rest:
        for dataset, part in enumerate(before.overread):
            overread[dataset] = part if before.passes[dataset] == passes[dataset] else None

    if is_reselected(old, new):
        # Other entries mean other ids, and so other shuffles, in all the datasets.
        reselector = Reselector(Holdings(old), ungrown, parts, seed)
        for dataset, own in stages.items():
            if dataset < known and (any(own) if new.is_weighted else joins):
                latest, overread[dataset] = reselector.latest(dataset, passes[dataset] - 1, own[1], overread[dataset])
                own[:] = reselector.earlier(dataset, own[0]), latest
    newcomers = _by_dataset(remnants_in(gained, lambda _: b""), holdings.first_ids)
    for dataset in stages.keys() & range(known):
        distance, own = int(holdings.first_ids[dataset] - ungrown.first_ids[dataset]), stages[dataset]
        own[:] = [list(moved(stage, distance, seed)) for stage in own] if distance else own
        if any(own) if new.is_weighted else joins:  # New shards join a pass only while it is under way.
            own[1] += [each._replace(number=passes[dataset] - 1) for each in newcomers[dataset]]
    if not is_reselected(old, new) and [[r for r in own if r[0] < known] for own in new.partitions] == old.partitions:
        remnants = [
            each._replace(stage=2 * number + each.stage % 2)
            for own in stages.values()
            for number, stage in enumerate(own)
            for each in stage
        ]
    else:
        remnants = list(_dealt_anew(stages, holdings, state.shuffle, heirs, groups))
    table, bitmaps = tabled(sorted(remnants))
    if new.is_weighted:
        left = standing.left_in_epoch * int(ungrown.first_ids[known]) // int(old_ids[-1])
        lengths = even_shares([0] * count, left + joins * int(added.size.sum() + gained.size.sum()))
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
        bitmaps=parts.finish(PartWriter(bitmaps)) if bitmaps else None,
        overread=overread if any(overread) else [],
    )


def _by_dataset(lanes: Iterable[Lane], first_ids: Indices) -> list[list[Lane]]:
    firsts = first_ids.tolist()
    found: list[list[Lane]] = [[] for _ in firsts[1:]]
    for lane in lanes:
        found[bisect.bisect_right(firsts, lane.start) - 1].append(lane)
    return found


def _stages(unread: list[Remnant], resting: list[Resting], latest: int, *, is_limited: bool) -> list[list[Remnant]]:
    """What is left of the passes before the latest, and then of that one.

    Lanes that have not begun the latest pass get all of it. They catch up by one pass only, and not again while their
    partition is still catching up, or a rank with a tiny dataset could read the same few samples many times in a row.
    But a dataset under --max-passes has no pass to spare, so its lanes keep them all.
    """
    passes = defaultdict(set)
    for each in unread:
        passes[each.partition].add(each.number)
    behind = [
        Remnant(partition, 0, start, stop, number, stop - start, 0, stop - start)
        for partition, start, stop, next_pass in resting
        if is_limited or len(passes[partition]) < 2
        for number in range(next_pass if is_limited else max(next_pass, latest), latest + 1)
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
        if manifest.is_weighted:  # Each dataset is then drawn from at its own rate.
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
