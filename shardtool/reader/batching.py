"""The one path from steps to batches: drawing ahead, reading, transforming and marking the padding."""

import copy
import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardtool.core.errors import Error, Undecodable
from shardtool.core.hashing import derive_key
from shardtool.core.runs import Indices, running_totals
from shardtool.core.samples import PADDING, Batch, Columns, Sample, Transform
from shardtool.reader.assembly import Assembler
from shardtool.reader.statistics import Delivery, all_skipped
from shardtool.reader.tallies import tally
from shardtool.schedule.draws import DrawnSamples
from shardtool.schedule.ranks import Place
from shardtool.schedule.run import Run, Step

# The order and the offsets are cheap only when looked up for thousands of rows at once.
_ROWS_AHEAD = 32_768
_AHEAD_SHARE = 4  # at most a quarter of what has been read so far, so that a short run reads little in vain
_LEAST_ROWS = 32  # Looking up fewer would take as long.
# The first chunk after each look-up is not prefetched, so large batches are looked up sooner and further ahead.
_LARGE_BATCH_ROWS, _LARGE_ROWS_AHEAD = 2048, 131_072
_SPARES_AT_ONCE = 16
_SPARES_PER_GAP = 8  # tried before a batch repeats its own samples


@dataclass(frozen=True)
class Batcher:
    assembler: Assembler
    run: Run
    place: Place
    transform: Transform | None
    skip_bad: bool
    must_align: bool  # Other parties count on each sample being in its place.

    def batches(self, first: Step, count: int, stride: int) -> Iterator[Delivery]:
        """Of `count` steps that lie `stride` apart."""
        run = self.run
        rows = run.usual_batch_size * self.assembler.rows_per_sample
        ahead, share = (_LARGE_ROWS_AHEAD, 1) if rows >= _LARGE_BATCH_ROWS else (_ROWS_AHEAD, _AHEAD_SHARE)
        done = drawn_until = 0
        while done < count:
            if done == drawn_until:  # The order reads nothing, so it need not begin with a few rows.
                drawn_from, drawn_until = done, min(count, done + max(1, ahead // rows))
                drawn = run.draws(self.place, run.after(first, done * stride), drawn_until - done, stride)
            steps = min(drawn_until - done, max(_LEAST_ROWS // rows, 1 + done // share))
            draws = drawn.of_steps(done - drawn_from, done - drawn_from + steps)
            sizes, paddings = np.diff(draws.bounds), np.diff(running_totals(draws.padding)[draws.bounds])
            batches = self.assembler.read_steps(draws, run.order(first), first.epoch)
            batches = self._trimmed(batches, draws.ids, sizes[sizes > 0])
            spans = zip(draws.bounds.tolist(), sizes.tolist(), paddings.tolist(), strict=False)
            for number, (start, size, padding) in enumerate(spans):
                batch, skipped = next(batches) if size else None, 0
                marks = draws.of_steps(number, number + 1).padding if padding else None
                counts = () if batch is None else tally(batch, size, marks, len(run.manifest.datasets) > 1)
                is_plain = run.remainder != "mask" and self.transform is None
                if self.transform is not None and isinstance(batch, list):
                    batch = self._transformed(batch, draws.ids[start:])
                    is_plain = run.remainder != "mask" and all(sample is not None for sample in batch)
                if batch is not None and not is_plain:
                    step = run.after(first, (done + number) * stride)
                    batch, size, padding, skipped = self._finished(batch, draws.of_steps(number, number + 1), step)
                fetched, repaired = self.assembler.newly_fetched(), self.assembler.newly_repaired()
                yield Delivery(batch, size, padding, skipped, fetched, repaired, counts)
            done += steps

    def _trimmed(self, batches: Iterator[Batch], ids: Indices, sizes: Indices) -> Iterator[Batch]:
        """Without the documents that are excluded from their packs."""
        if not self.run.exclusions:
            return batches
        from shardtool.reader.packs import without_documents

        return without_documents(batches, sizes, self.run.exclusions.documents(ids))

    def _finished(self, batch: Batch, draws: DrawnSamples, step: Step) -> tuple[Batch | None, int, int, int]:
        """Transforms columns, fills the gaps that a transform has left among samples, and marks the padding.

        Also returns its samples, the padding among them, and how many real ones the transform has skipped.
        """
        remainder, padding, skipped = self.run.remainder, draws.padding.tolist(), 0
        if isinstance(batch, dict):
            columns = batch if self.transform is None else self._transformed_columns(batch, draws.ids, step)
            return (
                {**columns, PADDING: draws.padding} if remainder == "mask" else columns,
                len(padding),
                sum(padding),
                0,
            )
        if self.transform is not None:
            gaps = [place for place, sample in enumerate(batch) if sample is None]
            skipped = sum(not padding[place] for place in gaps)
            if gaps and self.must_align:
                raise self._unaligned(int(draws.ids[gaps[0]]))
            may_shrink = remainder == "even" or bool(self.run.batch_budget)
            if remainder == "keep" or (may_shrink and remainder != "mask" and len(gaps) < len(batch)):
                return (
                    [sample for sample in batch if sample is not None] or None,
                    len(batch) - len(gaps),
                    sum(padding) + skipped - len(gaps),
                    skipped,
                )
            # A rank without a batch would hang the others, so one sample is repeated.
            if may_shrink and len(gaps) == len(batch):
                batch, padding, gaps = batch[:1], padding[:1], gaps[:1]
            for place, spare in zip(gaps, self._spares(step, draws, batch, len(gaps)), strict=False):
                batch[place], padding[place] = spare, True
        return list(map(_marked, batch, padding)) if remainder == "mask" else batch, len(batch), sum(padding), skipped

    def _unaligned(self, sample_id: int) -> Error:
        shard, row = self.assembler.origin(sample_id)
        return Error(
            f"The transform skipped row {row} of {shard}, which is aligned, so this batch would not match the other "
            "parties'. Return a stand-in that the loss ignores, or leave its key out with --only-keys. If no other "
            'party reads along, pass accept=["unaligned"].'
        )

    def _transformed(self, samples: list[Sample], ids: Indices) -> list[Any]:
        assert self.transform
        transform, results = self.transform, []
        for sample in samples:
            try:
                results.append(transform(sample))
            except Exception as error:
                where = self._where(int(ids[len(results)]))
                if not (self.skip_bad and isinstance(error, Undecodable)):
                    _annotate(error, f"in transform, on {where}")
                    raise
                logging.getLogger("shardtool").warning("Skipped %s. %s", where, error.fault)
                results.append(None)
        return results

    def _where(self, sample_id: int) -> str:
        (shard, row), source = self.assembler.origin(sample_id), self.assembler.source(sample_id)
        return f"row {row} of {shard}, rank {self.place.rank}" + (f", from {source}" if source else "")

    def _transformed_columns(self, batch: Columns, ids: Indices, step: Step) -> Columns:
        assert self.transform
        length = len(ids)
        try:
            columns = self.transform(batch)
        except Exception as error:
            place = f"step {self.run.number(step)} of epoch {step.epoch}, rank {self.place.rank}"
            if isinstance(error, Undecodable) and error.row in range(length):
                place = self._where(int(ids[error.row]))
            _annotate(error, f"in transform, on {place}")
            raise
        if not isinstance(columns, Mapping):
            raise Error(
                'With batch_format="numpy" the transform must return a dict of columns, not a '
                f'{type(columns).__name__}. Only with batch_format="samples" can it skip samples.'
            )
        for name, column in columns.items():
            rows = len(column) if isinstance(column, list | tuple) or getattr(column, "shape", ()) != () else None
            if rows != length:
                found = f"a single {type(column).__name__}" if rows is None else f"{rows:,} rows"
                raise Error(
                    f"The transform returned {found} as the column {name!r} of a batch of {length:,}. It cannot change "
                    "a batch's length. Reshape batches in the Loader's collate_fn."
                )
        return dict(columns)

    def _spares(self, step: Step, draws: DrawnSamples, batch: list[Any], count: int) -> Iterator[Any]:
        """Samples from elsewhere in the batch's partitions. The step alone picks them, so a resume repeats them."""
        kept = [sample for sample in batch if sample is not None]
        is_bucketed = bool(self.run.manifest.buckets)  # Any other sample may be of another kind than those it has.
        for tried, spare in enumerate(() if kept and is_bucketed else self._candidates(step, draws)):
            if spare is not None:
                kept.append(spare)
                yield spare
            if kept and (is_bucketed or tried >= _SPARES_PER_GAP * count):
                break
        if not kept:
            raise all_skipped(self.place.rank)
        yield from map(copy.copy, itertools.cycle(kept))

    def _candidates(self, step: Step, draws: DrawnSamples) -> Iterator[Any]:
        key = derive_key("spare", step.epoch, step.consumed, self.place.rank)
        for partition in dict.fromkeys(draws.partitions.tolist()):
            own = draws.ids[draws.partitions == partition]
            for ids in self.run.ordinary.spares(partition, step.epoch, key, own, _SPARES_AT_ONCE):
                ids = ids[~self.run.exclusions.are_gone(ids)] if self.run.exclusions else ids
                ones = np.ones_like(ids)
                samples: Any = itertools.chain.from_iterable(self._trimmed(self.assembler.read(ids, ones), ids, ones))
                for place, sample in enumerate(samples):
                    yield from self._transformed([sample], ids[place:])


def _marked(sample: Any, padding: bool) -> dict[str, Any]:
    if not isinstance(sample, Mapping):
        raise Error(f'With remainder="mask" the transform must return a dict, not a {type(sample).__name__}.')
    return {**sample, PADDING: padding}


def _annotate(error: Exception, place: str) -> None:
    """Add to the message but keep the type, which callers may be catching."""
    if isinstance(error, StopIteration):  # any loop above would take it for the end of the data
        raise RuntimeError(f"StopIteration ({place})") from error
    if isinstance(error, OSError) and error.strerror:
        error.strerror += f" ({place})"
    elif isinstance(error, UnicodeDecodeError):
        error.reason += f" ({place})"
    elif len(error.args) <= 1:
        error.args = (f"{error.args[0]} ({place})" if error.args else place,)
    if place not in str(error):
        error.__dict__.setdefault("__notes__", []).append(place)
