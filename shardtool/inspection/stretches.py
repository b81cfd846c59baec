"""A run's steps through all its changes, as stretches that each have one plan and one pace."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shardtool.core.arguments import counted
from shardtool.core.errors import BadInput, UsageError
from shardtool.documents.history import Start
from shardtool.documents.manifest import Manifest
from shardtool.documents.state import LARGEST_BATCH, Remainder
from shardtool.partitioning.ancestry import Ancestry, changes_in
from shardtool.schedule.orders import start_of
from shardtool.schedule.run import Misfit, Run, Step, default_remainder
from shardtool.schedule.runs import run_at, run_class
from shardtool.storage import Storage

_EVERY_STEP = range(2**63 - 1)


class Stretch(NamedTuple):
    run: Run
    first: Step
    numbers: range  # of its steps


@dataclass(frozen=True)
class Timeline:
    manifest: Manifest  # the run's latest
    ancestry: Ancestry
    batch_size: int | None  # These two hold wherever no change has recorded others.
    batch_budget: float | None = None

    @classmethod
    def of(
        cls, manifest: Manifest, url: str, storage: Storage, batch_size: int | None, budget: float | None = None
    ) -> "Timeline":
        return cls(manifest, Ancestry.of(manifest.history, url, storage), batch_size, budget)

    @property
    def suits_default(self) -> bool:
        """Whether a Reader on the planned ranks needs no `remainder` argument."""
        try:
            self._run(self.manifest, default_remainder(self.manifest)).check_fit()
        except UsageError:
            return False
        return True

    def planned_run(self, manifest: Manifest) -> Run:
        """As the run went before its latest change, or else as a default Reader on the planned ranks goes.

        Where that Reader would be refused, the user has to pad or mask.
        """
        start = start_of(manifest)
        run = self._run(manifest, start.pace.remainder if start and start.pace else default_remainder(manifest))
        try:
            run.check_fit()
            with contextlib.suppress(Misfit):  # Only that epoch's steps need the batch size that it was begun with.
                run.steps_left(run.first_step())  # What a change has left of it may be too little to share evenly.
        except UsageError:
            return self._run(manifest, "pad")
        return run

    def _run(self, manifest: Manifest, remainder: Remainder) -> Run:
        start, pace = start_of(manifest), (manifest.topology.world_size, self.batch_size or LARGEST_BATCH, remainder)
        # An earlier plan may have had no lengths.
        budget = (
            (self.batch_budget or 0.0) if manifest is self.manifest or (manifest.sql and manifest.sql.length) else 0.0
        )
        return run_class(manifest)(
            manifest, str(self.ancestry.url), not start or start.shuffle, *pace, self.ancestry.parts, budget
        )

    def step(self, epoch: int, number: int) -> Stretch:
        if found := next(self.stretches(epoch, range(number, number + 1)), None):
            return found
        last = next(self.stretches(epoch), None)
        if last is None or last.run.steps_left(last.first) > len(last.numbers):
            raise UsageError(f"The run has no step {number:,} of epoch {epoch}, since --skip-steps has passed over it.")
        count = counted(last.numbers.stop, "step")
        raise UsageError(f"There is no step {number}: epoch {epoch} has {count}, counted from 0.")

    def stretches(self, epoch: int, wanted: range = _EVERY_STEP) -> Iterator[Stretch]:
        """Those that hold the wanted steps of an epoch, the latest first. Earlier plans are loaded only if needed."""
        manifest, successor = self.manifest, None
        while True:
            planned, start = self.planned_run(manifest), start_of(manifest)
            entered = _in_epoch(epoch, start.epoch, _first_number(planned, start)) if start else 0
            yield from self._of_plan(planned, successor, epoch, range(max(wanted.start, entered), wanted.stop))
            if not (start and (wanted := range(wanted.start, min(wanted.stop, entered)))):
                return
            manifest, successor = self._before(manifest, start, f"Step {wanted.start:,} of epoch {epoch}"), start

    def _before(self, manifest: Manifest, start: Start, asked: str) -> Manifest:
        # The first releases did not record the plan before a change.
        plan = self.ancestry.plans.get(start.plan) if start.plan < changes_in(manifest) else None
        if plan is None or (earlier := self.ancestry.manifest(start.plan)) is None:
            name = plan.manifest if plan else "a manifest"
            raise BadInput(f"{asked} belongs to {name}, an earlier plan that is gone. Restore it.")
        return earlier

    def _of_plan(self, run: Run, successor: Start | None, epoch: int, wanted: range) -> Iterator[Stretch]:
        """`successor` is the start of the next plan, which has recorded the pace at which this one was left."""
        start = start_of(run.manifest)
        if successor and (pace := successor.stopped_pace):
            paced = run_at(pace, run.manifest, str(self.ancestry.url), successor.shuffle, self.ancestry.parts)
            wanted = range(wanted.start, min(wanted.stop, _in_epoch(epoch, successor.stopped_epoch, pace.step)))
            if epoch == successor.stopped_epoch:
                first = pace.step - pace.steps_since
                is_carried = start is not None and start.is_carried and start.epoch == epoch
                yield from _within(paced, Step(epoch, pace.since, is_carried, pace.since, first), wanted)
                # Before that the reader had other settings, which no plan has recorded.
                wanted = range(wanted.start, min(wanted.stop, first))
            else:
                run = paced
        if wanted and not (self.batch_size or run.batch_budget) and run.batch_size == LARGEST_BATCH:
            raise UsageError(
                f"Step {wanted.start:,} of epoch {epoch} belongs to an earlier plan that had no lengths, and its batch "
                "size is not recorded. Give that with --batch-size."
            )
        if wanted:
            entered = run.first_step() if start and start.epoch == epoch else None
            yield from _within(run, entered if entered and entered.epoch == epoch else Step(epoch, 0), wanted)


def _within(run: Run, first: Step, wanted: range) -> Iterator[Stretch]:
    """The wanted steps from `first` to the end of its epoch, if there are any."""
    number = run.number(first)
    if wanted and (numbers := range(max(wanted.start, number), min(wanted.stop, number + run.steps_left(first)))):
        yield Stretch(run, run.after(first, numbers.start - number), numbers)


def _in_epoch(epoch: int, own_epoch: int, number: int) -> int:
    """How many of an epoch's step numbers lie before a step of any epoch."""
    return number if epoch == own_epoch else _EVERY_STEP.stop * (epoch < own_epoch)


def _first_number(run: Run, start: Start) -> int:
    return start.pace.step if start.pace else run.number(run.first_step())
