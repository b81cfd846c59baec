"""Giving a manifest its budget and its quotas. After a change, the past stays and the rest is planned anew."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from shardtool.core.errors import BadInput, UsageError
from shardtool.core.progress import ProgressCallback
from shardtool.core.runs import Indices, find_runs
from shardtool.documents.budget import Budget, Phase, Quotas, SampleSizes
from shardtool.documents.dataset import dataset_names
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest, dataset_sizes
from shardtool.order.epochs import LaneOrder
from shardtool.partitioning.quotas import Supply
from shardtool.planning.carrying import is_reselected
from shardtool.planning.choices import Weights
from shardtool.planning.drafts import Draft
from shardtool.planning.fitting import Table, counted, fitted, small_phases, spans
from shardtool.planning.measuring import Measurer
from shardtool.planning.phases import BudgetChoices, phase_at, shares_of, widened
from shardtool.planning.stopping import StoppedRun


class _Past(NamedTuple):
    """What the interrupted epoch has read, by the phases that it had."""

    samples: Indices
    amounts: Table


class Budgeter:
    def __init__(self, draft: Draft, choices: BudgetChoices, progress: ProgressCallback | None) -> None:
        self._draft, self._choices, self._stop = draft, choices, draft.past.stop if draft.past else None
        self._names, self._count = dataset_names([each.root for each in draft.located]), len(draft.located)
        self._old = draft.base.budget and widened(draft.base.budget, self._count)
        self._used = self._stop.manifest if self._stop else draft.base
        self._unit = self._old.unit if self._old else choices.unit or "samples"
        if self._unit == "tokens" and draft.base.window:
            raise UsageError("Windows overlap, so --tokens cannot count them. Give the run's length with --samples.")
        self._new_measurer = functools.partial(
            Measurer, unit=self._unit, window=draft.base.window, parts=draft.parts, progress=progress
        )
        self._measurer = self._new_measurer(draft.located)

    @functools.cached_property
    def _sizes(self) -> SampleSizes:
        known = self._used.quotas and self._used.quotas.sizes
        is_same = known and known.basis == self._measurer.basis and self._measurer_of(self._used) is self._measurer
        return known if known and is_same else self._measurer.sizes

    @functools.cached_property
    def _had(self) -> list[Phase]:
        """A run that had no budget has had one phase."""
        if self._used.budget:
            return widened(self._used.budget, self._count).phases
        return [Phase(start=0, weights=self._past.amounts[0].tolist())] if self._past.amounts.any() else []

    def _wide(self, rows: object) -> Table:
        table = np.array(rows)
        return np.pad(table, ((0, 0), (0, self._count - table.shape[1])))

    def _measurer_of(self, manifest: Manifest) -> Measurer:
        """One that goes by the shards and the exclusions of an earlier plan."""
        then = [
            replace(each.dataset, excluded=old.excluded, shards=each.dataset.shards[: len(old.shards)])
            for each, old in zip(self._draft.located, manifest.datasets, strict=False)
        ]
        pairs = list(zip(self._draft.located, then, strict=False))
        if all(each.dataset == dataset for each, dataset in pairs):
            return self._measurer
        return self._new_measurer([dataclasses.replace(each, dataset=dataset) for each, dataset in pairs])

    @functools.cached_property
    def _past(self) -> _Past:
        if self._stop and self._used.quotas:
            return _Past(*map(self._wide, self._read_by(self._stop)))
        read = self._wide([self._stop.read if self._stop else [0]])
        return _Past(read, read * self._sizes.means)

    def _read_by(self, stop: StoppedRun) -> _Past:
        """The whole less what is unread, because only the unread lies under one set of exclusions."""
        assert self._draft.past
        plan = stop.in_force(self._draft.past.ancestry)
        whole = plan.quotas
        assert whole and whole.sizes
        samples, amounts = _unread(stop, whole.sizes, self._measurer_of(plan), whole)
        return _Past(np.array(whole.samples) - samples, (whole.amounts - amounts).clip(0))

    def recounted(self, manifest: Manifest) -> Manifest:
        """For a manifest that keeps its order. Further exclusions take only from what is unread."""
        assert self._draft.past and manifest.quotas
        ancestry = self._draft.past.ancestry
        stop = self._stop or StoppedRun.at_start(self._used, ancestry.parts)
        if stop.in_force(ancestry).exclusions == manifest.exclusions:
            return manifest
        amounts = self._read_by(stop).amounts + _unread(stop, self._sizes, self._measurer)[1]
        return replace(manifest, quotas=replace(manifest.quotas, amounts=amounts.tolist(), sizes=self._sizes))

    def _reached(self) -> int:
        return round(float(self._past.amounts.sum()))

    def with_budget(self, manifest: Manifest, weights: Weights | None) -> Manifest:
        old = self._old
        if old is None:  # Until a phase says otherwise, the mix is what it would be without a budget.
            before = self._wide([self._draft.base.weights or dataset_sizes(manifest)])[0] * self._sizes.means
            first, total = Phase(start=0, weights=before.tolist()), self._choices.total or 0
            old = Budget(unit=self._unit, total=total, phases=[first], max_passes=[None] * self._count)
        budget = self._choices.applied(old, self._had, weights, self._names, self._reached)
        for number in range(len(self._draft.base.datasets), self._count):
            if not any(each.weights[number] for each in budget.phases):
                raise UsageError(f"No phase draws on {self._names[number]}. Give it a weight, or leave it out.")
        return replace(manifest, budget=budget, weights=None, quotas=None)

    def with_quotas(self, manifest: Manifest) -> Manifest:
        """For a manifest with a new order, which begins at its `rest` if it has one."""
        budget, rest, sizes = manifest.budget, manifest.rest, self._sizes
        assert budget
        past, now = _Past(*(self._restated(budget, each) for each in self._past)), self._reached()
        holdings, epoch, read = Holdings(manifest), rest.epoch if rest else 0, past.samples.sum(axis=0)
        entries = np.diff(holdings.first_ids)
        # The limits are those of one budget, and a run that goes round again has chosen to exceed them.
        limits = [None] * self._count if rest and (entries * (read != rest.read)).any() else budget.max_passes
        order = LaneOrder(holdings, rest.shuffle if rest else True, self._draft.parts, is_rest=bool(rest))
        everyone = range(len(order.lengths))
        supply = Supply(holdings, order.streams(everyone, epoch)[0], limits)
        allowed = np.array(
            [min(limit or math.inf, 2**50 / max(1, size)) for limit, size in zip(limits, entries, strict=True)]
        )
        room = np.minimum(supply.room, (allowed * entries + 1e-6).astype(np.int64) - read).clip(0)
        is_same = bool(rest) and budget == self._used.budget and not is_reselected(self._used, manifest)
        targets = self._targets(budget, past, now, is_same)
        if not is_same:  # A limit may leave no room to make up for an exclusion, and that must not block a recovery.
            self._check_limits(limits, read, entries)
            self._check_room(budget, targets, room, read, entries)
        left = fitted(targets, order, epoch, supply, room, sizes, self._measurer)
        lacking = (targets - left.amounts).sum(axis=0) * (np.sum(left.samples, axis=0) >= room)
        self._draft.warnings.extend(
            f"--max-passes leaves {self._names[number]} {lacking[number]:,.0f} {budget.unit} short of its share. "
            "Raise the limit, or give other --weights."
            for number in np.flatnonzero(lacking > max(*sizes.means, budget.total / 1000))
        )
        whole = replace(left, sizes=sizes)
        if rest:
            rest = replace(rest, quotas=left, lengths=left.by_partition().sum(axis=1).tolist())
            samples, plain = past.samples + left.samples, Holdings(replace(manifest, rest=None))
            afresh = Supply(plain, LaneOrder(plain, True).streams(everyone, 0)[0], [None] * self._count)
            samples *= afresh.room > 0  # A new selection may have emptied a dataset whose phases are over.
            dealt = zlib.compress(afresh.dealt(samples.sum(axis=0)).astype("<i8").tobytes(), 3)
            whole = Quotas(
                samples=samples.tolist(), amounts=(past.amounts + left.amounts).tolist(), dealt=dealt, sizes=sizes
            )
        if not whole.by_partition().any(axis=1).all():
            raise BadInput(
                f"The run has {np.sum(whole.samples):,} samples, which leaves some of its {len(everyone):,} partitions "
                f"none. Raise --{budget.unit}, or use fewer ranks."
            )
        return replace(manifest, quotas=whole, rest=rest)

    def _restated(self, budget: Budget, table: Table) -> Table:
        """By the new phases. Some datasets may have begun one that the run as a whole has not reached."""
        restated, now = np.zeros((len(budget.phases), self._count), table.dtype), self._reached()
        for phase, row in zip(self._had, table, strict=False):
            restated[phase_at(budget.phases, phase.start if phase in budget.phases else min(phase.start, now))] += row
        return restated

    def _targets(self, budget: Budget, past: _Past, now: int, is_same: bool) -> Table:
        """What each phase should still take of each dataset. If the run `is_same`, no phase that is over returns."""
        bounds, before = np.array([*(each.start for each in budget.phases), budget.total]), self._used.quotas
        shares = np.array(list(map(shares_of, budget.phases)))
        lacking: Table = (shares * np.diff(bounds)[:, None] - past.amounts).clip(0)
        if before and is_same:
            unread: Table = (before.samples - past.samples) * self._sizes.means
            is_uneven = any(self._sizes.deviations) or any(each.dataset.excluded for each in self._draft.located)
            if not (is_uneven and lacking[unread > 0].any()):
                return unread  # So not even the rounding changes.
            lacking *= unread > 0
            lacking *= max(0, budget.total - now) / lacking.sum()
            return lacking
        lacking = np.where(lacking.any(axis=1, keepdims=True), lacking, shares)
        lacking *= (np.diff(np.maximum(bounds, now)) / lacking.sum(axis=1))[:, None]
        return lacking

    def _check_limits(self, limits: Sequence[float | None], read: Indices, entries: Indices) -> None:
        before = self._old.max_passes if self._old else [None] * self._count
        for name, limit, old, passes in zip(self._names, limits, before, read / np.maximum(1, entries), strict=True):
            if limit and limit < min(old or math.inf, passes):
                raise BadInput(
                    f"The run has made {passes:,.4g} passes over {name} already, so --max-passes cannot be {limit:g}. "
                    "Give a higher limit. To read no more of it, give it no weight."
                )

    def _check_room(self, budget: Budget, targets: Table, room: Indices, read: Indices, entries: Indices) -> None:
        for number in np.flatnonzero(targets.any(axis=0)):
            name, mean, limit = self._names[number], self._sizes.means[number], budget.max_passes[number]
            if not (mean and entries[number]):
                raise BadInput(f"{name} has no {budget.unit} left to give, but it has a weight. Widen the selection.")
            if (wanted := targets[:, number].sum() / mean) < room[number] + 0.5:
                continue
            fitting = [
                f"{name}={_fitting_weight(phase, number, row, room[number] / wanted)} in the phase from {phase.start:,}"
                for phase, row in zip(budget.phases, targets, strict=True)
                if row[number]
            ]
            is_alone = (np.count_nonzero(targets[targets[:, number] > 0], axis=1) == 1).any()
            shorter = f"It can give only {int(room[number] * mean):,} more {budget.unit}, so shorten its phases"
            advice = shorter if is_alone else f"Beside the other weights as they are, {' and '.join(fitting)} would fit"
            if (most := room @ self._sizes.means) < targets.sum():
                advice = f"No weights fit more than {self._reached() + int(most):,} {budget.unit}, so shorten the run"
            raise BadInput(
                f"The run would make {(read[number] + wanted) / entries[number]:,.4g} passes over {name}, but "
                f"--max-passes allows {limit:g}. {advice}, or else raise the limit."
            )


def _unread(
    stop: StoppedRun, sizes: SampleSizes, measurer: Measurer, known: Quotas | None = None
) -> tuple[Table, Table]:
    """Samples and amounts. The partitions need not stand in one phase. Those that are not begun may be `known`."""
    order, epoch, (given, passed), rest = stop.order, stop.state.epoch, stop.progress, stop.manifest.rest
    left = rest.quotas if rest and stop.state.carryover else stop.manifest.quotas
    assert left
    (streams, firsts), (starts, stops) = order.streams(range(len(given)), epoch), spans(order, epoch, left)
    starts = streams.timetable.draws_before(firsts + given)[:, None].clip(starts, stops)
    samples = (stops - starts).sum(axis=0)
    cells, ids = _passed_over(order, epoch, passed)
    np.add.at(samples, cells, 1)
    amounts, small = samples * sizes.means, small_phases(np.array(left.samples), sizes)
    if known:
        are_whole = (samples == known.samples).all(axis=1)
        amounts[are_whole], small = np.array(known.amounts)[are_whole], small[~are_whole[small]]
    if len(small := small[samples[small].any(axis=1)]):
        amounts[small] = counted(order, epoch, starts[:, small], stops[:, small], measurer)
        np.add.at(amounts, cells, measurer.of(ids) * np.isin(cells[0], small))
    return samples, amounts


def _passed_over(order: LaneOrder, epoch: int, passed: list[Indices]) -> tuple[tuple[Indices, Indices], Indices]:
    """The phase and the dataset of each position that a pool of buckets has yet to read, and its sample."""
    found = [np.zeros((2, 0), np.int64)]
    for partition, positions in enumerate(passed):
        phases = order.phase_ends(partition, epoch).searchsorted(positions, side="right")
        found.append(np.stack([phases, order.ids(partition, epoch, positions)]))
    phases, ids = np.concatenate(found, axis=1)
    return (phases, find_runs(order.holdings.sample_starts[order.holdings.first_shards], ids)[0]), ids


def _fitting_weight(phase: Phase, dataset: int, targets: Table, part: float) -> str:
    """The weight that gives a dataset that part of its target, rounded down."""
    share, others = part * targets[dataset] / targets.sum(), sum(phase.weights) - phase.weights[dataset]
    if not (weight := others * share / (1 - share)):
        return "0"
    digit = 10.0 ** (math.floor(math.log10(weight)) - 2)
    return f"{math.floor(weight / digit) * digit:.3g}"
