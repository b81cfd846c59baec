"""Carrying each dataset's pass into a new manifest's partitions. Only samples that change partitions are counted."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from shardtool.core.permutation import shuffled
from shardtool.core.spans import Span, divided, size_of, union
from shardtool.documents.codec import fingerprint
from shardtool.documents.history import PassProgress, Queue, Shuffle, Strand
from shardtool.documents.manifest import Manifest
from shardtool.engines import in_threads
from shardtool.engines.machine import cores
from shardtool.order.passes import PassFactory
from shardtool.order.strands import StrandRun
from shardtool.partitioning.cuts import even_shares
from shardtool.planning.standing import BegunPass, Standing, WaitingPass
from shardtool.schedule.orders import unread_filter


@dataclass
class _Share:
    """What one new partition has of one dataset, by the number of the pass."""

    begun: dict[int, list[BegunPass]] = field(default_factory=lambda: defaultdict(list))
    waiting: dict[int, list[Span]] = field(default_factory=lambda: defaultdict(list))


def progress_of(new: Manifest, standing: Standing, state: str, old_weights: list[int] | None) -> PassProgress:
    """The progress to record in `new`, which may have added datasets. `state` is the fingerprint of the state."""
    passes = PassFactory(new)
    sizes = [numbering.samples for numbering in passes.shares.numberings]
    added = range(len(standing.read), len(sizes))
    # Added datasets join only an unfinished epoch. A finished one would get a tail of nothing but the added data.
    joins = standing.left_in_epoch > 0
    first_epoch = standing.epoch if joins else standing.epoch + 1
    first_pass = 0 if new.weights else first_epoch
    divider, shares = _Divider(passes, standing), defaultdict[tuple[int, int], _Share](_Share)
    for waiting in [*standing.waiting, *(WaitingPass(each, first_pass, [(0, sizes[each])]) for each in added)]:
        for partition, spans in divider.by_partition(waiting.dataset, waiting.spans).items():
            shares[partition, waiting.dataset].waiting[waiting.number] += spans
    for partition, part in divider.all_parts():
        share, number = shares[partition, part.shuffle.dataset], part.shuffle.number
        if 0 < part.left < size_of(part.spans):
            share.begun[number].append(part)
        else:
            share.waiting[number if part.left else number + 1] += part.spans

    builder, count = _QueueBuilder(passes, standing), len(new.partitions)
    queues = [[builder.queue(p, d, shares[p, d]) for d in range(len(sizes))] for p in range(count)]
    if new.weights:
        remaining = even_shares([0] * count, standing.left_in_epoch + (sum(sizes[added.start :]) if joins else 0))
    else:
        remaining = [sum(queue.samples for queue in own) for own in queues]
    progress = PassProgress(
        name="",
        state=state,
        epoch=standing.epoch,
        shuffle=standing.shuffle,
        remaining=remaining,
        turn=standing.turn if new.weights == old_weights else 0,
        read=standing.read + [0] * len(added),
        shuffles=builder.shuffles,
        queues=queues,
        carryover=standing.carryover if any(each.is_carried for each in builder.shuffles) else None,
    )
    return msgspec.structs.replace(progress, name=fingerprint(progress))


class _Divider:
    """Divides the passes that are under way among the new partitions."""

    def __init__(self, passes: PassFactory, standing: Standing) -> None:
        self._passes = passes
        self._standing = standing
        self._unread = unread_filter(passes.manifest, standing.carryover)
        self._edges: dict[int, list[int]] = defaultdict(lambda: [0])
        self._owners: dict[int, list[int]] = defaultdict(list)
        ranges = ((*each, p) for p, partition in enumerate(passes.manifest.partitions) for each in partition)
        for dataset, _, stop, partition in sorted(ranges):
            self._edges[dataset].append(stop)
            self._owners[dataset].append(partition)

    def by_partition(self, dataset: int, spans: list[Span]) -> dict[int, list[Span]]:
        found = defaultdict(list)
        for number, span in divided(union(spans), self._edges[dataset]):
            found[self._owners[dataset][number]].append(span)
        return found

    def all_parts(self) -> Iterator[tuple[int, BegunPass]]:
        return itertools.chain.from_iterable(in_threads(self._parts, self._standing.begun, cores()))

    def _parts(self, begun: BegunPass) -> list[tuple[int, BegunPass]]:
        shuffle, shares = begun.shuffle, self._passes.shares
        most = self._passes.block_shards(shuffle.dataset, self._standing.shuffle)
        # A pass that was begun without this cache needs more shards at once than it may hold.
        must_regroup = most and not 0 < shuffle.block_shards <= most
        parts = []
        for partition, spans in self.by_partition(shuffle.dataset, begun.spans).items():
            pieces = list(shares.pieces(shuffle.dataset, spans).values()) if must_regroup else []
            parts += [(partition, each) for each in (pieces if len(pieces) > most else [spans])]
        lefts = [begun.left]
        if len(parts) > 1:
            run = StrandRun(self._passes, shuffle, begun.spans, begun.left, self._unread)
            lefts = run.left_in([spans for _, spans in parts])
        result = [
            (partition, BegunPass(shuffle, spans, left)) for (partition, spans), left in zip(parts, lefts, strict=True)
        ]
        return list(_in_groups(result, most)) if must_regroup else result


def _in_groups(parts: list[tuple[int, BegunPass]], most: int) -> Iterator[tuple[int, BegunPass]]:
    """Joins each partition's shards that are partly read, up to `most` of them, into one strand."""
    for partition, own in itertools.groupby(parts, lambda each: each[0]):
        partly = []
        for _, part in own:
            if 0 < part.left < size_of(part.spans):
                partly.append(part)
            else:
                yield partition, part
        if partly:
            partly = [partly[n] for n in shuffled(len(partly), partly[0].shuffle.key, "groups", partition)]
        for first in range(0, len(partly), most):
            group = partly[first : first + most]
            spans = [span for each in group for span in each.spans]
            yield partition, BegunPass(group[0].shuffle, spans, sum(each.left for each in group))


class _QueueBuilder:
    def __init__(self, passes: PassFactory, standing: Standing) -> None:
        self._passes = passes
        self._standing = standing
        self.shuffles: list[Shuffle] = []
        self._numbers: dict[int, int] = {}  # by the `id` of each of those

    def queue(self, partition: int, dataset: int, share: _Share) -> Queue:
        """Queue a partition's unfinished passes over one dataset, the oldest pass first.

        Samples that finish an older pass are then behind the others, so they are queued once more, at the end of the
        latest pass. They catch up by one pass only, or a rank with a tiny dataset could read the same few samples many
        times in a row.
        """
        manifest, standing = self._passes.manifest, self._standing
        latest = max([*share.begun, *(number - 1 for number in share.waiting)]) if manifest.weights else standing.epoch
        stages: list[list[BegunPass]] = []
        lagging: list[Span] = []
        for number in sorted(each for each in {*share.begun, *share.waiting} if each <= latest):
            stage = share.begun[number]
            if spans := share.waiting[number]:
                stage = [*stage, self._begin(partition, dataset, number, spans, len(stages))]
            stages.append(sorted(stage, key=lambda each: -each.left if standing.shuffle else min(each.spans)[0]))
            lagging += [span for each in stage for span in each.spans] if number < latest else []
        if lagging:
            stages.append([self._begin(partition, dataset, latest, lagging, len(stages))])
        # Strands that took turns would need more shards at once than a cache holds, or break an unshuffled order.
        if manifest.cache or not standing.shuffle:
            stages = [[each] for stage in stages for each in stage]
        return Queue(stages=[list(map(self._strand, stage)) for stage in stages], next_pass=latest + 1)

    def _begin(self, partition: int, dataset: int, number: int, spans: list[Span], stage: int) -> BegunPass:
        manifest, is_shuffled = self._passes.manifest, self._standing.shuffle
        shuffle = Shuffle(
            dataset=dataset,
            number=number,
            spans=union(spans),
            key=f"{manifest.seed}/change/{len(manifest.history)}/{partition}/{dataset}/{stage}" if is_shuffled else "",
            block_shards=self._passes.block_shards(dataset, is_shuffled),
        )
        return BegunPass(shuffle, shuffle.spans, size_of(spans))

    def _strand(self, begun: BegunPass) -> Strand:
        number = self._numbers.setdefault(id(begun.shuffle), len(self.shuffles))
        if number == len(self.shuffles):
            self.shuffles.append(begun.shuffle)
        return Strand(shuffle=number, spans=union(begun.spans), left=begun.left)
