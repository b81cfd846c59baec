"""Relating a new manifest to the one that it replaces, and to the state that the run stopped in."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from shardtool.core import urls
from shardtool.core.arguments import Location, Topology
from shardtool.documents import codec
from shardtool.documents.history import EarlierPlan
from shardtool.documents.loading import find_manifest
from shardtool.documents.manifest import Manifest
from shardtool.partitioning.ancestry import Ancestry
from shardtool.partitioning.dealing import GroupStarts
from shardtool.planning.carrying import rest_of
from shardtool.planning.checkpoints import read_state
from shardtool.planning.output import ManifestFile
from shardtool.planning.replanning import survivors
from shardtool.planning.stopping import StoppedRun
from shardtool.storage import Storage

_SHARDS_FOR_EACH_CHANGE = 16  # that a manifest lists. Every rank loads it, so it must not grow with its history.


@dataclass(frozen=True)
class PreviousPlan:
    """The manifest that was given to --from, with the state that was given to --resume."""

    manifest: Manifest
    text: bytes
    ancestry: Ancestry
    stop: StoppedRun | None
    holds_steps: bool  # The command promises that the coming steps stay as they are, as --skip-steps and --exclude do.

    @classmethod
    def read(
        cls,
        previous: Location,
        resume: Location | Mapping[str, Any] | None,
        skip: int,
        storage: Storage,
        *,
        holds_steps: bool,
    ) -> "PreviousPlan":
        entry = find_manifest(storage, urls.normalize(previous))
        old = codec.decode(text := codec.text_of(storage, entry, Manifest), Manifest, entry.url)
        ancestry = Ancestry.of(old.history, entry.url, storage)
        stop = None if resume is None else StoppedRun.find(*read_state(storage, resume, old), old, ancestry, skip)
        return cls(old, text, ancestry, stop, holds_steps)

    @property
    def url(self) -> str:
        return self.ancestry.url

    @property
    def repeated(self) -> EarlierPlan | None:
        """The plan before the latest change, if that was made with the same state. The command may be a rerun."""
        history = self.manifest.history
        return history[-1] if history and self.stop and history[-1].state == self.stop.given.identity else None

    def still_lost(self, lost: list[int], topology: Topology) -> list[int]:
        """The lost nodes, or none on a rerun: the first run has renumbered the nodes, so the numbers are stale."""
        plans = (plan for _, plan in sorted(self.ancestry.plans.items(), reverse=True))
        with_state = itertools.takewhile(lambda plan: self.stop and plan.state == self.stop.given.identity, plans)
        latest = next((plan.lost for plan in with_state if plan.lost), [])
        return [] if latest == lost and topology == self.manifest.topology else lost

    @property
    def _used(self) -> Manifest:
        return self.stop.manifest if self.stop else self.manifest

    def keeps_order(self, new: Manifest) -> bool:
        """Whether the run's states load into `new`."""
        return (new.data_identity(), new.plan_identity()) == (self._used.data_identity(), self._used.plan_identity())

    def should_keep_blocks(self, new: Manifest, cache: int) -> bool:
        """Whether the old blocks would keep the order, unless a state allows the run to make use of another cache."""
        is_resized = self.stop and not self.holds_steps and self.manifest.cache and self.manifest.cache.bytes != cache
        old = self.manifest
        return (new.data_identity(), new.partitions) == (old.data_identity(), old.partitions) and not is_resized

    def continued(self, new: Manifest, lost: list[int], target: ManifestFile, groups: GroupStarts) -> Manifest:
        """`new` with its history, and with the position from which it carries on."""
        past = {name: getattr(self._used, name) for name in ("order", "lineage", "start", "rest", "progress")}
        in_old_order = replace(new, **past, carryover=self._used.carryover, quotas=self._used.quotas)
        if kept := self._at_same_position(in_old_order, lost, target):
            return kept
        used, stop, history = self._used, self.stop, self._history(in_old_order, self.stop, lost, target)
        new = replace(new, order="lanes-1", lineage="", start=None, rest=None, history=history)
        new = replace(new, progress=None, carryover=None, quotas=None)
        if stop is None:
            return new
        staying = survivors(used, new.topology, lost) if used is self.manifest else []
        heirs = {each: node for node, was in enumerate(staying) for each in used.nodes[was].partitions}
        new = replace(new, start=stop.start(keeps_position=False))
        rest = rest_of(new, used, stop.state, stop.standing(new), heirs, groups, stop.parts)
        return self._with_lineage(replace(new, rest=rest))

    def _at_same_position(self, new: Manifest, lost: list[int], target: ManifestFile) -> Manifest | None:
        """None if the run cannot go on in the old order, which `new` has."""
        stop, is_latest = self.stop, self._used is self.manifest
        holds_steps = self.holds_steps and new.nodes == self._used.nodes
        # A position that depends on the pace is restated in lanes, so that it loads under any other.
        if not self.keeps_order(new) or (stop and stop.is_bound and not holds_steps):
            return None
        if stop and holds_steps and is_latest and not new.has_lanes and not stop.is_moved:
            stop = None  # An earlier order cannot record a state, and today's has other steps.
        # Only a restart in place may leave a state unrecorded. Its step's number is needed if the batch size changes.
        needs_record = stop and (stop.is_moved or stop.is_before_start or not target.is_at(self.url))
        if is_latest and not lost and not needs_record and _settings(new) == _settings(self.manifest):
            return new
        new = replace(new, history=self._history(new, stop, lost, target))
        if stop is None:
            return new
        if not new.has_lanes:  # An earlier order lasts only while no state is given, since all states must then load.
            return None
        new = replace(new, start=stop.start(keeps_position=True))
        return self._with_lineage(new) if stop.is_moved else new

    def _with_lineage(self, new: Manifest) -> Manifest:
        return replace(new, lineage=codec.fingerprint([self._used.plan_identity(), new.start, new.rest]))

    def _history(
        self, new: Manifest, stop: StoppedRun | None, lost: list[int], target: ManifestFile
    ) -> list[EarlierPlan]:
        """The first plan, which names the cache, and the latest ones."""
        old, kept = self.manifest, target.kept_url(self.text)
        entry = (
            old.summary(str(kept))
            if target.is_at(self.url)
            else replace(old.summary(str(self.url)), copy=urls.name(kept))
        )
        entry = replace(entry, lost=lost)
        if stop:
            read, skipped = stop.read + [0] * (len(old.datasets) - len(stop.read)), stop.skipped * stop.is_moved
            entry = replace(entry, state=stop.given.identity, epoch=stop.state.epoch, read=read, skipped=skipped)
        history = [*old.history, entry]
        most = max(1, sum(len(dataset.shards) for dataset in new.datasets) // _SHARDS_FOR_EACH_CHANGE)
        # An earlier order takes its step numbers from the entry of its latest change.
        if len(history) <= most + 1 or not (new.has_lanes or stop):
            return history
        omitted = sum(each.omitted + 1 for each in history[1:-most]) + history[-most].omitted
        return [history[0], replace(history[-most], omitted=omitted), *history[len(history) - most + 1 :]]


def _settings(manifest: Manifest) -> object:
    """What a change may alter while the order stays."""
    return manifest.nodes, manifest.cache, manifest.sql, manifest.exclusions
