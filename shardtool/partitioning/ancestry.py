"""Finding the plans that came before a manifest."""

import contextlib
import functools
from dataclasses import dataclass

from shardtool.core import urls
from shardtool.core.errors import Error
from shardtool.documents import codec
from shardtool.documents.history import EarlierPlan, numbered
from shardtool.documents.manifest import Manifest
from shardtool.documents.parts import Parts


@dataclass(frozen=True)
class Ancestry:
    storage: codec.Readable
    url: str  # of the latest manifest
    plans: dict[int, EarlierPlan]  # by the number of changes before each

    @classmethod
    def of(cls, history: list[EarlierPlan], url: str, storage: codec.Readable) -> "Ancestry":
        """A manifest lists only its first and latest changes. The others are read from earlier manifests."""
        ancestry = cls(storage, url, numbered(history))
        for number in range(max(ancestry.plans, default=0), 0, -1):
            if number in ancestry.plans and number - 1 not in ancestry.plans and (found := ancestry.manifest(number)):
                ancestry.plans.update(numbered(found.history))
        return ancestry

    @functools.cached_property
    def parts(self) -> Parts:
        """Those of any of the plans."""
        return Parts(self.storage, [self.url, *(urls.normalize(plan.manifest) for plan in self.plans.values())])

    def manifest(self, number: int) -> Manifest | None:
        """None if it is gone. The folder may have been moved as a whole, and a file may have been overwritten."""
        if (plan := self.plans.get(number)) is None:
            return None
        name, original = plan.copy or urls.name(plan.manifest), urls.normalize(plan.manifest)
        successor = self.plans[number + 1].manifest if number + 1 in self.plans else self.url
        for place in *(urls.join(urls.parent(urls.normalize(each)), name) for each in (self.url, successor)), original:
            with contextlib.suppress(Error):
                if entry := self.storage.stat(place):
                    found = codec.read(self.storage, entry, Manifest)
                    own = found.data_identity(), found.plan_identity(), len(found.nodes), changes_in(found)
                    if own == (plan.data, plan.plan, plan.nodes, number):
                        return found
        return None


def changes_in(manifest: Manifest) -> int:
    return len(manifest.history) + sum(each.omitted for each in manifest.history)
