"""How far a run had read at its latest change, as manifests of the earlier orders record it."""

from collections.abc import Sequence

import msgspec

from shardtool.core.errors import BadInput
from shardtool.documents.codec import Count, Positive, Record
from shardtool.documents.manifest import Manifest, check_partitions, dataset_sizes
from shardtool.legacy.orders.spans import Span, size_of, spans_by_dataset, union, without

Spans = list[tuple[Count, Count]]  # in one dataset's own numbering of samples


class Carryover(Record, kw_only=True):
    """An interrupted epoch, as release 0.1.0 recorded it."""

    state: str  # the fingerprint of the state it stopped in
    epoch: Count
    seed: int
    shuffle: bool
    partitions: list[list[tuple[Count, Count, Count]]]  # those of the old manifest
    consumed: list[Count]  # the samples that were read from each old partition
    remaining: list[Count]  # the samples that are left in each new partition

    @property
    def name(self) -> str:
        return self.state


class Shuffle(Record, kw_only=True):
    """The order in which a pass over some samples was begun."""

    dataset: Count
    number: Count  # of the pass
    spans: Spans
    key: str = ""  # empty if it is not shuffled
    block_shards: Count = 0  # 0 for a full shuffle
    is_carried: bool = False  # It leaves out the samples that `PassProgress.carryover` counts as read.


class Strand(Record, kw_only=True):
    """Some samples of a shuffle. The last `left` of them, in its order, are still to be read."""

    shuffle: Count
    spans: Spans
    left: Positive


class Queue(Record, kw_only=True):
    """What a partition reads of a dataset before it begins a whole pass."""

    stages: list[list[Strand]] = []  # They follow each other, and the strands of one take turns.
    next_pass: Count = 0

    @property
    def samples(self) -> int:
        return sum(strand.left for stage in self.stages for strand in stage)


class PassProgress(Record, kw_only=True):
    """Where each dataset stood at the latest change of the order."""

    name: str  # A state carries this for as long as it is in the interrupted epoch.
    state: str  # the fingerprint of the state that the run stopped in
    epoch: Count
    shuffle: bool
    remaining: list[Count]  # the positions that each partition has in the rest of that epoch
    turn: Count = 0  # where the weighted mix carries on within its period
    read: list[Count]  # from each dataset, in the whole run
    shuffles: list[Shuffle]
    queues: list[list[Queue]]  # for each partition and dataset
    carryover: Carryover | None = None

    def check(self, held: Sequence[Sequence[list[Span]]], sizes: Sequence[int], is_weighted: bool) -> None:
        """`held` has the spans of each partition and dataset, and `sizes` each dataset's samples."""
        shape = [len(sizes)] * len(held)
        if list(map(len, self.queues)) != shape or (len(self.remaining), len(self.read)) != (len(held), len(sizes)):
            raise ValueError("the progress does not fit the partitions")
        for shuffle in self.shuffles:
            size = sizes[shuffle.dataset] if shuffle.dataset < len(sizes) else 0
            if not _lie_within(shuffle.spans, [(0, size)]) or (shuffle.is_carried and not self.carryover):
                raise ValueError("a shuffle does not fit its dataset")
        for queues, spans, remaining in zip(self.queues, held, self.remaining, strict=True):
            for dataset, queue in enumerate(queues):
                for stage in queue.stages:
                    if not stage or not all(self._fits(strand, dataset, spans[dataset]) for strand in stage):
                        raise ValueError("a strand does not fit its shuffle or its partition")
            if not is_weighted and remaining != sum(queue.samples for queue in queues):
                raise ValueError("the samples that are left do not add up")

    def _fits(self, strand: Strand, dataset: int, held: list[Span]) -> bool:
        if strand.shuffle >= len(self.shuffles) or (shuffle := self.shuffles[strand.shuffle]).dataset != dataset:
            return False
        is_within = _lie_within(strand.spans, shuffle.spans) and _lie_within(strand.spans, held)
        return is_within and strand.left <= size_of(strand.spans)


def _lie_within(spans: list[Span], outer: list[Span]) -> bool:
    are_sound = all(start < stop for start, stop in spans) and 0 < size_of(spans) == size_of(union(spans))
    return are_sound and not without(spans, outer)


def interrupted_epoch(manifest: Manifest) -> PassProgress | Carryover | None:
    """The epoch that another manifest began and this one finishes. Decoding a manifest leaves it unchecked."""
    try:
        if manifest.carryover:
            return _checked_carryover(manifest, msgspec.convert(manifest.carryover, Carryover))
        if manifest.progress:
            return _checked_progress(manifest, msgspec.convert(manifest.progress, PassProgress))
    except (msgspec.ValidationError, ValueError) as error:
        raise BadInput(f"The manifest is damaged ({error!s:.200}). Restore it or write it again.") from None
    return None


def _checked_carryover(manifest: Manifest, carry: Carryover) -> Carryover:
    check_partitions(carry.partitions, dataset_sizes(manifest))
    fits = (len(carry.consumed), len(carry.remaining)) == (len(carry.partitions), len(manifest.partitions))
    if not fits or not all(carry.partitions) or manifest.weights or manifest.cache or manifest.progress:
        raise ValueError("the interrupted epoch does not fit the partitions")
    return carry


def _checked_progress(manifest: Manifest, progress: PassProgress) -> PassProgress:
    sizes = dataset_sizes(manifest)
    held = [[each.get(d, []) for d in range(len(sizes))] for each in map(spans_by_dataset, manifest.partitions)]
    progress.check(held, sizes, bool(manifest.weights))
    if manifest.cache and any(len(stage) > 1 for row in progress.queues for queue in row for stage in queue.stages):
        raise ValueError("the progress does not fit the blocks")
    if carry := progress.carryover:
        datasets = {dataset for partition in carry.partitions for dataset, _, _ in partition}
        check_partitions(carry.partitions, sizes[: len(datasets)])
        carried = {shuffle.dataset for shuffle in progress.shuffles if shuffle.is_carried}
        if len(carry.consumed) != len(carry.partitions) or not all(carry.partitions) or carried - datasets:
            raise ValueError("the interrupted epoch does not fit the partitions")
    return progress
