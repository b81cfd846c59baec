"""A reader's position, as saved in a checkpoint."""

import re
from typing import Any

import msgspec

from shardtool.documents.codec import Count, fingerprint

VERSION = 2
STATE_FILE = "shardtool_state.json"  # in a checkpoint of Trainer
_PACE = re.compile(r"(\d{1,18})/(\d{1,18})/(\w+)", re.ASCII)


class BatchGeometry(msgspec.Struct):
    """The batch sizes and the nodes that a position was reached with.

    A state records them only if a step takes more from some partitions than from others, because only then does the
    position depend on them.
    """

    batch_size: Count
    global_batch_size: Count
    layout: str  # a hash of which partitions share a node

    def to_text(self) -> str:
        return f"{self.batch_size}/{self.global_batch_size}/{self.layout}"

    @classmethod
    def from_text(cls, text: object) -> "BatchGeometry":
        if not isinstance(text, str) or not (parts := _PACE.fullmatch(text)):
            raise ValueError(f"its pace is {text!r:.60}")
        return cls(int(parts[1]), int(parts[2]), parts[3])


class State(msgspec.Struct, kw_only=True):
    data: str
    plan: str
    shuffle: bool
    epoch: Count
    consumed: Count  # by all ranks together, padding included; each partition gave an equal part
    pace: BatchGeometry | None = None
    carryover: str | None = None  # set within an epoch that was begun under another manifest

    def to_dict(self) -> dict[str, Any]:
        """Always the same keys, with flat values, since torch.distributed.checkpoint loads into a fresh state's."""
        return {"version": VERSION, **msgspec.structs.asdict(self), "pace": self.pace and self.pace.to_text()}

    def binding_pace(self, partitions: int) -> BatchGeometry | None:
        """The pace that the position depends on. There is none while all partitions have given equally much."""
        return self.pace if self.consumed % partitions else None

    @property
    def identity(self) -> str:
        """Manifests record this hash, so it must stay the same whichever version the state is written in."""
        return fingerprint({"version": 1, **msgspec.to_builtins(self)})
