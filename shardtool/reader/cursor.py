"""Where a reader is in its run, and the rules for saving and restoring that."""

import copy
from typing import Any, NamedTuple

import msgspec

from shardtool.core.arguments import whole_number
from shardtool.core.errors import Error
from shardtool.documents.manifest import Manifest
from shardtool.documents.state import BatchGeometry, State
from shardtool.schedule.states import carried_into, parse_state


class Step(NamedTuple):
    """All that a worker process needs to read one batch."""

    epoch: int
    consumed: int  # before this step, by all ranks together
    carried: bool = False  # in an epoch that was begun under another manifest


class Cursor:
    def __init__(self, manifest: Manifest, name: str, shuffle: bool) -> None:
        self._manifest = manifest
        self._name = name
        self._plan = manifest.summary(name)
        self.state = State(data=self._plan.data, plan=self._plan.plan, shuffle=shuffle, epoch=0, consumed=0)
        self.loaded = False  # the next iteration carries on from `state`
        self._epoch_is_set = False  # and may not move on to the next epoch
        self.finished = False
        self.was_positioned = False  # by `set_epoch` or `load`, since the last iteration began
        self.moves = 0  # It counts those calls and the iterations, and so tells whether a copy is out of date.
        self._iteration = 0
        self._retired = 0  # iterations up to this one began before the last load, and no longer count

    @property
    def step(self) -> Step:
        return Step(self.state.epoch, self.state.consumed, self.state.carryover is not None)

    @property
    def loaded_pace(self) -> BatchGeometry | None:
        return self.state.binding_pace(len(self._manifest.partitions)) if self.loaded else None

    def copy(self) -> "Cursor":
        other = copy.copy(self)
        other.state = copy.copy(self.state)
        return other

    def next_state(self) -> dict[str, Any]:
        """A state that, once loaded, starts an iteration where this cursor's next one would start."""
        return (self.state if self.loaded or self.finished else self._rewound(self.state.epoch)).to_dict()

    def _rewound(self, epoch: int) -> State:
        return msgspec.structs.replace(self.state, epoch=epoch, consumed=0, pace=None, carryover=None)

    def _rewind(self, epoch: int) -> None:
        self.state = self._rewound(epoch)
        self.loaded = self.finished = False

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("The epoch", epoch, least=0)
        # Frameworks call this after restoring, so it must not undo the restore.
        if not (self.loaded and epoch == self.state.epoch):
            self._rewind(epoch)
        self._epoch_is_set = self.was_positioned = True
        self.moves += 1

    def load(self, fields: Any) -> None:
        state, name = carried_into(self._manifest, parse_state(fields)), self._name
        if state.shuffle != self.state.shuffle:
            raise Error(f"The state was saved with shuffle={state.shuffle}. Give the Reader the same.")
        if not self._plan.could_have_saved(state):
            for number, earlier in reversed(list(enumerate(self._manifest.history, 1))):
                if earlier.could_have_saved(state):
                    raise Error(
                        f"The state is from before change {number} of {name}, and belongs to {earlier.manifest}. To go "
                        f"back to it, save it as state.json and run: shardtool plan --from {name} -o {name} "
                        "--resume state.json"
                    )
            if state.data != self.state.data:
                raise Error(
                    f"The state was saved with other data, weights or windows than {name} has. "
                    "Use the manifest it was saved with, or start without it."
                )
            raise self._misfit(f"The state was saved with other partitions or another seed than {name} has.")
        if state.pace is None and state.consumed % len(self._manifest.partitions):
            raise Error("The state is damaged: its position fits no step. Pass what state_dict() returned.")
        self.state, self.loaded, self._epoch_is_set = state, True, False
        self.was_positioned, self._retired = True, self._iteration
        self.moves += 1

    def _misfit(self, cause: str) -> Error:
        return Error(
            f"{cause} Save it as state.json and run: shardtool plan --from OLD_MANIFEST -o new-manifest.json "
            f"{self._manifest.topology.flags} --resume state.json"
        )

    def check_pace(self, pace: BatchGeometry, epoch_samples: int) -> None:
        saved = self.loaded_pace
        if saved and saved != pace and self.state.consumed < epoch_samples:
            raise self._misfit(
                f"The state was saved with batch size {saved.batch_size} and a global batch of "
                f"{saved.global_batch_size}, which {len(self._manifest.partitions)} partitions cannot share evenly, "
                "so it loads only under the same batch size and topology."
            )

    def start(self, steps_left: int) -> Step:
        """Where the next iteration begins, given the steps that are left after `step`."""
        if self.loaded and (steps_left or self._epoch_is_set):
            return self.step
        return Step(self.state.epoch + (self.loaded or self.finished), 0)

    def begin(self, start: Step) -> int:
        """Returns a token for `advance`."""
        if start != self.step:
            self._rewind(start.epoch)
        self.finished = self.loaded = self.was_positioned = False
        self._iteration += 1
        self.moves += 1
        return self._iteration

    def advance(self, iteration: int, to: Step, pace: BatchGeometry, finished: bool) -> None:
        """Called before a batch is yielded, because frameworks stop at `len` and never resume the generator."""
        if iteration > self._retired:
            if to != self.step:  # an iteration with no steps leaves the position, and so the pace that led there
                self.state.pace = pace if pace.global_batch_size % len(self._manifest.partitions) else None
            self.state.epoch, self.state.consumed = to.epoch, to.consumed
            self.state.carryover = self._plan.carryover if to.carried else None
            self.finished = finished
