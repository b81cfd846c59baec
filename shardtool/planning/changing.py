"""Relating a new manifest to the one that it replaces, and to the state that the run stopped in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from shardtool.core import urls
from shardtool.core.arguments import Location, Topology
from shardtool.core.errors import BadInput
from shardtool.documents import codec
from shardtool.documents.history import EarlierPlan
from shardtool.documents.loading import find_manifest
from shardtool.documents.manifest import Manifest
from shardtool.documents.state import STATE_FILE, State, parse_state
from shardtool.planning.carrying import progress_of
from shardtool.planning.standing import Standing, checked_state, standing_of
from shardtool.storage import Storage

_LARGEST_STATE = 2**20


@dataclass(frozen=True)
class StoppedRun:
    """The state that a run stopped in, and how far each dataset had been read by then."""

    identity: str  # of the state as it was given
    state: State  # as a reader of the old manifest holds it
    standing: Standing


@dataclass(frozen=True)
class PreviousPlan:
    """The manifest that was given to --from, with the state that was given to --resume."""

    manifest: Manifest
    url: str
    stop: StoppedRun | None

    @classmethod
    def read(cls, previous: Location, resume: Location | Mapping[str, Any] | None, storage: Storage) -> "PreviousPlan":
        entry = find_manifest(storage, urls.normalize(previous))
        old = codec.read(storage, entry, Manifest)
        if resume is None:
            return cls(old, entry.url, None)
        given, name = _read_state(storage, resume)
        state = checked_state(given, name, old, str(entry.url))
        return cls(old, entry.url, StoppedRun(given.identity, state, standing_of(old, state)))

    @property
    def repeated(self) -> EarlierPlan | None:
        """The plan before the latest change, if that was made with the same state. The command may be a rerun."""
        history = self.manifest.history
        return history[-1] if history and self.stop and history[-1].state == self.stop.identity else None

    def still_lost(self, lost: list[int], topology: Topology) -> list[int]:
        """The lost nodes, or none on a rerun: the first run has renumbered the nodes, so the numbers are stale."""
        is_rerun = self.repeated and self.repeated.lost == lost and topology == self.manifest.topology
        return [] if is_rerun else lost

    def keeps_order(self, new: Manifest) -> bool:
        """Whether the old manifest's states load into `new`, which so far has the old one's past."""
        old = self.manifest
        return (new.data_identity(), new.plan_identity()) == (old.data_identity(), old.plan_identity())

    def continued(self, new: Manifest, lost: list[int]) -> Manifest:
        """`new` with its history, and with the progress from which it carries on."""
        old, stop = self.manifest, self.stop
        # A position that depends on the batch size is restated in counts, so that it loads under any other.
        keeps_position = self.keeps_order(new) and not (stop and stop.state.binding_pace(len(old.partitions)))
        is_change = not keeps_position or bool(lost) or (new.nodes, new.cache) != (old.nodes, old.cache)
        # A plain replan records nothing, and so stays readable by releases that know no history.
        if is_change and (stop or old.history or new.data_identity() != old.data_identity()):
            new = msgspec.structs.replace(new, history=[*old.history, self._summary(lost)])
        if keeps_position:
            return new
        new = msgspec.structs.replace(new, progress=None, carryover=None)
        if stop is None:
            return new
        return msgspec.structs.replace(new, progress=progress_of(new, stop.standing, stop.identity))

    def _summary(self, lost: list[int]) -> EarlierPlan:
        old, stop = self.manifest, self.stop
        summary = msgspec.structs.replace(old.summary(str(self.url)), lost=lost)
        if stop is None:
            return summary
        return msgspec.structs.replace(summary, state=stop.identity, epoch=stop.state.epoch, read=stop.standing.read)


def _read_state(storage: Storage, resume: Location | Mapping[str, Any]) -> tuple[State, str]:
    """A checkpoint's folder stands for the state that Trainer saves in it."""
    if isinstance(resume, Mapping):
        return parse_state(resume), "The state"
    url = urls.normalize(resume)
    entry = storage.stat(url) or storage.stat(urls.join(url, STATE_FILE)) or storage.entry(url)
    try:
        fields = msgspec.json.decode(storage.read(entry, 0, _LARGEST_STATE))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise BadInput(f"{entry.url} is not JSON. Write the reader's state_dict() to it with json.dump.") from None
    return parse_state(fields, entry.url), str(entry.url)
