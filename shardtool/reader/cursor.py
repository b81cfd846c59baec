"""Where a reader is in its run, and the rules for saving and restoring that."""

import copy
from typing import Any

import msgspec

from shardtool.core.arguments import whole_number
from shardtool.core.errors import Error
from shardtool.documents.history import numbered
from shardtool.documents.manifest import Manifest
from shardtool.documents.state import State
from shardtool.schedule.orders import start_of
from shardtool.schedule.run import Misfit, Run, Step
from shardtool.schedule.states import carried_into, parse_state


class Cursor:
    def __init__(self, manifest: Manifest, name: str, shuffle: bool) -> None:
        self._manifest = manifest
        self._name = name
        self._plan = manifest.summary(name)
        self._start = start_of(manifest)
        self._first = State(data=self._plan.data, plan=self._plan.plan, shuffle=shuffle, epoch=0, consumed=0)
        # Few steps are saved, so a step's state is worked out only when it is asked for.
        self._position: State | tuple[Run, Step] = self._first
        self.loaded = False  # the next iteration carries on from `state`
        self._epoch_is_set = False  # and may not move on to the next epoch
        self.finished = False
        self.was_positioned = False  # by `set_epoch`, `seek` or `load`, since the last iteration began
        self.moves = 0  # It counts those calls and the iterations, and so tells whether a copy is out of date.
        self._iteration = 0
        self._retired = 0  # iterations up to this one began before the last load, and no longer count

    @property
    def state(self) -> State:
        position = self._position
        return position if isinstance(position, State) else position[0].state_at(position[1])

    @property
    def epoch(self) -> int:
        position = self._position
        return position.epoch if isinstance(position, State) else position[1].epoch

    def step(self, run: Run) -> Step:
        """The step that follows the position."""
        try:
            return run.resume(self.state)
        except Misfit as error:
            raise self._misfit(str(error)) from None

    def copy(self) -> "Cursor":
        return copy.copy(self)

    def next_state(self) -> dict[str, Any]:
        """A state that, once loaded, starts an iteration where this cursor's next one would start."""
        is_kept = self.loaded or (self.finished and not self._manifest.budget)
        return (self.state if is_kept else self._rewound(self.epoch + self.finished)).to_dict()

    def _rewound(self, epoch: int) -> State:
        return msgspec.structs.replace(self._first, epoch=epoch)

    def _rewind(self, epoch: int) -> None:
        self._position = self._rewound(epoch)
        self.loaded = self.finished = False

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("The epoch", epoch, least=0)
        # Frameworks call this after restoring, so it must not undo the restore.
        if not (self.loaded and epoch == self.epoch):
            self._rewind(epoch)
        self._epoch_is_set = self.was_positioned = True
        self.moves += 1

    def load(self, fields: Any) -> None:
        state, name = carried_into(self._plan, self._start, parse_state(fields)), self._name
        if state.shuffle != self._first.shuffle:
            raise Error(f"The state was saved with shuffle={state.shuffle}. Give the Reader the same.")
        if not self._plan.could_have_saved(state):
            go_back = f"save it as state.json and run: shardtool plan --from {name} -o {name} --resume state.json"
            for number, earlier in reversed(numbered(self._manifest.history).items()):
                if earlier.could_have_saved(state):
                    raise Error(
                        f"The state is from before change {number + 1} of {name}, and belongs to {earlier.manifest}. "
                        f"To go back to it, {go_back}"
                    )
            if any(earlier.omitted for earlier in self._manifest.history):
                raise Error(f"The state was not saved with {name}. If it is from before one of its changes, {go_back}")
            if state.data != self._first.data:
                raise Error(
                    f"The state was saved with other data, weights or windows than {name} has. "
                    "Use the manifest it was saved with, or start without it."
                )
            raise self._misfit(f"The state was saved with other partitions or another seed than {name} has.")
        if not state.fits_a_step(len(self._manifest.partitions)):
            raise Error("The state is damaged: its position fits no step. Pass what state_dict() returned.")
        self.move_to(state)

    def move_to(self, state: State) -> None:
        self._position, self.loaded, self._epoch_is_set = state, True, False
        self.was_positioned, self._retired = True, self._iteration
        self.moves += 1

    def _misfit(self, cause: str) -> Error:
        return Error(
            f"{cause} Save it as state.json and run: shardtool plan --from OLD_MANIFEST -o new-manifest.json "
            f"{self._manifest.topology.flags} --resume state.json"
        )

    def start(self, run: Run) -> Step:
        """Where the next iteration begins. A run with a budget that is loaded at its end stays there."""
        if self.loaded and (run.steps_left(step := self.step(run)) or self._epoch_is_set or self._manifest.budget):
            return step
        return Step(self.epoch + (self.loaded or self.finished), 0)

    def begin(self, start: Step) -> int:
        """Returns a token for `advance`."""
        if not (self.loaded and start.epoch == self.epoch):
            self._rewind(start.epoch)
        self.finished = self.loaded = self.was_positioned = False
        self._iteration += 1
        self.moves += 1
        return self._iteration

    def advance(self, iteration: int, run: Run, to: Step | None, finished: bool) -> None:
        """Called before a batch is yielded, because frameworks stop at `len` and never resume the generator."""
        if iteration > self._retired:
            self._position, self.finished = (run, to) if to else self._position, finished
