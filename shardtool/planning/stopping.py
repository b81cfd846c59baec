"""Where a run has stopped, from the state that was given to --resume."""

import functools
from dataclasses import dataclass

import msgspec
import numpy as np

from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.documents.history import Start
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest
from shardtool.documents.parts import Parts
from shardtool.documents.state import State
from shardtool.order.epochs import LaneOrder
from shardtool.order.standing import Standing, lanes_standing
from shardtool.partitioning.ancestry import Ancestry, changes_in
from shardtool.planning.carrying import is_reselected
from shardtool.planning.passed_over import EntryOrder, with_unread
from shardtool.planning.renumbering import before_growth
from shardtool.schedule.bucketed import BucketRun
from shardtool.schedule.orders import order_of, rest_of_epoch, start_of
from shardtool.schedule.run import Run, Step, layout_of
from shardtool.schedule.runs import run_at
from shardtool.schedule.states import carried_into, first_state
from shardtool.schedule.steps import given_at


@dataclass(frozen=True)
class StoppedRun:
    given: State
    manifest: Manifest  # that it was reading: the one given to --from, or an earlier plan of that
    parts: Parts
    state: State  # as a reader of that manifest holds it, after any steps that are skipped
    skipped: int = 0  # since `given`, in all
    is_moved: bool = False  # This command skips them.

    @classmethod
    def find(cls, given: State, name: str, old: Manifest, ancestry: Ancestry, skip: int) -> "StoppedRun":
        def gone(number: int) -> BadInput:
            plan = ancestry.plans[number].manifest if number in ancestry.plans else "a manifest"
            return BadInput(f"{name} belongs to {plan}, an earlier plan of {ancestry.url} that is gone. Restore it.")

        used, difference = old, _misfit(given, old)
        if difference:
            numbers = [number for number, plan in sorted(ancestry.plans.items()) if plan.could_have_saved(given)]
            # A plan that has skipped steps after this state comes first, or going back would meet them again.
            skipping = [
                n + 1 for n, plan in sorted(ancestry.plans.items()) if plan.skipped and plan.state == given.identity
            ]
            plans = map(ancestry.manifest, reversed(numbers + skipping))
            found = (each for each in plans if each and not _misfit(given, each))
            if earlier := next(found, None):
                used = earlier
            elif numbers:
                raise gone(numbers[-1])
            else:
                raise BadInput(
                    f"{name} was saved with {difference} than the manifest given to --from has. Name the manifest "
                    "that the run was using."
                )
        start = start_of(used)
        state = carried_into(used.summary(""), start, given)
        if not state.fits_a_step(len(used.partitions)):
            raise BadInput(f"{name} is damaged: its position fits no step. Pass what state_dict() returned.")
        skipped = start.skipped if start and start.given == given.identity else 0
        if skip in (0, skipped):
            return cls(given, used, ancestry.parts, state, skipped)
        # The steps are those that followed the state in its own plan, whatever it has been given to since.
        while used.start and used.start.given == given.identity:
            if (earlier := ancestry.manifest(used.start.plan)) is None:
                raise gone(used.start.plan)
            used = earlier
        state = carried_into(used.summary(""), start_of(used), given)
        return cls(
            given, used, ancestry.parts, _after_steps(used, state, name, skip, ancestry.parts), skip, is_moved=True
        )

    @classmethod
    def at_start(cls, manifest: Manifest, parts: Parts) -> "StoppedRun":
        """The latest position that a manifest knows of."""
        start = manifest.start or Start(given="", plan=0, stopped_epoch=0, shuffle=True, epoch=0)
        state = first_state(manifest.summary(""), start)
        return cls(state, manifest, parts, state)

    def in_force(self, ancestry: Ancestry) -> Manifest:
        """Of the plans that have this order, and may differ in exclusions, the one that the run was in at this step."""
        plan = self.manifest
        while plan.start and (self.state.epoch, self.state.consumed) < (plan.start.epoch, plan.start.consumed):
            earlier = ancestry.manifest(plan.start.plan)
            if earlier is None or _misfit(self.state, earlier):
                break
            plan = earlier
        return plan

    @property
    def is_bound(self) -> bool:
        return self.state.is_bound(len(self.manifest.partitions))

    @property
    def is_before_start(self) -> bool:
        """Whether the run goes back to before it entered the manifest, which then takes those steps too."""
        start = self.manifest.start
        return bool(start and (self.state.epoch, self.state.consumed) < (start.epoch, start.consumed))

    @functools.cached_property
    def _lengths(self) -> Indices:
        manifest, state = self.manifest, self.state
        return (rest_of_epoch(manifest) if state.carryover else order_of(manifest, state.shuffle)).lengths

    @functools.cached_property
    def progress(self) -> tuple[Indices, list[Indices]]:
        """How far each partition has come in the epoch. With buckets, it has passed over some positions so far."""
        state = self.state
        if not self.is_bound:
            return given_at(state.consumed, self._lengths, state.pace.remainder if state.pace else "pad"), []
        run = _run_of(self.manifest, state, "", self.parts)
        step = run.resume(state)
        if not isinstance(run, BucketRun):
            return run.given(step), []
        given, passed = zip(*(run.progress(each, step) for each in range(len(self._lengths))), strict=True)
        return np.array(given), list(passed)

    @functools.cached_property
    def order(self) -> LaneOrder:
        return LaneOrder(Holdings(self.manifest), self.state.shuffle, self.parts, is_rest=bool(self.state.carryover))

    @functools.cached_property
    def _in_lanes(self) -> Standing:
        holdings, shuffle, is_rest = self.order.holdings, self.state.shuffle, bool(self.state.carryover)
        given, passed = self.progress
        standing = lanes_standing(self.order, self.state.epoch, given)
        if not passed:
            return standing
        order = EntryOrder(holdings, shuffle, self.parts, is_rest=is_rest)
        return with_unread(standing, order, self.state.epoch, passed, self.manifest.seed if shuffle else None)

    @functools.cached_property
    def read(self) -> list[int]:
        """From each dataset, in the whole run."""
        if self.manifest.has_lanes:
            return self._in_lanes.read
        from shardtool.legacy.orders.standing import standing_of

        return standing_of(self.manifest, self.state, self.progress[0].tolist()).read

    def standing(self, new: Manifest) -> Standing:
        if self.manifest.has_lanes:
            return self._in_lanes
        from shardtool.legacy.orders.standing import as_lanes, standing_of

        old = standing_of(self.manifest, self.state, self.progress[0].tolist())
        alike = self.manifest if is_reselected(self.manifest, new) else before_growth(new, self.manifest)
        return as_lanes(self.manifest, old, Holdings(alike).lane_edges)

    def start(self, *, keeps_position: bool) -> Start:
        """The same position in the next plan, or else the beginning of its `rest`."""
        state, pace, earlier = self.state, self.state.pace, start_of(self.manifest)
        rank_samples = earlier.rank_samples if earlier and state.carryover else 0
        if pace and not keeps_position:
            pace = msgspec.structs.replace(pace, since=0, steps_since=0, layout="", is_bound=False)
        elif not pace and not keeps_position:
            rank_samples += state.consumed // self.manifest.topology.world_size
        # A state that was given before stands for a position in `manifest` that no step has led to.
        stopped = carried_into(self.manifest.summary(""), earlier, self.given)
        return Start(
            given=self.given.identity,
            plan=changes_in(self.manifest),
            stopped_epoch=stopped.epoch,
            stopped_pace=stopped.pace,
            skipped=self.skipped,
            shuffle=state.shuffle,
            epoch=state.epoch,
            consumed=state.consumed if keeps_position else 0,
            pace=pace,
            is_carried=bool(state.carryover) or not keeps_position,
            rank_samples=rank_samples,
        )


def _misfit(state: State, manifest: Manifest) -> str | None:
    """How the manifest that the state was saved with differs from this one."""
    plan = manifest.summary("")
    state = carried_into(plan, start_of(manifest), state)
    layout = state.pace.layout if state.pace and state.is_bound(len(manifest.partitions)) else ""
    checks = (
        (state.data == plan.data, "other data, weights, windows or selections"),
        (state.plan == plan.plan, "other partitions or another seed"),
        (state.carryover in (None, plan.carryover), "another interrupted epoch"),
        (layout in ("", layout_of(manifest)), "other nodes"),
    )
    return next((difference for fits, difference in checks if not fits), None)


def _run_of(manifest: Manifest, state: State, name: str, parts: Parts) -> Run:
    if (pace := state.pace) is None:
        raise BadInput(
            f"{name} does not record its batch size, which --skip-steps needs. Load it into a Reader, take a step or "
            "call reader.seek(epoch, step), and save that reader's state."
        )
    return run_at(pace, manifest, "the manifest", state.shuffle, parts)


def _after_steps(manifest: Manifest, state: State, name: str, count: int, parts: Parts) -> State:
    """The state after so many more steps. They get no numbers, so that the numbers stay those of the trainer."""
    run = _run_of(manifest, state, name, parts)
    step = run.resume(state)
    number = run.number(step)
    if count > (left := run.steps_left(step)) and manifest.budget:
        count = left
    elif count > left:
        epochs, within = divmod(count - left - 1, run.steps_left(Step(0, 0)))
        step, count, number = Step(state.epoch + 1 + epochs, 0), within + 1, 0
    step = run.after(step, count)
    return run.state_at(step._replace(first_number=step.first_number + number - run.number(step)))
