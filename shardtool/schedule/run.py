"""A manifest's run at one pace: its steps, their numbers and states, and the samples that each rank has in them."""

import contextlib
import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardtool.core.arguments import Topology, counted
from shardtool.core.errors import Error, UsageError
from shardtool.core.runs import Indices, find_runs, map_by_value, numbers_in_runs, running_totals
from shardtool.documents.codec import fingerprint
from shardtool.documents.history import EarlierPlan, Start
from shardtool.documents.holdings import Holdings
from shardtool.documents.manifest import Manifest
from shardtool.documents.state import LARGEST_BATCH, Pace, Remainder, State
from shardtool.order import Order, PlannedOrder
from shardtool.schedule.draws import DrawnSamples
from shardtool.schedule.orders import order_of, rest_of_epoch, start_of
from shardtool.schedule.ranks import Place
from shardtool.schedule.states import first_state
from shardtool.schedule.steps import EvenSteps, Steps, given_at

if TYPE_CHECKING:
    from shardtool.documents.parts import Parts
    from shardtool.schedule.exclusions import Exclusions


class Step(NamedTuple):
    """All that a worker process needs to read one batch."""

    epoch: int
    consumed: int  # before this step, by all ranks together, if every step since `since` had been full
    carried: bool = False  # in an epoch that was begun under another manifest
    since: int = 0  # the position from which this pace has held
    first_number: int = 0  # of the step that began there


class Misfit(Error):
    """A state that fits the manifest, but not this pace."""


def default_remainder(manifest: Manifest) -> Remainder:
    """A manifest of an earlier release keeps its order, and so its padding."""
    return "even" if manifest.has_lanes else "pad"


def layout_of(manifest: Manifest) -> str:
    """Which partitions share a node, however the nodes are numbered."""
    return fingerprint(sorted(node.partitions for node in manifest.nodes))[:16]


class Run:
    def __init__(
        self,
        manifest: Manifest,
        name: str,
        shuffle: bool,
        world_size: int,
        batch_size: int,
        remainder: Remainder,
        parts: "Parts | None" = None,
        budget: float = 0.0,
    ) -> None:
        """`run_class` gives the right kind. Only `draws` and buckets need the manifest's `parts`."""
        if budget and not (manifest.sql and manifest.sql.length):
            raise UsageError(
                f"A batch budget needs the samples' lengths. Plan {name} again with --length, such as --length "
                "__tokens__."
            )
        batch_size = min(batch_size, LARGEST_BATCH) if manifest.buckets else batch_size
        self.batch_budget = budget
        self.manifest, self._name, self._shuffle, self._parts = manifest, name, shuffle, parts
        self.world_size, self.batch_size, self.remainder = world_size, batch_size, remainder
        self.step_size = world_size * batch_size
        self.ordinary: PlannedOrder = order_of(manifest, shuffle, parts)
        self._steps: dict[tuple[bool, int], Steps] = {}

    @functools.cached_property
    def _rest(self) -> Order:
        return rest_of_epoch(self.manifest, self._parts)

    @functools.cached_property
    def exclusions(self) -> "Exclusions | None":
        if not self.manifest.exclusions:
            return None
        from shardtool.schedule.exclusions import Exclusions

        assert self._parts
        return Exclusions(Holdings(self.manifest), self._parts)

    @functools.cached_property
    def _plan(self) -> EarlierPlan:
        return self.manifest.summary(self._name)

    @functools.cached_property
    def _start(self) -> Start | None:
        start = start_of(self.manifest)
        return start if start and start.shuffle == self._shuffle else None

    @functools.cached_property
    def layout(self) -> str:
        return layout_of(self.manifest)

    def order(self, step: Step) -> Order:
        return self._rest if step.carried else self.ordinary

    def steps(self, step: Step) -> Steps:
        """Those that a step is one of."""
        if (step.carried, step.since) not in self._steps:
            self._steps[step.carried, step.since] = self._new_steps(step)
        return self._steps[step.carried, step.since]

    def _new_steps(self, step: Step) -> Steps:
        epoch = self.manifest.nodes, self.order(step).lengths, self.step_size, step.since
        if self.remainder != "even":
            return Steps(*epoch, drops=self.remainder == "drop")
        steps = EvenSteps(*epoch, self.batch_size)
        # Small batches are better than ending a run that is under way.
        if not (steps.are_not_empty if step.carried or step.since else steps.are_half_full):
            raise self._not_even(step)
        return steps

    def _not_even(self, step: Step) -> UsageError:
        lengths = self.order(step).lengths
        left = lengths - given_at(step.since, lengths, "even")
        epoch = f"The rest of epoch {step.epoch}" if step.carried or step.since else "An epoch"
        if left.sum() < self.world_size:
            cause = f"has only {counted(int(left.sum()), 'sample')} for {self.world_size:,} ranks"
        elif left.min() < left.max():
            cause = f"has partitions of {left.min():,} to {left.max():,} samples"
        else:
            cause = f"has {left.sum():,} samples for {self.world_size:,} ranks"
        return UsageError(
            f"{epoch} of {self._name} {cause}, so with batch_size={self.batch_size} the ranks cannot take equal "
            'steps without repeats, or batches that are empty or under half full. Pass remainder="mask" to mark the '
            'repeats, "pad" to train on them, "drop" to leave samples out, or "keep" to let the steps differ.'
        )

    def _place_of(self, step: Step) -> int:
        """Its place among its `steps`."""
        return (step.consumed - step.since) // self.step_size

    def number(self, step: Step) -> int:
        return step.first_number + self._place_of(step)

    def after(self, step: Step, count: int) -> Step:
        return Step(step.epoch, step.consumed + count * self.step_size, step.carried, step.since, step.first_number)

    def steps_left(self, step: Step, place: Place | None = None) -> int:
        """With "keep", the rank at `place` may run out before the others."""
        steps, done = self.steps(step), self._place_of(step)
        if self.remainder != "keep" or place is None:
            return max(0, steps.count - done)
        partitions, positions, _ = self._positions(place, step, 1, 1)
        each_step = self.step_size // len(self.manifest.partitions)
        return max(0, int((-((positions - self.order(step).lengths[partitions]) // each_step)).max()))

    def length(self, here: Step, place: Place | None = None) -> int:
        """An epoch's steps. With a budget, those before `here` or the latest change count as they were taken."""
        if not self.manifest.budget:
            return self.steps_left(Step(0, 0), place)
        with contextlib.suppress(Misfit):  # Then only a reader that begins afresh can have this pace.
            if here == Step(here.epoch, 0) and (first := self.first_step()).epoch == here.epoch:
                here = first
        return self.number(here) + self.steps_left(here, place)

    def given(self, step: Step) -> Indices:
        """How many samples each partition has given before a step."""
        return self.steps(step).all_given(self._place_of(step))

    def _positions(self, place: Place, first: Step, count: int, stride: int) -> tuple[Indices, Indices, Indices]:
        """The partition of each of a rank's samples, its position in that partition's order, and each step's size."""
        partitions, steps = np.array(self.manifest.nodes[place.node].partitions), self.steps(first)
        numbers = self._place_of(first) + np.arange(count) * stride
        given = steps.given(place.node, np.concatenate([numbers, numbers + 1]))
        before, sizes = given[:count], given[count:] - given[:count]
        low, high = steps.rank_cuts(sizes, place.ranks_per_node, place.local_rank + np.arange(2)).T
        if len(partitions) == 1:
            positions = numbers_in_runs(before[:, 0] + low, high - low)
            return np.full_like(positions, partitions[0]), positions, high - low
        wanted = numbers_in_runs(running_totals(sizes.sum(axis=1))[:-1] + low, high - low)
        cells, places = find_runs(running_totals(sizes.ravel()), wanted)
        return partitions[cells % len(partitions)], before.ravel()[cells] + places, high - low

    def partitions_of(self, place: Place, step: Step) -> list[int]:
        """Those that a rank may draw from, in a step and the later ones of its epoch."""
        partitions = self.manifest.nodes[place.node].partitions
        share, extra = divmod(len(partitions), place.ranks_per_node)
        if extra or self.steps(step).depend_on_nodes:
            return partitions
        return partitions[place.local_rank * share : (place.local_rank + 1) * share]

    def _drawn(self, place: Place, first: Step, count: int, stride: int) -> DrawnSamples:
        (partitions, positions, sizes), order = self._positions(place, first, count, stride), self.order(first)
        ids = map_by_value(partitions, lambda partition, some: order.ids(partition, first.epoch, positions[some]))
        return DrawnSamples(ids, positions >= order.lengths[partitions], partitions, positions, running_totals(sizes))

    def draws(self, place: Place, first: Step, count: int, stride: int = 1) -> DrawnSamples:
        """For `count` steps that lie `stride` apart."""
        draws = self._drawn(place, first, count, stride)
        if self.remainder == "keep" and draws.padding.any():
            draws = draws.only(~draws.padding)
        if self.exclusions:
            remainder = "even" if self.batch_budget and self.remainder == "mask" else self.remainder
            return self.exclusions.left_of(draws, [self.order(first), self.ordinary], first.epoch, remainder)
        return draws

    def places(self) -> list[Place]:
        """Those of all ranks."""
        places: list[Place] = []
        for number, node in enumerate(self.manifest.nodes):
            ranks, first = len(node.partitions) * self.world_size // len(self.manifest.partitions), len(places)
            places += [Place(number, rank, ranks, self.world_size, first + rank) for rank in range(ranks)]
        return places

    @property
    def knows_batch_sizes(self) -> bool:
        """A rank cannot tell what is excluded from the others' batches."""
        are_shortened = any(each.excluded and each.excluded.samples for each in self.manifest.datasets)
        return self.remainder == "mask" or not are_shortened

    @property
    def given_batch_size(self) -> int | None:
        """A budget may have none."""
        return None if self.batch_budget and self.batch_size == LARGEST_BATCH else self.batch_size

    @property
    def usual_batch_size(self) -> int:
        return self.batch_size

    def batch_sizes(self, step: Step) -> list[int]:
        """Those of all ranks, padding included."""
        steps, numbers, sizes = self.steps(step), self._place_of(step) + np.arange(2), []
        for node, ranks in {each.node: each.ranks_per_node for each in self.places()}.items():
            cuts = steps.rank_cuts(np.diff(steps.given(node, numbers), axis=0), ranks, np.arange(ranks + 1))
            sizes += np.diff(cuts[0]).tolist()
        return sizes

    def state_at(self, step: Step) -> State:
        steps, done, plan = self.steps(step), self._place_of(step), self._plan
        consumed, is_bound = steps.position(done)
        pace = Pace(
            step=self.number(step),
            batch_size=self.batch_size,
            global_batch_size=self.step_size,
            remainder=self.remainder,
            since=step.since,
            steps_since=done,
            layout=self.layout if steps.depend_on_nodes else "",
            is_bound=is_bound,
            batch_budget=self.batch_budget,
        )
        return State(
            data=plan.data,
            plan=plan.plan,
            shuffle=self._shuffle,
            epoch=step.epoch,
            consumed=consumed,
            pace=pace,
            carryover=plan.carryover if step.carried else None,
        )

    def resume(self, state: State) -> Step:
        """The step that follows a state of this manifest. Raises Misfit if no step at this pace begins there."""
        pace, carried, consumed = state.pace, state.carryover is not None, state.consumed
        if pace:
            number = pace.step
            same = Step(state.epoch, pace.since, carried, pace.since, number - pace.steps_since)
            if self._has_pace(pace, same) and self.steps(same).position(pace.steps_since)[0] == consumed:
                return self.after(same, pace.steps_since)
        else:
            earlier = self._start.rank_samples if carried and self._start else 0
            number = -(-earlier // self.batch_size) + consumed // self.step_size
        step = Step(state.epoch, consumed, carried, consumed, number)
        lengths, remainder = self.order(step).lengths, pace.remainder if pace else "pad"
        if consumed >= len(lengths) * int(lengths.max()) and not (pace and pace.is_bound):
            return step
        if pace and pace.is_bound and self.manifest.buckets:
            raise Misfit("The state was saved within an epoch, with another batch_size, batch_budget or remainder.")
        if pace and state.is_bound(len(lengths)):
            raise Misfit(
                f"The state was saved with batch size {pace.batch_size}, a global batch of {pace.global_batch_size} "
                f'and remainder="{remainder}", at a step where the {len(lengths)} partitions had not given equal '
                "parts. So it loads only under the same settings and topology."
            )
        if (given_at(consumed, lengths, remainder) != given_at(consumed, lengths, self.remainder)).any():
            raise Misfit(f'The state was saved with remainder="{remainder}", which paces uneven partitions otherwise.')
        return step

    def _has_pace(self, pace: Pace, step: Step) -> bool:
        is_alike = (pace.global_batch_size, pace.remainder == "even") == (self.step_size, self.remainder == "even")
        is_alike &= pace.batch_budget == self.batch_budget
        if pace.layout:
            return is_alike and (pace.layout, pace.batch_size) == (self.layout, self.batch_size)
        return is_alike and not self.steps(step).depend_on_nodes

    def first_step(self) -> Step:
        """Where the run entered this manifest. It is step 0 of epoch 0 if its only change has moved no step."""
        if (start := self._start) is None:
            return Step(0, 0)
        step = self.resume(first_state(self._plan, start))
        is_moved = start.plan or self.manifest.lineage or step.carried or step.since or step.first_number
        return Step(0, 0) if not is_moved and start.pace and self._has_pace(start.pace, step) else step

    def find(self, epoch: int, number: int, here: Step | None = None) -> Step:
        """The run's step with that number. A reader that is `here` may have changed its pace with no change of plan."""
        start = self._start
        # Without a lineage, states from before the change load too.
        entered = start.consumed if start and start.epoch == epoch and self.manifest.lineage else 0
        if here and here.epoch == epoch and here.since > entered and number >= here.first_number:
            first = here._replace(consumed=here.since)
        else:
            first = Step(epoch, 0) if start and epoch > start.epoch else self.first_step()
        if (epoch, number) < (first.epoch, self.number(first)):
            raise UsageError(
                f"{self._name} carries its run on from step {self.number(first):,} of epoch {first.epoch}, and step "
                f"{number:,} of epoch {epoch} belongs to an earlier plan. To list its samples, run: shardtool inspect "
                f"{self._name} --epoch {epoch} --step {number}"
                + f" --batch-size {self.batch_size}" * bool(self.given_batch_size)
                + f" --batch-budget {self.batch_budget:.17g}" * bool(self.batch_budget)
            )
        first = first if epoch == first.epoch else Step(epoch, 0)
        if number >= (count := self.number(first) + self.steps_left(first)):
            raise UsageError(f"There is no step {number}: epoch {epoch} has {counted(count, 'step')}, counted from 0.")
        return self.after(first, number - self.number(first))

    def check_fit(self) -> None:
        """Refuse ranks and batches that would part data from the rank that it is tied to, or leave no step."""
        manifest, name, remainder = self.manifest, self._name, self.remainder
        plan, partitions = manifest.topology, len(manifest.partitions)
        actual = Topology(tuple(ranks * self.world_size // plan.world_size for ranks in plan.ranks))
        if actual != plan and manifest.is_assigned:
            raise Error(
                f"{name} was planned for {plan.flags}, and --rank-by ties its data to those ranks. Launch as planned."
            )
        if actual != plan and (manifest.pins or remainder == "keep"):
            cause = "its pins" if manifest.pins else 'remainder="keep"'
            raise Error(
                f"{name} was planned for {plan.flags}, and {cause} ties data to those ranks. Launch as planned, "
                f"or run: shardtool plan --from {name} -o new-manifest.json {actual.flags}"
            )
        if remainder == "keep" and self.step_size % partitions:
            raise UsageError(
                f'remainder="keep" needs a global batch size that is a multiple of the {partitions} partitions of '
                f"{name}. Change batch_size, or plan the dataset afresh for {actual.flags}."
            )
        if not self.steps(Step(0, 0)).count:
            per_rank = partitions * int(self.ordinary.lengths.min()) // self.world_size
            raise UsageError(
                f'With remainder="drop" every epoch would be empty: {name} has only {per_rank:,} samples for each '
                f'rank, and batch_size is {self.batch_size:,}. Lower batch_size, or use remainder="pad" or "mask".'
            )
