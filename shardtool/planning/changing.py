"""Relating a new manifest to the one that it replaces, and to the state that the run stopped in."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from shardtool.core import urls
from shardtool.core.arguments import Location, Topology
from shardtool.core.errors import Error
from shardtool.documents import codec
from shardtool.documents.history import EarlierPlan
from shardtool.documents.loading import find_manifest
from shardtool.documents.manifest import Manifest
from shardtool.documents.state import State
from shardtool.planning.carrying import progress_of
from shardtool.planning.checkpoints import read_state
from shardtool.planning.standing import Standing, checked_state, misfit, standing_of
from shardtool.storage import Storage


@dataclass(frozen=True)
class StoppedRun:
    """The state that a run stopped in, and how far each dataset had been read by then."""

    identity: str  # of the state as it was given
    manifest: Manifest  # that it was reading: the one given to --from, or an earlier plan of that
    state: State  # as a reader of that manifest holds it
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
        given, name = read_state(storage, resume, old)
        plans = itertools.chain([old], _earlier_plans(old, entry.url, given, storage))
        used = next((each for each in plans if not misfit(given, each)), old)
        state = checked_state(given, name, used, str(entry.url))
        return cls(old, entry.url, StoppedRun(given.identity, used, state, standing_of(used, state)))

    @property
    def repeated(self) -> EarlierPlan | None:
        """The plan before the latest change, if that was made with the same state. The command may be a rerun."""
        history = self.manifest.history
        return history[-1] if history and self.stop and history[-1].state == self.stop.identity else None

    def still_lost(self, lost: list[int], topology: Topology) -> list[int]:
        """The lost nodes, or none on a rerun: the first run has renumbered the nodes, so the numbers are stale."""
        is_rerun = self.repeated and self.repeated.lost == lost and topology == self.manifest.topology
        return [] if is_rerun else lost

    @property
    def _used(self) -> Manifest:
        return self.stop.manifest if self.stop else self.manifest

    def keeps_order(self, new: Manifest) -> bool:
        """Whether the run's states load into `new`, which so far has the past of the manifest that they belong to."""
        return (new.data_identity(), new.plan_identity()) == (self._used.data_identity(), self._used.plan_identity())

    def continued(self, new: Manifest, lost: list[int], old_url: str) -> Manifest:
        """`new` with its history, and with the progress from which it carries on."""
        old, used, stop = self.manifest, self._used, self.stop
        new = msgspec.structs.replace(new, progress=used.progress, carryover=used.carryover)
        # A position that depends on the batch size is restated in counts, so that it loads under any other.
        keeps_position = self.keeps_order(new) and not (stop and stop.state.binding_pace(len(used.partitions)))
        if not keeps_position or lost or used is not old or (new.nodes, new.cache) != (old.nodes, old.cache):
            new = msgspec.structs.replace(new, history=[*old.history, self._summary(lost, old_url)])
        if keeps_position:
            return new
        new = msgspec.structs.replace(new, progress=None, carryover=None)
        if stop is None:
            return new
        return msgspec.structs.replace(new, progress=progress_of(new, stop.standing, stop.identity, used.weights))

    def _summary(self, lost: list[int], url: str) -> EarlierPlan:
        old, stop = self.manifest, self.stop
        summary = msgspec.structs.replace(old.summary(str(url)), lost=lost)
        if stop is None:
            return summary
        read = stop.standing.read + [0] * (len(old.datasets) - len(stop.standing.read))
        return msgspec.structs.replace(summary, state=stop.identity, epoch=stop.state.epoch, read=read)


def _earlier_plans(manifest: Manifest, url: str, state: State, storage: Storage) -> Iterator[Manifest]:
    """Those that the state may belong to, and that are still there. The folder may have been moved as a whole."""
    for earlier in reversed(manifest.history):
        if earlier.could_have_saved(state):
            for place in urls.join(urls.parent(url), urls.name(earlier.manifest)), urls.normalize(earlier.manifest):
                with contextlib.suppress(Error):
                    yield codec.read(storage, storage.entry(place), Manifest)
