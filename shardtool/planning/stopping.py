"""Where a run has stopped, from the state that was given to --resume."""

import functools
from dataclasses import dataclass

import msgspec

from shardtool.core.errors import BadInput
from shardtool.core.runs import Indices
from shardtool.documents.history import Start
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest
from shardtool.documents.state import State
from shardtool.order.epochs import LaneOrder
from shardtool.order.standing import Standing, lanes_standing
from shardtool.partitioning.ancestry import Ancestry, changes_in
from shardtool.schedule.orders import order_of, rest_of_epoch, start_of
from shardtool.schedule.run import Run, Step, layout_of
from shardtool.schedule.states import carried_into
from shardtool.schedule.steps import given_at


@dataclass(frozen=True)
class StoppedRun:
    given: State
    manifest: Manifest  # that it was reading: the one given to --from, or an earlier plan of that
    state: State  # as a reader of that manifest holds it, after any steps that are skipped
    skipped: int = 0  # since `given`, in all
    is_moved: bool = False  # This command skips them.
    has_skip: bool = False  # It does, or an earlier run of it did.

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
            return cls(given, used, state, skipped, has_skip=skip > 0)
        # The steps are those that followed the state in its own plan, whatever it has been given to since.
        while used.start and used.start.given == given.identity:
            if (earlier := ancestry.manifest(used.start.plan)) is None:
                raise gone(used.start.plan)
            used = earlier
        state = carried_into(used.summary(""), start_of(used), given)
        return cls(given, used, _after_steps(used, state, name, skip), skip, is_moved=True, has_skip=True)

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
    def _given(self) -> Indices:
        """How many samples each partition has given in the epoch."""
        state = self.state
        if not self.is_bound:
            return given_at(state.consumed, self._lengths, state.pace.remainder if state.pace else "pad")
        run = _run_of(self.manifest, state, "")
        return run.given(run.resume(state))

    @property
    def left_in_epoch(self) -> int:
        return int((self._lengths - self._given).sum())

    @functools.cached_property
    def _in_lanes(self) -> Standing:
        order = LaneOrder(Holdings(self.manifest), self.state.shuffle, is_rest=bool(self.state.carryover))
        return lanes_standing(order, self.state.epoch, self._given)

    @functools.cached_property
    def read(self) -> list[int]:
        """From each dataset, in the whole run."""
        if self.manifest.has_lanes:
            return self._in_lanes.read
        from shardtool.legacy.orders.standing import standing_of

        return standing_of(self.manifest, self.state, self._given.tolist()).read

    def standing(self, new: Manifest) -> Standing:
        if self.manifest.has_lanes:
            return self._in_lanes
        from shardtool.legacy.orders.standing import as_lanes, standing_of

        old = standing_of(self.manifest, self.state, self._given.tolist())
        return as_lanes(self.manifest, old, Holdings(new).lane_edges)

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
        (state.data == plan.data, "other data, weights or windows"),
        (state.plan == plan.plan, "other partitions or another seed"),
        (state.carryover in (None, plan.carryover), "another interrupted epoch"),
        (layout in ("", layout_of(manifest)), "other nodes"),
    )
    return next((difference for fits, difference in checks if not fits), None)


def _run_of(manifest: Manifest, state: State, name: str) -> Run:
    if (pace := state.pace) is None:
        raise BadInput(
            f"{name} does not record its batch size, which --skip-steps needs. Load it into a Reader, take a step or "
            "call reader.seek(epoch, step), and save that reader's state."
        )
    ranks = pace.global_batch_size // pace.batch_size
    return Run(manifest, "the manifest", state.shuffle, ranks, pace.batch_size, pace.remainder)


def _after_steps(manifest: Manifest, state: State, name: str, count: int) -> State:
    """The state after so many more steps. They get no numbers, so that the numbers stay those of the trainer."""
    run = _run_of(manifest, state, name)
    step = run.resume(state)
    number = run.number(step)
    if count > (left := run.steps_left(step)):
        epochs, within = divmod(count - left - 1, run.steps_left(Step(0, 0)))
        step, count, number = Step(state.epoch + 1 + epochs, 0), within + 1, 0
    step = run.after(step, count)
    return run.state_at(step._replace(first_number=step.first_number + number - run.number(step)))
